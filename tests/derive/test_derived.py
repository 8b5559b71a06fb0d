"""Derived gradients, against finite differences of the interpreter."""

import pytest
import torch

from finite_differences import OPS, SPEC, call_of, dot, each, nudged
from jagforge.ir.verifier import verify
from jagforge.passes import lowered, stages
from jagforge.reference import interpret
from jagforge.reference.gradients import gradients
from jagforge.testing.compare import tensors_in

LOWERED = type(SPEC)(SPEC.path, SPEC.namespace, {n: lowered(op) for n, op in SPEC.ops.items()})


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
