"""Writes a variable batch's flat result into a tensor that several groups of tables share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def write_into(shared: Tensor, starts: Tensor, result: Tensor, sizes: Sequence[int]) -> Tensor:
    """`result` has pieces of these `sizes`, by rank and feature, which go to `starts`."""
    if shared.dim() != 1 or shared.dtype != result.dtype:
        found = f"{shared.dtype} of shape {list(shared.shape)}"
        raise ValueError(f"vbe_output is {found}, but must be flat and {result.dtype}")
    if starts.numel() != len(sizes):
        needed = f"one for each rank and feature, {len(sizes)}"
        raise ValueError(f"vbe_output_offsets has {starts.numel()} entries, but needs {needed}")
    runs: list[slice] = []  # a rank's pieces are neighbours as a rule, and then take one copy
    for start, size in zip(starts.flatten().tolist(), sizes, strict=True):
        if not 0 <= start <= len(shared) - size:
            raise ValueError(f"vbe_output has no room for {size} elements at {start}")
        first = runs.pop().start if runs and runs[-1].stop == start else start
        runs.append(slice(first, start + size))
    written: Tensor = _Write.apply(shared, result, runs)
    return written


class _Write(torch.autograd.Function):
    """Assignments to slices would each copy the whole gradient."""

    @staticmethod
    def forward(ctx: Any, shared: Tensor, result: Tensor, runs: list[slice]) -> Tensor:
        pieces = result.split([run.stop - run.start for run in runs])
        for run, piece in zip(runs, pieces, strict=True):
            shared[run] = piece
        ctx.mark_dirty(shared)
        ctx.runs = runs
        return shared

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor, None]:
        of_earlier_groups = None
        if ctx.needs_input_grad[0]:
            of_earlier_groups = grad.clone()
            for run in ctx.runs:
                of_earlier_groups[run] = 0
        return of_earlier_groups, torch.cat([grad[run] for run in ctx.runs]), None
