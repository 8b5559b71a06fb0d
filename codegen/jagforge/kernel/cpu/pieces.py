"""Steps whose rows are taken a piece at a time.

A row's mean and variance are a chain of sums, divisions and a root, and each waits for the last.
For a piece of rows, each link is a table, and is computed for several rows at once.

A sum down a piece (see passes/column_sums.py) is taken in the loop that writes its rows, so that
both have each row's functions computed once. The sum's own place holds its running total.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ...ir import primitives as p
from ...ir.analysis import root_name, unused_name
from ...ir.expr import Expr, Kind, node, substituter, walk
from ...ir.graph import Op
from ...ir.loops import cut, length_of_piece
from .. import tree
from ..names import Labels
from ..statements import Block, Loop, Statement, Store, rewritten
from ..tree import Write

_ROWS = 16  # of a piece that is cut here


def in_pieces(outer: Expr, writes: list[Write], labels: Labels) -> tuple[Expr, list[Write]]:
    """With an outer loop over pieces, if the step only writes rows that need sums along rows."""
    nodes = list(walk(*(write.store for write in writes)))
    levels = [level for write in writes for level in write.levels]
    if any(map(tree.is_index_loop, nodes)) or {level.op for level in levels} != {p.COLUMN}:
        return outer, writes
    if not any(tree.is_along_row(e) and outer.name in e.reads for e in nodes):
        return outer, writes
    piece, row = cut(
        outer, _ROWS, unused_name("piece_", (e.name for e in nodes if e.op.variable)), outer.name
    )
    rule = substituter({outer.name: row})
    labels |= {rule(expr): label for expr, label in labels.items()}
    inside = (Write((row, *map(rule, w.levels)), w.when, rule(w.store)) for w in writes)
    return piece, [*inside]


def with_running_sums(op: Op, writes: list[Write]) -> tuple[list[Write], set[Expr]]:
    """Each sum down a piece becomes a store of zeros, and one of its term in the piece's loop.
    Also returns the tensors of those, for `adding_to`."""
    zeros, found = list[Write](), list[Write]()
    loops = {write.levels[0] for write in writes if write.levels}
    for write in writes:
        tensor, position, value = write.store.args
        is_sum = tree.is_index_loop(value) and value.value is p.SUM and value.column
        is_down_piece = is_sum and value.args[1] in loops and length_of_piece(value.args[1])
        if is_down_piece and not write.levels[1:] and op.tensors[root_name(tensor)].wide:
            zeros.append(replace(write, store=tree.store(tensor, position, p.const(0, value.kind))))
            write = Write(
                (value.args[1], *write.levels),
                write.when,
                tree.store(tensor, position, value.args[0]),
            )
        found.append(write)
    return [*zeros, *found], {write.store.args[0] for write in zeros}


def adding_to(tensors: set[Expr], body: Block) -> Block:
    """Has their stores within a piece's loop add. Placement, which comes before, would take a load
    of the total for one that is the same in all iterations."""

    def adding(statement: Statement) -> Iterator[Statement]:
        if isinstance(statement, Store) and statement.tensor in tensors:
            total = node(p.LOAD, Kind.REAL, statement.tensor, statement.position)
            statement = replace(statement, value=p.add(total, statement.value))
        yield statement

    def rule(loop: Statement) -> Iterator[Statement]:
        if isinstance(loop, Loop) and length_of_piece(loop.counter):
            loop = replace(loop, body=rewritten(loop.body, adding))
        yield loop

    return rewritten(body, rule) if tensors else body
