"""What the front end, `derive` and the passes ask of a nest of loops."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import takewhile

from . import primitives as p
from .analysis import implied, variables
from .expr import Expr, substitute


def loop_variables(*roots: Expr) -> list[Expr]:
    """The free variables, without those that run along a row."""
    return [var for var in variables(*roots) if var.op is p.INDEX]


def independent(levels: Sequence[Expr]) -> list[Expr]:
    """The variables that it takes to name an iteration. A row also tells its segment."""
    return [var for var in levels if var not in implied(levels, set(levels) - {var})]


def common_prefix(each: Sequence[tuple[Expr, ...]]) -> tuple[Expr, ...]:
    alike = takewhile(lambda exprs: len(set(exprs)) == 1, zip(*each, strict=False))
    return tuple(exprs[0] for exprs in alike)


def rows_of_segments(row: Expr, segment: Expr, start: Expr, stop: Expr) -> tuple[Expr, Expr]:
    """The range of `row` over all segments from `start` to `stop`."""
    # `start` is the lesser. Saying so proves it to be in the table of starts wherever `stop` is.
    ends = (p.measure(p.MIN, start, stop), stop)
    first, last = (substitute(row.start, {segment.name: end}) for end in ends)
    return first, last
