"""Gradients that add at shifted or looked-up places: right, and with no note for each pair."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

from every_pass import assert_holds_after_every_pass, written_in
from jagforge.check import read_spec
from jagforge.extension import load_spec
from jagforge.ir.expr import walk
from jagforge.ir.sinks import Partition
from jagforge.ir.traverse import exprs_in
from jagforge.passes import lowered
from jagforge.reference import interpret
from jagforge.reference.gradients import gradients
from jagforge.selection import only
from support import OnDevice, t

SPEC = read_spec(Path(__file__).with_name("adds.yaml"))

# For K taps: how many rows back each one reads.
LAGS = {
    **dict.fromkeys(("by_test", "by_position", "by_range", "by_window", "over_all_rows"), range),
    "centred": lambda taps: [taps // 2 - k for k in range(taps)],
    "dilated": lambda taps: range(0, 3 * taps, 3),
    "reversed_with_tanh": lambda taps: range(taps)[::-1],
}


def bag_numbers(rows, offsets):
    """-1 for the rows in no bag."""
    numbers = torch.searchsorted(offsets, torch.arange(rows), right=True) - 1
    return numbers.where(numbers < len(offsets) - 1, -1)


def convolved(name, x, w, offsets=None):
    rows = torch.arange(len(x))
    bags = bag_numbers(len(x), t(0, len(x)) if offsets is None else offsets)
    out = torch.zeros_like(x)
    for tap, lag in zip(w, LAGS[name](len(w)), strict=True):
        source = (rows - lag).clamp(0, len(x) - 1)
        inside = (source == rows - lag) & (bags[source] == bags) & (bags >= 0)
        out = out + tap * x[source] * inside[:, None]
    return out.tanh() if "tanh" in name else out


def causal(rows, offsets, diagonal):
    bags = bag_numbers(rows, offsets)
    return ((bags[:, None] == bags) & (bags >= 0)).tril(diagonal)


def grouped_heads(q, k, offsets):
    keys = k.repeat_interleave(2, 1)[:, : q.size(1)]
    weights = torch.einsum("ihd,jhd->hij", q, keys).tanh() * causal(len(q), offsets, 0)
    return torch.einsum("hij,jhd->ihd", weights, keys)


def looked_up_before(x, table, ids, offsets):
    rows = table[ids.clamp(0, len(table) - 1)]
    weights = (x @ rows.T).exp() * causal(len(x), offsets, -1)
    return weights / weights.sum(1, keepdim=True).clamp(min=1e-300) @ rows


def window_that_is_tested(x):
    ones = x.new_ones(len(x), len(x))
    return x * (ones.tril().triu(-2)[:, 2:] @ x[2:])


OTHERS = {
    "window_that_is_tested": window_that_is_tested,
    "padded": lambda x, w: (x.unfold(0, len(w), 1) * w.T).sum(2),
    "grouped_heads": grouped_heads,
    "looked_up_before": looked_up_before,
    "next_of_earlier": lambda x, y: torch.cat([x.new_zeros(1), (x[:-1] * y[1:]).cumsum(0)]),
    "first_few": lambda x, w: (x * torch.cat([w, x.new_zeros(len(x) - len(w))])).cumsum(0),
}


def call_of(name, offsets, width=2, taps=4):
    rows = int(offsets[-1]) + 2
    ids = torch.randint(5, (rows,))
    ids[offsets[1:] - 1] = -7
    shapes = {"x": (rows, width), "w": (taps, width), "table": (5, width), "y": (rows,)}
    shapes |= {"q": (rows, 3, width), "k": (rows, 2, width)}
    call = {"offsets": offsets, "ids": ids}
    for tensor in SPEC.ops[name].tensor_args:
        if tensor.is_floating:
            call[tensor.name] = torch.randn(shapes[tensor.name][: len(tensor.shape)]).double()
    return {tensor.name: call[tensor.name] for tensor in SPEC.ops[name].tensor_args}


def with_gradients(function, call, weights):
    leaves = {k: v.clone().requires_grad_() for k, v in call.items() if v.is_floating_point()}
    out = function(**call | leaves)
    return [out.detach(), *torch.autograd.grad(out, [*leaves.values()], weights.to(out))]


def plain(name):
    return OTHERS.get(name) or (lambda **call: convolved(name, **call))


@pytest.mark.parametrize("name", written_in(SPEC))
def test_on_the_interpreter(name):
    assert_holds_after_every_pass(SPEC, name)


@pytest.mark.parametrize("name", written_in(SPEC))
def test_the_lowered_gradient_is_that_of_torch(name):
    ends = (3, 3, 250, 270) if name in LAGS else (3, 3, 4, 11)  # past a piece of the rows
    call = call_of(name, t(0, *ends))
    spec = replace(SPEC, ops={key: lowered(op) for key, op in SPEC.ops.items()})
    (out,) = interpret(spec.ops[name], call)
    weights = torch.randn_like(out)
    found = gradients(spec, spec.ops[name], call, {"out": weights}, audit=True)
    torch.testing.assert_close([out, *found.values()], with_gradients(plain(name), call, weights))


@pytest.mark.parametrize("name", [*LAGS, "padded"])
def test_a_convolution_groups_nothing(name):
    backward = lowered(SPEC.ops[f"_backward__{name}"])
    assert not backward.totals
    assert not any(isinstance(step.sink, Partition) for step in backward.steps)
    assert any("for pieces of the rows" in step.title for step in backward.steps)


@pytest.mark.parametrize(("name", "counts"), [("grouped_heads", []), ("looked_up_before", ["N"])])
def test_only_the_loops_of_a_looked_up_place_are_grouped(name, counts):
    backward = lowered(SPEC.ops[f"_backward__{name}"])
    sizes = [step.sink.elements for step in backward.steps if isinstance(step.sink, Partition)]
    assert not backward.totals
    assert {size.reads for size in sizes} == {frozenset([count]) for count in counts}


def test_a_name_is_one_node():
    steps = lowered(SPEC.ops["_backward__window_that_is_tested"]).steps
    assert len([e for e in walk(*exprs_in(steps)) if e.op.variable and e.name == "W"]) == 1


@pytest.mark.kernels
def test_the_kernels_of_a_convolution(threads):
    name = "reversed_with_tanh"
    op = getattr(OnDevice(load_spec(replace(only(SPEC, [name]), namespace=name))), name)
    call = call_of(name, t(0, 0, 5, 300, 300, 512, 700), width=19, taps=9)
    weights = torch.randn_like(call["x"])
    narrow = {k: v.float() if v.is_floating_point() else v for k, v in call.items()}
    found = []
    for count in (1, 3):
        threads(count)
        found.append(with_gradients(op, narrow, weights))
    assert all(map(torch.equal, *found))
    expected = [value.float() for value in with_gradients(plain(name), call, weights)]
    torch.testing.assert_close(found[0], expected, rtol=1e-4, atol=1e-4)
