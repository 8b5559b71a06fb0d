"""Holds an op's fake function to the interpreter's shapes, dtypes and messages."""

from __future__ import annotations

from functools import partial
from typing import Any

from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv, has_free_unbacked_symbols

from jagforge.ir.expr import walk
from jagforge.ir.graph import Check, Op
from jagforge.reference import Refusal
from jagforge.testing.calls import changed
from jagforge.testing.compare import Kernels

from .calls import Call


def _must_find(op: Op, refusal: Refusal) -> bool:
    """Whether the refusal needs no data."""
    checks = set(walk(*(s.value for s in op.program if isinstance(s, Check))))
    return not (op.totals or any(arg.on_host for arg in op.args)) and refusal.guard in checks


def _fits(fake: Any, real: Any) -> bool:
    if isinstance(real, list):
        return len(fake) == len(real) and all(map(_fits, fake, real))
    if real is None or fake is None:
        return fake is real
    sizes = zip(fake.shape, real.shape, strict=False)
    known = ((a, b) for a, b in sizes if not has_free_unbacked_symbols(a))
    return (fake.dtype, fake.dim()) == (real.dtype, real.dim()) and all(a == b for a, b in known)


def _problem(kernels: Kernels, op: Op, call: Call, symbolic: bool) -> str:
    mode, expected = FakeTensorMode(shape_env=ShapeEnv()), call.expected
    arguments = changed(call.arguments, partial(mode.from_tensor, static_shapes=not symbolic))
    actual: object
    try:
        with mode:
            actual = kernels.run(op, arguments)
    except RuntimeError as error:
        actual = error
    if isinstance(expected, Refusal):
        agree = str(actual) == str(expected) or not _must_find(op, expected)
    else:
        agree = isinstance(actual, list) and _fits(actual, expected)
    shapes = changed(expected, lambda tensor: (tensor.shape, tensor.dtype))
    return "" if agree else f"the fake function gives: {actual}\nnot: {shapes}"


def try_fake(kernels: Kernels, op: Op, call: Call, symbolic: bool) -> None:
    call.refute(op, _problem(kernels, op, call, symbolic))
