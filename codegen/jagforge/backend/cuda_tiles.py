"""What cuda/products/step.cuh.j2 lays out, for a step with products."""

from __future__ import annotations

from dataclasses import dataclass

from ..ir.graph import Op
from ..ir.step import Step
from ..kernel.cuda.tiled import Tiled, Written, tiled
from ..kernel.cuda.tiled.launch import times
from ..kernel.rows import inputs_of
from ..kernel.statements import names_read
from ..products import values as v
from ..products.plan import in_a_block
from ..products.softmax import Sweep, merged_sweeps
from .cpp import CppPrinter, dtype_constant

_SIXTEEN_BITS = ("float16", "bfloat16")


@dataclass(frozen=True)
class Launch:
    title: str
    when: str
    members: list[str]
    initializers: list[str]
    bag: list[str]
    body: list[str]
    work: dict[str, str]  # the fields of a tiles::Work
    needs: list[str]
    blocks: int  # that share a multiprocessor's registers


@dataclass(frozen=True)
class CudaTiles:
    fit: str  # of a call
    formats: list[str]  # that are compiled, from the fastest to the most general
    before: list[str]  # the host's statements around the launches
    launches: list[Launch]
    after: list[str]


def cuda_tiles(op: Op, step: Step, in_float: bool, in_double: bool) -> CudaTiles:
    whole = tiled(op, step)
    cpp = CppPrinter(whole.op, whole.names)
    fit, formats = f"tiles::fit_of({{{cpp.listed(own.ref for own in whole.operands)}}})", []
    if in_float:
        shared = [
            {dtype.name for dtype in own.dtypes} for own in whole.operands if not own.optional
        ]
        possible = (name for name in _SIXTEEN_BITS if all(name in own for own in shared))
        formats = [*(name.capitalize() for name in possible if whole.operands), "Floats"]
    if in_double:
        fit = f"in_double ? tiles::Fit::Doubles : {fit}" if in_float else "tiles::Fit::Doubles"
        formats.append("Doubles")
    before, after, is_double = [], [], "fit == tiles::Fit::Doubles"
    for tensor in whole.parts.temporaries:
        narrow, wide = map(dtype_constant, tensor.dtypes)
        made = (
            f"jf::temporary(device, {is_double} ? {wide} : {narrow}, {cpp(times(*tensor.shape))})"
        )
        if tensor.optional:
            made = f"{cpp.operand(tensor.when, 2)} ? {made} : jf::Tensor{{}}"
        before.append(f"const jf::Tensor {cpp(tensor.ref)} = {made};")
    for name in (cpp(tensor.ref) for tensor in whole.parts.zeroed):
        before.append(f"device.fill({name}.data, 0, {name}.rows * {name}.row_bytes());")
    for tensor, sums in whole.scattered.items():
        target = f"{cpp(tensor.ref)}, {is_double}"
        before.append(f"const auto {cpp(sums)} = tiles::zeroed_sums(device, {target});")
        after.append(f"tiles::write_sums(device, {cpp(sums)}, {target});")
    return CudaTiles(fit, formats, before, [_launch(whole, own) for own in whole.launches], after)


def _launch(whole: Tiled, written: Written) -> Launch:
    *_, (_, kernel) = written.stages
    plan, cpp = written.launch.plan, CppPrinter(kernel.op, kernel.names, kernel.target)
    read = names_read((*kernel.body, *written.bag))
    inputs = *inputs_of(kernel.root), *(own.ref for own in whole.parts.temporaries)
    given = [own for own in inputs if own.name in read]
    prepared = {value: name for value, name in kernel.dividers.items() if name.name in read}
    sums = [name for name in whole.scattered.values() if name.name in read]
    return Launch(
        title="for each key" if written.launch.by_key else "for each query",
        when=cpp(plan.when_any(plan.outputs)),
        members=[
            *(f"{cpp.type(value)} {cpp(value)}" for value in (*given, *prepared.values())),
            *(f"tiles::ScatteredSums {cpp(name)}" for name in sums),
        ],
        initializers=[cpp.initializer(value) for value in (*given, *prepared, *sums)],
        bag=cpp.lines(written.bag),
        body=cpp.lines(kernel.body),
        work={field: cpp(value) for field, value in written.work.items()},
        needs=[
            f"{{tiles::Use::{own.use}, {own.phase}, {cpp(own.width)}}}" for own in written.needs
        ],
        blocks=3 if all(map(_is_light, merged_sweeps(plan))) else 2,
    )


def _is_light(sweep: Sweep) -> bool:
    """Whether it fits 168 registers. A sum of rows takes 64 of them, and a block of dots 16."""
    sums = sum(isinstance(node, v.RowSum) for node in sweep.members)
    return 4 * sums + sum(isinstance(node, v.Dots) for node in in_a_block(sweep.made)) <= 5
