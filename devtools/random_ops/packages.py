"""Makes a generated package of random ops run: on the interpreter, or compiled."""

from __future__ import annotations

import importlib
import shutil
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from jagforge.backend import render
from jagforge.compile import recipes, sanitizers
from jagforge.compile.cache import write_files
from jagforge.ir.graph import Op, Spec
from jagforge.testing.updates import final_values

from .graphs import audited

_libraries: list[torch.library.Library] = []  # an op lasts only as long as its library


def _imported(spec: Spec, files: dict[str, str], folder: Path) -> ModuleType:
    shutil.rmtree(folder / spec.package, ignore_errors=True)  # of a build that has failed
    for name in [name for name in sys.modules if name.startswith(f"{spec.package}.")]:
        del sys.modules[name]
    write_files(folder / spec.package, {name: text.encode() for name, text in files.items()})
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    return importlib.import_module(spec.package)


Run = Callable[[Op, dict[str, Any]], list[Any]]


def _kernel(run: Run, op: Op, *values: Any) -> Any:
    arguments = dict(zip((arg.name for arg in op.args), values, strict=False))
    outcomes = run(op, arguments)
    results = outcomes[: len(op.results)]
    for mutable, value in zip(final_values(op, arguments), outcomes[len(results) :], strict=True):
        if mutable is not None:
            mutable.copy_(value)
    if op.returns_list:
        return [result for result in results if result is not None]
    return tuple(results) if results[1:] else next(iter(results), None)


def interpreted(spec: Spec, folder: Path, run: Run = audited) -> ModuleType:
    """Its fake and autograd functions are the generated ones, and nothing is compiled."""
    _libraries.append(library := torch.library.Library(spec.namespace, "FRAGMENT"))
    for op in spec.ops.values():
        library.define(op.schema)
        library.impl(op.name, partial(_kernel, run, op), "CPU")
    python = {name: text for name, text in render(spec).items() if name.endswith(".py")}
    python["_loading.py"] += "load_libraries = list  # there are none\n"
    return _imported(spec, python, folder)


def compiled(spec: Spec, folder: Path) -> ModuleType:
    """The ops of each device share a source file, so that its headers are read once."""
    files = render(spec)
    if sanitizers.active():  # no other process loads such a build
        files = recipes.for_this_processor(files)
    for path in ("csrc/cpu/{}.cpp", "csrc/cuda/{}.cu"):
        files[path.format("all")] = "".join(files.pop(path.format(name)) for name in spec.ops)
    return _imported(spec, files, folder)
