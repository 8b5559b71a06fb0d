"""Scans against loops of plain PyTorch."""

import math
from contextlib import nullcontext
from functools import cache
from pathlib import Path

import pytest
import scans
import torch

import jagforge
from jagforge import emulator
from jagforge.check import read_spec
from jagforge.testing import trials
from jagforge.testing.compare import Kernels
from jagforge.timing import train_step
from ops import state as plain
from support import DEVICE, EMULATED, OnDevice, t

SOURCE = Path(__file__).with_name("scans.yaml")
SPEC = read_spec(SOURCE)

pytestmark = pytest.mark.kernels


@cache
def package():
    return jagforge.load(SOURCE)


def widened(arguments):
    return [x.double() if torch.is_tensor(x) and x.is_floating_point() else x for x in arguments]


def assert_trains_like(op, reference, arguments, threads, error=2e-5):
    """And to the same bits with other threads."""
    threads(1)
    found = train_step(op, arguments)()
    for ours, exact in zip(found, train_step(reference, widened(arguments))(), strict=True):
        slack = error * float(exact.abs().max())
        torch.testing.assert_close(ours.double(), exact, rtol=0, atol=slack)
    threads(3)
    with emulator.settings(seed=1, small_device=True) if EMULATED else nullcontext():
        assert all(map(torch.equal, train_step(op, arguments)(), found))


def bags(count, longest):
    offsets = t(0, longest, 0, *torch.randint(longest, (count - 2,))).cumsum(0)
    return offsets, int(offsets[-1]) + 1


@pytest.mark.parametrize("op", [op for op in SPEC.ops.values() if op.public], ids=lambda o: o.name)
def test_the_trials(op):
    kernels = Kernels(package(), DEVICE)
    for seed in range(3):
        trials.broken_calls(kernels, op, seed, 4, valid=trials.valid_call(kernels, op, seed))
        trials.reference(kernels, SPEC, op, seed, 8)


@pytest.mark.parametrize(
    ("count", "width", "dtype", "error"),
    [(70, 16, torch.float32, 2e-5), (9, 70, torch.float32, 2e-5), (20, 40, torch.bfloat16, 1e-2)],
)
def test_bags_that_advance_together(threads, count, width, dtype, error):
    offsets, rows = bags(count, 7)
    x, (w, u) = torch.randn(rows, width), torch.randn(2, width, width) / width**0.5
    arguments = (x.to(dtype), w.to(dtype), u.to(dtype), offsets, 0.25, t(5))
    assert_trains_like(OnDevice(package()).gated, scans.gated, arguments, threads, error)


def test_a_product_that_waits_for_another(threads):
    offsets, rows = bags(37, 6)
    floats = torch.randn(rows, 20), torch.randn(20, 33) / 5, torch.randn(33), torch.randn(37, 20)
    op = OnDevice(package()).two_phases
    assert_trains_like(op, scans.two_phases, (*floats, offsets), threads)


@pytest.mark.parametrize(("count", "longest", "width"), [(40, 9, 64), (3, 150, 5), (4, 20, 300)])
def test_the_linear_recurrence(ops, threads, count, longest, width):
    offsets, rows = bags(count, longest)
    a, x, initial = torch.rand(rows, width), torch.randn(rows, width), torch.randn(count, width)
    op, reference = ops.jagged_linear_recurrence, plain.jagged_linear_recurrence
    assert_trains_like(op, reference, (a, x, offsets, initial), threads)


def test_a_long_bag_takes_linear_time(ops):
    """All pairs of its rows would take hours."""
    rows = 20_000 if EMULATED else 2_000_000
    ones = torch.ones(rows, 1, requires_grad=True)
    out, final = ops.jagged_linear_recurrence(ones.detach(), ones, t(0, rows))
    assert torch.equal(out[:, 0], torch.arange(1.0, rows + 1)) and final == rows
    out.sum().backward()
    assert torch.equal(ones.grad, out.flip(0))


def test_a_nan_stays_in_its_bag():
    offsets, rows = bags(12, 5)
    x, (w, u) = torch.randn(rows, 8), torch.randn(2, 8, 8)
    step = train_step(OnDevice(package()).gated, (x, w, u, offsets, 0.0))
    out, final, grad_x, *_ = step()
    x[2, 3] = math.nan
    found = step()
    assert found[1][0].isnan().all() and torch.equal(found[1][1:], final[1:])
    assert torch.equal(found[0][5:], out[5:]) and torch.equal(found[2][5:], grad_x[5:])
