"""FBGEMM's enumerations, with its names and values, which configurations and pickles hold.

Where FBGEMM is installed, TorchRec passes FBGEMM's own members, so compare members by name.
"""

from __future__ import annotations

from enum import Enum, IntEnum

import torch

from .unsupported import unsupported


class ComputeDevice(IntEnum):
    CPU = 0
    CUDA = 1
    MTIA = 2


class EmbeddingLocation(IntEnum):
    DEVICE = 0
    MANAGED = 1
    MANAGED_CACHING = 2
    HOST = 3
    MTIA = 4


class PoolingMode(IntEnum):
    SUM = 0
    MEAN = 1
    NONE = 2


class WeightDecayMode(IntEnum):
    NONE = 0
    L2 = 1
    DECOUPLE = 2
    COUNTER = 3
    COWCLIP = 4
    DECOUPLE_GLOBAL = 5


class BoundsCheckMode(IntEnum):
    FATAL = 0
    WARNING = 1
    IGNORE = 2
    NONE = 3
    V2_IGNORE = 4
    V2_WARNING = 5
    V2_FATAL = 6


class CacheAlgorithm(Enum):
    LRU = 0
    LFU = 1


class BackendType(IntEnum):
    SSD = 0
    DRAM = 1
    PS = 2
    DRAM_SSD = 3


class RoundingMode(IntEnum):
    nearest = 0
    floor = 1
    even = 2
    stochastic = 3
    ceil = 4


class EmbOptimType(Enum):
    SGD = "sgd"
    EXACT_SGD = "exact_sgd"
    LAMB = "lamb"
    ADAM = "adam"
    EXACT_ADAGRAD = "exact_adagrad"
    EXACT_ROWWISE_ADAGRAD = "exact_row_wise_adagrad"
    LARS_SGD = "lars_sgd"
    PARTIAL_ROWWISE_ADAM = "partial_row_wise_adam"
    PARTIAL_ROWWISE_LAMB = "partial_row_wise_lamb"
    ROWWISE_ADAGRAD = "row_wise_adagrad"
    SHAMPOO = "shampoo"
    SHAMPOO_V2 = "shampoo_v2"
    MADGRAD = "madgrad"
    EXACT_ROWWISE_WEIGHTED_ADAGRAD = "exact_row_wise_weighted_adagrad"
    ENSEMBLE_ROWWISE_ADAGRAD = "ensemble_row_wise_adagrad"
    EMAINPLACE_ROWWISE_ADAGRAD = "ema_in_place_row_wise_adagrad"
    NONE = "none"


class SparseType(Enum):
    FP32 = "fp32"
    FP16 = "fp16"
    FP8 = "fp8"
    NFP8 = "nfp8"
    INT8 = "int8"
    INT4 = "int4"
    INT2 = "int2"
    BF16 = "bf16"
    MX4 = "mx4"

    def as_dtype(self) -> torch.dtype:
        return float_dtype(self, "the precision")

    def bit_rate(self) -> int:
        return 8 * self.as_dtype().itemsize

    @staticmethod
    def from_dtype(dtype: torch.dtype) -> SparseType:
        for name, own in _FLOATS.items():
            if own == dtype:
                return SparseType[name]
        raise unsupported(f"the dtype {dtype}", _ONLY_FLOATS)


_FLOATS = {"FP32": torch.float32, "FP16": torch.float16, "BF16": torch.bfloat16}
_ONLY_FLOATS = "nothing is quantized, so use FP32, FP16 or BF16"


def float_dtype(precision: SparseType, role: str) -> torch.dtype:
    if precision.name not in _FLOATS:
        raise unsupported(f"{precision.name} as {role}", _ONLY_FLOATS)
    return _FLOATS[precision.name]
