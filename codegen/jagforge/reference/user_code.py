"""Runs the Python files that a YAML file names. Only tests and benchmarks ever do."""

from __future__ import annotations

import runpy
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from ..diagnostics import UserError
from ..ir.graph import Op, Spec


@cache
def _names(path: Path, _: bytes) -> dict[str, Any]:
    return runpy.run_path(str(path))


def function_in(path: Path, name: str) -> Callable[..., Any]:
    try:
        text = path.read_bytes()
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    function: Callable[..., Any] | None = _names(path, text).get(name)
    if not callable(function):
        raise UserError(f"{path} defines no function '{name}'")
    return function


def reference_of(spec: Spec, op: Op) -> Callable[..., Any]:
    file, _, name = (op.reference or "").rpartition(":")
    return function_in(spec.path.parent / file, name)
