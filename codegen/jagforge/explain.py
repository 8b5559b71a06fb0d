"""Describes what the generator makes of an op."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator

from . import expr as ex
from .emit.python import PythonPrinter
from .model import Allocate, CheckDType, Op, Spec
from .plan import CheckPlan, StepPlan, linear, plan_op

_PASSES = {
    "scan": "sums of shares, then starts",
    "scatter": "claim the places, write, verify",
    "segment_copy": "measure, copy",
    "segment_scatter_add": "measure, add",
    "segment_sum": "measure, add",
    "partition": "count, place",
    "cumulative_sum": "sums of blocks, then running sums",
}


def explain(spec: Spec, op: Op) -> str:
    plan, python = plan_op(op), PythonPrinter(op, symbolic=False)
    dtypes = (s.tensor.name for s in op.program if isinstance(s, CheckDType))
    on_host = [line for item in plan.program if isinstance(item, CheckPlan) for line in item.lines]
    temporaries = [
        f"{s.tensor.name}: {s.tensor.dtypes[0].name}[{python(s.shape[0])}]{_if(python, s.when)}"
        for s in op.program
        if isinstance(s, Allocate) and s.temporary
    ]
    waits = [
        f"for {total.name}" + ("" if total.is_given is ex.FALSE else ", unless the call gives it")
        for total in (step.total for step in op.steps)
        if total and total.is_given is not ex.TRUE
    ]
    waits += [f"for {arg.name}, unless it is on the CPU" for arg in op.args if arg.on_host]
    sections = {
        "Schema": [f"{spec.namespace}::{op.schema}"],
        "Checks on the host": [f"the dtypes of {', '.join(dtypes)}", *_checks(on_host)],
        "Steps": [line for step in plan.steps for line in _step(python, step)],
        "Temporaries, besides the patterns' own scratch": temporaries,
        "Host waits on CUDA": waits,
        "Gradients": [f"{g.argument}, from that of {g.upstream}" for g in op.gradients],
    }
    blocks = ("\n  ".join([f"{title}:", *(lines or ["none"])]) for title, lines in sections.items())
    return "\n\n".join(blocks)


def _if(python: PythonPrinter, condition: ex.Expr) -> str:
    return "" if condition is ex.TRUE else f", if {python(condition).replace('_support.', '')}"


def _checks(lines: Iterable[linear.Line]) -> list[str]:
    messages = (re.sub(r"\{\d\}", "_", failure.message) for failure in linear.failures(lines))
    return [f"fails with: {message}" for message in dict.fromkeys(messages)]


def _step(python: PythonPrinter, plan: StepPlan) -> Iterator[str]:
    step = plan.step
    yield f"{plan.number}. {step.title}{_if(python, step.when)}"
    yield f"   passes: {'its own' if step.user else _PASSES.get(step.pattern, 'one')}"
    axes = (
        f"{a.argument} in {'/'.join(d.name for d in a.dtypes) or 'false/true'}" for a in plan.axes
    )
    count = math.prod(axis.choices for axis in plan.axes)
    yield f"   variants: {count}" + f" ({', '.join(axes)})" * (count > 1)
    if len(plan.modes) > 1:
        yield f"   loops for its cases: {len(plan.modes)} in each variant"
    if plan.lifted:
        yield f"   lifted out of the inner loop: {', '.join(n.rstrip('_') for n in plan.lifted)}"
    yield from (f"   {c}" for c in _checks(line for f in plan.functions for line in f.lines))
