"""No derived backward does more than a constant times the work of its forward."""

import pytest

from devtools import ROOT
from devtools.random_ops.work import hold_to_forward
from every_pass import assert_holds_after_every_pass, written_in
from jagforge import passes
from jagforge.check import read_spec
from jagforge.passes import lowered
from jagforge.reference import interpret
from jagforge.reference.work import Meter
from jagforge.testing.compare import Mismatch, disagreement
from jagforge.testing.samples import sample
from support import SPEC, read_once

REPEATS = ROOT / "tests/derive/repeats.yaml"
REPEATING = read_spec(REPEATS)


def specs():
    paths = (*ROOT.glob("examples/**/*.yaml"), *ROOT.glob("tests/**/*.yaml"))
    for path in sorted(path for path in paths if "released" not in path.parts):
        if "derived" in path.read_text():
            yield pytest.param(path, id=path.stem)


def counted_in(spec):
    owners = dict.fromkeys(spec.ops[op.owner] for op in spec.ops.values() if op.owner)
    return [hold_to_forward(spec, op, 0) > 0 for op in owners]


def test_the_shipped_ops():
    counted = counted_in(SPEC)
    assert sum(counted) >= 0.9 * len(counted)


@pytest.mark.parametrize("path", list(specs()))
def test_the_ops_of(path):
    counted = counted_in(read_once(path))
    assert sum(counted) >= len(counted) - 1


@pytest.mark.parametrize("name", ["convolution_with_tanh", "pairs_of_pairs"])
def test_a_sum_that_the_kernel_repeats_is_found(monkeypatch, name):
    others = tuple(run for run in passes.PASSES if run is not passes.precompute)
    monkeypatch.setattr(passes, "PASSES", others)
    spec = read_spec(REPEATS)
    with pytest.raises(Mismatch, match=f"the backward of {name} outgrows its forward"):
        hold_to_forward(spec, spec.ops[name], 0)


def test_the_gradient_of_a_fold_is_linear():
    assert hold_to_forward(REPEATING, REPEATING.ops["folded"], 0)


@pytest.mark.parametrize("name", ["jagged_max", "gather_pool", "target_attention"])
def test_the_statements_that_are_counted_give_the_results(name):
    op, meter = SPEC.ops[name], Meter(1 << 20)
    call, expected = sample(op, 0, 12, busy=True)
    assert not disagreement(op, call, interpret(lowered(op), call, runner=meter), expected)
    assert meter.work >= expected[0].numel()


@pytest.mark.parametrize("name", written_in(REPEATING))
def test_on_the_interpreter(name):
    assert_holds_after_every_pass(REPEATING, name)
