"""The trials that every op must pass. Each is decided by a seed, and raises `Mismatch`."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from itertools import product
from random import Random
from typing import Any

import torch
from torch import Tensor

from ..backend.variants import MAX_VARIANTS, axes
from ..ir.dependence import left_out
from ..ir.expr import Kind
from ..ir.graph import KEY, Example, Op, Spec
from ..passes import lowered
from ..reference import Refusal, TooLarge
from ..reference.user_code import reference_of
from .breakage import broken, disguised
from .calls import Arguments, changed, replaced, tensors_in
from .compare import (
    Kernels,
    Mismatch,
    difference,
    disagreement,
    moved,
    rounds_in,
    showing,
    verdict,
)
from .draws import needs_key, probabilities
from .gradients import differentiable_calls, trained
from .references import accepting_key, outcomes_of, takes_key
from .rounding import typical_size
from .samples import sample
from .sharing import shared
from .updates import final_values

shared_sample = shared(sample)


def variants(op: Op) -> list[dict[str, Any]]:
    """Dtypes and flags that, together, reach every compiled variant of every step."""
    graph, names = lowered(op), {arg.name for arg in op.args}
    found = []
    for step in graph.steps:
        own = [axis for axis in axes(graph, step) if axis.argument in names]
        choices = ([getattr(torch, d.name) for d in a.dtypes] or [False, True] for a in own)
        arguments = [axis.argument for axis in own]
        found += [dict(zip(arguments, chosen, strict=True)) for chosen in product(*choices)]
    if _is_generated(op):
        found += float_variants(op)
    return [fixed for at, fixed in enumerate(found) if fixed not in found[:at]]


def _is_generated(op: Op) -> bool:
    return any(step.sink.generated for step in lowered(op).steps)


def gradient_variants(spec: Spec, op: Op) -> list[dict[str, Any]]:
    """Derived ops take residuals that cannot be drawn, so only gradients reach their variants."""
    return float_variants(op) if any(o.owner == op.name for o in spec.ops.values()) else []


def float_variants(op: Op) -> list[dict[str, Any]]:
    """Each combination of floating dtypes; with the narrowest integers, and with the widest."""
    tensors = [tensor for tensor in op.tensor_args if not tensor.like and tensor.dtypes[1:]]
    floats = {t.name: [d for d in t.dtypes if d.family == "float"] for t in tensors}
    floats = {name: choices for name, choices in floats.items() if choices}
    combinations = [dict(zip(floats, chosen, strict=True)) for chosen in product(*floats.values())]
    if len(combinations) > MAX_VARIANTS or not _is_generated(op):  # each dtype of each, then
        rounds = range(max(map(len, floats.values()), default=1))
        combinations = [{n: own[at % len(own)] for n, own in floats.items()} for at in rounds]
    integers = [tensor for tensor in tensors if tensor.element_kind is Kind.INT]
    ends = [{t.name: t.dtypes[end] for t in integers} for end in (0, -1)] if integers else [{}]
    return [
        {name: getattr(torch, dtype.name) for name, dtype in (a | b).items()}
        for a, b in product(combinations, ends)
    ]


def valid_call(
    kernels: Kernels, op: Op, seed: int, scale: int = 8, fixed: Mapping[str, Any] | None = None
) -> Arguments:
    """A call of a `fixed` variant has elements, or it would not reach that variant's loop."""
    arguments, expected = shared_sample(op, seed, scale, fixed, fixed is not None)
    kernels.hold_to(op, disguised(moved(arguments, kernels.device), Random(seed)), expected)
    return arguments


def busy_call(kernels: Kernels, op: Op, seed: int) -> None:
    """A refused draw is drawn again, so a wrong op might pass on empty calls alone."""
    arguments, expected = shared_sample(op, seed, 30, None, True)
    kernels.hold_to(op, moved(arguments, kernels.device), expected)


def broken_calls(
    kernels: Kernels, op: Op, seed: int, count: int, scale: int = 8, valid: Arguments | None = None
) -> None:
    """Breaks a valid call in `count` ways. `valid` is that of `valid_call`, if it is at hand."""
    random = Random(seed)
    for call, expected in _broken(op, seed, count, scale, valid=valid):
        kernels.hold_to(op, disguised(moved(call, kernels.device), random), expected)


@shared
def _broken(
    op: Op, seed: int, count: int, scale: int, *, valid: Arguments | None
) -> list[tuple[Arguments, list[Any] | Refusal]]:
    arguments, random = valid or shared_sample(op, seed, scale, None, False)[0], Random(seed)
    found: list[tuple[Arguments, list[Any] | Refusal]] = []
    while len(found) < count:
        call = broken(arguments, random)
        try:
            expected = verdict(op, call, 1500 + 30 * scale)
        except TooLarge:
            continue
        if isinstance(expected, Refusal):
            found.append((call, Refusal(str(expected))))  # its guard cannot be pickled
        elif not (_is_generated(op) and _has_huge_float(call)):
            found.append((call, expected))
    return found


