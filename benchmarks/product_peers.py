"""Attention and matmuls by bag in eager PyTorch, written for speed. Each takes its op's arguments.

Bags are taken apart by `split` and `unbind` and joined by `cat`. The gradient of a slice is as
large as the whole tensor, so a slice for each bag would make the backward quadratic in the bags.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional as F

BLOCK = 128  # queries


def _bags(offsets: Tensor, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    sizes = offsets.diff().tolist()
    return zip(*(rows.split(sizes) for rows in tensors), strict=True)


def _by_heads(offsets: Tensor, *tensors: Tensor) -> Iterator[list[Tensor]]:
    """Views of shape [H, rows, width], which `bmm` and SDPA read without a copy."""
    return ([rows.transpose(0, 1) for rows in bag] for bag in _bags(offsets, *tensors))


def _joined(parts: Iterable[Tensor]) -> Tensor:
    return torch.cat([part.transpose(0, 1) for part in parts])


def _silu(scores: Tensor) -> Tensor:
    return F.silu(scores, inplace=not scores.requires_grad)


def _causal_blocks(q: Tensor, k: Tensor, v: Tensor, block: int) -> Iterator[tuple[Tensor, ...]]:
    """Blocks of one bag's queries, each with the keys and values up to its end."""
    if q.size(1) <= block:
        yield q, k, v
        return
    stop = 0
    for queries in q.split(block, 1):
        stop += queries.size(1)
        yield queries, k[:, :stop], v[:, :stop]


def silu_attention(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, scale: float, *, block: int = 1 << 30
) -> Tensor:
    return _joined(
        _silu(queries.bmm(keys.mT)).tril_(keys.size(1) - queries.size(1)).bmm(values)
        for bag in _by_heads(offsets, q * scale, k, v)
        for queries, keys, values in _causal_blocks(bag[0], bag[1], bag[2], block)
    )


def biased_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor,
    scale: float,
    times: Tensor,
    by_distance: Tensor,
    by_time: Tensor,
    *,
    block: int = 1 << 30,
) -> Tensor:
    places = torch.arange(int(offsets.diff().max()))
    distances = (places[:, None] - places).clamp_(0, len(by_distance) - 1)
    near = by_distance.gather(0, distances.flatten()).view_as(distances)
    parts = []
    for bag, (when,) in zip(_by_heads(offsets, q, k, v), _bags(offsets, times), strict=True):
        for queries, keys, values in _causal_blocks(bag[0], bag[1], bag[2], block):
            start, stop = keys.size(1) - queries.size(1), keys.size(1)
            gaps = (when[start:stop, None] - when[:stop]).float().abs_().clamp_(min=1)
            buckets = gaps.log_().div_(0.301).clamp_(max=len(by_time) - 1).long()
            bias = by_time.gather(0, buckets.flatten()).view_as(gaps) + near[start:stop, :stop]
            scores = torch.baddbmm(bias, queries, keys.mT, alpha=scale)
            parts.append(_silu(scores).tril_(start).bmm(values))
    return _joined(parts)


@cache
def _window_mask(before: int, rows: int, history: int, window: int, dtype: torch.dtype) -> Tensor:
    """For `rows` queries and `before` keys ahead of them. The targets start at key `history`."""
    keys = torch.arange(before + rows)
    places = keys.clamp(max=history)
    back = places[before:, None] - places
    return ((back > 0) & (back <= window) | (keys[before:, None] == keys)).to(dtype)


def hstu_blocks(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor,
    max_seq_len: int,
    alpha: float,
    num_targets: Tensor,
    max_attn_len: int,
) -> Tensor:
    """Each block of queries meets only the blocks of keys that its window reaches."""
    parts = []
    bags = _by_heads(offsets, q * alpha, k, v)
    for bag, targets in zip(bags, num_targets.tolist(), strict=True):
        history = bag[0].size(1) - targets
        queries, keys, values = (rows.split(BLOCK, 1) for rows in bag)
        for n, block in enumerate(queries):
            first = max(min(n * BLOCK, history) - max_attn_len, 0) // BLOCK
            before, rows = (n - first) * BLOCK, block.size(1)
            if q.requires_grad:
                near_keys, near_values = (torch.cat(x[first : n + 1], 1) for x in (keys, values))
            else:
                near_keys, near_values = (
                    x.narrow(1, first * BLOCK, before + rows) for x in bag[1:]
                )
            end = min(history - first * BLOCK, before + rows)
            mask = _window_mask(before, rows, end, max_attn_len, q.dtype)
            parts.append(_silu(block.bmm(near_keys.mT)).mul_(mask).bmm(near_values))
    return _joined(parts).div_(max_seq_len)


