"""The ops of state.yaml in plain PyTorch, a bag at a time."""

from __future__ import annotations

from itertools import pairwise

import torch
from torch import Tensor


def jagged_linear_recurrence(
    a: Tensor, x: Tensor, offsets: Tensor, initial: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    out, final = torch.zeros_like(x), x.new_zeros(len(offsets) - 1, x.size(1))
    for b, (start, stop) in enumerate(pairwise(offsets.tolist())):
        h = x.new_zeros(x.size(1)) if initial is None else initial[b]
        for i in range(start, stop):
            out[i] = h = a[i] * h + x[i]
        final[b] = h
    return out, final


def jagged_cache_append(
    cache: Tensor, lengths: Tensor, values: Tensor, offsets: Tensor, slots: Tensor | None = None
) -> None:
    for b, (start, stop) in enumerate(pairwise(offsets.tolist())):
        slot = b if slots is None else int(slots[b])
        used = int(lengths[slot])
        cache[slot, used : used + stop - start] = values[start:stop]
        lengths[slot] += stop - start
