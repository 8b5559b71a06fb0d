"""Moves the reductions that are the same in all outer iterations into a launch of their own."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

from ... import dtypes
from ...ir import primitives as p
from ...ir.analysis import unused_name
from ...ir.expr import FLOATS, Expr, Kind, node, walk
from ...ir.graph import Op
from ...ir.tensor import Role, Tensor
from ..rows import tree
from ..rows.liveness import needed
from ..rows.scope import Scope
from .loops import Loops, is_index_loop

_ONCE = p.index("once_", p.ONE)


@dataclass(frozen=True)
class Split:
    launches: list[Loops]
    temporaries: list[Tensor]  # each has room for one row


def _carrier(kind: Kind) -> dtypes.DType:
    return dtypes.BY_NAME["float64" if kind in FLOATS else "bool" if kind is Kind.BOOL else "int64"]


def split(op: Op, loops: Loops) -> Split:
    scope = Scope(loops.free, outer=loops.outer[0])
    names = {*op.tensors, *(e.name for e in walk(loops.root) if e.op.variable)}
    folded = set(walk(*(e.args[1] for e in walk(loops.body) if e.op is p.FOLD)))
    temporaries: list[Tensor] = []
    stores: list[Expr] = []

    def kept(value: Expr) -> Expr:
        names.add(name := unused_name("common_", names))
        temporaries.append(Tensor(name, (_carrier(value.kind),), (), Role.TEMPORARY))
        tensor, at = temporaries[-1].ref, value.column or p.ZERO
        store = node(tree.STORE, Kind.BOOL, tensor, at, value)
        store = tree.each(value.column, store) if value.column else store
        guard = p.TRUE if scope.is_safe(value) else needed(loops.root, value, None, scope)
        stores.append(store if guard is p.TRUE else node(tree.WHEN, Kind.BOOL, guard, store))
        load = node(p.LOAD, value.kind, tensor, at, value=value.kind.limits)
        return load if value.kind in FLOATS else node(p.CHECKED, value.kind, load, p.TRUE)

    @cache
    def replaced(expr: Expr) -> Expr:
        is_common = expr.op is p.REDUCE and is_index_loop(expr) and not loops.indices(expr)
        if is_common and expr not in folded:
            return kept(expr)
        found = expr.with_args(map(replaced, expr.args))
        if expr in loops.labels:
            loops.labels[found] = loops.labels[expr]
        return found

    if all(var.stop is p.ONE for var in loops.outer):
        return Split([loops], [])
    rest = Loops(loops.outer, replaced(loops.body), loops.labels)
    first = [Loops([_ONCE], tree.block(*stores), loops.labels)] if stores else []
    return Split([*first, rest], temporaries)
