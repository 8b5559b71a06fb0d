"""The ops that join, split, regroup and select, against FBGEMM's or plain PyTorch's results."""

import pytest
import torch
from torch.nn import functional as F

from devtools import ROOT
from jagforge.reference.user_code import function_in
from support import assert_same, t

pytestmark = pytest.mark.kernels

each_index = pytest.mark.parametrize("index", [torch.int32, torch.int64])


def plain(name):
    return function_in(ROOT / "ops" / "regrouping.py", name)


def offsets_of(lengths, dtype=torch.int64):
    return F.pad(lengths.flatten().cumsum(0), (1, 0)).to(dtype)


def whole_numbers(*shape, dtype=torch.float32):
    """Their sums are exact in any order, even in 16 bits."""
    return torch.randint(-4, 5, shape).to(dtype).requires_grad_(dtype.is_floating_point)


def trained(results, leaves):
    """The results, and then the gradients of the leaves."""
    results = [results] if isinstance(results, torch.Tensor) else list(results)
    tracked = [out for out in results if isinstance(out, torch.Tensor) and out.requires_grad]
    if not tracked:
        return results
    torch.manual_seed(1)
    upstream = [torch.randint(-4, 5, out.shape).to(out.dtype) for out in tracked]
    return [*results, *torch.autograd.grad(tracked, leaves, upstream)]


def agree(ours, theirs, leaves, *call):
    assert_same(trained(ours(*call), leaves), trained(theirs(*call), leaves))


@pytest.mark.parametrize(
    ("dtype", "row", "longest"),
    [
        (torch.float32, (64,), 20),
        (torch.bfloat16, (3,), 9),
        (torch.int64, (), 2),
        (torch.int8, (), 70),
    ],
)
def test_a_split_undoes_a_concat(ops, dtype, row, longest):
    indices = (torch.int32, torch.int64, torch.int32)
    offsets = [offsets_of(torch.randint(longest + 1, (40,)), index) for index in indices]
    parts = [whole_numbers(int(own[-1]), *row, dtype=dtype) for own in offsets]
    agree(ops.jagged_concat, plain("jagged_concat"), parts, parts, offsets)
    joined = ops.jagged_concat(parts, offsets)[0]
    for sizes in (None, [*map(len, parts)]):
        assert_same(ops.jagged_split(joined, offsets, sizes), parts)
        agree(ops.jagged_split, plain("jagged_split"), [joined], joined, offsets, sizes)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [([2, 2], r"parts\[1\] add up to 1, but its size is 2"), ([2], "sizes has 1 entries")],
)
def test_the_sizes_of_a_split_must_be_exact(ops, sizes, message):
    with pytest.raises(RuntimeError, match=message):
        ops.jagged_split(torch.rand(4), [t(0, 2), t(0, 1)], sizes)


def regrouping(peer, dtype, groups, batch=9):
    keys, widths = [["a", "b", "c"], ["d"], ["e", "f"]], [[4, 33, 1], [130], [16, 8]]
    pooled = [whole_numbers(batch, sum(own), dtype=dtype) for own in widths]
    return pooled, *peer.kt_regroup_arguments(pooled[0], keys, widths, groups)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("batch", [1, 9])
@pytest.mark.parametrize("groups", ["fa dbe c", "ad cdb feda"])
def test_regrouping(ops, peer, groups, batch, dtype):
    call = regrouping(peer, dtype, [*map(list, groups.split())], batch)
    agree(ops.permute_multi_embedding, peer.permute_multi_embedding, call[0], *call)
    shuffled = (call[0], call[1][torch.randperm(len(call[1]))].long(), *call[2:])
    assert_same(ops.permute_multi_embedding(*shuffled), peer.permute_multi_embedding(*call))


def test_a_block_that_goes_unused_has_a_gradient_of_zeros(ops, peer):
    pooled, *rest = regrouping(peer, torch.float32, [["b"]])
    ops.permute_multi_embedding(pooled, *rest)[0].sum().backward()
    assert_same(pooled[0].grad, F.pad(torch.ones(9, 33), (4, 1)))
    assert not pooled[1].grad.any()


def test_two_blocks_cannot_fill_one_column(ops):
    permutes = torch.tensor([[0, 0, 0, 1, 2, 0], [0, 0, 2, 0, 2, 0]])
    with pytest.raises(
        RuntimeError, match=r"permutes\[1\] and permutes\[0\] fill the same columns"
    ):
        ops.permute_multi_embedding([torch.rand(2, 4)], permutes, t(4), t(4), [4])


