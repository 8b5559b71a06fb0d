"""What each schedule would cost a GPU, by the emulator's counts, on even and on skewed input."""

from functools import partial

import pytest
import torch

from benchmarks import workloads
from benchmarks.row_workloads import ROWS, Batch
from benchmarks.workloads import log_normal, uniform
from jagforge.emulator import costs
from support import assert_same, t

pytestmark = pytest.mark.emulated

OPS = torch.ops.jagforge
LENGTHS = {"even": lambda count: uniform(count, 20), "skewed": lambda n: log_normal(n, 10, 2)}
any_skew = pytest.mark.parametrize("skew", LENGTHS)


def counted(call):
    found = costs(lambda: call.run(OPS))
    if call.plain:
        assert_same(call.run(OPS), call.plain())
    return found


def operations(found):
    return sum(cost.operations for cost in found)


def loads(found):
    return sum(cost.loads.lanes for cost in found)


def named(found, name):
    (cost,) = (cost for cost in found if cost.name == name)
    return cost


def backward(results, leaves):
    return costs(partial(torch.autograd.grad, results, leaves, [*map(torch.rand_like, results)]))


def test_the_counts_of_a_plain_kernel():
    """Each of 1,024 threads loads the call's status and an int32, and has an atomic and a store."""
    cost = named(costs(lambda: OPS.invert_permute(torch.arange(1024).int())), "scatter")
    assert (cost.blocks, cost.threads, cost.busiest) == (4, 1024, 2)
    assert (cost.loads.lanes, cost.loads.requests, cost.loads.sectors) == (2048, 64, 32 * (1 + 4))
    assert (cost.stores.lanes, cost.stores.requests, cost.stores.sectors) == (
        2048,
        64,
        32 * (8 + 4),
    )


def test_a_radix_sort_counts_as_cub_issues_it():
    table = torch.rand(100_000, 1, requires_grad=True)  # 17 bits
    picked = OPS.group_index_select_dim0([table], [torch.randint(len(table), (5000,))])
    assert named(backward(picked, [table]), "CUB's sort").operations == 10


def test_a_permute_of_short_bags():
    found = counted(workloads.permute(torch.full((103_000,), 2), sized=True))
    assert operations(found) == 4
    assert named(found, "segment_copy").loads.lanes <= 3.5 * 206_000
    assert loads(found) <= 7 * 206_000
    assert all(cost.blocks >= 132 for cost in found if cost.name != "prepare")


@any_skew
@pytest.mark.parametrize("mean", [2, 32])
def test_a_permute_stores_with_whole_warps(skew, mean):
    lengths = LENGTHS[skew](4000) * mean // 9
    copy = named(counted(workloads.permute(lengths, ids=torch.int32, sized=True)), "segment_copy")
    assert copy.stores.active_lanes >= 28 and copy.stores.sectors_each <= 16
    assert copy.loads.lanes <= 5 * lengths.sum() and copy.imbalance <= 4


def test_an_inverse():
    found = counted(workloads.invert(50_000))
    assert operations(found) == 3 and loads(found) <= 2.1 * 50_000


@any_skew
def test_bucketize(skew):
    lengths = LENGTHS[skew](26 * 256)
    found = counted(workloads.bucketize(26, lengths, 8))
    assert operations(found) == 8 and loads(found) <= 6 * lengths.sum()
    assert all(named(found, name).imbalance <= 4 for name in ("count_buckets", "place_elements"))


@pytest.mark.parametrize(
    "lengths", [partial(uniform, 10_000, 20), partial(log_normal, 256, 2048, 2)]
)
def test_the_backward_of_a_permute(lengths):
    lengths = lengths()
    values = torch.rand(int(lengths.sum()), requires_grad=True)
    permuted = OPS.permute_1D_sparse_data(torch.randperm(len(lengths)), lengths, values)[1]
    found = backward([permuted], [values])
    assert loads(found) <= 5 * len(values) and named(found, "sum_units").imbalance <= 4


