"""The trials that every op must pass. Each is decided by a seed, and raises `Mismatch`."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from itertools import product
from random import Random
from typing import Any

import torch
from torch import Tensor
from torch.autograd.gradcheck import GradcheckError

from ..backend.variants import axes
from ..ir.graph import Example, Op, Spec
from ..passes import lowered
from ..reference import Refusal, TooLarge
from ..reference.user_code import reference_of
from .breakage import broken, disguised
from .compare import (
    Kernels,
    Mismatch,
    call_source,
    difference,
    moved,
    rounds_in,
    tensors_in,
    verdict,
)
from .samples import Arguments, sample


def variants(op: Op) -> Iterator[dict[str, Any]]:
    """Dtypes and flags that, together, reach every compiled variant of every step."""
    seen = []
    for step in lowered(op).steps:
        own = [
            axis
            for axis in axes(lowered(op), step)
            if any(axis.argument == a.name for a in op.args)
        ]
        choices = ([getattr(torch, d.name) for d in a.dtypes] or [False, True] for a in own)
        for chosen in product(*choices):
            fixed = dict(zip((axis.argument for axis in own), chosen, strict=True))
            if fixed not in seen:
                seen.append(fixed)
                yield fixed


def valid_call(
    kernels: Kernels, op: Op, seed: int, scale: int = 8, fixed: Mapping[str, Any] | None = None
) -> Arguments:
    arguments, expected = sample(op, seed, scale, fixed)
    kernels.hold_to(op, disguised(moved(arguments, kernels.device), Random(seed)), expected)
    return arguments


def busy_call(kernels: Kernels, op: Op, seed: int) -> None:
    """A refused draw is drawn again, so a wrong op might pass on empty calls alone."""
    arguments, expected = sample(op, seed, 30, busy=True)
    kernels.hold_to(op, moved(arguments, kernels.device), expected)


def broken_calls(
    kernels: Kernels, op: Op, seed: int, count: int, scale: int = 8, valid: Arguments | None = None
) -> list[Refusal]:
    """Breaks a valid call in `count` ways. Returns the refusals that these met."""
    arguments, random, refusals = valid or sample(op, seed, scale)[0], Random(seed), []
    while count:
        changed = broken(arguments, random)
        try:
            expected = verdict(op, changed, 1500 + 30 * scale)
        except TooLarge:
            continue
        kernels.hold_to(op, disguised(moved(changed, kernels.device), random), expected)
        refusals += [expected] if isinstance(expected, Refusal) else []
        count -= 1
    return refusals


def _tensor(op: Op, name: str, literal: Any) -> Tensor:
    """The literal in the widest dtype of its own kind that the argument allows."""
    declared = next((tensor for tensor in op.tensors.values() if tensor.name == name), None)
    if declared is None:  # the host reads it
        return torch.tensor(literal, dtype=torch.int64)
    allowed = [getattr(torch, dtype.name) for dtype in declared.dtypes]
    natural = torch.tensor(literal).dtype
    floats = [dtype for dtype in (torch.float32, torch.float64) if dtype in allowed]
    return torch.tensor(literal, dtype=natural if natural in allowed else [*floats, allowed[-1]][0])


def example_call(op: Op, example: Example) -> Arguments:
    arguments = dict(example.args)
    for arg in op.args:
        if (literal := arguments.get(arg.name)) is None:
            continue
        if arg.base_type == "Tensor":
            arguments[arg.name] = _tensor(op, arg.name, literal)
        elif arg.base_type == "Tensor[]":
            arguments[arg.name] = [_tensor(op, arg.name, item) for item in literal]
    return arguments


def example(kernels: Kernels, op: Op, stated: Example) -> None:
    arguments = example_call(op, stated)
    found = verdict(op, arguments)
    if isinstance(found, Refusal):
        raise Mismatch(f"the example is refused: {found}")

    def like(literal: Any, model: Any) -> Any:
        if isinstance(model, list) and len(model) == len(literal):
            return list(map(like, literal, model))
        is_tensor = literal is not None and isinstance(model, Tensor)
        return torch.tensor(literal, dtype=model.dtype) if is_tensor else literal

    for result, value in zip(op.results, found, strict=True):
        wanted = like(stated.returns.get(result.name), value)
        if problem := difference(result.name, value, wanted, rounds=True):
            raise Mismatch(f"the example states another result: {problem}")
    kernels.hold_to(op, moved(arguments, kernels.device), found)


def _differentiable(kernels: Kernels, op: Op, seed: int) -> tuple[Arguments, list[Tensor]]:
    """A call whose tensors with a gradient are double, if they can be, and not all empty."""
    tensors = {tensor.name: tensor for tensor in op.tensors.values()}
    fixed = {}
    for gradient in op.gradients:
        floats = [d.name for d in tensors[gradient.argument].dtypes if d.family == "float"]
        fixed[gradient.argument] = getattr(torch, floats[-1])
    for attempt in range(100):
        arguments, results = sample(op, 100 * seed + attempt, 5, fixed)
        arguments = moved(arguments, kernels.device)
        leaves = list(tensors_in([arguments[name] for name in fixed]))
        outputs = sum(t.numel() for t in tensors_in(results) if t.is_floating_point())
        if 0 < sum(map(Tensor.numel, leaves)) < 150 and 0 < outputs < 300:
            break
    return arguments, [leaf.requires_grad_() for leaf in leaves]


def gradcheck(kernels: Kernels, op: Op, seed: int) -> None:
    arguments, leaves = _differentiable(kernels, op, seed)

    def swap(value: Any, new: dict[int, Tensor]) -> Any:
        return (
            [swap(v, new) for v in value] if isinstance(value, list) else new.get(id(value), value)
        )

    def function(*values: Tensor) -> tuple[Tensor, ...]:
        new = dict(zip(map(id, leaves), values, strict=True))
        results = kernels.run(op, {name: swap(value, new) for name, value in arguments.items()})
        return tuple(t for t in tensors_in(results) if t.is_floating_point())

    precise = all(leaf.dtype is torch.float64 for leaf in leaves)
    coarse: dict[str, Any] = {} if precise else {"eps": 1e-2, "atol": 1e-2, "rtol": 1e-2}
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*not a double precision")  # hence `coarse`
            torch.autograd.gradcheck(function, tuple(leaves), **coarse)
    except GradcheckError as error:
        names = ", ".join(gradient.argument for gradient in op.gradients)
        reason = f"{str(error)[:1000].strip()}\n(the inputs are {names})"
        call = call_source(op.name, arguments)
        text = f"the backward does not match the forward: {reason}\nin the call\n{call}"
        raise Mismatch(text) from None


def common_dtypes(op: Op) -> dict[str, torch.dtype]:
    """float32 or int64 for each tensor that can be, as torch's own ops serve those in full."""
    return {
        tensor.name: getattr(torch, name)
        for tensor in op.tensors.values()
        for name in ("int64", "float32")
        if any(dtype.name == name for dtype in tensor.dtypes)
    }


