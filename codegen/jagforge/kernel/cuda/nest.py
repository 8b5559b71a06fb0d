"""Divides a step's loops into the outer ones, of which a team takes an iteration, and the rest."""

from __future__ import annotations

from dataclasses import replace
from functools import reduce

from ...ir import primitives as p
from ...ir.analysis import is_dense, untested
from ...ir.expr import FLOATS, Expr, walk
from ...ir.step import Step
from .. import tree
from ..names import Labels
from ..scope import FreeVariables
from ..tree import is_index_loop


def has_host_range(var: Expr) -> bool:
    """Whether the host can tell its range, whatever is absent."""
    return is_dense(var) and not untested(var.stop)


def _is_float_sum(expr: Expr) -> bool:
    return is_index_loop(expr) and expr.value is p.SUM and expr.kind in FLOATS


class Nest:
    def __init__(self, outer: list[Expr], body: Expr, labels: Labels) -> None:
        self.outer, self.body, self.labels, self.free = outer, body, labels, FreeVariables()
        self.root = reduce(lambda inside, var: tree.each(var, inside), outer[::-1], body)
        self.inner = [e for e in walk(body) if is_index_loop(e)]
        # The loops that a team shares out: those that need no other inner loop around them.
        self.shared = [e for e in self.inner if self.indices(e) <= set(outer)]

    def indices(self, expr: Expr) -> set[Expr]:
        """The free variables other than a column."""
        return {var for var in self.free(expr) if var.op is p.INDEX}

    @property
    def in_order(self) -> bool:
        """Whether a sum may be compared with its own value from inside a loop over the outer range,
        as when a gradient looks for a maximum. Both must then add in one order, so one group adds.
        """
        extremes = (
            e for e in self.inner if e.value in (p.GREATEST, p.LEAST) and is_dense(e.args[1])
        )
        return any(map(_is_float_sum, self.shared)) and any(
            _is_float_sum(part) and extreme.args[1] in self.free(part)
            for extreme in extremes
            for part in walk(extreme.args[0])
        )


def nest_of(step: Step) -> Nest:
    labels = Labels()
    first, writes = tree.writes_of(step, labels)
    outer = [first]
    while level := _next_outer(writes):
        outer.append(level)
        writes = [replace(write, levels=write.levels[1:]) for write in writes]
    return Nest(outer, tree.nest(writes), labels)


def _next_outer(writes: list[tree.Write]) -> Expr | None:
    """A dense loop, such as one over heads, if the loops in it are the ones to share out."""
    level, *others = {write.levels[0] if write.levels else None for write in writes}
    if others or not level or level.op is not p.INDEX or not has_host_range(level):
        return None
    reductions = [e for e in walk(*(write.store for write in writes)) if is_index_loop(e)]
    deeper = any(var.op is p.INDEX for write in writes for var in write.levels[1:])
    has_loops, free = deeper or bool(reductions), FreeVariables()
    return level if has_loops and all(level in free(e) for e in reductions) else None
