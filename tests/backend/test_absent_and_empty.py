"""Lists, tables, temporaries and results that are absent, empty or narrow."""

from pathlib import Path

import pytest
import torch

import jagforge
from jagforge.check import read_spec
from jagforge.testing import trials
from jagforge.testing.compare import Kernels
from support import DEVICE, OnDevice, assert_same, t

PATH = Path(__file__).with_name("absent_and_empty.yaml")
SPEC = read_spec(PATH)


@pytest.fixture(scope="module")
def package():
    return jagforge.load(PATH)


@pytest.fixture(scope="module")
def ops(package):
    return OnDevice(package)


def doubles(*values):
    return t(*values, dtype=torch.float64)


@pytest.mark.parametrize("op", SPEC.ops.values(), ids=SPEC.ops)
def test_random_calls(package, op):
    kernels = Kernels(package, DEVICE)
    for seed in range(8):
        valid = trials.valid_call(kernels, op, seed)
        trials.broken_calls(kernels, op, seed, 4, valid=valid)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int64])
def test_counts_have_the_width_of_their_tensor(ops, dtype):
    counts, grouped = ops.count_by_parity(t(1, 3, dtype=dtype), t(5, 2, 7, 9))
    assert_same([counts, grouped], [t(0, 1, 1, 2, dtype=dtype), t(2, 5, 7, 9)])
    counts, _ = ops.count_by_parity(torch.full((3000,), 3, dtype=dtype), t(1, 2, 3).repeat(3000))
    assert_same(counts, t(1, 2, dtype=dtype).repeat_interleave(3000))


def test_an_absent_list_is_not_read(ops):
    sources, rows = [doubles(1, 2, 3), doubles(4, 5)], [t(1, 0), t(0)]

    def taken(**optional):
        return [item.tolist() for item in ops.rebased_rows(sources, rows, **optional)]

    assert taken() == [[2, 1], [4]]
    assert taken(bases=[1, 0]) == [[3, 2], [4]]
    assert taken(more=[t(0), t(1)]) == [[2, 1], [5]]


def test_rows_of_a_list_go_into_one_tensor(ops):
    sources, rows = [torch.tensor([[1.0, 2.0]]), torch.tensor([[3.0], [4.0]])], [t(0), t(1, 0)]
    assert ops.stacked_rows(sources, rows).tolist() == [1, 2, 4, 3]
    with pytest.raises(RuntimeError, match=r"sources\[1\] has dtype float16, but must be float32"):
        ops.stacked_rows([sources[0], sources[1].half()], rows)


def test_a_search_of_an_empty_table(ops):
    assert ops.step_of(t(7)[:0], t(0, 9)).tolist() == [-1, -1]


def test_a_result_like_a_temporary(package, ops):
    assert ops.ends_of_halves(t(4, 7)).tolist() == [0, 2, 5]
    fake = package.ends_of_halves(t(4, 7).to("meta"))
    assert (fake.shape, fake.dtype) == ((3,), torch.int64)


def test_the_only_result_may_be_absent(ops):
    assert ops.rows_on_request(torch.tensor([1.0, 2.0]), t(1), False) is None
    assert ops.rows_on_request(torch.tensor([1.0, 2.0]), t(1), True).tolist() == [2]


def test_the_temporary_of_a_skipped_step_is_empty(ops):
    assert ops.copy_of_skipped(t(12, 34), True).tolist() == [2, 4]
    with pytest.raises(RuntimeError, match="digits has 0 "):
        ops.copy_of_skipped(t(12, 34), False)
    assert ops.digits_or_ones(t(12, 34), True).tolist() == [2, 4]
    assert ops.digits_or_ones(t(12, 34), False).tolist() == [1, 1]


@pytest.mark.parametrize(
    ("offsets", "expected"),
    [([1, 2], [0, 4, 0]), ([1 << 40, 1 << 40], [0, 0, 0]), ([1 << 40], [0, 0, 0])],
)
def test_zeros_around_the_segments_stay_inside(ops, offsets, expected):
    assert ops.doubled_in_segments(t(*offsets), doubles(1, 2, 3)).tolist() == expected
