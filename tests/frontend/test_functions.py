"""What the oracle does not try of the functions: the forms of `mean`, and names that hide them."""

import pytest
import torch
import torch.nn.functional as F

from devtools.random_ops import packages
from jagforge import SpecError
from jagforge.check import read_spec
from jagforge.ir import primitives as p
from jagforge.ir.expr import walk
from jagforge.passes import lowered
from jagforge.reference import interpret

X = torch.tensor([[1.0, -2.0, 4.0], [3.0, -1.0, -6.0]], dtype=torch.float64)
FILE = """\
format: 1
namespace: {namespace}
ops:
  f:
    args:
      {x}: {{type: Tensor, dtype: float64, shape: [N, {width}]}}
    returns: {{out: {{like: {x}}}}}
    let: {{{lets}}}
    steps:
      - map: {{for: i in N, write: {{"out[i]": "{value}"}}}}
    backward: derived
"""


@pytest.fixture
def spec_of(write):
    def read(value, lets="", x="x", width="D", namespace="functions"):
        return read_spec(
            write(FILE.format(namespace=namespace, value=value, lets=lets, x=x, width=width))
        )

    return read


def result(spec, x=X):
    op = lowered(spec.ops["f"])
    return interpret(op, {op.args[0].name: x})[0]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("mean(j for j in range(i, 4))", [[1.5], [2.0]]),
        ("mean(x[i] > 0)", [[2 / 3], [1 / 3]]),
        ("mean(x[j] for j in i)", [[0.0, 0.0, 0.0], [1.0, -2.0, 4.0]]),
        ("mean(x[j] for j in N if x[j] > 0)", [[2.0, 0.0, 4.0]]),
        ("mean(x[j] for j in N if sum(x[j]) < 0)", [[3.0, -1.0, -6.0]]),
        ("mean(x[j, d] for j in N for d in range(j, D) if d != 1)", [[-1 / 3]]),
    ],
)
def test_a_mean_is_of_the_terms_that_pass(spec_of, value, expected):
    torch.testing.assert_close(result(spec_of(value)), X.new_tensor(expected).expand_as(X))


def test_the_mean_of_a_row_with_no_columns_is_zero(write):
    text = FILE.format(namespace="empty", value="mean(x[i])", lets="", x="x", width="D")
    spec = read_spec(write(text.replace("like: x", "like: x, shape: [N]")))
    assert result(spec, X[:, :0]).tolist() == [0.0, 0.0]


def test_a_name_of_the_users_hides_a_function(spec_of):
    own = spec_of("silu(mean[i]) + relu", "silu(a): 2 * a", x="mean", width="relu")
    torch.testing.assert_close(result(own), 2 * X + 3)
    named = spec_of("x[i] - mean", 'mean: "mean(x[i])"')
    torch.testing.assert_close(result(named), X - X.mean(1, keepdim=True))


@pytest.mark.parametrize(
    ("lets", "value"),
    [("true: 2.0", "true ** 2"), ("false(a): a", "false(1)"), ("grad: 1", "grad")],
)
def test_a_let_with_a_built_in_name_is_one_mistake(spec_of, lets, value):
    with pytest.raises(SpecError, match="is a built-in name") as raised:
        spec_of(value, lets)
    assert len(raised.value.mistakes) == 1


def test_second_derivatives(spec_of, tmp_path):
    functions = (F.relu, F.silu, F.gelu, F.softplus, torch.expm1, torch.sin, torch.cos)
    value = " + ".join(f"{function.__name__}(x[i]) ** 2" for function in functions)
    spec = spec_of(f"{value} + log1p(x[i] + 7)", namespace="second_slopes")
    ours = packages.interpreted(spec, tmp_path, lambda op, call: interpret(lowered(op), call)).f

    def plain(x):
        return sum(function(x) ** 2 for function in functions) + torch.log1p(x + 7)

    def curvature(function):
        x = X.clone().requires_grad_()
        (slope,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.sum(), x)

    torch.testing.assert_close(curvature(ours), curvature(plain))


def test_the_slope_of_silu_shares_its_sigmoid(spec_of):
    (store,) = spec_of("silu(x[i])").ops["_backward__f"].steps[-1].sink.stores
    used = [expr.op for expr in walk(store.value)]
    assert (used.count(p.SIGMOID), used.count(p.SILU), used.count(p.MUL)) == (1, 1, 2)
