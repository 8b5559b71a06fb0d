"""Runs a call on the kernels, and holds it to what the interpreter says."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..ir.graph import Op
from ..reference import Refusal, interpret
from .samples import MOST_TURNS, Arguments


class Mismatch(AssertionError):
    """The kernels and their reference disagree."""


class Relocated(torch.autograd.Function):
    """A copy of a tensor's whole storage, seen through the same view. `Tensor.to` would undo an
    odd offset, gaps and lazy negation, which are what a test wants the kernels to meet."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, device: str) -> Tensor:
        ctx.device = tensor.device
        whole = torch.empty(0, dtype=torch.uint8, device=tensor.device)
        storage = whole.set_(tensor.untyped_storage()).to(device, copy=True).untyped_storage()
        copy = torch.empty(0, dtype=tensor.dtype, device=device)
        copy.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
        copy = torch._neg_view(copy) if tensor.is_neg() else copy
        return copy.conj() if tensor.is_conj() else copy

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.to(ctx.device), None


def moved(value: Any, device: str) -> Any:
    """Each tensor keeps its layout."""
    if isinstance(value, dict):
        return {name: moved(item, device) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [moved(item, device) for item in value]
    if not isinstance(value, Tensor):
        return value
    if value.device.type == torch.device(device).type or value.layout != torch.strided:
        return value.to(device)
    plain = value.is_contiguous() and not (
        value.storage_offset() or value.is_neg() or value.is_conj()
    )
    return value.to(device) if plain else Relocated.apply(value, device)


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def source_of(value: Any) -> str:
    """Python that makes the value again."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(source_of, value))}]"
    if not isinstance(value, Tensor):
        return re.sub(r"\b(nan|inf)\b", r"torch.\1", repr(value))
    if value.numel() == 0:
        return f"torch.empty({list(value.shape)}, dtype={value.dtype})"
    return f"torch.tensor({source_of(value.tolist())}, dtype={value.dtype})"


def call_source(function: str, arguments: Arguments) -> str:
    small = sum(map(Tensor.numel, tensors_in(arguments))) <= 2000
    shown = "".join(f"    {k}={source_of(v)},\n" for k, v in arguments.items() if small)
    return f"{function}(\n{shown or '    ...'})"


def _bytes(tensor: Tensor) -> Tensor:
    plain = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.detach().reshape(-1))
    return plain.unsqueeze(-1).view(torch.uint8)


def rounds_in(op: Op) -> bool:
    """Whether results may differ by rounding: sums have an order, and NaN has many bit patterns."""
    floats = (d.family == "float" for s in op.steps for tensor in s.writes for d in tensor.dtypes)
    return any(step.sink.rounds for step in op.steps) or any(floats)


def difference(name: str, actual: Any, expected: Any, rounds: bool) -> str:
    """How two results differ, or nothing."""
    if isinstance(expected, list | tuple) and isinstance(actual, list | tuple):
        if len(actual) != len(expected):
            return f"{name} has {len(actual)} tensors, not {len(expected)}"
        pairs = enumerate(zip(actual, expected, strict=True))
        return next(filter(None, (difference(f"{name}[{i}]", *p, rounds) for i, p in pairs)), "")
    if not isinstance(actual, Tensor) or not isinstance(expected, Tensor):
        return "" if actual is expected else f"{name} is {actual}, not {expected}"
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        found, wanted = (f"{t.dtype} {list(t.shape)}" for t in (actual, expected))
        return f"{name} is {found}, not {wanted}"
    actual, expected = actual.detach().cpu(), expected.detach().cpu()
    if torch.equal(_bytes(actual), _bytes(expected)):
        return ""
    if rounds and (actual.is_floating_point() or actual.is_complex()):
        a, b = actual.to(torch.complex128), expected.to(torch.complex128)
        # One rounding to the dtype, and the noise of a sum that is kept in float32 or better.
        step = torch.finfo(actual.dtype).eps
        noise = (
            256 * min(step, torch.finfo(torch.float32).eps) * (1 + b.abs().nan_to_num(0, 0).max())
        )
        if torch.allclose(a, b, rtol=step, atol=float(noise), equal_nan=True):
            return ""
    return f"{name} is\n{actual}\nnot\n{expected}"


@dataclass(frozen=True)
class Kernels:
    """A generated package, as it runs on one device."""

    package: ModuleType
    device: str = "cpu"

    def overload(self, op: Op) -> Any:
        return getattr(self.package._ops, op.name).default

    def run(self, op: Op, arguments: Arguments) -> list[Any]:
        results = self.overload(op)(**arguments)
        if self.device != "cpu":
            self.package.check_errors()
        if op.returns_list:
            return [*results, None][: len(op.results)]
        return list(results) if len(op.results) > 1 else [results]

    def hold_to(self, op: Op, arguments: Arguments, expected: list[Any] | Refusal) -> None:
        """`arguments` are on the device already."""
        before = [_bytes(tensor) for tensor in tensors_in(arguments)]
        try:
            actual = self.run(op, arguments)
        except RuntimeError as error:
            wanted = expected if isinstance(expected, Refusal) else "a result"
            problem = "" if str(error) == str(wanted) else f"it raised: {error}\nnot: {wanted}"
        else:
            problem = self._judge(op, arguments, actual, expected)
        if not all(map(torch.equal, before, map(_bytes, tensors_in(arguments)))):
            problem = "it changed an input"
        if problem:
            name = f"torch.ops.{self.overload(op).namespace}.{op.name}"
            raise Mismatch(f"{problem}\nin the call\n{call_source(name, arguments)}")

    def _judge(
        self, op: Op, arguments: Arguments, actual: list[Any], expected: list[Any] | Refusal
    ) -> str:
        if isinstance(expected, Refusal):
            return f"it returned, but must raise: {expected}"
        inputs = {t.untyped_storage().data_ptr() for t in tensors_in(arguments)} - {0}
        for tensor in tensors_in(actual):
            if not tensor.is_contiguous() or tensor.untyped_storage().data_ptr() in inputs:
                return "a result is not fresh and contiguous"
        triples = zip((result.name for result in op.results), actual, expected, strict=True)
        return next(filter(None, (difference(*triple, rounds_in(op)) for triple in triples)), "")


def verdict(op: Op, arguments: Arguments, most_turns: int = MOST_TURNS) -> list[Any] | Refusal:
    try:
        return interpret(op, arguments, most_turns)
    except Refusal as refusal:
        return refusal
