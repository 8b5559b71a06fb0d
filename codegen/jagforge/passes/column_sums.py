"""Takes sums down all rows in the pass that writes those rows, as for the weights of a norm.

    for i in N: grad_x[i] = f(x[i], g[i])
    grad_weight = sum(h(x[i], g[i]) for i in N)

would be two kernels, which each read all rows and compute their means and the like. In pieces that
stay in the cache they are one, which shares those numbers:

    for piece: for i in the piece: grad_x[i] = f(x[i], g[i])
               parts[piece] = sum(h(x[i], g[i]) for i in the piece)
    grad_weight = sum(parts[piece] for piece)
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from .. import dtypes
from ..ir import primitives as p
from ..ir.analysis import is_dense, jointly, untested
from ..ir.builder import Builder, rewrite_steps
from ..ir.expr import Expr, Kind, node, substitute, substituter, walk
from ..ir.graph import Op
from ..ir.loops import cut
from ..ir.sinks import Store, Stores, stores_of
from ..ir.step import Step
from ..ir.tensor import Role, Tensor

_ROWS = 32  # of a piece


def join_column_sums(op: Op) -> Op:
    return rewrite_steps(op, _joined)


def _joined(builder: Builder, step: Step) -> Iterator[Step]:
    stores = stores_of(step)
    row = next(filter(None, map(_row_summed_by, stores)), None)
    writes = [s for s in stores if s.levels == (row,) and _has_only_rows(s.value)]
    if not row or not any(store.place.column for store in writes):
        yield step
        return
    piece, own = cut(row, _ROWS, builder.unused("piece_"), builder.unused(f"{row.name}_"))
    fused, totals = [], []
    for store in stores:
        if store in writes:
            store = store.in_loops((piece, own), substituter({row.name: own}))
        elif _row_summed_by(store) is row:
            term = substitute(store.value.args[0], {row.name: own})
            part = _part(builder, step, store, piece, p.reduce(p.SUM, term, own))
            load = node(p.LOAD, Kind.REAL, part.target.ref, part.place)
            totals.append(replace(store, value=p.reduce(p.SUM, load, piece)))
            store = part
        fused.append(store)
    yield replace(step, sink=Stores(tuple(fused)))
    yield replace(step, title=f"{step.title}: add up its pieces", sink=Stores(tuple(totals)))


def _has_only_rows(value: Expr) -> bool:
    """With another loop, an iteration is work enough, and threads should share them one by one."""
    return all(e.args[-1].op is p.COLUMN for e in walk(value) if e.op.binds)


def _row_summed_by(store: Store) -> Expr | None:
    """The variable of the sum, if the store has just one row, which is a sum down a dense loop."""
    total, target = store.value, store.target
    if store.levels or not (total.op is p.REDUCE and total.value is p.SUM and total.column):
        return None
    term, row = total.args
    is_plain = row.op is p.INDEX and is_dense(row) and not (untested(row.stop) or target.each)
    return row if is_plain and target.like and _has_only_rows(term) else None


def _part(builder: Builder, step: Step, store: Store, piece: Expr, value: Expr) -> Store:
    """Parts are kept wide, so that their sum is rounded once."""
    assert value.column
    name, shape = builder.unused(f"{store.target.name}_pieces_"), (piece.stop, value.column.stop)
    when, like = jointly(step.when, store.when), store.target.like
    parts = Tensor(name, dtypes.WIDE, shape, Role.TEMPORARY, when, like=like, wide=True)
    builder.tensors[name] = parts
    return Store(parts, (piece,), p.at([piece, value.column], shape), value)
