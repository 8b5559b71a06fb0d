"""Sends the floats of a collective in 16 bits."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from .enums import RoundingMode, SparseType, float_dtype
from .unsupported import unsupported


@dataclass
class QuantizationContext:
    """TorchRec asks it about padding, which a cast does not need."""

    padded_dim_sum_per_rank: list[int] | None = None


class QuantizedCommCodec:
    def __init__(
        self,
        comm_precision: SparseType,
        loss_scale: float | None = None,
        row_dim: int | None = None,
        is_fwd: bool = True,  # chooses between the two 8-bit formats
        rounding_mode: RoundingMode | None = None,
        output_dtype: SparseType | None = None,
    ) -> None:
        self.quantized_dtype = float_dtype(comm_precision, "the precision of a collective")
        if row_dim is not None or rounding_mode is not None:
            raise unsupported("row_dim or rounding_mode for a collective", "a cast has neither")
        if output_dtype not in (None, SparseType.FP32):
            raise unsupported(f"{output_dtype} as a collective's output_dtype", "it gives FP32")
        self._scale = loss_scale

    def encode(self, input_tensor: Tensor, ctx: QuantizationContext | None = None) -> Tensor:
        scaled = input_tensor if self._scale is None else input_tensor.float() * self._scale
        if scaled.dtype == self.quantized_dtype:
            return scaled
        largest = min(torch.finfo(dtype).max for dtype in (scaled.dtype, self.quantized_dtype))
        return scaled.clamp(-largest, largest).to(self.quantized_dtype)

    def decode(self, input_tensor: Tensor, ctx: QuantizationContext | None = None) -> Tensor:
        # Dividing in 16 bits would lose the small gradients that the scale is there to keep.
        scaled = input_tensor.float()
        return scaled if self._scale is None else scaled / self._scale

    def calc_quantized_size(self, input_len: int, ctx: QuantizationContext | None = None) -> int:
        return input_len

    def create_context(self) -> QuantizationContext:
        return QuantizationContext()

    def padded_size(
        self,
        input_tensor: Tensor,
        dim_per_rank: list[int],
        my_rank: int,
        qcomm_ctx: QuantizationContext,
    ) -> tuple[int, int]:
        """The width with its padding, and the padding."""
        return input_tensor.size(-1), 0
