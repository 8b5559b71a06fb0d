"""Keeps long float32 sums accurate. Once a total has grown, it loses the last bits of its terms.

The header does this for a sum that `vectorize` takes, and for the pieces of a shared loop.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import count

from ...ir import primitives as p
from ..rows import Kernel
from ..statements import Intrinsic, Loop, Statement, Total, intrinsic, rewritten
from .threads import FIRST, LAST, WORKER, may_be_long


def sum_in_pieces(kernel: Kernel) -> Kernel:
    """A sum of rows that one thread makes is cut into pieces too, which are added up in doubles."""
    slots = count(kernel.tables)

    def rule(loop: Statement) -> Iterator[Statement]:
        match loop:
            case Loop(total=Total(row, p.SUM, width)) if width and _is_whole_and_long(loop):
                args = (WORKER, p.const(next(slots)), loop.start, loop.stop, row, width)
                parameters = (("i64", FIRST), ("i64", LAST), ("jf::Table<real>", row))
                piece = replace(loop, start=FIRST, stop=LAST)
                yield Intrinsic(intrinsic("simd::sum_rows"), args, parameters, (piece,))
            case _:
                yield loop

    body = rewritten(kernel.body, rule)
    return replace(kernel, body=body, tables=next(slots))


def _is_whole_and_long(loop: Loop) -> bool:
    return loop.start is not FIRST and may_be_long(loop)
