"""Sums the gradient of a convolution's weights in fixed pieces of the rows.

    for k: out[k] = sum(g[i] * x[i - k] for i in N)

goes through all of `g` and `x` for each tap `k`. A piece stays in the cache for all taps, and
threads share the pieces:

    for piece, k: part[piece, k] = sum(g[i] * x[i - k] for i in the piece)
    for k: out[k] = sum(part[piece, k] for piece)

A piece has at least as many rows as there are taps, so the parts are no larger than the rows.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial, reduce

from ..ir import access
from ..ir import primitives as p
from ..ir.affine import affine
from ..ir.analysis import can_speculate, extent_of, is_dense, needed, segment_of, untested
from ..ir.builder import Builder
from ..ir.expr import FLOATS, Expr, Rule, walk
from ..ir.loops import loop_variables, rows_of_segments
from ..ir.paths import orders, slacks_of
from ..ir.sinks import Store, Stores, when_any
from ..ir.step import Step
from ..ir.traverse import mapped, replacing
from .shifts import in_place_of
from .temporaries import kept

_ROWS = p.const(256)  # of a piece. A longer sum would be cut again by the CPU's kernel.


def taps_of(value: Expr, row: Expr) -> list[Expr]:
    """The other variables in those indices of its reads that are `row` plus an offset."""
    loads = (e for e in walk(value) if e.op is p.LOAD and e.kind in FLOATS)
    indices = (index for load in loads for index in p.indices_of(load.args[1]))
    splits = (affine(index).split(row) for index in indices)
    offsets = [term for split in splits if split and split[0] == 1 for term, _ in split[1]]
    read = {name for term in offsets for name in term.reads} & value.reads - row.names
    return [var for var in loop_variables(*offsets) if var.name in read]


def in_pieces(builder: Builder, step: Step, store: Store) -> Store:
    """For a store that writes. The steps that make its parts are added to the program."""
    columns = (e for e in walk(store.value) if e.op is p.COLUMN)
    if not all(is_dense(var) and not untested(var.stop) for var in (*store.levels, *columns)):
        return store
    step = replace(step, levels=(), when=when_any(step, [store]))
    for total in dict.fromkeys(_outer_sums(store.value)):
        term, loops = _over_rows(total)
        taps = [var for var in taps_of(term, loops[-1]) if var in store.levels]
        ends = (end for var in loops for end in var.args)
        rows = extent_of(loops[-1]) if loop_variables(loops[-1]) == loops else None
        if not (taps and rows and all(map(can_speculate, ends))):
            continue
        length = reduce(partial(p.measure, p.MAX), (tap.stop for tap in taps), _ROWS)
        piece = p.index(builder.unused("piece_"), p.add(p.measure(p.DIV, rows, length), 1))
        row = _rows_of_piece(builder.unused("row_"), loops, p.mul(piece, length), length)
        term, column = _as_row(term)
        flat = _flat(builder, step, loops, row)
        tests = (needed(store.value, total), *_reaches(term, taps[0], row, flat))
        part = p.choice(p.both(*tests), p.reduce(p.SUM, flat(term), row), p.const(0, term.kind))
        found = kept(builder, part, (piece, *store.levels), step.when)
        assert found
        title = f"{step.title}: {store.target.name}, for pieces of the rows"
        builder.program.append(replace(step, title=title, sink=Stores((found.store,))))
        whole = p.reduce(p.SUM, found.load, piece)
        whole = p.convert(p.reduce(p.SUM, whole, column), total.kind) if column else whole
        store = mapped(store, replacing(total, whole))
    return store


def _is_sum(expr: Expr) -> bool:
    return expr.op is p.REDUCE and expr.value is p.SUM and expr.args[1].op is p.INDEX


def _outer_sums(value: Expr) -> Iterator[Expr]:
    """The sums of floats that lie in no other loop."""
    pending = [value]
    for expr in pending:
        if _is_sum(expr) and expr.kind in FLOATS:
            yield expr
        elif not expr.op.binds:
            pending += (e for e in expr.operands if e.has_loop and e not in pending)


def _over_rows(total: Expr) -> tuple[Expr, list[Expr]]:
    """The term and the loop of a sum, or those of a sum over segments and their rows."""
    term, var = total.args
    segment = segment_of(term.args[1]) if _is_sum(term) and is_dense(var) else None
    if segment and segment.number is var and not loop_variables(segment.starts):
        return term.args[0], [var, term.args[1]]
    return term, [var]


def _as_row(term: Expr) -> tuple[Expr, Expr | None]:
    """The row of which the term is the sum, and its column: adding rows is cheaper than summing
    each. Any other term is left as it is."""
    if term.op is p.CONVERT and term.args[0].kind in FLOATS:
        row, column = _as_row(term.args[0])
        return (row, column) if column else (term, None)
    if term.op is p.IF and term.args[2] is p.const(0, term.kind):
        row, column = _as_row(term.args[1])
        return p.choice(term.args[0], row, p.const(0, row.kind)), column
    is_along_row = term.op is p.REDUCE and term.value is p.SUM and term.args[1].op is p.COLUMN
    if is_along_row and not term.column and term.args[0].column is term.args[1]:
        return term.args[0], term.args[1]
    return term, None


def _flat(builder: Builder, step: Step, loops: list[Expr], own: Expr) -> Rule:
    """Puts expressions in terms of the row `own` alone. A step before notes the segment of each
    row, so that the taps do not go through the segments, of which most may be empty."""
    number, row = loops[0], loops[-1]
    by_row = in_place_of(row, own)
    if number is row:
        return by_row
    numbers = builder.temporary("segments_", extent_of(row) or row.stop, step.when)
    title, noting = (
        f"{step.title}: the segment of each row",
        Store(numbers, (number, row), row, number),
    )
    builder.program.append(replace(step, title=title, sink=Stores((noting,))))
    by_number = in_place_of(number, access.element(builder, numbers, own))
    return lambda expr: by_number(by_row(expr))


def _reaches(term: Expr, tap: Expr, row: Expr, flat: Rule) -> Iterator[Expr]:
    """Tests that some row of the piece has the tap. Short segments have only the first few."""
    if term.op is not p.IF or term.args[2] is not p.const(0, term.kind):
        return
    first = next(iter(p.conjuncts(term.args[0])), p.TRUE)
    for limit in slacks_of(orders(first, True)):
        if bound := limit.bound_on(tap):
            comparison, end = bound
            farthest = p.reduce(p.GREATEST if comparison is p.LT else p.LEAST, flat(end), row)
            yield p.test(comparison, tap, farthest)


def _rows_of_piece(name: str, loops: list[Expr], first: Expr, length: Expr) -> Expr:
    row, number = loops[-1], loops[0]
    start, stop = rows_of_segments(row, number, *number.args) if loops[1:] else row.args
    start = first if start is p.ZERO else p.measure(p.MAX, start, first)
    return p.index(name, p.measure(p.MIN, stop, p.add(first, length)), start)
