"""The example that trains and serves: its forms are one model, and its cache changes no score."""

import importlib
import re
import shutil
from dataclasses import replace
from itertools import islice
from types import SimpleNamespace

import pytest
import torch

import jagforge
from devtools import ROOT
from installs import PIP, installed_from, with_only
from support import assert_ran, lacking, run_python, run_script

FOLDER = ROOT / "examples/next_item"


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    monkeypatch.setattr("plain.QUERY_BLOCK", 8)  # so that some histories have several
    train, serve = map(importlib.import_module, ("train", "serve"))
    small = {"users": 12, "longest": 30, "items": 200, "genres": 4, "negatives": 15, "width": 16}
    sizes = train.Sizes(**small, targets=3, distances=20, pauses=40)  # both tables are too short

    def trainer(form="jagforge", **changes):
        made = train.Trainer(form, replace(sizes, **changes), seed=0)
        made.model.double()  # so that rounding can hide no fault
        return made

    def batches(count):
        return islice(train.batches(sizes, seed=0), count)

    return SimpleNamespace(trainer=trainer, batches=batches, serve=serve)


def test_the_losses_agree_at_every_step_and_fall(example):
    forms = ("jagforge", "eager", "bags")
    jagged, *others = (example.trainer(form, dropout=0.0) for form in forms)
    before = {name: weight.clone() for name, weight in jagged.model.named_parameters()}
    for batch in example.batches(150):
        for trainer in (jagged, *others):
            trainer.step(batch)
    for other in others:
        torch.testing.assert_close(jagged.losses, other.losses, rtol=0, atol=1e-9)
    assert sum(jagged.losses[-10:]) / 10 < 0.8 * jagged.losses[0]
    for name, weight in jagged.model.named_parameters():
        assert (weight - before[name]).abs().max() > 1e-3, f"{name} was not trained"


def test_with_the_same_masks_the_losses_agree_under_dropout(example, monkeypatch):
    def dropout(x, p, training):
        rows, columns = map(torch.arange, x.shape)
        drawn = jagforge.uniform(torch.randint(0, 2**63 - 1, (1,)), rows[:, None], columns)
        return x * (drawn >= p) / (1 - p)

    monkeypatch.setattr("plain.functional.dropout", dropout)
    losses = []
    for form in ("jagforge", "bags"):
        trainer = example.trainer(form)
        for batch in example.batches(5):
            trainer.step(batch)
        losses.append(trainer.losses)
    torch.testing.assert_close(*losses, rtol=0, atol=1e-9)


@pytest.mark.parametrize("form", ["jagforge", "eager", "bags"])
def test_dropout_follows_the_seed_and_is_off_in_eval(example, form):
    (batch,) = example.batches(1)
    model, undropped = example.trainer(form).model, example.trainer(form, dropout=0.0).model(batch)

    def loss(seed):
        torch.manual_seed(seed)
        return model(batch)

    assert loss(1) == loss(1)
    assert len({loss(1).item(), loss(2).item(), undropped.item()}) == 3
    model.eval()
    assert loss(1) == undropped


@pytest.mark.parametrize("distances", [100, 2000])  # only a small table has copies of its sums
def test_attention_on_bags_of_several_tiles(example, threads, distances):
    offsets, random = torch.tensor([0, 420, 422, 422, 500]), torch.Generator().manual_seed(0)
    times = torch.empty(500).log_normal_(2, 4, generator=random).long().cumsum(0)
    shapes = [(500, 2, 8)] * 3 + [(distances,), (64,)]
    leaves = [torch.randn(shape, generator=random).double().requires_grad_() for shape in shapes]

    def trained(attend):
        out = attend(*leaves[:3], times, offsets, 5, *leaves[3:])
        return out, *torch.autograd.grad(out.sin().sum(), leaves)

    threads(1)
    found = trained(example.serve.ops.attend)
    expected = trained(importlib.import_module("hstu").attend)
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-9)
    threads(3)
    assert all(map(torch.equal, trained(example.serve.ops.attend), found))


