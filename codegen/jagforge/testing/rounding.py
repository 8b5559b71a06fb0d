"""How far a floating result may be from the interpreter's, which computes in doubles.

Most elements are within a few roundings of their own size, or of the result's typical size. For
one that is not, as when large terms cancel, the interpreter measures what rounding can do to it.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from random import Random
from typing import Any

import torch
from torch import Tensor

from ..ir import primitives as p
from ..ir.expr import FLOATS, Expr
from ..ir.graph import Op
from ..reference import Refusal, TooLarge, interpret_in_doubles
from ..reference.values import Evaluators, Watcher
from .calls import Arguments, changed, replaced, tensors_in
from .samples import MOST_ITERATIONS

_ROUNDED = (p.ADD, p.SUB, p.MUL, p.QUOTIENT, p.POW, p.SILU, *p.FUNCTIONS.values())
_ROUNDINGS = 256  # of the precision in which a kernel computes, in any element
_JOLT = 16  # such roundings in each operand and operation, when noise is measured
_MOST_NOISE = 2**-6  # of the call's largest number; more comes from a choice that has flipped


def is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def widened(tensor: Tensor) -> Tensor:
    wide = torch.complex128 if tensor.is_complex() else torch.float64
    return tensor.detach().to(wide) if is_inexact(tensor) else tensor


def _precision(dtype: torch.dtype) -> torch.finfo:
    """Of the numbers in which a kernel computes such a result."""
    return torch.finfo(dtype if dtype in (torch.float64, torch.complex128) else torch.float32)


def _sizes(tensor: Tensor) -> Tensor:
    return widened(tensor).abs().nan_to_num(0, 0)


def typical_size(tensor: Tensor) -> float:
    """The mean size of its floats that are not 0. One large element does not excuse the rest."""
    sizes = _sizes(tensor) if is_inexact(tensor) else torch.zeros(1)
    return float((sizes / max(int(sizes.count_nonzero()), 1)).sum())


def too_far(actual: Tensor, expected: Tensor, slack: Tensor | float) -> Tensor:
    """Where they differ by more than rounding, and `slack`."""
    stored, computed = torch.finfo(actual.dtype), _precision(actual.dtype)
    a, b, sizes = widened(actual), widened(expected), _sizes(expected)
    allowed = stored.eps * (sizes + stored.tiny) + computed.tiny + slack
    allowed += _ROUNDINGS * computed.eps * (sizes + typical_size(expected))
    return ~((a == b) | (a.isnan() & b.isnan()) | ((a - b).abs() <= allowed))


def noise(
    op: Op, arguments: Arguments, results: list[Any], narrow_factors: bool
) -> Iterator[list[Any]]:
    """Growing bounds on the error of each element, from runs in which every float is jolted.

    With `narrow_factors`, the factors of a product may have been rounded to the call's 16 bits.
    """
    floats = [tensor for tensor in tensors_in([arguments, results]) if is_inexact(tensor)]
    if not (floats := [tensor for tensor in floats if tensor.numel()]):
        return
    jolt = _JOLT * max(_precision(tensor.dtype).eps for tensor in floats)
    most = _MOST_NOISE * max(float(_sizes(tensor).max()) for tensor in floats)
    random, exact = Random(0), list(tensors_in(changed(results, widened)))
    bounds = [torch.zeros(tensor.shape, dtype=torch.float64) for tensor in exact]
    narrow = [torch.finfo(t.dtype).eps for t in floats if narrow_factors and t.element_size() == 2]
    evaluators = Evaluators(partial(_jolted, jolt, max(narrow, default=jolt), random))
    for _ in range(6):
        nudged = changed(arguments, partial(_nudged, jolt, random.uniform(1e4, 1e5)))
        with suppress(Refusal, TooLarge):
            found = list(tensors_in(interpret_in_doubles(op, nudged, MOST_ITERATIONS, evaluators)))
            if [tensor.shape for tensor in found] == [tensor.shape for tensor in exact]:
                for bound, a, b in zip(bounds, found, exact, strict=True):
                    if is_inexact(b):
                        bound.copy_(bound.maximum(4 * _sizes(a - b)).clamp(max=most))
                yield replaced(results, bounds)


def _nudged(jolt: float, frequency: float, tensor: Tensor) -> Tensor:
    """Equal numbers stay equal."""
    if not is_inexact(tensor):
        return tensor
    return widened(tensor) * (1 + jolt * (_sizes(tensor) * frequency).sin().nan_to_num(0))


def _jolted(jolt: float, of_products: float, random: Random, expr: Expr) -> Watcher | None:
    if expr.op not in _ROUNDED or expr.kind not in FLOATS:
        return None
    size = of_products if expr.op in (p.MUL, p.QUOTIENT) else jolt
    return lambda value, _: value * (1 + random.uniform(-size, size))
