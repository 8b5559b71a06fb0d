"""Writes the CUDA kernel for a step that computes on rows. cuda/rows/plan.cuh says how it runs.

loops      which loops a team takes whole, and how much work is inside them
tensors    how each tensor is reached, and the formats that are compiled
placement  what is computed ahead of a loop, and what is kept for the next
lower      the statements
"""

from __future__ import annotations

from dataclasses import dataclass

from ...ir import primitives as p
from ...ir.expr import Expr, Kind, walk
from ...ir.graph import Spec
from ..cpp import CppPrinter
from ..layout import lay_out
from ..steps import StepCode
from .loops import Loops
from .lower import Lowering
from .tensors import Tensors


@dataclass(frozen=True)
class Kernel:
    """What cuda/rows/step.cuh.j2 lays out."""

    members: list[str]
    initializers: list[str]
    body: list[str]
    work: dict[str, str]  # the fields of a jf::teams::Work
    fit: list[str]  # the arguments of fit_of()
    formats: list[str]
    blocks: int


def _blocks(lowering: Lowering) -> int:
    """How many blocks share a multiprocessor's registers: fewer, if a thread keeps more rows."""
    return 2 if lowering.most_rows <= 7 else 1


def kernel_of(code: StepCode) -> Kernel:
    cpp, loops = CppPrinter(code.op), Loops(code.step)
    tensors = Tensors(code.op, loops.root, cpp)
    lowering = Lowering(loops, tensors, cpp, (value.name for value in code.inputs))
    body = lowering.iteration()
    read = {e for e in walk(loops.body) if e.op is p.NAME}
    operands = [value for value in code.inputs if value in read]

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
            "width": tensors.width,
            "inner": loops.inner_count(cpp, tensors.most_rows),
            **{field: str(count).lower() for field, count in counts.items()},
        },
        fit=tensors.fit,
        formats=tensors.formats,
        blocks=_blocks(lowering),
    )


def files(spec: Spec, code: StepCode) -> dict[str, str]:
    """A header for the op's own file, since nvcc takes long to start on another."""
    text = lay_out("cuda/rows/step.cuh.j2", spec, code.name, code=code, kernel=kernel_of(code))
    return {f"csrc/cuda/{code.name}.cuh": text}
