"""Gives a sum of gathered rows a second form, for short bags: see cpu/simd/loops.h.

A bag of one id takes as long as the memory does, unless several bags are under way at once. The
processor does that only if a bag takes few instructions, and above all few stores. So this form
calls nothing. Where it can, it also runs the loop that uses the sum, straight from the registers:

    if the bag is short:  for each block:  totals = the sum of its rows;  out[b, block] = totals / n
    else:                 as before, through a table
"""

from __future__ import annotations

from dataclasses import replace

from ...ir.expr import Expr, Kind
from ..rows import Kernel
from ..statements import (
    Allocate,
    Block,
    Define,
    If,
    Intrinsic,
    K,
    Loop,
    LoopKind,
    Statement,
    Store,
    Total,
    element,
    intrinsic,
    local,
    loops_in,
    names_read,
    nested,
    nodes_in,
    unrolled,
)
from ..targets import CPU, is_function
from .prefetch import LOOK_AHEAD
from .threads import may_be_long
from .vectorize import BLOCK, BLOCK_SIZE, TOTALS, Vectorizer, most_vectors

_LANES, _TOTAL = element(BLOCK, K), element(TOTALS, K)
_MOST_NODES = 40  # of a loop that is compiled again, for each vector of a block


def split_short_bags(kernel: Kernel) -> Kernel:
    vectorizer = Vectorizer(kernel)

    def visit(statement: Statement) -> Statement:
        if isinstance(statement, Loop) and statement.kind is LoopKind.THREADS:
            return replace(statement, body=_split(vectorizer, statement.body))
        if isinstance(statement, Intrinsic):
            return replace(statement, body=tuple(map(visit, statement.body)))
        return statement

    return replace(kernel, body=tuple(map(visit, kernel.body)))


def _only_gathers(loop: Loop) -> bool:
    nodes, inside = list(nodes_in(loop.body)), list(nested(loop.body))
    is_plain = len(loops_in(loop.body)) == 1 and not any(isinstance(s, Allocate) for s in inside)
    gathers = any(e.op is LOOK_AHEAD for e in nodes)
    return may_be_long(loop) and is_plain and gathers and not any(map(is_function, nodes))


def _split(vectorizer: Vectorizer, block: Block) -> Block:
    for at, loop in enumerate(block):
        match loop:
            case Loop(total=Total(table, reducer, Expr() as width)) if _only_gathers(loop):
                before, after = block[:at], block[at + 1 :]
                general: Block = (loop,)
                finish: Block = (Intrinsic(intrinsic("simd::store"), (table, _LANES, _TOTAL)),)
                if user := _only_user(vectorizer, table, width, after):
                    own = [s for s in before if isinstance(s, Allocate) and s.name is table]
                    before = tuple(s for s in before if s not in own)
                    general, after = (*own, loop, user), after[1:]
                    kept = intrinsic("simd::as_table({0}, {1})", _TOTAL, _LANES)
                    named = Define(local(table.name, Kind.OPAQUE), kept)
                    finish = (named, *vectorizer.lanes(user, _LANES))
                body = tuple(map(vectorizer.in_block, loop.body))
                terms = replace(loop, body=body, kind=LoopKind.SERIAL, total=None)
                short = Intrinsic(
                    intrinsic(f"simd::with_totals<{CPU.reducer(reducer)}, {most_vectors(loop)}>"),
                    (width,),
                    (("auto", BLOCK), ("Vec*", TOTALS)),
                    (terms, unrolled(BLOCK_SIZE, *finish)),
                )
                ends = (loop.start, loop.stop, width)
                test = intrinsic("simd::is_short_bag({0}, {1}, {2})", *ends, kind=Kind.BOOL)
                return (*before, If(test, (short,), general), *_split(vectorizer, after))
    return block


def _only_user(vectorizer: Vectorizer, table: Expr, width: Expr, after: Block) -> Loop | None:
    """The next statement, if it only stores a row. Blocks overlap, so it must not mind running
    twice for a column."""
    user, later = (after[0] if after else None), after[1:]
    if not (isinstance(user, Loop) and user.kind is LoopKind.ROW and user.stop is width):
        return None
    nodes = list(nodes_in(user.body))
    stored = {s.tensor.stripped for s in user.body if isinstance(s, Store)}
    is_plain = all(isinstance(s, Define | Store) for s in user.body) and vectorizer.fits_lanes(user)
    rereads = stored & vectorizer.loaded  # also by a view of the old row, which is no load
    is_small = len(nodes) <= _MOST_NODES and not any(map(is_function, nodes))
    is_last = table.name not in names_read(later)
    return user if is_plain and is_small and is_last and not rereads else None
