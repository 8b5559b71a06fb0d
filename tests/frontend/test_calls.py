"""An op as a step of another."""

import json
import re
import textwrap

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import jagforge
from devtools import SOURCE
from jagforge import nodes
from jagforge.backend import render
from jagforge.check import read_spec
from jagforge.diagnostics import Report
from jagforge.extension import load_spec
from jagforge.frontend.extend import Resolver
from jagforge.frontend.include import read_files
from jagforge.ir.verifier import verify
from jagforge.passes import stages
from jagforge.reference import interpret
from jagforge.reference.gradients import gradients
from jagforge.selection import only
from jagforge.testing.compare import tensors_in
from jagforge.testing.draws import probabilities
from jagforge.testing.samples import sample
from jagforge.testing.trials import common_dtypes
from support import SPEC, OnDevice, assert_same, t

HEADING = f"format: 1\nnamespace: calls\ninclude: {json.dumps(str(SOURCE))}\nops:\n"
CALLERS = """
  shuffled_sums:
    args:
      order: {type: Tensor, dtype: index, shape: [Q]}
      sizes: {type: Tensor, dtype: index, shape: [p], holds: lengths within R}
      rows: {type: Tensor, dtype: floating, shape: [R, W]}
    returns:
      totals: {like: rows, shape: [Q, W]}
      moved: {like: rows, shape: [M, W]}
    steps:
      - call: {op: "permute_1D_sparse_data(order, sizes, rows)", into: [lengths, moved, _]}
      - call: {op: asynchronous_complete_cumsum(lengths), into: ends}
      - call: {op: "segment_sum_csr(1, ends, moved)", into: totals}
  twice:
    args:
      order: {type: Tensor, dtype: index, shape: [Q]}
      sizes: {type: Tensor, dtype: index, shape: [S]}
      ids: {type: Tensor, dtype: any, shape: [N, ...]}
      extra: {type: "Tensor?", dtype: any, shape: [N, ...], default: null}
    returns:
      back: {like: ids, shape: [K, ...]}
      extra_back: {like: extra, shape: [K, ...]}
    steps:
      - call: {op: "permute_1D_sparse_data(order, sizes, ids, extra)", into: [a, b, c]}
      - call:
          op: permute_1D_sparse_data(order, a, b, c, inverse_permute=true)
          into: [_, back, extra_back]
  nested:
    args:
      order: {type: Tensor, dtype: index, shape: [Q]}
      sizes: {type: Tensor, dtype: index, shape: [S]}
      rows: {type: Tensor, dtype: float32, shape: [R, 2]}
    returns:
      firsts: {like: rows, shape: [Q]}
    steps:
      - call: {op: shuffled_sums(...), into: [sums, _]}
      - map: {for: i in Q, write: {firsts: "sums[i, 0]"}}
    backward: derived
  square:
    args:
      values: {type: Tensor, dtype: any, shape: [N]}
      offsets: {type: "Tensor[]", each: g in G, dtype: index, shape: ["L[g]"]}
      side: {type: SymInt, holds: at least 0}
    returns:
      out: {like: values, shape: ["L[0] - 1", side, side]}
    steps:
      - call: {op: "jagged_to_padded_dense(values, offsets, [side, side], -1)", into: out}
"""


@pytest.fixture(scope="module")
def callers(tmp_path_factory):
    path = tmp_path_factory.mktemp("calls") / "ops.yaml"
    path.write_text(HEADING + CALLERS)
    return only(read_spec(path), ["shuffled_sums", "twice", "nested", "square"])


