"""The forms of the CPU's kernels that drawn calls are too small for, held to plain PyTorch."""

import pytest
import torch
from torch.nn import functional as F

from devtools import ROOT
from jagforge.reference.user_code import function_in
from support import DEVICE, EMULATED, assert_same

pytestmark = [
    pytest.mark.kernels,
    pytest.mark.skipif(EMULATED or DEVICE != "cpu", reason="CUDA has other kernels"),
]


def offsets_of(lengths):
    return F.pad(lengths.cumsum(0, dtype=lengths.dtype), (1, 0))


def pooled(function, table, ids, offsets, weights, upstream):
    table = table.detach().requires_grad_()
    out = function(table, ids, offsets, weights)
    return out.detach(), torch.autograd.grad(out, table, upstream.to(out))[0]


# Rows, width and ids. A block has up to 32,768 values, and a piece 16,384 terms.
TABLES = {
    "one block, in pieces": (5, 3, 40_000),
    "blocks, of which the first has pieces": (1100, 70, 40_000),
    "most blocks empty": (200_000, 16, 20),
    "a row for each block": (3, 33_000, 8),
}


@pytest.mark.parametrize(
    ("dtype", "index"),
    [(torch.float32, torch.int64), (torch.float16, torch.int32), (torch.bfloat16, torch.int64)],
)
@pytest.mark.parametrize("shape", TABLES)
def test_the_gradient_of_a_table(ops, threads, shape, dtype, index):
    rows, width, count = TABLES[shape]
    table, weights = torch.randn(rows, width).to(dtype), torch.rand(count).to(dtype)
    ids = (torch.rand(count) ** 2 * rows).to(index)
    offsets = (
        torch.randint(count - 2, (1 + count // 4,)).sort().values
    )  # the last ids are in no bag
    offsets[0], upstream = 0, torch.randn(count // 4, width).to(dtype)
    plain = function_in(ROOT / "ops/rows.py", "gather_pool")
    exact = pooled(plain, table.double(), ids, offsets, weights.double(), upstream)
    found = []
    for number in (1, 3):
        threads(number)
        found.append(pooled(ops.gather_pool, table, ids, offsets, weights, upstream))
    slack = {"rtol": max(torch.finfo(dtype).eps, 1e-5), "atol": 2e-4}
    torch.testing.assert_close(found[0], exact, check_dtype=False, **slack)
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_float64_weights_keep_their_precision_in_the_gradient_of_a_float32_table(ops):
    weights = torch.tensor([1e9 + 0.5, -1e9], dtype=torch.float64)
    call = (torch.ones(2, 1), torch.tensor([1, 1]), torch.tensor([0, 2]), weights)
    assert pooled(ops.gather_pool, *call, torch.ones(1, 1))[1].tolist() == [[0.0], [0.5]]


def ads(most, broadcast):
    """For 3 features of 150 requests: the bags' lengths, and the arguments after them."""
    requests = offsets_of(torch.randint(most + 1, (150,), dtype=torch.int32))
    count = int(requests[-1])
    lengths = torch.randint(5, (3 * (150 if broadcast else count),), dtype=torch.int32)
    return lengths, requests, count, broadcast


def with_ids(ops, lengths, *rest):
    before, after = offsets_of(lengths), offsets_of(ops.reorder_batched_ad_lengths(lengths, *rest))
    return before, torch.randint(1 << 40, (int(before[-1]),)), after, *rest, int(after[-1])


@pytest.mark.parametrize("count", [1, 4])
@pytest.mark.parametrize("broadcast", [False, True])
@pytest.mark.parametrize("most", [2, 200])
def test_runs_that_are_taken_in_the_order_of_their_source(ops, threads, most, broadcast, count):
    threads(count)
    call = ads(most, broadcast)
    padded = (*call, call[2] + 5)
    for what, own in (("lengths", call), ("lengths", padded), ("indices", with_ids(ops, *call))):
        name = f"reorder_batched_ad_{what}"
        assert_same(getattr(ops, name)(*own), function_in(ROOT / "ops/regrouping.py", name)(*own))


def test_the_failure_among_such_runs_is_the_first_in_the_order_of_the_loops(ops):
    before, ids, after, requests, count, *rest = with_ids(ops, *ads(1, False))
    late, early = (int((requests[1:] == n).nonzero()[0]) for n in (count - 1, 1))
    after[requests[late + 1]] += 1
    after[2 * count + requests[early + 1]] += 1
    with pytest.raises(RuntimeError, match=f"gives feature 0 of request {late} "):
        ops.reorder_batched_ad_indices(before, ids, after, requests, count, *rest)


@pytest.mark.parametrize("uneven", [False, True])
def test_a_tile_in_which_some_ids_are_past_their_blocks(ops, uneven):
    ids, edges = torch.randint(60, (3000,)), torch.tensor([0, 4, 20, 30])
    lengths, new_ids, *_ = ops.block_bucketize_sparse_features(
        *(torch.tensor([3000]), ids, False, False, torch.tensor([10]), 3),
        block_bucketize_pos=[edges] if uneven else None,
    )
    starts = edges if uneven else torch.arange(4) * 10
    block = torch.searchsorted(starts, ids, right=True) - 1
    ranks = torch.where(ids < 30, block, ids % 3)
    expected = torch.where(ids < 30, ids - starts[block], ids // 3)
    assert_same([lengths, new_ids], [ranks.bincount(), expected[ranks.argsort(stable=True)]])
