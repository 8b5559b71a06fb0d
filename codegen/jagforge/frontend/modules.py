"""Reads `modules`: parts of another library's Python that `take_over()` serves from a package."""

from __future__ import annotations

from ..diagnostics import Mistake, Report
from ..ir.graph import ModuleGroup
from ..nodes import Node, Scalar
from . import fields
from .fields import Fields
from .include import File

KEYS = ("of", "from")
TAKE_OVER_ARGUMENTS = ("ops", "devices")


def read_modules(files: list[File], report: Report) -> tuple[ModuleGroup, ...]:
    found: dict[str, ModuleGroup] = {}
    for file in files:
        with report.attempt():
            for key, value in file.keys.entries("modules"):
                with report.attempt(f"the modules '{key.text}'"):
                    if key.text in found or key.text in TAKE_OVER_ARGUMENTS:
                        problem = f"take_over() already has an argument '{key.text}'"
                        raise Mistake(key.location, problem, "choose another name")
                    found[key.text] = _read(key, value, report)
    return tuple(found.values())


def _read(key: Scalar, node: Node, report: Report) -> ModuleGroup:
    keyword, entry = fields.identifier(key), Fields(node, KEYS, report)
    library, provider = (fields.scalar(entry[name]) for name in KEYS)
    name = r"[A-Za-z_][A-Za-z0-9_]*"
    fields.matching(library, name, "a top-level package, as 'import' names it")
    fields.matching(provider, rf"{name}(?:\.{name})*", "a module, as 'package.module'")
    return ModuleGroup(keyword, library.text, provider.text)