@cache
def _future(queries: int, keys: int, dtype: torch.dtype) -> Tensor:
    """What a causal mask adds to the scores, with the last query level with the last key."""
    return torch.full((queries, keys), -torch.inf, dtype=dtype).triu_(keys - queries + 1)


def _queries_and_keys(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, key_offsets: Tensor | None
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    key_bags = _by_heads(offsets if key_offsets is None else key_offsets, k, v)
    for (queries,), (keys, values) in zip(_by_heads(offsets, q), key_bags, strict=True):
        yield queries, keys, values


def causal_sdpa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor,
    key_offsets: Tensor | None,
    causal: bool,
    *,
    dropout_p: float = 0.0,
) -> Tensor:
    """With three dimensions and not four, SDPA would not take its flash path."""
    assert causal
    parts = []
    for queries, keys, values in _queries_and_keys(q, k, v, offsets, key_offsets):
        rows, columns = queries.size(1), keys.size(1)
        attended = F.scaled_dot_product_attention(
            *(queries.unsqueeze(0), keys.unsqueeze(0), values.unsqueeze(0)),
            attn_mask=_future(rows, columns, q.dtype) if 1 < rows < columns else None,
            dropout_p=dropout_p,
            is_causal=rows == columns,
            enable_gqa=q.size(1) != k.size(1),
        )
        parts.append(attended.squeeze(0))
    return _joined(parts)


def causal_softmax(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor,
    key_offsets: Tensor | None,
    causal: bool,
    *,
    block: int = 1 << 30,
    dropout_p: float = 0.0,
) -> Tensor:
    assert causal
    parts, scale = [], q.size(2) ** -0.5
    for bag in _queries_and_keys(q, k, v, offsets, key_offsets):
        for queries, keys, values in _causal_blocks(*bag, block):
            mask = _future(queries.size(1), keys.size(1), q.dtype)
            weights = torch.baddbmm(mask, queries, keys.mT, alpha=scale).softmax(2)
            parts.append((F.dropout(weights, dropout_p) if dropout_p else weights).bmm(values))
    return _joined(parts)


def addmm_by_bag(values: Tensor, offsets: Tensor, matrices: Tensor, bias: Tensor) -> Tensor:
    sizes = offsets.diff().tolist()
    bags = zip(bias.unbind(), values.split(sizes), matrices.unbind(), strict=True)
    if values.requires_grad:
        return torch.cat([torch.addmm(*bag) for bag in bags])
    out = values.new_empty(len(values), matrices.size(2))
    for bag, part in zip(bags, out.split(sizes), strict=True):
        torch.addmm(*bag, out=part)
    return out


def mm_by_bag(values: Tensor, offsets: Tensor, matrices: Tensor, longest: int) -> Tensor:
    bags = zip(values.split(offsets.diff().tolist()), matrices.unbind(), strict=True)
    return torch.cat([rows.mm(matrix) for rows, matrix in bags])


def transposed_mm_by_bag(x: Tensor, y: Tensor, offsets: Tensor, longest: int) -> Tensor:
    return torch.stack([left.T.mm(right) for left, right in _bags(offsets, x, y)])


def padded(offsets: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
    """The place of each row in a padded batch, and then each tensor as such a batch."""
    lengths = offsets.diff()
    present = torch.arange(int(lengths.max())) < lengths[:, None]
    places = present.flatten().nonzero()[:, 0]
    flat = (x.new_zeros(present.numel(), x.size(1)).index_copy_(0, places, x) for x in tensors)
    return places, *(x.view(*present.shape, -1) for x in flat)


def padded_baddbmm(values: Tensor, offsets: Tensor, matrices: Tensor, bias: Tensor) -> Tensor:
    places, dense = padded(offsets, values)
    return torch.baddbmm(bias.unsqueeze(1), dense, matrices).flatten(0, 1).index_select(0, places)


def padded_bmm(values: Tensor, offsets: Tensor, matrices: Tensor, longest: int) -> Tensor:
    places, dense = padded(offsets, values)
    return dense.bmm(matrices).flatten(0, 1).index_select(0, places)


def padded_transposed_bmm(x: Tensor, y: Tensor, offsets: Tensor, longest: int) -> Tensor:
    _, left, right = padded(offsets, x, y)
    return left.mT.bmm(right)
