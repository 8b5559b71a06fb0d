"""What each pattern means, written for plainness. Kernels must give these results and errors."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from itertools import accumulate, pairwise
from typing import Any

import torch

from ..expr import Kind
from ..model import Reduction
from .steps import StepRun, Values, assign
from .user_code import function_in
from .values import Held, Refusal


def _index(values: list[int]) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int64)


def _gather(target: Held, source: Held, rows: list[int]) -> None:
    target.rows.copy_(source.rows[_index(rows)])


def _sum_into(target: Held, source: Held, rows: list[int]) -> None:
    """In double precision, so that it is the measure of the kernels' rounding."""
    wide = torch.complex128 if target.tensor.is_complex() else torch.float64
    sums = torch.zeros(target.tensor.shape, dtype=wide)
    target.tensor.copy_(sums.index_add_(0, _index(rows), source.tensor.to(wide)))


def map_(run: StepRun) -> None:
    run.store(run.compute_all())


def scatter(run: StepRun) -> None:
    placed = {}
    for index, values in enumerate(run.compute_all()):
        if values["at"] in placed:
            run.function("report_repeat")(index)
        placed[values["at"]] = values
    run.store([placed[at] for at in range(len(placed))])


def scan(run: StepRun) -> None:
    lengths = [values["length"] for values in run.compute_all()]
    total = run.total(lengths)
    if run.step.total:
        run.found_total(total)
    assign(run.operand("starts"), [0, *accumulate(lengths)])


def segment_copy(run: StepRun) -> None:
    segments = run.compute_all()
    total = run.total([segment["length"] for segment in segments])
    if run.step.total:
        run.found_total(total)
    run.store(segments)
    for move in (move for move in run.step.moves if run.held(move.target)):
        dims = run.value(move.source.dims_before(run.size("merged")))
        source = Held(run.names[move.source.name].tensor).merged(dims)
        target = Held(run.held(move.target).tensor.view(total, *source.tensor.shape[1:]))
        if "fill" in run.step.sizes:
            fill(target.tensor, run.value(run.step.sizes["fill"]))
        at, into, out_of = 0, target.rows, source.rows
        for segment in segments if into.numel() else ():
            first, count = segment["from"], segment["copied" if "copied" in segment else "length"]
            into[at : at + count] = out_of[first : first + count]
            at += segment["length"]


def fill(tensor: torch.Tensor, value: float) -> None:
    """An integer takes the whole part of the value. Of the 8-bit floats, only 0 can be had."""
    dtype = tensor.dtype
    if dtype.is_floating_point and dtype.itemsize == 1:
        fits = value == 0
    elif dtype.is_floating_point or dtype.is_complex or dtype is torch.bool:
        fits = True
        tensor.copy_(torch.tensor(value, dtype=torch.float64))
    else:
        limits = torch.iinfo(dtype)
        if fits := math.isfinite(value) and limits.min <= int(value) <= limits.max:
            tensor.copy_(torch.tensor(int(value), dtype=dtype))
    if not fits:
        raise Refusal(f"cannot pad {str(dtype).removeprefix('torch.')} data with {value:g}")


def segment_sum(run: StepRun) -> None:
    segments, (target, source) = run.compute_all(), run.moves[0]
    run.total([segment["length"] for segment in segments])
    for index, segment in enumerate(segments):
        rows = source.tensor[segment["from"] : segment["from"] + segment["length"]]
        if rows.is_floating_point():
            target.tensor[index] = rows.double().sum(0)
        elif rows.numel():
            sums = [sum(column) for column in zip(*rows.view(len(rows), -1).tolist(), strict=True)]
            if (
                not torch.iinfo(rows.dtype).min
                <= min(sums)
                <= max(sums)
                <= torch.iinfo(rows.dtype).max
            ):
                run.function("report_overflow")(index)
            target.tensor[index] = _index(sums).view(rows.shape[1:])


def _turns(run: StepRun) -> Iterator[tuple[int, list[Values]]]:
    """Each segment, with the values of its elements."""
    compute = run.function("compute")
    for segment, elements in enumerate(_runs(run.operand("starts"), 0)):
        yield segment, [compute(segment, element, at) for at, element in enumerate(elements)]


def segment_map(run: StepRun) -> None:
    run.store([values for _, computed in _turns(run) for values in computed])


