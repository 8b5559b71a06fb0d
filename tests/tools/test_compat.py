"""`jagforge compat` fails on each change that breaks a caller, and on no other."""

import pytest

from devtools import ROOT
from jagforge.check import read_spec
from jagforge.cli import main
from jagforge.compat import breaks
from support import SPEC

LAST_K = (ROOT / "examples/last_k.yaml").read_text()
K = "      k: {type: SymInt, holds: at least 0, default: 3}\n"
BASE = LAST_K.replace(K.replace(", default: 3", ""), K).split("    examples:")[0]
IDS = "      ids: {type: Tensor, dtype: [int32, int64], shape: [N]}\n"


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"default: 3": "default: 4"}, "the default 3 of 'k' is now 4"),
        ({"[int32, int64], shape: [N]": "int64, shape: [N]"}, "no longer takes int32"),
        ({IDS: "", "    args:\n": "    args:\n" + IDS}, "'ids' moved from place 2 to 1"),
        ({K: "      m: {type: int}\n" + K}, "'m' has no default"),
        ({"  last_k:": "  last:"}, "the op is gone"),
        ({"at least 0": "at least 5"}, "'k' must now hold more"),
        (
            {"shape: [N]}": "shape: [B]}", "summing to N": "summing to B"},
            "'ids' must now have another shape",
        ),
        ({"summing to": "within", "[N]": "[Q]", " N}": " Q}"}, None),
        ({"shape: [N]}": "shape: [N], flat: true}"}, None),
        ({"recent": "latest"}, "the namespace 'recent' is now"),
        ({"{like: lengths}": "{dtype: int64, shape: [B]}"}, "the dtype of 'new_lengths' changed"),
        (
            {
                "    let:": "      more: {like: new_ids}\n    let:",
                "ids: ids}": "ids: ids, more: ids}",
                "like: new_ids": "like: ids, shape: [M]",
            },
            "`extends`",
        ),
        ({K: K + "      m: {type: int, default: 0}\n"}, None),
        (
            {
                "[int32, int64], shape: [N]": "any, shape: [N]",
                "min(lengths[b], k)": "min(k, lengths[b])",
            },
            None,
        ),
    ],
)
def test_compat(write, capsys, changes, words):
    new = BASE
    for old, replacement in changes.items():
        assert old in new
        new = new.replace(old, replacement)
    assert main(["compat", str(write(BASE, "old.yaml")), str(write(new))]) == bool(words)
    assert (words or "keeps every declaration") in capsys.readouterr().out


