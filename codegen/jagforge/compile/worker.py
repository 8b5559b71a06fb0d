"""Runs `torch.utils.cpp_extension` on a recipe.

It reads its settings from the environment, prints to the process's own output and keeps a lock
file, so it runs in a process of its own. Importing torch there would take longer than compiling a
small op, so that process is a fork of this one wherever that is safe.
"""

from __future__ import annotations

import gc
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import IO, Any, NoReturn

from . import sanitizers, toolchain
from .recipes import Recipe

# cpp_extension makes each source's path absolute, and escapes only its spaces for ninja. This name
# for the work directory is absolute, and holds none of the cache path's `:`, `$` or `|`.
_HERE = "/proc/self/cwd"
_COMPILER = "compiler"  # a script that runs CXX, which cpp_extension takes for one program's name

_SCRIPT = f"""
import gc, json, sys
gc.disable()  # it would take a fifth of the time that importing torch takes
sys.path[:], request = json.loads(sys.argv[1])
from {__name__} import build_and_exit
build_and_exit(request)
"""


def build_and_exit(request: Mapping[str, Any]) -> NoReturn:
    """The whole life of the worker. It ends without the slow teardown of torch."""
    status = 1
    try:
        from torch.utils import cpp_extension

        vars(cpp_extension)["_import_module_from_library"] = lambda *_, **__: (
            None
        )  # the parent's job
        cpp_extension.load(**request, is_python_module=False, verbose=True)
        status = 0
    except (RuntimeError, OSError, ValueError) as error:
        os.write(2, f"{error}\n".encode(errors="replace"))
    except Exception:
        os.write(2, traceback.format_exc().encode(errors="replace"))
    finally:
        os._exit(status)


def _fork(
    request: Mapping[str, Any], work: Path, environment: Mapping[str, str], output: int
) -> Callable[[], int]:
    """Starts the worker as a copy of this process. Returns a function that waits for its status."""
    with warnings.catch_warnings():  # of native threads, which the worker has no use for
        warnings.simplefilter("ignore", DeprecationWarning)
        pid = os.fork()
    if pid:
        return lambda: os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    try:
        gc.disable()  # no finalizer of the parent's objects may run here
        sys.path[:] = _import_path()
        os.chdir(work)
        os.environ.clear()
        os.environ.update(environment)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(output, 1)
        os.dup2(output, 2)
        # Fresh streams, as the parent's may hold text that it has yet to write.
        sys.stdout = sys.stderr = os.fdopen(output, "w", buffering=1)
        build_and_exit(request)
    finally:
        os._exit(1)


def _import_path() -> list[str]:
    """The import system passes over entries that are not strings."""
    return [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]


def _can_fork(recipe: Recipe) -> bool:
    """Another thread might hold a lock that the copy needs. And cpp_extension looks for CUDA only
    once, when it is imported."""
    return threading.active_count() == 1 and not recipe.cuda_flags


def _escaped(words: Iterable[str]) -> list[str]:
    """For the shell, and then for ninja."""
    return [shlex.quote(word).replace("$", "$$") for word in words]


def _environment(recipe: Recipe) -> dict[str, str]:
    environment = {
        **os.environ,
        **recipe.environment,
        "PATH": toolchain.search_path(),
        "MAX_JOBS": str(toolchain.jobs()),
        "CXX": f"./{_COMPILER}",
        "TORCH_NO_COMPILER_WRAPPER": "1",  # ccache would take that script for the compiler
        "TORCH_DONT_CHECK_COMPILER_ABI": "1",  # it warns of clang, which the stable ABI allows
    }
    if not shutil.which("ninja", path=environment["PATH"]):
        raise toolchain.BuildError("ninja was not found; install it with 'pip install ninja'")
    if sanitizers.active():
        environment.pop("LD_PRELOAD", None)  # it would slow the compilers down
    if recipe.cuda_flags:
        environment["CUDA_HOME"] = str(toolchain.cuda_home(toolchain.require_nvcc()))
        environment.pop("CC", None)
        if host := toolchain.nvcc_host_compiler():
            environment["CC"] = _escaped([host])[0]
    return environment


def run(
    recipe: Recipe, ready: Mapping[str, Path], work: Path, lock: IO[str], say: Callable[[str], None]
) -> tuple[int, str]:
    """Compile the sources in `work`/src that have no object file in `ready`, and link them all.

    Returns the exit status and the compilers' messages.
    """
    (work / _COMPILER).write_text(f'#!/bin/sh\nexec {shlex.join(toolchain.host_compiler())} "$@"\n')
    (work / _COMPILER).chmod(0o755)
    sources = [name for name in recipe.sources if name not in ready]
    if not sources:  # cpp_extension links only what it has compiled something for
        sources = ["empty.cpp"]
        (work / "src" / sources[0]).touch()
    request = {
        "name": recipe.name,
        "sources": [f"{_HERE}/src/{name}" for name in sources],
        "extra_include_paths": [f"{_HERE}/src"],
        "extra_cflags": _escaped([*recipe.flags, f"-ffile-prefix-map={_HERE}/="]),
        "extra_cuda_cflags": _escaped(recipe.cuda_flags),
        "extra_ldflags": _escaped([*map(str, ready.values()), *recipe.link_flags]),
        "with_cuda": bool(recipe.cuda_flags),
        "build_directory": str(work),
    }
    environment, log = _environment(recipe), []
    reading, writing = os.pipe()
    with open(reading, errors="replace") as output:
        try:
            if _can_fork(recipe):
                wait = _fork(request, work, environment, writing)
            else:
                wait = subprocess.Popen(
                    [sys.executable, "-c", _SCRIPT, json.dumps([_import_path(), request])],
                    cwd=work,
                    stdin=subprocess.DEVNULL,
                    stdout=writing,
                    stderr=writing,
                    env=environment,
                    pass_fds=[lock.fileno()],
                ).wait
        finally:
            os.close(writing)
        for line in output:
            if step := re.match(r"(\[\d+/\d+\]) .* -o (\S+)", line):
                say(f"  {step[1]} {step[2].removesuffix('.o')}")
            else:
                log.append(line.replace(_HERE, str(work)))
    return wait(), "".join(log[:80])
