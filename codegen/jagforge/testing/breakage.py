"""Breaks one thing in a valid call, or lays its tensors out as they really come."""

from __future__ import annotations

from random import Random
from typing import Any

import torch
from torch import Tensor

from ..ir.expr import INT_MAX, INT_MIN
from .calls import Arguments

_EXTREMES = (INT_MIN, -(1 << 31), -1, 0, (1 << 31) - 1, 1 << 31, 1 << 32, 1 << 62, INT_MAX)
DTYPES = (torch.bool, torch.uint8, torch.int16, torch.int32, torch.int64, torch.float32)


def broken(arguments: Arguments, random: Random) -> Arguments:
    """The call with one argument changed. It may by chance still be valid."""
    name = random.choice([name for name, value in arguments.items() if value is not None])
    return arguments | {name: _broken(arguments[name], random)}


def _integer(value: int, random: Random) -> int:
    near = (value - 1, value + 1, -value, 2 * value + 1, value + 1000)
    return max(INT_MIN, min(random.choice(random.choice([near, _EXTREMES])), INT_MAX))


def _broken(value: Any, random: Random) -> Any:
    if isinstance(value, Tensor):
        return _broken_tensor(value, random)
    if isinstance(value, list):
        if not value:
            return value
        at = random.randrange(len(value))
        changed = random.choice([[], [value[at]] * 2, *[[_broken(value[at], random)]] * 4])
        return [*value[:at], *changed, *value[at + 1 :]]
    if isinstance(value, float):
        return random.choice([float("inf"), float("nan"), -1e300])
    return not value if isinstance(value, bool) else _integer(value, random)


def _broken_tensor(tensor: Tensor, random: Random) -> Tensor:
    roll = random.random()
    if roll < 0.05:
        return torch.zeros_like(tensor)
    if roll < 0.65 and tensor.numel() and tensor.dtype in DTYPES[1:5]:
        flat = tensor.flatten().long().clone()
        for _ in range(random.choice([1, 1, 1, 3])):  # of several faults, the first is reported
            at, other = (random.randrange(len(flat)) for _ in range(2))
            repeat = random.random() < 0.15
            flat[at] = flat[other] if repeat else _integer(int(flat[at]), random)
        return flat.to(tensor.dtype).view(tensor.shape)
    if tensor.dim() == 0:
        return tensor.repeat(2)
    roll, dim = random.random(), random.randrange(tensor.dim())
    if roll < 0.2:
        return torch.zeros(tensor.shape, dtype=random.choice(DTYPES))
    if roll < 0.4:
        return tensor.unsqueeze(random.choice([0, -1])) if roll < 0.3 else tensor.new_zeros(())
    if roll < 0.7 and tensor.size(dim):
        return tensor.narrow(dim, 0, random.choice([0, tensor.size(dim) - 1]))
    return torch.cat(
        [tensor, tensor.new_zeros(*tensor.shape[:dim], 1, *tensor.shape[dim + 1 :])], dim
    )


def disguised(value: Any, random: Random) -> Any:
    """The same values, in memory that is strided, offset, transposed, or lazily negated."""
    if isinstance(value, dict):
        return {name: disguised(item, random) for name, item in value.items()}
    if isinstance(value, list):
        return [disguised(item, random) for item in value]
    if not isinstance(value, Tensor) or value.dim() == 0:
        return value
    match random.randrange(8):
        case 0:
            return value.new_zeros(*value.shape, 2)[..., 1].copy_(value)
        case 1 | 2:
            skip = random.choice([1, 2, 3])
            return value.new_zeros(value.numel() + skip)[skip:].view(value.shape).copy_(value)
        case 3:
            return value.transpose(0, -1).contiguous().transpose(0, -1)
        case 4 if value.dtype in (torch.float32, torch.float64, torch.int32, torch.int64):
            return torch._neg_view(-value)
        case 4 if value.dtype in (torch.complex64, torch.complex128):
            return value.conj_physical().conj()
    return value
