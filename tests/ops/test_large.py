"""Past 2^31 elements, on one-byte data. Each test takes about 5 GB."""

import pytest
import torch

from support import t

pytestmark = [pytest.mark.slow, pytest.mark.kernels]

HALF = (1 << 30) + 5


@pytest.fixture
def data():
    values = torch.zeros(2 * HALF, dtype=torch.uint8)
    values[[0, HALF - 1, HALF, -1]] = t(1, 2, 3, 4, dtype=torch.uint8)
    return values


def ends_of(result):
    assert result.numel() == 2 * HALF
    assert int(result.count_nonzero()) == 4
    return result.view(-1)[[0, HALF - 1, HALF, -1]].tolist()


def test_segments_with_int32_lengths(ops, data):
    lengths = t(HALF, HALF, dtype=torch.int32)
    assert ends_of(ops.permute_1D_sparse_data(t(1, 0), lengths, data)[1]) == [3, 4, 1, 2]
    assert ends_of(ops.jagged_2d_to_dense(data, t(0, HALF, 2 * HALF), HALF)) == [1, 2, 3, 4]


def test_rows(ops, data):
    picked = ops.batch_index_select_dim0(data, t(1, 0, dtype=torch.int32), [2], [2], [HALF])
    assert ends_of(picked) == [3, 4, 1, 2]
    assert ops.group_index_select_dim0([data], [t(2 * HALF - 1)])[0].tolist() == [4]


def test_sums(ops, data):
    assert ops.segment_sum_csr(HALF, t(0, 1, 2, dtype=torch.int32), data).tolist() == [3, 7]
    assert ops.asynchronous_inclusive_cumsum(data)[[0, HALF, -2, -1]].tolist() == [1, 6, 6, 10]
