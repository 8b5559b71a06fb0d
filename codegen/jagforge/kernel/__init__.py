"""From the graph of a step to its statements, and the passes on those.

statements  the one form that every kernel has
lower       graph to statements, with `placement` for where, and `names` for what things are called
targets     what differs between devices
functions   a step with a tuned kernel: the functions that it calls, also for `tiles`
recurrence  a step that carries states, for both devices
cpu, cuda   a step that computes on rows: each device's list of passes
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from ..ir.expr import Expr
from ..ir.graph import Op
from ..ir.sinks import Products, Recurrence
from ..ir.step import Step
from . import cpu, cuda
from .cpu import tiled
from .cuda.tiled import tiled as cuda_tiled
from .functions import lower_functions
from .names import Names, names_in
from .statements import Block
from .targets import NUMBERS, Target
from .verifier import verify

DEVICES = ("cpu", "cuda")


@dataclass(frozen=True)
class Listing:
    title: str
    statements: Block
    names: Names
    target: Target
    given: tuple[Expr, ...] = ()  # the names that hold at its start, besides the host's

    def verify(self) -> None:
        verify(self.statements, frozenset(name.name for name in self.given))


def listings(op: Op, step: Step, device: str) -> Iterator[Listing]:
    """A step's statements: each of its functions, or its kernels after each pass."""
    if step.device not in (None, device):
        return
    if step.functions and not step.sink.generated:
        functions = lower_functions(step, names := names_in(step))
        if functions.hoist:
            yield Listing("hoist", functions.hoist, names, NUMBERS)
        for name, body in functions.bodies.items():
            yield Listing(name, body.statements, names, NUMBERS, body.parameters)
        for name, block in functions.tiles.items() if device == "cpu" else ():
            yield Listing(f"{name}, for a tile", block, names, NUMBERS)
    elif step.sink.generated:
        sums: tuple[Expr, ...] = ()
        if isinstance(step.sink, Recurrence):
            runs = [(cpu if device == "cpu" else cuda).recurrence_stages(op, step)]
        elif isinstance(step.sink, Products) and device == "cpu":
            runs = [tiled.stages(op, step)]
        elif isinstance(step.sink, Products):
            whole = cuda_tiled(op, step)
            runs, sums = [own.stages for own in whole.launches], tuple(whole.scattered.values())
        elif device == "cpu":
            runs = [cpu.stages(op, step)]
        else:
            launches = cuda.launches(op, step)
            runs = [launches.stages(nest) for nest in launches.nests]
        for name, kernel in (stage for run in runs for stage in run):
            given = (*kernel.dividers.values(), *sums)
            yield Listing(f"after {name}", kernel.body, kernel.names, kernel.target, given)
