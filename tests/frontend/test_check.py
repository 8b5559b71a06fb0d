"""Mistakes in a YAML file: each is found, at its place, with no compiler."""

from pathlib import Path

import pytest

from devtools import ROOT
from jagforge import SpecError
from jagforge.check import read_spec
from support import assert_ran, cli, op_file, run_script

LAST_K = (ROOT / "examples/last_k.yaml").read_text()
MEAN = (Path(__file__).with_name("mean_by_formula.yaml")).read_text()

# A file, a change to it, the text at which the mistake is reported, and words of the report.
MISTAKES = [
    (LAST_K, "format: 1", "format: 2", "2", "only format 1"),
    (LAST_K, "namespace: recent", "namespace: aten", "aten", "is taken"),
    (LAST_K, "type: SymInt", "type: SymInteger", "SymInteger", "did you mean 'SymInt'"),
    (LAST_K, "int64], shape: [N]", "int65], shape: [N]", "int65", "unknown dtype"),
    (LAST_K, "summing to N", "summing to Q", "Q", "unknown name 'Q'"),
    (LAST_K, "holds: at least 0", "holds: sorted", "sorted", "not something that values can hold"),
    (LAST_K, "min(lengths[b], k)", "min(lenghts[b], k)", "lenghts", "did you mean 'lengths'"),
    (LAST_K, "min(lengths[b], k)", "min(lengths[b, b], k)", "lengths[b, b]", "takes 1 index"),
    (LAST_K, "min(lengths[b], k)", "kept + 1", "kept + 1", "in terms of itself"),
    (LAST_K, "min(lengths[b], k)", "k @ 2", "k @ 2", "only 'map' can multiply"),
    (LAST_K, "length: kept", "length: kept > 0", "kept > 0", "expected an integer"),
    (LAST_K, "length: kept", "length: kept / 2", "kept / 2", "'/' needs a float"),
    (LAST_K, "for: b in B", "for: b in lengths[0]", "lengths[0]", "runs on the host"),
    (LAST_K, "start(lengths,", "start(ids,", "ids", "does not hold lengths"),
    (LAST_K, "segment_copy:", "segment_cpy:", "segment_cpy", "did you mean 'segment_copy'"),
    (LAST_K, "lengths_into:", "length_into:", "length_into", "did you mean 'lengths_into'"),
    (LAST_K, "          lengths_into: new_lengths\n", "", "new_lengths", "no step writes"),
    (LAST_K, "shape: [M]", "shape: [M + 1]", "new_ids", "wrong shape"),
    (LAST_K, "like: ids", "like: lengths", "new_ids", "must be 'like: ids'"),
    (LAST_K, "k: 2}", "k: two}", "two", "expected a value of type SymInt"),
    (LAST_K, "      k: {", "      lambda: {", "lambda", "Python keyword"),
    (LAST_K, "      k: {", "      ids: {", "ids", "duplicate key 'ids'"),
    (MEAN, ").of_values", ").of_value", "_weighted", "which result"),
    (
        MEAN,
        "upstream=grad.means).of_values",
        "upstream=values).of_values",
        "_weighted",
        "must use a 'grad",
    ),
    (
        MEAN,
        "upstream=grad.means).of_values",
        "grad=grad.means).of_values",
        "grad=",
        "unexpected argument",
    ),
    (
        MEAN,
        "values: _weighted_mean_backward(..., upstream=grad.means).of_values",
        "values: grad.means",
        "grad",
        "has the size B where 'values' has N",
    ),
    (MEAN, "      values: _weighted", "      lengths: _weighted", "lengths", "not floating"),
    (
        MEAN,
        "upstream: {type: Tensor, dtype: [float32, float64], shape: [B]}",
        "upstream: {type: Tensor, dtype: [float16], shape: [B]}",
        "_weighted",
        "can never have a dtype",
    ),
    (op_file("t"), "y: {like: x}", "y: {like: x, shape: [2, N]}", "y", "wrong shape"),
    (op_file("t"), "x[i] + 1", "float(x[i])", "float(x[i])", "cannot store a float"),
    (
        op_file("t").replace("[N]", "[N, D]").replace("x[i]", "x[i, d]"),
        "i in N",
        "[d in D, i in N]",
        "[d in D",
        "not in the order",
    ),
    (LAST_K, "[10, 11, 12, 30]", "[[10], [11, 12]]", "[[10]", "equally long"),
    (op_file("t"), "i in N", "i in N >> 1", "N >> 1", "needs a step"),
    (op_file("t"), "- map:", "- mine:", "mine", "unknown pattern"),
    (
        op_file("t"),
        "ops:",
        "patterns: {mine: {writes: [y]}}\nops:",
        "{writes",
        "mine/cpu.h: No such file",
    ),
]


def mistakes(path):
    with pytest.raises(SpecError) as raised:
        read_spec(path)
    return raised.value.mistakes


@pytest.mark.parametrize(
    ("text", "old", "new", "at", "words"), MISTAKES, ids=[m[4] for m in MISTAKES]
)
def test_a_mistake_is_reported_where_it_is(write, text, old, new, at, words):
    assert text.count(old) == 1
    found = [m for m in mistakes(write(text.replace(old, new))) if words in str(m)]
    assert found
    assert found[0].location.source[found[0].location.column - 1 :].startswith(at)


def test_the_command_shows_all_mistakes_as_a_compiler_would(write):
    path = write(LAST_K.replace("lengths[b]", "lenghts[b]").replace("doc:", "dok:"))
    done = cli("check", path.name, cwd=path.parent)
    assert done.returncode == 1
    assert done.stdout.splitlines() == [
        "ops.yaml:6:5: unknown key 'dok' in last_k",
        "    6 |     dok: Keep the last `k` ids of each bag.",
        "      |     ^^^ did you mean 'doc'?",
        "ops.yaml:16:17: unknown name 'lenghts' in step 1 of last_k",
        "   16 |       kept: min(lenghts[b], k)",
        "      |                 ^^^^^^^ did you mean 'lengths'?",
    ]


def test_checking_and_generating_do_not_import_torch(tmp_path):
    script = f"""
        import sys
        from jagforge.cli import main
        assert main(["check", "ops.yaml"]) == 0
        assert main(["generate", "ops.yaml", "-o", "{tmp_path}"]) == 0
        assert "torch" not in sys.modules
    """
    assert_ran(run_script(script))


def test_loading_runs_no_code_from_the_file(write, tmp_path):
    attack = f"__import__('os').mkdir('{tmp_path}/ran')"
    write(attack, "plain.py")
    assert "not part of the language" in str(mistakes(write(op_file("t", attack)))[0])
    tagged = op_file("t", f"!!python/object/apply:os.mkdir ['{tmp_path}/ran']")
    assert "YAML tags" in str(mistakes(write(tagged))[0])
    read_spec(write(op_file("t").replace("    args:", "    reference: plain.py:f\n    args:")))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("default", ["4e-320", "-1e-308", "1e999", ".nan"])
def test_a_default_that_torch_cannot_parse_is_refused_at_its_line(write, default):
    text = op_file("tiny").replace(
        "    returns:", f"      s: {{type: float, default: {default}}}\n    returns:"
    )
    with pytest.raises(SpecError, match=r"ops.yaml:7:\d+: .* cannot be the default"):
        read_spec(write(text))


@pytest.mark.parametrize("place", ["    let: {spare: N + 1}\n", "          let: {spare: N + 1}\n"])
def test_an_unused_name_is_only_a_warning(write, place):
    (warning,) = read_spec(write(op_file("spare") + place)).warnings
    assert "'spare'" in warning.text
