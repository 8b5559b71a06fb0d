"""Prints host expressions as Python that also holds for SymInts."""

from __future__ import annotations

from functools import cached_property

from .. import expr as ex
from ..expr import Expr, Kind
from ..model import Argument, Bind, Op, Result
from .precedence import Printed, Printer, atom

_INFIX = {
    **{"or": ("or", 2), "and": ("and", 3), "eq": ("==", 5), "ne": ("!=", 5)},
    **{"lt": ("<", 5), "le": ("<=", 5), "gt": (">", 5), "ge": (">=", 5)},
    **{"add": ("+", 6), "sub": ("-", 6), "mul": ("*", 7), "div": ("//", 7), "mod": ("%", 7)},
}
_HELPERS = (
    "below",
    "min",
    "max",
    "sum",
    "muldiv",
    "mulhigh",
    "quotient",
    "given",
    "count",
    "product",
    "largest",
)
_SIZES = ("name", "size", "numel", "load", "sum", "product", "largest")
_ANNOTATIONS = {
    "Tensor": "torch.Tensor",
    "Tensor[]": "list[torch.Tensor]",
    "SymInt": "int",
    "SymInt[]": "list[int]",
    "int[]": "list[int]",
}


def annotation(value: Argument | Result) -> str:
    base = value.type.removesuffix("?")
    return _ANNOTATIONS.get(base, base) + " | None" * value.type.endswith("?")


def docstring(text: str) -> str:
    """Text that stays text between triple quotes."""
    escaped = text.replace("\\", "\\\\").replace('"', '\\"')
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in escaped)


def _about_sizes(condition: Expr) -> bool:
    """Whether deciding it could specialise a symbolic size."""
    if condition.op in ("given", "dim", "count"):
        return False
    is_size = condition.kind in ex.INTEGERS and condition.op in _SIZES
    return is_size or any(map(_about_sizes, condition.args))


def _reads(expr: Expr, names: set[str]) -> bool:
    """The length of a host tensor is no secret; that of a hidden list is taken to be."""
    if expr.names.isdisjoint(names) or (expr.op == "count" and expr.args[0].value[-1] != "_"):
        return False
    return expr.op == "name" or any(_reads(arg, names) for arg in expr.args)


class PythonPrinter(Printer):
    """With `symbolic`, no choice depends on a size. Checks, which see plain ints, do without."""

    def __init__(self, op: Op, symbolic: bool) -> None:
        self.op = op
        self.symbolic = symbolic

    @cached_property
    def hidden(self) -> set[str]:
        """What comes from the contents of a host tensor, which a fake tensor does not have."""
        names = {arg.name for arg in self.op.args if arg.on_host}
        for bind in (statement for statement in self.op.program if isinstance(statement, Bind)):
            if _reads(bind.value, names) or (bind.each and _reads(bind.each.count, names)):
                names.add(bind.name)
        return names

    def sees(self, *exprs: Expr) -> bool:
        return not any(_reads(expr, self.hidden) for expr in exprs)

    def printed(self, expr: Expr) -> Printed:
        op, args = expr.op, expr.args
        if self.symbolic and op in ("if", "and", "or", "not") and _about_sizes(args[0]):
            if op == "not":
                return self.call("_support.negation", *args)
            arms = {"if": args[1:], "and": (args[-1], ex.FALSE), "or": (ex.TRUE, args[-1])}[op]
            lazy = ", ".join(f"lambda: {self(arm)}" for arm in arms)
            return atom(f"_support.choose({self(args[0])}, {lazy})")
        if op in _INFIX:
            return self.infix(*_INFIX[op], *args)
        if op in _HELPERS:
            return self.call(
                f"_support.{op}_of" if op in ("min", "max", "sum") else f"_support.{op}", *args
            )
        return self._special(expr)

    def _special(self, expr: Expr) -> Printed:
        args, unsigned = expr.args, expr.kind is Kind.UINT
        match expr.op:
            case "name":
                return atom(expr.value)
            case "const":
                return Printed(repr(expr.value), 8)
            case "blank":
                return atom("False" if expr.kind is Kind.BOOL else "0")
            case "not":
                return Printed(f"not {self.operand(args[0], 8)}", 4)
            case "if":
                test, a, b = (self.operand(arg, 2) for arg in args)
                return Printed(f"{a} if {test} else {b}", 1)
            case "load" | "item":
                return atom(f"{self.operand(args[0])}[{self(args[1])}]")
            case "size":
                return atom(f"{self.operand(args[0])}.size({self(args[1])})")
            case "dim" | "numel":
                return atom(f"{self.operand(args[0])}.{expr.op}()")
            case "convert" if expr.kind is Kind.FLOAT:
                return self.call("_torch.sym_float", *args)
            case "convert" | "unwrap" | "wrap":
                return self.printed(args[0])
            case "fits":
                source = self.op.tensors[args[0].value]
                return atom(f"_support.fits({source.name}, {self(args[1])})")
            case "reinterpret":
                return atom(f"_support.wrapped({self(args[0])}, unsigned={unsigned})")
            case "wrapping":
                value = self.infix(*_INFIX[expr.value], *args).text
                return atom(f"_support.wrapped({value}, unsigned={unsigned})")
            case "overflows":
                value = self.infix(*_INFIX[expr.value], *args).text
                return atom(f"_support.overflows({value}, unsigned={args[0].kind is Kind.UINT})")
        raise NotImplementedError(expr.op)
