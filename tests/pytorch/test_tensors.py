"""Tensors and calls as they really come: odd layouts, autocast, transforms, threads and workers."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from torch.utils.data import DataLoader

import jagforge_ops
from devtools import ROOT
from jagforge.check import read_spec
from jagforge.selection import only
from jagforge.testing.calls import changed, tensors_in
from jagforge.testing.compare import verdict
from jagforge.testing.gradients import differentiable_calls, trained
from jagforge.testing.trials import common_dtypes
from support import (
    HANG,
    SPEC,
    WRITTEN,
    assert_ran,
    assert_same,
    every_op,
    run_script,
    t,
    with_gradient,
)


@pytest.fixture
def call(shared_sample, op):
    """In float32, and with elements."""
    return shared_sample(op, 0, 6, common_dtypes(op), busy=True)[0]


@every_op
def test_expanded_data_and_autocast(kernels, op, call):
    call = changed(call, lambda x: x.new_ones(()).expand(x.shape) if x.is_floating_point() else x)
    with torch.autocast("cpu"):
        kernels.hold_to(op, call, verdict(op, call))


def test_an_error_names_the_op_that_was_called_when_it_keeps_values_for_its_gradient():
    assert "_keep__jagged_max" in SPEC.ops
    with pytest.raises(RuntimeError, match=r"^jagged_max: offsets"):
        jagforge_ops.jagged_max(torch.ones(2, 3, requires_grad=True), t(0, 5))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_narrow_table_takes_float32_weights_and_is_never_cast(dtype):
    table = torch.arange(8.0).view(4, 2).to(dtype).requires_grad_()
    weights = torch.tensor([1 + 2**-12, -1], requires_grad=True)  # which 16 bits would round to 1
    with torch.autocast("cpu"), torch.profiler.profile() as profile:
        pooled = jagforge_ops.gather_pool(table, t(1, 1), t(0, 2), weights)
    assert not any("copy" in event.name for event in profile.events())
    assert (pooled.dtype, pooled.tolist()) == (dtype, [[2 * 2**-12, 3 * 2**-12]])
    pooled.sum().backward()
    assert (weights.grad.dtype, weights.grad.tolist()) == (torch.float32, [5, 5])
    assert table.grad[1].tolist() == [2**-12] * 2


def test_the_same_tensor_twice_in_a_list_and_expanded_indices():
    table, picks = torch.rand(3, 2, requires_grad=True), t(1).expand(4)
    picked = jagforge_ops.group_index_select_dim0([table, table], [picks, picks])
    assert picked[0].data_ptr() != picked[1].data_ptr()
    assert torch.autograd.grad(sum(picked).sum(), table)[0].tolist() == [[0, 0], [8, 8], [0, 0]]


@every_op
def test_a_sparse_layout_or_a_second_device_is_refused(kernels, op, call):
    tensors = list(tensors_in(call))
    for odd in tensors:
        with pytest.raises(RuntimeError, match=rf"{op.name}(: .*strided layout|' .* 'SparseCPU')"):
            kernels.run(op, changed(call, lambda x, odd=odd: x.to_sparse() if x is odd else x))
        # Only index tensors may stay on the CPU beside meta ones.
        if any(
            x is not odd and x.dtype not in (torch.int32, torch.int64, torch.bool) for x in tensors
        ):
            with pytest.raises(
                RuntimeError, match=rf"^{op.name}: .*(not on one device|must be on the CPU)"
            ):
                kernels.run(op, changed(call, lambda x, odd=odd: x.to("meta") if x is odd else x))


def as_function(kernels, op):
    """Of one tensor of doubles, with a gradient that is not zero."""

    def function(call, leaf, x):
        results = kernels.run(op, changed(call, lambda old: x if old is leaf else old))
        return sum((r + 1).square().sum() for r in tensors_in(results) if r.is_floating_point())

    for call in (call for seed in range(20) for call in differentiable_calls(op, seed, 5)):
        for leaf in tensors_in([call[name] for name in trained(op)]):
            if leaf.dtype is torch.float64:
                own = partial(function, call, leaf)
                if own(leaf.clone().requires_grad_()).requires_grad and gradient(own, leaf).any():
                    return own, leaf
    raise AssertionError(f"no call of {op.name} has a gradient")


def gradient(function, at, **options):
    at = at if at.requires_grad else at.clone().requires_grad_()
    return torch.autograd.grad(function(at), at, materialize_grads=True, **options)[0]


@contextmanager
def unless_a_backward_has_none(op):
    """The one error that may take the place of a derivative."""
    lacking = [name for name, called in only(SPEC, [op.name]).ops.items() if not called.gradients]
    try:
        yield
    except RuntimeError as error:
        if not str(error).startswith(tuple(f"{name}: has no backward" for name in lacking)):
            raise


@with_gradient
def test_transforms_are_right_and_forward_mode_is_refused(kernels, op):
    function, x = as_function(kernels, op)
    for transform in (torch.func.grad, torch.func.jacrev):
        torch.testing.assert_close(transform(function)(x), gradient(function, x))
    torch.testing.assert_close(
        torch.vmap(function)(torch.stack([x, 2 * x])), torch.stack([function(x), function(2 * x)])
    )
    refusal = f"^{op.name}: has no forward-mode derivative"
    with pytest.raises(NotImplementedError, match=refusal):
        torch.func.jvp(function, (x,), (x,))
    with pytest.raises(NotImplementedError, match=refusal):
        torch.func.jacfwd(function)(x)


def compiles_its_second_derivative(op):
    return any(own.is_on_demand for own in only(SPEC, [op.name]).ops.values())


def test_no_released_op_needs_a_compiler_for_its_second_derivative():
    released = read_spec(ROOT / "tests/released/0.1.0/ops.yaml").ops
    public = [SPEC.ops[name] for name in released if released[name].public]
    assert [op.name for op in public if compiles_its_second_derivative(op)] == []


@pytest.mark.parametrize(
    "op",
    [
        pytest.param(
            op, id=op.name, marks=pytest.mark.slow if compiles_its_second_derivative(op) else ()
        )
        for op in WRITTEN
        if op.gradients
    ],
)
def test_a_second_derivative_is_right_or_names_the_op_that_lacks_it(kernels, op):
    function, x = as_function(kernels, op)
    at, step = x.clone().requires_grad_(), torch.randn_like(x)
    high, low = (gradient(function, x + by * step) for by in (1e-6, -1e-6))
    with unless_a_backward_has_none(op):
        found = torch.autograd.grad(gradient(function, at, create_graph=True), at, step)[0]
        assert (found - (high - low) / 2e-6).norm() <= 1e-5 * (found.norm() + high.norm())


def test_many_python_threads(kernels, threads, shared_sample):
    threads(2)
    calls = [(op, *shared_sample(op, seed, 300)) for op in WRITTEN for seed in range(2)]

    def work(start):
        for op, call, expected in calls[start:] + calls[:start]:
            kernels.hold_to(op, call, expected)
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
    options = {"num_workers": 2, "multiprocessing_context": start, "timeout": HANG}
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
        # The rows have no columns, but the kernel wants a score for each.
        keys = torch.empty(1 << 32, 0)
        with pytest.raises(torch.OutOfMemoryError, match="target_attention: out of memory"):
            ops.target_attention(keys[:1], keys, keys, ends << 32)
        assert ops.invert_permute(ends).tolist() == [0, 1]
    """
    assert_ran(run_script(script))
