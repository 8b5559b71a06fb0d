"""What the CUDA kernels promise besides results: launches, waits, contexts, streams, graphs."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch._inductor.config

import jagforge_ops
from jagforge import emulator
from jagforge.testing.compare import moved, tensors_in
from jagforge.testing.samples import sample
from support import (
    DEVICE,
    EMULATED,
    SPEC,
    WRITTEN,
    assert_ran,
    assert_same,
    for_each,
    run_script,
    t,
)

OPS = torch.ops.jagforge
BAGS, TOTAL = 3000, 6000


def jagged():
    return torch.randperm(BAGS), torch.full((BAGS,), 2), torch.arange(TOTAL)


def groups(count):
    return [torch.rand(5, 4)] * count, [torch.randint(5, (40,))] * count


def batch(count):
    return torch.rand(20 * count), torch.randint(5, (5 * count,)), *([n] * count for n in (5, 5, 4))


def sharding():
    return (*jagged()[1:], True, True, t(500, 700), 8, torch.rand(TOTAL))


def offsets():
    return torch.arange(BAGS + 1) * 2


def features():
    return torch.randperm(30), torch.full((30, 100), 2), torch.arange(TOTAL)


def flat_features():
    return torch.randperm(30), *jagged()[1:], 100, None, TOTAL


def floats():
    return [torch.rand(TOTAL)]


def host_batch():
    return *batch(64)[:2], *(torch.tensor(sizes, device="cpu") for sizes in batch(64)[2:])


def columns():
    starts, order = torch.arange(9) * 4, torch.randperm(8)
    return torch.rand(500, 32), starts, order, starts, order.argsort()


# The op, its arguments, its launches (with all that a sort issues), and its waits.
COSTS = {
    "permute, size given": ("permute_1D_sparse_data", lambda: (*jagged(), None, TOTAL), 4, 0),
    "permute, size found": ("permute_1D_sparse_data", jagged, 4, 1),
    "permute, few segments": ("permute_1D_sparse_data", lambda: (t(0), t(1), t(5), None, 1), 4, 0),
    "permute back": ("permute_1D_sparse_data", lambda: (*jagged(), None, TOTAL, True), 7, 0),
    "invert": ("invert_permute", lambda: jagged()[:1], 3, 0),
    "bucketize": ("block_bucketize_sparse_features", sharding, 8, 0),
    "bucketize for inference": ("block_bucketize_sparse_features_inference", sharding, 8, 0),
    "8 groups": ("group_index_select_dim0", lambda: groups(8), 3, 0),
    "200 groups": ("group_index_select_dim0", lambda: groups(200), 3, 0),
    "1,000 groups": ("group_index_select_dim0", lambda: groups(1000), 7, 0),
    "2-D permute": ("permute_2D_sparse_data", lambda: (*features(), None, TOTAL), 6, 0),
    "2-D permute, flat": ("permute_2D_sparse_data_input1D", flat_features, 6, 0),
    "bags of each key": (
        "keyed_jagged_index_select_dim1",
        lambda: (*floats(), jagged()[1], offsets(), torch.randperm(100), 100, None, TOTAL),
        4,
        0,
    ),
    "columns": ("permute_pooled_embs_auto_grad", columns, 5, 0),
    "expand": (
        "expand_into_jagged_permute",
        lambda: (jagged()[0], offsets(), offsets(), TOTAL),
        5,
        0,
    ),
    "bucketize rows": (
        "block_bucketize_sparse_features_2d_weights",
        lambda: (*sharding()[:-1], torch.rand(TOTAL, 3), 3),
        8,
        0,
    ),
    "rebuild": (
        "populate_bucketized_permute",
        lambda: (jagged()[1], torch.ones(TOTAL).long(), torch.arange(TOTAL) % 2),
        8,
        0,
    ),
    **{name: (name, floats, 3, 0) for name in (op.name for op in WRITTEN) if "cumsum" in name},
    "segment sums": ("segment_sum_csr", lambda: (1, offsets(), *floats()), 5, 0),
    "range of offsets": ("offsets_range", lambda: (offsets(), TOTAL), 4, 0),
    "range, size given": ("lengths_range", lambda: (jagged()[1], [TOTAL]), 4, 0),
    "range, size found": ("lengths_range", lambda: jagged()[1:2], 4, 1),
    "pad": (
        "jagged_to_padded_dense",
        lambda: (*floats(), [t(0, 9, BAGS), offsets()], [2000, 3]),
        5,
        0,
    ),
    "pad one level": ("jagged_2d_to_dense", lambda: (*floats(), offsets(), 3), 3, 0),
    "tables in tensors": ("batch_index_select_dim0_tensor", host_batch, 3, 0),
    "64 tables": ("batch_index_select_dim0", lambda: batch(64), 3, 0),
}


def on_gpu(name, arguments):
    declared = SPEC.ops[name].args
    return [v if a.on_host else moved(v, "cuda") for a, v in zip(declared, arguments, strict=False)]


def deferred(**more):
    return emulator.settings(defer_errors=True, **more) if EMULATED else nullcontext()


@pytest.mark.emulated
@pytest.mark.parametrize("case", COSTS)
def test_launches_and_waits(case):
    name, make, launches, waits = COSTS[case]
    with deferred() as counted:
        getattr(OPS, name)(*make())
        assert (counted.launches, counted.waits) == (launches, waits)


# A call, and the launches of a backward op that is written by hand with the same patterns.
BY_HAND = {
    "permute, size given": 17,
    "2-D permute": 17,
    "2-D permute, flat": 17,
    "bags of each key": 17,
    "bucketize": 3,  # a gather, without a second partition
    "8 groups": 8,
    "64 tables": 8,
    "tables in tensors": 8,
    "asynchronous_complete_cumsum": 3,
    "segment sums": 5,
    "pad": 5,
    "pad one level": 5,
}


def backward_of(case):
    name, make, *_ = COSTS[case]
    call = list(make())
    if "permute" in case:
        call[2] = call[2].float()
    leaves = [x.requires_grad_() for x in tensors_in(call) if x.is_floating_point()]
    results = [x for x in tensors_in(getattr(OPS, name)(*call)) if x.requires_grad]
    weights = [*map(torch.ones_like, results)]
    return lambda: torch.autograd.grad(results, leaves, weights, retain_graph=True)


@pytest.mark.emulated
@pytest.mark.parametrize("case", BY_HAND)
def test_a_derived_gradient_takes_no_more_launches_than_one_by_hand_and_can_be_captured(case):
    backward = backward_of(case)
    with deferred(capturing=True) as counted:
        backward()
        assert 0 < counted.launches <= BY_HAND[case]
        assert counted.waits == 0


@pytest.mark.emulated
@for_each(op for op in WRITTEN if all(op.name != name for name, *_ in COSTS.values()))
def test_any_other_op_waits_only_for_the_sizes_that_it_finds(op):
    call = sample(op, 0, 200, busy=True)[0]
    with deferred() as counted:
        getattr(OPS, op.name)(**call)
        assert counted.waits <= len(op.totals)


@pytest.mark.emulated
@pytest.mark.parametrize("case", COSTS)
def test_a_call_can_be_captured_unless_it_waits(case):
    name, make, _, waits = COSTS[case]
    refused = pytest.raises(RuntimeError, match="cannot be captured") if waits else nullcontext()
    with deferred(capturing=True) as counted, refused:
        getattr(OPS, name)(*make())
    assert counted.waits == 0


@pytest.mark.parametrize(
    ("name", "tagged"),
    [
        ("batch_index_select_dim0_tensor", True),  # it reads tensors on the host
        ("_backward__batch_index_select_dim0_tensor", True),
        ("masked_select_jagged_1d", True),  # it always waits
        ("permute_1D_sparse_data", False),  # a call that waits has a symbolic size
        ("jagged_sum", False),
    ],
)
def test_inductor_is_told_which_ops_a_graph_cannot_replay(name, tagged):
    op = getattr(OPS, name).default
    listed = op.name() in torch._inductor.config.custom_should_partition_ops
    assert (torch.Tag.cudagraph_unsafe in op.tags or listed) == tagged
    assert not listed or torch.__version__ < "2.12.0.dev"


def test_an_op_that_lacks_its_tag_is_named_to_inductor_in_every_thread(monkeypatch):
    config, setting = torch._inductor.config, "custom_should_partition_ops"
    monkeypatch.setattr(config._config[setting], "default", [])
    with config.patch({setting: ["other::op"]}), ThreadPoolExecutor(1) as pool:
        jagforge_ops._compile_cache.keep_out_of_cuda_graphs([OPS.jagged_sum.default])
        assert getattr(config, setting) == ["other::op", "jagforge::jagged_sum"]
        assert "jagforge::jagged_sum" in pool.submit(getattr, config, setting).result()


@pytest.mark.emulated
def test_a_partition_sorts_no_unwritten_memory_after_a_failure():
    """The emulator's sort refuses that. With so many buckets, a partition sorts."""
    lengths, ids = t(2, 9), torch.arange(4)
    with pytest.raises(RuntimeError, match="lengths"):
        OPS.block_bucketize_sparse_features(lengths, ids, False, False, t(5), 3000)


