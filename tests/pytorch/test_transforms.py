"""Gradients wherever torch differentiates, each held to the same use of plain PyTorch."""

import io
import sys
from pathlib import Path

import pytest
import torch
from torch import func
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import jagforge
import jagforge_ops
from support import t

OFFSETS = t(0, 3, 3, 4, 6)


@pytest.fixture(scope="module")
def own():
    return jagforge.load(Path(__file__).with_name("transforms.yaml"))


def pool_plainly(query, keys, offsets):
    bag = torch.repeat_interleave(offsets.diff())
    weights = (query[bag] * keys).sum(1).exp()
    shares = weights / weights.new_zeros(len(query)).index_add(0, bag, weights)[bag]
    return torch.zeros_like(query).index_add(0, bag, shares[:, None] * keys)


def second_rows_plainly(x, offsets, scale):
    present = offsets.diff() > 1
    return torch.where(present[:, None], scale * x[(offsets[:-1] + 1) * present], -torch.inf)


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


@pytest.mark.parametrize("use", USES)
def test_derived_gradients(own, use):
    def model(pool, second_rows):
        return lambda x: pool(second_rows(x, OFFSETS, 0.5).exp(), x, OFFSETS)

    x = torch.rand(6, 3, dtype=torch.float64)
    found = USES[use](model(own.pool, own.second_rows), x)
    torch.testing.assert_close(found, USES[use](model(pool_plainly, second_rows_plainly), x))


@pytest.mark.slow
def test_a_third_derivative(own):
    def third(pool):
        return gradient(gradient(gradient(lambda x: pool(x[:4], x, OFFSETS))))

    x = torch.rand(6, 3, dtype=torch.float64)
    torch.testing.assert_close(third(own.pool)(x), third(pool_plainly)(x))


def test_only_a_second_derivative_of_an_op_that_is_not_linear_needs_jagforge(own, monkeypatch):
    own._gradients._gradients_of.cache_clear()
    monkeypatch.setitem(sys.modules, "jagforge", None)
    x = torch.rand(6, 3, dtype=torch.float64)
    ours, plain = (
        gradient(gradient(gradient(lambda x, f=f: f(x, OFFSETS, 0.5).exp())))(x)
        for f in (own.second_rows, second_rows_plainly)
    )
    torch.testing.assert_close(ours, plain)
    first = gradient(lambda x: own.pool(x[:4], x, OFFSETS))
    assert first(x).shape == x.shape
    with pytest.raises(RuntimeError, match=r"pool: its higher derivatives .* needs jagforge"):
        gradient(first)(x)


def test_a_formula_with_no_backward_of_its_own_refuses_only_the_second_derivative(own):
    x = torch.rand(3, dtype=torch.float64)
    torch.testing.assert_close(gradient(own.square)(x), 2 * x)
    torch.testing.assert_close(func.jacrev(own.square)(x), (2 * x).diag())
    for outer in (gradient, backward):
        with pytest.raises(RuntimeError, match="_doubled_product: has no backward"):
            outer(gradient(own.square))(x)
    with pytest.raises(RuntimeError, match="_doubled_product: has no backward"):
        own._ops._doubled_product(x.requires_grad_(), x)


class Model(torch.nn.Module):
    """The number of rows that it pools depends on the data."""

    def __init__(self, pool):
        super().__init__()
        torch.manual_seed(0)
        self.pool, self.project = pool, torch.nn.Linear(3, 3)

    def forward(self, query, keys, lengths, order):
        lengths, keys, _ = jagforge_ops.permute_1D_sparse_data(order, lengths, keys)
        offsets = jagforge_ops.asynchronous_complete_cumsum(lengths)
        return self.pool(self.project(query), keys, offsets)


def batch(bags):
    lengths = torch.randint(4, (bags,)) + (torch.arange(bags) < 2) * 9
    keys = torch.rand(int(lengths.sum()), 3, requires_grad=True)
    return (
        torch.rand(bags + 2, 3, requires_grad=True),
        keys,
        lengths,
        torch.randint(bags, (bags + 2,)),
    )


def trained(model, args):
    pooled = model(*args)
    return pooled, torch.autograd.grad(pooled.square().sum(), args[:2])


def test_one_graph_trains_at_all_sizes_even_unbacked_ones(own):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(Model(own.pool), backend=counter, fullgraph=True, dynamic=True)
    for args in map(batch, (5, 8, 13)):
        torch.testing.assert_close(trained(compiled, args), trained(Model(pool_plainly), args))
    assert counter.frame_count == 1


@pytest.mark.parametrize("decomposed", [False, True])
def test_an_exported_model_trains(own, decomposed):
    args, saved = batch(5), io.BytesIO()
    dynamic = [[torch.export.Dim.AUTO] * arg.dim() for arg in args]
    program = torch.export.export(Model(own.pool), args, dynamic_shapes=dynamic)
    torch.export.save(program.run_decompositions() if decomposed else program, saved)
    args, loaded = batch(9), torch.export.load(saved).module()
    torch.testing.assert_close(trained(loaded, args), trained(Model(pool_plainly), args))


@pytest.mark.parametrize("compiled", [False, True])
def test_autocast_casts_up_what_the_op_would_refuse(own, compiled):
    model, args = Model(own.pool), batch(5)
    expected = Model(
        torch.autocast("cpu", enabled=False)(lambda q, *rest: own.pool(q.float(), *rest))
    )
    model = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
    found, wanted = (trained(torch.autocast("cpu")(m.__call__), args) for m in (model, expected))
    torch.testing.assert_close(found, wanted)
    halves = args[0].bfloat16(), args[0].bfloat16(), torch.arange(8)
    with torch.autocast("cpu"):
        assert own.pool(*halves).dtype == torch.float32
    with pytest.raises(RuntimeError, match="query has dtype bfloat16"):
        own.pool(*halves)


@pytest.mark.parametrize("transform", [func.jacfwd, func.hessian])
def test_forward_mode_is_refused_by_name(transform):
    with pytest.raises(NotImplementedError, match="permute_1D_sparse_data: has no forward-mode"):
        transform(moved)(torch.rand(4))


def test_vmap_refuses_results_whose_shapes_differ():
    with pytest.raises(RuntimeError, match=r"lengths_range: vmap needs .* give \[3\] and \[4\]"):
        func.vmap(jagforge_ops.lengths_range)(torch.tensor([[1, 2], [2, 2]]))
