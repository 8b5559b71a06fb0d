"""Asks of a file's ops all that `build.py random --on interpreter` asks of a random op."""

import os
import tempfile
from pathlib import Path

from devtools.random_ops import packages
from devtools.random_ops.outcome import INTERPRETER
from devtools.random_ops.trial import try_op
from jagforge.testing.compare import Kernels

_interpreted = {}  # by namespace, as torch lets an op be defined only once


def written_in(spec):
    return [name for name, op in spec.ops.items() if not op.owner]


def assert_holds_after_every_pass(spec, name):
    if spec.namespace not in _interpreted:
        folder = Path(tempfile.mkdtemp(dir=os.environ["JAGFORGE_TEST_FOLDER"]))
        _interpreted[spec.namespace] = Kernels(packages.interpreted(spec, folder))
    kernels = _interpreted[spec.namespace]
    outcomes = [try_op(kernels, spec.ops[name], seed, INTERPRETER) for seed in range(2)]
    assert any(outcome.busy for outcome in outcomes)
