"""The trials themselves: each fails on a kernel that is wrong, and passes one that only rounds.

The kernels here are plain PyTorch, so that any fault can be put into them.
"""

from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from random import Random
from typing import Any

import pytest
import torch

from jagforge.check import read_spec
from jagforge.diagnostics import UserError
from jagforge.reference import Refusal, TooLarge, interpret
from jagforge.testing import trials
from jagforge.testing.checks import failing_calls, stated_checks
from jagforge.testing.compare import Kernels, Mismatch, verdict
from jagforge.testing.gradients import gradcheck
from jagforge.testing.large_calls import large_call
from jagforge.testing.samples import MOST_ELEMENTS, Draw, NoSample, sample
from support import t

OPS = """
format: 1
namespace: judged
ops:
  softmax:
    args:
      x: {type: Tensor, dtype: floating, shape: [N, D]}
      offsets: {type: Tensor, dtype: [int32, int64], shape: [B + 1], holds: offsets within N}
    returns: {y: {like: x}}
    steps:
      - map:
          for: [b in B, "i in segment(offsets, b)"]
          let: {mass: "sum(exp(x[j]) for j in segment(offsets, b))"}
          write: {"y[i]": "exp(x[i]) / mass"}
    backward: derived
  variance:
    args: {x: {type: Tensor, dtype: floating, shape: [N, D]}}
    returns: {y: {like: x, shape: [N]}}
    steps: [map: {for: i in N, write: {y: "dot(x[i], x[i]) / D - (sum(x[i]) / D) ** 2"}}]
  corners:
    args: {masks: {type: "Tensor[]", dtype: bool, shape: [T, T], each: g in T}}
    returns: {y: {dtype: bool, shape: [T]}}
    steps: [map: {for: g in T, write: {y: "masks[g][g, g]"}}]
  heads:
    args:
      x: {type: Tensor, dtype: floating, shape: [N, W], view: [N, H, W // H]}
      gains: {type: Tensor, like: x, shape: [H]}
    returns: {y: {like: x, shape: [N, H]}}
    require: {H > 0: there are no heads, N != 3: three rows will not do}
    steps: [map: {for: [i in N, h in H], write: {"y[i, h]": "gains[h] * sum(x[i, h])"}}]
  pair:
    args: {a: &numbers {type: Tensor, dtype: float64, shape: [N]}, b: *numbers}
    returns: {u: {like: a}, v: {like: a}}
    steps: [map: {for: i in N, write: {u: "a[i] * b[i]", v: "a[i] + detach(b[i]) * b[i]"}}]
    backward: derived
  hollow:
    args: {a: *numbers}
    returns: {u: {like: a}}
    require: {N == 0: it must be empty}
    steps: [map: {for: i in N, write: {u: "a[i]"}}]
    backward: derived
"""


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    path = tmp_path_factory.mktemp("judged") / "ops.yaml"
    path.write_text(OPS)
    return read_spec(path)


@dataclass(frozen=True)
class Plain(Kernels):
    package: Any  # the function that stands for every op

    def overload(self, op):
        function = partial(self.package)
        function.namespace = "judged"
        return function


def softmax(x, offsets, fault=lambda bag: bag):
    wide, ends = x.to(torch.promote_types(x.dtype, torch.float32)), offsets.tolist()
    bags = [fault(wide[a:b].softmax(0)) for a, b in pairwise(ends)]
    return torch.cat([wide[:0], *bags, wide[ends[-1] :] * 0]).to(x.dtype)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_a_long_softmax_that_is_one_percent_wrong_fails(spec, dtype):
    op = spec.ops["softmax"]
    call = {"x": torch.randn(2501, 1).to(dtype), "offsets": t(0, 1, 2501)}
    expected = interpret(op, call)
    Plain(softmax).hold_to(op, call, expected)
    wrong = partial(softmax, fault=lambda bag: bag * 1.01 if len(bag) > 1 else bag)
    with pytest.raises(Mismatch, match=r"\d{3,} element\(s\) differ"):
        Plain(wrong).hold_to(op, call, expected)
    with pytest.raises(Mismatch, match="the op and its reference differ"):
        trials.agree_with_reference(op, call, [wrong(**call)], softmax(**call))


def test_every_dtype_of_a_row_op_is_tried(spec):
    op, variants = spec.ops["softmax"], trials.variants(spec.ops["softmax"])
    assert len({(fixed["x"], fixed["offsets"]) for fixed in variants if "x" in fixed}) == 8
    for seed, fixed in enumerate(variants):
        trials.valid_call(Plain(softmax), op, seed, 30, fixed)


def variance(x, factor=1.0):
    return (x * x).mean(1) - x.mean(1) ** 2 * factor


def test_terms_that_cancel_excuse_their_rounding_and_no_more(spec):
    op, call = spec.ops["variance"], {"x": 30 + torch.randn(50, 33) / 4}
    (expected,) = interpret(op, call)
    assert ((variance(**call) - expected).abs() / expected).max() > 1e-3
    Plain(variance).hold_to(op, call, [expected])
    with pytest.raises(Mismatch, match="differ"):
        Plain(partial(variance, factor=1.0001)).hold_to(op, call, [expected])


