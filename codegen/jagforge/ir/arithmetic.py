"""Builds arithmetic with all the guards that it could need. A pass removes the needless ones."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from . import primitives as p
from .analysis import select
from .expr import FLOATS, INT_MAX, INT_MIN, Expr, Kind, Primitive, node

Piece = str | Expr


def demand(body: Expr, condition: Expr, *pieces: Piece) -> Expr:
    """Guard `body`. The message is the pieces joined, each expression shown as its value."""
    shown = list(dict.fromkeys(piece for piece in pieces if isinstance(piece, Expr)))
    message = "".join(
        piece.replace("{", "{{").replace("}", "}}")
        if isinstance(piece, str)
        else f"{{{shown.index(piece)}}}"
        for piece in pieces
    )
    return p.guard(body, condition, message, *shown)


def check(condition: Expr, *pieces: Piece) -> Expr:
    return demand(p.TRUE, condition, *pieces)


def convert(value: Expr, kind: Kind, text: str) -> Expr:
    """The same number as another kind, or an error if it has no place there."""
    result = p.convert(value, kind)
    if result is value or result.op is p.CONST or kind in FLOATS:
        return result
    if kind is Kind.UINT:
        fits = p.test(p.LE, p.ZERO, value)
        return demand(result, fits, f"'{text}' mixes an unsigned integer with ", value)
    fits = p.test(p.LE, value, p.const(INT_MAX, Kind.UINT))
    return demand(result, fits, f"'{text}' is ", value, ", which does not fit int64")


def unify(a: Expr, b: Expr, text: str) -> tuple[Expr, Expr]:
    kind = next(k for k in (Kind.REAL, Kind.FLOAT, Kind.UINT, a.kind) if k in (a.kind, b.kind))
    return convert(a, kind, text), convert(b, kind, text)


def compare(op: Primitive, a: Expr, b: Expr, text: str = "") -> Expr:
    return p.test(op, *unify(a, b, text))


def as_index(index: Expr, size: Expr, *pieces: Piece) -> Expr:
    """`index` as a signed integer that is below `size`."""
    signed = index if index.kind is Kind.INT else node(p.CONVERT, Kind.INT, index)
    return demand(signed, p.test(p.BELOW, index, size), *pieces)


def non_negative(value: Expr, *pieces: Piece) -> Expr:
    return demand(value, p.test(p.GE, value, p.ZERO), *pieces)


def overflows(op: Primitive, a: Expr, b: Expr) -> Expr:
    return node(p.OVERFLOWS, Kind.BOOL, a, b, value=op)


def exact(op: Primitive, a: Expr, b: Expr, text: str) -> Expr:
    """Add, subtract or multiply."""
    a, b = unify(a, b, text)
    result = node(op, a.kind, a, b)
    if a.kind in FLOATS:
        return result
    fits = p.negation(overflows(op, a, b))
    return demand(result, fits, f"'{text}' overflows 64 bits, for ", a, " and ", b)


def nonzero(body: Expr, divisor: Expr, text: str) -> Expr:
    return demand(body, compare(p.NE, divisor, p.ZERO), f"'{text}' divides by zero")


def divide(op: Primitive, a: Expr, b: Expr, text: str) -> Expr:
    a, b = unify(a, b, text)
    result = node(op, a.kind, a, b)
    if op is p.DIV and a.kind is Kind.INT:
        fits = p.either(compare(p.NE, a, p.const(INT_MIN)), compare(p.NE, b, p.const(-1)))
        result = demand(result, fits, f"'{text}' overflows 64 bits, for ", a, " and ", b)
    return nonzero(result, b, text)


def muldiv(a: Expr, b: Expr, divisor: Expr, text: str) -> Expr:
    a, b, divisor = (convert(value, Kind.UINT, text) for value in (a, b, divisor))
    result = node(p.MULDIV, Kind.UINT, a, b, divisor)
    fits = p.test(p.LT, node(p.MULHIGH, Kind.UINT, a, b), divisor)
    return nonzero(demand(result, fits, f"'{text}' overflows 64 bits"), divisor, text)


def bitwise(op: Primitive, a: Expr, b: Expr, text: str) -> Expr:
    """The result is unsigned if an operand is; a shift has the kind of its left one."""
    if op not in (p.SHIFT_LEFT, p.SHIFT_RIGHT):
        return node(op, Kind.UINT if Kind.UINT in (a.kind, b.kind) else Kind.INT, a, b)
    places = as_index(b, p.const(64), f"'{text}' shifts by ", b, ", which is not 0 to 63")
    return node(op, a.kind, a, places)


def exact_shift(shifted: Expr, text: str) -> Expr:
    a, places = shifted.args
    undone = p.test(p.EQ, a, node(p.SHIFT_RIGHT, a.kind, shifted, places))
    return demand(shifted, undone, f"'{text}' overflows 64 bits, for ", a, " and ", places)


def extreme(op: Primitive, a: Expr, b: Expr, text: str) -> Expr:
    a, b = unify(a, b, text)
    return node(op, a.kind, a, b)


def choose(condition: Expr, a: Expr, b: Expr, text: str = "") -> Expr:
    if condition.column and a.kind is not Kind.BOOL:
        a = p.convert(a, Kind.REAL)
    return select(condition, *unify(a, b, text))


def counted(value: Expr) -> Expr:
    """A bool as 0 or 1, and a number as it is."""
    return choose(value, p.ONE, p.ZERO) if value.kind is Kind.BOOL else value


def as_float(value: Expr) -> Expr:
    number = counted(value)
    return number if number.kind in FLOATS else p.convert(number, Kind.FLOAT)


def _unsaturated(result: Expr, text: str) -> Expr:
    return demand(result, p.test(p.LT, result, p.const(INT_MAX)), f"{text} overflows 64 bits")


def product(sizes: Expr, first: Expr, last: Expr, text: str) -> Expr:
    return _unsaturated(p.measure(p.PRODUCT, sizes, first, last), text)


def total(sizes: Expr, text: str) -> Expr:
    return _unsaturated(p.measure(p.LIST_SUM, sizes), text)


def volume(sizes: Sequence[Expr], text: str) -> Expr:
    return reduce(lambda a, b: exact(p.MUL, a, b, text), sizes) if sizes else p.ONE


def within_64_bits(total: Expr, text: str) -> Expr:
    """Kernels add integers in 128 bits, and saturate the result."""
    inside = p.both(*(p.test(p.NE, total, p.const(end)) for end in Kind.INT.limits))
    return demand(total, inside, f"the sum '{text}' overflows 64 bits")
