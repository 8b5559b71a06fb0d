"""Turns a file into its graph, or into all of its mistakes. Nothing here imports torch."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from .diagnostics import Report
from .frontend.file import read_file
from .ir.graph import Spec
from .nodes import load
from .passes import lowered


def read_spec(path: Path) -> Spec:
    """Load and check a file. Raises `SpecError` with every mistake in it."""
    report = Report()
    specs = []
    with report.attempt():
        specs.append(read_file(path, load(path, report), report))
        for op in specs[0].ops.values():
            with report.attempt(op.name):
                lowered(op)  # a pass may find a step that it cannot schedule
    report.raise_mistakes()
    return replace(specs[0], warnings=tuple(report.warnings.values()))