@pytest.mark.emulated
def test_the_current_context_is_left_to_torch():
    with deferred() as counted:
        OPS.invert_permute(t(1, 0))
        jagforge_ops.check_errors()
        assert (counted.waits, counted.device_switches) == (1, 0)


@pytest.mark.emulated
def test_a_driver_that_takes_only_4_kib_of_parameters():
    tables, indices = groups(600)
    with deferred(old_driver=True):
        picked = OPS.group_index_select_dim0(tables, indices)
        jagforge_ops.check_errors()
    assert_same(picked, [tables[0][indices[0]]] * 600)


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("case", "block", "least"),
    [
        ("permute, size found", nullcontext, 6),
        ("permute, size found", jagforge_ops.checked, 6),
        ("8 groups", nullcontext, 5),  # only in a block does it ask whether it is being captured
        ("8 groups", jagforge_ops.checked, 6),
    ],
)
def test_a_failed_call_of_the_runtime_does_not_fail_the_next_op(case, block, least):
    name, make, *_ = COSTS[case]
    op, arguments = (backward_of(case), ()) if case in BY_HAND else (getattr(OPS, name), make())
    expected = op(*arguments)

    def run():
        with block():
            op(*arguments)
        jagforge_ops.check_errors()

    with deferred():  # the first such call also allocates for the op's failures
        run()
    with deferred(failing_call=1000) as controls:
        run()
        calls = 1000 - controls.failing_call
    assert calls >= least
    for call in range(1, calls + 1):
        with deferred(failing_call=call), pytest.raises(RuntimeError, match="was to fail"):
            run()
        assert_same(op(*arguments), expected)


