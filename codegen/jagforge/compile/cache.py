"""The cache of compiled libraries, keyed by content, flags and compiler.

Libraries and object files are published under their keys by a rename, so a reader sees all of one
or none. An object file's key covers only its source and the headers that it includes, so every
extension and checkout that has the same source shares it.
"""

from __future__ import annotations

import fcntl
import hashlib
import os
import re
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from ..paths import CACHE_LOCK, cache_root
from . import toolchain, worker
from .recipes import Recipe, inputs
from .toolchain import BuildError, MissingCompiler

_NEEDS_ROOM = "set JAGFORGE_CACHE to a directory that is writable and has space"

root = cache_root


def digest(*parts: bytes) -> str:
    state = hashlib.sha256()
    for part in parts:
        state.update(len(part).to_bytes(8, "little") + part)
    return state.hexdigest()[:20]


def _builds_of(recipe: Recipe) -> Path:
    """The folder that has a folder for each compiler that has built the recipe."""
    contents = (part for name, data in recipe.files.items() for part in (name.encode(), data))
    return root() / "lib" / digest(f"{recipe.options}{recipe.link_flags}".encode(), *contents)


def path_of(recipe: Recipe) -> Path:
    return _builds_of(recipe) / digest(recipe.compilers.encode()) / f"{recipe.name}.so"


def objects_of(recipe: Recipe) -> dict[str, Path]:
    """Where the object file of each source is published, under cpp_extension's name."""
    settings, found = f"{recipe.options}{recipe.compilers}".encode(), {}
    for source in recipe.sources:
        name = Path(source).stem + (".cuda.o" if source.endswith(".cu") else ".o")
        found[source] = root() / "obj" / digest(settings, *inputs(source, recipe.files)) / name
    return found


def library(recipe: Recipe) -> Path:
    """The compiled library, built now if the cache does not have it.

    Where there is no compiler, the latest that any compiler has built will do.
    """
    try:
        published = path_of(recipe)
    except MissingCompiler:
        if built := list(filter(_is_whole, _builds_of(recipe).glob(f"*/{recipe.name}.so"))):
            return max(built, key=lambda path: path.stat().st_mtime)
        raise
    if _is_whole(published):
        return published
    settings = digest(recipe.options.encode(), recipe.compilers.encode())
    work = root() / "work" / f"{recipe.name}-{settings}"
    with (
        writing(),
        _locked(root() / CACHE_LOCK, fcntl.LOCK_SH),
        _locked(work.with_name(f"{work.name}.lock"), fcntl.LOCK_EX) as lock,
    ):
        if not _is_whole(published):
            with _runtime_claimed(recipe, work.with_name(f"runtime-{settings}.lock")):
                _publish(_build(recipe, work, lock), published)
    return published


@contextmanager
def _runtime_claimed(recipe: Recipe, lock: Path) -> Iterator[None]:
    """Builds that lack objects of the templates take turns, as they would compile the same ones."""
    shared = [path for source, path in objects_of(recipe).items() if not source.startswith("csrc/")]
    if not all(path.is_file() for path in shared):
        with _locked(lock, fcntl.LOCK_EX):
            if not all(path.is_file() for path in shared):
                yield
                return
    yield


@contextmanager
def _locked(path: Path, mode: int) -> Iterator[IO[str]]:
    """The system drops this lock when its holders die, so a killed build blocks nobody."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w+") as lock:
        fcntl.flock(lock, mode)
        yield lock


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
    if recipe.cuda_flags and (warning := toolchain.version_warning(toolchain.require_nvcc())):
        say(f"{recipe.name}: {warning}")
    unfinished = work / "unfinished"
    if unfinished.exists():  # a killed compiler may have left half an object file
        stale = tempfile.mkdtemp(prefix="stale-", dir=work.parent)
        work.replace(stale)  # moved first, as the compilers of that build may still be writing
        shutil.rmtree(stale, ignore_errors=True)
    work.mkdir(exist_ok=True)
    unfinished.touch()
    write_files(work / "src", recipe.files)
    built = work / f"{recipe.name}.so"
    built.unlink(missing_ok=True)

    started = time.monotonic()
    objects = objects_of(recipe)
    ready = {source: path for source, path in objects.items() if _is_whole(path)}
    say(f"{recipe.name}: compiling, once, into {root()}")
    status, log = worker.run(recipe, ready, work, lock, say)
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
