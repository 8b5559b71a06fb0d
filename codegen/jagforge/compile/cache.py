"""The cache of compiled libraries, keyed by content, flags and compiler.

A library is built in a work directory that later builds with the same settings reuse, so only what
has changed is compiled again. It is then published under its key by a rename, so a reader sees all
of it or none. The runtime's object files are published in the same way, so that all extensions with
the same settings share them.
"""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from . import sanitizers, toolchain
from .recipes import Recipe, inputs
from .toolchain import BuildError

_NEEDS_ROOM = "set JAGFORGE_CACHE to a directory that is writable and has space"


def root() -> Path:
    if chosen := os.environ.get("JAGFORGE_CACHE"):
        return Path(chosen).resolve()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jagforge"


def digest(*parts: bytes) -> str:
    state = hashlib.sha256()
    for part in parts:
        state.update(len(part).to_bytes(8, "little") + part)
    return state.hexdigest()[:20]


def path_of(recipe: Recipe) -> Path:
    contents = (part for name, data in recipe.files.items() for part in (name.encode(), data))
    return root() / "lib" / digest(recipe.settings.encode(), *contents) / f"{recipe.name}.so"


def runtime_objects(recipe: Recipe) -> dict[str, Path]:
    """Where the object file of each runtime source is published, under cpp_extension's name."""
    settings, found = recipe.settings.encode(), {}
    for source in recipe.runtime_sources:
        name = Path(source).stem + (".cuda.o" if source.endswith(".cu") else ".o")
        found[source] = root() / "obj" / digest(settings, *inputs(source, recipe.files)) / name
    return found


def library(recipe: Recipe) -> Path:
    """The compiled library, built now if the cache does not have it."""
    if _is_whole(published := path_of(recipe)):
        return published
    work = root() / "work" / f"{recipe.name}-{digest(recipe.settings.encode())}"
    with writing():
        work.mkdir(parents=True, exist_ok=True)
        with (work.parent / f"{work.name}.lock").open("w") as lock:
            # The system drops this lock when its holders die, so a killed build blocks nobody.
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not _is_whole(published):
                _publish(_build(recipe, work, lock), published)
    return published


@contextmanager
def writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BuildError(f"cannot build in {root()}: {error}; {_NEEDS_ROOM}") from error


def _is_whole(path: Path) -> bool:
    try:
        return path.with_suffix(".digest").read_text() == digest(path.read_bytes())
    except (OSError, UnicodeDecodeError):
        return False


def _publish(built: Path, published: Path) -> None:
    data = built.read_bytes()
    write_whole(published, data)
    write_whole(published.with_suffix(".digest"), digest(data).encode())


def write_whole(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{os.getpid()}-{threading.get_ident()}.partial")
    try:
        partial.write_bytes(data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_files(directory: Path, files: Mapping[str, bytes]) -> None:
    """Files that are right already keep their times, so ninja leaves them alone."""
    for name, data in files.items():
        path = directory / name
        if not path.is_file() or path.read_bytes() != data:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)


def _build(recipe: Recipe, work: Path, lock: IO[str]) -> Path:
    unfinished = work / "unfinished"
    if unfinished.exists():  # a killed compiler may have left half an object file
        stale = tempfile.mkdtemp(prefix="stale-", dir=work.parent)
        work.replace(stale)  # moved first, as the compilers of that build may still be writing
        shutil.rmtree(stale, ignore_errors=True)
        work.mkdir()
    unfinished.touch()
    write_files(work / "src", recipe.files)
    built = work / f"{recipe.name}.so"
    built.unlink(missing_ok=True)

    started = time.monotonic()
    objects = runtime_objects(recipe)
    ready = {source: path for source, path in objects.items() if _is_whole(path)}
    status, log = _run_worker(recipe, ready, work, lock)
    if status != 0 and re.search(
        "No space left|File too large|File size limit|quota exceeded", log
    ):
        raise BuildError(f"the disk filled up while compiling {recipe.name}; {_NEEDS_ROOM}")
    if status == 0 or ": error" in log:
        unfinished.unlink()
    if status != 0:
        raise BuildError(f"compiling {recipe.name} in {work} failed:\n{log}")
    for source in objects.keys() - ready.keys():
        _publish(work / objects[source].name, objects[source])
    say(f"{recipe.name}: built in {time.monotonic() - started:.0f} s")
    return built


def say(text: str) -> None:
    print(f"{text}\n", end="", file=sys.stderr, flush=True)  # one write, as threads share it


def _run_worker(
    recipe: Recipe, ready: Mapping[str, Path], work: Path, lock: IO[str]
) -> tuple[int, str]:
    environment = {**os.environ, **recipe.environment, "PATH": toolchain.search_path()}
    if not shutil.which("ninja", path=environment["PATH"]):
        raise BuildError("ninja was not found; install it with 'pip install ninja'")
    if sanitizers.active():
        environment.pop("LD_PRELOAD", None)  # it would slow the compilers down
    environment["MAX_JOBS"] = str(toolchain.jobs())
    if recipe.cuda_flags and (nvcc := toolchain.nvcc()):
        environment["CUDA_HOME"] = str(toolchain.cuda_home(nvcc))
    request = {
        "name": recipe.name,
        "sources": [str(work / "src" / name) for name in recipe.sources if name not in ready],
        "extra_include_paths": [str(work / "src")],
        "extra_cflags": recipe.flags,
        "extra_cuda_cflags": recipe.cuda_flags,
        "extra_ldflags": [*(shlex.quote(str(path)) for path in ready.values()), *recipe.link_flags],
        "build_directory": str(work),
    }
    say(f"{recipe.name}: compiling, once, into {root()}")
    command = [sys.executable, "-c", _WORKER, json.dumps([sys.path, request])]
    log = []
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=environment,
        pass_fds=[lock.fileno()],
        text=True,
        errors="replace",
    ) as worker:
        for line in worker.stdout or ():
            if step := re.match(r"(\[\d+/\d+\]) .* -o (\S+)", line):
                say(f"  {step[1]} {step[2].removesuffix('.o')}")
            else:
                log.append(line)
    return worker.returncode, "".join(log[:80])


# cpp_extension.load reads its settings from the environment, prints to the process's own output and
# keeps a lock file, so it runs in a process of its own.
_WORKER = """
import gc, json, sys
gc.disable()  # it would take a fifth of the time that importing torch takes
sys.path[:], request = json.loads(sys.argv[1])
from torch.utils import cpp_extension
cpp_extension._import_module_from_library = lambda *_, **__: None  # the parent loads it
try:
    cpp_extension.load(**request, is_python_module=False, verbose=True)
except (RuntimeError, OSError) as error:
    sys.exit(str(error))
"""
