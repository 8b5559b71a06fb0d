"""The function that runs each step of a package.

Nothing in its code names the op, so steps that differ only in names and messages are compiled once.
"""

from __future__ import annotations

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from ..ir import primitives as p
from ..ir.analysis import extent_of
from ..ir.expr import Expr
from ..ir.graph import Op
from ..ir.precision import precision_of
from ..ir.sinks import Products, Recurrence
from ..ir.step import Step
from ..kernel import tile_code, tree
from ..kernel.names import Labels, Names
from ..kernel.recurrence import plan_of
from ..kernel.rows import inputs_of
from .cpp import CppPrinter
from .cpu_rows import CpuRows, cpu_rows, cpu_tiles
from .cuda_rows import CudaRows, Margins, cuda_rows, margins_of
from .cuda_tiles import CudaTiles, cuda_tiles
from .launches import Call
from .recurrences import CudaRecurrence, cpu_recurrence, cuda_recurrence
from .structs import Struct, StructWriter


@dataclass(frozen=True)
class Rows:
    """Each device that runs the step defines the function, in files of its own."""

    cpu: CpuRows | None
    cuda: CudaRows | CudaTiles | CudaRecurrence | None
    margins: Margins | None
    in_float: bool  # whether some call can compute in that precision
    in_double: bool


@dataclass
class StepCode:
    op: Op
    number: int  # among the op's steps; a line would change with an edit above it
    returns: str
    parameters: dict[str, Expr | Call]  # after the device and the first message, with their values
    body: Struct | Rows
    messages: tuple[str, ...] = ()
    # A table of steps sets these two.
    name: str = field(init=False)
    is_defined_here: bool = field(init=False)

    @property
    def step(self) -> Step:
        return self.op.steps[self.number - 1]

    @property
    def file(self) -> str:
        """For generated kernels. No op has such a name."""
        return f"{self.op.name}-step{self.number}"

    @property
    def prototype(self) -> str:
        first = (
            ["jf::Device& device", "int first_message"] if self.messages else ["jf::Device& device"]
        )
        return f"{self.returns} {self.name}({', '.join([*first, *self.parameters])})"

    def without_names(self) -> str:
        """All that decides its C++, with the op's names numbered in their order."""
        numbers: dict[str, int] = {}
        text = repr((self.returns, list(self.parameters), self.body)) + (self.step.device or "")
        return re.sub(
            r"(?<!::patterns::)\b\w+_\b",
            lambda name: f"#{numbers.setdefault(name[0], len(numbers))}",
            text,
        )


def _code(op: Op, number: int, step: Step) -> StepCode:
    if not step.sink.generated:
        writer = StructWriter(op, step)
        struct, parameters = writer.written()
        returns = writer.cpp.host_type(step.sink.defines) if step.sink.defines else "void"
        return StepCode(op, number, returns, parameters, struct, tuple(writer.cpp.messages.names))
    in_double = precision_of(op).in_double(step)
    for_cuda: Callable[[Op, Step, bool, bool], CudaRows | CudaTiles | CudaRecurrence]
    if isinstance(step.sink, Products):
        root, for_cpu, for_cuda = tile_code.root_of(op, step), cpu_tiles, cuda_tiles
    elif isinstance(step.sink, Recurrence):
        root, for_cpu, for_cuda = plan_of(op, step).root, cpu_recurrence, cuda_recurrence
    else:
        root, for_cpu, for_cuda = tree.root_of(step, Labels()), cpu_rows, cuda_rows
    cpp = CppPrinter(op, Names(sorted(root.reads)))
    counts = filter(None, map(extent_of, step.levels))  # of a loop whose end the host cannot read
    inputs = [value for part in (root, *step.body, *counts) for value in inputs_of(part)]
    cpp.names.admit(value.name for value in inputs)
    parameters = {cpp.parameter(value): value for value in inputs}
    if in_double.op is not p.CONST:
        parameters["bool in_double"] = in_double
    precisions = in_double is not p.TRUE, in_double is not p.FALSE
    cpu = None if step.device == "cuda" else for_cpu(op, step)
    cuda = None if step.device == "cpu" else for_cuda(op, step, *precisions)
    return StepCode(
        op, number, "void", parameters, Rows(cpu, cuda, margins_of(step, cpp), *precisions)
    )


def step_table(ops: Iterable[Op]) -> dict[tuple[str, int], StepCode]:
    """By the op's name and the step's number. The first op that needs a function defines it."""
    alike: dict[tuple[str, str], list[StepCode]] = defaultdict(list)
    for op in ops:
        for number, step in enumerate(op.steps, 1):
            if step.functions or step.sink.generated:
                code = _code(op, number, step)
                # The CUDA file of an op that runs only on the CPU defines nothing.
                alike[code.without_names(), "" if op.has_cuda else op.name].append(code)
    for (text, _), codes in alike.items():
        first, is_shared = codes[0], len({code.op.family for code in codes}) > 1
        own = f"op_{first.op.name}_{first.number}_{first.step.sink.schedule}"
        name = _shared_name(first.step, text) if is_shared else own
        for code in codes:
            code.name, code.is_defined_here = name, code is first
    return {(code.op.name, code.number): code for codes in alike.values() for code in codes}


def _shared_name(step: Step, text: str) -> str:
    """It says what the step does, so that a profile of one op does not blame another."""
    declared = re.search(r" holds (at least|[a-z]+)", step.title)
    purpose = (
        f"check_{declared[1].replace(' ', '_')}" if declared else f"shared_{step.sink.schedule}"
    )
    return f"{purpose}_{hashlib.sha256(text.encode()).hexdigest()[:6]}"
