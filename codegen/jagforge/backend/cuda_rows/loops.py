"""Divides a step's loops into the outer ones, of which a team takes an iteration, and the rest."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import reduce

from ...ir import primitives as p
from ...ir.analysis import is_dense, untested
from ...ir.expr import FLOATS, Expr, walk
from ...ir.sinks import Stores
from ...ir.step import Step
from ..cpp import CppPrinter
from ..rows import tree
from ..rows.scope import FreeVariables


def is_index_loop(expr: Expr) -> bool:
    return expr.op in (p.REDUCE, tree.EACH) and expr.args[1].op is p.INDEX


def is_on_host(var: Expr) -> bool:
    """Whether the host can tell its range, whatever is absent."""
    return is_dense(var) and not untested(var.stop)


def _is_float_sum(expr: Expr) -> bool:
    return is_index_loop(expr) and expr.value is p.SUM and expr.kind in FLOATS


class Loops:
    """`labels` are the YAML's names for values."""

    def __init__(self, outer: list[Expr], body: Expr, labels: dict[Expr, str]) -> None:
        self.outer, self.body, self.labels, self.free = outer, body, labels, FreeVariables()
        self.root = reduce(lambda inside, var: tree.each(var, inside), outer[::-1], body)
        inner = [e for e in walk(self.body) if is_index_loop(e)]
        # The loops that a team shares out: those that need no other inner loop around them.
        self.shared = [e for e in inner if self.indices(e) <= set(self.outer)]
        self.nested = len(inner) > len(self.shared)
        self.inner_stores = any(e.op is tree.EACH for e in self.shared)

    def indices(self, expr: Expr) -> set[Expr]:
        """The free variables other than a column."""
        return {var for var in self.free(expr) if var.op is p.INDEX}

    @property
    def in_order(self) -> bool:
        """Whether a sum may be compared with its own value from inside a loop over the outer range,
        as when a gradient looks for a maximum. Both must then add in one order, so one group adds.
        """
        extremes = (e for e in walk(self.body) if is_index_loop(e) and is_dense(e.args[1]))
        return any(map(_is_float_sum, self.shared)) and any(
            _is_float_sum(part) and extreme.args[1] in self.free(part)
            for extreme in extremes
            if extreme.value in (p.GREATEST, p.LEAST)
            for part in walk(extreme.args[0])
        )

    def count(self, cpp: CppPrinter) -> str:
        return _product([cpp.operand(var.stop, 6) for var in self.outer])

    def inner_count(self, cpp: CppPrinter, most_rows: Callable[[Expr], str]) -> str:
        """About how many iterations the longest of the shared loops has, in all."""
        counts = []
        for var in (loop.args[1] for loop in self.shared):
            size = cpp(var.stop) if is_on_host(var) else most_rows(var)
            again = (v for v in self.outer if v not in self.free(var))
            counts.append(_product([size, *(cpp(v.stop) for v in again)]))
        return f"jf::teams::greatest({{{', '.join(dict.fromkeys(counts))}}})"


def loops_of(step: Step) -> Loops:
    assert isinstance(step.sink, Stores)
    simplify = tree.Simplifier()
    outer = [simplify.apply(step.levels[0])]
    writes = [tree.write_of(store, step, simplify) for store in step.sink.stores]
    while level := _next_outer(writes):
        outer.append(level)
        writes = [replace(write, levels=write.levels[1:]) for write in writes]
    return Loops(outer, tree.nest(writes), simplify.labels)


def _next_outer(writes: list[tree.Write]) -> Expr | None:
    """A dense loop, such as one over heads, if the loops in it are the ones to share out."""
    level, *others = {write.levels[0] if write.levels else None for write in writes}
    if others or not level or level.op is not p.INDEX or not is_on_host(level):
        return None
    reductions = [e for e in walk(*(write.store for write in writes)) if is_index_loop(e)]
    deeper = any(var.op is p.INDEX for write in writes for var in write.levels[1:])
    has_loops, free = deeper or bool(reductions), FreeVariables()
    return level if has_loops and all(level in free(e) for e in reductions) else None


def _product(factors: list[str]) -> str:
    return reduce("jf::saturating_mul({}, {})".format, factors)
