"""The reference interpreter: runs a graph in plain Python, before or after any pass."""

from __future__ import annotations

import ast
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch

from .. import dtypes
from ..ir import primitives as p
from ..ir.bufferize import bufferize
from ..ir.expr import Expr
from ..ir.graph import Allocate, Bind, Check, CheckDType, Op, Split, Statement, Total
from ..ir.precision import precision_of
from ..ir.sinks import Products, Store
from ..ir.step import Step
from ..ir.tensor import Tensor
from .buffers import Buffer
from .sinks import run_sink
from .steps import StepRun
from .values import AUDITING, PLAIN, Evaluators, Names, Refusal, evaluate, evaluate_shape

__all__ = ["Refusal", "TooLarge", "as_on_cuda", "interpret", "interpret_in_doubles"]

_programs: WeakKeyDictionary[Op, tuple[Statement, ...]] = WeakKeyDictionary()


Runner = Callable[[Op, StepRun], None]  # carries out a step


def by_definition(_: Op, run: StepRun) -> None:
    run_sink(run.step.sink, run)


def as_on_cuda(op: Op) -> Op:
    """Where the devices have different steps, the interpreter otherwise takes the CPU's."""
    asks = [s for s in op.program if isinstance(s, Bind) and s.value is p.IS_CPU]
    program = (replace(asks[0], value=p.FALSE) if s in asks else s for s in op.program)
    return replace(op, program=tuple(program)) if asks else op


class TooLarge(RuntimeError):
    """The call would take more than the interpreter was allowed."""


def interpret(
    op: Op,
    arguments: Mapping[str, Any],
    most_iterations: int = 1 << 24,
    *,
    audit: bool = False,
    runner: Runner = by_definition,
) -> list[Any]:
    """The op's `outcomes`, on the CPU. Raises `Refusal` with the message that the kernels give.

    No loop may be longer than `most_iterations`, and no tensor may have more than 64 times as many
    elements. With `audit`, a range or a fact that does not hold raises `Invalid`.
    """
    _, results = named_values(op, arguments, most_iterations, audit=audit, runner=runner)
    return list(results.values())


def named_values(
    op: Op,
    arguments: Mapping[str, Any],
    most_iterations: int = 1 << 24,
    *,
    audit: bool = False,
    runner: Runner = by_definition,
) -> tuple[Names, dict[str, Any]]:
    """All that the host has named by the end of a call, and its results by name."""
    return _run(_Call(op, most_iterations, AUDITING if audit else PLAIN, runner), arguments)


def interpret_in_doubles(
    op: Op, arguments: Mapping[str, Any], most_iterations: int, evaluators: Evaluators = PLAIN
) -> list[Any]:
    """With nothing rounded to its dtype. The call is valid, but its floats have been widened."""
    call = _Call(op, most_iterations, evaluators, in_doubles=True)
    return list(_run(call, arguments)[1].values())


def _run(call: _Call, arguments: Mapping[str, Any]) -> tuple[Names, dict[str, Any]]:
    op = call.op
    for arg in op.args:
        passed = arg.name in arguments or arg.default is None
        value = arguments[arg.name] if passed else ast.literal_eval(arg.default or "")
        flat = arg.name in op.tensors and op.tensors[arg.name].flat
        call.names[arg.name] = _copied(value, flat, arg.hollow)
    if op not in _programs:
        _programs[op] = bufferize(op).program
    try:
        for arg in (arg for arg in op.args if arg.on_host):
            call.names[arg.name] = _host_list(arg.name, call.names[arg.name].tensor)
        for statement in _programs[op]:
            call.run(statement)
    except Refusal as refusal:
        raise Refusal(f"{op.label}: {refusal}", refusal.guard, refusal.names) from None
    return call.names, {name: _released(call.names[name]) for name in op.outcomes}


def _copied(value: Any, flat: bool, hollow: bool) -> Any:
    if isinstance(value, list | tuple):
        return [_copied(item, flat, hollow) for item in value]
    if not isinstance(value, torch.Tensor):
        return value
    if hollow:
        return Buffer(torch.zeros(value.shape[1:], dtype=value.dtype), flat=flat)
    return Buffer(torch.empty(value.shape, dtype=value.dtype).copy_(value.detach()), flat=flat)


def _host_list(name: str, tensor: torch.Tensor) -> list[int]:
    if tensor.dtype not in (torch.int32, torch.int64) or tensor.dim() != 1:
        raise Refusal(f"{name} must have one dimension, and dtype int32 or int64")
    return tensor.tolist()


def _released(value: Any) -> Any:
    return [*map(_released, value)] if isinstance(value, list) else value and value.original


def _dtype(buffer: Buffer) -> str:
    return str(buffer.tensor.dtype).removeprefix("torch.")


def _adding(step: Step) -> list[Store]:
    """A tiled kernel writes the zeros that these add to."""
    return [s for s in step.sink.stores if s.adds] if isinstance(step.sink, Products) else []


