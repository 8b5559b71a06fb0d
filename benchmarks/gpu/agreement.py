"""Compares results where they lie, in a few passes over each."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .goal import tensors_in


class Disagreement(AssertionError):
    """Two ways to compute the same thing have given different results."""


def _norms(rows: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(rows, dim=-1, dtype=torch.float32)
    return norms


def errors_of(found: Tensor, expected: Tensor) -> tuple[float, float]:
    """The relative error of the whole, and that of the worst row.

    A row's is a share of its own norm plus a typical one. The first rows of a causal attention are
    far larger than the rest, so against the largest element, most rows could be wrong.
    """
    errors, sizes = _norms(found - expected), _norms(expected)
    typical = sizes.square().mean().sqrt() + torch.finfo(torch.float32).tiny
    return float(errors.square().mean().sqrt() / typical), float((errors / (sizes + typical)).max())


def require_agreement(who: str, found: Any, expected: Any, *, exact: bool) -> None:
    """In bfloat16 it allows 1.6% of the whole and 12.5% of a row. Scores that are rounded to 16
    bits cost about 0.4% and 5%, in the gradient of the queries."""
    ours, theirs = tensors_in(found), tensors_in(expected)
    if (shapes := [x.shape for x in ours]) != (wanted := [x.shape for x in theirs]):
        raise Disagreement(f"{who} disagree: {shapes} and {wanted}")
    for n, (a, b) in enumerate(zip(ours, theirs, strict=True)):
        if exact or not a.is_floating_point():
            if not torch.equal(a, b):
                raise Disagreement(f"{who} disagree in {int((a != b).sum())} places of result {n}")
            continue
        (whole, row), allowed = errors_of(a, b), max(2 * torch.finfo(a.dtype).eps, 2e-4)
        if not (whole <= allowed and row <= 8 * allowed):
            raise Disagreement(f"{who} disagree in result {n}: by {whole:.2g}, a row by {row:.2g}")
