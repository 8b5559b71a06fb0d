"""What the tables would ask of a GPU, as the emulator counts it."""

import pytest
import torch

from jagforge.emulator import costs
from table_calls import tables

pytestmark = pytest.mark.emulated

BAGS, IDS_IN_A_BAG = 2000, 3


@pytest.mark.parametrize(
    ("pooling", "sizes"), [("sum", None), ("sum", [[500, 1500], [2000, 0]]), (None, None)]
)
@pytest.mark.parametrize("distinct", [1, 100_000])
def test_no_thread_is_left_with_a_whole_feature_or_a_hot_row(pooling, sizes, distinct):
    module = tables([(100_000, 64), (100_000, 32 if pooling else 64)], pooling=pooling)
    ids, offsets = torch.randint(distinct, (2 * BAGS * IDS_IN_A_BAG,)), torch.arange(2 * BAGS + 1)
    found = costs(lambda: module(ids, offsets * IDS_IN_A_BAG, None, sizes).sum().backward())
    assert max(cost.busiest for cost in found) < 500
