"""Finds `int(log(n) / c)` for an integer `n`, as in a bias by buckets of time, without `log`.

The bits of `float(n)` give its logarithm to within a small error, in integer arithmetic. If both
ends of that error lie in one bucket, that is the answer. Only the rare `n` that is near an edge
calls `log`, so the result is always that of the formula.
"""

from __future__ import annotations

import math
import struct

from ..ir import primitives as p
from ..ir.expr import Expr, Kind, Primitive, Syntax, node

_BITS = 16  # after the point, in fixed point
_ONE = 1 << _BITS
_ERROR = 0.002  # of `_log2`, with room to spare
_SLOPES = (1 / 16, 16)  # buckets for each doubling of n; with more, edges are not rare


def _leading_bits(n: int) -> int:
    bits: int = struct.unpack("q", struct.pack("d", n))[0]
    return (bits >> 36) - (1023 << _BITS)


# In fixed point, it is log2(n) at the powers of two, and linear between them.
_ROUGH_LOG2 = Primitive(
    "rough_log2",
    _leading_bits,
    cpp=Syntax("((jf::bit_cast<i64>(double({0})) >> 36) - (1023 << 16))"),
    span=lambda e: (-(1 << 28), 1 << 27),  # for any integer
    costly=True,
)
# (n, c): the formula as one node, so that no part of it is computed unless it is needed.
_BY_LOG = Primitive(
    "bucket_by_log",
    meaning=lambda e: lambda n, c: int(math.log(n) * c if e.value == "*" else math.log(n) / c),
    cpp=Syntax("i64(::log(double(jf::max<i64>({0}, 1))) {value} {1})"),
    span=lambda e: (0, 64 * _SLOPES[1]),
)


def _shifted(value: Expr, bits: int) -> Expr:
    return p.measure(p.SHIFT_RIGHT, value, p.const(bits))


def _log2(n: Expr) -> Expr:
    """For f from 0 to 1, log2(1 + f) is near f + f (1 - f) (0.4229 - 0.1592 f)."""
    rough = p.measure(_ROUGH_LOG2, n)
    f = p.measure(p.BIT_AND, rough, p.const(_ONE - 1))
    factor = p.sub(p.const(round(0.4229 * _ONE * _ONE)), p.mul(f, round(0.1592 * _ONE)))
    bulge = _shifted(p.mul(f, p.sub(p.const(_ONE), f)), _BITS)
    return p.add(rough, _shifted(p.mul(bulge, factor), 2 * _BITS))


def without_log(value: Expr) -> Expr:
    """The same integer, sooner if it is such a bucket."""
    if value.op is not p.TRUNCATE:
        return value
    scaled = value.args[0].stripped
    if scaled.op not in (p.MUL, p.QUOTIENT):
        scaled = node(p.MUL, scaled.kind, scaled, p.const(1.0))
    log, c = (arg.stripped for arg in scaled.args)
    if scaled.op is p.MUL and log.op is p.CONST:
        log, c = c, log
    if log.op is not p.LOG or log.kind is not Kind.FLOAT or c.op is not p.CONST or not c.value:
        return value
    number = log.args[0].stripped
    if number.op is not p.CONVERT or (n := number.args[0]).kind is not Kind.INT or n.low < 1:
        return value
    slope = math.log(2) * c.value if scaled.op is p.MUL else math.log(2) / c.value
    if not _SLOPES[0] <= slope <= _SLOPES[1]:
        return value

    estimate = p.mul(_log2(n), round(slope * (1 << 24)))  # with 40 bits after the point
    margin = round(_ERROR * slope * (1 << 40))
    low, high = _shifted(p.sub(estimate, margin), 40), _shifted(p.add(estimate, margin), 40)
    exact = node(_BY_LOG, Kind.INT, n, c, value="*" if scaled.op is p.MUL else "/")
    return p.choice(p.test(p.EQ, p.measure(p.MAX, low, p.ZERO), high), high, exact)
