"""Where a call's bags are among its offsets, and where their rows are in its result."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Blocks:
    """A block is the bags of one feature, from one rank. They are listed as the offsets have them.

    The row of a block's first bag starts at its `origin` in the flat result, and each further row
    its `stride` later.
    """

    tables: list[int]
    batches: list[int]
    origins: list[int]
    strides: list[int]
    order: list[int]  # of the blocks in the result

    def first_bags(self) -> list[int]:
        return _starts(self.batches)

    def as_in_the_result(self, values: Sequence[int]) -> list[int]:
        return [values[block] for block in self.order]


def _starts(sizes: Sequence[int]) -> list[int]:
    starts, total = [], 0
    for size in sizes:
        starts.append(total)
        total = total + size
    return starts


def side_by_side(tables: list[int], widths: list[int], batch: int) -> Blocks:
    """For a result with a row for each sample. `widths` are those of the features."""
    count = len(tables)
    return Blocks(tables, [batch] * count, _starts(widths), [sum(widths)] * count, [*range(count)])


def by_rank(tables: list[int], widths: list[int], sizes: Sequence[Sequence[int]]) -> Blocks:
    """For a flat result with each rank's features in turn. `sizes[feature][rank]` counts bags."""
    are_lists = len(sizes) == len(tables) and all(isinstance(own, list | tuple) for own in sizes)
    ranks = len(sizes[0]) if are_lists else 0
    if not ranks or any(len(own) != ranks for own in sizes):
        raise ValueError(
            f"batch_sizes must have a list for each of the {len(tables)} features, all equally long"
        )
    batches = [size for own in sizes for size in own]
    strides = [width for width in widths for _ in range(ranks)]
    order = [f * ranks + rank for rank in range(ranks) for f in range(len(tables))]
    starts = _starts([batches[block] * strides[block] for block in order])
    origins = [starts[rank * len(tables) + f] for f in range(len(tables)) for rank in range(ranks)]
    return Blocks([t for t in tables for _ in range(ranks)], batches, origins, strides, order)