def largest_allocation():
    order = t(1, 0)
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profiler:
        OPS.invert_permute(order)
    return max(event.nbytes() for event in profiler.profiler.kineto_results.events())


@pytest.mark.emulated
def test_no_slab_hides_an_overrun_from_a_memory_checker():
    assert largest_allocation() >= 256 << 10
    script = "import test_cuda_contract as t; assert 0 < t.largest_allocation() < 256"
    assert_ran(run_script(script, cwd=Path(__file__).parent, PYTORCH_NO_CUDA_MEMORY_CACHING="1"))


@pytest.mark.kernels
def test_a_result_that_does_not_fit_raises_torchs_own_error(ops):
    with pytest.raises(torch.OutOfMemoryError, match=f"^jagged_2d_to_dense: .* {1 << 57} bytes"):
        ops.jagged_2d_to_dense(torch.rand(2, 1), t(0, 2), 1 << 55)


@pytest.mark.cuda
def test_every_result_of_a_long_list_is_zeros_after_a_failure():
    tables, indices = moved(groups(2100), DEVICE)
    failure = pytest.raises(RuntimeError, match=r"indices_group\[2099\]\[0\]")
    with deferred(), failure, jagforge_ops.checked():
        picked = OPS.group_index_select_dim0(tables, [*indices[:-1], indices[0] + 5])
    assert not torch.cat(picked).any()


