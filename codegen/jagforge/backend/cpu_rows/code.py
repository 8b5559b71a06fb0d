"""The statements of a kernel, which templates/cpu/simd/kernel.h.j2 lays out, and the operations
that only kernels have."""

from __future__ import annotations

from dataclasses import dataclass

from ...ir import primitives as p
from ...ir.expr import Expr, Kind, Primitive, Syntax, node
from ..cpp import SCALAR_TYPES


@dataclass(frozen=True)
class Closure:
    """A call whose last argument is a lambda. If that is not `inlined`, threads may share it."""

    function: str
    args: tuple[Expr, ...]
    params: tuple[str, ...]
    body: list[Statement]
    inlined: bool = True


Value = Expr | Closure


@dataclass(frozen=True)
class Define:
    type: str
    name: Expr
    value: Value | None = None  # with none, it is an array that is filled later
    mutable: bool = False
    count: Expr | None = None


@dataclass(frozen=True)
class Assign:
    target: Expr
    value: Value


@dataclass(frozen=True)
class Evaluate:
    value: Value


@dataclass(frozen=True)
class Return:
    value: Value


@dataclass(frozen=True)
class If:
    condition: Expr
    body: list[Statement]


@dataclass(frozen=True)
class For:
    counter: Expr
    start: Expr
    stop: Expr
    body: list[Statement]
    step: Expr | None = None
    unrolled: bool = False


Statement = Define | Assign | Evaluate | Return | If | For

TYPES = SCALAR_TYPES | {Kind.DIVIDER: "jf::Divider"}
REDUCERS = {
    p.SUM: "simd::Sum",
    p.GREATEST: "simd::Max",
    p.LEAST: "simd::Min",
    p.ANY: "simd::Max",
    p.ALL: "simd::Min",
}

_CODE = Primitive("code", cpp=lambda e: e.value)


def code(text: str | Syntax, *operands: Expr, kind: Kind = Kind.REAL) -> Expr:
    """C++ with operands, as in a `Syntax`."""
    return node(_CODE, kind, *operands, value=Syntax(text) if isinstance(text, str) else text)


def entry(array: Expr, at: Expr) -> Expr:
    return code("{0}[{1}]", array, at, kind=array.kind)


def splat(number: Expr) -> Expr:
    return code("simd::splat({0})", number)