ROWS = torch.arange(8.0).view(4, 2)
CALLS = {
    "shuffled_sums": (
        {"order": t(2, 0, 2), "sizes": t(2, 1, 1), "rows": ROWS},
        [torch.stack([ROWS[3], ROWS[0] + ROWS[1], ROWS[3]]), ROWS[[3, 0, 1, 3]]],
    ),
    "twice": (
        {"order": t(2, 0, 1), "sizes": t(2, 1, 1), "ids": t(5, 6, 7, 8), "extra": ROWS},
        [t(5, 6, 7, 8), ROWS],
    ),
    "nested": ({"order": t(2, 0), "sizes": t(2, 1, 1), "rows": ROWS}, [torch.tensor([6.0, 2.0])]),
    "square": (
        {"values": t(1, 2, 3), "offsets": [t(0, 2), t(0, 1, 3)], "side": 2},
        [torch.tensor([[[1, -1], [2, 3]]])],
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_the_graph_is_sound_after_every_pass(callers, name):
    call, expected = CALLS[name]
    for _, op in stages(callers.ops[name]):
        verify(op)
        assert_same(interpret(op, call, audit=True), expected)


@pytest.mark.kernels
def test_kernels_and_fake_functions(callers):
    package = load_spec(callers)
    for name, (call, expected) in CALLS.items():
        assert_same([*tensors_in(getattr(OnDevice(package), name)(**call))], expected)
        with FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True):
            fakes = [*tensors_in(getattr(package, name)(**call))]
        assert [(f.dtype, f.dim()) for f in fakes] == [(e.dtype, e.dim()) for e in expected]
    with pytest.raises(RuntimeError, match=r"nested: in permute_1D_sparse_data, permute\[0\] is 7"):
        OnDevice(package).nested(t(7), t(1), ROWS)


def test_a_gradient_is_derived_through_calls(callers):
    op, call = callers.ops["nested"], CALLS["nested"][0] | {"order": t(2, 0, 2)}
    found = gradients(callers, op, call, {"firsts": torch.tensor([1.0, 10.0, 100.0])})
    assert found["rows"].tolist() == [[10, 0], [10, 0], [0, 0], [101, 0]]


def test_what_the_caller_has_checked_is_not_checked_again(callers):
    titles = [step.title for step in callers.ops["shuffled_sums"].steps]
    assert [title for title in titles if "holds lengths" in title] == [
        "sizes holds lengths within R"
    ]


WRAPPED = [
    op
    for op in SPEC.ops.values()
    if not (op.owner or any(tensor.packed for tensor in op.tensors.values()))
]


def plain(node):
    if isinstance(node, nodes.Mapping):
        return {key.text: plain(value) for key, value in node.entries}
    return node.text if isinstance(node, nodes.Scalar) else [*map(plain, node.items)]


@pytest.fixture(scope="module")
def wrappers(tmp_path_factory):
    """For each shipped op, one with its arguments and results whose only step is to call it."""
    report = Report()
    files = read_files(SOURCE, nodes.load(SOURCE, report), report).outermost_first()
    resolved = Resolver([entry for file in files for entry in file.keys["ops"].entries])
    entries = {}
    for op in WRAPPED:
        entry = plain(resolved(op.name))
        step = {"call": {"op": f"{op.name}(...)", "into": [result.name for result in op.results]}}
        kept = {key: entry[key] for key in ("args", "returns", "require", "let") if key in entry}
        derived = {"backward": "derived"} if entry.get("backward") == "derived" else {}
        entries[f"w{op.name}"] = kept | {"steps": [step]} | derived
    path = tmp_path_factory.mktemp("wrappers") / "ops.yaml"
    path.write_text(HEADING + textwrap.indent(json.dumps(entries, indent=1), " "))
    return read_spec(path)


@pytest.mark.parametrize("op", WRAPPED, ids=lambda op: op.name)
def test_any_op_can_be_called(wrappers, op):
    *_, (_, wrapper) = passes = [*stages(wrappers.ops[f"w{op.name}"])]
    for _, graph in passes:
        verify(graph)
    undrawn = dict.fromkeys(probabilities(op), 0.0)  # a call draws numbers of its own
    for seed in range(3):
        call, expected = sample(op, seed, fixed=common_dtypes(op) | undrawn, busy=seed > 0)
        assert_same(interpret(wrapper, call), expected)
    if wrapper.gradients:
        upstream = dict(zip((result.name for result in op.results), expected, strict=True))
        found = gradients(wrappers, wrappers.ops[wrapper.name], call, upstream)
        assert_same([*found.values()], [*gradients(SPEC, op, call, upstream).values()], rounds=True)


def test_a_called_step_is_compiled_once(wrappers):
    name = "block_bucketize_sparse_features"
    files = render(only(wrappers, [name, f"w{name}"]))
    defined = [path for path, text in files.items() if re.search(r"_partition_\w*step \{", text)]
    assert len(defined) == 1


SMALL = """
format: 1
namespace: small
ops:
  add:
    args:
      x: {type: Tensor, dtype: floating, shape: [N]}
      y: {type: Tensor, like: x}
      k: {type: int, default: 1, holds: at least 1}
      w: {type: "Tensor?", dtype: float32, shape: [N], default: null}
    returns:
      z: {like: x}
      v: {like: w}
    steps:
      - map: {for: i in N, write: {z: "x[i] + k * y[i]"}}
      - map: {for: i in N, write: {v: "w[i] if given(w) else 0.0"}}
  caller:
    args:
      a: {type: Tensor, dtype: floating, shape: [A]}
      b: {type: Tensor, like: a, shape: [B]}
      c: {type: Tensor, dtype: floating, shape: [A]}
      d: {type: Tensor, like: a, shape: [A, 2]}
      e: {type: Tensor, dtype: int64, shape: [A]}
      f: {type: "Tensor?", dtype: float32, shape: [A]}
    returns:
      out: RESULT
    steps:
      - call:
          op: CALL
          into: INTO
"""


@pytest.mark.parametrize(
    ("changes", "at", "message"),
    [
        ({"CALL": "ad(a, a)"}, "ad(", "unknown op 'ad'"),
        ({"CALL": "add"}, "add", "expected a call"),
        ({"CALL": "caller(...)"}, "caller", "an op cannot call itself"),
        ({"CALL": "add(a)"}, "add(", "'add' needs the argument 'y'"),
        ({"CALL": "add(a, a, j=2)"}, "j=2", "unexpected argument 'j'"),
        ({"CALL": "add(a, b)"}, "b)", "'b' has the shape [B], but 'y' of 'add' needs [A]"),
        ({"CALL": "add(a, c)"}, "c)", "'c' may differ in dtype from 'a'"),
        ({"CALL": "add(d, a)"}, "d, a", "'d' has the shape [A, 2], but 'x' of 'add' needs [N]"),
        ({"CALL": "add(e, e)"}, "e, e", "'e' may have the dtype int64"),
        ({"CALL": "add(f, f)"}, "f, f", "'f' may be absent"),
        ({"CALL": "add(a, 2)"}, "2)", "expected a tensor"),
        ({"CALL": "add(a, a, 0.5)"}, "0.5", "expected an integer"),
        ({"CALL": "add(a, a, 0)"}, "add(", "this call can never succeed: in add, k is 0"),
        ({"INTO": "out"}, "out", "'add' has 2 result(s)"),
        ({"INTO": "[out, more]"}, "more", "'v' is absent with these arguments"),
        ({"INTO": "[a, _]"}, "a, _", "the name 'a' is already in use"),
        ({"RESULT": "{like: b}"}, "out", "'add' gives the shape [A], but 'out' has [B]"),
        ({"RESULT": "{like: c}"}, "out", "'add' gives another dtype than 'out' has"),
        ({"RESULT": "{like: a, when: A > 1}"}, "out", "'add' gives it always"),
    ],
    ids=lambda value: value if isinstance(value, str) and " " in value else "",
)
def test_a_call_that_cannot_fit_is_a_located_mistake(write, changes, at, message):
    text = SMALL
    for old, new in (
        {"CALL": "add(a, a)", "INTO": "[out, _]", "RESULT": "{like: a}"} | changes
    ).items():
        text = text.replace(old, new)
    with pytest.raises(jagforge.SpecError) as caught:
        read_spec(write(text))
    (mistake,) = caught.value.mistakes
    assert mistake.text.startswith(message)
    assert mistake.location.source[mistake.location.column - 1 :].startswith(at)
