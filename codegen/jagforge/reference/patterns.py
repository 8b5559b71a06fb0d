"""What each pattern means, written for plainness. Kernels must give these results and errors."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import accumulate, pairwise

import torch

from .steps import StepRun, assign
from .values import Held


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
    run.total(lengths)
    assign(run.operand("starts"), [0, *accumulate(lengths)])


def segment_copy(run: StepRun) -> None:
    segments = run.compute_all()
    run.found_total(run.total([segment["length"] for segment in segments]))
    run.store(segments)
    rows = [s["from"] + k for s in segments for k in range(s["length"])]
    for target, source in run.moves:
        _gather(target, source, rows)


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
    "partition": partition,
    "row_gather": row_gather,
    "row_scatter_add": row_scatter_add,
}
