"""The example ops in plain PyTorch."""

import torch
from torch import Tensor


def _bag_of_each(lengths: Tensor) -> Tensor:
    return torch.repeat_interleave(lengths)


def last_k(lengths: Tensor, ids: Tensor, k: int) -> tuple[Tensor, Tensor]:
    ends = lengths.cumsum(0)[_bag_of_each(lengths)]
    return lengths.clamp(max=k), ids[ends - torch.arange(len(ids), device=ids.device) <= k]


def drop_ids(lengths: Tensor, ids: Tensor, blocked: Tensor) -> tuple[Tensor, Tensor]:
    known = torch.where((ids >= 0) & (ids < len(blocked)), ids, len(blocked))
    keep = ~torch.cat([blocked, blocked.new_ones(1)])[known]
    counts = torch.zeros_like(lengths).index_add_(0, _bag_of_each(lengths), keep.to(lengths.dtype))
    return counts, ids[keep]


def weighted_mean(lengths: Tensor, values: Tensor, scales: Tensor) -> Tensor:
    bags, weights, zeros = _bag_of_each(lengths), scales * scales, values.new_zeros(len(lengths))
    mass = zeros.index_add(0, bags, weights)
    return zeros.index_add(0, bags, weights * values) / torch.where(mass > 0, mass, 1)


def sort_bags(lengths: Tensor, ids: Tensor) -> Tensor:
    ordered, order = ids.sort()
    return ordered[_bag_of_each(lengths)[order].argsort(stable=True)]
