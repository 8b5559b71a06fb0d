"""A float32 sum of a million terms is right to rounding, whichever kernel makes it.

Added one by one, a million times 0.1 gives 100958.
"""

from pathlib import Path

import pytest
import torch

import jagforge
from support import EMULATED, OnDevice, t

pytestmark = pytest.mark.kernels

MANY = 60_000 if EMULATED else 1_000_000  # one by one, even the fewer are off by 6e-4
TENTH = torch.tensor(0.1).item()


@pytest.fixture(scope="module")
def own():
    return OnDevice(jagforge.load(Path(__file__).with_name("long_sums.yaml")))


def assert_near(actual, expected):
    bound = max(torch.finfo(actual.dtype).eps, 5e-6)
    assert ((actual.double() - expected).abs() <= bound * expected).all(), actual


@pytest.mark.parametrize("width", [1_000_000] if EMULATED else [1_000_000, 10_000_000])
def test_along_a_wide_row(own, width):
    x = torch.randn(1, width) + 1000
    exact = torch.nn.functional.layer_norm(x.double(), [width])
    assert (own.normalized(x) - exact).abs().max() < 1e-4  # 1,000 itself is rounded by 3e-5


def gated(x, weight, bias):
    return x * (torch.nn.functional.rms_norm(x, x.shape[1:], weight, 1e-5) + bias).sigmoid()


def with_gradients(function, arguments, wanted, upstream):
    leaves = [x.detach().requires_grad_(n in wanted) for n, x in enumerate(arguments)]
    out = function(*leaves)
    return [out.detach(), *torch.autograd.grad(out, [leaves[n] for n in wanted], upstream.to(out))]


@pytest.mark.parametrize("wanted", [(0, 1, 2), (0,), (1,), (2,)])
@pytest.mark.parametrize(("rows", "width"), [(0, 3), (1, 1), (17, 40), (32, 16), (97, 64), (5, 0)])
def test_down_the_rows_of_a_norm(own, threads, rows, width, wanted):
    x, upstream = torch.randn(2, rows, width)
    arguments, found = (x, *torch.randn(2, width)), []
    exact = with_gradients(gated, [x.double() for x in arguments], wanted, upstream)
    for count in (1, 3):
        threads(count)
        found.append(with_gradients(own.gated, arguments, wanted, upstream))
    torch.testing.assert_close(found[0], exact, rtol=1e-4, atol=1e-5, check_dtype=False)
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_down_many_rows(own):
    x = torch.ones(MANY // 10, 2)
    *_, of_bias = with_gradients(own.gated, (x, *torch.zeros(2, 2)), (0, 2), x / 10)
    assert_near(of_bias, len(x) * TENTH / 4)


def test_within_another_loop(own):
    found = own.nested(torch.full((MANY, 2), 0.1), torch.ones(2, 2), t(0, 2))
    for actual, term in zip(found, (TENTH, TENTH**2, 2 * TENTH), strict=True):
        assert_near(actual, MANY * term)


@pytest.mark.parametrize("width", [1, 3, 16])
def test_over_one_bag(ops, width):
    values = torch.full((MANY, width), 0.1)
    assert_near(ops.jagged_sum(values, t(0, MANY)), MANY * TENTH)
    assert_near(ops.segment_sum_csr(1, t(0, MANY), values), MANY * TENTH)


def test_running_sums(ops):
    sums = ops.asynchronous_inclusive_cumsum(torch.full((MANY,), 0.1))
    assert_near(sums, torch.arange(1, MANY + 1).double() * TENTH)


def zeros(count):
    return torch.zeros(count, dtype=torch.int64)


# Each takes the first two rows of `x`, or one of them, MANY times.
PICKS = {
    "jagged select": lambda ops, x: ops.jagged_index_select(x, t(2, 1), zeros(MANY))[0],
    "group select": lambda ops, x: ops.group_index_select_dim0([x], [zeros(MANY)])[0],
    "pool": lambda ops, x: ops.gather_pool(x, zeros(MANY), t(0, MANY)),
    "repeats": lambda ops, x: ops.reorder_batched_ad_lengths(x[:1], t(0, MANY), MANY, True),
}


def gradient(result, x):
    return torch.autograd.grad(result, x, torch.full_like(result, 0.1))[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("pick", PICKS)
def test_the_gradient_of_a_row_that_is_picked_again_and_again(ops, pick, dtype):
    x = torch.zeros(3, 2, dtype=dtype, requires_grad=True)
    found = gradient(PICKS[pick](ops, x), x)
    assert_near(found[0], MANY * torch.tensor(0.1, dtype=dtype).item())
    assert not found[2].any()


def test_the_gradient_of_overlapping_runs(own):
    x = torch.zeros(4, 2, requires_grad=True)
    found = gradient(own.windows(x, torch.arange(MANY) % 2), x)
    assert_near(found, torch.tensor([[0.5], [1], [0.5], [0]]).double() * MANY * TENTH)


def test_the_gradient_of_a_block_of_columns_that_is_taken_again_and_again(ops):
    count, x = 5000, torch.zeros(2, 3, requires_grad=True)
    permutes = torch.tensor([[0, 0, 1, 2 * block, 2, 0] for block in range(count)])
    (out,) = ops.permute_multi_embedding([x], permutes, t(3), t(2 * count), [2 * count])
    assert_near(gradient(out, x), torch.tensor([0, 1, 1]).double() * count * TENTH)


@pytest.mark.skipif(EMULATED, reason="only the CPU has threads to vary")
def test_hot_rows_have_the_same_bits_for_any_number_of_threads(ops, own, threads):
    x, picks = torch.zeros(9, 5, requires_grad=True), torch.randint(8, (20_000,))
    results = [
        ops.group_index_select_dim0([x], [picks])[0],
        ops.jagged_index_select(x, t(1, 0, 2, 1, 1, 1, 2, 1), picks)[0],
        own.windows(x, picks),
        ops.reorder_batched_ad_lengths(x, t(0, 700, 701, 3000), 3000, True),
    ]
    weights, found = [*map(torch.randn_like, results)], []
    for count in (1, 2, 5):
        threads(count)
        pairs = zip(results, weights, strict=True)
        found.append(
            [torch.autograd.grad(r, x, w, retain_graph=True)[0].tolist() for r, w in pairs]
        )
    assert found[0] == found[1] == found[2]
