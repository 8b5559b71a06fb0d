"""`segment_sort` and `multi_copy`: forms that no shipped op has, and the files that are refused."""

from pathlib import Path

import pytest
import torch

import jagforge
from jagforge.check import read_spec
from jagforge.diagnostics import UserError
from jagforge.reference import interpret
from jagforge.testing.samples import sample
from support import OnDevice, assert_same, t

FILE = Path(__file__).with_name("moves.yaml")
SPEC = read_spec(FILE)


@pytest.fixture(scope="module")
def moves():
    return OnDevice(jagforge.load(FILE))


def test_keys_may_be_computed():
    call = {"rows": t(1, 2, 3, 4).float(), "prices": t(0, 9, 5, 7).int(), "lengths": t(3, 1).int()}
    chosen, order = interpret(SPEC.ops["cheapest"], call | {"k": 2})
    assert (chosen.tolist(), order.tolist()) == ([[3, 2], [4, 0]], [[2, 1], [3, -1]])


def test_runs_repeat_and_go_into_several_results():
    left, right = t(1, 2, 3).float()[None], t(7, 8).float()[None]
    call = {"left": left, "right": right, "choices": t(2, 7).int()}
    once, twice = interpret(SPEC.ops["windows"], call)
    assert once.tolist() == [[2, 3, 7, 8, 7]]
    assert twice.tolist() == [[2, 3, 2, 3, 7, 8, 7, 8, 7]]


@pytest.mark.kernels
@pytest.mark.parametrize("name", ["cheapest", "windows"])
def test_the_kernels_give_what_the_interpreter_gives(moves, name):
    for seed in range(12):
        call, expected = sample(SPEC.ops[name], seed, 20)
        assert_same(list(getattr(moves, name)(**call)), expected)


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.complex64])
@pytest.mark.parametrize("bands", [1, 3])
@pytest.mark.parametrize("used", [(0, 1), (1,)])
def test_a_row_gets_the_sum_over_the_places_that_it_went_to(moves, dtype, bands, used):
    choices, columns = torch.randint(100, (40,), dtype=torch.int32), torch.arange(1.0, 21)[None]
    origins = moves.windows(columns[:, :11], columns[:, 11:], choices)
    whole = torch.zeros(bands, 20, 3, dtype=dtype, requires_grad=True)
    results = moves.windows(whole[:, :11], whole[:, 11:], choices)
    expected = torch.zeros(bands, 21, 3, dtype=dtype)
    upstream = [torch.randint(-4, 5, results[n].shape).to(dtype) for n in used]
    for n, gradient in zip(used, upstream, strict=True):
        expected.index_add_(1, origins[n][0].long(), gradient)
    (found,) = torch.autograd.grad([results[n] for n in used], whole, upstream)
    assert_same(found, expected[:, 1:])


PLACES = {
    "right": lambda at: at,
    "all zeros": lambda at: at * 0,
    "shifted": lambda at: at + 1,
    "too early": lambda at: at // 2,
    "too late": lambda at: at + at // 8,
    "negative": lambda at: -at,
    "huge": lambda at: at << 50,
}


@pytest.mark.kernels
@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("spare", [0, 5])
@pytest.mark.parametrize("places", PLACES)
def test_the_given_places_of_runs_change_no_result(moves, threads, places, spare, count):
    threads(count)
    rows = torch.randn(50, 3)
    first, taken, room = (torch.randint(most, (4, 900)) for most in (41, 11, 11))
    at = PLACES[places](room.flatten().cumsum(0).view_as(room) - room)
    runs = torch.stack([first, taken, room, at], -1)
    picks = [
        start + k % length if length else 50
        for start, length, size, _ in runs.view(-1, 4).tolist()
        for k in range(size)
    ]
    expected = torch.cat([rows, torch.zeros(1, 3)])[picks + [50] * spare]
    assert_same(moves.placed(rows, runs, len(expected)), expected)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("segment(lengths, b)", "range(b, N)", "these loops give no segments to sort"),
        ("shape: [B, k, ...]", "shape: [N, ...]", "'chosen' has the wrong shape"),
        ("order: {dtype: int64", "order: {dtype: int32", "must have 'dtype: int64'"),
        ("like: left, shape: [R, C", "dtype: float32, shape: [R, C", "cannot take the rows of"),
        ("shape: [R, C, ...]", "shape: [A, C, ...]", "'once' and 'right' differ in shape"),
        ("source: [left, right]", "source: [left, left]", "is named twice"),
        ("source: [left, right]", "source: left", "needs several tensors"),
        ("result in 2", "result in 3", "the first loop has the wrong size"),
        ("item: side", "item: side\n          at: k", "one source and one result"),
        ("axis: 1", "axis: 2", "has no size number 2"),
    ],
)
def test_a_step_that_could_not_be_safe_is_refused(write, old, new, message):
    with pytest.raises(UserError, match=message):
        read_spec(write(FILE.read_text().replace(old, new)))


@pytest.mark.parametrize("broadcast", [False, True])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int32, torch.int64])
def test_runs_of_one_length_in_many_streams(ops, threads, dtype, broadcast):
    """Of every size of block, with each remainder, and then zeros."""
    threads(3)
    features, ads = 9, torch.randperm(150).tolist()
    parts = [torch.randint(1, 99, (features, 1 if broadcast else n), dtype=dtype) for n in ads]
    offsets = torch.tensor([0, *ads]).cumsum(0)
    found = ops.reorder_batched_ad_lengths(
        torch.cat([part.flatten() for part in parts]), offsets, sum(ads), broadcast, sum(ads) + 5
    )
    whole = [part.expand(features, n) for part, n in zip(parts, ads, strict=True)]
    assert_same(found, torch.cat([*whole, torch.zeros(features, 5, dtype=dtype)], 1).flatten())


@pytest.mark.parametrize("even", [0, 3, 6])
def test_streams_that_fall_out_of_step(ops, threads, even):
    """The first requests have bags of one length. A wrong offset is found there and after them."""
    threads(2)
    lengths = torch.randint(9, (6, 8, 2))  # by request, feature and ad
    lengths[:even] = 5
    ids = torch.arange(int(lengths.sum()))
    before, after = (
        torch.tensor([0, *own.flatten()]).cumsum(0) for own in (lengths, lengths.transpose(0, 1))
    )
    bags = ids.split(lengths.sum(2).flatten().tolist())
    expected = torch.cat([bags[request * 8 + t] for t in range(8) for request in range(6)])
    rest = (torch.arange(0, 13, 2), 12)
    assert_same(ops.reorder_batched_ad_indices(before, ids, after, *rest), expected)
    after[3 * 12 + 2 * 2] += 1
    with pytest.raises(RuntimeError, match="gives feature 3 of request 1"):
        ops.reorder_batched_ad_indices(before, ids, after, *rest)
