"""Tensors and calls as they really come: odd layouts, autocast, transforms, threads and workers."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader

import jagforge_ops
from jagforge.testing.compare import rounds_in, tensors_in, verdict
from jagforge.testing.samples import sample
from jagforge.testing.trials import common_dtypes
from support import SPEC, assert_ran, assert_same, every_op, run_script, t

with_gradient = pytest.mark.parametrize(
    "op", [op for op in SPEC.ops.values() if op.gradients], ids=lambda op: op.name
)


def busy_call(op):
    """A float32 call whose results, and whose first tensor with a gradient, have elements."""
    for seed in range(200):
        call, results = sample(op, seed, 6, common_dtypes(op))
        inputs = list(tensors_in(call[op.gradients[0].argument] if op.gradients else call))
        if inputs and inputs[0].numel() and all(result.numel() for result in tensors_in(results)):
            return call, results
    raise AssertionError(op.name)


def changed(call, change):
    return {
        name: [change(x) if torch.is_tensor(x) else x for x in value]
        if isinstance(value, list)
        else change(value)
        if torch.is_tensor(value)
        else value
        for name, value in call.items()
    }


@every_op
def test_expanded_data_and_autocast(kernels, op):
    call = changed(
        busy_call(op)[0], lambda x: x.new_ones(()).expand(x.shape) if x.is_floating_point() else x
    )
    with torch.autocast("cpu"):
        kernels.hold_to(op, call, verdict(op, call))


def test_the_same_tensor_twice_in_a_list_and_expanded_indices():
    table, picks = torch.rand(3, 2, requires_grad=True), t(1).expand(4)
    picked = jagforge_ops.group_index_select_dim0([table, table], [picks, picks])
    assert picked[0].data_ptr() != picked[1].data_ptr()
    assert torch.autograd.grad(sum(picked).sum(), table)[0].tolist() == [[0, 0], [8, 8], [0, 0]]


@every_op
def test_a_sparse_layout_or_a_second_device_is_refused(kernels, op):
    call = busy_call(op)[0]
    tensors = list(tensors_in(call))
    for odd in tensors:
        with pytest.raises(RuntimeError, match=r"(?i)sparse|strided layout"):
            kernels.run(op, changed(call, lambda x, odd=odd: x.to_sparse() if x is odd else x))
        # Only index tensors may stay on the CPU beside meta ones.
        if any(
            x is not odd and x.dtype not in (torch.int32, torch.int64, torch.bool) for x in tensors
        ):
            with pytest.raises(RuntimeError, match=r"not on one device|must be on the CPU"):
                kernels.run(op, changed(call, lambda x, odd=odd: x.to("meta") if x is odd else x))


def as_function(kernels, op):
    call = busy_call(op)[0]
    leaf = next(tensors_in(call[op.gradients[0].argument]))

    def function(x):
        results = kernels.run(op, changed(call, lambda old: x if old is leaf else old))
        return (
            torch.cat([r.flatten() for r in tensors_in(results) if r.is_floating_point()])
            .square()
            .sum()
        )

    return function, leaf


def right_or_refused(compute, expected):
    try:
        found = compute()
    except RuntimeError as error:
        assert "INTERNAL ASSERT" not in str(error)
    else:
        torch.testing.assert_close(found, expected)


@with_gradient
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_transforms_and_second_derivatives_are_right_or_refused(kernels, op):
    function, x = as_function(kernels, op)
    ones = torch.ones_like(x)

    def gradient(at, **options):
        at = at if at.requires_grad else at.clone().requires_grad_()
        return torch.autograd.grad(function(at), at, **options)[0]

    def second():
        at = x.clone().requires_grad_()
        return torch.autograd.grad(gradient(at, create_graph=True), at, ones)[0]

    right_or_refused(lambda: torch.func.grad(function)(x), gradient(x))
    right_or_refused(lambda: torch.func.jacrev(function)(x), gradient(x))
    right_or_refused(lambda: torch.func.jvp(function, (x,), (ones,))[1], gradient(x).sum())
    right_or_refused(lambda: torch.func.jacfwd(function)(x), gradient(x))
    right_or_refused(
        lambda: torch.vmap(function)(torch.stack([x, 2 * x])),
        torch.stack([function(x), function(2 * x)]),
    )
    # The ops are linear in their data, so the function is quadratic and the difference exact.
    expected = gradient(ones) - gradient(0 * ones)
    right_or_refused(second, expected)


def test_many_python_threads(kernels, threads):
    threads(2)
    calls = [(op, *sample(op, seed, 300)) for op in SPEC.ops.values() for seed in range(2)]

    def work(start):
        for op, call, expected in calls[start:] + calls[:start]:
            assert_same(kernels.run(op, call), expected, rounds_in(op))
            with pytest.raises(RuntimeError, match=rf"permute\[1\] is {start + 2},"):
                jagforge_ops.invert_permute(t(0, start + 2))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(0, 64, 8)))


def inverted(orders):
    return jagforge_ops.invert_permute(orders[0])


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_dataloader_workers(threads, start):
    threads(2)
    orders = [torch.randperm(5000) for _ in range(4)]
    expected = [inverted([order]) for order in orders]  # so the parent's thread pool has run
    options = {"num_workers": 2, "multiprocessing_context": start, "timeout": 300}
    assert_same(list(DataLoader(orders, collate_fn=inverted, **options)), expected)


def test_a_request_that_cannot_be_allocated_is_refused_under_a_cap():
    script = """
        import resource, pytest, torch, jagforge_ops as ops
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (1 << 30),) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
        one, ends = torch.tensor([1]), torch.tensor([0, 1])
        for size in (1 << 40, 1 << 62):
            for call in (
                lambda: ops.block_bucketize_sparse_features(one, one, False, False, one, size),
                lambda: ops.lengths_range(one * size),
                lambda: ops.offsets_range(ends, size),
                lambda: ops.jagged_to_padded_dense(one, [ends, ends], [size, 2]),
                lambda: ops.invert_permute(one.expand(size // 8)),
            ):
                with pytest.raises(RuntimeError, match="out of memory|overflows 64 bits"):
                    call()
        assert ops.invert_permute(ends).tolist() == [0, 1]
    """
    assert_ran(run_script(script))
