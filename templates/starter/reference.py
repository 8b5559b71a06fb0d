"""The ops in plain PyTorch. `jagforge test` compares with these; `jagforge bench` races them."""

import torch
from torch import Tensor


def keep_first(lengths: Tensor, values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    starts = (lengths.cumsum(0) - lengths).repeat_interleave(lengths)
    positions = torch.arange(len(values), device=values.device) - starts
    return lengths.clamp(max=k), values[positions < k]
