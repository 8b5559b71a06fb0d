"""The definition of each sink, written for plainness. Kernels must give these results and errors.

Every tensor that a step writes starts as zeros.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import reduce, singledispatch
from itertools import accumulate, pairwise
from typing import Any

from ..ir import access, sinks
from ..ir import primitives as p
from ..ir.expr import INT_MAX, INT_MIN, Expr, Kind
from ..ir.sinks import WORD, Direction, Store, checks_in
from ..ir.step import Reduction, Sink
from ..ir.tensor import Tensor
from .buffers import Buffer
from .steps import StepRun
from .user_code import function_in

_SUM = p.name("the sum", Kind.INT)


@singledispatch
def run_sink(sink: Sink, run: StepRun) -> None:
    raise NotImplementedError(f"{type(sink).__name__} has no definition")


# Computed values


@run_sink.register(sinks.Elements)
@run_sink.register(sinks.SegmentMap)
def _in_order(_: Sink, run: StepRun) -> None:
    run.store(run.compute_all())


@run_sink.register
def _scatter(_: sinks.Scatter, run: StepRun) -> None:
    placed = {}
    for iteration, values in zip(run.iterations(), run.compute_all(), strict=True):
        if values["at"] in placed:
            run.function("report_repeat")(*iteration)
        placed[values["at"]] = values
    run.store([placed[at] for at in range(len(placed))])


@run_sink.register
def _segment_reduce(sink: sinks.SegmentReduce, run: StepRun) -> None:
    compute, finish, results = run.function("compute"), run.function("finish"), []
    for (segment,) in run.iterations(run.step.levels[:1]):
        terms = [compute(segment, *i) for i in run.iterations(run.step.levels[1:])]
        reduced = (_reduced(r, [term[r.key] for term in terms]) for r in sink.reductions)
        results.append(finish(segment, *reduced))
    run.store(results)


def _reduced(reduction: Reduction, terms: list[Any]) -> Any:
    reducer = reduction.reducer
    total = reduce(reducer.combine, terms, reducer.identity(reduction.kind).value)
    return total if reduction.kind is Kind.FLOAT else _saturated(total)


def _saturated(total: int) -> int:
    return min(max(total, INT_MIN), INT_MAX)


@run_sink.register
def _distinct(sink: sinks.Distinct, run: StepRun) -> None:
    keys = run.buffer(sink.keys).elements
    counts = sorted(Counter(keys).items())
    padding = [0] * (len(keys) - len(counts))
    run.assign(sink.count, [len(counts)])
    run.assign(sink.values, [*(key for key, _ in counts), *padding])
    run.assign(sink.starts, [*accumulate([0, *(count for _, count in counts), *padding])])
    run.assign(sink.order, sorted(range(len(keys)), key=keys.__getitem__))


@run_sink.register
def _stores(sink: sinks.Nests, run: StepRun) -> None:
    present = [target for target in sink.outputs if run.buffer(target) is not None]
    found = {target: run.buffer(target).tensor.view(-1).tolist() for target in present}
    for levels, items in sink.loops:
        dense, check = checks_in(levels, items)
        if check.can_fail:
            for _ in run.iterations(dense):
                run.value(check)
        if stores := [item for item in items if isinstance(item, Store) and item.target in found]:
            writers = [_writer(run, store, found[store.target]) for store in stores]
            for _ in run.iterations(levels):
                for write in writers:
                    write()
    for target, values in found.items():
        adds = any(store.adds for store in sink.stores if store.target is target)
        if adds and target.element_kind is Kind.INT:
            check = access.stored_sum(target, _SUM)
            for value in values:
                run.names[_SUM.name] = _saturated(value)
                run.value(check)
        run.buffer(target).assign(values)


@run_sink.register
def _recurrence(sink: sinks.Recurrence, run: StepRun) -> None:
    dense, check = checks_in(sink.outer, [sink.checks])
    for _ in run.iterations(dense) if check.can_fail else ():
        run.value(check)
    present = [target for target in sink.outputs if run.buffer(target) is not None]
    found = {target: run.buffer(target).tensor.view(-1).tolist() for target in present}
    writers = [
        (s.levels, _writer(run, s, found[s.target])) for s in sink.stores if s.target in found
    ]

    def write(levels: tuple[Expr, ...]) -> None:
        for own, writer in writers:
            if own == levels:
                writer()

    def advance(parts: Iterable[Expr]) -> None:
        values = [
            [run.value(part) for _ in run.iterations([s.column])] if s.column else run.value(part)
            for s, part in zip(sink.states, parts, strict=True)
        ]
        run.names.update(zip(((p.STATE, s.name) for s in sink.states), values, strict=True))

    time = sink.over[-1]
    for _ in run.iterations(sink.outer):
        advance(state.first for state in sink.states)
        for (at,) in sorted(run.iterations([time]), reverse=sink.reverse):
            run.names[time.name] = at
            write(sink.over)
            advance(state.next for state in sink.states)
        write(sink.outer)
    for target, values in found.items():
        run.buffer(target).assign(values)


def _writer(run: StepRun, store: Store, values: list[Any]) -> Callable[[], None]:
    """What the store does in one iteration of its loops."""
    names, columns = run.names, [store.place.column] if store.place.column else []
    condition, place, term = map(run.evaluator, (store.condition, store.place, store.value))

    def write() -> None:
        for _ in run.iterations(columns):
            if condition(names, {}):
                at, value = place(names, {}), term(names, {})
                values[at] = values[at] + value if store.adds else value

    return write


@run_sink.register
def _clear(sink: sinks.Clear, run: StepRun) -> None:
    run.clear(sink.target, *run.compute_all())


# Where rows lie


@run_sink.register
def _scan(sink: sinks.Scan, run: StepRun) -> None:
    run.assign(sink.starts, [0, *accumulate(one["length"] for one in run.measure())])


@run_sink.register
def _copy_or_scan(sink: sinks.CopyOrScan, run: StepRun) -> None:
    _scan(sink, run)
    run.names[sink.copied.name] = False


@run_sink.register
def _measure(sink: sinks.Measure, run: StepRun) -> None:
    runs = run.names[sink.runs.name] = run.measure()
    if sink.in_order_within is None:
        return
    end = 0
    for iteration, one in zip(run.iterations(), runs, strict=True):
        if count := one.get("copied", one["length"]):
            if one["from"] < end:
                run.function("report_disorder")(*iteration)
            end = one["from"] + count


@run_sink.register
def _mark(sink: sinks.Mark, run: StepRun) -> None:
    computed = run.compute_all()
    words = [0] * (len(computed) // WORD + 1)
    for at, values in enumerate(computed):
        words[at // WORD] |= values["length"] << at % WORD
    run.assign(sink.marks, [p.wrapped(word, Kind.INT) for word in words])
    run.store(computed)


@run_sink.register
def _sort(sink: sinks.Sort, run: StepRun) -> None:
    keys = [(key != key, key if key == key else 0) for key in run.buffer(sink.keys).elements]
    starts = run.buffer(sink.starts).elements if sink.starts else [0, len(keys)]
    segments, limit, descending = map(run.value, (sink.segments, sink.limit, sink.descending))
    slots = len(keys) if limit < 0 else segments * limit
    run.afford(slots)
    order, positions = [-1] * slots, [-1] * slots
    for segment, (start, stop) in enumerate(pairwise(starts[: segments + 1])):
        own = sorted(range(start, stop), key=keys.__getitem__, reverse=descending)
        first, kept = (start, own) if limit < 0 else (segment * limit, own[:limit])
        for slot, element in enumerate(kept, first):
            order[slot], positions[slot] = element, element - start
    run.assign(sink.order, order)
    run.assign(sink.positions, positions)


# Whole rows. An index map is a list of pairs: a packed row, and the loose row that it stands for.

Pairs = Iterator[tuple[int, int]]


def _move(direction: Direction, packed: Buffer, loose: Buffer, pairs: Pairs) -> None:
    if packed.tensor.numel() == 0 or loose.tensor.numel() == 0:
        return  # rows of no width can be too many to list
    listed = list(pairs)
    packed_rows, loose_rows = [pair[0] for pair in listed], [pair[1] for pair in listed]
    if direction is Direction.GATHER:
        packed.rows[packed_rows] = loose.rows[loose_rows]
    elif direction is Direction.SCATTER:
        loose.rows[loose_rows] = packed.rows[packed_rows]
    else:
        loose.sum_of(packed, loose_rows, packed_rows)


@run_sink.register
def _pick_rows(sink: sinks.PickRows, run: StepRun) -> None:
    compute, levels = run.function("compute"), run.step.levels
    packed, loose = (run.items(tensor) for tensor in sink.sides(sink.copies[0]))
    for (group,) in run.iterations(levels[:1]):
        rows = [compute(group, *pick)["row"] for pick in run.iterations(levels[1:])]
        _move(sink.direction, packed[group], loose[group], enumerate(rows))


_Mapped = sinks.FollowOrder | sinks.CopyMarked | sinks.MoveRuns


@run_sink.register(sinks.FollowOrder)
@run_sink.register(sinks.CopyMarked)
@run_sink.register(sinks.MoveRuns)
def _move_rows(sink: _Mapped, run: StepRun) -> None:
    for move in (move for move in sink.copies if run.buffer(move.target)):
        packed_tensor, loose_tensor = sink.sides(move)
        loose = run.value(loose_tensor.rows(sink.merged))
        packed = run.buffer(packed_tensor).as_rows(run.value(sink.rows), loose)
        if isinstance(sink, sinks.MoveRuns) and sink.fill is not None:
            packed.fill(run.value(sink.fill))
        _move(sink.direction, packed, loose, _index_map(sink, run))


def _index_map(sink: _Mapped, run: StepRun) -> Pairs:
    if isinstance(sink, sinks.FollowOrder):
        yield from (pair for pair in enumerate(run.buffer(sink.order).elements) if pair[1] >= 0)
    elif isinstance(sink, sinks.CopyMarked):
        words = run.buffer(sink.marks).elements
        marked = (at for at in range(WORD * len(words)) if words[at // WORD] >> at % WORD & 1)
        yield from enumerate(marked)
    else:
        at = 0
        for number, one in enumerate(run.value(sink.runs)):
            first = run.buffer(sink.starts).elements[one["from"]] if sink.starts else one["from"]
            for k in range(one.get("copied", one["length"])):
                yield (number if sink.repeats else at + k), first + k
            at += one["length"]


@run_sink.register
def _sum_runs(_: sinks.SumRuns, run: StepRun) -> None:
    runs, ((target, source),) = run.measure(), run.moves
    for row, (iteration, one) in enumerate(zip(run.iterations(), runs, strict=True)):
        if not target.sum_row(row, source.tensor[one["from"] : one["from"] + one["length"]]):
            run.function("report_overflow")(*iteration)


@run_sink.register
def _add_rows(sink: sinks.AddRows, run: StepRun) -> None:
    for terms in sink.sums:
        if run.buffer(terms.target) is not None:
            _sum_terms(terms, run)


def _sum_terms(terms: sinks.RowTerms, run: StepRun) -> None:
    target, width = run.buffer(terms.target), run.value(terms.width)
    keys, picks, source = (run.buffer(t).elements for t in (terms.keys, terms.picks, terms.source))
    weights = run.buffer(terms.weights).elements if terms.weights else [1.0] * len(keys)
    sums = [0.0] * target.tensor.numel()
    for key, pick, weight in zip(keys, picks, weights, strict=True):
        if 0 < key * width <= len(sums) and 0 <= pick * width < len(source):
            for column in range(width):
                sums[(key - 1) * width + column] += weight * source[pick * width + column]
    target.assign(sums)


@run_sink.register
def _multi_copy(sink: sinks.MultiCopy, run: StepRun) -> None:
    axis, pieces = sink.runs.axis, _pieces(sink.runs, run)
    packed, loose = ([b for t in side for b in run.items(t)] for side in (sink.packed, sink.loose))
    if not sink.adds:
        targets, sources = ([_by_band_and_row(b, axis) for b in side] for side in (packed, loose))
        if any(map(len, targets)):
            for owner, place, item, rows in pieces:
                targets[owner][:, place] = sources[item][:, rows]
        return
    terms = [buffer and buffer.precise.movedim(axis, 0) for buffer in packed]
    sums = [buffer and buffer.precise.movedim(axis, 0).clone() for buffer in loose]
    for owner, place, item, rows in pieces:
        if packed[owner] and loose[item]:
            for row, term in zip(rows, terms[owner][place], strict=True):
                sums[item][row] += term
    for buffer, total in zip(loose, sums, strict=True):
        if buffer:
            buffer.tensor.copy_(total.movedim(0, axis))


def _pieces(runs: sinks.RunArrays, run: StepRun) -> Iterator[tuple[int, slice, int, list[int]]]:
    """For each run: its packed tensor and rows, and the loose tensor and rows that they are."""
    arrays = (runs.starts, runs.items, runs.froms, runs.lengths)
    read: list[list[int]] = [run.buffer(array).elements if array else [] for array in arrays]
    starts, items, froms, lengths = read
    each = run.value(runs.each)
    for number, start in enumerate(froms):
        at, room = starts[number], starts[number + 1] - starts[number]
        at -= starts[number - number % each]
        if room and (length := lengths[number] if lengths else room):
            rows = [start + row % length for row in range(room)]
            yield number // each, slice(at, at + room), items[number] if items else 0, rows


def _by_band_and_row(buffer: Buffer, axis: int) -> Any:
    """Its bytes. A band is one index of the sizes before `axis`."""
    shape, rows = buffer.tensor.shape, buffer.merged(axis + 1).rows
    return rows.view(math.prod(shape[:axis]), shape[axis], rows.size(1))


@run_sink.register
def _partition(sink: sinks.Partition, run: StepRun) -> None:
    run.afford(run.value(sink.buckets))
    classify, iterations = run.function("classify"), list(run.iterations())
    buckets = [classify(*iteration)["bucket"] for iteration in iterations]
    computed = run.compute_all()
    order = sorted(range(len(buckets)), key=buckets.__getitem__)
    run.store([computed[element] for element in order])
    for target, source in run.moves:
        _move(Direction.GATHER, target, source, enumerate(order))
    run.assign(sink.chosen, buckets)
    for destinations in (sink.destinations, sink.spare):
        run.assign(destinations, sorted(range(len(order)), key=order.__getitem__))
    if counts := run.buffer(sink.counts):
        segments = run.value(sink.segments)
        cells = Counter(b * segments + i[1] for b, i in zip(buckets, iterations, strict=True))
        counts.assign([cells[cell] for cell in range(counts.tensor.numel())])


@run_sink.register
def _partition_and_compare(sink: sinks.PartitionAndCompare, run: StepRun) -> None:
    _partition(sink, run)
    run.names[sink.agree.name] = False


# Whole tensors


@run_sink.register
def _cumulative_sum(sink: sinks.CumulativeSum, run: StepRun) -> None:
    target, source = (buffer.tensor for buffer in run.moves[0])
    if target.numel() == 0:
        return
    rows = source.view(run.value(sink.rows), -1 if source.numel() else 0)
    rows = rows.double() if rows.is_floating_point() else rows.long()
    sums = rows.new_zeros(len(rows), rows.size(1) + 1)
    sums[:, 1:] = (rows.flip(1) if sink.backward else rows).cumsum(1)
    sums = (sums.flip(1) if sink.backward else sums)[:, sink.shift :]
    target.copy_(sums[:, : target.numel() // len(rows)].reshape(target.shape))


@run_sink.register
def _add_up(sink: sinks.AddUp, run: StepRun) -> None:
    def items(tensor: Tensor) -> list[Any]:
        value = run.value(tensor.whole)
        return value if tensor.is_list else [] if value is None else [value]

    terms = [[x for item in items(term) for x in item.elements] for term in sink.terms]
    sums = [*map(sum, zip(*filter(None, terms), strict=True))]
    if not sums:
        return
    for item in items(sink.total):
        count = item.tensor.numel()
        item.tensor.copy_(item.precise.new_tensor(sums[:count]).view(item.tensor.shape))
        del sums[:count]


@run_sink.register
def _user(sink: sinks.UserSink, run: StepRun) -> None:
    operands: dict[str, Any] = {key: run.value(size) for key, size in sink.sizes.items()}
    operands |= {key: (b := run.buffer(t)) and b.tensor for key, t in sink.tensors.items()}
    function_in(sink.pattern.folder / "reference.py", "reference")(run.compute_all(), **operands)
