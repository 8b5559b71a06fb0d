"""The ways through the kernels that valid calls of the shipped ops never take."""

from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from jagforge.check import read_spec
from jagforge.extension import load_spec
from jagforge.testing import trials
from jagforge.testing.compare import Kernels, moved, tensors_in, verdict
from jagforge.testing.samples import sample
from support import DEVICE, SPEC, assert_same, for_each, t

pytestmark = pytest.mark.kernels

OWN = read_spec(Path(__file__).with_name("branches.yaml"))


@pytest.fixture(scope="module")
def own():
    return Kernels(load_spec(OWN), DEVICE)


def derived(spec):
    return [op for op in spec.ops.values() if f"_backward__{op.name}" in spec.ops]


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls[func.__name__.removesuffix(".default")] = args
        return func(*args, **(kwargs or {}))


@pytest.fixture(autouse=True)
def without_repeats_in_an_order(monkeypatch, broken=trials.broken):
    """A sort never names a row twice. If a forged order does, the row gets either gradient."""

    def repeats(order):
        named = order[order >= 0] if order.dtype is torch.int64 else t()
        return len(named) > len(named.unique())

    def draw(arguments, random):
        call = broken(arguments, random)
        orders = tensors_in([value for name, value in call.items() if name.startswith("order")])
        return draw(arguments, random) if any(map(repeats, orders)) else call

    monkeypatch.setattr(trials, "broken", draw)


def break_the_backward(kernels, spec, op):
    """Anyone can call a derived op, so it must check its arguments, residuals included."""
    backward, made = spec.ops[f"_backward__{op.name}"], 0
    for seed in range(8):
        floats = trials.common_dtypes(op)
        call = moved(sample(op, seed, 12, floats, busy=True)[0], DEVICE)
        leaves = [x.requires_grad_() for x in tensors_in(call) if x.is_floating_point()]
        results = [x for x in tensors_in(kernels.run(op, call)) if x.requires_grad]
        if not results:
            continue
        with Recorder() as seen:
            torch.autograd.grad(
                results, leaves, [*map(torch.rand_like, results)], allow_unused=True
            )
        with torch.no_grad():
            valid = dict(
                zip((a.name for a in backward.args), seen.calls[backward.name], strict=True)
            )
            trials.broken_calls(kernels, backward, seed, 10, valid=moved(valid, "cpu"))
        made += 1
    assert made


@for_each(derived(SPEC))
def test_a_broken_call_of_a_shipped_backward(kernels, op):
    break_the_backward(kernels, SPEC, op)


@for_each(derived(OWN))
def test_a_broken_call_of_another_backward(own, op):
    break_the_backward(own, OWN, op)


@for_each(op for op in OWN.ops.values() if op.owner is None)
def test_valid_and_broken_calls(own, op):
    trials.busy_call(own, op, 0)
    for seed in range(20):
        valid = trials.valid_call(own, op, seed, 8 if seed % 4 else 300)
        trials.broken_calls(own, op, seed, 6, valid=valid)


@pytest.mark.parametrize("term", [1, 1 << 62, -(1 << 62)])
def test_nan_and_overflow_in_a_long_bag(own, term):
    x = torch.rand(3000, 4).index_fill(0, t(1700), torch.nan)
    call = {"lengths": t(2990, 10), "x": x, "picks": torch.full((3000,), term)}
    op = OWN.ops["extremes"]
    own.hold_to(op, moved(call, DEVICE), verdict(op, call, 10**7))


def test_a_group_with_more_picks_than_a_block_sorts(ops):
    tables = [torch.rand(9, 2, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    picks = [torch.randint(9, (count,)) for count in (4097, 3)]
    found = torch.autograd.grad(
        [*map(torch.sum, ops.group_index_select_dim0(tables, picks))], tables
    )
    assert_same(found, [p.bincount(minlength=9).double().repeat(2, 1).T for p in picks])
