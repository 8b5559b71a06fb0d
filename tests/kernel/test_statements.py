"""The statements that steps become: where values are placed, and what each pass makes of them."""

from dataclasses import replace

import pytest

from devtools import ROOT, SOURCE
from jagforge.check import read_spec
from jagforge.ir import primitives as p
from jagforge.ir.expr import Kind, walk
from jagforge.ir.verifier import Invalid
from jagforge.kernel import DEVICES, listings, placement
from jagforge.kernel.functions import lower_functions
from jagforge.kernel.names import names_in
from jagforge.kernel.statements import (
    Define,
    Function,
    LoopKind,
    Return,
    loops_in,
    nested,
    nodes_in,
    rewritten,
)
from jagforge.passes import lowered
from support import SPEC, assert_ran, cli_here, for_each, read_once


def stages(name, device):
    """Of the op's last step, by their titles."""
    op = lowered(SPEC.ops[name])
    return {listing.title: listing for listing in listings(op, op.steps[-1], device)}


@for_each(SPEC.ops.values())
def test_each_pass_keeps_every_name_in_scope(op):
    graph = lowered(op)
    for device in DEVICES:
        for step in graph.steps:
            for listing in listings(graph, step, device):
                listing.verify()


def test_guards_do_not_breed_further_guards(monkeypatch):
    needed, sizes = placement.needed, []

    def counted(*arguments):
        guard = needed(*arguments)
        sizes.append(len(list(walk(guard))))
        assert sizes[-1] < 300
        return guard

    monkeypatch.setattr(placement, "needed", counted)
    graph = lowered(read_once(ROOT / "tests/derive/repeats.yaml").ops["_backward__strided_window"])
    for step in graph.steps:
        list(listings(graph, step, "cuda"))
    assert sizes


def for_definitions(change):
    return lambda statement: change(statement) if isinstance(statement, Define) else [statement]


FAULTS = {
    "is used where it has no value": for_definitions(lambda _: []),
    "is defined twice": for_definitions(lambda definition: [definition, definition]),
    "is assigned, but is constant": for_definitions(lambda d: [replace(d, mutable=False)]),
    "has not become statements": for_definitions(
        lambda d: [d, Return(p.guard(d.name, p.FALSE, "a guard"))]
    ),
}


@pytest.mark.parametrize("words", FAULTS)
def test_the_verifier_of_statements_finds(words):
    listing = stages("target_attention", "cuda")["after vectorize"]
    with pytest.raises(Invalid, match=words):
        replace(listing, statements=rewritten(listing.statements, FAULTS[words])).verify()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "dots"), [("target_attention", 1), ("_backward__target_attention", 2)]
)
def test_each_dot_product_of_attention_is_written_once(device, name, dots):
    statements = stages(name, device)["after lower"].statements
    assert (
        sum(loop.kind is LoopKind.ROW and bool(loop.total) for loop in loops_in(statements)) == dots
    )
    assert sum(isinstance(s, Function) for s in nested(statements)) == (
        dots if device == "cuda" else 0
    )


@pytest.mark.parametrize("name", ["standardize_bags", "_backward__standardize_bags"])
def test_a_team_shares_out_each_sum_over_its_bag(name):
    """Even one that first computes a row for its terms."""
    op = lowered(read_spec(ROOT / "examples" / "standardize_bags.yaml").ops[name])
    found = {listing.title: listing for listing in listings(op, op.steps[-1], "cuda")}
    sums = [loop for loop in loops_in(found["after share_loops"].statements) if loop.total]
    assert [loop.kind for loop in sums] == [LoopKind.TEAM] * 2


def test_vectorizing_leaves_no_loop_along_a_row():
    for device in DEVICES:
        found = stages("_backward__target_attention", device)
        for title, has_rows in (("after lower", True), ("after vectorize", False)):
            kinds = {loop.kind for loop in loops_in(found[title].statements)}
            assert (LoopKind.ROW in kinds) == has_rows


def test_a_check_that_is_hoisted_does_not_cost_a_case_its_tile():
    """Of bucketize's six cases, only the first has an operation that tiles lack. Two more answers
    are for tiles that mix cases."""
    tile = stages("block_bucketize_sparse_features", "cpu")["classify, for a tile"].statements
    assert sum(isinstance(s, Return) and s.value is not p.FALSE for s in nested(tile)) == 7


HOISTING = """\
format: 1
namespace: hoisting
ops:
  f:
    args:
      x: {type: Tensor, dtype: int64, shape: [N]}
      table: {type: Tensor, dtype: int64, shape: [K]}
      extra: {type: Tensor?, dtype: int64, shape: [1]}
      at: {type: int}
    returns: {y: {like: x}}
    steps:
      - map:
          for: i in N
          write:
            y: table[at] if x[i] > 0 else extra[0] if given(extra) and x[i] < 0 else 0
"""


def test_what_is_hoisted_can_neither_fail_nor_read_an_absent_argument(write):
    step = lowered(read_spec(write(HOISTING)).ops["f"]).steps[-1]
    hoist = lower_functions(step, names_in(step)).hoist
    (load,) = (e for e in nodes_in(hoist) if e.op is p.LOAD)
    assert load.args[0].stripped.name == "extra"
    (choice,) = (s.value for s in hoist if isinstance(s, Define) and load in walk(s.value))
    assert choice.args[:2] == (p.test(p.GIVEN, p.name("extra", Kind.TENSOR)), load)


@pytest.mark.parametrize(
    ("device", "passes"),
    [
        ("cpu", "lower prefetch share_loops vectorize"),
        ("cuda", "lower share_loops memoize vectorize"),
    ],
)
def test_explain_prints_the_statements_after_each_pass(capfd, device, passes):
    text = assert_ran(
        cli_here(capfd, "explain", SOURCE, "target_attention", "--statements", device)
    )
    places = [text.index(f"step 1, map, after {name}:") for name in passes.split()]
    assert places == sorted(places) and "query_[b_ * D_ + column_]" in text[places[0] : places[1]]
