"""Rewrites each store that adds, so that every place has one iteration that writes it."""

from __future__ import annotations

from dataclasses import replace
from functools import reduce

from .. import dtypes
from ..ir import primitives as p
from ..ir.builder import Builder
from ..ir.common_steps import sum_of_tensors
from ..ir.expr import Expr, Kind
from ..ir.graph import Op
from ..ir.sinks import Store, Stores
from ..ir.step import Step
from ..ir.tensor import Role, Tensor
from .grouping import Grouping, row_of
from .inversion import as_write


def accumulate(op: Op) -> Op:
    builder = Builder.of(op)
    for statement in op.program:
        sink = statement.sink if isinstance(statement, Step) else None
        if (
            isinstance(statement, Step)
            and isinstance(sink, Stores)
            and any(s.adds for s in sink.stores)
        ):
            _rewrite(builder, statement, sink.stores)
        else:
            builder.program.append(statement)
    return builder.finish(op)


def _rewrite(builder: Builder, step: Step, stores: list[Store]) -> None:
    by_target: dict[Tensor, list[Store]] = {}
    for store in stores:
        # Integers are grouped, so that the first sum which is too large is the one reported.
        exact = store.target.element_kind is Kind.INT
        own = store if exact or not store.adds else as_write(store) or store
        _merge(by_target.setdefault(store.target, []), own)

    writes: list[Store] = []
    groups: dict[tuple[object, ...], list[Store]] = {}
    sums: list[Store] = []
    for target, own_stores in by_target.items():
        if own_stores[1:]:
            own_stores = [replace(s, target=_part_of(builder, target)) for s in own_stores]
            sums.append(sum_of_tensors(builder, target, [store.target for store in own_stores]))
        for store in own_stores:
            key = (store.levels, store.condition, *row_of(store))
            (groups.setdefault(key, []) if store.adds else writes).append(store)

    groupings = [Grouping(builder, step, group) for group in groups.values()]
    notes = (note for grouping in groupings for note in grouping.notes)
    builder.program.append(replace(step, sink=Stores((*writes, *notes))))
    for grouping in groupings:
        grouping.finish()
    if sums:
        title = f"{step.title}: add up its parts"
        builder.program.append(replace(step, title=title, sink=Stores(tuple(sums)), levels=()))


def _merge(stores: list[Store], new: Store) -> None:
    """Two stores with the same iterations and places are one."""

    def form(store: Store) -> tuple[object, ...]:
        return store.levels, store.place, store.adds, store.condition

    for at, old in enumerate(stores):
        if form(old) == form(new):
            kind = Kind.REAL if Kind.REAL in (old.value.kind, new.value.kind) else Kind.FLOAT
            values: list[Expr] = [p.convert(store.value, kind) for store in (old, new)]
            stores[at] = replace(old, value=reduce(p.add, values))
            return
    stores.append(new)


def _part_of(builder: Builder, target: Tensor) -> Tensor:
    """Parts are kept wide, so that their sum is rounded once."""
    part = replace(target, name=builder.unused(f"{target.name}_part_"), role=Role.TEMPORARY)
    part = replace(part, dtypes=dtypes.WIDE, wide=True) if part.like else part
    builder.tensors[part.name] = part
    return part
