"""Holds an op's fake function to the interpreter's shapes, dtypes and messages."""

from __future__ import annotations

from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv, has_free_unbacked_symbols
from torch.utils._pytree import tree_map_only

from jagforge.ir.expr import walk
from jagforge.ir.graph import Check, Op
from jagforge.reference import Refusal
from jagforge.testing.compare import Kernels, tensors_in

from .agreement import fail
from .calls import Call


def _must_find(op: Op, refusal: Refusal) -> bool:
    """Whether the refusal needs no data."""
    checks = walk(*(s.value for s in op.program if isinstance(s, Check)))
    return not (op.totals or any(arg.on_host for arg in op.args)) and refusal.guard in checks


def _fits(fake: Any, real: Any) -> bool:
    if isinstance(real, list):
        return len(fake) == len(real) and all(map(_fits, fake, real))
    if real is None or fake is None:
        return fake is real
    sizes = zip(fake.shape, real.shape, strict=False)
    known = ((a, b) for a, b in sizes if not has_free_unbacked_symbols(a))
    return (fake.dtype, fake.dim()) == (real.dtype, real.dim()) and all(a == b for a, b in known)


def try_fake(kernels: Kernels, op: Op, call: Call, symbolic: bool) -> None:
    mode, expected = FakeTensorMode(shape_env=ShapeEnv()), call.expected
    arguments = tree_map_only(
        torch.Tensor, lambda t: mode.from_tensor(t, static_shapes=not symbolic), call.arguments
    )
    try:
        with mode:
            actual = kernels.run(op, arguments)
    except RuntimeError as error:
        if not isinstance(expected, Refusal):
            raise fail(op, call, f"the fake function raised: {error}") from error
        if _must_find(op, expected) and str(error) != str(expected):
            raise fail(op, call, f"the fake function raised: {error}\nnot: {expected}") from error
        return
    if isinstance(expected, Refusal):
        if _must_find(op, expected):
            raise fail(op, call, f"the fake function returned, but must raise: {expected}")
    elif not _fits(actual, expected):
        shapes = ([list(t.shape) for t in tensors_in(side)] for side in (actual, expected))
        raise fail(op, call, "the fake function gives {}, not {}".format(*shapes))
