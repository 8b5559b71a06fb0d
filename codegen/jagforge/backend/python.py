"""Prints host expressions as Python that also holds for SymInts."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cached_property

from ..ir import primitives as p
from ..ir.expr import INTEGERS, Expr, Kind
from ..ir.graph import KEY, Argument, Bind, Op, Result
from ..ir.syntax import Printed, Printer, atom
from ..ir.tensor import Role
from ..kernel.statements import Assign, Define, Fail, If, Loop, Statement
from .cpp import indented

_SIZES = (p.NAME, p.INDEX, p.SIZE, p.NUMEL, p.ENTRY, p.LIST_SUM, p.PRODUCT, p.LARGEST)
_ANNOTATIONS = {
    "Tensor": "torch.Tensor",
    "Tensor[]": "list[torch.Tensor]",
    "SymInt": "int",
    "SymInt[]": "list[int]",
    "int[]": "list[int]",
}


def annotation(value: Argument | Result) -> str:
    base = value.type.removesuffix("?")
    required = _ANNOTATIONS.get(base, base)
    return f"{required} | None" if value.type.endswith("?") else required


def docstring(text: str) -> str:
    """Text that stays text between triple quotes."""
    escaped = text.replace("\\", "\\\\").replace('"', '\\"')
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in escaped)


def parameters(op: Op) -> str:
    return ", ".join(a.name if a.default is None else f"{a.name}={a.default}" for a in op.args)


def _about_sizes(condition: Expr) -> bool:
    """Whether deciding it could specialise a symbolic size."""
    if condition.op in (p.GIVEN, p.DIM, p.COUNT):
        return False
    is_size = condition.kind in INTEGERS and condition.op in _SIZES
    return is_size or any(map(_about_sizes, condition.operands))


def _compares_bools(expr: Expr) -> bool:
    return expr.op in (p.EQ, p.NE, p.LT, p.LE, p.GT, p.GE) and expr.args[0].kind is Kind.BOOL


def binds_for(op: Op, names: Iterable[str]) -> list[Bind]:
    """The statements that give these names their values, and those that these need in turn."""
    wanted, found = set(names), []
    for statement in reversed(op.program):
        if isinstance(statement, Bind) and statement.name in wanted:
            found.append(statement)
            wanted |= statement.value.reads | (
                statement.each.stop.reads if statement.each else set()
            )
    return found[::-1]


class PythonPrinter(Printer):
    """With `symbolic`, no choice depends on a size. Checks, which see plain ints, do without."""

    def __init__(self, op: Op, symbolic: bool) -> None:
        self.op = op
        self.symbolic = symbolic
        self._on_host = {arg.name for arg in op.args if arg.on_host}

    @cached_property
    def hidden(self) -> set[str]:
        """What comes from the contents of a host tensor, which a fake tensor does not have."""
        names = set(self._on_host)
        for bind in (statement for statement in self.op.program if isinstance(statement, Bind)):
            if bind.of_device or any(
                self._reads(e, names) for e in (bind.value, *(bind.each.args if bind.each else ()))
            ):
                names.add(bind.name)
        return names

    @property
    def lacks_key(self) -> str:
        """Whether a call needs its key, and has none."""
        needs = "" if self.op.draws is p.TRUE else f" and ({self(self.op.draws)})"
        return f"{KEY} is None{needs}"

    def _reads(self, expr: Expr, names: set[str]) -> bool:
        """Even a fake host tensor has a length, so counting its entries reads none of them."""
        if expr.reads.isdisjoint(names) or (expr.op is p.COUNT and expr.reads <= self._on_host):
            return False
        return expr.op is p.NAME or any(self._reads(arg, names) for arg in expr.operands)

    def sees(self, *exprs: Expr) -> bool:
        return not any(self._reads(expr, self.hidden) for expr in exprs)

    def printed(self, expr: Expr) -> Printed:
        op, args = expr.op, expr.args
        if self.symbolic and op is p.NOT and _about_sizes(args[0]):
            return atom(f"_support.negation({self(args[0])})")
        if self.symbolic and op.lazy and _about_sizes(args[0]):
            arms = {p.IF: args[1:], p.AND: (args[-1], p.FALSE), p.OR: (p.TRUE, args[-1])}[op]
            lazy = ", ".join(f"lambda: {self(arm)}" for arm in arms)
            return atom(f"_support.choose({self(args[0])}, {lazy})")
        if self.symbolic and _compares_bools(expr) and _about_sizes(expr):  # SymBools cannot
            return self.printed(expr.with_args(p.choice(arg, p.ONE, p.ZERO) for arg in args))
        if op is p.FITS:
            return atom(f"_support.fits({self._fitted(args[0])}, {self(args[1])})")
        assert op.python is not None, expr
        return self.formatted(op.python, expr)

    def _fitted(self, ref: Expr) -> str:
        """Of parts, the whole has the dtype. A fake function makes no temporary, and one of
        integers is int64."""
        tensor = self.op.tensors[ref.stripped.name].original
        return "None" if tensor.role is Role.TEMPORARY else tensor.name

    def bind(self, bind: Bind) -> str:
        if bind.each is None:
            return f"{bind.name} = {self(bind.value)}"
        loop = f"for {bind.each.name} in _range({self(bind.each.stop)})"
        return f"{bind.name} = [{self(bind.value)} {loop}]"

    def lines(self, block: Iterable[Statement]) -> Iterator[str]:
        """Of a host's check."""
        for statement in block:
            match statement:
                case Define(name, value) | Assign(name, value):
                    yield f"{self(name)} = {self(value)}"
                case Fail(_, message, values):
                    text = repr(f"{self.op.label}: {message}")
                    yield f"_support.fail({', '.join([text, *map(self, values)])})"
                case Loop(counter, start, stop, body):
                    yield f"for {self(counter)} in _range({self(start)}, {self(stop)}):"
                    yield from indented(self.lines(body), 4)
                case If(condition, body, otherwise):
                    yield from (f"if {self(condition)}:", *indented(self.lines(body), 4))
                    if otherwise:
                        yield from ("else:", *indented(self.lines(otherwise), 4))
