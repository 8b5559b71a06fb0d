"""Which tensors decide whether a step computes in float32 or in float64."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ...ir.tensor import Tensor


def is_always_there(tensor: Tensor) -> bool:
    return not (tensor.optional or tensor.is_list)


def stand_ins(precise: Sequence[Tensor], touched: Iterable[Tensor]) -> list[Tensor]:
    """An absent tensor has no dtype, so those of the step that are like it speak for it."""
    spoken_for = {tensor.dtype_source for tensor in precise if is_always_there(tensor)}
    silent = {tensor.dtype_source for tensor in precise} - spoken_for
    return [t for t in touched if is_always_there(t) and t.dtype_source in silent]
