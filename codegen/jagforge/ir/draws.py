"""Random numbers. Each is a function of the call's key and of some integers, so any kernel can
draw it again, in any order: see templates/include/draws.h, which must give the same bits.

The key and the integers make a 64-bit counter, and Philox2x32 with 7 rounds scrambles that
(Salmon, Moraes, Dror and Shaw, "Parallel Random Numbers: As Easy as 1, 2, 3"). The counter is
linear in each integer, so a vector's counters are one number plus a constant, whichever of the
integers its lanes run over.
"""

from __future__ import annotations

import math
import struct
from typing import Any

from . import primitives as p
from .expr import Expr, Kind, Primitive, Syntax, node

ROUNDS, MULTIPLIER, KEY_STEP = 7, 0xD256D193, 0x9E3779B9
# Integer number `k` is weighed by power `k + 1` of this. It has a good spectral score (Steele and
# Vigna, "Computationally Easy, Spectrally Good Multipliers"), so no nearby tuples share a counter.
SPREAD = 0xD1342543DE82EF95
BITS = 24  # of a number, which float32 then holds exactly
_WORD = (1 << 32) - 1


def philox(low: Any, high: Any, key: Any) -> tuple[Any, Any]:
    """Of words of 32 bits, as Python's integers or as tensors of int64, whose products wrap."""
    for _ in range(ROUNDS):
        product = low * MULTIPLIER
        low, high = (product >> 32 ^ key ^ high) & _WORD, product & _WORD
        key = key + KEY_STEP & _WORD
    return low, high


def weight(place: int) -> int:
    return p.wrapped(SPREAD ** (place + 1), Kind.INT)


def bits(key: Any, *integers: Any) -> Any:
    """`uniform` times 2^24. It takes what `philox` takes."""
    counter = sum((own * weight(at) for at, own in enumerate(integers)), key) + len(integers)
    return philox(counter & _WORD, counter >> 32 & _WORD, key & _WORD)[0] >> 32 - BITS


def _call(name: str) -> Any:
    return lambda e: Syntax(f"{name}({', '.join(f'{{{at}}}' for at in range(len(e.args)))})")


UNIFORM = Primitive(  # (key, *integers)
    "uniform", lambda *args: bits(*args) / (1 << BITS), cpp=_call("jf::uniform<{T}>"), costly=True
)
# (value, number, least): the value times 1 if the random number is at least `least`, and else times
# 0. Unlike an `if`, it leaves no term out of a sum, so a product can apply it to any one factor.
MASKED: Primitive = Primitive(
    "masked",
    lambda value, number, least: value * (number >= least),
    cpp=Syntax("({0:9} * {T}({1:6} >= {2:6}))"),
    vector=Syntax("({0:9} * ({1:6} >= {2:6} ? simd::splat(real(1)) : Vec{{}}))"),
    derivative=lambda e, g: (e.with_args((g, *e.args[1:])), None, None),
)
SINGLE = Primitive(  # a probability as a float32, so that all precisions compare it alike
    "single",
    lambda x: struct.unpack("f", struct.pack("f", x))[0],
    cpp=Syntax("{T}(float({0}))"),
    derivative=lambda e, g: (None,),
)


FLOAT32_FRACTION_BITS = 23
_FRACTION_BITS = {"float16": 10, "bfloat16": 7, "float32": FLOAT32_FRACTION_BITS, "float64": 52}
# By those bits: the exponent below which the gaps get no smaller. Float16's numbers are subnormal
# there, and bfloat16's gaps would be, as float32s.
_LEAST_EXPONENTS = {10: -14, 7: -119}


def _rounded(value: float, number: float, bits: int) -> float:
    if not math.isfinite(value):
        return value
    gap = 2.0 ** (max(math.frexp(value)[1] - 1, _LEAST_EXPONENTS[bits]) - bits)
    below, rest = divmod(value / gap, 1)
    return float((below + (number < rest)) * gap)


FRACTION_BITS = Primitive(  # of a tensor's dtype
    "fraction_bits",
    lambda tensor: _FRACTION_BITS[str(tensor.dtype).removeprefix("torch.")],
    cpp=Syntax("jf::fraction_bits({0:9}.dtype)"),
    python=Syntax("_support.fraction_bits({0})"),
)
# (value, number, bits): one of the two 16-bit floats around the value, so that the mean over all
# random numbers is the value. Its slope is that of the mean.
ROUNDED = Primitive(
    "round_randomly",
    _rounded,
    cpp=Syntax("jf::round_randomly<{T}>({0}, {1}, {2})"),
    derivative=lambda e, g: (g, None, None),
    costly=True,
)


def uniform(kind: Kind, key: Expr, *integers: Expr) -> Expr:
    return node(UNIFORM, kind, key, *integers)


def in_row_precision(value: Expr) -> Expr:
    """A rule that draws a number as a REAL, rather than converting it."""
    inner = value.args[0].stripped if value.op is p.CONVERT and value.kind is Kind.REAL else value
    return uniform(value.kind, *inner.args) if inner.op is UNIFORM else value
