"""The ops against plain PyTorch, which catches a mistake in the YAML itself."""

import pytest
import torch

import formulas
from devtools.cover import kernels_of
from jagforge.reference.user_code import reference_of
from jagforge.testing.calls import changed, tensors_in
from jagforge.testing.compare import disagreement, listed, moved
from jagforge.testing.references import outcomes_of
from support import DEVICE, ON_CUDA, SPEC, assert_same

pytestmark = pytest.mark.kernels

PUBLIC = [op for op in SPEC.ops.values() if op.public]
DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16]


def plain(op):
    return reference_of(SPEC, op) if op.reference else getattr(formulas, op.name)


def drawn(shared_sample, op, seed):
    """In float32. Every fourth call is large."""
    data = {tensor.name: torch.float32 for tensor in op.tensor_args if len(tensor.dtypes) > 2}
    return shared_sample(op, seed, 12 if seed % 4 else 200, data)[0]


@pytest.mark.parametrize("op", PUBLIC, ids=lambda op: op.name)
def test_results(ops, kernels, shared_sample, op):
    for seed in range(80):
        call = drawn(shared_sample, op, seed)
        if op.mutables:
            ours, theirs = kernels.run(op, moved(call, DEVICE)), outcomes_of(op, plain(op), call)
            assert_same(moved(ours, "cpu"), theirs[not op.results :])
            continue
        ours, theirs = (function(**call) for function in (getattr(ops, op.name), plain(op)))
        if not any(step.sink.rounds for step in op.steps):
            assert_same(ours, theirs)
        elif problem := disagreement(op, call, listed(op, ours), listed(op, theirs)):
            pytest.fail(problem)


@pytest.mark.parametrize("op", [op for op in PUBLIC if op.gradients], ids=lambda op: op.name)
@pytest.mark.parametrize("dtype", DTYPES)
def test_gradients(ops, shared_sample, op, dtype):
    """The formula runs in double, so a half gradient may be rounded once and no more. Tensor cores
    also take a computed factor of each term in 16 bits."""
    narrow_factors = ON_CUDA and dtype.itemsize == 2 and "tiles" in kernels_of(op)

    def gradients(function, call, precision):
        call = dict(call)
        for name in (gradient.argument for gradient in op.gradients):
            if isinstance(value := call[name], list):
                call[name] = [item.to(precision, copy=True).requires_grad_() for item in value]
            elif value is not None:
                call[name] = value.to(precision, copy=True).requires_grad_()
        leaves = [leaf for leaf in tensors_in(call) if leaf.requires_grad]
        results = [*tensors_in(function(**call))]
        torch.manual_seed(1)
        pairs = [(out, torch.randn(out.shape).to(dtype).to(precision)) for out in results]
        if not (pairs := [pair for pair in pairs if pair[0].requires_grad]):
            return [torch.zeros_like(leaf, dtype=dtype) for leaf in leaves]
        outputs, upstream = zip(*pairs, strict=True)
        found = torch.autograd.grad(outputs, leaves, upstream, materialize_grads=True)
        return [gradient.to(dtype) for gradient in found]

    first = 5 * DTYPES.index(dtype)
    for number in range(first, first + 12):
        call = drawn(shared_sample, op, 4 * (number % 20))
        call = changed(call, lambda x: x.to(dtype) if x.is_floating_point() else x)
        expected = gradients(plain(op), call, torch.float64)
        # Terms may cancel, and they are about as large as the upstream gradient, which is 1.
        slack = 256 * torch.finfo(torch.promote_types(dtype, torch.float32)).eps
        if narrow_factors:
            sizes = (max([1, *own.abs().flatten().tolist()]) for own in expected)
            slack = [size * torch.finfo(dtype).eps for size in sizes]
        assert_same(gradients(getattr(ops, op.name), call, dtype), expected, True, slack)