def _reduced(reduction: Reduction, terms: list[Any]) -> Any:
    low, high = (-math.inf, math.inf) if reduction.kind is Kind.FLOAT else Kind.INT.limits
    if reduction.operation == "sum":
        return sum(terms, 0.0) if reduction.kind is Kind.FLOAT else min(max(sum(terms), low), high)
    return min([high, *terms]) if reduction.operation == "min" else max([low, *terms])


def segment_reduce(run: StepRun) -> None:
    finish, results = run.function("finish"), []
    for segment, computed in _turns(run):
        reduced = (
            _reduced(r, [v[f"{r.name}_term_"] for v in computed]) for r in run.step.reductions
        )
        results.append(finish(segment, *reduced))
    run.store(results)


def cumulative_sum(run: StepRun) -> None:
    target, source = (side.tensor for side in run.moves[0])
    if target.numel() == 0:
        return
    rows = source.view(run.size("rows"), -1 if source.numel() else 0)
    rows = rows.double() if rows.is_floating_point() else rows.long()
    backward, zeros = run.size("backward"), rows.new_zeros(len(rows), 1)
    sums = torch.cat([zeros, (rows.flip(1) if backward else rows).cumsum(1)], 1)
    sums = (sums.flip(1) if backward else sums)[:, run.size("shift") :]
    target.copy_(sums[:, : target.numel() // len(rows)].reshape(target.shape))


def user_pattern(run: StepRun) -> None:
    assert run.step.user is not None
    operands: dict[str, Any] = {key: run.size(key) for key in run.step.user.sizes}
    operands |= {key: (held := run.operand(key)) and held.tensor for key in run.step.tensors}
    function_in(run.step.user.folder / "reference.py", "reference")(run.compute_all(), **operands)


def segment_scatter_add(run: StepRun) -> None:
    segments, starts = run.compute_all(), run.operand("starts").elements
    run.total([segment["length"] for segment in segments])
    rows = [starts[s["from"]] + k for s in segments for k in range(s["length"])]
    for target, source in run.moves:
        _sum_into(target, source, rows)


def _runs(starts: Held | None, total: int) -> list[range]:
    return [range(*ends) for ends in pairwise(starts.elements if starts else (0, total))]


def partition(run: StepRun) -> None:
    count = run.size("segments")
    elements = _runs(run.operand("element_starts"), run.size("elements"))
    turns = [
        (group, segment, element, position)
        for group, segments in enumerate(_runs(run.operand("segment_starts"), count))
        for segment in segments
        for position, element in enumerate(elements[segment])
    ]
    classify, compute = run.function("classify"), run.function("compute")
    buckets = [classify(*turn)["bucket"] for turn in turns]
    computed = [compute(*turn) for turn in turns]
    order = sorted(range(len(turns)), key=buckets.__getitem__)
    run.store([computed[element] for element in order])
    for target, source in run.moves:
        _gather(target, source, order)
    assign(run.operand("chosen"), buckets)
    assign(run.operand("destinations"), sorted(range(len(order)), key=order.__getitem__))
    if counts := run.operand("counts"):
        cells = _index([b * count + turn[1] for b, turn in zip(buckets, turns, strict=True)])
        counts.tensor.view(-1).copy_(cells.bincount(minlength=counts.tensor.numel()))


def _picked_rows(run: StepRun, gathers: bool) -> Iterator[tuple[Held, Held, list[int]]]:
    compute = run.function("compute")
    targets, sources = (side if isinstance(side, list) else [side] for side in run.moves[0])
    for group, (target, source) in enumerate(zip(targets, sources, strict=True)):
        picks = len((target if gathers else source).tensor)
        yield target, source, [compute(group, pick)["row"] for pick in range(picks)]


def row_gather(run: StepRun) -> None:
    for operands in _picked_rows(run, gathers=True):
        _gather(*operands)


def row_scatter_add(run: StepRun) -> None:
    for operands in _picked_rows(run, gathers=False):
        _sum_into(*operands)


DEFINITIONS: dict[str, Callable[[StepRun], None]] = {
    "map": map_,
    "scatter": scatter,
    "scan": scan,
    "segment_copy": segment_copy,
    "segment_scatter_add": segment_scatter_add,
    "segment_sum": segment_sum,
    "segment_map": segment_map,
    "segment_reduce": segment_reduce,
    "cumulative_sum": cumulative_sum,
    "partition": partition,
    "row_gather": row_gather,
    "row_scatter_add": row_scatter_add,
}
