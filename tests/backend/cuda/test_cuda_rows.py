"""The CUDA kernels for rows: each way through them, with loops that are cut and rows in chunks."""

from itertools import pairwise
from pathlib import Path

import pytest
import torch

from jagforge import emulator
from jagforge.check import read_spec
from jagforge.extension import load_spec
from jagforge.testing.compare import Kernels, moved, verdict
from jagforge.testing.samples import sample
from support import DEVICE, OnDevice, assert_same

pytestmark = pytest.mark.cuda

SPEC = read_spec(Path(__file__).with_name("cuda_rows.yaml"))
OPS = [op for op in SPEC.ops.values() if op.owner is None]
SKEWED = [3, 0, 1100, 1, 40, 300, 0]


@pytest.fixture(scope="module")
def package():
    return load_spec(SPEC)


@pytest.fixture(scope="module")
def rows(package):
    return OnDevice(package)


def hold_to_interpreter(package, name, **arguments):
    op = SPEC.ops[name]
    Kernels(package, DEVICE).hold_to(op, moved(arguments, DEVICE), verdict(op, arguments, 10**8))


def offsets_of(lengths):
    return torch.tensor([0, *lengths]).cumsum(0)


def bags(values, offsets):
    return [values[start:stop].double() for start, stop in pairwise(offsets.tolist())]


def drawn(count, width, dtype=torch.float32):
    return (torch.randn(count, width) / width**0.5).to(dtype)


def centred(x, y, offsets, floor):
    pooled, smooth = [], []
    for xs, ys in zip(bags(x, offsets), bags(y, offsets), strict=True):
        scores = xs @ xs.mean(0)
        pooled.append((scores - (scores.max() if len(xs) else 0)).exp() @ ys)
        recent = xs + torch.nn.functional.pad(xs, (0, 0, 1, 0))[:-1]
        smooth.append((recent.tanh() * ((xs > 0) & (xs > floor))).sum(0))
    return torch.stack(pooled).to(x.dtype), torch.stack(smooth).to(x.dtype)


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
def test_random_calls(package, op):
    for seed in range(15):
        arguments, expected = sample(op, seed, [4, 7, 20][seed % 3])
        Kernels(package, DEVICE).hold_to(op, moved(arguments, DEVICE), expected)


