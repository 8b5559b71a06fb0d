"""Derived backward ops, derived again."""

from dataclasses import replace

import pytest
import torch

from finite_differences import OPS, SPEC, call_of, dot, each, nudged
from jagforge.ir.verifier import verify
from jagforge.on_demand import derived_again
from jagforge.passes import lowered
from jagforge.reference import interpret
from jagforge.reference.gradients import gradients
from jagforge.testing.compare import tensors_in


def backward_call(op, plain, seed):
    """The arguments of an op's backward op without residuals, with all gradients wanted."""
    call, results = call_of(op, seed)
    call["wanted_"] = -1  # every bit
    for result, value in zip(op.results, results, strict=True):
        if (rows := result.tensor.shape[0].stripped).name in (total.name for total in op.totals):
            call[rows.name] = len(value)
        if result.tensor.is_floating:
            call[f"grad_{result.name}_"] = None if value is None else each(torch.randn_like, value)
    for arg in plain.args:
        if arg.hollow and call[arg.name] is not None:
            call[arg.name] = each(lambda tensor: tensor.new_empty(0, *tensor.shape), call[arg.name])
    return {arg.name: call[arg.name] for arg in plain.args}


LINEAR = {"pairs", "windows", "padded_windows", "there_and_back"}  # their own second derivatives


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
def test_second_derivatives_match_finite_differences(op):
    assert SPEC.ops[f"_backward__{op.name}"].is_on_demand == (op.name not in LINEAR)
    plain, second = derived_again(SPEC, f"_backward__{op.name}")
    verify(second)
    spec = replace(SPEC, ops={second.name: lowered(second)})
    slopes = []
    for seed in range(4):
        torch.manual_seed(seed)
        call = backward_call(op, plain, seed)
        shares = dict(zip((r.name for r in plain.results), interpret(plain, call), strict=True))
        upstream = {n: each(torch.randn_like, v) for n, v in shares.items() if v is not None}

        def loss(arguments, upstream=upstream):
            found = [share for share in interpret(plain, arguments) if share is not None]
            return dot(found, list(upstream.values()))

        for name, gradient in gradients(spec, plain, call, upstream, audit=True).items():
            step = each(torch.randn_like, call[name])
            high, low = (loss(call | {name: nudged(call[name], step, by)}) for by in (1e-6, -1e-6))
            slopes.append((high - low) / 2e-6)
            derived = dot(gradient, step) if [*tensors_in(gradient)] else 0.0
            assert derived == pytest.approx(slopes[-1], rel=1e-4, abs=1e-5), (name, call)
    assert any(abs(slope) > 1e-3 for slope in slopes)
