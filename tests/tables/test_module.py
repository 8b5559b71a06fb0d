"""The tables as a part of a model: checkpoints, copies, compilers, and what is refused."""

import copy
import io
import re

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from devtools import ROOT
from jagforge import SpecError
from jagforge_tables import EmbeddingTables, Optimizer, kernels
from support import DEVICE, op_file, t
from table_calls import ALIGNED, close, draw, tables

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="its calls are on the CPU")

ONE_BAG = t(1, 1), t(0, 2)


def train(module, calls):
    for call in calls:
        module(*call).float().sin().sum().backward()


def same_state(a, b):
    torch.testing.assert_close(a.state_dict(), b.state_dict(), rtol=0, atol=0)


def through_a_file(value, **options):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


def from_state_dict(module):
    fresh = EmbeddingTables(ALIGNED, optimizer=Optimizer("adam"), device="meta")
    fresh.to_empty(device="cpu").load_state_dict(through_a_file(module.state_dict()))
    return fresh


def by_assignment(module):
    fresh = EmbeddingTables(ALIGNED, optimizer=Optimizer("adam"), device="meta", skip_bad_ids=True)
    fresh.load_state_dict(through_a_file(module.state_dict()), assign=True)
    assert fresh.skipped_ids.item() == 0
    return fresh


@pytest.mark.parametrize(
    "resumed",
    [
        from_state_dict,
        by_assignment,
        copy.deepcopy,
        lambda m: through_a_file(m, weights_only=False),
    ],
)
def test_a_run_resumes_exactly(resumed):
    module = tables(ALIGNED, name="adam")
    calls = [draw(module) for _ in range(6)]
    train(module, calls[:3])
    module.lr = 0.03
    other = resumed(module)
    for own in (module, other):
        train(own, calls[3:])
    same_state(module, other)
    assert other.step.item() == 6 and other.lr == 0.03


def test_a_checkpoint_of_other_tables_is_refused_before_anything_is_read():
    module, saved = tables([(4, 6)]), tables([(6, 4)]).state_dict()
    before = copy.deepcopy(module)
    with pytest.raises(RuntimeError, match=re.escape("tables of [(6, 4)], but these are [(4, 6)]")):
        module.load_state_dict(saved)
    same_state(module, before)


def test_frozen_tables_serve_a_checkpoint_and_train_only_the_weights_of_ids():
    trained, frozen = tables([(3, 2)], name="adam"), tables([(3, 2)], name=None, frozen=True)
    frozen.load_state_dict(trained.state_dict())
    trained.frozen, before = True, copy.deepcopy(trained)
    for module in (trained, frozen):
        assert not module(*ONE_BAG).requires_grad
        module(*ONE_BAG, weights := torch.ones(2, requires_grad=True)).sum().backward()
        close(weights.grad, before.table(0)[1].sum().expand(2))
        assert torch.equal(module.weight, before.weight)
    torch.export.save(torch.export.export(frozen, ONE_BAG), file := io.BytesIO())
    exported = torch.export.load(io.BytesIO(file.getvalue())).module()
    assert torch.equal(exported(*ONE_BAG), frozen(*ONE_BAG))


@pytest.mark.parametrize("name", ["sgd", None])
def test_requires_grad_of_a_parent_freezes_and_thaws(name):
    module = tables([(3, 2)], name=name, frozen=True)
    for trains in (True, False, True):
        torch.nn.Sequential(module).requires_grad_(trains).zero_grad()
        before, factor = module.weight.clone(), torch.ones(1, requires_grad=True)
        (module(*ONE_BAG) * factor).sum().backward()
        has_trained = module.weight.grad is not None or not torch.equal(before, module.weight)
        assert has_trained == trains != module.frozen


