"""A filter notes a bit for each row, and gives what a mask would."""

from pathlib import Path

import pytest
import torch

from jagforge.check import read_spec
from jagforge.extension import load_spec
from jagforge.passes import lowered
from support import OnDevice, assert_same

PATH = Path(__file__).with_name("filters.yaml")
SPEC = read_spec(PATH)


@pytest.fixture(scope="module")
def filters():
    return OnDevice(load_spec(SPEC))


@pytest.mark.parametrize("name", ["count_first", "count_last"])
def test_only_the_marks_and_the_copy_pass_over_the_rows(name):
    steps = lowered(SPEC.ops[name]).steps
    assert {step.sink.schedule for step in steps} == {"scan", "mark", "map", "copy_marked"}
    assert not any(expr.has_loop for step in steps for expr in step.body)


@pytest.mark.kernels
@pytest.mark.parametrize("count", [0, 1, 63, 64, 65, 128, 2500])
@pytest.mark.parametrize(
    ("dtype", "row"),
    [(torch.int64, ()), (torch.int32, ()), (torch.uint8, (3,)), (torch.float32, (2, 4))],
)
def test_against_a_mask(filters, threads, count, dtype, row):
    threads(3)
    rows = (torch.rand(count, *row) * 250).to(dtype)
    offsets = torch.tensor([0, 0, count // 3, count // 3, max(count - 1, 0), count])
    for share in (0, 0.01, 0.5, 0.97, 1):
        keep = torch.rand(count) < share
        counts = torch.cat([torch.zeros(1).long(), keep.cumsum(0)])[offsets].diff()
        for op in (filters.count_first, filters.count_last):
            assert_same(op(offsets.diff(), keep, rows), (counts, rows[keep]))


@pytest.mark.kernels
def test_the_first_failure_is_reported(filters):
    ids, keep, rows = torch.zeros(200).long(), torch.tensor([True]), torch.rand(200, 2)
    with pytest.raises(RuntimeError, match="the sum of the chosen lengths is 200, but"):
        filters.checked(ids, keep, rows, None, 199)
    ids[[150, 199]] = 1
    with pytest.raises(RuntimeError, match=r"ids\[150\] is 1, but keep has 1"):
        filters.checked(ids, keep, rows, None, 199)
    with pytest.raises(RuntimeError, match="a segment of 1 starts at 70, but rows has 70"):
        filters.checked(ids, keep, rows[:70], None, 199)
