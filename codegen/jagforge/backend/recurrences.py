"""What each device's templates lay out for a recurrence."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ..ir.expr import Kind
from ..ir.graph import Op
from ..ir.step import Step
from ..kernel import cpu, cuda
from ..kernel.recurrence import Plan, plan_of
from ..kernel.rows import inputs_of
from ..kernel.statements import names_read
from ..kernel.targets import TYPES
from .cpp import CppPrinter
from .cpu_rows import CpuRows, laid_out
from .cuda_rows import Host


@dataclass(frozen=True)
class CudaRecurrence:
    members: list[str]
    initializers: list[str]
    body: list[str]
    count: str
    fit: str
    widths: str
    formats: list[str]
    cells: list[str]
    tables: int  # further cells, for the rows that a phase keeps
    together: bool


def _cells(plan: Plan, cpp: CppPrinter) -> list[str]:
    """Each is a `jf::Cell`. A size of 0 stands for that of a row's floats."""
    sizes = ("0" if c.kind is Kind.REAL else f"sizeof({TYPES[c.kind]})" for c in plan.cells)
    return [
        f"{{{cpp(cell.width)}, {size}, {str(cell.is_state).lower()}}}"
        for cell, size in zip(plan.cells, sizes, strict=True)
    ]


def cpu_recurrence(op: Op, step: Step) -> CpuRows:
    plan, (*_, (_, kernel)) = plan_of(op, step), cpu.recurrence_stages(op, step)
    cpp, rows = CppPrinter(op, kernel.names), laid_out(kernel, plan.count, passes=4)
    cells, count = ", ".join(_cells(plan, cpp)), len(plan.cells)
    head = f"simd::Recurrence<{count}> recurrence(worker, {kernel.tables}, {{{cells}}});"
    tables = kernel.tables + 1 + len(plan.shared)
    return replace(rows, body=[head, *rows.body], tables=tables, multiplies=bool(plan.shared))


def cuda_recurrence(op: Op, step: Step, in_float: bool, in_double: bool) -> CudaRecurrence:
    plan, stages = plan_of(op, step), [kernel for _, kernel in cuda.recurrence_stages(op, step)]
    kernel, host = stages[-1], Host(stages[0])
    cpp, read = CppPrinter(op, kernel.names, kernel.target), names_read(kernel.body)
    inputs = [value for value in inputs_of(plan.root) if value.name in read]
    fit, formats = host.choice(in_float, in_double)
    return CudaRecurrence(
        members=[
            f"{cpp.type(value)} {cpp(value)}" for value in (*inputs, *kernel.dividers.values())
        ],
        initializers=[cpp.initializer(value) for value in (*inputs, *kernel.dividers)],
        body=cpp.lines(kernel.body),
        count=cpp(plan.count),
        fit=fit,
        widths=host.widths(),
        formats=list(dict.fromkeys(f if f in ("Floats", "Doubles") else "Packed" for f in formats)),
        cells=_cells(plan, cpp),
        tables=kernel.tables,
        together=bool(plan.shared),
    )
