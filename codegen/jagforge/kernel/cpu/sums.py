"""Keeps long float32 sums accurate. Once a total has grown, it loses the last bits of its terms.

The header does this for a sum that `vectorize` takes, and for the pieces of a shared loop.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import count

from ...ir import primitives as p
from ...ir.expr import Kind, substituter
from ...ir.traverse import mapped
from ..rows import Kernel
from ..statements import Define, Intrinsic, Loop, Statement, Total, intrinsic, local, rewritten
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


def widen_sums(kernel: Kernel) -> Kernel:
    """A sum that takes one term at a time runs in a double."""

    def rule(loop: Statement) -> Iterator[Statement]:
        match loop:
            case Loop(total=Total(name, p.SUM)) if name.kind is Kind.REAL:
                wide = local(kernel.names.fresh(f"{name.name}wide"), Kind.FLOAT)
                yield mapped(loop, substituter({name.name: wide}))
                yield Define(name, p.convert(wide, Kind.REAL))
            case _:
                yield loop

    return replace(kernel, body=rewritten(kernel.body, rule))
