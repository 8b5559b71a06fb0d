"""What a trial must know of an op that updates its arguments."""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor

from ..ir import primitives as p
from ..ir.expr import walk
from ..ir.graph import Op
from ..ir.sinks import stores_of
from ..ir.traverse import exprs_in
from ..reference import by_definition, interpret
from ..reference.steps import StepRun
from .calls import Arguments


def with_copies(op: Op, arguments: Arguments) -> Arguments:
    """The call with fresh mutable arguments. They are contiguous, but keep an odd offset."""

    def copy(tensor: Tensor) -> Tensor:
        if tensor.layout is not torch.strided:
            return tensor.clone()
        skip = tensor.storage_offset() % 16
        return tensor.new_empty(skip + tensor.numel())[skip:].view(tensor.shape).copy_(tensor)

    given = (arg.name for arg in op.mutables if arguments.get(arg.name) is not None)
    return arguments | {name: copy(arguments[name]) for name in given}


def final_values(op: Op, arguments: Arguments) -> list[Tensor | None]:
    """After a call with these arguments: the last of its `outcomes`."""
    return [arguments.get(arg.name) for arg in op.mutables]


def touched(op: Op, arguments: Arguments, name: str) -> Tensor:
    """For each element of a mutable argument, in order: whether a valid call stores to it."""
    marks = torch.zeros(arguments[name].numel(), dtype=torch.bool)

    def marking(op: Op, run: StepRun) -> None:
        for store in stores_of(run.step):
            if store.target.original.name == name:
                levels = (*store.levels, *filter(None, [store.place.column]))
                stored = (_ for _ in run.iterations(levels) if run.value(store.condition))
                marks[[run.value(store.place) for _ in stored]] = True
        by_definition(op, run)

    interpret(op, arguments, runner=marking)
    return marks


@cache
def counters(op: Op) -> list[str]:
    """The mutable integers that checks read. Calls that go on changing one may come to fail."""
    guards = (expr for expr in walk(*exprs_in(op.program)) if expr.op is p.GUARD)
    checked = {name for guard in guards for name in guard.args[1].reads}
    tensors = (op.tensors[arg.name] for arg in op.mutables if arg.name in checked)
    return [tensor.name for tensor in tensors if not tensor.is_floating]