@pytest.fixture
def served(example):
    """A server of a model that has had some training, a batch, and the full pass's scores."""
    trainer, (*earlier, batch) = example.trainer(), example.batches(6)
    for each in earlier:
        trainer.step(each)
    server, model = example.serve.Server(trainer.model), trainer.model
    return server, batch, model.scores(model.encode(batch), batch.target_rows)


def test_items_served_one_by_one_give_the_scores_of_the_full_pass(example, served):
    server, batch, expected = served
    scores, _ = example.serve.replay(server, batch)
    torch.testing.assert_close(scores, expected, rtol=0, atol=1e-12)


def test_so_do_several_items_in_a_call_with_targets_after_them(served):
    server, batch, expected = served
    users, targets = torch.arange(len(expected)).flip(0), expected.size(1)
    bags = torch.arange(len(batch.ids)).split(batch.offsets.diff().tolist())

    def send(parts):
        rows, offsets = torch.cat(parts), torch.tensor([0, *map(len, parts)]).cumsum(0)
        return server(users, batch.ids[rows], batch.times[rows], offsets, targets)

    halves = [bag[:-targets].tensor_split(2) for bag in bags]
    send([torch.cat([old, bag[-targets:]]) for (old, _), bag in zip(halves, bags, strict=True)])
    scores = send(
        [torch.cat([new, bag[-targets:]]) for (_, new), bag in zip(halves, bags, strict=True)]
    )
    torch.testing.assert_close(scores, expected, rtol=0, atol=1e-12)


def test_a_target_is_scored_by_itself_and_a_full_cache_stays_as_it_is(example, served):
    server, batch, expected = served
    example.serve.replay(server, batch)
    user, offsets = torch.tensor([0]), torch.tensor([0, 1])  # its history is the longest
    row = batch.target_rows[0, -1:]
    with pytest.raises(RuntimeError, match="user 0 has no room for 1 more"):
        server(user, batch.ids[row], batch.times[row], offsets, targets=0)
    alone = server(user, batch.ids[row], batch.times[row], offsets, targets=1)
    torch.testing.assert_close(alone, expected[:1, -1:], rtol=0, atol=1e-12)
    later = server(user, batch.ids[row], batch.times[row] + 86_400, offsets, targets=1)
    assert (later - alone).abs() > 1e-6


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_trains_and_serves_where_jagforge_is_installed_and_fbgemm_is_not(source, tmp_path):
    if source == "wheel":
        assert_ran(run_python(*PIP, "wheel", "--no-deps", "-w", tmp_path, ROOT, PYTHONPATH=None))
    elif not (ROOT / ".git").exists():
        lacking("a git repository")
    origin = next(tmp_path.glob("*.whl"), f"git+file://{ROOT}")
    site = installed_from(origin, tmp_path)["PYTHONPATH"]
    settings = with_only(["torch", "jinja2", "pyyaml", "ninja", "setuptools", "matplotlib"])
    settings |= {"PYTHONPATH": f"{ROOT / 'tests/bare'}:{site}", "cwd": tmp_path}
    probe = (
        "from importlib.util import find_spec as f; print(f('fbgemm_gpu'), f('jagforge').origin)"
    )
    assert assert_ran(run_script(probe, **settings)).startswith(f"None {site}")

    folder = shutil.copytree(FOLDER, tmp_path / "next_item")
    options = ("--steps", 10, "--users", 16, "--longest", 150)
    printed = assert_ran(run_python(folder / "train.py", *options, "--dropout", 0, **settings))
    assert re.search(r"\n  10( +loss \d\.\d{4} at \S+ s){5}\n", printed), printed
    assert "times the speed of the best other" in printed
    assert "padded PyTorch, compiled" in (tmp_path / "next_item.svg").read_text()

    printed = assert_ran(run_python(folder / "serve.py", *options, **settings))
    apart = re.search(r"The scores are at most (\S+) from those of the full pass", printed)
    assert apart and float(apart[1]) < 1e-4, printed
