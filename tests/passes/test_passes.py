"""After each pass, a graph is valid, keeps to what it claims, and means what it meant."""

from contextlib import suppress
from dataclasses import replace
from random import Random

import pytest
import torch

from devtools import ROOT
from jagforge.check import read_spec
from jagforge.ir import primitives as p
from jagforge.ir.expr import Kind, node, rewriter, walk
from jagforge.ir.graph import Bind
from jagforge.ir.step import Step
from jagforge.ir.traverse import exprs_in, mapped
from jagforge.ir.verifier import Invalid, verify
from jagforge.passes import lowered, stages
from jagforge.reference import Refusal, TooLarge, as_on_cuda, interpret
from jagforge.reference.gradients import gradients
from jagforge.testing.breakage import broken
from jagforge.testing.calls import changed
from jagforge.testing.checks import failing_calls
from jagforge.testing.compare import disagreement, verdict
from jagforge.testing.gradients import differentiable_calls
from jagforge.testing.trials import shared_sample
from support import SPEC, assert_same, for_each, t

PATHS = [
    *sorted(ROOT.glob("examples/**/*.yaml")),
    ROOT / "tests/backend/absent_and_empty.yaml",
    ROOT / "tests/pytorch/backward_formulas.yaml",
]
SPECS = [SPEC, *map(read_spec, PATHS)]
SPEC_OF = {op: spec for spec in SPECS for op in spec.ops.values()}


def changes(op):
    """The front end's graph, and that of each pass that changes it."""
    before = None
    for name, graph in stages(op):
        if graph.program != before:
            yield name, graph
        before = graph.program
    if (on_cuda := as_on_cuda(graph)) is not graph:
        yield "the steps for CUDA", on_cuda


def audited(graph, call):
    try:
        return interpret(graph, call, audit=True)
    except Refusal as refusal:
        return refusal


@for_each(SPEC_OF)
def test_each_pass_leaves_a_valid_graph(op):
    for _, graph in changes(op):
        verify(graph)


@for_each(op for op in SPEC_OF if op.owner is None)
def test_each_pass_keeps_the_results_and_the_errors(request, op):
    shipped, random = SPEC_OF[op] is SPEC, Random(0)
    if shipped:
        request.getfixturevalue("shared_work")
    valid = [shared_sample(op, seed, 8, None, False)[0] for seed in range(10)]
    failing = failing_calls(op, 0) if shipped else failing_calls(op, 0, 200)
    cases = []
    for call in (*valid, *failing.values(), *(broken(call, random) for call in valid * 2)):
        with suppress(TooLarge):
            cases.append((call, verdict(op, call, 1000)))
    assert {isinstance(expected, Refusal) for _, expected in cases} == {False, True}
    for name, graph in changes(op):
        for call, expected in cases:
            found = audited(graph, call)
            if isinstance(expected, Refusal) or isinstance(found, Refusal):
                assert str(found) == str(expected), (name, call)
            else:
                assert not disagreement(op, call, found, expected), (name, call)


@for_each(dict.fromkeys(spec.ops[op.owner] for op, spec in SPEC_OF.items() if op.owner))
def test_each_pass_keeps_a_derived_gradient(op):
    spec, names = SPEC_OF[op], [result.name for result in op.results]
    derived = {
        name: dict(changes(other)) for name, other in spec.ops.items() if other.owner == op.name
    }
    for call in (call for seed in range(3) for call in differentiable_calls(op, seed, 5)):
        results = dict(zip(names, interpret(op, call), strict=True))
        upstream = changed(
            results, lambda x: torch.randn_like(x) if x.is_floating_point() else None
        )
        expected = [*gradients(spec, op, call, upstream).values()]
        for name, graphs in derived.items():
            for graph in graphs.values():
                staged = replace(spec, ops={**spec.ops, name: graph})
                found = [*gradients(staged, op, call, upstream, audit=True).values()]
                assert_same(found, expected, rounds=True, slack=1e-12)


