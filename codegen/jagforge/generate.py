"""Brings a directory up to date with a YAML file, touching only the files that differ."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from .check import read_spec
from .diagnostics import UserError
from .emit import MARK, render, render_reference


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
        if foreign := [str(path) for path in self.write if path.exists() and not _is_ours(path)]:
            raise ForeignFileError(
                f"jagforge did not write {', '.join(foreign)} and will not replace it; "
                "move it away, or generate into another directory"
            )
        for path, text in self.write.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
            partial.write_bytes(text.encode())
            partial.replace(path)
        for path in self.remove:
            path.unlink(missing_ok=True)


def _is_ours(path: Path) -> bool:
    with path.open("rb") as file:
        return MARK.encode() in file.readline(200)[: len(MARK) + 8]


def pending_changes(source: Path, directory: Path, reference: Path | None = None) -> Changes:
    """Compare `directory`, and the Markdown page `reference`, with what `source` generates."""
    spec = read_spec(source)
    package = directory / spec.package
    wanted = {package / name: text for name, text in render(spec).items()}
    if reference is not None:
        wanted[reference] = render_reference(spec)
    write = {
        path: text
        for path, text in wanted.items()
        if not path.is_file() or path.read_bytes() != text.encode()
    }
    present = (path for path in sorted(package.rglob("*")) if path.is_file())
    return Changes(package, write, [p for p in present if p not in wanted and _is_ours(p)])


def generate(source: Path, directory: Path, reference: Path | None = None) -> Changes:
    """Write the package for `source` under `directory`. Returns what changed."""
    changes = pending_changes(source, directory, reference)
    changes.apply()
    return changes
