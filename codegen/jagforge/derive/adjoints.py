"""The adjoint of each sink: the steps that carry gradients from what it writes to what it reads."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import singledispatch

from ..ir import access, sinks
from ..ir import arithmetic as ar
from ..ir import primitives as p
from ..ir.access import View
from ..ir.algebra import same
from ..ir.analysis import jointly, root_name
from ..ir.builder import Builder
from ..ir.common_steps import (
    CHOSEN,
    ROOM_CHECK,
    UNBOUNDED,
    check_each,
    check_total,
    failure,
    room_check,
    sum_overflow,
)
from ..ir.dependence import flows, smooth_leaves
from ..ir.expr import Expr, Kind, substituter
from ..ir.graph import Limit
from ..ir.loops import iteration_number
from ..ir.sinks import Direction, Measure, MoveRuns
from ..ir.step import Function, Move, Sink, Step
from ..ir.tensor import Role
from ..ir.traverse import mapped
from . import conditions as c
from .backward import Backward
from .run_forms import follow_each_other, whole_segments


def keeping_destinations(builder: Builder, step: Step) -> list[Step]:
    """Has a partition of floats note where its elements go, which its adjoint needs."""
    if not isinstance(sink := step.sink, sinks.Partition) or sink.spare:
        return [step]
    targets = (*step.writes, *(move.target for move in sink.copies))
    floating = p.any_of(t.when for t in targets if t.is_floating)
    lacking = p.negation(sink.destinations.when) if sink.destinations else p.TRUE
    if p.FALSE in (floating, lacking):
        return [step]
    spare = builder.temporary("destinations_", sink.elements, jointly(step.when, floating, lacking))
    return [replace(step, sink=replace(sink, spare=spare))]


@singledispatch
def add_adjoint(sink: Sink, step: Step, back: Backward) -> None:
    """A sink with no adjoint of its own must not lie on the way of a gradient."""
    if any(back.is_wanted(back.op.tensors[source]) for _, source in flows(step)):
        raise back.refuse("jagforge cannot see into this step's kernels")


@add_adjoint.register
def _user(sink: sinks.UserSink, step: Step, back: Backward) -> None:
    computed = (root_name(e) for e in smooth_leaves(*step.body) if e.op is p.LOAD)
    used = (*(back.op.tensors[name] for name in computed), *(move.source for move in sink.moves))
    if any(map(back.is_wanted, used)):
        raise back.refuse(f"the pattern {sink.pattern.name} has kernels of its own")


# Computed values


@add_adjoint.register
def _elements(_: sinks.Elements, step: Step, back: Backward) -> None:
    back.through_writes(iteration_number(step.levels))


@add_adjoint.register
def _scatter(_: sinks.Scatter, step: Step, back: Backward) -> None:
    back.through_writes(step.functions["compute"].value("at"))


@add_adjoint.register
def _segment_map(_: sinks.SegmentMap, step: Step, back: Backward) -> None:
    back.through_writes(step.levels[1])


@add_adjoint.register
def _segment_reduce(sink: sinks.SegmentReduce, step: Step, back: Backward) -> None:
    (segment, element), compute = step.levels, step.functions["compute"]
    reduced = {r.name: p.reduce(r.reducer, compute.value(r.key), element) for r in sink.reductions}
    finish = mapped(step.functions["finish"], substituter(reduced))
    back.through_writes(segment, finish, [segment])


@add_adjoint.register
def _stores(sink: sinks.Stores, _: Step, back: Backward) -> None:
    back.through(sink.stores)


# Whole tensors and rows


@add_adjoint.register
def _add_up(sink: sinks.AddUp, _: Step, back: Backward) -> None:
    for move in back.reversed_moves(sink.moves):
        back.add_sink(sinks.AddUp(move.target, (move.source,)), move.target.when)


@add_adjoint.register
def _cumulative_sum(sink: sinks.CumulativeSum, _: Step, back: Backward) -> None:
    for move in back.reversed_moves(sink.moves):
        other_way = replace(sink, copies=(move,), backward=not sink.backward, shift=1 - sink.shift)
        back.add_sink(other_way, move.target.when)


@add_adjoint.register
def _pick_rows(sink: sinks.PickRows, step: Step, back: Backward) -> None:
    direction = Direction.ADD if sink.gathers else Direction.GATHER
    for move in back.reversed_moves(sink.moves):
        if sink.gathers:
            back.require_summable(move.target)
        reverse = sinks.PickRows((move,), direction=direction)
        back.add(replace(step, title="", sink=reverse, when=move.target.when))


@add_adjoint.register
def _follow_order(sink: sinks.FollowOrder, step: Step, back: Backward) -> None:
    direction = Direction.SCATTER if sink.gathers else Direction.GATHER
    for move in back.reversed_moves(sink.moves):
        reverse = replace(sink, copies=(move,), direction=direction)
        # The order may be a residual, which a caller of the backward op passes, so it is checked.
        slot = p.index("slot_", sink.order.while_written(step.when).numel)
        row, rows = access.element(back.builder, sink.order, slot), reverse.sides(move)[1].shape[0]
        words = ("the order names row ", row, ", but there are ", rows)
        inside = ar.check(p.test(p.LT, row, rows), *words)
        back.add(check_each("its order", step.location, (slot,), move.target.when, inside))
        back.add_sink(reverse, move.target.when)


@add_adjoint.register
def _partition(sink: sinks.Partition, step: Step, back: Backward) -> None:
    def destination(element: Expr) -> Expr:
        """The backward op gets the destinations as an argument, so each is checked."""
        at = p.checked_below(element, sink.elements)
        place = sink.from_destinations(lambda tensor: access.element(back.builder, tensor, at))
        assert place is not None
        words = ("the destination of element ", element, " is ", place, ", but there are ")
        return ar.as_index(place, sink.elements, *words, sink.elements, " places")

    levels = (p.index("group_", p.ONE), p.index("element_", sink.elements))
    for move in back.reversed_moves(sink.copies):
        functions = {"compute": Function.of(levels, row=destination(levels[1]))}
        gather = sinks.PickRows((move,))
        back.add(Step("", step.location, gather, levels, functions, when=move.target.when))
    if any(tensor.is_floating for tensor in step.writes):
        back.through_writes(destination(step.levels[-1]))


@add_adjoint.register
def _multi_copy(sink: sinks.MultiCopy, step: Step, back: Backward) -> None:
    if sink.adds:
        return add_adjoint.dispatch(Sink)(sink, step, back)
    packed = tuple(filter(None, map(back.gradient, sink.packed)))
    if not packed:
        return
    when = p.any_of(gradient.when for gradient in packed)
    # A source that never has a gradient still keeps its place among the others.
    loose = tuple(
        back.share(t, when) or back.like(t, f"grad_{t.name}_", Role.TEMPORARY, p.FALSE)
        for t in sink.loose
    )
    present = [share for share in loose if share.when is not p.FALSE]
    when = p.any_of(share.when for share in present)
    back.require_summable(present[0])
    if packed[0].is_list or packed[1:]:
        room = room_check(back.builder, step, sink.runs, packed, exact=False)
        back.add(replace(room, title=ROOM_CHECK, when=when))
    back.add_sink(sinks.MultiCopy(sink.runs, packed, loose, adds=True), when)


# Runs. Their measure is no tensor that the forward could keep, so each adjoint measures again.


@add_adjoint.register
def _move_runs(sink: MoveRuns, _: Step, back: Backward) -> None:
    measure = next(step for step in back.op.steps if step.sink.defines is sink.runs)
    moves = back.reversed_moves(sink.copies)
    if not sink.gathers:
        if moves:
            _gather_runs(back, measure, sink, moves)
        return
    by_rows: dict[Expr, list[Move]] = {}
    for move in moves:
        rows = View.generic(move.target).merged(sink.merged).shape[0]
        by_rows.setdefault(next((r for r in by_rows if same(r, rows)), rows), []).append(move)
    for rows, own in by_rows.items():
        limit = Limit(sink.rows, f"the room in {own[0].source.name}", exact=True)
        form = replace(sink, copies=tuple(own), fill=None)
        _return_runs(back, _measured_again(back, measure, own, limit), form, rows)


@add_adjoint.register
def _sum_runs(sink: sinks.SumRuns, step: Step, back: Backward) -> None:
    for move in back.reversed_moves(sink.copies):
        rows, runs = move.target.shape[0], p.name("runs_", Kind.RUNS)
        measure = _measured_again(back, replace(step, sink=Measure(runs, rows)), [move], None)
        form = MoveRuns((move,), runs, move.source.shape[0], in_order=sink.in_order, repeats=True)
        _return_runs(back, measure, form, rows)


def _measured_again(back: Backward, measure: Step, moves: list[Move], limit: Limit | None) -> Step:
    """A step that only measures the same runs, if any of the moves takes place."""
    assert isinstance(measure.sink, Measure)
    compute = measure.functions["compute"]
    functions = {
        "compute": compute.without(compute.cases[0].values.keys() - {"from", "length", "copied"}),
        "check_total": check_total(CHOSEN, limit) if limit else measure.functions["check_total"],
    }
    runs = p.name(back.builder.unused("runs_"), Kind.RUNS)
    sink = Measure(runs, measure.sink.reach, measure.sink.pads)
    when = jointly(back.step.when, c.simplest_or(move.target.when for move in moves))
    return Step("", measure.location, sink, measure.levels, functions, when=when)


def _return_runs(back: Backward, measure: Step, form: MoveRuns, rows: Expr) -> None:
    """Takes packed gradients back to loose ones of so many `rows`, in the cheapest way proven."""
    own, functions = measure.sink, dict(measure.functions)
    assert isinstance(own, Measure)
    sink = replace(form, runs=own.runs, direction=Direction.ADD, in_order=False)
    if form.in_order or follow_each_other(back.builder, measure):
        words = ("run ", " starts before an earlier one ends, which 'in_order' rules out")
        functions["report_disorder"] = failure(measure.levels, *words)
        own, sink = replace(own, in_order_within=rows), replace(sink, direction=Direction.SCATTER)
    elif not form.repeats and (whole := whole_segments(back.builder, measure, rows)):
        functions["compute"], own = whole.compute, Measure(own.runs, UNBOUNDED)
        sink = replace(sink, starts=whole.starts, count=whole.count)
    back.add(replace(measure, sink=own, functions=functions))
    for move in form.copies:
        if sink.rounds:
            back.require_summable(move.target)
        back.add_sink(replace(sink, copies=(move,)), move.target.when)


def _gather_runs(back: Backward, measure: Step, sink: MoveRuns, moves: list[Move]) -> None:
    """The adjoint of a scatter or a sum into runs. A gather takes their starts as rows."""
    if starts := sink.starts:

        def by_rows(values: Mapping[str, Expr]) -> dict[str, Expr]:
            segment = p.checked_below(values["from"], starts.shape[0])
            return {**values, "from": access.element(back.builder, starts, segment)}

        measure = measure.with_functions(compute=measure.functions["compute"].with_values(by_rows))
    measure = _measured_again(back, measure, moves, None)
    if sink.repeats:
        overflow = sum_overflow(measure.levels, moves[0].target)
        measure = measure.with_functions(report_overflow=overflow)
        return back.add(replace(measure, sink=sinks.SumRuns(tuple(moves))))
    assert isinstance(measure.sink, Measure)
    fill = p.const(0.0) if measure.sink.pads else None
    back.add(measure)
    gather = MoveRuns(tuple(moves), measure.sink.runs, sink.rows, fill, merged=sink.merged)
    back.add_sink(gather, measure.when)
