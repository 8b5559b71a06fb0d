"""The language's random numbers in plain PyTorch, for an op's `reference`."""

from __future__ import annotations

import torch

from ..ir import draws


def uniform(key: torch.Tensor, *integers: torch.Tensor | int) -> torch.Tensor:
    wide = (torch.as_tensor(own, device=key.device).long() for own in integers)
    found: torch.Tensor = draws.bits(key.reshape(()), *wide)
    return found.float() / (1 << draws.BITS)
