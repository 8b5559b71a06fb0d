"""Tensors as the interpreter holds them, and the ways in which patterns move their rows."""

from __future__ import annotations

import math
from functools import cached_property
from typing import Any

import torch

from .values import Refusal


def _index(values: list[int]) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int64)


class Buffer:
    """A tensor, or a part of one that starts at element `origin`."""

    def __init__(self, tensor: torch.Tensor, origin: int = 0, flat: bool = False) -> None:
        self.original = tensor
        self.tensor = tensor.reshape(-1) if flat else tensor
        self.origin = origin

    def merged(self, dims: int) -> Buffer:
        """With its first `dims` dimensions as one."""
        shape = self.tensor.shape
        result = Buffer(self.tensor.view(math.prod(shape[:dims]), *shape[dims:]))
        result.original = self.original
        return result

    def as_rows(self, count: int, like: Buffer) -> Buffer:
        return Buffer(self.tensor.view(count, *like.tensor.shape[1:]))

    @cached_property
    def elements(self) -> list[Any]:
        return self.tensor.reshape(-1).tolist()

    @property
    def dtype(self) -> torch.dtype:
        return self.tensor.dtype

    @property
    def wide_dtype(self) -> torch.dtype:
        return torch.promote_types(self.dtype, torch.float32)

    @property
    def is_double(self) -> bool:
        return self.dtype is torch.float64

    @property
    def bits(self) -> int:
        return 8 * self.tensor.element_size()

    @property
    def limits(self) -> tuple[int, int]:
        limits = torch.iinfo(self.tensor.dtype)
        return limits.min, limits.max

    @property
    def rows(self) -> torch.Tensor:
        """Its rows as bytes, which torch can index whatever their dtype. Writes go through."""
        count, bytes_each = len(self.tensor), self.tensor.element_size()
        if self.tensor.numel() == 0:
            return torch.empty(count, math.prod(self.tensor.shape[1:]) * bytes_each).byte()
        return self.tensor.unsqueeze(-1).view(torch.uint8).view(count, -1)

    @property
    def precise(self) -> torch.Tensor:
        """In double precision, so that sums of it are the measure of the kernels' rounding."""
        return self.tensor.to(torch.complex128 if self.tensor.is_complex() else torch.float64)

    def assign(self, values: list[Any]) -> None:
        dtype = self.tensor.dtype
        wide = torch.tensor(values, dtype=torch.float64 if dtype.is_floating_point else torch.int64)
        self.tensor.copy_(wide.view(self.tensor.shape))

    def sum_of(self, source: Buffer, rows: list[int], taken: list[int]) -> None:
        """Row `taken[k]` of the source is added to row `rows[k]`."""
        terms = source.precise[_index(taken)]
        self.tensor.copy_(torch.zeros_like(self.precise).index_add_(0, _index(rows), terms))

    def sum_row(self, row: int, rows: torch.Tensor) -> bool:
        """False if a sum of integers does not fit the dtype."""
        if rows.is_floating_point():
            self.tensor[row] = rows.double().sum(0)
        elif rows.numel():
            sums = [sum(column) for column in zip(*rows.view(len(rows), -1).tolist(), strict=True)]
            if not self.limits[0] <= min(sums) <= max(sums) <= self.limits[1]:
                return False
            self.tensor[row] = _index(sums).view(rows.shape[1:])
        return True

    def fill(self, value: float) -> None:
        """An integer takes the whole part of the value. Of the 8-bit floats, only 0 can be had."""
        dtype = self.tensor.dtype
        if dtype.is_floating_point and dtype.itemsize == 1:
            fits = value == 0
        elif dtype.is_floating_point or dtype.is_complex or dtype is torch.bool:
            fits = True
            self.tensor.copy_(torch.tensor(value, dtype=torch.float64))
        elif fits := math.isfinite(value) and self.limits[0] <= int(value) <= self.limits[1]:
            self.tensor.copy_(torch.tensor(int(value), dtype=dtype))
        if not fits:
            raise Refusal(f"cannot pad {str(dtype).removeprefix('torch.')} data with {value:g}")
