"""The key of an op that draws random numbers follows torch's generator, however it is called."""

import inspect
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import jagforge

X = torch.ones(8, 16)
MODES = [torch.enable_grad, torch.no_grad, torch.inference_mode]


@pytest.fixture(scope="module")
def own():
    return jagforge.load(Path(__file__).with_name("state.yaml"))


@pytest.fixture(autouse=True)
def forget_compiled_code():
    torch._dynamo.reset()


def leaf():
    return X.clone().requires_grad_()


def new_key(device="cpu"):
    return torch.randint(0, 2**63 - 1, (1,), device=device)


def seeded(function):
    """Its result, and the state in which it leaves the generator."""
    torch.manual_seed(5)
    return function(), torch.get_rng_state()


def same(a, b):
    return all(map(torch.equal, a, b))


@pytest.mark.parametrize("mode", MODES)
def test_the_key_is_one_randint(own, mode):
    x, sides = leaf(), torch.full((20,), 1000)
    calls = {
        "dropped": lambda **key: own._ops.dropped(x, 0.5, **key),
        "dice": lambda **key: own._ops.dice(sides, **key),
        "advance": lambda **key: (own._ops.advance(c := sides.clone(), [], 99, **key), c)[1],
    }
    for name, call in calls.items():
        expected = seeded(lambda call=call: call(key_=new_key()))
        with mode():
            assert same(seeded(call), expected), name
            assert not torch.equal(call(), call()), name


@pytest.mark.parametrize("mode", MODES)
def test_a_call_that_draws_nothing_leaves_the_generator(own, mode):
    x = leaf()
    with mode():
        assert same(seeded(lambda: own.dropped(x)), seeded(lambda: X))
        assert same(
            seeded(lambda: own._ops.dropped(x, 1.0, X[0, :1].long())), seeded(X.mul(0).clone)
        )


def test_the_backward_saves_the_key_and_no_mask(own):
    x, saved = leaf(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = own.dropped(x, 0.5)
    assert [(t.dtype, t.numel()) for t in saved] == [(torch.int64, 1)]
    (slope,) = torch.autograd.grad((y**2).sum(), x, create_graph=True)
    assert torch.equal(slope, 2 * y * y)
    assert torch.equal(torch.autograd.grad(slope.sum(), x)[0], 2 * y * y)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_backward_op_never_draws_a_key(own, device):
    backward = own._ops._backward__dropped.default
    known = {"x": X.new_empty(0, *X.shape, device=device), "p": 0.5, "key_": None}
    names = (argument.name for argument in backward._schema.arguments)
    with pytest.raises(RuntimeError, match="needs the key_ of the forward pass"):
        backward(*(known.get(name, X.to(device)) for name in names))


@pytest.mark.parametrize("mode", MODES)
def test_two_compiled_calls_differ(own, mode):
    sides, x = torch.full((20,), 1000), leaf()

    def differences(x, sides):
        return own.dropped(x, 0.5) - own.dropped(x, 0.5), own.dice(sides) - own.dice(sides)

    graphs = []

    def keep(graph, _):
        graphs.append(graph.code)
        return graph

    backend = torch._dynamo.backends.common.aot_autograd(fw_compiler=keep, bw_compiler=keep)
    with mode():
        compiled = torch.compile(differences, backend=backend, fullgraph=True)
        found, expected = (seeded(partial(f, x, sides))[0] for f in (compiled, differences))
    assert same(found, expected) and all(map(torch.any, found))
    assert graphs[0].count("aten.randint") == 4


@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_draws_the_same_again(own, reentrant, backend):
    def block(x):
        return checkpoint(lambda x: own.dropped(x, 0.5) * x, x, use_reentrant=reentrant)

    x = leaf()
    y = (torch.compile(block, backend=backend, fullgraph=True) if backend else block)(x)
    y.sum().backward()
    assert torch.equal(x.grad, 2 * y) and 0 < y.count_nonzero() < y.numel()


def test_an_exported_program_draws_anew(own):
    class Model(torch.nn.Module):
        def forward(self, x):
            return own.dropped(x, 0.5)

    program, expected = torch.export.export(Model(), (X,)), seeded(lambda: Model()(X))
    scripted = partial(torch.jit.script(own.dropped), p=0.5)
    for run in (program.module(), program.run_decompositions().module(), scripted):
        assert same(seeded(partial(run, X)), expected)
        assert not torch.equal(run(X), run(X))


@pytest.mark.parametrize("is_batched", [True, False])
def test_vmap_follows_its_randomness(own, is_batched):
    def drop(x):
        return own.dropped(x if is_batched else X, 0.5) * x

    batch = X.expand(2, -1, -1)
    for function in (drop, torch.func.grad(lambda x: drop(x).sum())):
        assert torch.equal(*torch.vmap(function, randomness="same")(batch))
        assert not torch.equal(*torch.vmap(function, randomness="different")(batch))
        with pytest.raises(RuntimeError, match="randomness error mode"):
            torch.vmap(function)(batch)
    assert torch.equal(torch.vmap(own.dropped)(batch), batch)


def test_the_function_does_not_show_the_key(own):
    assert [*inspect.signature(own.dropped).parameters] == ["x", "p"]
    assert "key_" not in own.dropped.__doc__


@pytest.mark.gpu
def test_a_replayed_graph_draws_anew(own):
    x, graph = X.cuda(), torch.cuda.CUDAGraph()
    own.dropped(x, 0.5)
    with torch.cuda.graph(graph):
        y = own.dropped(x, 0.5)

    def replayed():
        graph.replay()
        return y.clone()

    assert not torch.equal(replayed(), replayed())
    assert same(seeded(replayed), seeded(replayed))
    by_hand = seeded(lambda: own._ops.dropped(x, 0.5, new_key("cuda")))
    assert same(seeded(lambda: own.dropped(x, 0.5)), by_hand)
