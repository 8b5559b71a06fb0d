"""The kernels of the adjoints that move and sum runs of rows."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

from jagforge.check import read_spec
from jagforge.extension import load_spec
from jagforge.passes import lowered
from jagforge.testing.compare import Kernels
from jagforge.testing.gradients import gradcheck
from support import DEVICE, OnDevice, assert_same, t

MOVES = read_spec(Path(__file__).with_name("derived_moves.yaml"))
# The others bring no kernel of their own, and test_derived.py interprets them.
COMPILED = ("windows", "padded_windows", "pairs", "claimed", "there_and_back")


@pytest.fixture(scope="module")
def package():
    own = {name: op for name, op in MOVES.ops.items() if (op.owner or name) in COMPILED}
    return load_spec(replace(MOVES, ops=own))


@pytest.fixture(scope="module")
def moves(package):
    return OnDevice(package)


def gradient(result, leaf, upstream):
    return torch.autograd.grad(result, leaf, upstream)[0]


@pytest.mark.parametrize(
    ("spec", "name", "kernel"),
    [
        (MOVES, "tails", "segment_return"),
        (MOVES, "windows", "run_scatter_add"),
        (MOVES, "pairs", "run_scatter_add"),
        (MOVES, "there_and_back", "segment_scatter_add"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_form_of_the_runs_picks_the_kernel(spec, name, kernel):
    assert lowered(spec.ops[f"_backward__{name}"]).steps[-1].sink.schedule == kernel


@pytest.mark.kernels
@pytest.mark.parametrize("name", [name for name in COMPILED if name != "claimed"])
def test_gradients_match_the_slopes(package, name):
    for seed, scale in enumerate((3, 8, 40)):
        gradcheck(Kernels(package, DEVICE), MOVES.ops[name], seed, scale)


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
def test_hot_runs_are_summed_wide_and_to_the_same_bits(moves, threads, dtype):
    x = torch.zeros(700, 3, dtype=dtype, requires_grad=True)
    firsts = torch.cat([torch.full((2500,), 5), torch.randint(695, (300,))])
    rows = (firsts[:, None] + torch.arange(4)).flatten()
    upstream, found = torch.rand(len(rows), 3).to(dtype), []
    for count in (1, 3):
        threads(count)
        found.append(gradient(moves.windows(x, firsts, 4)[0], x, upstream))
    assert_same(found[0], found[1])
    wide = torch.promote_types(dtype, torch.float64)
    expected = torch.zeros(700, 3, dtype=wide).index_add(0, rows, upstream.to(wide))
    assert_same(found[0], expected.to(dtype), rounds=True)


@pytest.mark.kernels
@pytest.mark.parametrize("count", [5, 3000])
def test_runs_that_belie_in_order_are_refused(package, moves, count):
    x, firsts = torch.rand(2 * count, requires_grad=True), torch.arange(count) * 2
    found = gradient(moves.claimed(x, firsts), x, torch.ones(count))
    assert found.tolist() == [1, 0] * count
    firsts[-2] = firsts[-3]
    words = f"run {count - 2} starts before an earlier one ends"
    with pytest.raises(RuntimeError, match=words), package.checked():
        gradient(moves.claimed(x, firsts), x, torch.ones(count))


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_features_that_are_longer_than_a_task_takes_at_once(ops, threads, dtype):
    threads(3)
    lengths, order = t(20_000, 15_000, 0, 0, 3, 40_000).view(3, 2), t(2, 0, 1, 2)
    x = torch.zeros(75_010, dtype=dtype, requires_grad=True)
    moved = ops.permute_2D_sparse_data(order, lengths, x)[1]
    rows = ops.permute_2D_sparse_data(order, lengths, torch.arange(len(x)))[1]
    upstream = torch.randint(99, rows.shape).to(dtype)
    assert_same(gradient(moved, x, upstream), torch.zeros_like(x).index_add(0, rows, upstream))


@pytest.mark.kernels
def test_the_backward_op_checks_its_own_arguments(ops):
    kind, upstream = torch.empty(0, 9), torch.ones(2, 3)
    with pytest.raises(RuntimeError, match=r"offsets\[2\] is 1, below the 4 before it"):
        ops._backward__jagged_2d_to_dense(kind, t(0, 4, 1), 3, upstream)


@pytest.mark.kernels
def test_data_that_cannot_be_summed_is_refused_only_if_its_gradient_is_wanted(moves):
    x = torch.zeros(3).to(torch.float8_e5m2).requires_grad_()
    w = torch.zeros(3, requires_grad=True)
    xs, ws = moves.windows(x, t(0, 1), 2, w)
    assert torch.autograd.grad(ws.sum(), w, retain_graph=True)[0].tolist() == [1, 2, 1]
    with pytest.raises(RuntimeError, match="x has dtype float8_e5m2, but must be float16"):
        gradient(xs, x, xs.detach())