@pytest.mark.parametrize(
    ("dtype", "widths", "lengths"),
    [
        (torch.float32, (16, 4), SKEWED),
        (torch.bfloat16, (8, 24), SKEWED),
        (torch.float16, (3, 5), SKEWED),
        (torch.float32, (260, 520), [2, 0, 140, 5]),
        (torch.float16, (264, 8), [2, 0, 140, 5]),
        (torch.float32, (5, 131), [2, 0, 140, 5]),
        (torch.float64, (70, 33), [2, 0, 140, 5]),
    ],
)
def test_long_bags_in_each_format(rows, dtype, widths, lengths):
    x, y = (drawn(sum(lengths), width, dtype) for width in widths)
    arguments = (x, y, offsets_of(lengths), drawn(1, widths[0], dtype)[0])
    assert_same(rows.centred(*arguments), centred(*arguments), rounds=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_rows_at_an_odd_address(rows, dtype):
    x, floor = drawn(20, 16, dtype), drawn(1, 16, dtype)[0]
    shifted = torch.cat([x[0, :1], x.flatten()])[1:].view_as(x)
    arguments = (x, shifted, offsets_of([7, 13]), floor)
    assert_same(rows.centred(*arguments), centred(*arguments), rounds=True)


@pytest.mark.emulated
def test_the_bits_depend_on_neither_the_device_nor_the_order_of_threads(rows):
    x = drawn(sum(SKEWED), 16)
    arguments = (x, x, offsets_of(SKEWED), x[0])
    expected = rows.centred(*arguments)
    with emulator.settings(seed=5, small_device=True):
        assert_same(rows.centred(*arguments), expected)


@pytest.mark.emulated
def test_a_small_call_has_no_phases(rows):
    def launches(length):
        x = drawn(length, 64)
        return [c.name for c in emulator.costs(lambda: rows.centred(x, x, offsets_of([length])))]

    assert launches(30) == ["prepare", "map", "rows", "settle"]
    assert launches(40) == ["prepare", "map", "rows", "general_rows"]  # which settles too


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("width", [3, 8])
def test_a_reciprocal_serves_any_divisor(rows, dtype, width):
    """Those of the least would overflow, and those of the greatest would be subnormal."""
    limits = torch.finfo(dtype)
    least = limits.tiny * limits.eps
    sizes = [least, -5 * least, limits.tiny, 3.0, limits.max, -limits.max / 3, 0.0, torch.inf]
    by = torch.tensor([*sizes, torch.nan], dtype=dtype)[:, None].repeat(1, width)
    factors = torch.tensor([1.0, -0.75, 0.0, 0.3], dtype=dtype)[:, None]
    x = torch.cat([torch.cat([row * factors, torch.full_like(row, 2.0)[None]]) for row in by])
    found = rows.shares(x, by, torch.arange(len(by) + 1) * 5)
    expected = x / by.repeat_interleave(5, 0)
    torch.testing.assert_close(found, expected, rtol=2 * limits.eps, atol=least, equal_nan=True)


def test_a_quotient_that_is_compared_is_a_true_one(rows):
    by = torch.arange(1.0, 129).view(16, 8)  # 41 * (1 / 41) is below 1
    assert rows.reached(by, by, torch.arange(17)).eq(1).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("width", [8, 64, 264])
@pytest.mark.parametrize("longest", [3, 11, 70])
def test_turns_that_a_condition_leaves_out_read_nothing(package, dtype, width, longest):
    """With short bags, several teams share a warp."""
    offsets = offsets_of(torch.randint(longest, (9,)).tolist())
    ids = torch.randint(6, (int(offsets[-1]),))
    ids[torch.rand(len(ids)) < 0.4] = -(1 << 62)
    arguments = {"query": drawn(9, width, dtype), "table": drawn(6, width, dtype), "ids": ids}
    hold_to_interpreter(package, "sparse_attention", offsets=offsets, **arguments)


def test_a_long_sum_that_is_not_cut_stays_accurate(rows):
    """Its ranges overlap too much to be listed."""
    x = torch.full((20_000, 4), 0.1)
    x[:, 1], x[0, 1], x[5, 2], x[:, 3] = 2**-20, 2**10, torch.inf, 3e38
    expected = x.double().sum(0).float().expand(3, 4)
    torch.testing.assert_close(rows.totals(x, 3), expected, rtol=3e-6, atol=0)


@pytest.mark.parametrize("largest", [100, 1 << 62])
def test_numbers_of_a_long_bag(package, largest):
    """The larger ids overflow 64 bits on the way to a sum that fits."""
    ids = torch.tensor([largest, -largest]).repeat_interleave(1500)
    ids = torch.cat([ids + torch.randint(9, ids.shape), torch.arange(5)])
    arguments = {"w": torch.randn(3005), "offsets": offsets_of([3000, 0, 5])}
    hold_to_interpreter(
        package, "numbers", ids=ids, chosen=torch.tensor([2, -1, 0, 1]), **arguments
    )


def test_a_failed_check_stops_the_kernel(package):
    arguments = {"ids": torch.arange(5), "w": torch.randn(5), "offsets": offsets_of([2, 3])}
    hold_to_interpreter(package, "numbers", chosen=torch.tensor([0, 1 << 40]), **arguments)


@pytest.mark.parametrize("count", [70, 400])
def test_long_ranges_that_overlap(rows, count):
    """With the larger count, there is no room to list all their pieces."""
    x = drawn(count, 8 if count > 100 else 132)
    exact = x.double()
    expected = (exact.cumsum(0) - exact - exact.amax(0)) / (1 + (exact.sum(1) > 0).sum())
    assert_same(rows.running(x), expected.float(), rounds=True)


def test_a_user_with_many_bags(package):
    offsets, users = offsets_of(torch.randint(3, (400,)).tolist()), offsets_of([1, 0, 399]).int()
    x = torch.randn(int(offsets[-1]), 3, 4)
    hold_to_interpreter(package, "heads", x=x, offsets=offsets, users=users)


def test_items_of_several_widths(package):
    hold_to_interpreter(package, "norms", xs=[drawn(3, 150), drawn(0, 7), drawn(200, 2)])


@pytest.mark.parametrize("count", [50, 5000])
def test_the_gradient_of_a_maximum_in_a_long_bag_and_of_a_hot_row(rows, count):
    """The larger table has more rows than a partition has cursors for."""
    offsets = offsets_of([700, *[1] * 400, 9])
    ids = torch.randint(count, (int(offsets[-1]),))
    ids[700:1050] = 7
    ours = [drawn(402, 12).requires_grad_(), drawn(count, 12).requires_grad_()]
    query, table = exact = [tensor.detach().double().requires_grad_() for tensor in ours]
    best = [(bag @ q).max() for q, bag in zip(query, bags(table[ids], offsets), strict=True)]
    upstream = torch.randn(402)
    found = torch.autograd.grad(rows.best_match(*ours, ids, offsets), ours, upstream)
    expected = torch.autograd.grad(torch.stack(best), exact, upstream.double())
    assert_same(found, [gradient.float() for gradient in expected], rounds=True)


@pytest.mark.emulated
def test_no_unwritten_picks_are_sorted_after_a_failure(rows):
    """The emulator's sort refuses those."""
    with pytest.raises(RuntimeError, match="offsets"):
        rows.scattered(drawn(5, 4), torch.arange(5), offsets_of([7]))
