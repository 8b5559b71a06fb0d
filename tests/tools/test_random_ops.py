"""A sample of `build.py random`."""

import pytest

from devtools import ROOT
from devtools.random_ops import command, packages
from devtools.random_ops.draft import words
from devtools.random_ops.draw import draw_ops, file_text, op_name
from devtools.random_ops.outcome import INTERPRETER, Outcome
from devtools.random_ops.products import FIRST_SEED
from devtools.random_ops.trial import try_op, try_tiles
from jagforge.check import read_spec
from jagforge.frontend.patterns import BUILT_IN
from jagforge.ir import primitives as p
from jagforge.passes import checks
from jagforge.reference import interpret
from jagforge.testing.calls import changed
from jagforge.testing.compare import Kernels, Mismatch


def outcomes_of(seeds, backend):
    outcomes = list(command.try_batch(seeds, backend))
    failures = [command.account(outcome, backend) for outcome in outcomes if outcome.failure]
    assert not failures, "\n".join(failures)
    return outcomes


def test_a_sample_on_the_interpreter():
    outcomes = outcomes_of(range(40), INTERPRETER)
    assert sum(outcome.busy for outcome in outcomes) >= 36
    assert sum(outcome.slopes > 0 for outcome in outcomes) >= 12
    assert sum(outcome.counts > 0 for outcome in outcomes) >= 12


@pytest.mark.parametrize(("backend", "first"), [("cpu", 40), ("cuda-emulated", 44)])
def test_a_sample_under_the_sanitizers(backend, first):
    assert all(outcome.busy for outcome in outcomes_of(range(first, first + 4), backend))


def test_a_sample_of_products_on_the_interpreter():
    outcomes = outcomes_of(range(FIRST_SEED, FIRST_SEED + 4), INTERPRETER)
    assert all(outcome.slopes and outcome.counts for outcome in outcomes)


def test_a_product_across_the_edges_of_tiles():
    (outcome,) = outcomes_of([FIRST_SEED + 2], "cpu")
    assert outcome.valid >= 10 and outcome.slopes >= 10


def test_a_nan_that_leaves_its_pairs_in_a_gradient_is_caught(tmp_path, write):
    def leaking(op, arguments):
        results = interpret(op, arguments)
        return changed(results, lambda r: r + 0 * r.sum()) if op.recomputing else results

    seed = FIRST_SEED + 5
    spec = read_spec(write(file_text(seed)))
    kernels = Kernels(packages.interpreted(spec, tmp_path, leaking))
    with pytest.raises(Mismatch, match=r"gradient of .* it is nan"):
        try_tiles(kernels, spec, spec.ops[op_name(seed)], INTERPRETER, Outcome(seed))


def test_every_pattern_is_drawn():
    ops = (op for seed in range(300) for op in draw_ops(seed).values())
    drawn = {pattern for op in ops for step in op["steps"] for pattern in step}
    assert drawn == set(BUILT_IN)


def test_every_word_of_state_is_drawn():
    drawn = words([draw_ops(seed) for seed in range(3, 200, 4)])
    assert drawn >= {"uniform", "dropout", "reverse", "last", "update", "distinct", "occurrences"}
    assert "dropout" in words([draw_ops(FIRST_SEED + seed) for seed in range(4, 40, 8)])


def test_a_pass_that_changes_a_value_is_caught(monkeypatch, tmp_path, write):
    def swapped(expr, checked=checks.as_checked):
        return p.sub(*expr.args) if expr.op is p.ADD and expr.column else checked(expr)

    monkeypatch.setattr(checks, "as_checked", swapped)
    text = (ROOT / "tests/derive/conditional_gradients.yaml").read_text()
    spec = read_spec(write(text.replace("namespace: conditional_gradients", "namespace: bent")))
    kernels = Kernels(packages.interpreted(spec, tmp_path))
    with pytest.raises(Mismatch, match="split_checks"):
        for seed in range(5):
            try_op(kernels, spec.ops["skipped_rows"], seed, INTERPRETER)
