"""The example that trains: its forms are one model."""

import importlib
import re
import shutil
from itertools import islice

import pytest
import torch

from devtools import ROOT
from installs import PIP, installed_from, with_only
from support import assert_ran, lacking, run_python, run_script

FOLDER = ROOT / "examples/next_item"


def test_the_losses_agree_at_every_step_and_fall(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    train = importlib.import_module("train")
    sizes = train.Sizes(users=12, longest=30, items=200, genres=4, negatives=15, width=16)
    monkeypatch.setattr("models.QUERY_BLOCK", 8)  # so that some histories have several
    forms = ("jagforge", "eager", "bags")
    jagged, *others = (train.Trainer(form, sizes, seed=0) for form in forms)
    for trainer in (jagged, *others):
        trainer.model.double()  # so that rounding can hide no fault
    for batch in islice(train.batches(sizes, seed=0), 150):
        for trainer in (jagged, *others):
            trainer.step(batch)
    for other in others:
        torch.testing.assert_close(jagged.losses, other.losses, rtol=0, atol=1e-9)
    assert sum(jagged.losses[-10:]) / 10 < 0.8 * jagged.losses[0]


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_trains_where_jagforge_is_installed_and_fbgemm_is_not(source, tmp_path):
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

    script = shutil.copytree(FOLDER, tmp_path / "next_item") / "train.py"
    options = ("--steps", 10, "--users", 16, "--longest", 150)
    printed = assert_ran(run_python(script, *options, **settings))
    assert re.search(r"\n  10( +loss \d\.\d{4} at \S+ s){5}\n", printed), printed
    assert "times the speed of the best other" in printed
    assert "padded PyTorch, compiled" in (tmp_path / "next_item.svg").read_text()
