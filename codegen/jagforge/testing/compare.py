"""Runs a call on the kernels, and holds it to what the interpreter says."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import chain
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..compile import backend
from ..ir.graph import Op
from ..ir.sinks import Products
from ..passes import lowered
from ..reference import Refusal, interpret
from .calls import Arguments, changed
from .calls import call_source as call_source
from .calls import tensors_in as tensors_in
from .rounding import is_inexact, noise, too_far
from .samples import MOST_ITERATIONS
from .updates import final_values, touched, with_copies


class Mismatch(AssertionError):
    """The kernels and their reference disagree."""


_IN_THE_CALL = "\nin the call\n"


@contextmanager
def showing(function: str, arguments: Arguments) -> Iterator[None]:
    """Whatever fails in the block is a `Mismatch` that shows the call."""
    try:
        yield
    except Exception as error:
        if _IN_THE_CALL in str(error):
            raise
        words = str(error) if isinstance(error, Mismatch) else f"{type(error).__name__}: {error}"
        raise Mismatch(words + _IN_THE_CALL + call_source(function, arguments)) from error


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

    def move(tensor: Tensor) -> Any:
        if tensor.device.type == torch.device(device).type or tensor.layout != torch.strided:
            return tensor.to(device)
        odd = tensor.storage_offset() or tensor.is_neg() or tensor.is_conj()
        plain = tensor.is_contiguous() and not odd
        return tensor.to(device) if plain else Relocated.apply(tensor, device)

    return changed(value, move)


def _bytes(tensor: Tensor) -> Tensor:
    plain = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.detach().reshape(-1))
    return plain.unsqueeze(-1).view(torch.uint8)


def rounds_in(op: Op) -> bool:
    """Whether results may differ by rounding: sums have an order, and NaN has many bit patterns."""
    floats = (d.family == "float" for s in op.steps for tensor in s.writes for d in tensor.dtypes)
    return any(step.sink.rounds for step in op.steps) or any(floats)


def difference(name: str, actual: Any, expected: Any, rounds: bool, slack: Any = 0.0) -> str:
    """How two results differ, or nothing. `slack` is a number, or one for each element."""
    if isinstance(expected, list | tuple) and isinstance(actual, list | tuple):
        if len(actual) != len(expected):
            return f"{name} has {len(actual)} tensors, not {len(expected)}"
        slacks = slack if isinstance(slack, list) else [slack] * len(actual)
        items = enumerate(zip(actual, expected, slacks, strict=True))
        found = (difference(f"{name}[{i}]", a, b, rounds, more) for i, (a, b, more) in items)
        return next(filter(None, found), "")
    if not isinstance(actual, Tensor) or not isinstance(expected, Tensor):
        return "" if actual is expected else f"{name} is {actual}, not {expected}"
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        ours, wanted = (f"{t.dtype} {list(t.shape)}" for t in (actual, expected))
        return f"{name} is {ours}, not {wanted}"
    actual, expected = actual.detach().cpu(), expected.detach().cpu()
    if torch.equal(_bytes(actual), _bytes(expected)):
        return ""
    if not (rounds and is_inexact(actual)):
        return f"{name} is\n{actual}\nnot\n{expected}"
    if not (places := too_far(actual, expected, slack).nonzero()).size(0):
        return ""
    at = tuple(places[0].tolist())
    first = f"at {list(at)} it is {actual[at].item()}, not {expected[at].item()}"
    return f"{name} is\n{actual}\nnot\n{expected}\n{len(places)} element(s) differ; {first}"


def listed(op: Op, returned: Any) -> list[Any]:
    """What a call returns, with one entry for each of the op's results."""
    if op.returns_list:
        return [*returned, None][: len(op.results)]
    return list(returned) if len(op.results) > 1 else [returned][: len(op.results)]


def disagreement(
    op: Op,
    arguments: Arguments,
    actual: list[Any],
    expected: list[Any],
    narrow_factors: bool = False,
) -> str:
    """How two outcomes of a call differ by more than rounding can explain, or nothing."""
    names, rounds, problem = op.outcomes, rounds_in(op), ""
    bounds = noise(op, moved(arguments, "cpu"), expected, narrow_factors)
    for slacks in chain([[0.0] * len(names)], bounds):
        results = zip(names, actual, expected, slacks, strict=True)
        found = (difference(name, a, b, rounds, slack) for name, a, b, slack in results)
        if not (problem := next(filter(None, found), "")) or not rounds:
            break
    return problem


