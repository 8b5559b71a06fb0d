"""Times a file's ops on large random input. This is `jagforge bench`."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from ..diagnostics import UserError
from ..extension import load_spec
from ..ir.graph import Op, Spec
from ..reference.user_code import reference_of
from ..tables import table
from ..timing import copy_of, cuda_events, race, train_step, wall_clock, warm_allocator
from . import trials
from .calls import Arguments, tensors_in
from .compare import Kernels, Mismatch
from .draws import needs_key
from .large_calls import large_call, require_sizes
from .references import Function, accepting_key, outcomes_of, takes_key
from .updates import counters, final_values

MOST_COMPILED = 1000  # calls of torch in a reference; torch.compile would unroll a loop over bags
HEADINGS = (
    *("Op", "Sizes", "ms", "GB/s in and out", "Of copy speed"),
    *("Reference ms", "Times reference", "Compiled ms", "Times compiled"),
)


def _note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


class _CallCounter(torch.overrides.TorchFunctionMode):
    count = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += 1
        return func(*args, **(kwargs or {}))


def _functions(
    kernels: Kernels, spec: Spec, op: Op, arguments: Arguments, compiles: bool
) -> dict[str, Function]:
    """The op and the forms of its reference, whose results agree."""
    found: dict[str, Function] = {"ours": kernels.overload(op)}
    if not op.reference:
        return found
    results, reference = kernels.run(op, arguments), reference_of(spec, op)
    found["eager"] = accepting_key(op, reference)
    with _CallCounter() as counter:
        expected = [outcomes_of(op, found["eager"], arguments)]
    if compiles and counter.count > MOST_COMPILED:
        _note(f"  its reference calls torch {counter.count:,} times, too often to compile it")
    elif compiles:
        compiled = torch.compile(found["eager"], dynamic=False)
        try:
            expected.append(outcomes_of(op, compiled, arguments))
            found["compiled"] = compiled
        except torch._dynamo.exc.TorchDynamoException as error:
            _note(f"  torch.compile fails on its reference: {str(error).splitlines()[0]}")
    if needs_key(op, arguments) and not takes_key(reference):
        _note("  its reference has no parameter key_, so their results are not compared")
        return found
    for theirs in expected:
        try:
            trials.agree_with_reference(op, arguments, results, theirs)
        except Mismatch as mismatch:
            raise UserError(f"{op.name}: {mismatch}") from None
    return found


def trained(op: Op, functions: Mapping[str, Function], arguments: Arguments) -> dict[str, Function]:
    """For each function that can be differentiated, a forward and a backward pass."""
    named = (gradient.argument for gradient in op.gradients)
    names = [n for n in named if any(x.is_floating_point() for x in tensors_in(arguments[n]))]

    def call(function: Function, *leaves: Any) -> Any:
        return function(**arguments | dict(zip(names, leaves, strict=True)))

    steps: dict[str, Function] = {}
    for who, function in functions.items() if names else ():
        step = train_step(partial(call, function), [arguments[name] for name in names])
        try:
            step()
            steps[who] = step
        except RuntimeError as error:
            if who == "ours":
                raise
            _note(f"  its {who} reference has no backward: {str(error).splitlines()[0]}")
    return steps


def _repeatable(op: Op, function: Function, arguments: Arguments) -> Function:
    """The call, which first puts back what earlier ones have counted up."""
    first = {name: arguments[name].clone() for name in counters(op) if arguments[name] is not None}

    def call() -> Any:
        for name, value in first.items():
            arguments[name].copy_(value)
        return function(**arguments)

    return call if first else partial(function, **arguments)


def _bytes_in(values: Any) -> int:
    return sum(tensor.nbytes for tensor in tensors_in(values))


def _traffic(kernels: Kernels, op: Op, arguments: Arguments) -> int:
    """Of a mutable argument only the elements that change count, as read and as written."""
    outcomes, before = kernels.run(op, arguments), final_values(op, arguments)
    pairs = zip(tensors_in(before), tensors_in(outcomes[len(op.results) :]), strict=True)
    updated = sum(int((old != new).sum()) * old.itemsize for old, new in pairs)
    return _bytes_in([arguments, outcomes]) + 2 * (updated - _bytes_in(before))


def _cells(calls: Mapping[str, Function], traffic: int, device: str, seconds: float) -> list[str]:
    # A copy reads and writes each of its bytes, so one of half the traffic moves as much.
    copy = copy_of(torch.empty(traffic // 2, dtype=torch.uint8, device=device))
    clock = cuda_events if device == "cuda" else wall_clock
    times = race({**calls, "copy": copy}, seconds, clock, brief=True)
    ours = times["ours"]
    cells = [f"{ours * 1e3:.3f}", f"{traffic / ours / 1e9:.1f}", f"{times['copy'] / ours:.0%}"]
    for theirs in map(times.get, ("eager", "compiled")):
        cells += [f"{theirs * 1e3:.3f}", f"{theirs / ours:.1f}"] if theirs else ["", ""]
    return cells


def speed_table(
    spec: Spec,
    ops: Sequence[Op],
    chosen: Mapping[str, int],
    device: str,
    seconds: float,
    compiles: bool = True,
) -> str:
    require_sizes(ops, chosen)
    if device == "cuda" and not torch.cuda.is_available():
        raise UserError("there is no GPU")
    kernels = Kernels(load_spec(spec), device)
    warm_allocator()

    def lines(op: Op) -> Iterator[list[str]]:
        _note(f"timing {op.name}")
        arguments, sizes = large_call(kernels, op, chosen)
        shown = " ".join(f"{name}={value}" for name, value in sizes.items())
        functions = _functions(kernels, spec, op, arguments, compiles)
        forward = {who: _repeatable(op, function, arguments) for who, function in functions.items()}
        yield [op.name, shown, *_cells(forward, _traffic(kernels, op, arguments), device, seconds)]
        if steps := trained(op, functions, arguments):
            traffic = _bytes_in([arguments, steps["ours"]()])
            yield [f"{op.name}, with backward", shown, *_cells(steps, traffic, device, seconds)]

    found = [line for op in ops for line in lines(op)]
    used = [n for n in range(len(HEADINGS)) if not found or any(line[n] for line in found)]
    return table([HEADINGS[n] for n in used], ([line[n] for n in used] for line in found))
