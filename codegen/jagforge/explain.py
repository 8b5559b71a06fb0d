"""Describes what the generator makes of an op."""

from __future__ import annotations

import math
from collections.abc import Iterator

from .backend.cpp import CppPrinter, indented
from .backend.structs import StructWriter
from .backend.variants import axes
from .ir import primitives as p
from .ir.formula import OpCall
from .ir.graph import Op, Spec
from .ir.precision import precision_of
from .ir.printer import program, shown, type_of
from .ir.sinks import Clear, Products
from .ir.step import Step
from .ir.tensor import Role
from .kernel import listings
from .passes import lowered
from .products.launches import cuda_obstacle, launches_of
from .products.outputs import products_of
from .products.plan import KEYS_IN_A_BLOCK, Plan, in_a_block, plan_of
from .products.reasons import quadratic_scratch, why_not_tiled
from .products.softmax import merged_sweeps
from .products.values import Keys


def explain(spec: Spec, op: Op, *, checks: bool = False, device: str | None = None) -> str:
    """The op, and then the backward op that was derived from it. With a device: its statements."""
    own = (other for other in spec.ops.values() if other.owner == op.name and other.recomputing)
    return "\n\n\n".join(_described(spec, one, checks, device) for one in (op, *own))


def _described(spec: Spec, op: Op, checks: bool, device: str | None) -> str:
    graph = lowered(op)
    waits = [
        f"for {total.name}" + ("" if total.is_given is p.FALSE else ", unless the call gives it")
        for total in graph.totals
        if total.waits_on_cuda
    ]
    waits += [f"for {arg.name}, unless it is on the CPU" for arg in op.args if arg.on_host]
    sections = {
        "Schema": [f"{spec.namespace}::{op.schema}"],
        "Graph, after all passes": program(graph, checks=checks),
        "Schedules": [line for step in graph.steps for line in _schedule(graph, step)],
        "Host waits on CUDA": waits,
        "Kept for the backward": [
            f"{result.name}: {type_of(result.tensor)}"
            for result in (spec.ops[op.keeper].results[len(op.results) :] if op.keeper else ())
        ],
        "Gradients": [
            f"{g.argument}, from that of {' and '.join(g.upstreams)}"
            + "".join({f", by {part.op}": 0 for part in g.parts if isinstance(part, OpCall)})
            for g in op.gradients
            if g.formula is not None
        ],
    }
    if op.mutables:
        sections["Updated in place"] = [arg.name for arg in op.mutables]
    if op.draws is not p.FALSE:
        sections["Needs a key"] = ["always" if op.draws is p.TRUE else f"if {shown(op.draws)}"]
    if device:
        lines = (line for step in graph.steps for line in _statements(graph, step, device))
        sections[f"Statements for {device}"] = list(lines)
    blocks = ("\n  ".join([f"{title}:", *(lines or ["none"])]) for title, lines in sections.items())
    return "\n\n".join(blocks)


def _schedule(op: Op, step: Step) -> Iterator[str]:
    chosen = axes(op, step)
    device = {"cpu": " on the CPU", "cuda": " on CUDA", None: ""}[step.device]
    yield f"{step.sink.schedule}{device}, for {step.title}"
    if not isinstance(step.sink, Products):
        yield f"  passes over the data: {step.sink.passes}"
    if isinstance(step.sink, Products):
        yield from _tiles(plan_of(step.sink))
        yield from _tiles_on_cuda(plan_of(step.sink))
    elif step.sink.generated:
        yield f"  not tiled: {why_not_tiled(step)}"
    quadratic = set(quadratic_scratch(op, step))
    for tensor in (own for own in step.outputs if own.role is Role.TEMPORARY):
        if not (isinstance(step.sink, Clear) or tensor.overwrites):
            sizes = ", ".join(map(shown, tensor.shape))
            yield f"  scratch: {tensor.name}[{sizes}]" + ", quadratic" * (tensor in quadratic)
    if step.sink.generated:
        in_double = precision_of(op).in_double(step)
        fixed = {p.TRUE: "float64", p.FALSE: "float32"}
        yield f"  precision: {fixed.get(in_double, f'float64 if {shown(in_double)}, else float32')}"
    if (count := math.prod(axis.choices for axis in chosen)) > 1:
        each = (
            f"{a.argument} in {'/'.join(d.name for d in a.dtypes) or 'false/true'}" for a in chosen
        )
        yield f"  variants: {count} ({', '.join(each)})"
    has_struct = step.functions and not step.sink.generated
    if has_struct and len(modes := StructWriter(op, step).functions.modes) > 1:
        yield f"  loops for its cases: {len(modes)} in each variant"


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _tiles(plan: Plan) -> Iterator[str]:
    query, rows = plan.query.name, plan.queries_in_a_tile
    work = f"{_counted(plan.products, 'product')} in {_counted(len(plan.sweeps), 'sweep')}"
    yield f"  tiled: {work}, for up to {rows} values of {query} by {KEYS_IN_A_BLOCK} keys"
    masks = (node for node in plan.nodes if isinstance(node, Keys))
    if any(query in keys.key.names or keys.test is not p.TRUE for keys in masks):
        yield "  skips the blocks in which no pair is live"
    if plan.inner:
        yield f"  shares masks and positions over {', '.join(var.name for var in plan.inner)}"
    own = [f"rows for {rows} queries and {KEYS_IN_A_BLOCK} keys"]
    if plan.kept:
        own.append(
            f"{_counted(len(plan.kept), 'number')} for each of their pairs, up to 8,192 keys"
        )
    own += (f"one group's sums of {output.target.name}" for output in plan.key_sums)
    own += (f"{output.target.name} in doubles" for output in plan.scattered)
    yield f"  scratch for each thread: {'; '.join(own)}"


def _tiles_on_cuda(plan: Plan) -> Iterator[str]:
    if reason := cuda_obstacle(plan):
        yield f"  not tiled on CUDA: {reason}"
        return
    for launch in launches_of(plan).each:
        own, whose = launch.plan, "key" if launch.by_key else "query"
        sweeps, written = merged_sweeps(own), ", ".join(out.target.name for out in own.outputs)
        blocks = (node for sweep in sweeps for node in (*in_a_block(sweep.made), *sweep.members))
        count = sum(1 for _ in products_of(blocks, own.query))
        work = f"{_counted(count, 'product')} in {_counted(len(sweeps), 'sweep')}"
        yield f"  on CUDA, a launch for each {whose}: {work}, for {written}"


def _statements(op: Op, step: Step, device: str) -> Iterator[str]:
    """A pass that changes nothing is left out."""
    before = None
    for listing in listings(op, step, device):
        if listing.statements != before or step.functions:
            cpp = CppPrinter(op, listing.names, listing.target, fail="fail({});")
            yield f"{step.title}, {listing.title}:"
            yield from indented(cpp.lines(listing.statements))
        before = listing.statements
