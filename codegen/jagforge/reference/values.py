"""Evaluates expressions on plain Python numbers, as the primitives define them.

A Python call for each node would be most of the interpreter's time, so a small tree of nodes
becomes one Python expression. `x[i] + 1` runs as

    lambda names, memo: load(names["x"], names["i"]) + 1

A loop is a function of its own. So is a large tree, which keeps its value for one iteration, as
the graph may share it.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from functools import cache
from itertools import count
from operator import itemgetter
from typing import Any, NamedTuple

from ..ir import primitives as p
from ..ir.analysis import checks_of
from ..ir.expr import INT_MAX, INT_MIN, INTEGERS, SCALARS, Expr, Kind, walk
from ..ir.printer import shown
from ..ir.verifier import Invalid

Names = dict[Any, Any]
Memo = dict[Expr, Any]  # the values of one iteration
Evaluator = Callable[[Names, Memo], Any]
Watcher = Callable[[Any, Names], Any]  # sees a node's value, and returns the one to go on with

# Keys of `Names` that no name can have.
LOOPS = "the values of the loops in this step"
SPEND = "pay for so many iterations"


class Refusal(RuntimeError):
    """A failed check, in the words of the kernels."""

    def __init__(self, text: str, guard: Expr | None = None, names: Names | None = None) -> None:
        super().__init__(text)
        self.guard = guard
        self.names = dict(names or {})


def _refuse(guard: Expr, names: Names, *values: float) -> None:
    raise Refusal(guard.value.format(*map(int, values)), guard, names)


def _state(value: Any, column: int = 0) -> Any:
    return value[column] if isinstance(value, list) else value


def _iterations(names: Names, memo: Memo, start: Evaluator, stop: Evaluator) -> range:
    span = range(start(names, memo), stop(names, memo))
    if SPEND in names:
        names[SPEND](span.stop - span.start)
    return span


def _folded(
    expr: Expr, start: Evaluator, stop: Evaluator, first: Evaluator, body: Evaluator
) -> Evaluator:
    accumulator, variable = (var.name for var in expr.args[2:])

    def run(names: Names, memo: Memo) -> Any:
        inner = {**names, accumulator: first(names, memo)}
        for inner[variable] in _iterations(names, memo, start, stop):
            inner[accumulator] = body(inner, {})
        return inner[accumulator]

    return run


def _reduced(
    expr: Expr, checks: Evaluator, start: Evaluator, stop: Evaluator, term: Evaluator
) -> Evaluator:
    combine, identity = expr.value.combine, expr.value.identity(expr.kind).value
    name = expr.args[1].name

    def run(names: Names, memo: Memo) -> Any:
        checks(names, memo)
        total, inner = identity, dict(names)
        for inner[name] in _iterations(names, memo, start, stop):
            total = combine(total, term(inner, {}))
        return min(max(total, INT_MIN), INT_MAX) if expr.kind is Kind.INT else total

    return run


def _once_in_a_step(loop: Expr, run: Evaluator) -> Evaluator:
    """Remembers a loop's value by its free variables, so that outer loops do not repeat it."""
    inside = list(walk(loop))
    free = sorted({e.name for e in inside if e.op.variable and e.kind in SCALARS} & loop.reads)
    place = itemgetter(*free) if free else lambda _: None

    def once(names: Names, memo: Memo) -> Any:
        known, key = names.get(LOOPS, {}), (loop, place(names))
        if key not in known:
            known[key] = run(names, memo)
        return known[key]

    return once


class _Code(NamedTuple):
    """A Python expression over `names` and `memo`. Each `@` stands for the next of `objects`."""

    text: str
    objects: tuple[Any, ...]


def _code(form: str, *parts: Any) -> _Code:
    """Fills each `{}` of the form with the next part, which is code or any other object."""
    codes = [part if isinstance(part, _Code) else _Code("@", (part,)) for part in parts]
    text = form.format(*(code.text for code in codes))
    return _Code(text, tuple(item for code in codes for item in code.objects))


def _call(function: Callable[..., Any], *args: Any) -> _Code:
    return _code("{}(" + "{}, " * len(args) + ")", function, *args)


@cache
def _compiled(text: str) -> Callable[..., Evaluator]:
    """Takes the text's objects. Nothing of an op file is in the text, so most texts recur."""
    numbers = count()
    body = re.sub("@", lambda _: f"_{next(numbers)}", text)
    parameters = ", ".join(f"_{number}" for number in range(text.count("@")))
    maker: Callable[..., Evaluator] = eval(f"lambda {parameters}: lambda names, memo: {body}")
    return maker


def _evaluator(code: _Code) -> Evaluator:
    return _compiled(code.text)(*code.objects)


_NAMES, _MEMO = _Code("names", ()), _Code("memo", ())
# The lazy primitives, and those whose value is that of one of Python's operators.
_FORMS = {
    p.AND: "({} and {})",
    p.OR: "({} or {})",
    p.NOT: "(not {})",
    p.ADD: "({} + {})",
    p.SUB: "({} - {})",
    p.POSITION: "({} - {})",
    p.MUL: "({} * {})",
    p.LT: "({} < {})",
    p.LE: "({} <= {})",
    p.GT: "({} > {})",
    p.GE: "({} >= {})",
    p.EQ: "({} == {})",
    p.NE: "({} != {})",
}


