"""Derived gradients, against finite differences of the interpreter."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

from jagforge.check import read_spec
from jagforge.ir.verifier import verify
from jagforge.passes import lowered, stages
from jagforge.reference import interpret
from jagforge.reference.gradients import gradients
from jagforge.testing.compare import tensors_in
from jagforge.testing.samples import sample

COMPUTING, MOVING = (
    read_spec(Path(__file__).with_name(name)) for name in ("derived.yaml", "derived_moves.yaml")
)
SPEC = replace(COMPUTING, ops={**COMPUTING.ops, **MOVING.ops})
OPS = [op for op in SPEC.ops.values() if op.owner is None and op.name != "claimed"]
LOWERED = type(SPEC)(SPEC.path, SPEC.namespace, {n: lowered(op) for n, op in SPEC.ops.items()})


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


@pytest.mark.parametrize("op", SPEC.ops.values(), ids=lambda op: op.name)
def test_each_pass_keeps_the_graph_valid(op):
    for _, graph in stages(op):
        verify(graph)


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
def test_gradients_match_finite_differences(op):
    slopes = []
    for seed in range(12):
        torch.manual_seed(seed)
        call, results = call_of(op, seed)
        floating = [
            (result.name, value)
            for result, value in zip(op.results, results, strict=True)
            if result.tensor.is_floating and value is not None
        ]
        some = floating[seed % len(floating) :][: 1 + seed % 3]
        upstream = {name: each(torch.randn_like, value) for name, value in some}
        wanted = [g.argument for n, g in enumerate(op.gradients) if seed % 4 != 3 or n % 2 == 0]

        def loss(arguments, upstream=upstream):
            named = dict(zip((r.name for r in op.results), interpret(op, arguments), strict=True))
            return dot([named[name] for name in upstream], list(upstream.values()))

        found = [
            gradients(s, s.ops[op.name], call, upstream, wanted, audit=True)
            for s in (SPEC, LOWERED)
        ]
        for name, gradient in found[0].items():
            torch.testing.assert_close(found[1][name], gradient)
            step = each(torch.randn_like, call[name])
            high, low = (loss(call | {name: nudged(call[name], step, by)}) for by in (1e-6, -1e-6))
            slopes.append((high - low) / 2e-6)
            derived = dot(gradient, step) if [*tensors_in(gradient)] else 0.0
            assert derived == pytest.approx(slopes[-1], rel=1e-4, abs=1e-5), (name, call)
    assert sum(abs(slope) > 1e-3 for slope in slopes) >= 3
