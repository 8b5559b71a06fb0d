"""The command that shows and prunes the cache."""

from __future__ import annotations

import fcntl
import re
import shutil
import time
from argparse import Namespace
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..paths import CACHE_LOCK, cache_root
from ..tables import table

_KEY = "[0-9a-f]{20}"
# Each folder's title, and the names that jagforge gives there. Nothing else is ever removed.
_FOLDERS = {
    "lib": ("libraries", _KEY),
    "obj": ("object files", _KEY),
    "packages": ("generated packages", _KEY),
    "work": ("build directories", rf"\w+-{_KEY}(\.lock)?|stale-\w{{8}}"),
    "nvcc": ("nvcc reports", rf"{_KEY}-\w+\.log.*"),
}
_SECONDS_PER_DAY = 86_400


@dataclass(frozen=True)
class _Entry:
    path: Path
    size: int
    used: float  # when one of its files was last read or written, as a load writes nothing


def _entry(path: Path) -> _Entry:
    files = [file.lstat() for file in (path, *path.rglob("*")) if file.is_file()]
    used = max((max(file.st_atime, file.st_mtime) for file in files), default=0)
    return _Entry(path, sum(file.st_size for file in files), used)


def _entries(folder: str) -> list[_Entry]:
    found = []
    for path in (cache_root() / folder).glob("*"):
        if re.fullmatch(_FOLDERS[folder][1], path.name) and not path.is_symlink():
            with suppress(FileNotFoundError):  # a build that is running has renamed a file
                found.append(_entry(path))
    return found


def _megabytes(entries: list[_Entry]) -> str:
    return f"{sum(entry.size for entry in entries) / 1e6:,.1f}"


def _prune(days: int) -> list[_Entry]:
    if not cache_root().exists():
        return []
    with (cache_root() / CACHE_LOCK).open("w+") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        entries, now = [entry for folder in _FOLDERS for entry in _entries(folder)], time.time()
        unused = [e for e in entries if days == 0 or now - e.used > days * _SECONDS_PER_DAY]
        for entry in unused:
            if entry.path.is_dir():
                shutil.rmtree(entry.path)
            else:
                entry.path.unlink()
    return unused


def cache(options: Namespace) -> None:
    """Show what the cache holds, or prune it.

    Pruning waits for the builds that are running. What it removes is built again when needed.
    """
    if options.prune is not None:
        print(f"removed {_megabytes(_prune(options.prune))} MB")
    held = {title: _entries(folder) for folder, (title, _) in _FOLDERS.items()}
    held["all"] = [entry for entries in held.values() for entry in entries]
    rows = [(title, len(entries), _megabytes(entries)) for title, entries in held.items()]
    print(cache_root(), table(("Kind", "Entries", "MB"), rows), sep="\n")
