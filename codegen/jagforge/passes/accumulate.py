"""Rewrites each store that adds, so that every place has one iteration that writes it.

`total[b] += x[i]`, for the rows `i` of each segment `b`, becomes `total[b] = sum(x[i] ...)`:
`inversion.py` finds such forms. `table[ids[i]] += x[i]` has none, so `grouping.py` sorts its
iterations by place. Stores of several forms into one tensor each fill a part, and a last step adds
the parts up.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from ..ir import primitives as p
from ..ir.builder import Builder, rewrite_steps
from ..ir.common_steps import sum_of_tensors
from ..ir.expr import Kind
from ..ir.graph import Op
from ..ir.sinks import Store, Stores, stores_of
from ..ir.step import Step
from ..ir.tensor import Tensor
from .grouping import Grouping, row_of
from .inversion import as_write, partly_summed
from .pieces import in_pieces
from .row_terms import sum_terms
from .temporaries import part_of


def accumulate(op: Op) -> Op:
    return rewrite_steps(op, partial(_without_adds, op))


def _without_adds(op: Op, builder: Builder, step: Step) -> list[Step]:
    stores = stores_of(step)
    if not any(store.adds for store in stores):
        return [step]
    by_target: dict[Tensor, list[Store]] = {}
    for store in stores:
        # Integers are grouped, so that the first sum which is too large is the one reported.
        if store.adds and store.target.element_kind is not Kind.INT:
            write = as_write(store)
            store = in_pieces(builder, step, write) if write else partly_summed(store)
        _merge(by_target.setdefault(store.target, []), store)

    writes: list[Store] = []
    groups: dict[tuple[object, ...], list[Store]] = {}
    sums: list[Store] = []
    for target, own_stores in by_target.items():
        if own_stores[1:]:
            own_stores = [replace(s, target=part_of(builder, target, step)) for s in own_stores]
            sums.append(sum_of_tensors(builder, target, [store.target for store in own_stores]))
        for store in own_stores:
            key = (store.levels, store.condition, *row_of(store))
            (groups.setdefault(key, []) if store.adds else writes).append(store)

    groupings = [Grouping(builder, step, group) for group in groups.values()]
    notes = (note for grouping in groupings for note in grouping.notes)
    builder.program.append(replace(step, sink=Stores((*writes, *notes))))
    sum_terms(op, builder, step, groupings)
    if not sums:
        return []
    return [
        replace(step, title=f"{step.title}: add up its parts", sink=Stores(tuple(sums)), levels=())
    ]


def _merge(stores: list[Store], new: Store) -> None:
    """Appends a store, or adds its value to one that has the same iterations and places."""

    def form(store: Store) -> tuple[object, ...]:
        return store.levels, store.place, store.adds, store.condition

    for at, old in enumerate(stores):
        if form(old) == form(new):
            kind = Kind.REAL if Kind.REAL in (old.value.kind, new.value.kind) else Kind.FLOAT
            total = p.add(p.convert(old.value, kind), p.convert(new.value, kind))
            stores[at] = replace(old, value=total)
            return
    stores.append(new)
