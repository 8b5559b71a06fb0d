"""Ops whose checks and sums the passes move to other steps."""

from pathlib import Path

import pytest

from every_pass import assert_holds_after_every_pass, written_in
from jagforge.check import read_spec

SPEC = read_spec(Path(__file__).with_name("moved_checks.yaml"))


@pytest.mark.parametrize("name", written_in(SPEC))
def test_on_the_interpreter(name):
    assert_holds_after_every_pass(SPEC, name)
