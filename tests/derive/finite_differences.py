"""The ops whose derivatives are held to finite differences, and the arithmetic for that."""

from dataclasses import replace
from pathlib import Path

import torch

from jagforge.check import read_spec
from jagforge.testing.compare import tensors_in
from jagforge.testing.samples import sample

COMPUTING, MOVING = (
    read_spec(Path(__file__).with_name(name)) for name in ("derived.yaml", "derived_moves.yaml")
)
SPEC = replace(COMPUTING, ops={**COMPUTING.ops, **MOVING.ops})
OPS = [op for op in SPEC.ops.values() if op.owner is None and op.name != "claimed"]


def each(function, value):
    return [*map(function, value)] if isinstance(value, list) else function(value)


def dot(a, b):
    return sum((x * y).sum().item() for x, y in zip(tensors_in(a), tensors_in(b), strict=True))


def nudged(value, step, by):
    if isinstance(value, list):
        return [nudged(*pair, by) for pair in zip(value, step, strict=True)]
    return value + by * step


def call_of(op, seed):
    doubles = {t.name: torch.float64 for t in op.tensor_args if t.is_floating}
    return sample(op, seed, 7, doubles)
