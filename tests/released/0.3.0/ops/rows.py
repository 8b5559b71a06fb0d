"""The ops of rows.yaml in plain PyTorch, as a model would write them. They trace as one graph."""

from __future__ import annotations

import torch
from torch import Tensor


def _bags(offsets: Tensor, rows: int) -> Tensor:
    """The bag of each row. Rows that are in none get the number after the last bag's."""
    count, lengths = len(offsets) - 1, offsets.diff().long()
    runs = torch.cat([offsets[:1], lengths, rows - offsets[-1:]])
    numbers = torch.arange(-1, count + 1, device=offsets.device) % (count + 1)
    return numbers.repeat_interleave(runs, output_size=rows)


def _places(offsets: Tensor, bags: Tensor) -> Tensor:
    return torch.arange(len(bags), device=bags.device) - offsets[bags]


def _and_zeros(rows: Tensor) -> Tensor:
    """With one more row, for what is in no bag."""
    return torch.cat([rows, rows.new_zeros(1, *rows.shape[1:])])


def _sums(rows: Tensor, bags: Tensor, count: int) -> Tensor:
    return rows.new_zeros(count, *rows.shape[1:]).index_add(0, bags, rows)


def _greatest(rows: Tensor, bags: Tensor, count: int) -> Tensor:
    spread = bags.view(-1, *[1] * (rows.dim() - 1)).expand_as(rows)
    start = rows.new_zeros(count, *rows.shape[1:])
    return start.scatter_reduce(0, spread, rows.detach(), "amax", include_self=False)


def _softmax(scores: Tensor, bags: Tensor, count: int) -> Tensor:
    weights = (scores - _greatest(scores, bags, count).index_select(0, bags)).exp()
    return weights / _sums(weights, bags, count).index_select(0, bags)


def jagged_sum(values: Tensor, offsets: Tensor) -> Tensor:
    return _sums(values, _bags(offsets, len(values)), len(offsets))[:-1]


def jagged_mean(values: Tensor, offsets: Tensor) -> Tensor:
    return jagged_sum(values, offsets) / offsets.diff().clamp(min=1)[:, None]


def jagged_max(values: Tensor, offsets: Tensor) -> Tensor:
    """It finds the first row with each maximum, as torch would share the gradient among equals."""
    rows, bags = len(values), _bags(offsets, len(values))
    is_top = (values == _greatest(values, bags, len(offsets))[bags]) | values.isnan()
    candidates = torch.where(is_top, torch.arange(rows, device=values.device)[:, None], rows)
    none = candidates.new_full((len(offsets), values.size(1)), rows)
    first = none.scatter_reduce(0, bags[:, None].expand_as(values), candidates, "amin")
    return _and_zeros(values).gather(0, first[:-1])


def gather_pool(
    table: Tensor, ids: Tensor, offsets: Tensor, weights: Tensor | None = None
) -> Tensor:
    if not len(table):  # then no id is in a bag
        return table.new_zeros(len(offsets) - 1, table.size(1))
    rows = table.index_select(0, ids)
    terms = rows if weights is None else rows * weights[:, None]
    return jagged_sum(terms, offsets).to(table.dtype)


def gather_dot(queries: Tensor, table: Tensor, ids: Tensor) -> Tensor:
    rows = table.index_select(0, ids.flatten()).view(*ids.shape, table.size(1))
    return (rows * queries[:, None]).sum(-1)


def jagged_softmax(values: Tensor, x_offsets: Tensor, max_L: int) -> tuple[Tensor, Tensor]:
    bags, none = _bags(x_offsets, len(values)), len(x_offsets) - 1
    bags = torch.where(_places(x_offsets, bags) < max_L, bags, none)
    shares = _softmax(values, bags, none + 1)
    return torch.where(bags[:, None] < none, shares, 0), x_offsets


def target_attention(
    query: Tensor, keys: Tensor, values: Tensor, offsets: Tensor, scale: float = 1.0
) -> Tensor:
    bags = _bags(offsets, len(keys))
    scores = scale * (_and_zeros(query).index_select(0, bags) * keys).sum(-1)
    shares = _softmax(scores, bags, len(offsets))
    return _sums(shares[:, None] * values, bags, len(offsets))[:-1]


def batched_dense_vec_jagged_2d_mul(v: Tensor, a_values: Tensor, a_offsets: Tensor) -> Tensor:
    count, longest = len(a_offsets) - 1, v.size(1)
    heads = len(v) // count if count else 1
    width = a_values.size(1) // max(heads, 1)
    rows = _padded(a_values, [a_offsets], (count, longest)).view(count, longest, heads, width)
    pooled = torch.einsum("bhm,bmhd->bhd", v.reshape(count, heads, longest), rows)
    return pooled.reshape(len(v), width)


def add_position_embeddings(
    values: Tensor, offsets: Tensor, table: Tensor, from_end: bool = False
) -> Tensor:
    bags = _bags(offsets, len(values))
    places = _places(offsets, bags)
    if from_end:
        places = _and_zeros(offsets.diff())[bags] - 1 - places
    sums = values + table.index_select(0, places.clamp(0, max(len(table) - 1, 0)))
    return torch.where(bags[:, None] < len(offsets) - 1, sums, 0)


def _padded_places(offsets: list[Tensor], rows: int, sizes: tuple[int, ...]) -> Tensor:
    """For each row, its place in a dense tensor of these sizes when that is flat, or else -1."""
    places = torch.arange(sizes[0], device=offsets[0].device)
    counts = [*(len(inner) - 1 for inner in offsets[1:]), rows]
    for ends, count, size in zip(offsets, counts, sizes[1:], strict=True):
        bags = _bags(ends, count)
        outer, inner = torch.cat([places, places.new_full((1,), -1)])[bags], _places(ends, bags)
        places = torch.where((outer >= 0) & (inner < size), outer * size + inner, -1)
    return places


def _padded(rows: Tensor, offsets: list[Tensor], sizes: tuple[int, ...]) -> Tensor:
    places, count = _padded_places(offsets, len(rows), sizes), torch.Size(sizes).numel()
    return _sums(rows, places % (count + 1), count + 1)[:-1].view(*sizes, rows.size(1))


def _unpadded(y: Tensor, offsets: list[Tensor], rows: int) -> Tensor:
    return _and_zeros(y.flatten(0, -2))[_padded_places(offsets, rows, y.shape[:-1])]


def jagged_dense_elementwise_mul(
    x_values: Tensor, x_offsets: list[Tensor], y: Tensor
) -> tuple[Tensor, list[Tensor]]:
    padded = _padded_places(x_offsets, len(x_values), y.shape[:-1])[:, None] >= 0
    return torch.where(padded, x_values * _unpadded(y, x_offsets, len(x_values)), 0), x_offsets


def jagged_dense_elementwise_add_jagged_output(
    x_values: Tensor, x_offsets: list[Tensor], y: Tensor
) -> tuple[Tensor, list[Tensor]]:
    in_a_bag = _bags(x_offsets[-1], len(x_values))[:, None] < len(x_offsets[-1]) - 1
    return torch.where(in_a_bag, x_values + _unpadded(y, x_offsets, len(x_values)), 0), x_offsets


def jagged_dense_elementwise_add(x_values: Tensor, x_offsets: list[Tensor], y: Tensor) -> Tensor:
    return y + _padded(x_values, x_offsets, y.shape[:-1])
