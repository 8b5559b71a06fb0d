"""Turns a file into its graph, or into all of its mistakes. Nothing here imports torch."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from .derive import with_derived
from .diagnostics import Report
from .frontend.file import read_file
from .ir.graph import Op, Spec
from .nodes import load
from .passes import expanded, lowered
from .products.reasons import quadratic_scratch


def read_spec(path: Path) -> Spec:
    """Load and check a file. Raises `SpecError` with every mistake in it."""
    report = Report()
    ops: dict[str, Op] = {}
    with report.attempt():
        spec = read_file(path, load(path, report), report, expanded)
        for op in spec.ops.values():
            with report.attempt(op.name):
                _warn_of_tracing(op, report)
                ops |= {own.name: own for own in with_derived(op)}
        for op in ops.values():
            with report.attempt(op.name):
                graph = lowered(op)  # a pass may find a step that it cannot schedule
                _warn_of_scratch(graph, report)
    report.raise_mistakes()
    return replace(spec, ops=ops, warnings=tuple(report.warnings.values()))


def _warn_of_scratch(op: Op, report: Report) -> None:
    whose = "the gradient of this step" if op.recomputing else "this step"
    for step in (step for step in op.steps if step.device != "cuda"):
        if any(quadratic_scratch(op, step)):
            text = f"{whose} takes scratch for each pair of rows, which is quadratic"
            report.warn(step.location, text, "'jagforge explain' says why it is not tiled")


def _warn_of_tracing(op: Op, report: Report) -> None:
    if op.public and op.has_untraceable_update:
        text = "torch.compile cannot trace an op with a mutable argument and such results"
        report.warn(op.location, text, "return only single tensors that are always there")