def test_tables_from_the_meta_device_start_with_their_rate_and_no_state():
    module = EmbeddingTables([(900, 2)], optimizer=Optimizer("adam", lr=0.3), device="meta")
    module.to_empty(device="cpu")
    assert module.lr == 0.3 and not (module.step or module.skipped_ids)
    assert not any(state.any() for state in module.state(0).values())


def test_ftrl_refuses_a_rate_of_zero():
    module = tables([(3, 2)], name="ftrl", lr=0)
    with pytest.raises(RuntimeError, match="FTRL divides by the learning rate"):
        train(module, [ONE_BAG])
    assert module.weight.isfinite().all() and not module.step


def test_a_compiled_backward_refuses_a_rate_that_has_changed_since_its_forward():
    module = tables([(3, 2)])
    found, module.lr = torch.compile(module, fullgraph=True, backend="aot_eager")(*ONE_BAG), 10
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        found.sum().backward()
    assert not module.step


def test_the_rate_is_that_of_the_forward_and_each_backward_is_a_step():
    module = tables([(3, 2)], lr=1)
    module.weight.zero_()
    first, module.lr = module(*ONE_BAG), 10
    second, module.lr = module(*ONE_BAG), 100
    with torch.no_grad():
        module(*ONE_BAG)
    (first + second).sum().backward()
    assert module.table(0)[1].tolist() == [-22, -22] and module.step.item() == 2


def test_a_gradient_that_needs_rows_which_have_changed_is_refused():
    module, weights = tables([(3, 2)]), torch.ones(2, requires_grad=True)

    def twice(weights):
        return (module(*ONE_BAG, weights) + module(*ONE_BAG)).sum()

    for loss in (twice, torch.compile(twice, fullgraph=True, backend="aot_eager")):
        with pytest.raises(RuntimeError, match="pass all features in one call"):
            loss(weights).backward()

    def recomputed():
        return checkpoint(lambda: module(*ONE_BAG).sin(), use_reentrant=False)

    recomputed().sum().backward()
    with pytest.raises(RuntimeError, match="call the tables outside the checkpoint"):
        (recomputed() + recomputed()).sum().backward()


def test_ids_that_change_before_the_backward_are_refused():
    module, ids = tables([(3, 2)]), t(1, 1)
    found = module(ids, t(0, 2))
    ids.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        found.sum().backward()


def test_a_cast_reaches_the_weights_and_not_the_states():
    module = tables([(3, 2)], name="adam", lr=0.123456789)
    train(module, [ONE_BAG])
    states = copy.deepcopy(module.optimizer_state)
    assert module.bfloat16()(*ONE_BAG).dtype == module.weight.dtype == torch.bfloat16
    same_state(module.optimizer_state, states)


def test_only_a_16_bit_update_draws_from_the_generator():
    for dtype in (torch.float32, torch.float16):
        module = tables([(3, 2)], dtype=dtype)
        before = torch.get_rng_state()
        train(module, [ONE_BAG])
        assert torch.equal(before, torch.get_rng_state()) == (dtype == torch.float32)


def test_states_can_be_cleared_and_settings_changed():
    module = tables([(3, 2), (2, 1)], name="rowwise_adagrad", lr=1)
    train(module, [(t(0, 1, 1), t(0, 2, 3))])
    module.clear_state(0, t(1))
    assert [[*module.state(table)["sum"].gt(0)] for table in (0, 1)] == [[1, 0, 0], [0, 1]]
    module.configure(max_norm=0.01)
    train(module, [(t(2), t(0, 1, 1))])
    assert module.table(0)[2].norm().item() == pytest.approx(0.01)


@pytest.mark.parametrize(("name", "backend"), [("adam", "inductor"), (None, "aot_eager")])
def test_it_compiles_into_one_graph(name, backend):
    eager = tables(ALIGNED, [0, 1, 2, 0], "mean", name)
    module, calls = copy.deepcopy(eager), [draw(eager, 3 + n, weighted=True) for n in range(3)]
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend=backend)
    for number, call in enumerate(calls):
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            train(compiled, [call])
        train(eager, [call])
        if name:
            module.lr = eager.lr = eager.lr / 2
    torch.testing.assert_close(module.state_dict(), eager.state_dict())
    torch.testing.assert_close(module.weight.grad, eager.weight.grad)


