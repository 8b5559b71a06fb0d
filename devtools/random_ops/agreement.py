"""Whether two outcomes of a call agree."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from jagforge.ir.graph import Op
from jagforge.reference import Refusal
from jagforge.testing.compare import Mismatch, call_source, difference, tensors_in

from .calls import Call


def tolerance(*values: Any) -> float:
    """Relative to a result's largest element. Random expressions may cancel, and a later step may
    read what an earlier one has rounded, so the narrowest float of the call decides."""
    floats = (t for t in tensors_in(values) if t.is_floating_point() or t.is_complex())
    step = max((torch.finfo(t.dtype).eps for t in floats if t.element_size() > 1), default=0.0)
    return max(min(1000 * step, 1e-4), 4 * step, 1e-11)


def _differ(name: str, actual: Any, expected: Any, within: float) -> str:
    problem = difference(name, actual, expected, rounds=False)
    if not problem or _types(actual) != _types(expected):
        return problem
    for a, b in zip(tensors_in(actual), tensors_in(expected), strict=True):
        if difference(name, a, b, rounds=False):
            if not (a.is_floating_point() or a.is_complex()):
                return problem
            a, b = (torch.view_as_real(t.detach().to(torch.complex128)) for t in (a, b))
            scale = 1 + float(b.nan_to_num(0, 0, 0).abs().max())
            if not torch.allclose(a, b, rtol=0, atol=within * scale, equal_nan=True):
                return problem
    return ""


def _types(value: Any) -> list[tuple[torch.dtype, torch.Size]]:
    return [(tensor.dtype, tensor.shape) for tensor in tensors_in(value)]


def fail(op: Op, call: Call, problem: str) -> Mismatch:
    return Mismatch(f"{problem}\nin the call\n{call_source(op.name, call.arguments)}")


def require_agreement(op: Op, call: Call, who: str, run: Callable[[], list[Any]]) -> None:
    """Errors must have the same words, and results the same values but for rounding."""
    expected = call.expected
    try:
        actual = run()
    except RuntimeError as error:
        if not call.valid and str(error) == str(expected):
            return
        wanted = "a result" if call.valid else expected
        raise fail(op, call, f"{who} raised: {error}\nnot: {wanted}") from error
    if isinstance(expected, Refusal):
        raise fail(op, call, f"{who} returned, but must raise: {expected}")
    within = tolerance(call.arguments, expected)
    for result, found, wanted in zip(op.results, actual, expected, strict=True):
        if problem := _differ(result.name, found, wanted, within):
            raise fail(op, call, f"{who}: {problem}")
