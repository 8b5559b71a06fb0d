"""Graphs that are easily printed wrongly: with clashing names, or a value outside its guard."""

from pathlib import Path

import pytest

from every_pass import assert_holds_after_every_pass, written_in
from jagforge.check import read_spec
from support import assert_ran, cli_here

SPEC = read_spec(Path(__file__).with_name("names_and_scopes.yaml"))


@pytest.mark.parametrize("name", written_in(SPEC))
def test_on_the_interpreter(name):
    assert_holds_after_every_pass(SPEC, name)


def test_on_both_back_ends(capfd):
    assert_ran(cli_here(capfd, "test", SPEC.path, "--calls", 10))
