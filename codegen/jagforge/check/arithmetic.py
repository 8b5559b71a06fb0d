"""Builds arithmetic with the guards that it needs, and tracks the ranges that spare it some."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import reduce

from .. import expr as ex
from ..expr import Expr, Kind

Piece = str | Expr

_EXACT = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}


def demand(body: Expr, condition: Expr, *pieces: Piece) -> Expr:
    """Guard `body`. The message is the pieces joined, each expression shown as its value."""
    values = list(dict.fromkeys(piece for piece in pieces if isinstance(piece, Expr)))
    return ex.guard(body, condition, template(pieces, values), *values)


def template(pieces: tuple[Piece, ...], values: list[Expr]) -> str:
    return "".join(
        piece.replace("{", "{{").replace("}", "}}")
        if isinstance(piece, str)
        else f"{{{values.index(piece)}}}"
        for piece in pieces
    )


def check(condition: Expr, *pieces: Piece) -> Expr:
    return demand(ex.TRUE, condition, *pieces)


def narrowed(value: Expr, low: int, high: int, below: Expr | None = None) -> Expr:
    """`value`, of which a surrounding guard has proven more."""
    span = (max(low, value.low), max(low, value.low, min(high, value.high)))
    return ex.node("convert", value.kind, value, span=span, below=below or value.below)


def convert(value: Expr, kind: Kind, text: str) -> Expr:
    """The same number as another kind, or an error if it has no place there."""
    if value.kind is kind:
        return value
    if kind is Kind.FLOAT:
        return ex.node("convert", kind, value)
    low, high = kind.limits
    if value.op == "const" and low <= value.value <= high:
        return ex.const(value.value, kind)
    span = (min(max(value.low, low), high), max(min(value.high, high), low))
    result = ex.node("convert", kind, value, span=span, below=value.below)
    if value.low < low:
        fits = ex.node("le", Kind.BOOL, ex.ZERO, value)
        return demand(result, fits, f"'{text}' mixes an unsigned integer with ", value)
    if value.high > high:
        fits = ex.node("le", Kind.BOOL, value, ex.const(high, Kind.UINT))
        return demand(result, fits, f"'{text}' is ", value, ", which does not fit int64")
    return result


def unify(a: Expr, b: Expr, text: str) -> tuple[Expr, Expr]:
    kind = next(k for k in (Kind.FLOAT, Kind.UINT, a.kind) if k in (a.kind, b.kind))
    return convert(a, kind, text), convert(b, kind, text)


def compare(op: str, a: Expr, b: Expr, text: str = "") -> Expr:
    a, b = unify(a, b, text)
    if a.kind in ex.INTEGERS and not (a.can_fail or b.can_fail):
        proven = {
            "lt": a.high < b.low,
            "le": a.high <= b.low,
            "gt": a.low > b.high,
            "ge": a.low >= b.high,
            "ne": a.high < b.low or a.low > b.high,
            "eq": ex.same(a, b),
        }
        if proven[op]:
            return ex.TRUE
    return ex.node(op, Kind.BOOL, a, b)


def is_below(index: Expr, size: Expr) -> Expr:
    """`0 <= index < size`."""
    margins = (ex.gap(size, index), ex.gap(size, index.below) if index.below else None)
    if index.low >= 0 and (
        index.high < size.low
        or (margins[0] or 0) > 0
        or (margins[1] is not None and margins[1] >= 0)
    ):
        return ex.TRUE
    return ex.node("below", Kind.BOOL, index, size)


def as_index(index: Expr, size: Expr, *pieces: Piece) -> Expr:
    """`index` as a signed integer that is known to be below `size`."""
    inside = is_below(index, size)
    if inside is ex.TRUE and index.kind is Kind.INT:
        return index
    span = (0, max(min(index.high, size.high - 1), 0))
    return demand(ex.node("convert", Kind.INT, index, span=span, below=size.bare), inside, *pieces)


def overflows(op: str, a: Expr, b: Expr) -> Expr:
    return ex.node("overflows", Kind.BOOL, a, b, value=op)


def exact(op: str, a: Expr, b: Expr, text: str) -> Expr:
    """Add, subtract or multiply."""
    a, b = unify(a, b, text)
    if a.kind is Kind.FLOAT:
        return ex.node(op, a.kind, a, b)
    corners = [_EXACT[op](x, y) for x in (a.low, a.high) for y in (b.low, b.high)]
    low, high = a.kind.limits
    span = (min(max(min(corners), low), high), max(min(max(corners), high), low))
    if span == (min(corners), max(corners)):
        if a.op == b.op == "const":
            return ex.const(span[0], a.kind)
        shifts = op == "add" and b.op == "const" and a.below is not None
        below = ex.node(op, a.kind, a.below, b) if shifts and a.below else None
        return ex.node(op, a.kind, a, b, span=span, below=below)
    fits = ex.negation(overflows(op, a, b))
    result = ex.node(op, a.kind, a, b, span=span)
    return demand(result, fits, f"'{text}' overflows 64 bits, for ", a, " and ", b)


def nonzero(body: Expr, divisor: Expr, text: str) -> Expr:
    return demand(body, compare("ne", divisor, ex.ZERO), f"'{text}' divides by zero")


def divide(op: str, a: Expr, b: Expr, text: str) -> Expr:
    """Python's `//` and `%`: the quotient rounds down, and the remainder has the divisor's sign."""
    a, b = unify(a, b, text)
    if op == "mod" and b.low >= 0:
        result = ex.node(op, a.kind, a, b, span=(0, max(b.high - 1, 0)), below=b.bare)
    elif op == "div" and a.low >= 0 and b.low >= 0:
        result = ex.node(op, a.kind, a, b, span=(0, a.high), below=a.below)
    else:
        result = ex.node(op, a.kind, a, b)
    if op == "div" and a.low == ex.INT_MIN and b.low <= -1 <= b.high:
        fits = ex.either(compare("ne", a, ex.const(ex.INT_MIN)), compare("ne", b, ex.const(-1)))
        result = demand(result, fits, f"'{text}' overflows 64 bits, for ", a, " and ", b)
    return nonzero(result, b, text)


def muldiv(a: Expr, b: Expr, divisor: Expr, text: str) -> Expr:
    a, b, divisor = (convert(value, Kind.UINT, text) for value in (a, b, divisor))
    result = ex.node("muldiv", Kind.UINT, a, b, divisor)
    fits = ex.node("lt", Kind.BOOL, ex.node("mulhigh", Kind.UINT, a, b), divisor)
    return nonzero(demand(result, fits, f"'{text}' overflows 64 bits"), divisor, text)


def bitwise(symbol: str, a: Expr, b: Expr, text: str) -> Expr:
    """On 64 bits. The result is unsigned if an operand is; a shift has the kind of its left one."""
    if symbol == ">>":
        b = as_index(b, ex.const(64), f"'{text}' shifts by ", b, ", which is not 0 to 63")
        return ex.node("bitwise", a.kind, a, b, value=symbol, span=(min(a.low, 0), max(a.high, 0)))
    kind = Kind.UINT if Kind.UINT in (a.kind, b.kind) else Kind.INT
    masks = [side.high for side in (a, b) if side.low >= 0 and symbol == "&"]
    return ex.node("bitwise", kind, a, b, value=symbol, span=(0, min(masks)) if masks else None)


def extreme(op: str, a: Expr, b: Expr, text: str) -> Expr:
    a, b = unify(a, b, text)
    pick = min if op == "min" else max
    below = (a.below or b.below) if op == "min" else None
    span = (pick(a.low, b.low), pick(a.high, b.high))
    return ex.node(op, a.kind, a, b, span=span, below=below)


def choose(condition: Expr, a: Expr, b: Expr, text: str = "") -> Expr:
    a, b = unify(a, b, text)
    if condition.op == "const":
        return a if condition.value else b
    below = a.below if a.below and b.below and ex.same(a.below, b.below) else None
    span = (min(a.low, b.low), max(a.high, b.high))
    return ex.node("if", a.kind, condition, a, b, span=span, below=below)


def product(values: Expr, first: Expr, last: Expr, text: str) -> Expr:
    """As `total`, of the entries in [first, last) that exist."""
    result = ex.node("product", Kind.INT, values, first, last, span=ex.NON_NEGATIVE)
    return demand(result, compare("lt", result, ex.const(ex.INT_MAX)), f"{text} overflows 64 bits")


def volume(sizes: Sequence[Expr], text: str) -> Expr:
    return reduce(lambda a, b: exact("mul", a, b, text), sizes) if sizes else ex.ONE


def total(values: Expr, text: str) -> Expr:
    """The sum of a list of integers that are not negative. The operation itself saturates."""
    result = ex.node("sum", Kind.INT, values, span=ex.NON_NEGATIVE)
    return demand(result, compare("lt", result, ex.const(ex.INT_MAX)), f"{text} overflows 64 bits")
