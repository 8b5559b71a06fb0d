"""Steps are merged, and a call gives the same results and the same errors as before."""

import pytest

from devtools import ROOT
from jagforge.check import read_spec
from jagforge.ir import primitives as p
from jagforge.ir.expr import walk
from jagforge.ir.tensor import Role
from jagforge.passes import lowered

OP = """
format: 1
namespace: fused
ops:
  f:
    args:
      x: {{type: Tensor, dtype: float32, shape: [N, D]}}
      ids: {{type: Tensor, dtype: int64, shape: [K]}}
      offsets: {{type: Tensor, dtype: int64, shape: [B + 1], holds: offsets within N}}
    returns: {{y: {{like: x, shape: {shape}}}}}
    steps: {steps}
"""


@pytest.fixture
def graph(tmp_path):
    def lower(shape, *steps):
        maps = ", ".join(f"map: {{{step}}}" for step in steps)
        (tmp_path / "f.yaml").write_text(OP.format(shape=shape, steps=f"[{maps}]"))
        return lowered(read_spec(tmp_path / "f.yaml").ops["f"])

    return lower


def temporaries(op):
    return [t.name for t in op.tensors.values() if t.role is Role.TEMPORARY]


def guards(step):
    return [e.value for e in walk(*step.functions["compute"].exprs) if e.op is p.GUARD]


def test_drop_ids_keeps_only_marks():
    op = lowered(read_spec(ROOT / "examples/drop_ids.yaml").ops["drop_ids"])
    assert temporaries(op) == ["lengths_starts_", "marks_", "marks_starts_"]
    assert [step.sink.schedule for step in op.steps if step.levels[-1:] == op.steps[1].levels] == [
        "mark"
    ]
    assert not any(
        "blocked" in text for step in op.steps if step.functions for text in guards(step)
    )


@pytest.mark.parametrize(
    ("value", "reader", "kept"),
    [
        ("x[i] * 2", "sum(t[j] for j in range(0, i))", []),
        ("exp(x[i]) / sum(x[i])", "t[i] + x[i]", []),
        ("exp(x[i])", "sum(t[j] for j in range(0, i))", ["t"]),  # it would be computed for each i
        ("x[ids[i]]", "t[i]", ["t"]),  # its checks come first
        ("x[i] * 2", "t[ids[0]]", ["t"]),  # a failure names the temporary
    ],
)
def test_a_temporary_goes_if_that_costs_nothing(graph, value, reader, kept):
    steps = (f'for: i in N, write: {{"{to}[i]": "{e}"}}' for to, e in (("t", value), ("y", reader)))
    assert temporaries(graph("[N, D]", *steps)) == kept


@pytest.mark.parametrize(
    ("value", "checked"),
    [
        ("x[ids[k], 0] if 0 <= ids[k] < N else 0.0", 1),
        ("0.0 if ids[k] < 0 or ids[k] >= N or D == 0 else x[ids[k], 0]", 0),
        ("x[k + 1, D - 1] if k < N - 1 and D > 0 else 0.0", 0),
        ("x[ids[k], 0] if 0 <= ids[k] <= N and D > 0 else 0.0", 1),
        ("x[ids[k], 0] if (0 <= ids[k] or ids[k] < N) and D > 0 else 0.0", 1),
        ("0.0 if 0 <= ids[k] < N or D == 0 else x[ids[k], 0]", 1),
    ],
)
def test_a_guard_goes_only_if_the_conditions_imply_it(graph, value, checked):
    assert len(guards(graph("[K]", f'for: k in K, write: {{y: "{value}"}}').steps[-1])) == checked


def test_a_carrier_checks_for_itself_what_its_riders_have_not_yet_proven(graph):
    value = "x[offsets[b] - 1, 0] if offsets[b] > 0 and D > 0 else 0.0"
    rider, carrier = graph("[B]", f'for: b in B, write: {{y: "{value}"}}').steps
    assert rider.proves == ("offsets",) and "validate" in carrier.functions
    assert any("x has" in message for message in guards(carrier))


def test_a_step_whose_guards_were_split_off_does_not_run_beside_them():
    op = lowered(read_spec(ROOT / "tests/passes/moved_checks.yaml").ops["read_at_the_end"])
    check, compute = op.steps
    assert guards(check) and check.when is p.TRUE
    assert not guards(compute) and "validate" not in compute.functions