SUBJECT = """
format: 1
namespace: subject
ops:
  op:
    args:
      table: {type: Tensor, dtype: int64, shape: [R], holds: at least 0}
      picks: {type: Tensor, dtype: int64, shape: [G, K], holds: index into table}
      shifts: {type: "int[]?", shape: [G], holds: at least 0}
    returns: {y: {like: table, shape: [K]}, z: {like: table, shape: [K]}}
    steps:
      - map: {for: k in K, write: {picked: "table[picks[0, k]] % 8"}}
      - map: {for: k in K, write: {y: "picked[k] + K // 2", z: "shifts[0] if given(shifts) else 0"}}
"""


def rewritten(op, rule):
    steps = (mapped(s, rewriter(rule)) if isinstance(s, Step) else s for s in op.program)
    return replace(op, program=tuple(steps))


def without(op, is_dropped):
    dropped = next(filter(is_dropped, op.program))
    return replace(op, program=tuple(s for s in op.program if s is not dropped))


def titled(words):
    return lambda statement: isinstance(statement, Step) and words in statement.title


def messages(op):
    return {e.value for e in walk(*exprs_in(lowered(op).program)) if e.op is p.GUARD}


SEARCHES = """
format: 1
namespace: searches
ops:
  op:
    args:
      lengths: {type: Tensor, dtype: int64, shape: [T], holds: lengths summing to N}
      ids: {type: Tensor, dtype: int64, shape: [N], holds: at least 0}
      edges: {type: "Tensor[]?", each: t in T, dtype: int64, shape: ["E[t]"], holds: offsets}
      strict: {type: bool}
    returns: {counts: {like: lengths, shape: [T]}, floors: {like: ids}}
    steps:
      - map: {for: t in T, when: given(edges), require: {"E[t] > 0": there are no edges}}
      - partition:
          for: [t in T, "bag in T, 1 at a time", "i in N, lengths[bag] at a time"]
          cases:
            - {when: given(edges), floor: "edges[t][search(edges[t], ids[i])]"}
            - {floor: 0}
          bucket: 0
          buckets: 1
          counts_into: counts
          write: {floors: floor}
"""


@pytest.mark.parametrize(
    ("old", "new", "stays"),
    [
        ("", "", False),
        ("E[t] > 0", "E[t] > 0 or not given(edges)", False),
        ("E[t] > 0", "E[t] > 0 or not strict", True),
        ("E[t] > 0", "E[0] > 0", True),
        ("t in T, when: given(edges)", "t in T, when: given(edges) and strict", True),
        ("t in T, when", "t in T // 2, when", True),
    ],
)
def test_a_guard_goes_only_if_an_earlier_step_has_required_it(write, old, new, stays):
    op = read_spec(write(SEARCHES.replace(old, new))).ops["op"]
    assert any(text.startswith("'search(") for text in messages(op)) == stays


FAULTS = {
    "has neither a guard nor a proof": lambda op: rewritten(
        op, lambda e: e.args[0] if e.op is p.GUARD else e
    ),
    "is relied on before it is proven": lambda op: without(op, titled("table holds")),
    "is read before it is written": lambda op: without(op, titled("step 1")),
    "no step writes y": lambda op: without(op, titled("step 2")),
    "K is used before it has a value": lambda op: without(
        op, lambda s: isinstance(s, Bind) and s.name == "K"
    ),
    "mixes kinds": lambda op: rewritten(
        op, lambda e: node(p.ADD, Kind.INT, e, p.const(0.5)) if e.op is p.MOD else e
    ),
}


@pytest.mark.parametrize("words", FAULTS)
def test_the_verifier_finds(write, words):
    op = read_spec(write(SUBJECT)).ops["op"]
    verify(op)
    with pytest.raises(Invalid, match=words):
        verify(FAULTS[words](op))


def test_the_audit_finds_a_range_or_a_fact_that_does_not_hold(write):
    op = read_spec(write(SUBJECT)).ops["op"]
    call = {"table": t(-3, 7), "picks": t([0, 1]), "shifts": None}
    with pytest.raises(Invalid, match="is -3, not within 0 to"):
        interpret(without(op, titled("table holds")), call, audit=True)

    def claim(e):
        return p.assume(e, p.test(p.NE, e, p.const(7))) if e.op is p.MOD else e

    call["table"] = t(3, 7)
    assert interpret(op, call, audit=True)[0].tolist() == [4, 8]
    with pytest.raises(Invalid, match="does not hold"):
        interpret(rewritten(op, claim), call, audit=True)
