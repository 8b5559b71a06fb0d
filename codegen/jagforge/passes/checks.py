"""Moves the guards of a `Stores` step into a step of their own, which runs first.

The kernel that computes on rows is then free to hoist, reorder and vectorise, and which error is
reported does not depend on how it does.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from ..diagnostics import Mistake
from ..ir import groups
from ..ir import primitives as p
from ..ir.analysis import is_dense, is_on_host, root_name, segment_of, untested
from ..ir.builder import Builder, rewrite_steps
from ..ir.common_steps import check_each
from ..ir.expr import Expr, rewrite, rewriter, substitute, walk
from ..ir.graph import Op
from ..ir.intervals import Intervals, only_overflows
from ..ir.loops import rows_of_segments
from ..ir.sinks import Recurrence, Require, Store, Stores, checks_in, when_any
from ..ir.step import Step
from ..ir.tensor import Tensor
from ..ir.traverse import mapped

_LEAST_IN_A_PIECE, _MOST_PIECES = 16, 4096


def split_checks(op: Op) -> Op:
    return rewrite_steps(op, _split)


def _split(builder: Builder, step: Step) -> list[Step]:
    if isinstance(sink := step.sink, Recurrence):
        checks = [*filter(None, [_check(builder, step, sink.outer, [sink.checks])])]
        own = mapped(replace(sink, items=tuple(sink.stores)), rewriter(as_checked))
        return [*checks, replace(step, sink=own, trusts=step.trusts or bool(checks))]
    if not isinstance(sink, Stores):
        return [step]
    checks = [*filter(None, (_check(builder, step, *loop) for loop in sink.loops))]
    if not sink.stores:
        return checks
    unguarded = mapped(Stores(tuple(sink.stores)), rewriter(as_checked))
    return [*checks, replace(step, sink=unguarded, trusts=step.trusts or bool(checks))]


def as_checked(expr: Expr) -> Expr:
    return p.checked(*expr.args[:2]) if expr.op is p.GUARD else expr


def _check(
    builder: Builder, step: Step, levels: tuple[Expr, ...], items: list[Require | Store]
) -> Step | None:
    dense, check = checks_in(levels, items)
    if not check.can_fail:
        return None
    if check.inexact:
        text = "a check depends on floats that come from rows or from a sum"
        hint = "write them to a temporary, and use that in a later step; or store with wrap(...)"
        raise Mistake(step.location, text, hint)
    dense, check = _in_pieces(builder, dense, check) if dense else _by_position(builder, check)
    dense, check = _by_element(dense, _by_intervals(check, builder.tensors))
    title, when = f"{step.title}: its checks", when_any(step, items)
    checking = check_each(title, step.location, dense, when, check)
    return replace(checking, trusts=step.trusts)


def _has_pairs(check: Expr) -> bool:
    """Whether one of its loops has a jagged one inside."""

    def loops(root: Expr) -> Iterator[Expr]:
        return (e for e in walk(root) if e.op is p.REDUCE and e.value is p.ALL)

    return any(not is_dense(e.args[1]) for outer in loops(check) for e in loops(outer.args[0]))


def _by_intervals(check: Expr, tensors: Mapping[str, Tensor], is_inner: bool = False) -> Expr:
    """Skips the loops over pairs, where the bounds of their variables show that all checks pass.

    That is tried for a whole nest, and failing that for each of its inner loops. Only a call that
    comes near to failing then takes quadratic time.
    """
    if not check.has_loop or not check.can_fail:
        return check
    if check.op.lazy:
        return check.with_args(_by_intervals(arg, tensors, is_inner) for arg in check.args)
    if check.op is not p.REDUCE or check.value is not p.ALL:
        return check
    term, var = check.args
    if not (is_inner or _has_pairs(check)):
        return check
    passes = Intervals(tensors, {}, scans=True).passes(check)
    if passes is p.FALSE or not only_overflows(check):
        check = p.reduce(p.ALL, _by_intervals(term, tensors, True), var)
    return p.either(passes, check)


def _by_element(levels: tuple[Expr, ...], check: Expr) -> tuple[tuple[Expr, ...], Expr]:
    """Turns a loop over segments and their rows into one over all rows, if the check does not ask
    which segment a row is in. Threads then get equal shares, however long the segments are."""
    segment = segment_of(check.args[1]) if check.op is p.REDUCE and len(levels) == 1 else None
    if not segment or not segment.limit or segment.number is not levels[0]:
        return levels, check
    term, var = check.args
    if levels[0].name in term.reads | segment.starts.reads or var.stop.anchored:
        return levels, check
    element = p.index(var.name, segment.limit)
    first, last = rows_of_segments(var, levels[0], *levels[0].args)
    outside = p.either(p.test(p.LT, element, first), p.test(p.GE, element, last))
    return (element,), p.either(outside, substitute(term, {var.name: element}))


def _in_pieces(
    builder: Builder, levels: tuple[Expr, ...], check: Expr
) -> tuple[tuple[Expr, ...], Expr]:
    """A loop over the entries of a host's list has few iterations, such as one for each feature.
    The long loop inside is cut into pieces, or each would be left to one thread."""
    *before, loop = p.conjuncts(check)
    if len(levels) != 1 or loop.op is not p.REDUCE or any(part.has_loop for part in before):
        return levels, check
    (outer,), (term, var) = levels, loop.args
    if not any(e.op is p.ENTRY and e.args[1].plain is outer.plain for e in walk(check)):
        return levels, check
    segment, stop = segment_of(var), var.stop.stripped
    if segment and segment.limit and is_on_host(segment.limit):
        usual = p.measure(p.DIV, segment.limit, p.measure(p.MAX, outer.stop, p.ONE))
    elif var.start is p.ZERO and stop.op is p.ENTRY and stop.low >= 0:
        usual = p.measure(p.LARGEST, stop.args[0])
    else:
        return levels, check
    if untested(usual) or any(end.can_fail for end in var.args):
        return levels, check
    count = p.add(p.measure(p.DIV, usual, p.const(_LEAST_IN_A_PIECE)), 1)
    piece = p.index(builder.unused("piece_"), p.measure(p.MIN, count, p.const(_MOST_PIECES)))
    length = p.measure(p.MAX, p.sub(var.stop, var.start), p.ZERO)
    size = p.add(p.measure(p.DIV, length, piece.stop), 1)
    first = p.add(var.start, p.measure(p.MIN, p.mul(piece, size), length))
    last = p.add(first, p.measure(p.MIN, size, p.sub(var.stop, first)))
    own = p.index(var.name, p.measure(p.MIN, last, var.stop), first)
    return (outer, piece), p.both(*before, loop.with_args((substitute(term, {var.name: own}), own)))


def _by_position(builder: Builder, check: Expr) -> tuple[tuple[Expr, ...], Expr]:
    """Turns a loop over distinct values, whose count the host does not know, into one that threads
    can share. If it asks only for the values and their occurrences, that goes over the sorted
    positions, so a value that occurs very often is shared too."""
    is_loop = check.op is p.REDUCE and groups.counts_groups(builder.program, check.args[1])
    if not is_loop:
        return (), check
    term, number = check.args
    (found,) = (g for g in groups.groupings(builder.program) if g.count.name in number.stop.reads)
    entry = p.index(builder.unused("position_"), found.order.numel)
    members = groups.members(builder, found, number)
    key = groups.entry(builder, found.keys, groups.entry(builder, found.order, entry))

    def is_member(var: Expr) -> bool:
        return var.op is p.INDEX and [end.plain for end in var.args] == [*members.plain.args]

    def rule(expr: Expr) -> Expr:
        if expr.op is p.REDUCE and expr.value is p.ALL and is_member(expr.args[1]):
            return substitute(expr.args[0], {expr.args[1].name: entry})
        is_value = expr.op is p.LOAD and root_name(expr) == found.values.name
        return rewrite(key, as_checked) if is_value and expr.args[1].plain is number.plain else expr

    loops = [e for e in walk(term) if e.op.binds and is_member(e.args[-1])]
    has_pairs = any(inner in loops for loop in loops for inner in walk(loop.args[0]))
    if not has_pairs and number.name not in (by_position := rewrite(term, rule)).names:
        return (entry,), by_position
    is_spare = p.test(p.GE, entry, number.stop)
    return (entry,), p.either(is_spare, substitute(term, {number.name: entry}))
