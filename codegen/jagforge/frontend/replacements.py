"""Reads `replacements`: ops of another library that `take_over()` serves with Python functions."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path

from ..diagnostics import Mistake, Report, suggestion
from ..ir.graph import Replacement
from ..nodes import Node, Scalar
from . import fields
from .fields import Fields
from .include import File

KEYS = ("schema", "function", "goes_with")


def read_replacements(
    files: list[File], replaced: Collection[str], report: Report
) -> tuple[Replacement, ...]:
    """`replaced` has the names that the ops take over."""
    found: dict[str, Replacement] = {}
    for file in files:
        with report.attempt():
            for key, value in file.keys.entries("replacements"):
                with report.attempt(f"the replacement of {key.text}"):
                    if key.text in found or key.text in replaced:
                        raise Mistake(key.location, f"'{key.text}' is replaced twice")
                    found[key.text] = _read(key, value, file.path.parent, replaced, report)
    return tuple(found.values())


def _read(
    key: Scalar, node: Node, folder: Path, replaced: Collection[str], report: Report
) -> Replacement:
    fields.matching(key, r"\w+::\w+", "an op, as 'namespace::name'")
    entry = Fields(node, KEYS, report)
    schema, function = (fields.scalar(entry[name]) for name in ("schema", "function"))
    fields.matching(schema, r"\s*\(.*\)\s*->.*\S\s*", "a schema, as '(Tensor x, int n) -> Tensor'")
    expected = "a function, as 'file.py:name'"
    file, name = fields.matching(function, r"([^\0]+\.py):([A-Za-z_]\w*)", expected)
    if (partner := entry.text("goes_with")) and partner not in replaced:
        hint = suggestion(partner, replaced)
        raise Mistake(entry["goes_with"].location, f"no op replaces '{partner}'", hint)
    path = folder / file.text
    try:
        source = report.texts[path] = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise Mistake(function.location, f"cannot read {path}: {error}") from None
    return Replacement(key.text, " ".join(schema.text.split()), source, name.text, partner or None)
