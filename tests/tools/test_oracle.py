"""Values and gradients are plain PyTorch's, on zeros of both signs, infinities, NaN and ties."""

import re
from dataclasses import replace

import pytest

from devtools import ROOT
from devtools.oracle import expressions
from devtools.oracle.cases import listed_cases, random_case
from devtools.oracle.compare import Trial
from jagforge.frontend.functions import FUNCTIONS
from jagforge.ir import primitives as p
from jagforge.testing.compare import Mismatch
from support import DEVICE

LISTED = listed_cases()
COMPILED = [*LISTED, *map(random_case, range(4))]


def check(trial, case):
    counts = [trial.check(case, which) for which in range(len(case.expressions))]
    compared, total = map(sum, zip(*counts, strict=True))
    assert compared > 0.9 * total


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    return Trial(COMPILED, "oracle", tmp_path_factory.mktemp("oracle"), True, DEVICE)


@pytest.mark.kernels
@pytest.mark.parametrize("case", COMPILED, ids=lambda case: case.name)
def test_the_kernels(compiled, case):
    check(compiled, case)


@pytest.mark.parametrize("seed", range(4, 34))
def test_random_expressions_on_the_interpreter(seed, tmp_path):
    case = random_case(seed)
    check(Trial([case], f"oracle_{seed}", tmp_path, False), case)


def test_the_list_has_every_function():
    text = " ".join(
        text for case in LISTED for text in (*case.expressions, case.entry["let"]["bag"])
    )
    assert set(re.findall(r"(\w+)\(", text)) == set(FUNCTIONS)


def test_the_plain_side_imports_nothing_of_jagforge():
    imports = re.findall(
        r"^(?:from|import) (\S+)", (ROOT / "devtools/oracle/plain.py").read_text(), re.M
    )
    assert "torch" in imports
    assert not [name for name in imports if name.startswith((".", "jagforge"))]


def test_a_mistake_that_the_interpreter_shares_is_caught(monkeypatch, tmp_path):
    monkeypatch.setattr(p, "minus", lambda value: p.sub(p.const(0, value.kind), value))
    assert "-{x}" in expressions.ON_FLOATS
    case = replace(LISTED[0], expressions=("-{x}",))
    with pytest.raises(Mismatch, match=r"is 0\.0, but torch gives -0\.0"):
        Trial([case], "oracle_mistaken", tmp_path, False).check(case, 0)
