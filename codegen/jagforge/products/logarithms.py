"""Finds `int(log(n) / c)` for an integer `n`, as in a bias by buckets of time, without `log`.

The CPU looks it up by the leading bits of `float(n)`: see templates/include/log_buckets.h. The
formula itself fills that table, so the result is always the formula's.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Callable

from ..ir import primitives as p
from ..ir.expr import Expr, Kind, Primitive, Syntax, node

_SLOPES = (1 / 16, 16)  # buckets for each doubling of n; with more, the table would be large


def _call(bucket: Expr) -> Syntax:
    c, is_factor, slope = bucket.value
    (constant,) = struct.unpack("Q", struct.pack("d", c))
    bits = max(math.ceil(math.log2(2 * slope)), 0)  # a cell spans under 1.45 / 2^bits doublings
    return Syntax(f"jf::log_bucket<{constant:#x}UL, {str(is_factor).lower()}, {bits}>({{0}})")


def _formula(c: float, is_factor: bool, _: float) -> Callable[[int], int]:
    return lambda n: int(math.log(n) * c if is_factor else math.log(n) / c)


_BUCKET = Primitive(
    "log_bucket",
    meaning=lambda e: _formula(*e.value),
    cpp=_call,
    span=lambda e: (0, 64 * _SLOPES[1]),
    costly=True,
)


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
    return node(_BUCKET, Kind.INT, n, value=(c.value, scaled.op is p.MUL, slope))