WIDE = """\
format: 1
namespace: wide
ops:
  op:
    args:
      tables: {type: "Tensor[]", each: g in G, dtype: floating, shape: ["R[g]", D]}
      picks:
        {type: "Tensor[]", each: g in G, dtype: int64, shape: ["K[g]"], holds: "index below R[g]"}
      spare: {type: "Tensor[]", each: g in G, dtype: int64, shape: ["K[g] + 2", ...]}
      caps: {type: "SymInt[]", shape: [G]}
      ends: {type: Tensor, dtype: int64, shape: [B + 1], holds: offsets within N}
      x: {type: Tensor, dtype: floating, shape: [N, ...]}
      y: {type: Tensor, dtype: floating, shape: [N, W]}
      beside: {type: bool}
      wanted: {type: bool}
    returns:
      packed: {like: tables, parts: g in G, shape: ["K[g]", D], side_by_side: beside}
      marks: {dtype: int64, shape: [B + 1], when: wanted}
      copy: {like: x}
    steps:
      - row_gather:
          {for: [g in G, "k in K[g]"], from: "tables[g][picks[g][k]]", into: "packed[g][k]"}
      - map: {for: b in B + 1, write: {marks: b}}
      - row_gather: {for: i in N, from: "x[i]", into: "copy[i]"}
"""
LAST = "      wanted: {type: bool}\n"


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"[B + 1], when": "[B], when", "b in B + 1": "b in B"}, "'marks' has another shape"),
        ({"when: wanted": "when: not wanted"}, "'marks' is now present under another"),
        ({"when: wanted": "when: wanted and N > 0"}, "'marks' is now present under another"),
        ({"K[g] + 2": "K[g] + 3"}, "'spare' must now have another shape"),
        ({'+ 2", ...]': '+ 2"]'}, "'spare' must now have another shape"),
        ({"[N, W]": "[N, D]"}, "'y' must now have another shape"),
        ({"[N, W]}": "[N, W], view: [N, 2, D]}"}, "'y' must now have another shape"),
        ({"dtype: floating, shape: [N, W]": "like: x, shape: [N, W]"}, "must now be that of x"),
        ({"shape: [G]": "shape: [D]"}, "'caps' must now have another number of items"),
        ({"side_by_side: beside": "side_by_side: wanted"}, "parts of 'packed' now lie otherwise"),
        ({", side_by_side: beside": ""}, "parts of 'packed' now lie otherwise"),
        ({"below R[g]": "below D"}, "'picks' must now hold more"),
        ({"within N": "within W"}, "'ends' must now hold more"),
        ({"within N": "within N // 2"}, "'ends' must now hold more"),
        ({"offsets within N": "lengths within N"}, "'ends' must now hold more"),
        ({"within N": "within N + 1"}, None),
        ({"offsets within N": "ascending"}, None),
        ({"below R[g]": "into tables[g]"}, None),
        ({"g in G": "t in T", "[g]": "[t]", "[G]": "[T]", "R[": "rows[", "K[": "n["}, None),
        ({"[B + 1]": "[E]", "b in B + 1": "b in E"}, None),
        ({"[N, W]": "[N, ...]"}, None),
        ({"[N, W]": "[sizes...]"}, None),
        ({"[N, W]": "[all], flat: true"}, None),
        ({"K[g] + 2": "extra[g]"}, None),
        ({'spare: {type: "Tensor[]"': 'spare: {type: "Tensor[]?"'}, None),
        (
            {
                LAST: LAST + "      also: {type: bool, default: true}\n",
                ": wanted}": ": wanted and also}",
            },
            None,
        ),
        (
            {
                LAST: LAST + "      also: {type: bool, default: false}\n",
                ": wanted}": ": wanted and also}",
            },
            "'marks' is now present under another",
        ),
    ],
)
def test_every_shape_condition_and_bound_counts(write, changes, words):
    new = WIDE
    for old, replacement in changes.items():
        assert old in new
        new = new.replace(old, replacement)
    found = breaks(read_spec(write(WIDE, "old.yaml")), read_spec(write(new)))
    assert [words in text for text in found] == [True] if words else not found


@pytest.mark.parametrize(
    ("backward", "words"),
    [
        ("none", "'x' no longer has a gradient"),
        ("op(grad.a, x).a", "'x' no longer gets a gradient from 'b'"),
    ],
)
def test_a_gradient_must_stay_whole(write, backward, words):
    text = """\
format: 1
namespace: two
ops:
  op:
    args: {x: &numbers {type: Tensor, dtype: float32, shape: [N]}, y: *numbers}
    returns: {a: {like: x}, b: {like: x}}
    steps: [map: {for: i in N, write: {a: "x[i] + detach(y[i])", b: "x[i]"}}]
    backward: {x: "op(grad.a, grad.b).a"}
"""
    new = text.replace("op(grad.a, grad.b).a", backward)
    (found,) = breaks(read_spec(write(text, "old.yaml")), read_spec(write(new)))
    assert words in found


def test_our_ops_serve_the_callers_of_every_release():
    released = [*map(read_spec, ROOT.glob("tests/released/*/ops.yaml"))]
    assert len(released) >= 2
    assert [breaks(old, SPEC) for old in (*released, SPEC)] == [[]] * (len(released) + 1)
