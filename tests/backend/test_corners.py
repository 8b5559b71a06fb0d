"""Ops at the corners of the language give the right value, or a message that names the cause."""

from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import jagforge
from jagforge.check import read_spec
from jagforge.testing import trials
from jagforge.testing.compare import Kernels
from jagforge.testing.gradients import gradcheck
from support import DEVICE, OnDevice, assert_same, op_file, t

PATH = Path(__file__).with_name("corners.yaml")
CORNERS = read_spec(PATH)


@pytest.fixture(scope="module")
def package():
    return jagforge.load(PATH)


@pytest.fixture(scope="module")
def ops(package):
    return OnDevice(package)


def doubles(*values):
    return t(*values, dtype=torch.float64).requires_grad_()


@pytest.mark.parametrize("op", CORNERS.ops.values(), ids=CORNERS.ops)
def test_random_calls(package, op):
    kernels = Kernels(package, DEVICE)
    for seed in range(8):
        valid = trials.valid_call(kernels, op, seed)
        trials.broken_calls(kernels, op, seed, 4, valid=valid)
    if op.gradients:
        gradcheck(kernels, op, 0)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int64])
def test_counts_have_the_width_of_their_tensor(ops, dtype):
    counts, grouped = ops.count_by_parity(t(1, 3, dtype=dtype), t(5, 2, 7, 9))
    assert_same([counts, grouped], [t(0, 1, 1, 2, dtype=dtype), t(2, 5, 7, 9)])
    counts, _ = ops.count_by_parity(torch.full((3000,), 3, dtype=dtype), t(1, 2, 3).repeat(3000))
    assert_same(counts, t(1, 2, dtype=dtype).repeat_interleave(3000))


def test_an_absent_list_is_not_read(ops):
    sources, rows = [doubles(1, 2, 3).detach(), doubles(4, 5).detach()], [t(1, 0), t(0)]

    def taken(**optional):
        return [item.tolist() for item in ops.rebased_rows(sources, rows, **optional)]

    assert taken() == [[2, 1], [4]]
    assert taken(bases=[1, 0]) == [[3, 2], [4]]
    assert taken(more=[t(0), t(1)]) == [[2, 1], [5]]


def test_rows_of_a_list_go_into_one_tensor(ops):
    sources, rows = [torch.tensor([[1.0, 2.0]]), torch.tensor([[3.0], [4.0]])], [t(0), t(1, 0)]
    assert ops.stacked_rows(sources, rows).tolist() == [1, 2, 4, 3]
    with pytest.raises(RuntimeError, match=r"sources\[1\] has dtype float16, but must be float32"):
        ops.stacked_rows([sources[0], sources[1].half()], rows)


def test_a_search_of_an_empty_table(ops):
    assert ops.step_of(t(7)[:0], t(0, 9)).tolist() == [-1, -1]


def test_a_gradient_that_the_backward_leaves_out_is_refused(ops):
    x, weights = doubles(3, 5), doubles(2, 7)
    first, second = ops.bag_moments(t(2), x, weights.detach())
    assert torch.autograd.grad(first, x, retain_graph=True)[0].tolist() == [2, 7]
    with pytest.raises(RuntimeError, match="leaves out how second depends on x"):
        (first + second).backward()
    for values in (x, x.detach()):
        with pytest.raises(RuntimeError, match="leaves out how first depends on weights"):
            ops.bag_moments(t(2), values, weights)[0].backward()


def test_check_warns_of_each_gradient_that_is_left_out():
    assert [warning.text.removeprefix("warning: ") for warning in CORNERS.warnings] == [
        "the backward of bag_moments leaves out how 'second' depends on 'x'",
        "the backward of bag_moments leaves out how 'first' depends on 'weights'",
    ]


@pytest.mark.parametrize(
    ("name", "rows", "expected"),
    [("staggered_rows", [t(1), t(1)], [0, 0, 1]), ("tabled_rows", t([0], [1]), [0, 1, 0])],
)
def test_a_frozen_item_does_not_renumber_the_others(ops, name, rows, expected):
    frozen, trained = doubles(1, 2, 3).detach(), doubles(4, 5, 6)
    getattr(ops, name)([frozen, trained], rows)[1].backward()
    assert trained.grad.tolist() == expected


def test_a_call_that_formulas_share_runs_once(ops):
    called = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            called.append(op.name())
            return op(*args, **kwargs or {})

    leaves = doubles(2), doubles(3), doubles(5)
    product = ops.triple_product(*leaves)
    with Recorder():
        found = torch.autograd.grad(product, leaves)
    assert [gradient.item() for gradient in found] == [15, 10, 6]
    assert called.count("corners::_triple_backward") == 1


def test_a_result_like_a_temporary(package, ops):
    assert ops.ends_of_halves(t(4, 7)).tolist() == [0, 2, 5]
    fake = package.ends_of_halves(t(4, 7).to("meta"))
    assert (fake.shape, fake.dtype) == ((3,), torch.int64)


def test_the_only_result_may_be_absent(ops):
    assert ops.rows_on_request(torch.tensor([1.0, 2.0]), t(1), False) is None
    assert ops.rows_on_request(torch.tensor([1.0, 2.0]), t(1), True).tolist() == [2]


def test_the_temporary_of_a_skipped_step_is_empty(ops):
    assert ops.copy_of_skipped(t(12, 34), True).tolist() == [2, 4]
    with pytest.raises(RuntimeError, match="digits has 0 "):
        ops.copy_of_skipped(t(12, 34), False)
    assert ops.digits_or_ones(t(12, 34), True).tolist() == [2, 4]
    assert ops.digits_or_ones(t(12, 34), False).tolist() == [1, 1]


@pytest.mark.parametrize("default", ["4e-320", "-1e-308", "1e999", ".nan"])
def test_a_default_that_torch_cannot_parse_is_refused_at_its_line(write, default):
    text = op_file("tiny").replace(
        "    returns:", f"      s: {{type: float, default: {default}}}\n    returns:"
    )
    with pytest.raises(jagforge.SpecError, match=r"ops.yaml:7:\d+: .* cannot be the default"):
        read_spec(write(text))


@pytest.mark.parametrize("place", ["    let: {spare: N + 1}\n", "          let: {spare: N + 1}\n"])
def test_an_unused_name_is_only_a_warning(write, place):
    (warning,) = read_spec(write(op_file("spare") + place)).warnings
    assert "'spare'" in warning.text


@pytest.mark.parametrize(
    ("offsets", "expected"),
    [([1, 2], [0, 4, 0]), ([1 << 40, 1 << 40], [0, 0, 0]), ([1 << 40], [0, 0, 0])],
)
def test_zeros_around_the_segments_stay_inside(ops, offsets, expected):
    assert ops.doubled_in_segments(t(*offsets), doubles(1, 2, 3).detach()).tolist() == expected
