"""The forms of the CPU's kernels that drawn calls are too small for, held to plain PyTorch."""

import pytest
import torch
from torch.nn import functional as F

import jagforge
from devtools import ROOT
from jagforge.reference.user_code import function_in
from jagforge.timing import train_step
from support import ON_CUDA, assert_same

pytestmark = [
    pytest.mark.kernels,
    pytest.mark.skipif(ON_CUDA, reason="CUDA has other kernels"),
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


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_gradients_of_two_small_tables_that_are_added_in_turns(threads, dtype):
    name, lengths = "add_timed_embeddings", torch.randint(40, (2000,))
    values, *tables = (torch.randn(rows, 35).to(dtype) for rows in (int(lengths.sum()), 30, 9))
    call = (values, lengths, torch.randint(200, (len(values),)).cumsum(0), *tables)
    wide = [x.double() if x.is_floating_point() else x for x in call]
    exact = train_step(function_in(ROOT / "examples/references.py", name), wide)()[2:]
    step, found = train_step(getattr(jagforge.load(ROOT / f"examples/{name}.yaml"), name), call), []
    for number in (1, 2, 5):  # with more threads than pieces, each table is added by itself
        threads(number)
        found.append(step()[2:])
    assert_same(found[0], [x.to(dtype) for x in exact])  # sums of 64ths are exact in float32
    assert_same(found[1:], [found[0]] * 2)


@pytest.mark.parametrize("count", [1, 4])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("lengths", [[9000], [3, 9000, 0, 2], [20] * 700], ids=len)
def test_counts_that_are_only_compared(ops, threads, lengths, dtype, count):
    threads(count)
    lengths = torch.tensor(lengths, dtype=dtype)
    bags, ranks = len(lengths), torch.randint(3, (int(lengths.sum()),), dtype=dtype)
    cells = ranks * bags + torch.arange(bags).repeat_interleave(lengths)
    counts = cells.bincount(minlength=3 * bags).to(dtype)
    expected = ranks.argsort(stable=True).argsort().to(dtype)
    assert_same(ops.populate_bucketized_permute(lengths, counts, ranks), expected)
    for cell in range(2 * bags, 3 * bags):
        wrong = counts + (torch.arange(3 * bags) == cell)
        with pytest.raises(
            RuntimeError, match=rf"\[{cell}\] is {wrong[cell]}, .* {counts[cell]} ids"
        ):
            ops.populate_bucketized_permute(lengths, wrong, ranks)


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
