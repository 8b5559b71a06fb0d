"""Resolves `include`: finds and loads the files that make up one package."""

from __future__ import annotations

import glob
import os
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from ..diagnostics import AlreadyReported, Mistake, Report, suggestion
from ..nodes import MAX_DEPTH, Mapping, Node, Scalar, load
from . import fields
from .fields import Fields

FORMAT = "1"
PACKAGE_KEYS = ("package", "file")
FILE_KEYS = "format namespace version include dtypes patterns ops replacements modules".split()


@dataclass
class File:
    path: Path
    folder: Path  # relative to that of the outermost file
    keys: Fields
    included: list[File] = field(default_factory=list)  # less those that were met before

    def outermost_first(self) -> list[File]:
        return [self, *(file for inner in self.included for file in inner.outermost_first())]

    def innermost_first(self) -> list[File]:
        return [*(file for inner in self.included for file in inner.innermost_first()), self]


def read_files(path: Path, root: Node, report: Report) -> File:
    """The file and all that it includes. Nothing more is checked if one cannot be read."""
    seen, broken = {os.path.realpath(path)}, list[Node]()

    def read(path: Path, folder: Path, root: Node, chain: tuple[str, ...]) -> File:
        file = File(path, folder, Fields(root, FILE_KEYS, report))
        if fields.scalar(file.keys["format"]).text != FORMAT:
            hint = "a newer jagforge may read it"
            raise Mistake(file.keys["format"].location, f"only format {FORMAT} is known", hint)
        for item in fields.one_or_more(file.keys.get("include")):
            with report.attempt(on_failure=partial(broken.append, item)):
                for name in _matches(path, _path_in(item, report)):
                    inner = path.parent / name
                    if (real := os.path.realpath(inner)) in chain:
                        text = f"{inner} is already being read, so the includes form a cycle"
                        raise Mistake(item.location, text, "all files see each other's ops")
                    if len(chain) > MAX_DEPTH:
                        raise Mistake(item.location, f"more than {MAX_DEPTH} includes are nested")
                    if real not in seen:
                        seen.add(real)
                        below, node = (folder / name).parent, load(inner, report)
                        file.included.append(read(inner, below, node, (*chain, real)))
        return file

    outermost = read(path, Path(), root, (*seen,))
    if broken:
        raise AlreadyReported
    return outermost


def _path_in(item: Node, report: Report) -> Scalar:
    """A path, or a file of an installed Python package. The package is not imported."""
    if not isinstance(item, Mapping):
        return fields.scalar(item, "the path of a file")
    entry = Fields(item, PACKAGE_KEYS, report)
    package, file = (fields.scalar(entry[key]) for key in PACKAGE_KEYS)
    fields.matching(package, r"[A-Za-z_]\w*", "the name of a Python package")
    found = None if package.text == "__main__" else find_spec(package.text)
    if not (found and found.submodule_search_locations):
        raise Mistake(package.location, f"no package '{package.text}' is installed")
    return replace(file, text=os.path.join(found.submodule_search_locations[0], file.text))


def _matches(including: Path, item: Scalar) -> list[str]:
    """The files that a path names. A `*` stands for any part of a name, but never this file's."""
    folder = including.parent
    if "\0" in item.text:
        raise Mistake(item.location, "a path cannot have a null character")
    if "*" in item.text:
        found = glob.glob("*".join(map(glob.escape, item.text.split("*"))), root_dir=folder)
        own = os.path.realpath(including)
        if others := sorted(name for name in found if os.path.realpath(folder / name) != own):
            return others
        raise Mistake(item.location, f"no file matches {folder / item.text}")
    if not os.path.isfile(folder / item.text):
        siblings = os.path.join(glob.escape(os.path.dirname(item.text)), "*")
        hint = suggestion(item.text, glob.glob(siblings, root_dir=folder))
        raise Mistake(item.location, f"there is no file {folder / item.text}", hint)
    return [item.text]