@pytest.mark.parametrize("rows", [1024, 3])
def test_the_backward_of_a_group_select(rows):
    tables = [torch.rand(1024, 4, requires_grad=True) for _ in range(8)]
    picked = OPS.group_index_select_dim0(tables, [torch.randint(rows, (1024,)) for _ in tables])
    found = backward(picked, tables)
    assert operations(found) == 8 and max(cost.busiest for cost in found) <= 200


@pytest.mark.parametrize("groups", [3, 20, 40, 150, 300])
def test_an_upload_sends_at_most_twice_its_bytes(groups):
    tables = [torch.rand(5, 4)] * groups
    cost = costs(lambda: OPS.group_index_select_dim0(tables, [torch.tensor([1])] * groups))[0]
    used = cost.stores.lanes * 8
    assert cost.name == "prepare" and used / 2 <= cost.parameter_bytes <= 2 * used
    assert cost.blocks * 256 * 8 >= used - 100  # each thread takes one word, and one the status


# Loads for each 16 bytes of a row, with all that it takes to find them: in even bags, and with one
# giant bag. That is cut into phases, each of which computes a row's score again.
ROW_LOADS = {
    "jagged_sum": (1.3, 1.3),
    "gather_pool": (2.3, 2.3),
    "jagged_softmax": (3.4, 3.7),
    "target_attention": (2.7, 7.5),
}


def row_call(name, **batch):
    workload = next(workload for workload in ROWS if workload.op == name)
    return workload.arguments(Batch(64, shrink=100, **batch))


@pytest.mark.parametrize("one_giant", [False, True])
@pytest.mark.parametrize("name", ROW_LOADS)
def test_a_kernel_on_rows(name, one_giant):
    arguments = row_call(name, one_giant=one_giant)
    rows = int(next(x for x in arguments[1:] if x.dim() == 1 and len(x) in (4, 65))[-1])
    found = [c for c in costs(lambda: getattr(OPS, name)(*arguments)) if c.name.endswith("rows")]
    of_margins = 2 * found[-1].threads * (name == "jagged_softmax")  # the first and last offset
    assert loads(found) - of_margins <= ROW_LOADS[name][one_giant] * 16 * rows
    assert max(found, key=lambda cost: cost.loads.lanes).loads.active_lanes >= 28
    assert max(cost.busiest for cost in found) <= 400


@pytest.mark.parametrize("one_giant", [False, True])
@pytest.mark.parametrize("name", ROW_LOADS)
def test_the_launches_of_an_op_on_rows(name, one_giant):
    arguments = row_call(name, one_giant=one_giant)
    found = costs(lambda: getattr(OPS, name)(*arguments))
    assert operations(found) == 4
    assert named(found, "rows").threads == 64 * named(found, "rows").blocks


def test_a_list_that_several_steps_read_is_sent_once():
    arguments = row_call("jagged_dense_elementwise_add")
    found = costs(lambda: OPS.jagged_dense_elementwise_add(*arguments))
    assert [cost.name for cost in found].count("prepare") <= 2


def test_a_launch_that_may_be_idle_is_one_wave():
    """Of an H100's 132 multiprocessors. The rows of no bag are cleared, and no bag is cut."""
    values, offsets = torch.empty(1 << 21, 4), torch.arange(9)
    found = costs(lambda: OPS.jagged_softmax(values, offsets, 9))
    phases = named(found, "general_rows")
    assert phases.blocks <= 132 * 8 and phases.busiest == 4 and phases.stores.lanes == (1 << 21) - 8


def test_the_backward_of_a_pooled_lookup():
    table, *others = row_call("gather_pool")
    found = backward([OPS.gather_pool(table.requires_grad_(), *others)], [table])
    assert operations(found) == 14


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_backward_of_a_concatenation_moves_16_bytes(dtype):
    offsets = [torch.cat([t(0), uniform(200, 20).cumsum(0)]) for _ in range(2)]
    parts = [torch.rand(int(own[-1]), 64).to(dtype).requires_grad_() for own in offsets]
    found = named(backward(OPS.jagged_concat(parts, offsets)[:1], parts), "unpack_runs")
    items = sum(part.nbytes for part in parts) // 16
    assert found.stores.lanes == items and found.loads.lanes <= 7 * items
