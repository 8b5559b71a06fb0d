"""Nothing is rounded below the precision of a float64 tensor that it comes from or goes to."""

from pathlib import Path

import pytest
import torch

from jagforge.check import read_spec
from jagforge.diagnostics import SpecError
from jagforge.explain import explain
from jagforge.extension import load_spec
from jagforge.ir import primitives as p
from jagforge.ir.expr import walk
from jagforge.ir.precision import precision_of
from jagforge.ir.traverse import exprs_in
from jagforge.passes import lowered
from jagforge.reference import interpret
from support import OnDevice, t

FILE = Path(__file__).with_name("precision.yaml")
SPEC = read_spec(FILE)
NOW = 1_700_000_000  # float32 tells such times only to 128 seconds
X = torch.tensor([[0.5, 0.25], [1.5, -0.5], [2.0, 0.125], [-1.0, 3.0]])
TIMES = NOW + t(30, 7, 61, 12)


@pytest.fixture(scope="module")
def own():
    return OnDevice(load_spec(SPEC))


def from_a_number(x, times, order):
    return torch.tanh((times[order, None] + x - times[order[0]]) / 64)


def through_rows(x, times, offsets):
    bags = zip(
        x.tensor_split(offsets[1:-1]), times[:, None].tensor_split(offsets[1:-1]), strict=True
    )
    return torch.cat([torch.tanh(((rows + own).amax(0) - own) / 64) for rows, own in bags])


def to_a_number(x, times):
    moved = times + x.sum(1)
    return moved - moved.flip(0)


def like_a_temporary(x, times):
    return torch.tanh((times[:, None] + x - times[0]) / 64).flip(0)[:, None]


CALLS = {
    "like_a_temporary": (like_a_temporary, TIMES.double()),
    "shifted": (lambda x, times: times + x.sum(1), TIMES.double()),
    "mean_time": (lambda x, times: (times * x.sum(1)).sum(0, keepdim=True) / x.sum(), TIMES),
    "from_a_number": (from_a_number, TIMES.double(), t(2, 0, 3, 1)),
    "to_a_number": (to_a_number, TIMES),
    "through_rows": (through_rows, TIMES.double(), t(0, 3, 4)),
    "decayed": (lambda x, times: torch.exp((times - times[0]) / 64)[:, None] * x, TIMES.double()),
}


def assert_exact(found, expected):
    """To the rounding of its own dtype."""
    eps = torch.finfo(found.dtype).eps
    torch.testing.assert_close(found.double(), expected, rtol=4 * eps, atol=4 * eps)


@pytest.mark.kernels
@pytest.mark.parametrize("name", CALLS)
def test_values(own, name):
    plain, *others = CALLS[name]
    expected, op = plain(X.double(), *others), SPEC.ops[name]
    assert_exact(getattr(own, name)(X, *others), expected)
    arguments = dict(zip((arg.name for arg in op.args), (X, *others), strict=True))
    assert_exact(*interpret(op, arguments), expected)


@pytest.mark.kernels
@pytest.mark.parametrize("name", ["from_a_number", "through_rows", "like_a_temporary"])
def test_gradients(own, name):
    plain, *others = CALLS[name]
    x, exact = X.clone().requires_grad_(), X.double().requires_grad_()
    getattr(own, name)(x, *others).sum().backward()
    plain(exact, *others).sum().backward()
    assert_exact(x.grad, exact.grad)


@pytest.mark.kernels
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_the_dtype_of_a_result_does_not_follow_the_precision(own, device):
    ops = own if device == "cpu" else load_spec(SPEC)
    assert ops.like_a_temporary(X.to(device), TIMES.double().to(device)).dtype is torch.float32


def moved_and_read(x, times):
    rows = times[:, None] + x
    return rows.flip(0)[:, None], ((rows - rows.flip(0)) ** 2).sum(1)


@pytest.mark.kernels
def test_a_temporary_keeps_its_digits_though_a_result_is_like_it(own):
    ours = [X.clone().requires_grad_(), TIMES.double().requires_grad_()]
    exact = [X.double().requires_grad_(), TIMES.double().requires_grad_()]
    found, expected = own.moved_and_read(*ours), moved_and_read(*exact)
    assert [result.dtype for result in found] == [torch.float32, torch.float64]
    for out, later in (found, expected):
        (out.sum() + later.sum() / 3).backward()
    for result, plain in zip(found, expected, strict=True):
        assert_exact(result, plain)
    for leaf, plain in zip(ours, exact, strict=True):
        assert_exact(leaf.grad, plain.grad)


def precisions(name):
    op = lowered(SPEC.ops[name])
    on_rows = (s for s in op.steps if any(e.column for e in walk(*exprs_in(s))))
    return {precision_of(op).in_double(step) for step in on_rows}


def test_a_tensor_that_is_only_compared_asks_for_no_precision():
    assert precisions("recent") == {p.FALSE}


def test_a_number_that_is_kept_as_a_double_asks_for_no_precision():
    times = SPEC.ops["from_a_number"].tensor("times").whole
    assert precisions("from_a_number") == {p.test(p.HOLDS_DOUBLE, times)}
    assert p.test(p.HOLDS_DOUBLE, times) in precisions("_backward__from_a_number")


@pytest.mark.parametrize("name", ["decayed", "_backward__decayed"])
def test_an_approximate_number_asks_for_no_precision(name):
    assert precisions(name) == {p.FALSE}


@pytest.mark.kernels
def test_an_approximate_number_passes_its_gradient_on(own):
    times, exact = (TIMES.double().requires_grad_() for _ in range(2))
    own.decayed(X, times).sum().backward()
    CALLS["decayed"][0](X, exact).sum().backward()
    torch.testing.assert_close(times.grad, exact.grad, rtol=1e-6, atol=1e-8)


def test_a_row_cannot_be_made_approximate(write):
    text = FILE.read_text().replace("times[i] + sum(x[i])", "approximate(times[i] + sum(x[i]))")
    with pytest.raises(SpecError, match="this is computed from rows already"):
        read_spec(write(text))


def test_explain_says_when_a_step_computes_in_float64():
    text = explain(SPEC, SPEC.ops["from_a_number"])
    assert "precision: float64 if holds_double(times), else float32" in text


@pytest.mark.kernels
def test_the_float64_exponential_is_right_to_its_last_bit_but_one(own):
    special = torch.tensor(
        [0.0, -0.0, 709.78, 709.79, -745.13, -745.14, 1e300, torch.inf, torch.nan]
    )
    spread = torch.linspace(-750, 715, 20_001, dtype=torch.float64)
    x = torch.cat([spread, spread / 700, special.double(), -special.double()])[None]
    torch.testing.assert_close(
        own.exponentials(x), x.exp(), rtol=2**-51, atol=1e-323, equal_nan=True
    )
