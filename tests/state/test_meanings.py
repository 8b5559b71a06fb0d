"""What scans, draws and updates mean, on the interpreter, and what is refused."""

import math
import re
from pathlib import Path

import pytest
import torch

from every_pass import assert_holds_after_every_pass, written_in
from jagforge.backend import render
from jagforge.check import read_spec
from jagforge.diagnostics import UserError
from jagforge.passes import lowered
from jagforge.reference import interpret
from jagforge.reference.gradients import gradients
from jagforge.reference.work import Meter
from support import t

SPEC = read_spec(Path(__file__).with_name("interpreted.yaml"))


def doubles(*values):
    return t(*values, dtype=torch.float64)


@pytest.mark.parametrize("name", written_in(SPEC))
def test_after_every_pass(name):
    assert_holds_after_every_pass(SPEC, name)


def test_their_code_can_be_written():
    assert any(name.endswith(".cuh") for name in map(str, render(SPEC)))


@pytest.mark.parametrize(("x", "u"), [(1.0, math.nan), (math.inf, 1.0)])
@pytest.mark.parametrize("name", ["optional_product", "optional_columns"])
def test_a_product_that_is_left_out_reaches_no_gradient(name, x, u):
    call = {"x": doubles([x], [x]), "u": doubles([u]), "mixes": False}
    found = gradients(SPEC, SPEC.ops[name], call, {"out": doubles([1], [1])})
    assert found["x"].tolist() == [[2], [1]] and found["u"].tolist() == [[0]]


def test_a_state_that_nothing_uses_has_no_gradient():
    found = gradients(SPEC, SPEC.ops["roots"], {"x": doubles(4, 0)}, {"out": doubles(1, 1)})
    assert found["x"].tolist() == [0.25, 0]


def test_a_read_of_the_row_before_gets_its_own_gradient():
    call, upstream = {"x": doubles(1, 1, 1, 1)}, {"out": doubles(1, 10, 100, 1000)}
    assert gradients(SPEC, SPEC.ops["delayed"], call, upstream)["x"].tolist() == [100, 1000, 0, 0]


def test_a_step_sees_the_old_values_and_the_next_step_the_new():
    call = {"table": doubles([1], [2], [3]), "to": t(0, 1), "sources": t(1, 0)}
    after, *_ = interpret(SPEC.ops["copy_rows"], call)
    assert after.tolist() == [[1], [2]]


def test_a_later_step_reads_the_new_counts():
    seen, *_ = interpret(SPEC.ops["count_ids"], {"counts": t(10, 20), "users": t(1, 0, 1)})
    assert seen.tolist() == [22, 11, 22]


def test_a_temporary_by_position_follows_the_ids():
    op = SPEC.ops["averages"]
    call = {"table": doubles([8], [1], [16]), "ids": t(2, 0, 2), "x": doubles([0], [4], [2])}
    assert interpret(op, call)[0].tolist() == [[6], [1], [5]]
    assert [size.name for size in op.tensors["new"].shape] == ["N", "D"]


def test_an_update_reads_its_old_row_once():
    meter = Meter(1 << 20)
    interpret(lowered(SPEC.ops["halve"]), {"table": torch.ones(3, 50).double()}, runner=meter)
    assert meter.work == 3 * 50


OP = """
format: 1
namespace: mistaken
ops:
  op:
    args:
      x: {type: Tensor, dtype: float32, shape: [N, D]}
      w: {type: Tensor, like: x, shape: [D, E]}
      counts: {type: Tensor, dtype: int64, shape: [N], mutable: true}
    returns: {out: {like: x}}
    steps: [STEPS]
"""
OUT = 'map: {for: i in N, write: {"out[i]": "x[i]"}}'
COUNT = 'map: {for: i in N, update: {"counts[i]": 1}}'


def scan(state="h: 0.0", following='h: "h + x[i]"', more='write: {"out[i]": next.h}'):
    return f"{COUNT}, scan: {{for: i in N, state: {{{state}}}, next: {{{following}}}, {more}}}"


def written(value):
    return f'{COUNT}, map: {{for: i in N, write: {{"out[i]": "{value}"}}}}'


@pytest.mark.parametrize(
    ("steps", "words"),
    [
        (scan("", ""), "a scan needs a state"),
        (scan("h: 0.0, c: 0.0"), "the state 'c' has no next value"),
        (scan(following='h: "x[i]", g: 1'), "'g' is not a state"),
        (scan("h: true"), "'h' starts as"),
        (scan('h: "x[0]"', 'h: "h @ w"'), "'h' is a row of width D, but this has width E"),
        (scan('h: "x[i]"'), "'i'"),
        (scan(following="h: next.h"), "next.h"),
        (scan(more="reverse: true"), "the step writes nothing"),
        (written("dropout(x[i], 1.5, i)"), "a probability must be from 0 to 1"),
        (written("dropout(x[i], x[i, 0], i)"), "the host must know the probability"),
        (written("x[i] * uniform(0.5)"), "integer"),
        (written("x[counts[i]]"), "may fail on what line"),
        (written("sum(x[j] for j in occurrences(i))"), "distinct"),
        (f'{OUT}, map: {{for: i in N, update: {{"x[i]": 1.0}}}}', "mutable"),
        (f'{OUT}, map: {{for: i in N, write: {{"counts[i]": 1}}}}', "update"),
        (f"{OUT}, map: {{for: r in distinct(x), update: {{'counts[r]': 1}}}}", "integer"),
        (f"{OUT}, {COUNT}]\n    backward: [derived", "does not apply to an op with a mutable"),
    ],
)
def test_a_mistake_is_named(write, steps, words):
    text = OP.replace("STEPS", steps).replace("[derived]", "derived")
    with pytest.raises(UserError, match=re.escape(words)):
        read_spec(write(text))


@pytest.mark.parametrize("optional", [False, True])
def test_results_that_torch_cannot_trace_beside_an_update_get_a_warning(write, optional):
    text = OP.replace("STEPS", f"{COUNT}, {OUT}")
    if optional:
        text = text.replace("{like: x}", "{like: x, when: N > 0}")
        text = text.replace("for: i in N, write", "when: N > 0, for: i in N, write")
    assert ("cannot trace" in str(read_spec(write(text)).warnings)) == optional
