"""Gradients wherever torch differentiates, each held to the same use of plain PyTorch."""

import pytest
import torch
from torch import func
from torch.utils.checkpoint import checkpoint

import jagforge_ops
from support import t


def moved(x):
    permuted = jagforge_ops.permute_1D_sparse_data(t(1, 0, 1), t(1, 3), x)[1]
    picked = jagforge_ops.group_index_select_dim0([x], [t(3, 3, 0)])[0]
    return torch.cat([permuted, picked, jagforge_ops.asynchronous_inclusive_cumsum(x)]) ** 3


def moved_plainly(x):
    return torch.cat([x[t(1, 2, 3, 0, 1, 2, 3)], x[t(3, 3, 0)], x.cumsum(0)]) ** 3


def gradient(function):
    return func.grad(lambda x: function(x).sum())


def backward(function):
    def run(x):
        leaf = x.clone().requires_grad_()
        return torch.autograd.grad(function(leaf).sum(), leaf)[0]

    return run


def with_a_constant_factor(function):
    return lambda x: torch.no_grad()(function)(x) * function(x)


def twice(x):
    return torch.stack([x, 2 * x])


USES = {
    "grad": lambda f, x: gradient(f)(x),
    "vjp": lambda f, x: func.vjp(f, x)[1](f(x))[0],
    "grad of grad": lambda f, x: gradient(gradient(f))(x),
    "backward of grad": lambda f, x: backward(gradient(f))(x),
    "no_grad inside": lambda f, x: gradient(gradient(with_a_constant_factor(f)))(x),
    "outer level only": lambda f, x: gradient(lambda a: gradient(lambda b: f(a).sum() * b * b)(x))(
        x
    ),
    "jacrev": lambda f, x: func.jacrev(f)(x),
    "vmap of grad": lambda f, x: func.vmap(gradient(f))(twice(x)),
    "backward of vmap": lambda f, x: backward(func.vmap(f))(twice(x)),
    "checkpoint": lambda f, x: backward(lambda y: checkpoint(f, y, use_reentrant=False))(x),
    "reentrant checkpoint": lambda f, x: reentrant(f, x.clone().requires_grad_()),
    "compiled grad": lambda f, x: torch.compile(gradient(f), backend="aot_eager", fullgraph=True)(
        x
    ),
}


def reentrant(function, leaf):
    checkpoint(function, leaf, use_reentrant=True).sum().backward()
    return leaf.grad


@pytest.mark.parametrize("use", USES)
def test_ops_that_move_and_sum(use):
    x = torch.rand(4, dtype=torch.float64)
    torch.testing.assert_close(USES[use](moved, x), USES[use](moved_plainly, x))


@pytest.mark.parametrize("transform", [func.jacfwd, func.hessian])
def test_forward_mode_is_refused_by_name(transform):
    with pytest.raises(NotImplementedError, match="permute_1D_sparse_data: has no forward-mode"):
        transform(moved)(torch.rand(4))


def test_vmap_refuses_results_whose_shapes_differ():
    with pytest.raises(RuntimeError, match=r"lengths_range: vmap needs .* give \[3\] and \[4\]"):
        func.vmap(jagforge_ops.lengths_range)(torch.tensor([[1, 2], [2, 2]]))
