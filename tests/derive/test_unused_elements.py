"""What gets no gradient passes none on, through a temporary as through a `let`."""

from pathlib import Path

import pytest
import torch

import jagforge
from jagforge.check import read_spec
from jagforge.on_demand import derived_again
from jagforge.reference.gradients import gradients
from support import OnDevice, t

PATH = Path(__file__).with_name("unused_elements.yaml")
SPEC = read_spec(PATH)


@pytest.fixture(scope="module")
def own():
    return OnDevice(jagforge.load(PATH))


def doubles(values):
    return torch.tensor(values, dtype=torch.float64, requires_grad=True)


@pytest.mark.kernels
@pytest.mark.parametrize("name", [name for name in SPEC.ops if name.startswith("by_")])
def test_a_row_of_zeros_whose_norm_is_not_used(own, name):
    x = doubles([[0, 0], [3, 4]])
    out = getattr(own, name)(x)
    (out[0] if name == "by_result" else out).sum().backward()
    torch.testing.assert_close(x.grad, doubles([[0, 0], [0.032, -0.024]]))


@pytest.mark.kernels
def test_a_result_that_the_loss_does_use_passes_its_gradient_on(own):
    x = doubles([[0, 0], [3, 4]])
    own.by_result(x)[1].sum().backward()
    assert x.grad[0].isnan().all()
    torch.testing.assert_close(x.grad[1], doubles([0.6, 0.8]))


@pytest.mark.kernels
@pytest.mark.parametrize("name", ["read", "gathered", "copied", "copied_then_read"])
def test_a_logarithm_of_zero_that_is_never_read(own, name):
    x = doubles([0, 2, 4, 0])
    getattr(own, name)(x, t(1, 2, 1, 3)).sum().backward()
    assert x.grad.tolist() == [0, 1, 0.25, torch.inf]


@pytest.mark.kernels
def test_a_gradient_that_is_zero_is_not_taken_for_none(own):
    x = doubles([0, 0, 1])
    own.squared(x, t(1, 2)).sum().backward()
    assert x.grad[1].isnan()  # as in torch: 0 times the slope of sqrt at 0
    assert x.grad[[0, 2]].tolist() == [0, 0]


def test_nor_is_the_second_derivative_lost_there():
    plain, second = derived_again(SPEC, "_backward__squared")
    spec = type(SPEC)(SPEC.path, SPEC.namespace, {plain.name: plain, second.name: second})
    x, ones = doubles([0, 1]).detach(), torch.ones(2, dtype=torch.float64)
    call = {"x": x, "picks": t(1), "grad_out_": ones[:1]}
    found = gradients(spec, plain, call, {plain.results[0].name: ones}, ["x"])
    assert found["x"].tolist() == [0, 2]  # of x (x - 1) ** 2, at 1


def test_a_temporary_that_is_read_in_full_costs_no_marks():
    def temporaries(name):
        return sum(name.startswith("grad_t") for name in SPEC.ops[f"_backward__{name}"].tensors)

    assert (temporaries("all_read"), temporaries("by_temporary")) == (1, 2)
