"""An update that checks its places, on the shipped cache."""

import pytest
import torch

import jagforge_ops
from ops import state as plain
from support import DEVICE, t

pytestmark = pytest.mark.kernels


def append(cache, lengths, *others):
    with jagforge_ops.checked():
        jagforge_ops.jagged_cache_append(cache, lengths, *(x.to(DEVICE) for x in others))


def test_appends_follow_each_other(threads):
    threads(3)
    expected = torch.randn(300, 12, 2, 20).bfloat16(), torch.zeros(300, dtype=torch.int32)
    found = [x.to(DEVICE, copy=True) for x in expected]
    for _ in range(4):
        offsets = t(0, *torch.randint(4, (200,))).cumsum(0)
        new = torch.randn(offsets[-1], 2, 20).bfloat16(), offsets, torch.randperm(300)[:200]
        append(*found, *new)
        plain.jagged_cache_append(*expected, *new)
    assert all(map(torch.equal, (x.cpu() for x in found), expected))


@pytest.mark.parametrize(
    ("slot", "count", "words"),
    [
        (299, 4, "slot 299 holds 1 of 4 rows, and has no room for 4 more"),
        (7, 1, "two iterations update"),
        (7, 0, "two iterations update element 7 of lengths"),
        (300, 1, "slots"),
    ],
)
def test_a_fault_in_the_last_bag_changes_nothing(threads, slot, count, words):
    threads(3)
    cache, lengths = torch.zeros(300, 4, 8, device=DEVICE), torch.ones(300, device=DEVICE).long()
    offsets, slots = t(*range(300), 299 + count), t(*range(299), slot)
    with pytest.raises(RuntimeError, match=words):
        append(cache, lengths, torch.ones(299 + count, 8), offsets, slots)
    assert not cache.any() and (lengths == 1).all()
