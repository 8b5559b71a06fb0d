"""Compiles the ops of this package's files, and of a user's, when they are first needed."""

from __future__ import annotations

from dataclasses import replace
from functools import cache
from pathlib import Path

from jagforge.check import read_spec
from jagforge.extension import load_spec
from jagforge.ir.graph import Op, Spec
from jagforge.selection import find_op, only

FOLDER = Path(__file__).resolve().parent
LOOKUPS, OPTIMIZERS = FOLDER / "lookups.yaml", FOLDER / "optimizers.yaml"


@cache
def _spec(file: Path, _modified: int) -> Spec:
    return read_spec(file)


def spec_of(file: Path) -> Spec:
    return _spec(file, file.stat().st_mtime_ns)


def op_of(file: Path, name: str) -> Op:
    return find_op(spec_of(file), name)


@cache
def load_lookups() -> None:
    """Defines the ops of `torch.ops.jagforge_tables`."""
    load_spec(spec_of(LOOKUPS))


def alone(file: Path, name: str) -> Spec:
    """One op of a file, in a namespace of its own so that no other need be compiled."""
    spec = spec_of(file)
    return replace(only(spec, [name]), namespace=f"{spec.namespace}_{name}")


@cache
def _load_alone(file: Path, name: str, _modified: int) -> str:
    load_spec(spec := alone(file, name))
    return spec.namespace


def load_alone(file: Path, name: str) -> str:
    """Returns the op's namespace in `torch.ops`."""
    return _load_alone(file, name, file.stat().st_mtime_ns)
