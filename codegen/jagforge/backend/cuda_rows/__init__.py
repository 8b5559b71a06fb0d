"""Writes the CUDA kernels for a step that computes on rows. cuda/rows/plan.cuh says how they run.

loops      which loops a team takes whole, and how much work is inside them
common     what is computed once, for all teams
tensors    how each tensor is reached, and the formats that are compiled
placement  what is computed ahead of a loop, and what is kept for the next
lower      the loops
values     the numbers and rows in them
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from ...ir.expr import Expr, Kind, walk
from ...ir.graph import Spec
from ..cpp import CppPrinter, dtype_constant
from ..layout import lay_out
from ..steps import StepCode
from .common import split
from .loops import Loops, loops_of
from .lower import Lowering
from .tensors import Tensors

_ROWS_IN_128_REGISTERS = 7


@dataclass(frozen=True)
class Kernel:
    """What cuda/rows/step.cuh.j2 lays out."""

    members: list[str]
    initializers: list[str]
    body: list[str]
    work: dict[str, str]  # the fields of a jf::teams::Work
    blocks: int  # that share a multiprocessor's registers


def _kernel(
    loops: Loops, tensors: Tensors, cpp: CppPrinter, inputs: list[Expr], in_order: bool
) -> Kernel:
    lowering = Lowering(loops, tensors, cpp)
    body, read = lowering.iteration(), set(walk(loops.body))
    operands = [value for value in inputs if value in read]

    def given(value: Expr) -> str:
        listed = value.kind in (Kind.INTS, Kind.TENSORS)
        return f"device.share({cpp(value)})" if listed else cpp(value)

    counts = {
        "reductions": lowering.stages,
        "tables": lowering.tables,
        "element_bytes": lowering.element_bytes,
        "nested": loops.nested,
        "inner_stores": loops.inner_stores,
    }
    return Kernel(
        members=[
            *(f"{cpp.type(value)} {cpp(value)}" for value in operands),
            *(f"jf::Divider {cpp(name)}" for name in lowering.dividers.values()),
        ],
        initializers=[*map(given, operands), *map(cpp, lowering.dividers)],
        body=body,
        work={
            "iterations": loops.count(cpp),
            "width": "width_",
            "inner": "0" if in_order else loops.inner_count(cpp, tensors.most_rows),
            **{field: str(count).lower() for field, count in counts.items()},
        },
        blocks=2 if lowering.most_rows <= _ROWS_IN_128_REGISTERS else 1,
    )


def files(spec: Spec, code: StepCode) -> dict[str, str]:
    """A header for the op's own file, since nvcc takes long to start on another."""
    loops = loops_of(code.step)
    parts = split(code.op, loops)
    op = replace(code.op, tensors={**code.op.tensors, **{t.name: t for t in parts.temporaries}})
    cpp, inputs = CppPrinter(op), [*code.inputs, *(t.ref for t in parts.temporaries)]
    tensors = Tensors(code.op, loops.root, cpp)
    last = parts.launches[-1]
    context = {
        "code": code,
        "iterations": loops.count(cpp),
        "tensors": tensors,
        "temporaries": {t.name: dtype_constant(t.dtypes[0]) for t in parts.temporaries},
        "kernels": [
            _kernel(own, tensors, cpp, inputs, (loops if own is last else own).in_order)
            for own in parts.launches
        ],
    }
    text = lay_out("cuda/rows/step.cuh.j2", spec, code.name, **context)
    return {f"csrc/cuda/{code.name}.cuh": text}
