"""`row @ m` and `row @ m.T` are PyTorch's, with their first and second derivatives."""

from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pytest
import torch

from devtools.random_ops import packages
from jagforge import SpecError
from jagforge.check import read_spec
from jagforge.explain import explain
from jagforge.extension import load_spec
from jagforge.ir import primitives as p
from jagforge.ir.expr import walk
from jagforge.ir.traverse import exprs_in
from jagforge.passes import lowered
from jagforge.reference import interpret
from support import OnDevice, t

PATH = Path(__file__).with_name("matrices.yaml")
SPEC, TEXT = read_spec(PATH), PATH.read_text()
OFFSETS = t(0, 2, 2, 5)
COMPILED = ("two_layers", "of_a_list")


def two_layers(x, up, down, offsets):
    bags = (x[start:stop] for start, stop in pairwise(offsets.tolist()))
    return torch.cat([torch.tanh(bag @ own.T) @ down for bag, own in zip(bags, up, strict=True)])


def square(x, w):
    def times(rows, m):
        return (rows - rows.mean(1, keepdim=True)) @ m

    return times(times(x, w), w.T) * (x @ w.T).amax(1, keepdim=True) + x @ w


def by_heads(w, x, back, experts):
    m = w[experts]
    hidden = x.view(*m.shape[:2], 1, -1) @ m
    return (hidden @ (m if back is None else back.view(m.shape[2:])).mT).squeeze(2)


def of_a_temporary(x, w):
    return x @ (w * torch.arange(len(w))[:, None]).T


def pooled(x, w, links, offsets):
    def one(bag):
        scores = torch.cat([bag.relu() @ w.T, torch.full_like(w.T[:1], -1)])
        return scores.max(0).values + bag.sum(0) @ links.to(x)

    return torch.stack([one(x[start:stop]) for start, stop in pairwise(offsets.tolist())])


def of_a_list(x, ws):
    return torch.stack([torch.tanh(x @ w.T).sum(1) for w in ws], 1)


def calls(k, m):
    """A tuple stands for random floats of that shape."""
    experts = t(1, 0, 1, 1, 1)
    return [
        (two_layers, (5, k), (3, m, k), (m, k), OFFSETS),
        (square, (5, k), (k, k)),
        (by_heads, (3, 2, k, m), (5, 2 * k), (k * m,), experts),
        (by_heads, (3, 2, k, m), (5, 2 * k), None, experts),
        (of_a_temporary, (5, k), (k, k)),
        (pooled, (5, k), (m, k), torch.arange(k * m).view(k, m) % 3 == 0, OFFSETS),
        (of_a_list, (5, k), [(m, k), (1, k)]),
    ]


def derivatives(function, shapes, dtype, order):
    """The result, and then the gradients of a function of what came before, `order` times."""
    torch.manual_seed(0)
    leaves = []

    def drawn(shape):
        if isinstance(shape, tuple):
            leaves.append((torch.randn(shape) / 2).to(dtype).requires_grad_())
            return leaves[-1]
        return [*map(drawn, shape)] if isinstance(shape, list) else shape

    found = last = [function(*map(drawn, shapes))]
    for _ in range(order):
        loss = sum(value.sin().sum() for value in last)
        last = torch.autograd.grad(loss, leaves, create_graph=True)
        found = [*found, *last]
    return [value.double() for value in found]


def assert_is_plain(ops, call, dtype, order, tolerance):
    plain, *shapes = call
    ours = derivatives(getattr(ops, plain.__name__), shapes, dtype, order)
    expected = derivatives(plain, shapes, torch.float64, order)
    torch.testing.assert_close(ours, expected, rtol=tolerance, atol=tolerance)


@pytest.fixture(scope="module")
def interpreted(tmp_path_factory):
    spec = replace(SPEC, namespace="matrices_interpreted")
    folder = tmp_path_factory.mktemp("matrices")
    return packages.interpreted(spec, folder, lambda op, call: interpret(lowered(op), call))


@pytest.fixture(scope="module")
def compiled():
    ops = {name: op for name, op in SPEC.ops.items() if (op.owner or name) in COMPILED}
    return OnDevice(load_spec(replace(SPEC, ops=ops)))


@pytest.mark.parametrize("call", calls(3, 2), ids=lambda call: call[0].__name__)
def test_the_interpreter(interpreted, call):
    order = 2 if call[0] in (two_layers, of_a_temporary, of_a_list) else 1
    assert_is_plain(interpreted, call, torch.float64, order, 1e-10)


@pytest.mark.kernels
@pytest.mark.parametrize(("k", "m"), [(3, 5), (8, 16), (19, 70), (0, 4), (4, 0)])
def test_the_kernels(compiled, k, m):
    for call in (call for call in calls(k, m) if call[0].__name__ in COMPILED):
        assert_is_plain(compiled, call, torch.float64, 1, 1e-10)
        assert_is_plain(compiled, call, torch.float32, 1, 1e-4)


def test_equal_products_are_one_node(write):
    text = TEXT.replace("x[i] @ scaled.T", "x[i] @ scaled + sum(x[i] @ scaled * k for k in D)")
    nodes = walk(*exprs_in(read_spec(write(text)).ops["of_a_temporary"].steps[-1]))
    assert sum(e.op is p.REDUCE and e.args[1].op is p.INDEX for e in nodes) == 2


def test_explain_shows_where_the_column_is():
    assert "sum(x[i, k_] * w[:, k_] for k_ in D)" in explain(SPEC, SPEC.ops["square"])


@pytest.mark.parametrize(
    ("written", "at", "words"),
    [
        ("x[i] @ own", "x[i] @ own", r"width K, but 'own' is \[M, K\][^$]*write x\[i\] @ own.T"),
        ("x[i] @ own.T @ down.T", "x[i] @ own.T @", r"is \[K, M\][^$]*write \(.*\) @ down$"),
        ("own @ x[i]", "own @", r"'own' is a matrix[^$]*write x\[i\] @ own.T"),
        ("x @ own.T", "x @", "one row at a time"),
        ("x[i, 0] @ down", "x[i, 0]", r"expected a row before '@'[^$]*use '\*'"),
        ("x[i] @ x[i]", 'x[i]"', r"is a row[^$]*dot\(x\[i\], x\[i\]\)"),
        ("x[i] @ up", 'up"', "'up' is a tensor[^$]*last two sizes"),
        ("x[i] @ offsets", 'offsets"', "holds integers[^$]*floats or of bools"),
        ("x[i].T", "x[i].T", r"only a matrix has '.T', but 'x\[i\]' is a row"),
        ("own.T", "own.T", "'own.T' is a matrix[^$]*only stand after '@'"),
        ("x[i] @ (2 * own)", "own)", "'own' is a matrix[^$]*only stand after '@'"),
        ("x[i] @ own.mT", "own.mT", "write own.T"),
        ("F.linear(x[i], down)", "F.linear", r"write \(x\[i\] @ down.T\)"),
    ],
)
def test_mistakes(write, written, at, words):
    text = TEXT.replace("tanh(x[i] @ own.T) @ down", written)
    with pytest.raises(SpecError, match=f"(?m){words}") as raised:
        read_spec(write(text))
    (mistake,) = raised.value.mistakes
    line = text.splitlines()[mistake.location.line - 1]
    assert line[mistake.location.column - 1 :].startswith(at)
