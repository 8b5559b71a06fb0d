"""What the tests share."""

import importlib
import os
import subprocess
import sys
import textwrap
from unittest import mock

import pytest
import torch

from devtools import IMPORT_ROOTS, ROOT, SOURCE
from devtools.cover import cover
from jagforge.check import read_spec
from jagforge.cli import main
from jagforge.testing.compare import difference, moved

DEVICE = os.environ.get("JAGFORGE_TEST_DEVICE", "cpu")
EMULATED = os.environ.get("JAGFORGE_BACKEND") == "cuda-emulated"
ON_CUDA = EMULATED or DEVICE != "cpu"
HANG = 4 * 3600  # seconds, which only a process that hangs takes, however busy the machine is
SPEC = read_spec(SOURCE)
COVER = cover(SPEC)
COVER_OWNERS = {op.owner or op.name for op in COVER.ops.values()}  # what `jagforge test` runs

# Derived ops take residuals, which cannot be drawn. Their owners' gradients test them.
WRITTEN = [op for op in SPEC.ops.values() if op.owner is None]


def for_each(ops):
    return pytest.mark.parametrize("op", list(ops), ids=lambda op: op.name)


every_op = for_each(WRITTEN)
with_gradient = for_each(op for op in WRITTEN if op.gradients)


def lacking(what):
    (pytest.fail if os.environ.get("JAGFORGE_TEST_STRICT") else pytest.skip)(f"needs {what}")


def optional_module(name):
    try:
        return importlib.import_module(name)
    except ImportError:
        lacking(name)


class OnDevice:
    """A package's ops on the device under test. They take CPU tensors, and raise at once."""

    def __init__(self, package):
        self.package = package

    def __getattr__(self, name):
        op = getattr(self.package._ops, name)
        if DEVICE == "cpu":
            return op

        def call(*args, **kwargs):
            with self.package._errors.checked():
                return moved(op(*moved(args, DEVICE), **moved(kwargs, DEVICE)), "cpu")

        return call


def t(*values, dtype=torch.int64):
    return torch.tensor(values, dtype=dtype)


def assert_same(actual, expected, rounds=False, slack=0.0):
    problem = difference("the result", actual, expected, rounds, slack)
    assert not problem, problem


def environment(**changes):
    paths = os.pathsep.join([*IMPORT_ROOTS, str(ROOT / "tests")])
    merged = {**os.environ, "PYTHONPATH": paths, **changes}
    return {key: str(value) for key, value in merged.items() if value is not None}


def run_python(*arguments, cwd=ROOT, **changes):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=environment(**changes),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=HANG,
        check=False,
    )


def cli(*arguments, **changes):
    return run_python("-m", "jagforge", *arguments, **changes)


def cli_here(capfd, *arguments, **changes):
    """`cli` without starting Python and importing torch, for a command that loads no ops itself."""
    capfd.readouterr()
    with mock.patch.dict(os.environ, environment(**changes), clear=True):
        status = main([*map(str, arguments)])
    printed = capfd.readouterr()
    return subprocess.CompletedProcess(arguments, status, printed.err + printed.out)


def op_file(namespace, value="x[i] + 1"):
    """The smallest file with an op: `y = value`."""
    return textwrap.dedent(f"""\
        format: 1
        namespace: {namespace}
        ops:
          step_up:
            args:
              x: {{type: Tensor, dtype: int64, shape: [N]}}
            returns:
              y: {{like: x}}
            steps:
              - map:
                  for: i in N
                  write:
                    y: {value}
    """)


def run_script(source, **changes):
    return run_python("-c", textwrap.dedent(source), **changes)


def assert_ran(done):
    assert done.returncode == 0, done.stdout[-6000:]
    return done.stdout


def rerun(marks, *arguments, **settings):
    """Runs the tests with these marks in another process, which may have another back end."""
    selection = ("-m", f"({marks}) and not slow", "-p", "no:cacheprovider")
    assert " passed" in assert_ran(
        run_python("-m", "pytest", "-qx", *selection, *arguments, **settings)
    )
