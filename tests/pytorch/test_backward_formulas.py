"""Backward formulas that are written by hand: what they leave out, and what they share."""

from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import jagforge
from jagforge.check import read_spec
from jagforge.testing import trials
from jagforge.testing.compare import Kernels
from jagforge.testing.gradients import gradcheck
from support import DEVICE, OnDevice, t

PATH = Path(__file__).with_name("backward_formulas.yaml")
SPEC = read_spec(PATH)


@pytest.fixture(scope="module")
def package():
    return jagforge.load(PATH)


@pytest.fixture(scope="module")
def ops(package):
    return OnDevice(package)


def doubles(*values):
    return t(*values, dtype=torch.float64).requires_grad_()


@pytest.mark.parametrize("op", SPEC.ops.values(), ids=SPEC.ops)
def test_random_calls(package, op):
    kernels = Kernels(package, DEVICE)
    for seed in range(8):
        valid = trials.valid_call(kernels, op, seed)
        trials.broken_calls(kernels, op, seed, 4, valid=valid)
    if op.gradients:
        gradcheck(kernels, op, 0)


def test_a_gradient_that_the_backward_leaves_out_is_refused(ops):
    x, weights = doubles(3, 5), doubles(2, 7)
    first, second = ops.bag_moments(t(2), x, weights.detach())
    assert torch.autograd.grad(first, x, retain_graph=True)[0].tolist() == [2, 7]
    with pytest.raises(RuntimeError, match="leaves out how second depends on x"):
        (first + second).backward()
    for values in (x, x.detach()):
        with pytest.raises(RuntimeError, match="leaves out how first depends on weights"):
            ops.bag_moments(t(2), values, weights)[0].backward()


def test_check_warns_of_each_gradient_that_is_left_out():
    assert [warning.text.removeprefix("warning: ") for warning in SPEC.warnings] == [
        "the backward of bag_moments leaves out how 'second' depends on 'x'",
        "the backward of bag_moments leaves out how 'first' depends on 'weights'",
    ]


@pytest.mark.parametrize(
    ("name", "rows", "expected"),
    [("staggered_rows", [t(1), t(1)], [0, 0, 1]), ("tabled_rows", t([0], [1]), [0, 1, 0])],
)
def test_a_frozen_item_does_not_renumber_the_others(ops, name, rows, expected):
    frozen, trained = doubles(1, 2, 3).detach(), doubles(4, 5, 6)
    getattr(ops, name)([frozen, trained], rows)[1].backward()
    assert trained.grad.tolist() == expected


def test_a_call_that_formulas_share_runs_once(ops):
    called = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            called.append(op.name())
            return op(*args, **kwargs or {})

    leaves = doubles(2), doubles(3), doubles(5)
    product = ops.triple_product(*leaves)
    with Recorder():
        found = torch.autograd.grad(product, leaves)
    assert [gradient.item() for gradient in found] == [15, 10, 6]
    assert called.count("backward_formulas::_triple_backward") == 1
