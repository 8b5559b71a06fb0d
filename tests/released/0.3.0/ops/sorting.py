"""Plain PyTorch for the ops of sorting.yaml."""

from __future__ import annotations

import torch
from torch import Tensor


def jagged_sort(values: Tensor, offsets: Tensor, descending: bool = False) -> tuple[Tensor, Tensor]:
    """Two stable sorts: by value, and then by bag."""
    offsets, rest = offsets.long(), len(values) - int(offsets[-1])
    bags = torch.repeat_interleave(offsets.diff())
    order = values[: len(bags)].sort(stable=True, descending=descending).indices
    order = order[bags[order].sort(stable=True).indices]
    return (
        torch.cat([values[order], values.new_zeros(rest)]),
        torch.cat([order - offsets[bags], order.new_full([rest], -1)]),
    )


def jagged_topk(values: Tensor, offsets: Tensor, k: int) -> tuple[Tensor, Tensor]:
    ordered, places = jagged_sort(values, offsets, descending=True)
    slots = offsets[:-1, None] + torch.arange(k, device=offsets.device)
    slots = slots.where(slots < offsets[1:, None], len(values))
    return (
        torch.cat([ordered, ordered.new_zeros(1)])[slots],
        torch.cat([places, places.new_full([1], -1)])[slots],
    )


def jagged_unique_indices(
    hash_size_cumsum: Tensor, hash_size_offsets: Tensor, offsets: Tensor, indices: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    features = len(hash_size_cumsum) - 1
    batch = (len(offsets) - 1) // max(features, 1)
    starts = offsets[torch.arange(features + 1, device=offsets.device) * batch].long()
    keys = hash_size_cumsum[:-1].long().repeat_interleave(starts.diff()) + indices
    lengths, ids, places, seen = [offsets[:0]], [indices[:0]], [keys[:0]], 0
    for first, last in hash_size_offsets.unfold(0, 2, 1).tolist() if features else ():
        own, bags = slice(starts[first], starts[last]), (last - first) * batch
        distinct, place = keys[own].unique(return_inverse=True)
        earliest = torch.empty_like(distinct).scatter_reduce(
            0, place, torch.arange(len(place), device=place.device), "amin", include_self=False
        )
        each, extra = divmod(len(distinct), max(bags, 1))
        lengths.append(each + (torch.arange(bags, device=offsets.device) < extra))
        ids.append(indices[own][earliest])
        places.append(seen + place)
        seen += len(distinct)
    new_lengths = torch.cat(lengths).to(offsets.dtype)
    new_offsets = torch.cat([offsets.new_zeros(1), new_lengths.cumsum(0, dtype=offsets.dtype)])
    return new_lengths, new_offsets, torch.cat(ids), torch.cat(places)
