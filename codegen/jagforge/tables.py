"""Prints tables that read well in a terminal and are Markdown too."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Columns of numbers are aligned to the right."""
    columns = [[str(cell) for cell in column] for column in zip(headings, *rows, strict=True)]
    for column in columns:
        width = max(3, *map(len, column))
        numeric = all(re.match(r"[\d–]|$", cell) for cell in column[1:])  # noqa: RUF001
        column[:] = [cell.rjust(width) if numeric else cell.ljust(width) for cell in column]
        column.insert(1, "-" * (width - 1) + (":" if numeric else "-"))
    return "\n".join(f"| {' | '.join(cells)} |" for cells in zip(*columns, strict=True))
