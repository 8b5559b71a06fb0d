"""The ops of products.yaml in plain PyTorch, a bag at a time."""

from __future__ import annotations

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional as F

import jagforge


def _bags(offsets: Tensor, longest: int | None = None) -> list[slice]:
    ends = pairwise(offsets.tolist())
    return [slice(a, b if longest is None else min(b, a + longest)) for a, b in ends]


def _dropped(
    weights: Tensor, p: float, key: Tensor | None, bag: slice, keys: slice, *first: int
) -> Tensor:
    """Each weight draws by its head, its query's row and its key's row."""
    if p == 0:
        return weights
    assert key is not None
    ranges = ((0, len(weights)), (bag.start, bag.stop), (keys.start, keys.stop))
    places = torch.meshgrid(*(torch.arange(*r, device=key.device) for r in ranges), indexing="ij")
    return weights * (jagforge.uniform(key, *first, *places) >= p) / (1 - p or 1)


def jagged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor,
    key_offsets: Tensor | None = None,
    causal: bool = False,
    window: int | None = None,
    bias: Tensor | None = None,
    scale: float | None = None,
    dropout_p: float = 0.0,
    key_: Tensor | None = None,
) -> Tensor:
    out = q.new_zeros(*q.shape[:2], v.size(2))
    k, v = (rows.repeat_interleave(q.size(1) // max(k.size(1), 1), dim=1) for rows in (k, v))
    scale = max(q.size(2), 1) ** -0.5 if scale is None else scale
    key_bags = _bags(offsets if key_offsets is None else key_offsets)
    for bag, keys in zip(_bags(offsets), key_bags, strict=True):
        scores = scale * torch.einsum("ihd,jhd->hij", q[bag], k[keys])
        rows, columns = (torch.arange(-count, 0, device=q.device) for count in scores.shape[1:])
        distance = rows[:, None] - columns
        if bias is not None:
            centre = 0 if causal else bias.size(1) // 2
            scores = scores + bias[:, (centre + distance).clamp(0, bias.size(1) - 1)]
        hidden = (distance < 0) & causal
        if window is not None:
            hidden |= distance.abs() > window
        weights = scores.masked_fill(hidden, -torch.inf).softmax(-1).masked_fill(hidden, 0)
        weights = _dropped(weights, dropout_p, key_, bag, keys, 0)  # 0 numbers the `call`
        out[bag] = torch.einsum("hij,jhe->ihe", weights, v[keys])
    return out


def _hstu_mask(rows: int, targets: int, window: int, context: int) -> Tensor:
    """Whether each row of one bag sees each other row."""
    merged = max(context - 1, 0)
    last = max(rows - merged - targets, -1)
    places = (torch.arange(rows) - merged).clamp(min=0).clamp(max=last)
    back = places[:, None] - places
    seen = (back > 0) & (back <= (window or rows))
    if context:
        seen |= (places[:, None] == 0) & (places < last)
    return seen | torch.eye(rows, dtype=torch.bool)


def hstu_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor,
    max_seq_len: int,
    alpha: float,
    num_targets: Tensor | None = None,
    max_attn_len: int = 0,
    contextual_seq_len: int = 0,
    dropout_p: float = 0.0,
    key_: Tensor | None = None,
) -> Tensor:
    out = torch.zeros_like(v)
    for b, bag in enumerate(_bags(offsets)):
        targets = 0 if num_targets is None else int(num_targets[b])
        seen = _hstu_mask(bag.stop - bag.start, targets, max_attn_len, contextual_seq_len)
        weights = F.silu(alpha * torch.einsum("ihd,jhd->hij", q[bag], k[bag])) / max_seq_len
        weights = _dropped(weights, dropout_p, key_, bag, bag)
        out[bag] = torch.einsum("hij,jhe->ihe", weights.where(seen.to(q.device), 0), v[bag])
    return out


def _times_matrices(values: Tensor, bags: list[slice], matrices: Tensor) -> Tensor:
    out = values.new_zeros(len(values), matrices.size(2))
    for bag, matrix in zip(bags, matrices, strict=True):
        out[bag] = values[bag] @ matrix
    return out


def jagged_bmm(
    values: Tensor, offsets: Tensor, matrices: Tensor, bias: Tensor | None = None
) -> Tensor:
    out = _times_matrices(values, _bags(offsets), matrices)
    if bias is not None:
        out[: int(offsets[-1])] += bias.repeat_interleave(offsets.diff(), dim=0)
    return out


def jagged_dense_bmm(
    x_values: Tensor, x_offsets: Tensor, y: Tensor, max_L: int
) -> tuple[Tensor, Tensor]:
    return _times_matrices(x_values, _bags(x_offsets, max_L), y), x_offsets


def jagged_jagged_bmm(x_values: Tensor, y_values: Tensor, x_offsets: Tensor, max_L: int) -> Tensor:
    out = x_values.new_zeros(len(x_offsets) - 1, x_values.size(1), y_values.size(1))
    for b, bag in enumerate(_bags(x_offsets, max_L)):
        out[b] = x_values[bag].T @ y_values[bag]
    return out
