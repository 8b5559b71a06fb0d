"""Finds the gradients that are copies of an upstream one, so that no copy need be made.

In `out = x + f(y)`, the gradient of `x` is that of `out`, and autograd can be handed that tensor.
"""

from __future__ import annotations

from collections.abc import Mapping

from ..ir import primitives as p
from ..ir.algebra import all_same, same
from ..ir.analysis import implied, is_dense, root_name, segment_of
from ..ir.expr import Expr
from ..ir.graph import Op, Statement
from ..ir.loops import covers
from ..ir.sinks import Store, stores_of
from ..ir.step import Step
from ..ir.tensor import Tensor


def without_copy(
    op: Op, adjoint: list[Statement], share: Tensor, upstream: Mapping[str, Tensor]
) -> str | None:
    """Takes the copy out of `adjoint`, if the share is one. Returns whose gradient it copied."""
    for at, step in enumerate(adjoint):
        stores = stores_of(step)
        own = [store for store in stores if store.target.name == share.name]
        if len(own) != 1 or len(stores) == 1:
            continue
        for result, gradient in upstream.items():
            if isinstance(step, Step) and _copies(op, own[0], gradient):
                adjoint[at] = step.without([own[0].target])
                return result
    return None


def _copies(op: Op, store: Store, source: Tensor) -> bool:
    target, value = store.target, store.value.stripped
    return (
        value.op is p.LOAD
        and root_name(value) == source.name
        and value.args[1].plain is store.place.plain
        and store.condition is p.TRUE
        and not source.optional
        and source.dtype_source.name == target.dtype_source.name
        and all_same(source.extents, target.extents)
        and set(store.levels) <= implied(store.levels, store.indices)
        and len(set(store.indices)) == len(store.indices)
        and covers(store.indices[1:], target.shape[1:])
        and _takes_every_row(op, store.indices[0], target.shape[0])
    )


def _takes_every_row(op: Op, row: Expr, rows: Expr) -> bool:
    """It runs over all of them, or over all segments of lengths that sum to their number."""
    segment = segment_of(row) if row.op is p.INDEX else None
    if not segment or segment.starts.stripped.op is not p.NAME:
        return covers([row], (rows,))
    name = segment.starts.stripped.name
    known, entries = op.contents[name], op.tensors[name].shape[0]
    number = segment.number.stripped
    takes_all = number.op is p.INDEX and is_dense(number) and same(p.add(number.stop, 1), entries)
    return takes_all and known.from_zero and known.total is not None and same(known.total, rows)
