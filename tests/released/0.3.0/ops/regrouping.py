"""Plain PyTorch for the ops of regrouping.yaml."""

from __future__ import annotations

from itertools import pairwise

import torch
from torch import Tensor


def _with_zeros(pieces: list[Tensor], like: Tensor, rows: int) -> Tensor:
    """The pieces end to end, and then zeros up to so many rows."""
    return torch.cat([*pieces, like.new_zeros(rows - sum(map(len, pieces)), *like.shape[1:])])


def jagged_concat(values: list[Tensor], offsets: list[Tensor]) -> tuple[Tensor, Tensor]:
    ends = [part.tolist() for part in offsets]
    pieces = [
        rows[own[b] : own[b + 1]]
        for b in range(len(ends[0]) - 1)
        for rows, own in zip(values, ends, strict=True)
    ]
    joined_offsets = torch.stack(offsets).sum(0, dtype=offsets[0].dtype)
    return _with_zeros(pieces, values[0], sum(map(len, values))), joined_offsets


def jagged_split(values: Tensor, offsets: list[Tensor], sizes: object = None) -> list[Tensor]:
    if not offsets:
        return []
    lengths = torch.stack([part.diff() for part in offsets], 1).flatten().tolist()
    pieces = values[: sum(lengths)].split(lengths) if lengths else ()
    return [torch.cat([values[:0], *pieces[g :: len(offsets)]]) for g in range(len(offsets))]


def permute_multi_embedding(
    pooled_embs: list[Tensor], permutes: Tensor, out_lengths: list[int], **_: Tensor
) -> list[Tensor]:
    first = pooled_embs[0]
    outputs = [first.new_zeros(len(first), width, *first.shape[2:]) for width in out_lengths]
    for source, target, taken, put, width, _link in permutes.tolist():
        outputs[target][:, put : put + width] = pooled_embs[source][:, taken : taken + width]
    return outputs


def permute_pooled_embs_auto_grad_split(
    pooled_embs: Tensor, offset_dim_list: Tensor, permute_list: Tensor, **_: Tensor
) -> Tensor:
    if pooled_embs.numel() == 0:
        return pooled_embs.clone()
    blocks = pooled_embs.split(offset_dim_list.flatten().diff().tolist(), 1)
    return torch.cat([blocks[t] for t in permute_list.flatten().tolist()], 1)


def _reordered_bags(batch_offsets: Tensor, features: int, broadcast: bool) -> list[list[int]]:
    """For each feature, the bag of each ad."""
    requests = [*enumerate(pairwise(batch_offsets.tolist()))]
    return [
        [
            b * features + t if broadcast else first * features + t * (last - first) + ad
            for b, (first, last) in requests
            for ad in range(last - first)
        ]
        for t in range(features)
    ]


def reorder_batched_ad_lengths(
    cat_ad_lengths: Tensor,
    batch_offsets: Tensor,
    num_ads_in_batch: int,
    broadcast_lengths: bool = False,
    max_batch_size: int = 0,
) -> Tensor:
    bags = len(batch_offsets) - 1 if broadcast_lengths else num_ads_in_batch
    features = _reordered_bags(
        batch_offsets, len(cat_ad_lengths) // max(bags, 1), broadcast_lengths
    )
    room, none = max(max_batch_size, num_ads_in_batch), cat_ad_lengths[:0]
    return torch.cat([none, *(_with_zeros([cat_ad_lengths[own]], none, room) for own in features)])


def reorder_batched_ad_indices(
    cat_ad_offsets: Tensor,
    cat_ad_indices: Tensor,
    reordered_cat_ad_offsets: Tensor,
    batch_offsets: Tensor,
    num_ads_in_batch: int,
    broadcast_indices: bool = False,
    num_indices_after_broadcast: int = -1,
) -> Tensor:
    count, ends = len(reordered_cat_ad_offsets) - 1, cat_ad_offsets.tolist()
    features, ads = count // max(num_ads_in_batch, 1), batch_offsets.diff().tolist()
    pieces = []
    for t in range(features):
        for b, first in enumerate(batch_offsets[:-1].tolist()):
            if broadcast_indices:
                bag, bags, times = b * features + t, 1, ads[b]
            else:
                bag, bags, times = first * features + t * ads[b], ads[b], 1
            pieces += [cat_ad_indices[ends[bag] : ends[bag + bags]]] * times
    rows = num_indices_after_broadcast if broadcast_indices else len(cat_ad_indices)
    return _with_zeros(pieces, cat_ad_indices, rows)
