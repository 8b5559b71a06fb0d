"""The sorting ops against plain PyTorch, on lengths and keys that take each path of the kernels."""

import math

import pytest
import torch
from torch.nn import functional as F

from devtools import ROOT
from jagforge.reference.user_code import function_in
from support import assert_same, t

pytestmark = pytest.mark.kernels

# Around a vector of tags, the most keys that are sorted by counting, and a piece of a long bag.
LENGTHS = [0, 1, 2, 31, 33, 64, 65, 129, 0, 256, 257, 700, 8300, 3, 0]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]


def plain(name):
    return function_in(ROOT / "ops" / "sorting.py", name)


def offsets_of(lengths, dtype=torch.int64):
    return F.pad(torch.as_tensor(lengths).cumsum(0), (1, 0)).to(dtype)


def keys_of(dtype, count):
    """Spread over the whole dtype, with ties, and with neighbours that differ in the last bits."""
    if not dtype.is_floating_point:
        limits = torch.iinfo(dtype)
        keys = torch.randint(limits.min, limits.max, (count,))
        special = t(limits.min, limits.max, 0, 1, 2, 3)
    else:
        keys, step = torch.randn(count, dtype=torch.float64), torch.finfo(dtype).eps
        special = [0.0, -0.0, math.inf, -math.inf, math.nan, -math.nan, 1, 1 + step, 1 + 2 * step]
        special = t(*special, dtype=torch.float64)
    chosen = special[torch.randint(len(special), (count,))]
    return keys.where(torch.rand(count) < 0.7, chosen).to(dtype)


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS, ids=str)
def test_each_dtype_is_sorted_stably(ops, dtype):
    offsets = offsets_of(LENGTHS, torch.int32 if dtype.itemsize == 4 else torch.int64)
    values = keys_of(dtype, sum(LENGTHS) + 2)
    for descending in (False, True):
        expected = plain("jagged_sort")(values, offsets, descending)
        assert_same(ops.jagged_sort(values, offsets, descending), expected)


@pytest.mark.parametrize("k", [0, 1, 10, 32, 33, 300])
@pytest.mark.parametrize("keys", ["spread", "rising", "equal"])
def test_the_top_is_the_head_of_the_descending_sort(ops, keys, k):
    lengths = LENGTHS if keys == "spread" else [5, 200, 1300]
    count = sum(lengths)
    values = {
        "spread": keys_of(torch.float32, count),
        "rising": torch.arange(count) // 3,
        "equal": torch.ones(count, dtype=torch.float16),
    }[keys]
    call = (values, offsets_of(lengths), k)
    assert_same(ops.jagged_topk(*call), plain("jagged_topk")(*call))


@pytest.mark.parametrize(("name", "last"), [("jagged_sort", True), ("jagged_topk", 5)])
def test_gradients_go_back_to_where_the_values_came_from(ops, name, last):
    values, offsets = torch.randint(9, (140,)).float().requires_grad_(), offsets_of([3, 0, 130])
    ours, theirs = (op(values, offsets, last)[0] for op in (getattr(ops, name), plain(name)))
    upstream = torch.randn_like(ours)
    assert_same(*(torch.autograd.grad(out, values, upstream) for out in (ours, theirs)))


@pytest.mark.parametrize("index", [torch.int32, torch.int64])
@pytest.mark.parametrize("rows", [5, 3000, 1 << 28])
def test_unique_ids_are_those_of_the_distinct_keys(ops, index, rows):
    """The first table has three features, and is followed by empty groups, as in TorchRec."""
    starts, groups = t(0, 0, 0, rows, 2 * rows, 3 * rows), t(0, 3, 3, 3, 4, 5)
    lengths = torch.randint(40, (5, 11))
    lengths[3] = 0
    offsets, ids = offsets_of(lengths.flatten(), index), torch.randint(rows, (lengths.sum(),))
    call = (starts, groups, offsets, ids.to(index))
    new_lengths, new_offsets, unique, places = found = ops.jagged_unique_indices(*call)
    assert_same(found, plain("jagged_unique_indices")(*call))

    keys = starts[:-1].repeat_interleave(lengths.sum(1)) + ids
    assert_same(places, keys.unique(return_inverse=True)[1])
    assert_same(unique[places], ids.to(index))
    assert new_offsets[-1] == new_lengths.sum() == len(unique)