class _Call:
    def __init__(
        self,
        op: Op,
        most_iterations: int,
        evaluators: Evaluators,
        runner: Runner = by_definition,
        in_doubles: bool = False,
    ) -> None:
        self.op = op
        self.runner = runner
        self.in_doubles = in_doubles
        self.most_iterations = most_iterations
        self.evaluators = evaluators
        self.names: Names = {}
        # After `schedule`, a `Clear` must write the zeros that a generated kernel leaves out. These
        # tensors start with junk, so that a missing one shows.
        scheduled = any(isinstance(statement, Allocate) for statement in op.program)
        generated = (step for step in op.steps if scheduled and step.sink.generated)
        self.dirty = {tensor.name for step in generated for tensor in step.outputs}
        self.dirty -= {s.target.name for step in op.steps for s in _adding(step)}

    def run(self, statement: Statement) -> None:
        match statement:
            case CheckDType(tensor, when) if not self.in_doubles and evaluate(when, self.names):
                self.check_dtype(tensor)
            case Check(value, each):
                for names in self.iterations(each):
                    self.evaluators(value)(names, {})
            case Bind(name, value, each):
                values = [self.evaluators(value)(names, {}) for names in self.iterations(each)]
                self.names[name] = values if each else values[0]
            case Total(name, _, given, is_given) if evaluate(is_given, self.names):
                self.names[name] = evaluate(given, self.names)
            case Total(name, source, count=Expr()):
                self.names[name] = evaluate(source, self.names).elements
            case Total(name, source):
                found = evaluate(source, self.names)
                is_starts = isinstance(found, Buffer)
                total = found.elements[-1] if is_starts else sum(run["length"] for run in found)
                self.afford(total, 64)
                self.names[name] = total
            case Allocate(Tensor(overwrites=Tensor() as old) as tensor):
                memory = self.names[old.name]
                self.names[tensor.name] = memory and Buffer(memory.original, flat=tensor.flat)
            case Allocate(tensor):
                each = tensor.each if tensor.is_list else None
                present = evaluate(tensor.when, self.names)
                items = [self.allocate(tensor, n) for n in self.iterations(each) if present]
                self.names[tensor.name] = items if each else items[0] if present else None
            case Split(tensor):
                self.names[tensor.ref.name] = list(self.split(tensor))
            case Step(sink=sink) if evaluate(statement.when, self.names):
                run = StepRun(statement, self.names, self.evaluators, self.afford)
                run.run_riders()
                self.runner(self.op, run)
                if sink.defines:
                    self.names[sink.defines.name] = run.names[sink.defines.name]

    def afford(self, elements: int, per_iteration: int = 1) -> None:
        if elements > self.most_iterations * per_iteration:
            raise TooLarge(f"{self.op.name}: {elements} elements are too many to interpret")

    def iterations(self, each: Expr | None) -> Iterator[Names]:
        if each is None:
            yield self.names
            return
        names, count = dict(self.names), evaluate(each.stop, self.names)
        self.afford(count)
        for names[each.name] in range(count):
            yield names

    def check_dtype(self, tensor: Tensor) -> None:
        value, allowed = self.names[tensor.name], tensor.dtypes
        if tensor.like:
            allowed = (dtypes.BY_NAME[_dtype(self.names[tensor.like.name])],)
        listed = isinstance(value, list)
        for index, item in enumerate(value if listed else filter(None, [value])):
            if dtypes.BY_NAME.get(_dtype(item)) not in allowed:
                label = f"{tensor.name}[{index}]" if listed else tensor.name
                wanted = dtypes.listing(allowed)
                raise Refusal(f"{label} has dtype {_dtype(item)}, but must be {wanted}")

    def allocate(self, tensor: Tensor, names: Names) -> Buffer:
        shape, dtype = evaluate_shape(tensor.extents, names), getattr(torch, tensor.dtypes[0].name)
        if tensor.like:
            like = names[tensor.like.name]
            like = like[names[tensor.each.name]] if tensor.each and tensor.like.is_list else like
            dtype = like.wide_dtype if tensor.wide else like.dtype
            if tensor.wide and evaluate(precision_of(self.op).widened(tensor), names):
                dtype = torch.float64
            if tensor.trailing:
                shape += like.original.shape[evaluate(tensor.like.rank, names) :]
        if self.in_doubles and dtype.is_floating_point:
            dtype = torch.float64
        self.afford(math.prod(max(size, 1) for size in shape), 64)
        fresh = torch.zeros(shape, dtype=dtype)
        return Buffer(fresh.fill_(77) if tensor.name in self.dirty else fresh, flat=tensor.flat)

    def split(self, tensor: Tensor) -> Iterator[Buffer]:
        assert tensor.layout is not None
        if self.names[tensor.name] is None:
            return
        whole, origin, layout = self.names[tensor.name].tensor, 0, tensor.layout
        rows, widths, side_by_side = (
            evaluate(value, self.names)
            for value in (layout.rows, layout.widths, layout.side_by_side)
        )
        self.afford(max([0, *rows, *widths]), 64)
        for count, width in zip(rows, widths, strict=True):
            if side_by_side:
                yield Buffer(whole.view(count, sum(widths))[:, origin : origin + width], origin)
            else:
                yield Buffer(whole[origin : origin + count * width].view(count, width), origin)
            origin += width if side_by_side else count * width
