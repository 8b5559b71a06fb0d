"""Sizes and conditions that only an optional argument or an expression gives."""

from pathlib import Path

import pytest

from every_pass import assert_holds_after_every_pass, written_in
from jagforge.check import read_spec

SPEC = read_spec(Path(__file__).with_name("implied_sizes.yaml"))


@pytest.mark.parametrize("name", written_in(SPEC))
def test_on_the_interpreter(name):
    assert_holds_after_every_pass(SPEC, name)
