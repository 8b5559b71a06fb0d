"""The ops that compute on rows against FBGEMM's, in their results and their gradients."""

import pytest
import torch

from jagforge.timing import train_step
from support import assert_same, t

pytestmark = pytest.mark.kernels

each_width = pytest.mark.parametrize("width", [1, 19, 64])


def offsets_of(count, longest, dtype=torch.int64):
    return torch.nn.functional.pad(torch.randint(longest + 1, (count,)).cumsum(0), (1, 0)).to(dtype)


def agree(ops, peer, name, *arguments):
    ours, theirs = getattr(ops, name), getattr(peer, name)
    torch.testing.assert_close(ours(*arguments), theirs(*arguments), rtol=1e-5, atol=1e-5)
    found, expected = (train_step(op, arguments)() for op in (ours, theirs))
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5)


@each_width
@pytest.mark.parametrize("levels", [1, 2, 3])
@pytest.mark.parametrize("what", ["add", "add_jagged_output", "mul"])
def test_jagged_with_dense(ops, peer, what, levels, width):
    """Some segments of each level are cut, and some are padded."""
    index = torch.int32 if width == 19 else torch.int64
    offsets = [offsets_of(9, 6, index)]
    for _ in range(levels - 1):
        offsets.append(offsets_of(int(offsets[-1][-1]), 6, index))
    values, y = torch.randn(int(offsets[-1][-1]), width), torch.randn(9, *[4, 3, 5][:levels], width)
    agree(ops, peer, f"jagged_dense_elementwise_{what}", values, offsets, y)


@each_width
def test_softmax(ops, peer, width):
    offsets = offsets_of(30, 40)
    agree(ops, peer, "jagged_softmax", 4 * torch.randn(int(offsets[-1]), width), offsets, 40)


def test_softmax_gives_zeros_where_fbgemm_writes_nothing(ops, peer):
    values, offsets = torch.randn(7, 3), t(1, 5, 6)
    found, expected = (op.jagged_softmax(values, offsets, 2)[0] for op in (ops, peer))
    assert_same(found[[1, 2, 5]], expected[[1, 2, 5]], rounds=True)
    assert not found[[0, 3, 4, 6]].any()


@each_width
@pytest.mark.parametrize("heads", [1, 3])
def test_vectors_times_bags(ops, peer, heads, width):
    offsets = offsets_of(11, 9)
    v, values = torch.randn(11 * heads, 6), torch.randn(int(offsets[-1]), heads * width)
    agree(ops, peer, "batched_dense_vec_jagged_2d_mul", v, values, offsets)


@each_width
@pytest.mark.parametrize("longest", [0, 7, 80])
def test_matmuls_by_bag(ops, peer, longest, width):
    """Some bags are cut, and the first and last rows are in none."""
    offsets = 2 + offsets_of(9, 80, torch.int32 if width == 19 else torch.int64)
    x, y = (torch.randn(int(offsets[-1]) + 3, columns) / 4 for columns in (width, 21))
    agree(ops, peer, "jagged_dense_bmm", x, offsets, torch.randn(9, width, 21), longest)
    agree(ops, peer, "jagged_jagged_bmm", x, y, offsets, longest)


@pytest.mark.parametrize(("offsets", "width"), [(t(0), 3), (t(0, 0, 0), 3), (t(0, 1, 4), 0)])
def test_matmuls_of_nothing(ops, peer, offsets, width):
    x, y = torch.randn(int(offsets[-1]), width), torch.randn(int(offsets[-1]), 2)
    agree(ops, peer, "jagged_dense_bmm", x, offsets, torch.randn(len(offsets) - 1, width, 2), 5)
    agree(ops, peer, "jagged_jagged_bmm", x, y, offsets, 5)


def test_no_bags_have_one_head(ops, peer):
    call = (torch.ones(0, 3), torch.ones(0, 4), t(0))
    assert_same(*(op.batched_dense_vec_jagged_2d_mul(*call) for op in (ops, peer)))


def test_a_gradient_that_equals_the_upstream_one_is_not_copied():
    y, upstream = torch.randn(2, 3, 4, requires_grad=True), torch.randn(2, 3, 4)
    out = torch.ops.jagforge.jagged_dense_elementwise_add(torch.randn(5, 4), [t(0, 1, 5)], y)
    assert torch.autograd.grad(out, y, upstream)[0].data_ptr() == upstream.data_ptr()
