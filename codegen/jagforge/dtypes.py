"""The element types that a tensor may have, and the built-in sets of them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class DType:
    name: str  # as in torch.<name>
    family: Literal["bool", "int", "float", "opaque"]
    bits: int
    cpp: str  # the type that expressions read; empty where data can only be moved
    signed: bool = True

    @property
    def limits(self) -> tuple[int, int]:
        half = 1 << (self.bits - 1)
        return (-half, half - 1) if self.signed else (0, 2 * half - 1)

    def rounded(self, number: float) -> float:
        """The nearest normal number of a floating dtype."""
        fraction, exponent = math.frexp(number)
        digits = {"float16": 11, "bfloat16": 8, "float32": 24, "float64": 53}[self.name]
        return math.ldexp(round(math.ldexp(fraction, digits)), exponent - digits)


INT32 = DType("int32", "int", 32, "int32_t")
INT64 = DType("int64", "int", 64, "int64_t")

ALL = (
    DType("bool", "bool", 8, "bool"),
    DType("uint8", "int", 8, "uint8_t", signed=False),
    DType("int8", "int", 8, "int8_t"),
    DType("int16", "int", 16, "int16_t"),
    INT32,
    INT64,
    DType("uint16", "int", 16, "uint16_t", signed=False),
    DType("uint32", "int", 32, "uint32_t", signed=False),
    DType("uint64", "opaque", 64, ""),
    DType("float16", "float", 16, "jf::Half"),
    DType("bfloat16", "float", 16, "jf::BFloat16"),
    DType("float32", "float", 32, "float"),
    DType("float64", "float", 64, "double"),
    DType("complex32", "opaque", 32, ""),
    DType("complex64", "opaque", 64, ""),
    DType("complex128", "opaque", 128, ""),
    DType("float8_e4m3fn", "opaque", 8, ""),
    DType("float8_e4m3fnuz", "opaque", 8, ""),
    DType("float8_e5m2", "opaque", 8, ""),
    DType("float8_e5m2fnuz", "opaque", 8, ""),
)
BY_NAME = {dtype.name: dtype for dtype in ALL}

FLOATING = tuple(dtype for dtype in ALL if dtype.family == "float")
WIDE = tuple(dtype for dtype in FLOATING if dtype.bits >= 32)  # in which rows are computed
SUMMABLE = FLOATING + tuple(dtype for dtype in ALL if dtype.name.startswith("complex"))
NUMERIC = tuple(d for d in ALL if d in FLOATING or d.name.startswith("int") or d.name == "uint8")
SETS = {"any": ALL, "floating": FLOATING, "summable": SUMMABLE, "numeric": NUMERIC}

ALIASES = {
    "half": "float16",
    "float": "float32",
    "double": "float64",
    "short": "int16",
    "int": "int32",
    "long": "int64",
    "cfloat": "complex64",
    "cdouble": "complex128",
}


def listing(choices: tuple[DType, ...]) -> str:
    *others, last = (dtype.name for dtype in choices)
    return f"{', '.join(others)} or {last}" if others else last
