"""The tools on ops that update or draw. The kernels are plain PyTorch, so they can have faults."""

import json
import re
from dataclasses import replace
from functools import partial

import pytest
import torch
import yaml

from devtools import ROOT
from jagforge.check import read_spec
from jagforge.compat import breaks
from jagforge.explain import explain
from jagforge.reference import interpret
from jagforge.reference.user_code import reference_of
from jagforge.schema import json_schema
from jagforge.testing import speed, trials
from jagforge.testing.compare import Kernels, Mismatch, verdict
from jagforge.testing.large_calls import large_call
from jagforge.testing.samples import sample
from support import SPEC as SHIPPED
from support import optional_module, t

SOURCE = ROOT / "tests/pytorch/state.yaml"
SPEC = read_spec(SOURCE)
DESCEND, DROPPED = SPEC.ops["descend"], SPEC.ops["dropped"]


class Plain(Kernels):
    def overload(self, op):
        function = partial(self.package)
        function.namespace = "state"
        return function


def descending(ids, grads=1.0):
    return {"table": torch.ones(3, 2), "ids": ids, "grads": torch.full((len(ids), 2), grads)}


def nudging(row):
    def descend(table, ids, grads):
        table.index_add_(0, ids, -grads)
        table[row] += 2**-23

    return Plain(descend)


def test_only_an_updated_element_may_round():
    call = descending(t(0, 0), grads=0.0)  # so the update leaves its row as it was
    nudging(0).hold_to(DESCEND, call, interpret(DESCEND, call))
    with pytest.raises(Mismatch, match="changed element 2 of table, which no update names"):
        nudging(1).hold_to(DESCEND, call, interpret(DESCEND, call))
    with pytest.raises(Mismatch, match="table is\n"):
        Plain(lambda **_: None).hold_to(DESCEND, call := descending(t(1)), interpret(DESCEND, call))


def test_a_call_that_is_refused_after_a_write_fails():
    refusal = verdict(DESCEND, call := descending(t(0, 3)))

    def too_late(table, **_):
        table[0] -= 1
        raise RuntimeError(str(refusal))

    with pytest.raises(Mismatch, match="it failed, but has changed table"):
        Plain(too_late).hold_to(DESCEND, call, refusal)


def test_an_example_and_a_reference_are_held_to_the_final_value():
    right, (example,) = Plain(reference_of(SPEC, DESCEND)), DESCEND.examples
    with pytest.raises(Mismatch, match="another result: table is"):
        trials.example(right, DESCEND, replace(example, returns={"table": example.args["table"]}))
    with pytest.raises(Mismatch, match="the op and its reference differ"):
        for seed in range(4):
            trials.reference(Plain(lambda **_: None), SPEC, DESCEND, seed, 8)


def test_drawn_calls_have_keys_and_mostly_true_probabilities():
    calls = [sample(DROPPED, seed)[0] for seed in range(40)]
    assert len({int(call["key_"]) for call in calls}) == 40
    assert 28 <= sum(0 < call["p"] < 1 for call in calls) < 40


def test_a_reference_without_a_key_gets_calls_that_draw_nothing(write):
    source = write("def dropped(x, p):\n    assert p == 0\n    return x\n", "keyless.py")
    op = replace(DROPPED, reference=f"{source}:dropped")
    for seed in range(4):
        trials.reference(Plain(reference_of(SPEC, DROPPED)), SPEC, op, seed, 8)
    with pytest.raises(Mismatch, match="the op and its reference differ"):
        for seed in range(4):
            trials.reference(Plain(lambda x, **_: x + 1), SPEC, op, seed, 8)


def test_bench_counts_only_the_rows_that_change():
    call, kernels = descending(t(2, 2)), Plain(reference_of(SPEC, DESCEND))
    assert speed._traffic(kernels, DESCEND, call) == call["ids"].nbytes + 4 * (2 * 2 + 2 * 2)


def test_bench_appends_again_and_again_to_a_cache_with_room():
    op = SHIPPED.ops["jagged_cache_append"]
    append = reference_of(SHIPPED, op)
    call, _ = large_call(Plain(append), op, {}, shrink=500)
    lengths = interpret(op, call)[1]
    assert lengths.sum() == len(call["values"]) > 100
    again = speed._repeatable(op, append, call)
    for _ in range(2):
        again()
        assert torch.equal(call["lengths"], lengths)


def test_explain_names_the_updates_and_the_key():
    text = explain(SPEC, SPEC.ops["advance"])
    assert "Updated in place:\n  counts" in text and "Needs a key:\n  if most > 0" in text
    assert not re.search(r"scratch: \w*counts", text)


def test_compat_minds_mutability_and_not_the_key(write):
    def spec(mutable="", step='write: {"y[i]": "x[i]"}', more=""):
        text = f"""
            format: 1
            namespace: changing
            ops:
              op:
                args: {{x: {{type: Tensor, dtype: float32, shape: [N]{mutable}}}{more}}}
                returns: {{y: {{like: x}}}}
                steps: [map: {{for: i in N, {step}}}]"""
        return read_spec(write(text))

    drawing = 'write: {"y[i]": "dropout(x[i], 0.5, i)"}'
    assert not breaks(spec(), spec(step=drawing))
    assert not breaks(spec(step=drawing), spec(step=drawing, more=", n: {type: int, default: 0}"))
    updating = spec(", mutable: true", 'write: {"y[i]": "x[i]"}, update: {"x[i]": 0.0}')
    assert ["'x' is now updated in place" in text for text in breaks(spec(), updating)] == [True]
    assert ["'x' is no longer updated" in text for text in breaks(updating, spec())] == [True]


def test_the_json_schema_knows_the_keys():
    jsonschema, schema = optional_module("jsonschema"), json.loads(json_schema())
    jsonschema.validate(yaml.safe_load(SOURCE.read_text()), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(yaml.safe_load(SOURCE.read_text().replace("true", "[1]")), schema)
