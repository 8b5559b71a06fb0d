"""Which steps are tiled, what scratch they take, and what `explain` and `check` say of them."""

from pathlib import Path

import pytest

from devtools import ROOT
from every_pass import assert_holds_after_every_pass, written_in
from jagforge.check import read_spec
from jagforge.explain import explain
from jagforge.ir.sinks import Partition, Products, stores_of
from jagforge.passes import lowered
from jagforge.products.plan import plan_of
from jagforge.products.reasons import quadratic_scratch
from jagforge.products.terms import products_in
from jagforge.products.values import WIDTH, Keys, Repeated
from support import SPEC, cli_here

HERE = Path(__file__).parent
PLANS, FORMS = read_spec(HERE / "plans.yaml"), read_spec(HERE / "forms.yaml")
PLAIN = read_spec(ROOT / "benchmarks/plain_products.yaml")
ALL = [(spec, name) for spec in (PLANS, FORMS, PLAIN) for name in written_in(spec)]

every_op = pytest.mark.parametrize(("spec", "name"), ALL, ids=[name for _, name in ALL])


def on_the_cpu(op):
    return [step for step in lowered(op).steps if step.device != "cuda"]


def products(op):
    return [plan_of(s.sink).products for s in on_the_cpu(op) if isinstance(s.sink, Products)]


@every_op
def test_both_passes_are_tiled_in_linear_memory(spec, name):
    for op in (spec.ops[name], spec.ops[f"_backward__{name}"]):
        assert products(op)
        for step in on_the_cpu(op):
            assert not any(products_in(*(store.value for store in stores_of(step))))
            assert not any(quadratic_scratch(lowered(op), step))


@every_op
def test_on_the_interpreter(spec, name):
    assert_holds_after_every_pass(spec, name)


@pytest.mark.parametrize(
    ("name", "forward", "backward"),
    [
        ("jagged_attention", 2, 5),
        ("hstu_attention", 2, 5),
        ("jagged_bmm", 1, 2),
        ("jagged_dense_bmm", 1, 2),
        ("jagged_jagged_bmm", 1, 2),
    ],
)
def test_a_shipped_op_has_no_more_products_than_it_must(name, forward, backward):
    ops = SPEC.ops[name], SPEC.ops[f"_backward__{name}"]
    assert [sum(products(op)) for op in ops] == [forward, backward]
    left = (store.value for op in ops for step in on_the_cpu(op) for store in stores_of(step))
    assert not any(products_in(*left))


def test_a_single_hidden_layer_is_not_stored():
    assert not PLAIN.ops["feed_forward"].keeper
    assert products(PLAIN.ops["_backward__feed_forward"]) == [5]


@pytest.mark.parametrize(("name", "count"), [("gated_layer", 7), ("loss_by_bag", 3)])
def test_a_backward_does_not_repeat_what_the_forward_can_keep(name, count):
    assert sum(products(PLANS.ops[f"_backward__{name}"])) == count


def test_a_convolution_loops_over_its_taps_and_multiplies_its_columns():
    steps = on_the_cpu(PLAIN.ops["_backward__convolution"])
    nodes = [n for s in steps if isinstance(s.sink, Products) for n in plan_of(s.sink).nodes]
    assert {node.var.stop.name for node in nodes if isinstance(node, Repeated)} == {"K"}
    assert {node.key.stop.name for node in nodes if isinstance(node, Keys)} == {"D", "E"}


@pytest.mark.parametrize(
    ("spec", "name"),
    [(PLANS, "whole_softmax"), (PLANS, "ranged"), (FORMS, "relative"), (SPEC, "jagged_attention")],
)
def test_on_cuda_a_backward_groups_no_pairs_and_does_not_wait(spec, name):
    backward = lowered(spec.ops[f"_backward__{name}"])
    assert not backward.totals
    assert not any(isinstance(step.sink, Partition) for step in backward.steps)


def test_the_rows_of_all_bags_are_counted_without_a_wait():
    assert not lowered(PLANS.ops["_backward__sampled_loss"]).totals


def test_explain_tells_how_a_step_is_tiled():
    text = explain(SPEC, SPEC.ops["hstu_attention"])
    assert "tiled: 2 products in 1 sweep, for up to 192 values of i by 64 keys" in text
    assert "skips the blocks in which no pair is live" in text
    assert "scratch for each thread: rows for 192 queries and 64 keys" in text
    assert "on CUDA, a launch for each query: 2 products in 1 sweep, for out" in text
    assert "on CUDA, a launch for each key: 3 products in 1 sweep, for grad_q_" in text
    assert "not tiled on CUDA: a jagged loop lies" in explain(FORMS, FORMS.ops["fields"])


