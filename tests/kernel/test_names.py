"""No name of a user's can meet one of C++, of a header or of the generated code."""

import re
from pathlib import Path

import pytest
import torch

import jagforge
from jagforge.backend import render
from jagforge.check import read_spec
from jagforge.kernel.names import Names
from support import SPEC, OnDevice, t

FILE = Path(__file__).with_name("names.yaml")
_NOT_CODE = re.compile(r'//.*|/\*.*?\*/|".*"')


@pytest.mark.kernels
def test_an_op_whose_names_are_all_taken():
    own, x = OnDevice(jagforge.load(FILE)), torch.arange(6.0).view(3, 2)
    assert own.scaled(x, t(0, 2, 3), 2, 0.5).tolist() == [[11, 16], [19, 21.5]]
    assert torch.equal(own.op_scaled_2_rows(x, t(3, 5), 3), x[[0, 2]])


def words_of_code(text):
    sources = (code for path, code in render(read_spec(text)).items() if path.startswith("csrc/"))
    return [word for code in sources for word in re.findall(r"\w+", _NOT_CODE.sub("", code))]


@pytest.mark.parametrize("name", ["team", "run", "k", "total", "real", "report_disorder", "hoist"])
def test_a_name_changes_only_the_words_that_end_in_an_underscore(write, name):
    renamed = write(re.sub(rf"\b{name}\b", "harmless", FILE.read_text()))
    pairs = zip(words_of_code(FILE), words_of_code(renamed), strict=True)
    changed = [(taken, harmless) for taken, harmless in pairs if taken != harmless]
    assert changed and all(word.endswith("_") for pair in changed for word in pair)


def test_a_users_name_has_the_plain_spelling_and_no_other_gets_it():
    names = Names(["sum_", "sum", "sum2"])
    assert [names["sum"], names["sum2"], names["sum_"], names.fresh("sum")] == [
        f"sum{suffix}_" for suffix in ("", 2, 3, 4)
    ]


def test_a_step_that_ops_share_is_named_after_none_of_them():
    files = render(SPEC)
    for op in SPEC.ops.values():
        called = re.findall(r"steps::op_(\w+)_\d+_\w+\(", files[f"csrc/ops/{op.name}.h"])
        assert {SPEC.ops[name].family for name in called} <= {op.family}
    assert "steps::check_offsets_" in files["csrc/ops/target_attention.h"]
    cited = {
        entry for text in files.values() for entry in re.findall(r", entry (\w+),", text[:300])
    }
    assert cited == {op.name for op in SPEC.ops.values() if op.owner is None}
