"""The key `modules`, which gives `take_over()` a keyword."""

import pytest

from jagforge.backend import render
from jagforge.check import read_spec
from jagforge.cli import main
from jagforge.compat import breaks
from support import op_file

PLAIN = op_file("mine")


def with_modules(entry):
    return f"{PLAIN}modules:\n  {entry}\n"


def test_a_group_is_a_keyword_that_a_later_version_must_keep(write):
    plain = read_spec(write(PLAIN, "plain.yaml"))
    served = read_spec(write(with_modules("layers: {of: theirs, from: mine.layers}")))
    assert "    *,\n    layers: bool | None = None,\n" in render(served)["__init__.py"]
    assert '"layers": _stand_in.Modules("theirs", "mine.layers")' in render(served)["_take_over.py"]
    assert "    *,\n" not in render(plain)["__init__.py"]
    assert breaks(plain, served) == []
    assert breaks(served, plain) == ["take_over() no longer takes 'layers'; keep its entry"]


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ("devices: {of: a, from: b}", "take_over() already has an argument 'devices'"),
        ("class: {of: a, from: b}", "'class' is a Python keyword"),
        ("layers: {of: a.b, from: b}", "expected a top-level package"),
        ("layers: {of: a, from: b/c.py}", "expected a module, as 'package.module'"),
        ("layers: {of: a}", "the key 'from' is missing"),
    ],
)
def test_a_mistake_in_a_group(write, capsys, entry, words):
    assert main(["check", str(write(with_modules(entry)))]) == 1
    assert words in capsys.readouterr().err
