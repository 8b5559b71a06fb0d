"""The op files and the table checkpoints of each release, as its users have stored them."""

from dataclasses import replace

import pytest
import torch

from devtools import ROOT
from devtools.random_ops import packages
from jagforge import __version__
from jagforge.check import read_spec
from jagforge.testing import trials
from jagforge.testing.compare import Kernels
from jagforge_tables import EmbeddingTables, Optimizer

RELEASES = ROOT / "tests/released"
_PATTERNS = (
    "*/ops.yaml",
    "*/examples/**/*.yaml",
    "*/tables/lookups.yaml",
    "*/tables/optimizers.yaml",
)
FILES = sorted(path for pattern in _PATTERNS for path in RELEASES.glob(pattern))
CHECKPOINTS = sorted(RELEASES.glob("*/tables/checkpoint.pt"))


def test_this_version_is_among_them():
    assert RELEASES / __version__ / "ops.yaml" in FILES
    assert RELEASES / __version__ / "tables/checkpoint.pt" in CHECKPOINTS


@pytest.mark.parametrize("path", FILES, ids=lambda path: str(path.relative_to(RELEASES)))
def test_a_file_generates_and_gives_its_examples_results(path, tmp_path):
    spec = replace(read_spec(path), namespace=f"released_{FILES.index(path)}")
    kernels = Kernels(packages.interpreted(spec, tmp_path))
    for op in (op for op in spec.ops.values() if op.owner is None):
        for example in op.examples:
            trials.example(kernels, op, example)
        if not op.examples:
            trials.busy_call(kernels, op, 0)


@pytest.mark.parametrize("path", CHECKPOINTS, ids=lambda path: path.parts[-3])
def test_a_checkpoint_loads_whole_and_trains_on_as_it_did(path):
    """Each entry has a module's arguments, its `state_dict`, a call, and what it held before and
    after a step on the squares of that call's result."""
    for name, entry in torch.load(path).items():
        tables = EmbeddingTables(optimizer=Optimizer(name), **entry["arguments"])
        tables.load_state_dict(entry["state_dict"])
        for expected, slack in ((entry["before"], {"rtol": 0, "atol": 0}), (entry["after"], {})):
            own = [
                {"weight": tables.table(t), **tables.state(t)} for t in range(len(tables.shapes))
            ]
            torch.testing.assert_close([tables.lr, tables.step, own], expected, **slack)
            tables(*entry["call"]).float().square().sum().backward()
