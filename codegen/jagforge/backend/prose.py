"""Prints what the docstrings and the reference page say."""

from __future__ import annotations

import re
from typing import Any

from ..ir.graph import Argument, Result


def description(entry: Argument | Result) -> str:
    summary = entry.summary and f"{entry.summary[0].upper()}{entry.summary[1:]}."
    return " ".join(filter(None, (entry.doc, summary)))


def markdown(text: str) -> str:
    """Text that stays text in a paragraph or a table cell. Only `code spans` keep their meaning."""
    spans = re.split(r"(`[^`]+`)", " ".join(text.split()))
    special = (r"[\\`*<>|#]|(?<!\w)_|\](?=\()", r"\|")
    return "".join(re.sub(special[i % 2], r"\\\g<0>", span) for i, span in enumerate(spans))


def literal(value: Any, declared: str) -> str:
    if value is None or not declared.startswith("Tensor"):
        return repr(value)
    if declared.startswith("Tensor[]"):
        return f"[{', '.join(literal(item, 'Tensor') for item in value)}]"
    return f"tensor({value!r})"
