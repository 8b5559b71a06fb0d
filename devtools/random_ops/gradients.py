"""Holds derived gradients to finite differences of the interpreter, in float64."""

from __future__ import annotations

from random import Random
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from jagforge.ir.graph import Op
from jagforge.reference import Refusal
from jagforge.testing.calls import Arguments
from jagforge.testing.compare import Kernels, tensors_in, verdict

from .agreement import fail
from .calls import Call, attempts

_STEP = 1e-6


def _floats(value: Any) -> list[Tensor]:
    return [tensor for tensor in tensors_in(value) if tensor.is_floating_point()]


def _with(arguments: Arguments, new: dict[int, Tensor]) -> Arguments:
    changed: Arguments = tree_map_only(Tensor, lambda t: new.get(id(t), t), arguments)
    return changed


def try_gradients(kernels: Kernels, op: Op, random: Random, sizes: dict[str, int]) -> int:
    """Returns how many slopes it has compared."""
    doubles = {t.name: torch.float64 for t in op.tensor_args if t.is_floating}
    for call in attempts(op, random, sizes, doubles):
        results = _floats(call.expected) if call.valid else []
        if any(t.numel() for t in results) and all(t.isfinite().all() for t in results):
            return _compare(kernels, op, call, random)
    return 0


def _compare(kernels: Kernels, op: Op, call: Call, random: Random) -> int:
    """Some inputs are frozen, and some results get no gradient."""
    generator = torch.Generator().manual_seed(random.getrandbits(62))

    def noise(like: Tensor) -> Tensor:
        return torch.randn(like.shape, dtype=torch.float64, generator=generator)

    inputs = [t for t in _floats(call.arguments) if random.random() < 0.8]
    weights = [noise(t) * (random.random() < 0.85) for t in _floats(call.expected)]
    leaves = {id(t): t.clone().requires_grad_() for t in inputs}
    results = _floats(kernels.run(op, _with(call.arguments, leaves)))
    terms = [(r * w).sum() for r, w in zip(results, weights, strict=True) if w.any()]
    if terms and (loss := torch.stack(terms).sum()).requires_grad:
        loss.backward()

    def loss_at(moved: dict[int, Tensor]) -> float:
        found = verdict(op, _with(call.arguments, moved))
        if isinstance(found, Refusal):
            return float("nan")
        return sum(float((r * w).sum()) for r, w in zip(_floats(found), weights, strict=True))

    middle, compared = loss_at({}), 0
    for tensor in (tensor for tensor in inputs if tensor.numel()):
        direction, gradient = noise(tensor), leaves[id(tensor)].grad
        low, high = (loss_at({id(tensor): tensor + h * direction}) for h in (-_STEP, _STEP))
        before, after = (middle - low) / _STEP, (high - middle) / _STEP
        slack = 1e-5 * (1 + abs(before) + abs(middle) / 100)
        if abs(after - before) < 20 * slack:  # or else there is a kink in between
            found = 0.0 if gradient is None else float((gradient * direction).sum())
            if not abs(found - (before + after) / 2) <= slack + abs(after - before):
                name = next(
                    k for k, v in call.arguments.items() if id(tensor) in map(id, _floats(v))
                )
                slopes = f"{found}, but finite differences give {after}"
                raise fail(
                    op, call, f"the gradient of {name}, {gradient}, gives the slope {slopes}"
                )
            compared += 1
    return compared
