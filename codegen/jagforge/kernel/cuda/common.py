"""Moves the reductions that are the same in all outer iterations into a launch of their own.

A CPU thread computes these before its first iteration. A CUDA team has only one iteration.
"""

from __future__ import annotations

from functools import cache

from ... import dtypes
from ...ir import primitives as p
from ...ir.analysis import unused_name
from ...ir.expr import FLOATS, Expr, Kind, node, walk
from ...ir.graph import Op
from ...ir.tensor import Role, Tensor
from .. import tree
from ..liveness import needed
from ..scope import Scope
from .nest import Nest

_ONCE = p.index("once_", p.ONE)


def _carrier(kind: Kind) -> dtypes.DType:
    return dtypes.BY_NAME["float64" if kind in FLOATS else "bool" if kind is Kind.BOOL else "int64"]


def split(op: Op, nest: Nest) -> tuple[list[Nest], list[Tensor]]:
    """The launches, and the temporaries between them. Each of those has room for one row."""
    if all(var.stop is p.ONE for var in nest.outer):
        return [nest], []
    scope = Scope(nest.free, outer=nest.outer[0])
    names = {*op.tensors, *(e.name for e in walk(nest.root) if e.op.variable)}
    folded = set(walk(*(e.args[1] for e in walk(nest.body) if e.op is p.FOLD)))
    temporaries: list[Tensor] = []
    stores: list[Expr] = []

    def kept(value: Expr) -> Expr:
        names.add(name := unused_name("common_", names))
        temporaries.append(Tensor(name, (_carrier(value.kind),), (), Role.TEMPORARY))
        tensor, at = temporaries[-1].ref, value.column or p.ZERO
        store = tree.store(tensor, at, value)
        guard = p.TRUE if scope.is_safe(value) else needed(nest.root, value, None, scope)
        stores.append(tree.when(guard, tree.each(value.column, store) if value.column else store))
        load = node(p.LOAD, value.kind, tensor, at, value=value.kind.limits)
        return load if value.kind in FLOATS else p.pinned(load)

    @cache
    def replaced(expr: Expr) -> Expr:
        is_common = expr.op is p.REDUCE and tree.is_index_loop(expr) and not nest.indices(expr)
        if is_common and expr not in folded:
            return kept(expr)
        found = expr.with_args(map(replaced, expr.args))
        if expr in nest.labels:
            nest.labels[found] = nest.labels[expr]
        return found

    rest = Nest(nest.outer, replaced(nest.body), nest.labels)
    first = [Nest([_ONCE], tree.block(*stores), nest.labels)] if stores else []
    return [*first, rest], temporaries
