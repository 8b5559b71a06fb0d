"""The reference interpreter: runs a checked op in plain Python, with no generated code."""

from __future__ import annotations

import ast
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from .. import dtypes
from ..model import Allocate, Bind, Check, CheckDType, Loop, Op, Split, Statement, Step, Tensor
from .patterns import DEFINITIONS, user_pattern
from .steps import StepRun
from .values import Held, Names, Refusal, evaluate, evaluate_shape

__all__ = ["Refusal", "TooLarge", "interpret"]

_AMOUNTS_OF_WORK = ("count", "groups", "segments", "elements", "buckets")


class TooLarge(RuntimeError):
    """The call would take more than the interpreter was allowed."""


def interpret(op: Op, arguments: Mapping[str, Any], most_turns: int = 1 << 24) -> list[Any]:
    """The op's results, on the CPU. Raises `Refusal` with the message that the kernels give.

    No loop may take more than `most_turns`, and no tensor more than 64 times as many elements.
    """
    call = _Call(op, most_turns)
    for arg in op.args:
        passed = arg.name in arguments or arg.default is None
        value = arguments[arg.name] if passed else ast.literal_eval(arg.default or "")
        flat = arg.name in op.tensors and op.tensors[arg.name].flat
        call.names[arg.name] = _held(value, flat)
    try:
        for arg in (arg for arg in op.args if arg.on_host):
            call.names[arg.name] = _host_list(arg.name, call.names[arg.name].tensor)
        call.run(op.program)
    except Refusal as refusal:
        raise Refusal(f"{op.name}: {refusal}", refusal.guard, refusal.names) from None
    return [_released(call.names[result.name]) for result in op.results]


def _held(value: Any, flat: bool) -> Any:
    if isinstance(value, list | tuple):
        return [_held(item, flat) for item in value]
    if not isinstance(value, torch.Tensor):
        return value
    return Held(torch.empty(value.shape, dtype=value.dtype).copy_(value.detach()), flat=flat)


def _host_list(name: str, tensor: torch.Tensor) -> list[int]:
    if tensor.dtype not in (torch.int32, torch.int64) or tensor.dim() != 1:
        raise Refusal(f"{name} must have one dimension, and dtype int32 or int64")
    return tensor.tolist()


def _released(value: Any) -> Any:
    return [*map(_released, value)] if isinstance(value, list) else value and value.original


class _Call:
    def __init__(self, op: Op, most_turns: int) -> None:
        self.op = op
        self.most_turns = most_turns
        self.names: Names = {}

    def run(self, program: Iterable[Statement]) -> None:
        for statement in program:
            match statement:
                case CheckDType(tensor):
                    self.check_dtype(tensor)
                case Check(value, each):
                    for names in self.turns(each):
                        evaluate(value, names)
                case Bind(name, value, each):
                    values = [evaluate(value, names) for names in self.turns(each)]
                    self.names[name] = values if each else values[0]
                case Allocate(tensor):
                    each = tensor.each if tensor.is_list else None
                    items = [self.allocate(statement, names) for names in self.turns(each)]
                    self.names[tensor.name] = items if each else items[0]
                case Split(tensor):
                    self.names[tensor.ref.value] = list(self.split(statement))
                case Step() if evaluate(statement.when, self.names):
                    self.step(statement)

    def afford(self, elements: int, per_turn: int = 1) -> None:
        if elements > self.most_turns * per_turn:
            raise TooLarge(f"{self.op.name}: {elements} elements are too many to interpret")

    def turns(self, each: Loop | None) -> Iterator[Names]:
        if each is None:
            yield self.names
            return
        names, count = dict(self.names), evaluate(each.count, self.names)
        self.afford(count)
        for names[each.name] in range(count):
            yield names

    def check_dtype(self, tensor: Tensor) -> None:
        value = self.names[tensor.name]
        listed = isinstance(value, list)
        for index, item in enumerate(value if listed else filter(None, [value])):
            name = str(item.tensor.dtype).removeprefix("torch.")
            if dtypes.BY_NAME.get(name) not in tensor.dtypes:
                label, allowed = tensor.name + f"[{index}]" * listed, dtypes.listing(tensor.dtypes)
                raise Refusal(f"{label} has dtype {name}, but must be {allowed}")

    def allocate(self, statement: Allocate, names: Names) -> Held | None:
        if not evaluate(statement.when, names):
            return None
        tensor, shape = statement.tensor, evaluate_shape(statement.shape, names)
        dtype = getattr(torch, tensor.dtypes[0].name)
        if tensor.like:
            like = names[tensor.like.name]
            like = like[names[tensor.each.name]] if tensor.each and tensor.like.is_list else like
            dtype = like.tensor.dtype
            if tensor.trailing:
                shape += like.original.shape[evaluate(tensor.like.rank, names) :]
        self.afford(math.prod(max(size, 1) for size in shape), 64)
        return Held(torch.zeros(shape, dtype=dtype))

    def split(self, statement: Split) -> Iterator[Held]:
        whole, origin = self.names[statement.tensor.name].tensor, 0
        rows, widths, side_by_side = (
            evaluate(value, self.names)
            for value in (statement.rows, statement.widths, statement.side_by_side)
        )
        self.afford(max([0, *rows, *widths]), 64)
        for count, width in zip(rows, widths, strict=True):
            if side_by_side:
                yield Held(whole.view(count, sum(widths))[:, origin : origin + width], origin)
            else:
                yield Held(whole[origin : origin + count * width].view(count, width), origin)
            origin += width if side_by_side else count * width

    def step(self, step: Step) -> None:
        def found_total(total: int) -> None:
            assert step.total is not None
            self.afford(total, 64)
            self.names[step.total.name] = total
            self.run(step.total.allocations)

        for key, size in step.sizes.items():
            if key in _AMOUNTS_OF_WORK:
                self.afford(evaluate(size, self.names))
        definition = user_pattern if step.user else DEFINITIONS[step.pattern]
        definition(StepRun(step, self.names, found_total))
