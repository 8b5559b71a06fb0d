"""Runs `torch.utils.cpp_extension` on a recipe.

It reads its settings from the environment, prints to the process's own output and keeps a lock
file, so it runs in a process of its own.
"""

from __future__ import annotations

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import IO

from . import sanitizers, toolchain
from .recipes import Recipe

# cpp_extension makes each source's path absolute, and escapes only its spaces for ninja. This name
# for the work directory is absolute, and holds none of the cache path's `:`, `$` or `|`.
_HERE = "/proc/self/cwd"
_COMPILER = "compiler"  # a script that runs CXX, which cpp_extension takes for one program's name

_SCRIPT = """
import gc, json, os, sys
gc.disable()  # it would take a fifth of the time that importing torch takes
sys.path[:], request = json.loads(sys.argv[1])
from torch.utils import cpp_extension
cpp_extension._import_module_from_library = lambda *_, **__: None  # the parent loads it
try:
    cpp_extension.load(**request, is_python_module=False, verbose=True)
except (RuntimeError, OSError, ValueError) as error:
    sys.exit(str(error))
sys.stdout.flush()
os._exit(0)  # without the slow teardown of torch
"""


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
    # The import system passes over entries that are not strings.
    imports = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
    log = []
    with subprocess.Popen(
        [sys.executable, "-c", _SCRIPT, json.dumps([imports, request])],
        cwd=work,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=_environment(recipe),
        pass_fds=[lock.fileno()],
        text=True,
        errors="replace",
    ) as process:
        for line in process.stdout or ():
            if step := re.match(r"(\[\d+/\d+\]) .* -o (\S+)", line):
                say(f"  {step[1]} {step[2].removesuffix('.o')}")
            else:
                log.append(line.replace(_HERE, str(work)))
    return process.returncode, "".join(log[:80])