def test_on_cuda_a_softmax_takes_one_sweep():
    text = explain(SPEC, SPEC.ops["jagged_attention"])
    assert "on CUDA, a launch for each query: 2 products in 1 sweep, for out" in text


PAIRS = """
format: 1
namespace: pairs
ops:
  pairs:
    args:
      x: {type: Tensor, dtype: float32, shape: [N, D]}
    returns: {out: {like: x}}
    steps:
      - map:
          for: [i in N, j in N]
          write:
            "distances[i, j]": sum(abs(x[i] - x[j]))
      - map:
          for: i in N
          write:
            out[i]: sum(distances[i, j] * distances[j, i] * max(x[i], x[j]) for j in N)
"""


def test_explain_tells_why_a_step_is_not_tiled(write):
    spec = read_spec(write(PAIRS))
    text = explain(spec, spec.ops["pairs"])
    assert "not tiled: in each of its sums, some factor depends on all of the loops" in text
    assert "scratch: distances[N, N], quadratic" in text
    assert "not tiled: no two of its outputs sum over the same rows" in explain(
        SPEC, SPEC.ops["gather_pool"]
    )


def test_check_warns_of_quadratic_scratch_at_its_step(write, capfd):
    done = cli_here(capfd, "check", write(PAIRS))
    assert done.returncode == 0
    assert "ops.yaml:10:" in done.stdout
    assert done.stdout.count("takes scratch for each pair of rows, which is quadratic") == 1
    assert not any(spec.warnings for spec in (SPEC, PLANS, FORMS, PLAIN))


CHECKED_REACH = """
format: 1
namespace: reach
ops:
  checked_reach:
    args:
      q: {type: Tensor, dtype: float64, shape: [N, D]}
      k: {type: Tensor, like: q}
      v: {type: Tensor, like: q}
      w: {type: Tensor, like: q, shape: [D, D]}
      reach: {type: Tensor, dtype: int64, shape: [N]}
      offsets: {type: Tensor, dtype: int64, shape: [B + 1], holds: offsets within N}
      W: {type: int}
    returns: {out: {like: q}, other: {like: q}}
    steps:
      - map:
          for: [b in B, "i in segment(offsets, b)"]
          let:
            window: range(i - reach[i], i + 1)
            seen(j): W == 0 or i - j < W
            score(j): dot(q[i] @ w, k[j])
            top: max(score(j) for j in window if seen(j))
            mass: sum(exp(score(j) - top) for j in window if seen(j))
          write:
            out[i]: sum(exp(score(j) - top) / mass * v[j] for j in window if seen(j))
            other[i]: sum(exp(score(j) - top) * k[j] for j in window if seen(j)) / max(mass, 0.5)
    backward: derived
"""


def test_a_kept_test_whose_range_needs_checks_gets_no_further_ones(tmp_path):
    (path := tmp_path / "reach.yaml").write_text(CHECKED_REACH)
    steps = lowered(read_spec(path).ops["_backward__checked_reach"]).steps
    assert max(step.title.count("a test that it needs often") for step in steps) == 1


MASK_BY_COLUMN = """
format: 1
namespace: by_column
ops:
  by_column:
    args:
      x: {type: Tensor, dtype: float32, shape: [H, B, D]}
      keys: {type: Tensor, like: x, shape: [M, D]}
      bias: {type: Tensor, like: x, shape: [B, M]}
      v: {type: Tensor, like: x, shape: [B, M, G, E]}
    returns: {out: {like: x, shape: [B, H, G, E]}}
    steps:
      - map:
          for: [b in B, h in H, t in G]
          write:
            out[b, h, t]: >-
              sum(tanh(dot(x[h, b], keys[j]) + bias[b, j]) * v[b, j, t] for j in M if j <= b + 1)
    backward: derived
"""


def test_whether_a_query_has_keys_does_not_depend_on_a_column(write):
    steps = lowered(read_spec(write(MASK_BY_COLUMN)).ops["_backward__by_column"]).steps
    nodes = [n for s in steps if isinstance(s.sink, Products) for n in plan_of(s.sink).nodes]
    assert nodes and not any(WIDTH in node.reads for node in nodes if isinstance(node, Keys))