def test_drawn_rows_fill_vectors_and_leave_tails(spec):
    shapes = [sample(spec.ops["softmax"], seed, 40)[0]["x"].shape for seed in range(40)]
    widths = {width for rows, width in shapes if rows}
    assert {1, 2} & widths
    assert any(width > 16 and width % 16 == 0 for width in widths)
    assert any(width > 64 and width % 16 for width in widths)


def test_drawn_calls_fit_a_view(spec):
    calls = [sample(spec.ops["heads"], seed, 30, busy=True)[0] for seed in range(20)]
    assert sum(1 < len(call["gains"]) < call["x"].size(1) for call in calls) >= 8


def test_a_kernel_that_lacks_any_one_check_fails(spec):
    op = spec.ops["heads"]
    calls = failing_calls(op, 0)
    assert {"three rows will not do", "gains has another dtype"} < stated_checks(op) <= set(calls)

    def kernel(skipped, **call):
        if isinstance(found := verdict(op, call), Refusal) and str(found) != skipped:
            raise RuntimeError(str(found))
        return torch.zeros(1)

    for call in calls.values():
        trials.failing_call(Plain(partial(kernel, None)), op, call)
        with pytest.raises(Mismatch, match="it returned, but must raise"):
            trials.failing_call(Plain(partial(kernel, str(verdict(op, call)))), op, call)


class Pair(torch.autograd.Function):
    @staticmethod
    def forward(ctx, fault, a, b):
        ctx.fault, ctx.inputs = fault, (a, b)
        ctx.set_materialize_grads(False)
        return a * b, a + b * b

    @staticmethod
    def backward(ctx, of_u, of_v):
        a, b = ctx.inputs
        if ctx.fault == "needs every upstream gradient" and of_v is None:
            return None, None, None
        of_u, of_v = (torch.zeros_like(a) if g is None else g for g in (of_u, of_v))
        of_a = of_u * b + of_v * (ctx.fault != "loses a result")
        of_b = of_u * a + of_v * b * (2 if ctx.fault == "ignores detach" else 1)
        if ctx.fault == "is slightly off in one entry":
            of_b[-1] *= 1.001
        if ctx.fault == "needs every input trained" and not ctx.needs_input_grad[1]:
            of_b = of_a
        if ctx.fault == "refuses without cause":
            raise RuntimeError("pair: its backward leaves out how u depends on a; detach it")
        return None, of_a, None if ctx.fault == "loses an argument" else of_b


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("loses a result", "the gradient of a has"),
        ("loses an argument", "the gradient of b has the slope 0,"),
        ("is slightly off in one entry", "the gradient of b has"),
        ("ignores detach", "the gradient of b has"),
        ("needs every input trained", "training b, with"),
        ("needs every upstream gradient", "with gradients from u:"),
        ("refuses without cause", "the backward raised"),
    ],
)
def test_a_wrong_backward_fails(spec, fault, words):
    gradcheck(Plain(lambda a, b: Pair.apply(None, a, b)), spec.ops["pair"], 0)
    with pytest.raises(Mismatch, match=words):
        gradcheck(Plain(lambda a, b: Pair.apply(fault, a, b)), spec.ops["pair"], 0)


def test_a_gradient_that_is_wrong_in_one_dtype_fails(spec):
    op = spec.ops["softmax"]

    def kernel(x, offsets):
        steeper = 1.5 * x - 0.5 * x.detach() if x.dtype is torch.bfloat16 else x
        return softmax(steeper, offsets)

    for seed, fixed in enumerate(trials.gradient_variants(spec, op)):
        gradcheck(Plain(softmax), op, seed, 20, fixed)
    with pytest.raises(Mismatch, match=r"(?s)does not match.*bfloat16"):
        for seed, fixed in enumerate(trials.gradient_variants(spec, op)):
            gradcheck(Plain(kernel), op, seed, 20, fixed)


def test_an_empty_call_is_not_timed(spec):
    def hollow(a):
        return interpret(spec.ops["hollow"], {"a": a})[0]

    with pytest.raises(UserError, match=r"no valid call of hollow \(its arguments .* are empty"):
        large_call(Plain(hollow), spec.ops["hollow"], {})


def test_gradcheck_refuses_to_pass_on_empty_calls(spec):
    with pytest.raises(NoSample, match="did a have elements"):
        gradcheck(Plain(lambda a: a.clone()), spec.ops["hollow"], 0)


def test_the_items_of_a_drawn_list_share_one_limit(spec):
    def drawn(size):
        draw = Draw(spec.ops["corners"], Random(0), 8, {})
        draw.names["T"] = size
        return draw.arguments()["masks"]

    assert sum(mask.numel() for mask in drawn(128)) == MOST_ELEMENTS
    with pytest.raises(TooLarge):
        drawn(129)