def _has_huge_float(arguments: Arguments) -> bool:
    """Rows of float32 overflow with it where the interpreter's doubles do not."""
    return any(isinstance(value, float) and abs(value) > 1e30 for value in arguments.values())


def failing_call(kernels: Kernels, op: Op, arguments: Arguments) -> None:
    kernels.hold_to(op, moved(arguments, kernels.device), verdict(op, arguments))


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
    """An op that draws random numbers gets the key 0."""
    arguments = dict(example.args) | ({KEY: [0]} if KEY in op.tensors else {})
    for arg in op.args:
        if (literal := arguments.get(arg.name)) is None:
            continue
        if arg.base_type == "Tensor":
            arguments[arg.name] = _tensor(op, arg.name, literal)
        elif arg.base_type == "Tensor[]":
            arguments[arg.name] = [_tensor(op, arg.name, item) for item in literal]
    return arguments


def _last_digit(tensor: Tensor) -> float:
    """An example may state a float to about five places."""
    return 0.0 if tensor.dtype is torch.float64 else 3e-5


def example(kernels: Kernels, op: Op, stated: Example) -> None:
    arguments = example_call(op, stated)
    found = verdict(op, arguments)

    def like(literal: Any, model: Any) -> Any:
        if isinstance(model, list) and len(model) == len(literal):
            return list(map(like, literal, model))
        is_tensor = literal is not None and isinstance(model, Tensor)
        return torch.tensor(literal, dtype=model.dtype) if is_tensor else literal

    with showing(op.name, arguments):
        if isinstance(found, Refusal):
            raise Mismatch(f"the example is refused: {found}")
        for name, value in zip(op.outcomes, found, strict=True):
            wanted = like(stated.returns.get(name), value)
            if problem := difference(name, value, wanted, True, changed(value, _last_digit)):
                raise Mismatch(f"the example states another result: {problem}")
    kernels.hold_to(op, moved(arguments, kernels.device), found)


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
    ours, theirs = (list(tensors_in(moved(side, "cpu"))) for side in (results, expected))
    problem = "they return different numbers of tensors"
    if len(ours) == len(theirs):
        slacks = [typical_size(tensor) * 1e-3 for tensor in theirs]
        if problem := difference("the results", ours, theirs, rounds_in(op), slacks):
            problem = disagreement(op, arguments, results, replaced(results, theirs))
    if problem:
        with showing(op.name, arguments):
            raise Mismatch(f"the op and its reference differ: {problem}")


def reference(kernels: Kernels, spec: Spec, op: Op, seed: int, scale: int) -> None:
    """One that takes no key cannot draw the op's numbers, so it gets calls that draw none."""
    plain = reference_of(spec, op)
    is_keyless = KEY in op.tensors and not takes_key(plain)
    zeros = dict.fromkeys(sorted(probabilities(op)) if is_keyless else (), 0.0)
    arguments = shared_sample(op, seed, scale, common_dtypes(op) | zeros)[0]
    if is_keyless and needs_key(op, arguments):
        return
    with showing(op.name, arguments):
        try:
            expected = outcomes_of(op, accepting_key(op, plain), arguments)
        except Exception as error:
            raise Mismatch(f"the reference raised {error!r}") from error
        results = moved(kernels.run(op, moved(arguments, kernels.device)), "cpu")
        agree_with_reference(op, arguments, results, expected)


def opcheck(kernels: Kernels, op: Op, seed: int) -> None:
    """opcheck itself cannot compare some dtypes, so the data is float32 or integer."""
    arguments = moved(sample(op, seed, 6, common_dtypes(op))[0], kernels.device)
    _opcheck(kernels, op, arguments, traced=not op.has_untraceable_update)
    if op.gradients and (call := next(differentiable_calls(op, seed, 5), None)):
        arguments, refused = moved(call, kernels.device), {name for name, _ in left_out(op)}
        for leaf in tensors_in([arguments[name] for name in trained(op) if name not in refused]):
            leaf.requires_grad_(leaf.is_floating_point() and leaf.element_size() > 1)
        # Its test of tracing fails by itself when a first result of integers precedes a gradient.
        traced = next(tensors_in(kernels.run(op, arguments))).is_floating_point()
        _opcheck(kernels, op, arguments, traced)


def _opcheck(kernels: Kernels, op: Op, arguments: Arguments, traced: bool) -> None:
    """Its test of tracing is called by itself, since opcheck would fail a right NaN there."""
    from torch.testing._internal.optests.aot_autograd import aot_autograd_check  # slow to import

    overload, args = kernels.overload(op), tuple(arguments.values())

    def on_copies(*values: Any) -> Any:
        own = changed(values, torch.clone)
        results = overload(*own)
        finals = final_values(op, dict(zip(arguments, own, strict=True)))
        return [*tensors_in([results, finals])] if finals else results

    with showing(op.name, arguments):
        tests = ("test_schema", "test_autograd_registration", "test_faketensor")
        torch.library.opcheck(overload, args, test_utils=tests)
        if traced:
            same = partial(torch.testing.assert_close, equal_nan=True)
            aot_autograd_check(
                on_copies, args, {}, True, assert_equals_fn=same, check_gradients="auto"
            )
