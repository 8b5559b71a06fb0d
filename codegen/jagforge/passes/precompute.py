"""Computes a reduction into a temporary, where the loops around it would repeat it.

In `out[i, j] = x[i, j] / sum(x[k, j] for k in N)`, the sum does not depend on `i`. It cannot be
hoisted, as the loop over `j` lies inside that over `i`, so a step before computes it for each `j`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from ..ir import primitives as p
from ..ir.algebra import same
from ..ir.analysis import (
    all_given,
    can_speculate,
    chained,
    is_dense,
    jointly,
    segment_of,
    untested,
    variables,
)
from ..ir.builder import Builder, rewrite_steps
from ..ir.expr import FLOATS, Expr, Kind, Rule, rewrite, rewriter, substitute, walk
from ..ir.graph import Op
from ..ir.loops import dropped_loops, extents_of, loop_variables
from ..ir.sinks import Store, Stores, stores_of, when_any
from ..ir.speculation import is_a_picked_tensor, speculable
from ..ir.step import Step
from ..ir.traverse import mapped, replacing
from .evaluation import where_evaluated
from .inversion import as_write
from .numbering import Preparation
from .temporaries import Kept, kept, kept_at, kind_of_sum, row_sources, widest


def is_float_reduction(expr: Expr) -> bool:
    return expr.op is p.REDUCE and expr.kind in FLOATS and expr.args[1].op is p.INDEX


def compared_extremes(*roots: Expr) -> set[Expr]:
    """The reductions that are compared with their own terms, as in `s[i] == max(s[k] for k ...)`.

    They must stay in their kernel. Another kernel might round the terms differently, and then no
    term would equal the extreme.
    """
    tests = (e for e in walk(*roots) if e.op in p.COMPARISONS and e.inexact)
    pairs = ((a.stripped, b) for test in tests for a, b in (test.args, test.args[::-1]))
    reductions = ((a, b) for a, b in pairs if a.op is p.REDUCE and a.kind in FLOATS)
    return {a for a, b in reductions if a.args[0].plain is b.plain}


def _is_per_segment(row: Expr) -> bool:
    is_reduction = is_float_reduction(row) and segment_of(row.args[1])
    return bool(is_reduction) and all(map(is_dense, variables(row)))


def precomputed(builder: Builder, value: Expr, levels: Sequence[Expr], when: Expr) -> Kept | None:
    """Makes a temporary for a reduction, if a small one will do: one with a number for each
    iteration of `levels`, or with a row for each segment."""
    if value.column:
        sources = row_sources(builder, value)
        if not _is_per_segment(value) or len(sources) != 1 or not sources[0].always_there:
            return None
    return kept(builder, value, levels, jointly(when, all_given(untested(value))))


def is_a_later_size(builder: Builder, size: Expr) -> bool:
    later = (own for t in builder.tensors.values() if t.is_floating for own in t.shape[1:])
    return any(same(size, other) for other in later)


def is_long(builder: Builder, total: Expr) -> bool:
    """Whether a reduction goes over rows, and not over heads or columns."""
    var = total.args[1]
    is_short = var.stop.op is p.CONST or is_a_later_size(builder, var.stop)
    return var.op is p.INDEX and not is_short


def takes_linear_memory(builder: Builder, value: Expr) -> bool:
    """Whether at most one of its loops goes over rows. The others go over heads or columns, or over
    what else is a later size of a floating tensor."""
    if (sizes := extents_of(loop_variables(value))) is None:
        return False
    return sum(not is_a_later_size(builder, size) for size in sizes.values()) < 2


@dataclass(frozen=True)
class _Nest:
    """The loops around an expression, outermost first. `accumulate` may put others in place of the
    first `joint` of them, and then nothing can be hoisted out of only some of those."""

    loops: tuple[Expr, ...]
    joint: int = 0

    @staticmethod
    def of(store: Store) -> _Nest:
        if not store.adds:
            return _Nest(store.levels)
        dropped = dropped_loops(store.levels, store.place)  # which become sums, so go innermost
        stated = tuple(var for var in store.levels if var not in dropped)
        is_plain = all(index.op in (*p.LOOP_VARIABLES, p.CONST) for index in store.indices)
        return _Nest((*stated, *dropped), 0 if is_plain else len(stated))

    def needed_by(self, expr: Expr) -> tuple[Expr, ...]:
        return tuple(var for var in self.loops if var.name in expr.names)

    def _has_scope_for(self, needed: tuple[Expr, ...]) -> bool:
        return needed == self.loops[: len(needed)] and not 0 < len(needed) < self.joint

    def repeats(self, expr: Expr) -> bool:
        return not self._has_scope_for(self.needed_by(expr))

    def has_table(self, expr: Expr) -> bool:
        """Whether a kernel can keep the number for each value of its one inner variable."""
        *outer, inner = self.needed_by(expr)
        skipped = (var for var in self.loops[: self.loops.index(inner)] if var not in outer)
        is_exchanged = any(inner.name in var.names for var in skipped)
        is_replaced = self.loops.index(inner) < self.joint
        return self._has_scope_for(tuple(outer)) and not (
            expr.column or is_exchanged or is_replaced
        )

    def inside(self, loop: Expr) -> _Nest:
        """For its term. The loop will be hoisted out of those that it does not need."""
        needed = self.needed_by(loop)
        return _Nest(
            (*needed, loop.args[1]), self.joint if needed and not self.repeats(loop) else 0
        )


def _repeated(store: Store, stays: Callable[[Expr], bool]) -> Iterator[tuple[Expr, bool]]:
    """The reductions in it that hoisting cannot help, outermost first: those that need an inner
    loop's variable, but not that of some loop outside it. With each, whether a table could.
    A kernel does not hoist one that `stays`.

    If it takes a row for each row, all that follows from it in the same loops goes with it.
    """
    nest = _Nest.of(store)
    # A grouping notes the numbers of each iteration, in the loops as they are.
    for_numbers = _Nest(nest.loops) if nest.joint and not as_write(store) else nest
    pending, seen = [(root, root, nest) for root in (store.value, store.condition)], set()
    for expr, whole, around in pending:
        if not expr.has_loop or expr.op is p.FOLD or (expr, whole, around) in seen:
            continue
        seen.add((expr, whole, around))
        if whole.kind not in FLOATS or around.needed_by(whole) != around.needed_by(expr):
            whole = expr
        own = for_numbers if around is nest and not expr.column else around
        if expr.op is p.REDUCE and own.repeats(expr):
            is_large = expr.column and expr.args[1].op is p.INDEX and not _is_per_segment(expr)
            yield whole if is_large else expr, own.has_table(expr)
        if expr.op is p.REDUCE and stays(expr) and own.needed_by(expr) != own.loops:
            yield expr, False
        if expr.op is p.REDUCE and expr.args[1].op is p.INDEX:
            pending += [(end, end, around) for end in expr.args[1].args]
            pending.append((expr.args[0], expr.args[0], own.inside(expr)))
        else:
            pending += [(operand, whole, around) for operand in expr.operands]


def _is_clamped(var: Expr) -> bool:
    """Whether its range lies within one that needs no check, so it cannot be of any length."""
    limits = chained(var.start, p.MAX), chained(var.stop, p.MIN)
    return all(any(map(can_speculate, own)) for own in limits)


def _can_be_made_safe(value: Expr) -> bool:
    loops = (var for e in walk(value) for var in e.bound if var.args)
    is_plain = not any(e.op in (p.GUARD, p.FOLD) or is_a_picked_tensor(e) for e in walk(value))
    return value.anchored and is_plain and all(map(_is_clamped, loops))


def _has_plain_range(var: Expr) -> bool:
    return all(can_speculate(end) or _can_be_made_safe(end) for end in var.args)


def _with_safe_ranges(builder: Builder, unchecked: Sequence[Expr]) -> Rule:
    """A step before runs these loops also where the program does not reach them, and so has not
    checked their ranges. The rule gives them ends that test themselves."""
    safe: dict[Expr, Expr] = {}
    for var in unchecked:
        own = rewrite(var, lambda expr: safe.get(expr, expr))
        safe[own] = own.with_args(speculable(end, builder.tensors) for end in own.args)
    return rewriter(lambda expr: safe.get(expr, expr))


def _kept(
    builder: Builder, step: Step, value: Expr, has_table: bool, at_any_size: bool, strays: bool
) -> Kept | None:
    """A small temporary is always worth it. One with an entry for each pair of rows is made only
    `at_any_size`, where nothing else keeps the work from growing. A loop that `strays` may leave
    its tensors wherever the program does not reach it."""
    levels = loop_variables(value)
    users = [s for s in stores_of(step) if value in walk(s.value, s.condition)]
    when = jointly(when_any(step, users), all_given(untested(value)))
    if value.column and not widest(value.column):
        return None
    is_linear = takes_linear_memory(builder, value)
    if not any(e.op is p.REDUCE and e.args[1].op is p.INDEX for e in walk(value)):
        if has_table or not (is_linear or at_any_size):  # it only goes along rows, as a dot does
            return None
    elif value.column and not (is_linear or _is_per_segment(value) or at_any_size):
        return None
    # To ask where a test is needed takes further tests, each of which would be kept in turn.
    if is_safe := value.kind is Kind.BOOL and not strays and _can_be_made_safe(value):
        value = speculable(value, builder.tensors)
    found = kept(builder, value, levels, when)
    if not found and at_any_size and not has_table:
        number, count = Preparation(builder, step, when).numbered(tuple(levels))
        found = kept_at(builder, value, levels, {p.pinned(number): count}, when)
    if not found or is_safe or not (value.anchored or strays):
        return found
    load = found.load if value.kind in FLOATS else p.pinned(found.load)
    return Kept(where_evaluated(builder, found.store, value, users), load)


@dataclass(frozen=True)
class _Purpose:
    """The value that a step is there to compute, and whether that is for the sake of some test.

    The step also tests where the value is needed. A step for that test would have tests too, and
    so on without end. So for a test, only parts of the value get further steps.
    """

    value: Expr
    for_a_test: bool

    def excludes(self, other: Expr) -> bool:
        return other is self.value or (self.for_a_test and other not in walk(self.value))


def precompute_in(
    builder: Builder,
    step: Step,
    at_any_size: bool,
    stays: Callable[[Expr], bool] = lambda _: False,
    purpose: _Purpose | None = None,
) -> list[Step]:
    """What is left of the step. Those that it needs are added to the program."""
    stores = stores_of(step)
    fixed = compared_extremes(*(store.value for store in stores))
    for value, has_table in (found for store in stores for found in _repeated(store, stays)):
        if value.stripped in fixed or (purpose and purpose.excludes(value)):
            continue
        unchecked = [v for v in loop_variables(value) if not all(map(can_speculate, v.args))]
        if unchecked and not (at_any_size and all(map(_has_plain_range, unchecked))):
            continue
        safe = _with_safe_ranges(builder, unchecked)
        user, own, goal = (
            mapped((step, value, purpose), safe) if unchecked else (step, value, purpose)
        )
        if found := _kept(builder, user, own, has_table, at_any_size, bool(unchecked)):
            title = f"{step.title}: a {kind_of_sum(own)} that it needs often"
            filling = replace(user, title=title, sink=Stores((found.store,)), levels=())
            loops = zip(loop_variables(own), found.store.levels, strict=True)
            renamed = substitute(own, {var.name: level for var, level in loops})
            for_a_test = own.kind is Kind.BOOL or bool(goal and goal.for_a_test)
            inner = _Purpose(renamed, for_a_test)
            filled = precompute_in(builder, filling, at_any_size, stays, inner)
            builder.program += filled
            user, goal = mapped((user, goal), replacing(own, found.load))
            return precompute_in(builder, user, at_any_size, stays, goal)
    return [step]


def precompute(op: Op) -> Op:
    """A derived backward must keep to the work of its forward, whatever memory that takes."""
    return rewrite_steps(op, partial(precompute_in, at_any_size=op.recomputing is not None))
