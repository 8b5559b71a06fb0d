"""What the tests share."""

import fcntl
import importlib
import io
import os
import pickle
import subprocess
import sys
import textwrap
from dataclasses import is_dataclass
from functools import reduce
from operator import getitem
from pathlib import Path
from unittest import mock

import pytest
import torch

from devtools import IMPORT_ROOTS, ROOT, SOURCE
from devtools.cover import cover
from jagforge import passes
from jagforge.check import read_spec
from jagforge.cli import main
from jagforge.compile.cache import digest, write_whole
from jagforge.ir.expr import Expr, Primitive, node
from jagforge.testing.compare import difference, moved


def _named(module, name, *keys):
    return reduce(getitem, keys, getattr(importlib.import_module(module), name))


def _constants():
    """Each part of a graph that a module names or has in a dict, and the way to it."""
    for module in [module for module in sys.modules if module.startswith("jagforge.")]:
        for name, own in vars(sys.modules[module]).items():
            entries = own.items() if type(own) is dict and name.isupper() else ()
            for value, *keys in [(own,), *((value, key) for key, value in entries)]:
                if is_dataclass(type(value)) or isinstance(value, Expr):
                    yield value, (module, name, *keys)


def _node(op, kind, args, value, stated):
    return node(op, kind, *args, value=value, stated=stated)


class _GraphPickler(pickle.Pickler):
    """Expressions and constants are compared with `is`, so they come back as the reader's own."""

    def __init__(self, file):
        super().__init__(file)
        self.names = {id(value): way for value, way in _constants()}

    def reducer_override(self, value):
        if id(value) in self.names or isinstance(value, Primitive):
            return _named, self.names[id(value)]
        if isinstance(value, Expr):
            return _node, (value.op, value.kind, value.args, value.value, value.stated)
        if isinstance(value, Exception):  # a warning, whose constructor does not take its `args`
            return Exception.__new__, (type(value), *value.args), vars(value)
        return NotImplemented


def read_once(path):
    """`read_spec`, with the passes, in the first process of a run that asks for this file."""
    if "JAGFORGE_TEST_FOLDER" not in os.environ:
        return read_spec(path)
    key = digest(bytes(Path(path).absolute()), Path(path).read_bytes())
    kept = Path(os.environ["JAGFORGE_TEST_FOLDER"], f"{key}.spec")
    with kept.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if kept.exists():
            spec, graphs = pickle.loads(kept.read_bytes())
            passes._lowered.update(zip(spec.ops.values(), graphs, strict=True))
            return spec
        spec, saved = read_spec(path), io.BytesIO()
        try:
            _GraphPickler(saved).dump((spec, [*map(passes.lowered, spec.ops.values())]))
        except (KeyError, AttributeError, pickle.PicklingError, RecursionError):
            return spec  # part of it has no name to go by, so each process reads it
        write_whole(kept, saved.getvalue())
        return spec


DEVICE = os.environ.get("JAGFORGE_TEST_DEVICE", "cpu")
EMULATED = os.environ.get("JAGFORGE_BACKEND") == "cuda-emulated"
ON_CUDA = EMULATED or DEVICE != "cpu"
HANG = 4 * 3600  # seconds, which only a process that hangs takes, however busy the machine is
SPEC = read_once(SOURCE)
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
