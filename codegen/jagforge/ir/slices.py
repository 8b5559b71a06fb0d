"""Rows that lie anywhere in a flat tensor: a slice `x[a : a + w]`, and a row of a part `x[t][i]`.

Such a row's width may change from one iteration to the next, as an entry of a list that the host
has. To all passes the tensor is a plain vector, and the position is one index that they do not
look into.
"""

from __future__ import annotations

import operator
from itertools import accumulate

from . import primitives as p
from .analysis import is_on_host, untested
from .expr import NON_NEGATIVE, Expr, Kind, Primitive, Syntax, node, walk

# (start, column). A guard on `start` has seen to it that the whole row is inside.
SLICE = Primitive("slice", operator.add, cpp=p.ADD.cpp, span=lambda _: NON_NEGATIVE)
# (origin, row, stride, column, rows, width). `origin` is the part's entry in the list of their
# starts. The host has laid the parts out, so any row and column below the two sizes is inside.
IN_PART = Primitive(
    "in_part",
    lambda origin, row, stride, column: origin + row * stride + column,
    cpp=Syntax("{0:6} + {1:7} * {2:8} + {3:7}", 6),
    span=lambda _: NON_NEGATIVE,
    evaluated=4,
)
PLACES = (SLICE, IN_PART)

STARTS = Primitive(  # of a list whose sum fits: for each entry, the sum of those before it
    "starts",
    lambda sizes: [*accumulate(sizes, initial=0)][:-1],
    cpp=Syntax("call.starts_of({0})"),
    python=Syntax("_support.starts_of({0})"),
    span=lambda _: NON_NEGATIVE,
)


def any_in(*roots: Expr) -> bool:
    return any(e.op in PLACES for e in walk(*roots))


def is_width(size: Expr) -> bool:
    """Whether the host can tell the widest that a row of this size will be."""
    return is_on_host(size) or size.stripped.op is p.ENTRY


def widest(column: Expr) -> Expr | None:
    """What the host knows that such rows are no wider than, whatever is absent."""
    width = column.stop.stripped
    if is_on_host(column.stop):
        return None if untested(width) else width
    return p.measure(p.LARGEST, width.args[0].stripped) if width.op is p.ENTRY else None


def indices_in_part(place: Expr) -> tuple[Expr, Expr, Expr]:
    """The part, the row and the column."""
    origin, row, _, column = place.operands
    return origin.stripped.args[1], row, column


def start_of(place: Expr) -> Expr:
    """Of the row that a position is in."""
    if place.op is SLICE:
        return place.args[0]
    origin, row, stride, _ = place.operands
    return p.add(origin, row if stride is p.ONE else p.mul(row, stride))


def as_slice(place: Expr) -> Expr:
    """The one form that kernels know. A single element needs none."""
    start, column = start_of(place), place.operands[-1]
    if column.column:
        return node(SLICE, Kind.INT, start, column)
    return start if column is p.ZERO else p.add(start, column)


def multiples(value: Expr) -> list[Expr]:
    """Numbers and lists that the host has. What divides all of those divides the value too."""
    value = value.stripped
    if is_on_host(value) and not untested(value):
        return [value]
    if value.op is p.ENTRY:
        return [value.args[0].stripped]
    if value.op in (p.ADD, p.SUB):
        return [*multiples(value.args[0]), *multiples(value.args[1])]
    if value.op is p.IF:
        return [*multiples(value.args[1]), *multiples(value.args[2])]
    if value.op is p.MUL:  # either factor would do, and a width usually comes last
        known = (multiples(factor) for factor in reversed(value.args))
        return next((own for own in known if p.ONE not in own), [p.ONE])
    return [p.ONE]
