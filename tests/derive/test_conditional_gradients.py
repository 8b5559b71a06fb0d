"""Gradients that pass through conditions, skipped steps and residuals."""

from pathlib import Path

import pytest

from every_pass import assert_holds_after_every_pass, written_in
from jagforge.check import read_spec
from jagforge.ir import primitives as p
from jagforge.ir.analysis import implies, jointly, known_given, untested
from jagforge.ir.sinks import stores_of

SPEC = read_spec(Path(__file__).with_name("conditional_gradients.yaml"))


@pytest.mark.parametrize("name", written_in(SPEC))
def test_on_the_interpreter(name):
    assert_holds_after_every_pass(SPEC, name)


@pytest.mark.parametrize("file", ["conditional_gradients", "derived", "repeats"])
def test_an_optional_tensor_is_there_wherever_it_is_read_with_no_test(file):
    """The passes that keep a sum in a temporary make it only if those tensors are given."""
    for op in read_spec(Path(__file__).with_name(f"{file}.yaml")).ops.values():
        for step, store in ((s, store) for s in op.steps for store in stores_of(s)):
            when = jointly(step.when, store.when)
            for name in (
                own.name for own in untested(p.choice(store.condition, store.value, p.ZERO))
            ):
                assert name in known_given(when) or implies(when, op.tensors[name].when), op.name
