"""What a PyTorch user writes first is accepted, or the message says what to write instead."""

from pathlib import Path

import pytest
import torch
import yaml

import jagforge
from jagforge import SpecError
from jagforge.check import read_spec
from jagforge.compat import breaks
from jagforge.reference import Refusal, interpret
from jagforge.testing import trials
from jagforge.testing.compare import Kernels, Mismatch
from jagforge.testing.gradients import gradcheck
from support import DEVICE, OnDevice, t

PATH = Path(__file__).with_name("plain_forms.yaml")
SPEC, TEXT = read_spec(PATH), PATH.read_text()


@pytest.fixture(scope="module")
def package():
    return jagforge.load(PATH)


@pytest.mark.parametrize("name", ["descended", "masked"])
def test_random_calls(package, name):
    kernels, op = Kernels(package, DEVICE), SPEC.ops[name]
    for seed in range(8):
        trials.broken_calls(kernels, op, seed, 4, valid=trials.valid_call(kernels, op, seed))
    gradcheck(kernels, op, 0)


def test_add_makes_a_temporary(package):
    x, table, ids = torch.rand(9, 5), torch.rand(4, 5), t(0, 3, 3, 1, 3, 0, 0, 1, 3)
    means = torch.zeros(4, 5).index_add(0, ids, x) / ids.bincount().clamp(min=1)[:, None]
    torch.testing.assert_close(OnDevice(package).descended(x, table, ids), table - means)


@pytest.mark.parametrize(
    ("index", "rows"),
    [("i % U", 3), ("min(i, U - 1)", 3), ("max(0, min(i, U - 1))", 3), ("i", 5), ("ids[i] % 8", 8)],
)
def test_its_size_is_what_bounds_its_index(write, index, rows):
    text = TEXT.replace("sums[ids[i]]", f"sums[{index}]").replace("sums[u] /", "float(len(sums)) /")
    call = {"x": torch.ones(5, 1), "table": torch.zeros(3, 1), "ids": t(0, 0, 0, 0, 0)}
    assert interpret(read_spec(write(text)).ops["descended"], call)[0][1].item() == -rows


def test_with_no_bound_the_message_asks_for_one(write):
    with pytest.raises(
        SpecError, match=r"'sums' has no known size[^$]*holds: index below"
    ) as raised:
        read_spec(write(TEXT.replace(", holds: index into table", "")))
    assert len(raised.value.mistakes) == 1


def test_a_float_can_hold_a_least_value(package):
    masked, x, mask = OnDevice(package).masked, torch.ones(2, 1), torch.tensor([True, False])
    weights = torch.tensor([0.0, 1.0]).clamp(min=0.01)  # float32 has a little less than 0.01
    torch.testing.assert_close(masked(x, mask, weights, 0.99), torch.tensor([[1.0], [0.0]]))
    for bad in (0.0099, torch.nan):
        with pytest.raises(RuntimeError, match=r"masked: weights\[1\] must be at least 0\.01"):
            masked(x, mask, torch.tensor([1, bad]), 1.0)
    for bad, device in ((0.0, "cpu"), (torch.nan, "cpu"), (0.0, "meta")):
        with pytest.raises(RuntimeError, match="masked: eps must be at least 1e-05"):
            package.masked(x.to(device), mask.to(device), weights.to(device), bad)


def test_a_call_checks_it_unless_the_caller_holds_as_much(write):
    file = yaml.safe_load(TEXT)
    caller = yaml.safe_load(TEXT.replace("at least 0.01", "at least 0.0"))["ops"]["masked"]
    file["ops"]["caller"] = caller | {"steps": [{"call": {"op": "masked(...)", "into": "out"}}]}
    op = read_spec(write(yaml.safe_dump(file, sort_keys=False))).ops["caller"]
    with pytest.raises(Refusal, match=r"must be at least 0\.01"):
        interpret(
            op, {"x": torch.ones(1, 1), "mask": t(1).bool(), "weights": torch.zeros(1), "eps": 1.0}
        )


def test_raising_it_breaks_callers(write):
    raised = read_spec(write(TEXT.replace("at least 1e-5", "at least 1e-4")))
    assert "'eps' must now hold more" in breaks(SPEC, raised)[0]
    assert breaks(raised, SPEC) == []


