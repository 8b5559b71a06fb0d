"""Chooses the names in generated code.

Every name that comes from an op ends in an underscore: the argument `keys` is `keys_`, and a sum
with no `let` is `sum_`. No name of C++, of a template or of a header does. So a user's name cannot
meet one of those, whatever it is.
"""

from __future__ import annotations

from collections.abc import Container, Iterable
from copy import deepcopy
from itertools import chain, count

from ..ir import primitives as p
from ..ir.expr import FLOATS, Expr, walk
from ..ir.graph import Bind, Check, Op, Total
from ..ir.step import Step

_KEYWORDS = frozenset(
    """alignas alignof and_eq asm auto bitand bitor bool case catch char char8_t char16_t char32_t
    compl concept const consteval constexpr constinit const_cast co_await co_return co_yield
    decltype default delete do double dynamic_cast enum explicit export extern float friend goto
    inline int long mutable namespace new noexcept not_eq nullptr operator or_eq private protected
    public register reinterpret_cast requires short signed sizeof static static_assert static_cast
    struct switch template this thread_local throw typedef typeid typename typeof union unsigned
    using virtual void volatile wchar_t xor xor_eq""".split()
)


def member(name: str) -> str:
    """A name that a user's own C++ spells: that of a pattern, or of one of its values."""
    return f"{name}_" if name in _KEYWORDS else name


class Names:
    """The names of one function, or of one step's struct."""

    def __init__(self, known: Iterable[str]) -> None:
        """`known` are the graph's names that the code may use. A user's get the plain spellings."""
        self._spellings: dict[str, str] = {}
        self._counters: set[str] = set()
        self.admit(sorted(known, key=lambda name: name.endswith("_")))

    def admit(self, names: Iterable[str]) -> None:
        """Spells more of the graph's names. Those that it knows keep their spellings."""
        for name in names:
            if name not in self._spellings:
                self._spellings[name] = self._unused(name, {*self._spellings.values()})

    def __getitem__(self, name: str) -> str:
        """How C++ spells a name of the graph. One that was made here is spelled as it is."""
        assert name in self._spellings or name.endswith("_"), name
        return self._spellings.get(name, name)

    def copy(self) -> Names:
        return deepcopy(self)

    def fresh(self, stem: str) -> str:
        name = self._unused(stem, self._taken() | self._counters)
        self._spellings[name] = name
        return name

    def counter(self, stem: str, around: Iterable[str]) -> str:
        """Loops that are not inside each other have the same name for their counter."""
        name = self._unused(stem, self._taken().union(around))
        self._counters.add(name)
        return name

    def _taken(self) -> set[str]:
        return {*self._spellings, *self._spellings.values()}

    @staticmethod
    def _unused(stem: str, taken: Container[str]) -> str:
        stem = stem.strip("_")
        candidates = chain([f"{stem}_"], (f"{stem}{number}_" for number in count(2)))
        return next(name for name in candidates if name not in taken)


def names_in(step: Step, *more: str) -> Names:
    """For its functions."""
    read = (e.name for e in walk(*step.body) if e.op is p.NAME)
    written = (tensor.ref.name for tensor in step.writes)
    return Names([*read, *written, *more, *(var.name for var in step.variables)])


def names_of(op: Op) -> Names:
    """For its host program."""
    tensors = list(op.tensors.values())
    known = [*(arg.name for arg in op.args), *op.tensors, *(tensor.name for tensor in tensors)]
    variables = [tensor.each for tensor in tensors]
    for statement in op.program:
        if isinstance(statement, Bind | Total):
            known.append(statement.name)
        if isinstance(statement, Bind | Check):
            variables.append(statement.each)
        if isinstance(statement, Step):
            variables.append(statement.sink.defines)
    return Names([*known, *(variable.name for variable in variables if variable)])


class Labels(dict[Expr, str]):
    """The names that the YAML has for values, and from those a description of any other.

    They are kept beside the graph, so that a value is one node whether or not a `let` names it.
    """

    def taken_from(self, expr: Expr) -> Expr:
        """A rule for `rewriter`."""
        if expr.op is p.LET:
            self.setdefault(expr.args[0], expr.name)
            return expr.args[0]
        return expr

    def subject(self, expr: Expr) -> str:
        """The named thing that it is chiefly about. Of floats, that is a row before a number."""
        while expr not in self and expr.operands and not expr.op.variable:
            operands = expr.args[1:] if expr.op in (p.IF, p.SELECT) else expr.args
            floats = [operand for operand in operands if operand.kind in FLOATS]
            expr = max(floats, key=lambda e: (bool(e.column), e.weight), default=operands[0])
        return (self.get(expr) or (expr.name if expr.op.variable else "value")).strip("_")

    def description(self, expr: Expr) -> str:
        """Such as `keys_row`, `query_dot_keys` or `score_exp`."""
        if expr in self:
            return self[expr]
        if expr.op.transparent or expr.op is p.CONVERT:
            return self.description(expr.args[0])
        if expr.op is p.REDUCE:
            term, var = expr.args
            if var.op is p.COLUMN and expr.value is p.SUM and term.op is p.MUL:
                return "_dot_".join(map(self.subject, term.args))
            return f"{self.subject(term)}_{expr.value}"
        if expr.op in (p.LOAD, p.LOAD_BITS):
            return f"{self.subject(expr)}_{'row' if expr.column else 'at'}"
        return f"{self.subject(expr)}_{expr.op}"
