"""Brings a directory up to date with a YAML file, touching only the files that differ."""

from __future__ import annotations

import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from .backend import MARK, render, render_reference
from .check import read_spec
from .diagnostics import UserError
from .ir.graph import Spec

DEVICES = ("cpu", "cuda")
_SOURCES = (".h", ".cpp", ".cu", ".cuh")


class ForeignFileError(UserError):
    """A file that jagforge did not write is in the way."""


@dataclass(frozen=True)
class Changes:
    """What differs between a directory and what belongs in it."""

    package: Path
    write: dict[Path, str]
    remove: list[Path]

    @property
    def paths(self) -> list[Path]:
        return sorted([*self.write, *self.remove])

    def apply(self) -> None:
        if foreign := [
            str(path) for path in self.write if os.path.lexists(path) and not _is_ours(path)
        ]:
            raise ForeignFileError(
                f"jagforge did not write {', '.join(foreign)} and will not replace it; "
                "move it away, or generate into another directory"
            )
        for path, text in self.write.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
            try:
                partial.write_bytes(text.encode())
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
        for path in self.remove:
            path.unlink(missing_ok=True)


def _is_ours(path: Path) -> bool:
    """A generated file says so in its first line."""
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        return MARK.encode() in file.readline(200)[: len(MARK) + 8]


def _has_its_name(path: Path) -> bool:
    """Tells the file of an op that is gone from a copy that a user has made of one."""
    with path.open("rb") as file:
        named = re.search(rb"(?:, entry|the pattern) (\w+)[,.]", file.readline(2000))
    own = named and f"(_backward__|_keep__)*{named[1].decode()}(-step[0-9]+)?"
    return bool(own and re.fullmatch(own, path.stem)) and path.suffix in _SOURCES


def pending_changes(source: Path, directory: Path, reference: Path | None = None) -> Changes:
    """Compare `directory`, and the Markdown page `reference`, with what `source` generates."""
    return changes_for(read_spec(source), directory, reference)


def changes_for(
    spec: Spec, directory: Path, reference: Path | None = None, devices: Collection[str] = DEVICES
) -> Changes:
    package = directory / spec.package
    left_out = tuple(f"csrc/{device}/" for device in DEVICES if device not in devices)
    files = render(spec).items()
    wanted = {package / name: text for name, text in files if not name.startswith(left_out)}
    if reference is not None:
        wanted[reference] = render_reference(spec)
    write = {
        path: text
        for path, text in wanted.items()
        if not path.is_file() or path.read_bytes() != text.encode()
    }
    present = (path for path in sorted(package.glob("csrc/*/*")) if path not in wanted)
    return Changes(package, write, [p for p in present if _is_ours(p) and _has_its_name(p)])


def generate(source: Path, directory: Path, reference: Path | None = None) -> Changes:
    """Write the package for `source` under `directory`. Returns what changed."""
    changes = pending_changes(source, directory, reference)
    changes.apply()
    return changes
