"""YAML as people save it gives the clean file's result, or a message that names the cause."""

import ast
import json
import keyword
import re

import pytest
import torch
import yaml

import jagforge
from devtools import ROOT, SOURCE
from jagforge.backend import render, render_reference
from jagforge.check import read_spec
from jagforge.schema import json_schema
from support import op_file, optional_module

CLEAN = op_file("forms").replace("int64", "float32")

SAME = {
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "UTF-16": CLEAN.encode("utf-16"),
    "UTF-16 without a mark": CLEAN.encode("utf-16-be"),
    "document markers": f"---\n{CLEAN}...\n",
    "float": CLEAN.replace("float32", "float"),
    "torch.float32": CLEAN.replace("float32", "torch.float32"),
    "anchor": CLEAN.replace("x: {type", "&name x: {type").replace("like: x", "like: *name "),
    "merge key": CLEAN.replace("{type: Tensor,", "{<<: {type: Tensor, shape: [Q]},"),
    "JSON": json.dumps(yaml.safe_load(CLEAN)),
}
REFUSED = {
    "indent with spaces, not tabs": CLEAN.replace("    args:", "\targs:"),
    "put quotes around text that has '\\['": CLEAN.replace(
        "write:\n            y: x[i] + 1", "write: {y: x[i]}"
    ),
    "duplicate key 'namespace'": CLEAN + "namespace: again\n",
    "not UTF-8 or UTF-16": ("# caf\xe9\n" + CLEAN).encode("latin-1"),
    "more than one document": f"{CLEAN}---\n{CLEAN}",
    "NO-BREAK SPACE": CLEAN.replace("namespace: ", "namespace:\u00a0"),
    "Markdown fence": f"```yaml\n{CLEAN}```\n",
    "the file is empty": "# nothing\n",
}


@pytest.mark.parametrize("form", SAME)
def test_the_same_package(write, form):
    assert SAME[form] != CLEAN
    assert render(read_spec(write(SAME[form]))) == render(read_spec(write(CLEAN)))


@pytest.mark.parametrize("cause", REFUSED)
def test_a_message_with_the_cause(write, cause):
    with pytest.raises(jagforge.SpecError, match=rf"(?s)ops.yaml:\d+:\d+: .*{cause}"):
        read_spec(write(REFUSED[cause]))


def test_half_is_float16(write):
    spec = read_spec(write(CLEAN.replace("float32", "half")))
    assert [dtype.name for dtype in spec.ops["step_up"].tensors["x"].dtypes] == ["float16"]


NAMES = """
    min len sum float exp abs
    on no off yes y null new this int double auto template register std jf i64 run call device
    step lane result lifted store lift compute messages Values Lane mode errno linux NULL EOF I
    BUFSIZ assert_ main self torch range list print type Tensor tuple NoneType Ellipsis inf nan
    size enter signature parameters threadIdx dim3 uint8_t size_t unix major minor alloca isnan
    match Sums patterns
""".split()


def accepted(write, text):
    try:
        read_spec(write(text))
    except jagforge.SpecError as error:
        assert re.match(r".*ops.yaml:\d+:\d+: ", str(error))
        return False
    return True


def test_an_awkward_name_works_or_is_refused_at_its_line(write):
    """Each as an op's name, an argument, a size, a result, a `let` and a loop variable."""
    roles = ["OP", "ARG", "SIZE", "OUT", "LET", "VAR"]
    entry = """
  OP:
    args: {ARG: {type: Tensor, dtype: float32, shape: [SIZE]}}
    returns: {OUT: {like: ARG}}
    let: {LET: "ARG[VAR] * 2 + SIZE // 2"}
    steps: [map: {for: VAR in SIZE, write: {OUT: LET}}]
    backward: {ARG: OP(grad.OUT)}"""
    heading, usable = "format: 1\nnamespace: awkward\nops:", {role: [] for role in roles}

    def filled(names):
        return re.sub("|".join(roles), lambda role: names.get(role[0], role[0].lower()), entry)

    for role in roles:
        for name in (*NAMES, *keyword.kwlist):
            if accepted(write, heading + filled({role: name})):
                usable[role].append(name)
        assert {"on", "no", "new", "this"} <= set(usable[role])
        assert not set(keyword.kwlist) & set(usable[role])
    # Turned against each other, the lists give every name every role in few ops.
    common = [name for name in NAMES if all(name in names for names in usable.values())]
    rows = [dict(zip(roles, (common * 2)[at:], strict=False)) for at in range(len(common))]
    rows += [
        {"OP": f"with_{role}_{name}", role: name}
        for role in roles[1:]
        for name in usable[role]
        if name not in common
    ]
    module = jagforge.load(write(heading + "".join(map(filled, rows))))
    for row in rows:
        op, x = getattr(module, row["OP"]), torch.ones(2, requires_grad=True)
        assert op(**{row.get("ARG", "arg"): x}).tolist() == [3, 3]
        assert torch.autograd.grad(op(x).sum(), x)[0].tolist() == [3, 3]
        assert op(x.to("meta")).shape == (2,)


def test_any_text_stays_text(write):
    text = 'a "b" \'c\' """ \\ \\n */ /* ??/ %s %n $x <b> | # \u00e9\u2603 \x07 end\\'
    data = yaml.safe_load(op_file("texts"))
    data["ops"]["step_up"] |= {
        "doc": text + " {{ 1 }}\nmore",
        "require": {"N < 2": text + " {{{N}}}"},
    }
    data["ops"]["step_up"]["args"]["x"]["doc"] = text
    path = write(json.dumps(data), 'odd "name\\.yaml')
    module = jagforge.load(path)
    assert text in module.step_up.__doc__
    for device in ("cpu", "meta"):
        with pytest.raises(RuntimeError) as raised:
            module.step_up(torch.arange(3, device=device))
        assert str(raised.value) == f"step_up: {text} {{3}}"
    assert "\\<b\\> \\| \\#" in render_reference(read_spec(path))
    assert all(
        ast.parse(code) for name, code in render(read_spec(path)).items() if name.endswith(".py")
    )


@pytest.mark.parametrize(
    "path",
    [SOURCE, *sorted([*ROOT.glob("ops/*.yaml"), *ROOT.glob("examples/*.yaml")])],
    ids=lambda p: p.name,
)
def test_the_json_schema_accepts_our_files_and_not_a_misspelt_key(path):
    jsonschema, schema = optional_module("jsonschema"), json.loads(json_schema())
    jsonschema.validate(yaml.safe_load(path.read_text()), schema)
    for old, new in (("shape:", "shap:"), ("type: Tensor", "type: Tenser")):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(yaml.safe_load(path.read_text().replace(old, new)), schema)
