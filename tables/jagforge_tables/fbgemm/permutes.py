"""Reorders the features' blocks of columns in a pooled result."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor, nn

import jagforge_ops


class PermutePooledEmbeddings(nn.Module):
    """Block `i` of the result is block `permute[i]`. It adds nothing to a checkpoint."""

    def __init__(
        self, embs_dims: Sequence[int], permute: Sequence[int], device: torch.device | None = None
    ) -> None:
        super().__init__()
        starts = [0, *accumulate(embs_dims)]
        new_starts = [0, *accumulate(embs_dims[block] for block in permute)]
        inverse = sorted(range(len(permute)), key=permute.__getitem__)
        self._lists = [
            torch.tensor(numbers, dtype=torch.int64, device=device)
            for numbers in (starts, permute, new_starts, inverse)
        ]

    def forward(self, pooled_embs: Tensor) -> Tensor:
        lists = [numbers.to(pooled_embs.device) for numbers in self._lists]
        return jagforge_ops.permute_pooled_embs_auto_grad(pooled_embs, *lists)