def test_a_step_allocates_nothing_of_the_tables_size():
    module = tables([(500_000, 4)], name="adam")
    with torch.profiler.profile(profile_memory=True) as profile:
        train(module, [ONE_BAG])
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < 10_000


def test_only_the_optimizer_that_is_used_is_compiled():
    assert [*kernels.alone(kernels.OPTIMIZERS, "lamb").ops] == ["lamb"]
    tables([(1, 1)], name="adam")
    assert hasattr(torch.ops.jagforge_tables_adam, "adam")
    assert not hasattr(torch.ops.jagforge_tables_adam, "sgd")


def test_the_manual_has_the_example_optimizer_and_a_program_that_runs():
    page = (ROOT / "docs/tables.md").read_text()
    program, entry = (
        re.search(rf"```{kind}\n(.*?)```", page, re.S)[1] for kind in ("python", "yaml")
    )
    assert (ROOT / "examples/ftrl.yaml").read_text().endswith(entry)
    exec(program, names := {})
    assert names["pooled"].shape == (2, 144) and names["tables"].step.item() == 1


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Optimizer("adamw"), "no op 'adamw'"),
        (lambda: Optimizer("adam", beta=0.9), "adam has no setting 'beta'"),
        (lambda: Optimizer("sgd", weight_decay=0.1), "it has none"),
        (lambda: Optimizer("sgd", lr=-1), "the learning rate is -1"),
        (lambda: Optimizer("adam", eps=-1), "eps"),
        (lambda: Optimizer("adam", beta1=1), "must be below 1"),
        (lambda: tables([(3, 2)])(*ONE_BAG, None, [1]), "a list for each of the 1 features"),
        (lambda: tables([]), "needs a table"),
        (lambda: tables([(3, 0)]), "no width below 1"),
        (lambda: tables([(3, 2)], [1]), "some of 1 tables"),
        (lambda: tables([(3, 2)], pooling="max"), "pooling is 'max'"),
        (lambda: tables([(3, 2), (3, 4)], pooling=None), "one width"),
        (lambda: tables([(3, 2)], dtype=torch.float64), "float32, float16 or bfloat16"),
        (lambda: tables([(3, 2)], pooling=None)(*ONE_BAG, torch.ones(2)), "weights need pooling"),
        (lambda: tables([(3, 2)], [0, 0])(*ONE_BAG), "2 features of one batch"),
        (lambda: tables([(3, 2)])(*ONE_BAG, None, [[1, 1]]), "batch_sizes need"),
        (lambda: tables([(3, 2)])(*ONE_BAG, None, [[1], [0]]), "each of the 1 features"),
    ],
)
def test_a_mistake_is_named(make, words):
    with pytest.raises(ValueError, match=words):
        make()


def test_a_users_file_that_has_no_optimizer_is_refused(write):
    ftrl = (ROOT / "examples/ftrl.yaml").read_text()
    with pytest.raises(ValueError, match="must have 'extends: table_step'"):
        Optimizer("step_up", write(op_file("mine"), "plain.yaml"))
    with pytest.raises(ValueError, match="a state cannot be named 'type'"):
        EmbeddingTables(
            [(1, 1)], None, "sum", Optimizer("ftrl", write(re.sub(r"\bn\b", "type", ftrl)))
        )
    with pytest.raises(SpecError, match="unknown name 'gg'"):
        Optimizer("ftrl", write(ftrl.replace("g * g", "gg"), "wrong.yaml"))
    with pytest.raises(SpecError, match="no package 'jagforge_table' is installed"):
        Optimizer("ftrl", write(ftrl.replace("jagforge_tables", "jagforge_table"), "lost.yaml"))