def test_permuting_columns_for_a_column_wise_sharding(ops, peer):
    pooled, name = whole_numbers(5, 9), "permute_pooled_embs_auto_grad_split"
    call = (pooled, t(0, 2, 3, 9), t(2, 0, 1), t(0, 6, 8, 9), t(1, 2, 0))
    agree(getattr(ops, name), getattr(peer, name), [pooled], *call)


@each_index
@pytest.mark.parametrize(("broadcast", "room"), [(False, 0), (True, 0), (False, 200)])
def test_reordering_ads(ops, peer, index, broadcast, room):
    ads, features = t(3, 0, 1, 40, 17, 2), 5
    requests, count = offsets_of(ads, torch.int32), int(ads.sum())
    lengths = torch.randint(4, (features * (len(ads) if broadcast else count),), dtype=index)
    call = (lengths, requests, count, broadcast, room)
    reordered = ops.reorder_batched_ad_lengths(*call)
    assert_same(reordered, peer.reorder_batched_ad_lengths(*call))

    offsets = (offsets_of(lengths, index), offsets_of(reordered, index))
    rest = (
        offsets[1],
        requests,
        room or count,
        broadcast,
        int(reordered.sum()) if broadcast else -1,
    )
    for dtype in (index, torch.float32, torch.bfloat16):
        ids = whole_numbers(int(lengths.sum()), dtype=dtype)
        call, name = (offsets[0], ids, *rest), "reorder_batched_ad_indices"
        assert_same(getattr(ops, name)(*call), getattr(peer, name)(offsets[0], ids.detach(), *rest))
        agree(getattr(ops, name), plain(name), [ids], *call)


@each_index
def test_picking_bags(ops, peer, index):
    lengths, picks = torch.randint(7, (30,), dtype=index), torch.randint(30, (45,), dtype=index)
    values = whole_numbers(int(lengths.sum()), 5)
    for rows in (None, int(lengths[picks].sum())):
        call = (values, lengths, picks, rows)
        agree(ops.jagged_index_select, peer.jagged_index_select, [values], *call)
        call = (values.detach(), picks, lengths.cumsum(0), lengths[picks].cumsum(0), rows)
        name = "jagged_index_select_2d_forward_v2"
        assert_same(getattr(ops, name)(*call), getattr(peer, name)(*call))


@each_index
@pytest.mark.parametrize("share", [0, 0.5, 1])
def test_masking(ops, peer, index, share):
    lengths = torch.randint(9, (300,), dtype=index)
    values = torch.randint(1 << 40, (int(lengths.sum()),))
    call = (values, lengths, torch.rand(len(values)) < share, True)
    assert_same(ops.masked_select_jagged_1d(*call), peer.masked_select_jagged_1d(*call))


@each_index
def test_padding(ops, peer, index):
    lengths = torch.randint(7, (30,), dtype=index)
    values = whole_numbers(int(lengths.sum()), 3, 2)
    agree(ops.pack_segments, peer.pack_segments, [values], values, lengths, 8)
    assert_same(ops.pack_segments(values, lengths, 2), peer.pack_segments(values, lengths, 2))
    call = (torch.randint(1 << 62, (len(values),)), offsets_of(lengths, index), 4, -7)
    assert_same(ops.jagged_1d_to_dense(*call), peer.jagged_1d_to_dense(*call))


def test_rows_that_are_cut_have_a_gradient_of_zeros(ops):
    values = torch.rand(6, requires_grad=True)
    ops.pack_segments(values, t(3, 1, 2), 2).backward(torch.arange(1.0, 7).view(3, 2))
    assert values.grad.tolist() == [1, 2, 0, 3, 5, 6]


@pytest.mark.parametrize("padding", [(1 << 53) + 1, (1 << 63) - 1, -(1 << 63) + 1])
def test_an_integer_that_pads_stays_exact(ops, padding):
    assert ops.jagged_1d_to_dense(t(5), t(0, 1), 2, padding).tolist() == [[5, padding]]


@each_index
@pytest.mark.parametrize("levels", [1, 2, 3])
def test_undoing_padding(ops, peer, index, levels):
    offsets, count = [], 6
    for _ in range(levels):
        offsets.append(offsets_of(torch.randint(5, (count,)), index))
        count = int(offsets[-1][-1])
    dense = whole_numbers(6, *[3] * levels, 5)
    for rows in (None, count):
        agree(ops.dense_to_jagged, peer.dense_to_jagged, [dense], dense, offsets, rows)
    longer = ops.dense_to_jagged(dense, offsets, count + 2)[0]
    assert_same(longer, F.pad(peer.dense_to_jagged(dense, offsets)[0], (0, 0, 0, 2)))
