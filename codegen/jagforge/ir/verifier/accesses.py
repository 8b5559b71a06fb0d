"""Lists what must hold for a step to stay inside its tensors and lists.

`x[i, j]` of the shape `[N, D]` needs `0 <= i < N` and `0 <= j < D`. A tuned kernel checks nothing,
so the places that a step computes for it need the same: a run of `length` rows needs
`0 <= from <= rows - length`, and the runs together must fit their target.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from itertools import pairwise, takewhile

from .. import primitives as p
from .. import sinks, slices
from ..algebra import same, sizes_at
from ..analysis import root_name
from ..common_steps import TOTAL, count_of, rows_of
from ..expr import Expr, Kind, Primitive, node, substitute, walk
from ..graph import Op
from ..loops import iteration_number
from ..requirements import requirements
from ..step import Step, value_key
from ..tensor import Role, Tensor
from ..traverse import exprs_in
from .known import Goal, Known


def evaluated_in(step: Step) -> Iterator[Expr]:
    """With the ends of its loops, which are no operands of their variables."""
    return walk(*exprs_in(step), *(end for var in step.variables for end in var.args))


def of_step(op: Op, step: Step, known: Known) -> Iterator[Goal]:
    """A read gets no help from the conditions around it, as a pass may move it out of them."""
    own = {name: function for name, function in step.functions.items() if name != "validate"}
    parts = [(evaluated_in(replace(step, functions=own)), known)]
    if riders := step.functions.get("validate"):  # the first check of each states its own `when`
        parts += [(walk(*exprs_in(case)), known.after(case.checks[0])) for case in riders.cases]
    for evaluated, here in parts:
        for read in evaluated:
            if read.op in p.INDEXED:
                yield from of_read(op, read, here)
    for target in step.writes:
        yield from _of_write(step, target, known)
    yield from _of_sink(op, step, known)


def of_read(op: Op, read: Expr, known: Known) -> Iterator[Goal]:
    (base, index), name = read.args, root_name(read)
    known, count = known.after(base, index), p.measure(p.COUNT, base)
    if read.op is p.ENTRY:
        yield _below(name, index, count, known.given(p.test(p.GIVEN, base)))
        return
    tensor = op.tensors[name]
    if read.op is p.ITEM:
        if tensor.each and (tensor.packed or tensor.role is not Role.ARGUMENT):
            count = tensor.each.stop  # as the host has made them
        yield _below(name, index, count, known.given(tensor.when))
    else:
        item = base.stripped.args[1] if base.stripped.op is p.ITEM else None
        yield from _of_element(tensor, index, known, item)


def _below(subject: str, index: Expr, size: Expr, known: Known) -> Goal:
    return Goal(subject, p.test(p.BELOW, index, size), known)


def _of_element(
    tensor: Tensor, place: Expr, known: Known, item: Expr | None = None
) -> Iterator[Goal]:
    """Each index is below its size, and those sizes fit the tensor, however they divide it."""
    shape = tensor.shape_of_item(item)
    known = known.given(tensor.when, tensor.present).after(place, *shape)
    shape = tuple(map(known.decided, shape))
    if place.op is slices.SLICE:
        start, column = place.args
        yield from _of_run(tensor.name, start, column.stop, reduce(p.mul, shape), known)
        return
    if place.op is slices.IN_PART:  # its origin is an entry, whose own index is tested as that
        for index, size in zip(slices.indices_in_part(place)[1:], place.args[4:], strict=True):
            yield _below(tensor.name, index, size, known)
        return
    sizes, elements = sizes_at(place, shape), reduce(p.mul, tensor.stored or shape)
    yield Goal(tensor.name, p.test(p.LE, reduce(p.mul, sizes), elements), known)
    for index, size in zip(p.indices_of(place), sizes, strict=True):
        yield _below(tensor.name, index, size, known)


def _answers(
    step: Step, known: Known, function: str = "compute"
) -> Iterator[tuple[dict[str, Expr], Known]]:
    """The values of each case, with what is known once the kernel has them."""
    for case in step.functions[function].cases:
        yield dict(case.values), known.given(*case.when).after(*exprs_in(case))


def _of_write(step: Step, target: Tensor, known: Known) -> Iterator[Goal]:
    match step.sink:
        case sinks.Scatter():
            for values, here in _answers(step, known):
                yield from _of_element(target, values["at"], here)
        case sinks.SegmentReduce():
            yield from _of_element(target, step.levels[0], known)
        case sinks.SegmentMap() | sinks.Partition():
            yield from _of_element(target, step.levels[-1], known)
        case _:
            yield from _of_element(target, iteration_number(step.levels), known)


def _of_sink(op: Op, step: Step, known: Known) -> Iterator[Goal]:
    match sink := step.sink:
        case sinks.Nests():
            for store in sink.stores:
                yield from _of_element(store.target, store.place, known)
        case sinks.Clear(target):
            for values, here in _answers(step, known.given(target.when)):
                for pair in pairwise((p.ZERO, values["first"], values["last"], target.numel)):
                    yield Goal(target.name, p.test(p.LE, *pair), here)
        case sinks.Partition():
            for values, here in (*_answers(step, known), *_answers(step, known, "classify")):
                yield _below("its bucket", values["bucket"], sink.buckets, here)
        case sinks.Sort(starts=Tensor() as starts):
            segments = p.measure(p.MAX, p.sub(starts.shape[0], 1), p.ZERO)
            yield Goal(starts.name, p.test(p.LE, sink.segments, segments), known)
        case sinks.SumRuns():
            for move in sink.moves:
                yield from _of_runs(step, move.source, known)
        case sinks.MoveRows():
            for move in sink.moves:
                loose = sink.sides(move)[1]
                yield from _of_map(op, step, loose, known.given(move.target.when, loose.when))
        case sinks.CopyOrScan():  # its kernel tests each run against the target
            source = sink.move.source
            for values, here in _answers(step, known, "locate"):
                yield Goal(source.name, p.test(p.GE, values["length"], p.ZERO), here)
                run = values["from"], values["copied"], source.shape[0]
                yield from _of_run(source.name, *run, here)
        case sinks.MultiCopy():
            yield from _of_multi_copy(op, step, sink, known)


def _of_map(op: Op, step: Step, loose: Tensor, known: Known) -> Iterator[Goal]:
    """For the rows of `loose` that a `MoveRows` names."""
    match sink := step.sink:
        case sinks.PickRows():
            rows = loose.shape_of_item(step.levels[0])[0]
            for values, here in _answers(step, known):
                yield _below(loose.name, values["row"], rows, here)
        case sinks.FollowOrder(gathers=False):  # a backward op may get the order from its caller
            slot = p.index("slot_", known.decided(sink.order.numel))
            inside = p.test(p.LT, bare_load(sink.order, slot), loose.shape[0])
            yield Goal(loose.name, inside, _required_before(op, step, slot, known))
        case sinks.CopyMarked():
            yield from _of_runs(_maker(op, sink.marks.ref), loose, known, sink.merged)
            yield of_total(op, _maker(op, sink.starts.ref), p.LE, sink.rows, known)
        case sinks.MoveRuns():
            measure = _maker(op, sink.runs)
            if sink.starts:
                for values, here in _answers(measure, known):
                    for end in (values["from"], p.add(values["from"], sink.count)):
                        yield _below(sink.starts.name, end, sink.starts.shape[0], here)
            else:
                yield from _of_runs(measure, loose, known, sink.merged)
            if not sink.repeats:
                yield of_total(op, measure, p.LE, sink.rows, known)


def _of_runs(measure: Step, loose: Tensor, known: Known, merged: int = 1) -> Iterator[Goal]:
    rows = reduce(p.mul, loose.shape[:merged])
    for values, here in _answers(measure, known):
        copied = values.get("copied", values["length"])
        yield Goal(loose.name, p.test(p.LE, copied, values["length"]), here)
        if "from" in values:
            yield from _of_run(loose.name, values["from"], copied, rows, here)
        else:  # a filter takes the iteration's own row
            yield _below(loose.name, measure.levels[0], rows, here)


def _of_run(subject: str, start: Expr, length: Expr, rows: Expr, known: Known) -> Iterator[Goal]:
    yield Goal(subject, p.test(p.GE, start, p.ZERO), known)
    yield Goal(subject, p.test(p.GE, length, p.ZERO), known)
    yield Goal(subject, p.test(p.LE, start, p.sub(rows, length)), known)


def _of_multi_copy(op: Op, step: Step, sink: sinks.MultiCopy, known: Known) -> Iterator[Goal]:
    runs, loose, packed = sink.runs, sink.loose, sink.packed
    scan = _maker(op, runs.starts.ref)
    for values, here in _answers(scan, known):
        item = values[value_key(runs.items)] if runs.items else p.ZERO
        length = values[value_key(runs.lengths) if runs.lengths else "length"]
        start, rows = values[value_key(runs.froms)], rows_of(loose, item, runs.axis)
        yield _below(loose[0].name, item, count_of(loose), here)
        yield from _of_run(loose[0].name, start, length, rows, here)
    item = p.index("item_", count_of(packed))
    room = rows_of(packed, item, runs.axis)
    if packed[0].is_list or packed[1:]:
        first, last = (bare_load(runs.starts, p.mul(n, runs.each)) for n in (item, p.add(item, 1)))
        fits = p.test(p.LE, p.sub(last, first), room)
        yield Goal(packed[0].name, fits, _required_before(op, step, item, known))
    else:
        yield of_total(op, scan, p.LE, room, known)


def of_total(op: Op, step: Step, comparison: Primitive, size: Expr, known: Known) -> Goal:
    """How the sum of a step's lengths compares with a size, which may be the name of that sum."""
    for total in op.totals:
        if total.count is None and _maker(op, total.source) is step:
            size = substitute(size, {total.name: p.choice(total.is_given, total.given, TOTAL)})
    known = known.after(*step.functions["check_total"].exprs)
    return Goal("the sum of its lengths", p.test(comparison, TOTAL, size), known)


def _maker(op: Op, made: Expr) -> Step:
    """The step that writes a tensor, or measures some runs."""
    return next(s for s in op.steps if made in (s.sink.defines, *(t.ref for t in s.outputs)))


def _required_before(op: Op, step: Step, var: Expr, known: Known) -> Known:
    """With what the step just before this one has required for each value of the variable."""
    *_, before = takewhile(lambda other: other is not step, op.steps)
    for required in requirements(before):
        if same(known.decided(required.each.stop), var.stop):
            condition = substitute(required.condition, {required.each.name: var})
            known = known.given(p.choice(required.when, condition, p.TRUE))
    return known


def bare_load(tensor: Tensor, at: Expr, item: Expr | None = None) -> Expr:
    """An integer of which only the dtype is known, whatever its tensor is said to hold."""
    base = node(p.ITEM, Kind.TENSOR, tensor.ref, item) if item else tensor.ref
    lows, highs = zip(*tensor.limits, strict=True)
    return node(p.LOAD, Kind.INT, base, at, value=(min(lows), max(highs)))
