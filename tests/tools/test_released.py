"""The op files of each release, as its users have stored them."""

from dataclasses import replace

import pytest

from devtools import ROOT
from devtools.random_ops import packages
from jagforge import __version__
from jagforge.check import read_spec
from jagforge.testing import trials
from jagforge.testing.compare import Kernels

RELEASES = ROOT / "tests/released"
FILES = sorted([*RELEASES.glob("*/ops.yaml"), *RELEASES.glob("*/examples/**/*.yaml")])


def test_this_version_is_among_them():
    assert RELEASES / __version__ / "ops.yaml" in FILES


@pytest.mark.parametrize("path", FILES, ids=lambda path: str(path.relative_to(RELEASES)))
def test_a_file_generates_and_gives_its_examples_results(path, tmp_path):
    spec = replace(read_spec(path), namespace=f"released_{FILES.index(path)}")
    kernels = Kernels(packages.interpreted(spec, tmp_path))
    for op in (op for op in spec.ops.values() if op.owner is None):
        for example in op.examples:
            trials.example(kernels, op, example)
        if not op.examples:
            trials.busy_call(kernels, op, 0)