@dataclass(frozen=True)
class Kernels:
    """A generated package, as it runs on one device."""

    package: ModuleType
    device: str = "cpu"

    def overload(self, op: Op) -> Any:
        return getattr(self.package._ops, op.name).default

    def run(self, op: Op, arguments: Arguments) -> list[Any]:
        """The op's `outcomes`. It updates copies, so the arguments stay as they are."""
        return self.run_in_place(op, with_copies(op, arguments))

    def run_in_place(self, op: Op, arguments: Arguments) -> list[Any]:
        with self.checked():
            return [*listed(op, self.overload(op)(**arguments)), *final_values(op, arguments)]

    def checked(self) -> AbstractContextManager[None]:
        """Raises the errors that a GPU reports late. An op may hide the package's own name."""
        return self.package._errors.checked() if self.device != "cpu" else nullcontext()

    def has_tensor_cores(self, op: Op) -> bool:
        """Whether they run some of the op's products, in a call with 16-bit floats."""
        steps = lowered(op).steps if self.device != "cpu" or backend() == "cuda-emulated" else ()
        return any(isinstance(step.sink, Products) and step.device != "cpu" for step in steps)

    def hold_to(self, op: Op, arguments: Arguments, expected: list[Any] | Refusal) -> None:
        """`arguments` are on the device already."""
        before = [_bytes(tensor) for tensor in tensors_in(arguments)]
        own = with_copies(op, arguments)
        try:
            actual = self.run_in_place(op, own)
        except RuntimeError as error:
            wanted = expected if isinstance(expected, Refusal) else "a result"
            problem = "" if str(error) == str(wanted) else f"it raised: {error}\nnot: {wanted}"
            problem = problem or left_changed(op, arguments, own)
        else:
            problem = self._judge(op, arguments, actual, expected)
        if not all(map(torch.equal, before, map(_bytes, tensors_in(arguments)))):
            problem = "it changed an input"
        if problem:
            with showing(f"torch.ops.{self.overload(op).namespace}.{op.name}", arguments):
                raise Mismatch(problem)

    def _judge(
        self, op: Op, arguments: Arguments, actual: list[Any], expected: list[Any] | Refusal
    ) -> str:
        if isinstance(expected, Refusal):
            return f"it returned, but must raise: {expected}"
        results, mutables = actual[: len(op.results)], actual[len(op.results) :]
        inputs = {t.untyped_storage().data_ptr() for t in tensors_in([arguments, mutables])} - {0}
        for tensor in tensors_in(results):
            if not tensor.is_contiguous() or tensor.untyped_storage().data_ptr() in inputs:
                return "a result is not fresh and contiguous"
        problem = disagreement(op, arguments, actual, expected, self.has_tensor_cores(op))
        return problem or _stray_change(op, arguments, mutables)


def left_changed(op: Op, before: Arguments, after: Arguments) -> str:
    """What is wrong with the mutable arguments of a call that has failed, or nothing."""
    pairs = zip(op.mutables, final_values(op, after), final_values(op, before), strict=True)
    names = (arg.name for arg, new, old in pairs if difference(arg.name, new, old, rounds=False))
    return next((f"it failed, but has changed {name}" for name in names), "")


def _stray_change(op: Op, arguments: Arguments, mutables: list[Any]) -> str:
    """Rounding explains nothing in an element that the call does not update."""
    for arg, final in zip(op.mutables, mutables, strict=True):
        if final is not None and is_inexact(final):
            differs = (_bytes(final) != _bytes(arguments[arg.name])).any(1)
            if len(stray := (differs & ~touched(op, moved(arguments, "cpu"), arg.name)).nonzero()):
                return f"it changed element {int(stray[0])} of {arg.name}, which no update names"
    return ""


def verdict(
    op: Op, arguments: Arguments, most_iterations: int = MOST_ITERATIONS
) -> list[Any] | Refusal:
    try:
        return interpret(op, arguments, most_iterations)
    except Refusal as refusal:
        return refusal