def agree_with_reference(op: Op, arguments: Arguments, results: list[Any], expected: Any) -> None:
    """The reference may sum in its own order, in the dtype of the data."""
    if op.returns_list:
        results = [result for result in results if result is not None]
    ours = results if len(op.result_types) > 1 or op.returns_list else results[0]
    loose: dict[str, Any] = {"rtol": 1e-3, "atol": 1e-3}
    try:
        for found, wanted in zip(tensors_in(ours), tensors_in(expected), strict=True):
            slack = loose if rounds_in(op) and found.is_floating_point() else {"rtol": 0, "atol": 0}
            torch.testing.assert_close(found, wanted, equal_nan=True, **slack)
    except (AssertionError, ValueError) as error:
        text = (
            error
            if isinstance(error, AssertionError)
            else "they return different numbers of tensors"
        )
        call = call_source(op.name, arguments)
        raise Mismatch(f"the op and its reference differ: {text}\nin the call\n{call}") from None


def reference(kernels: Kernels, spec: Spec, op: Op, seed: int, scale: int) -> None:
    plain = reference_of(spec, op)
    arguments = sample(op, seed, scale, common_dtypes(op))[0]
    try:
        expected = plain(**arguments)
    except Exception as error:
        call = call_source(op.name, arguments)
        raise Mismatch(f"the reference raised {error!r}\nin the call\n{call}") from error
    results = moved(kernels.run(op, moved(arguments, kernels.device)), "cpu")
    agree_with_reference(op, arguments, results, expected)


def opcheck(kernels: Kernels, op: Op, seed: int) -> None:
    """opcheck itself cannot compare some dtypes, so the data is float32 or integer."""
    fixed = common_dtypes(op)
    overload = kernels.overload(op)
    arguments = moved(sample(op, seed, 6, fixed)[0], kernels.device)
    torch.library.opcheck(overload, tuple(arguments.values()))
    if op.gradients:
        arguments = _differentiable(kernels, op, seed)[0]
        tests = ["test_schema", "test_autograd_registration", "test_faketensor"]
        # Its test of tracing fails by itself when a first result of integers precedes a gradient.
        if next(tensors_in(kernels.run(op, arguments))).is_floating_point():
            tests.append("test_aot_dispatch_dynamic")
        torch.library.opcheck(overload, tuple(arguments.values()), test_utils=tests)
