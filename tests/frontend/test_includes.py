"""A package that is made of several files."""

import shutil

import pytest

import jagforge
from devtools import ROOT
from jagforge.backend import render
from jagforge.check import read_spec
from jagforge.cli import main
from jagforge.reference.user_code import reference_of
from support import op_file


def part(name, more="", value="x[i] + 1"):
    return op_file("unused", value).replace("step_up", name).replace("ops:", f"{more}\nops:")


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(**texts):
        for name, text in texts.items():
            path = tmp_path / f"{name.replace('_', '/')}.yaml"
            path.parent.mkdir(exist_ok=True)
            path.write_text(text)
        return (tmp_path / "top.yaml").relative_to(tmp_path)

    return write


def test_files_share_ops_and_dtype_sets_and_are_read_once(files):
    top = files(
        top=part("first", "include: [sub/*.yaml, sub/b.yaml]\ndtypes: {small: [int8, int16]}"),
        sub_a="format: 1\ninclude: b.yaml\nops: {second: {extends: third}, last: {extends: first}}",
        sub_b=part("third", "dtypes: {small: [int16, int8]}").replace("int64", "small"),
    )
    spec = read_spec(top)
    assert list(spec.ops) == ["first", "second", "last", "third"]
    assert [dtype.name for dtype in spec.ops["second"].tensor("x").dtypes] == ["int8", "int16"]
    assert "from sub/b.yaml, entry third," in render(spec)["csrc/ops/third.h"]


def test_references_and_patterns_are_found_from_their_own_file(files, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "theirs")
    spec = read_spec(
        files(
            top="format: 1\nnamespace: mine\ninclude: [theirs/sort_bags.yaml, theirs/last_k.yaml]"
        )
    )
    assert spec.namespace == "mine"
    assert "csrc/patterns/sort_runs.h" in render(spec)
    assert reference_of(spec, spec.ops["last_k"]).__name__ == "last_k"


def test_moving_an_op_to_another_file_is_compatible_and_losing_the_file_is_not(files):
    files(old=part("one") + "  two: {extends: one}", other=part("two"), less=part("one"))
    top = files(top=part("one", "include: other.yaml"))
    assert main(["compat", "old.yaml", str(top)]) == 0
    assert main(["compat", str(top), "less.yaml"]) == 1


@pytest.mark.parametrize(
    ("top", "other", "message"),
    [
        ("include: othre.yaml", part("two"), r"top.yaml:3:10: there is no file(?s:.*)'other.yaml'"),
        ("include: '*.yml'", part("two"), r"top.yaml:3:10: no file matches \*.yml"),
        ("include: [[]]", part("two"), "top.yaml:3:11: expected the path of a file"),
        ("include: top.yaml", part("two"), "top.yaml:3:10: .*cycle"),
        ("", part("two", "include: ./top.yaml"), "other.yaml:3:10: .*cycle"),
        ("", part("one"), r"other.yaml:5:3: another file has an op 'one'(?s:.*)5 of top.yaml"),
        ("", part("two", value="z"), "other.yaml:14:16: unknown name 'z'"),
        ("", "ops: {}", "other.yaml:1:1: the key 'format' is missing"),
        ("", "a: [", "other.yaml:.*invalid YAML"),
        (
            "include: other.yaml\ndtypes: {few: int8}",
            part("two", "dtypes: {few: int16}"),
            "top.yaml:4:10: another file has other dtypes in the set 'few'",
        ),
    ],
    ids=range(10),
)
def test_a_mistake_is_shown_in_its_own_file(files, top, other, message):
    with pytest.raises(jagforge.SpecError, match=message) as caught:
        read_spec(files(top=part("one", top or "include: other.yaml"), other=other))
    assert len(caught.value.mistakes) == 1


def test_ops_of_two_files_cannot_extend_each_other(files):
    top = "format: 1\nnamespace: n\ninclude: other.yaml\nops: {one: {extends: two}}"
    with pytest.raises(jagforge.SpecError, match="extend each other"):
        read_spec(files(top=top, other="format: 1\nops: {two: {extends: one}}"))