@pytest.mark.parametrize("seed", range(3))
def test_opcheck_passes_a_right_nan_and_shows_the_call_that_it_fails(package, monkeypatch, seed):
    call = {"x": torch.rand(3), "temperature": 0.0}
    assert package.checked(**call).isnan().all()
    monkeypatch.setattr(trials, "sample", lambda *_: (call, None))
    trials.opcheck(Kernels(package), SPEC.ops["checked"], seed)
    monkeypatch.setattr("plain_forms_ops._fake._fake_checked", lambda x, _: x.new_empty(9))
    with pytest.raises(Mismatch, match=r"in the call\nchecked\(\n.*\n    temperature=0\.0,"):
        trials.opcheck(Kernels(package), SPEC.ops["checked"], seed)


ROWS = """\
format: 1
namespace: hinted
ops:
  f:
    args:
      x: {type: Tensor, dtype: float32, shape: [N, D]}
      m: {type: Tensor, dtype: bool, shape: [N]}
      w: {type: "float?"}
      offsets: {type: Tensor, dtype: int64, shape: [B + 1], holds: offsets within N}
    returns: {out: {like: x}}
    let: {bag: "segment(offsets, b)"}
    steps:
      - map:
          for: [b in B, i in bag]
          write:
            out[i]: >-
              VALUE
"""


@pytest.mark.parametrize(
    ("habit", "form"),
    [
        ("x[i, :]", "x[i]"),
        ("x[i, ...]", "x[i]"),
        ("torch.exp(x[i])", "exp(x[i])"),
        ("x[i].exp()", "exp(x[i])"),
        ("F.relu(x[i])", "relu(x[i])"),
        ("x[i].mean(-1)", "mean(x[i])"),
        ("torch.where(m[i], x[i], 0.0)", "x[i] if m[i] else 0.0"),
        ("pow(x[i] + 1, 2)", "(x[i] + 1) ** 2"),
        ("float('-inf')", "-inf"),
        ("math.inf", "inf"),
        ("x[i] ^ 2", "x[i] ** 2"),
        ("sum(x[bag])", "sum(x[j] for j in bag)"),
        ("x[i] @ x[i]", "dot(x[i], x[i])"),
        ("x[i].max(-1)", "max(x[i])"),
        ("torch.sum(x[i], dim=-1)", "sum(x[i])"),
        ("x[i] / rsqrt(x[i])", "(1.0 / sqrt(x[i]))"),
        ("float(m[i] & (i > 0))", "m[i] and (i > 0)"),
        ("float(~m[i])", "not m[i]"),
        ("float(w is not None)", "given(w)"),
    ],
)
def test_a_habit_gets_the_form_to_write_and_that_is_accepted(write, habit, form):
    with pytest.raises(SpecError) as raised:
        read_spec(write(ROWS.replace("VALUE", habit)))
    assert form in raised.value.mistakes[0].hint
    read_spec(write(ROWS.replace("VALUE", f"float({form})")))


def test_two_bools_make_no_number(write):
    with pytest.raises(SpecError, match="both operands are bools"):
        read_spec(write(ROWS.replace("VALUE", "m[i] + m[i]")))


LETS = """\
format: 1
namespace: lets
ops:
  parent:
    args: {x: {type: Tensor, dtype: int64, shape: [N]}}
    returns: {y: {like: x}}
    let: {twice: "2 * x[i]"}
    steps: [{map: {for: i in N, let: {thrice: "3 * x[i]"}, write: {y: PARENT}}}]
  child:
    extends: parent
    steps: [{map: {write: {y: CHILD}}}]
"""


@pytest.mark.parametrize(
    ("parent", "child", "unused"),
    [("twice + thrice", "i", []), ("i", "twice + thrice", []), ("twice", "twice", ["thrice"])],
)
def test_a_let_is_unused_only_if_no_op_that_has_it_uses_it(write, parent, child, unused):
    spec = read_spec(write(LETS.replace("PARENT", parent).replace("CHILD", child)))
    assert [w.text for w in spec.warnings] == [f"warning: '{n}' is never used" for n in unused]