def _is_remembered(expr: Expr) -> bool:
    return expr.weight > 40 or (expr.op in (p.GUARD, p.LET) and expr.weight > 8)


class Evaluators:
    """`watcher_of` may give any node a function that watches or changes its value."""

    def __init__(self, watcher_of: Callable[[Expr], Watcher | None] = lambda _: None) -> None:
        self._watcher_of = watcher_of
        self._codes: dict[Expr, _Code] = {}
        self._evaluators: dict[Expr, Evaluator] = {}

    def __call__(self, root: Expr) -> Evaluator:
        if root not in self._evaluators:
            self._evaluators[root] = _evaluator(self._code_of(root))
        return self._evaluators[root]

    def _code_of(self, root: Expr) -> _Code:
        pending = [root]  # as a graph may be deeper than Python's stack
        while pending:
            expr = pending.pop()
            if expr in self._codes:
                continue
            if missing := [arg for arg in expr.operands if arg not in self._codes]:
                pending += [expr, *missing]
                continue
            code = self._translated(expr)
            if watcher := self._watcher_of(expr):
                code = _call(watcher, code, _NAMES)
            if _is_remembered(expr):
                form = "memo[{}] if {} in memo else memo.setdefault({}, {})"
                self._evaluators[expr] = _evaluator(_code(form, expr, expr, expr, code))
                code = _call(self._evaluators[expr], _NAMES, _MEMO)
            self._codes[expr] = code
        return self._codes[root]

    def _translated(self, expr: Expr) -> _Code:
        op, args = expr.op, [self._codes[arg] for arg in expr.operands]
        if op is p.CONST:
            return _code("{}", expr.value)
        if op.variable:
            return _code("names[{}]", expr.value)
        if op is p.STATE:
            return _call(_state, _code("names[{}]", (op, expr.value)), *args[-1:])
        if op is p.GUARD:
            body, holds, *values = args
            return _code("({} if {} else {})", body, holds, _call(_refuse, expr, _NAMES, *values))
        if op.binds:
            return _call(_once_in_a_step(expr, self._loop(expr)), _NAMES, _MEMO)
        if op.transparent:
            return args[0]
        if op is p.IF:
            return _code("({} if {} else {})", args[1], args[0], args[2])
        if op is p.AT:
            position = args[0]
            for size, index in zip(args[1::2], args[2::2], strict=True):
                position = _code("({} * {} + {})", position, size, index)
            return position
        if op in _FORMS:
            return _code(_FORMS[op], *args)
        operation = op.meaning(expr) if op.meaning else op.value
        assert operation is not None
        return _call(operation, *args)

    def _loop(self, loop: Expr) -> Evaluator:
        operands = [self(arg) for arg in loop.operands]
        if loop.op is p.FOLD:
            return _folded(loop, *operands)
        term, variable = loop.args
        return _reduced(loop, self(checks_of(term) if variable.column else p.TRUE), *operands)


def _auditor(expr: Expr) -> Watcher | None:
    """Asserts every range and fact that the graph claims, as it is met."""
    is_integer = expr.kind in INTEGERS
    if expr.op is p.CONST or not (is_integer or expr.op in (p.UNWRAP, p.ASSUME, p.CHECKED)):
        return None
    claims = []
    if expr.op is p.UNWRAP:
        claims.append(PLAIN(p.test(p.GIVEN, expr.args[1])))
    elif expr.op in (p.ASSUME, p.CHECKED):
        claims.append(PLAIN(expr.args[1]))
    bounds = expr.op.ceilings(expr) if is_integer and expr.op.ceilings else ()
    # A transparent node has its operand's value, so that ceiling cannot be passed.
    itself = (expr.args[0], 0) if expr.op.transparent and expr.operands else None
    ceilings = [(PLAIN(bound[0]), bound[1]) for bound in bounds if bound != itself]

    def audit(value: Any, names: Names) -> Any:
        if value is None and expr.op is p.NAME:  # an optional argument that is absent
            return None
        if is_integer and not expr.low <= value <= expr.high:
            raise Invalid(f"{shown(expr)} is {value}, not within {expr.low} to {expr.high}")
        for holds in claims:
            if not holds(names, {}):
                raise Invalid(f"what is claimed of {shown(expr)} does not hold")
        for ceiling, more in ceilings:
            if value > ceiling(names, {}) + more:
                raise Invalid(f"what is claimed of {shown(expr)} does not hold")
        return value

    return audit


PLAIN, AUDITING = Evaluators(), Evaluators(_auditor)


def evaluate(expr: Expr, names: Names) -> Any:
    return PLAIN(expr)(names, {})


def evaluate_shape(extents: Iterable[Expr], names: Names) -> list[int]:
    values = (evaluate(extent, names) for extent in extents)
    return [size for value in values for size in (value if isinstance(value, list) else [value])]
