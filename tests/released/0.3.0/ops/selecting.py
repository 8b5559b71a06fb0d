"""Plain PyTorch for the ops of selecting.yaml."""

from __future__ import annotations

from itertools import pairwise

import torch
from torch import Tensor


def _runs(values: Tensor, starts: Tensor, lengths: Tensor) -> Tensor:
    lengths = lengths.long()
    shifts = (starts - (lengths.cumsum(0) - lengths)).repeat_interleave(lengths)
    return values[torch.arange(len(shifts), device=shifts.device) + shifts]


def jagged_index_select(
    values: Tensor, lengths: Tensor, indices: Tensor, num_dense_output_rows: object = None
) -> list[Tensor]:
    starts = lengths.cumsum(0) - lengths
    return [_runs(values, starts[indices], lengths[indices]), lengths[indices]]


def jagged_index_select_2d_forward_v2(
    values: Tensor,
    indices: Tensor,
    input_offsets: Tensor,
    output_offsets: Tensor,
    num_dense_output_rows: object = None,
) -> Tensor:
    starts = torch.cat([input_offsets.new_zeros(1), input_offsets])
    return _runs(values, starts[indices], output_offsets.diff(prepend=output_offsets.new_zeros(1)))


def masked_select_jagged_1d(
    values: Tensor, lengths: Tensor, mask: Tensor, check_length: object = False
) -> tuple[Tensor, Tensor]:
    bags = torch.repeat_interleave(lengths.long())
    kept = mask[: len(bags)]
    return values[: len(bags)][kept], bags[kept].bincount(minlength=len(lengths)).to(lengths.dtype)


def jagged_1d_to_dense(
    values: Tensor, offsets: Tensor, max_sequence_length: int, padding_value: int
) -> Tensor:
    rows = offsets[:-1, None] + torch.arange(max_sequence_length, device=offsets.device)
    padding = torch.tensor(padding_value).to(values).expand(1, *values.shape[1:])
    return torch.cat([values, padding])[rows.where(rows < offsets[1:, None], len(values))]


def pack_segments(t_in: Tensor, lengths: Tensor, max_length: int) -> Tensor:
    offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    return jagged_1d_to_dense(t_in, offsets, max_length, 0)


def dense_to_jagged(
    dense: Tensor, x_offsets: list[Tensor], total_L: int | None = None
) -> tuple[Tensor, list[Tensor]]:
    nodes = dict(enumerate(dense))  # of one level, each with its part of `dense`
    for level in x_offsets:
        spans = [*pairwise(level.tolist())]
        nodes = {
            child: part
            for node, parts in nodes.items()
            for child, part in zip(range(*spans[node]), parts, strict=False)
        }
    rows = int(x_offsets[-1][-1]) if total_L is None else total_L
    zeros = dense.new_zeros(1, *dense.shape[len(x_offsets) + 1 :])
    pieces = [nodes[row][None] if row in nodes else zeros for row in range(rows)]
    return torch.cat([zeros[:0], *pieces]), [level.clone() for level in x_offsets]