@pytest.mark.gpu
@pytest.mark.parametrize("case", COSTS)
def test_another_stream(case):
    name, make, *_ = COSTS[case]
    arguments, stream = make(), torch.cuda.Stream()
    placed = on_gpu(name, arguments)
    inputs = [tensor for tensor in tensors_in(placed) if tensor.is_cuda]
    late = [tensor.clone() for tensor in inputs]
    torch.cuda.synchronize()
    # Loading a kernel may wait for all streams, which would hide a wrong one. So all run first.
    with torch.cuda.stream(stream):
        torch.cuda._sleep(1)
        torch._foreach_copy_(inputs, late)
        getattr(OPS, name)(*placed)
    jagforge_ops.check_errors()
    for tensor in inputs:
        tensor.fill_(-1)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(20_000_000)  # a kernel on any other stream would see the -1s
        torch._foreach_copy_(inputs, late)
        results = getattr(OPS, name)(*placed)
    jagforge_ops.check_errors()
    assert_same(results, getattr(OPS, name)(*arguments), rounds=True)


@pytest.mark.gpu
@pytest.mark.parametrize("case", COSTS)
def test_graph_capture(case):
    name, make, _, waits = COSTS[case]
    op, placed, graph = getattr(OPS, name), on_gpu(name, make()), torch.cuda.CUDAGraph()
    refused = pytest.raises(RuntimeError, match="cannot be captured") if waits else nullcontext()
    with refused, torch.cuda.graph(graph):
        results = op(*placed)
    for _ in range(0 if waits else 2):
        arguments = make()
        for old, new in zip(tensors_in(placed), tensors_in(arguments), strict=True):
            old.copy_(new)
        graph.replay()
        jagforge_ops.check_errors()
        assert_same(results, op(*arguments), rounds=True)


@pytest.mark.gpu
def test_the_first_call_of_a_process_can_be_captured():
    script = """
        import torch, jagforge_ops as ops

        order, graph = torch.tensor([1, 2, 0], device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            inverse = ops.invert_permute(order)
        graph.replay()
        ops.check_errors()
        assert inverse.tolist() == [2, 0, 1]
    """
    assert_ran(run_script(script))


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_training_under_torch_compile(mode):
    def step(function, *arguments):
        order, lengths, values = arguments
        values = values.detach().requires_grad_()
        result = function(order, lengths, values)
        return [result.clone(), torch.autograd.grad(result.sum(), values)[0].clone()]

    def model(order, lengths, values):
        return OPS.permute_1D_sparse_data(order, lengths, values + 1, None, TOTAL)[1] ** 2

    compiled = torch.compile(model, mode=mode, fullgraph=True)
    for _ in range(4):  # the graphs are recorded in the second step, and replayed after it
        arguments = (*jagged()[:2], *floats())
        found = step(compiled, *moved(arguments, "cuda"))
        assert_same(found, step(model, *arguments), rounds=True)


@pytest.mark.gpu
def test_tensors_on_two_devices_are_refused():
    call = sample(SPEC.ops["permute_1D_sparse_data"], 1)[0]
    with pytest.raises(RuntimeError, match="lengths must be on a CUDA device"):
        OPS.permute_1D_sparse_data(**moved(call, "cuda") | {"lengths": call["lengths"]})


@pytest.mark.emulated
def test_a_long_list_after_a_short_one_gets_a_buffer_of_its_own():
    values, offsets = [torch.rand(2, 1)] * 600, [t(0, 2)] * 600
    assert_same(OPS.jagged_concat(values, offsets)[0], torch.cat(values))
