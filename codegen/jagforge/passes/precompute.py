"""Computes a reduction into a small temporary, where the loops around it would repeat it.

In `out[i, j] = x[i, j] / sum(x[k, j] for k in N)`, the sum does not depend on `i`. It cannot be
hoisted, as the loop over `j` lies inside that over `i`, so a step before computes it for each `j`.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from .. import dtypes
from ..ir import primitives as p
from ..ir.analysis import (
    all_given,
    implied,
    is_dense,
    jointly,
    root_name,
    segment_of,
    untested,
)
from ..ir.builder import Builder, dtype_for, rewrite_steps
from ..ir.expr import FLOATS, Expr, Kind, node, walk
from ..ir.graph import Op
from ..ir.loops import extents_of, independent, loop_variables
from ..ir.sinks import Store, Stores, stores_of, when_any
from ..ir.step import Step
from ..ir.tensor import Role, Tensor
from ..ir.traverse import mapped, replacing


@dataclass(frozen=True)
class Precomputed:
    store: Store  # fills the temporary
    load: Expr  # takes the place of the reduction


def is_float_reduction(expr: Expr) -> bool:
    return expr.op is p.REDUCE and expr.kind in FLOATS and expr.args[1].op is p.INDEX


def compared_extremes(*roots: Expr) -> set[Expr]:
    """The reductions that are compared with their own terms, as in `s[i] == max(s[k] for k ...)`.

    They must stay in their kernel. Another kernel might round the terms differently, and then no
    term would equal the extreme.
    """
    tests = (e for e in walk(*roots) if e.op in p.COMPARISONS and e.inexact)
    pairs = ((a.stripped, b) for test in tests for a, b in (test.args, test.args[::-1]))
    return {a for a, b in pairs if is_float_reduction(a) and a.args[0].plain is b.plain}


def _row_model(builder: Builder, row: Expr) -> Tensor | None:
    """The one tensor that gives a row its dtype, if there is only one and every call has it."""
    loads = (e for e in walk(row) if e.op is p.LOAD and e.column)
    sources = {builder.tensors[root_name(load)].dtype_source.name for load in loads}
    model = next((t for t in builder.tensors.values() if {t.name} == sources), None)
    return model if model and model.always_there else None


def precomputed(builder: Builder, value: Expr, when: Expr) -> Precomputed | None:
    """Makes a temporary for a reduction, if a small one will do: one with a number for each
    iteration, or with a row for each segment."""
    levels = loop_variables(value)
    stated = independent(levels)
    if (sizes := extents_of(stated)) is None:
        return None
    model = None
    if value.column:
        is_per_segment = all(map(is_dense, levels)) and segment_of(value.args[1])
        if not is_per_segment or not (model := _row_model(builder, value)):
            return None
        stated, sizes = [*stated, value.column], [*sizes, value.column.stop]
    name, shape = builder.unused(f"{value.value}_"), tuple(sizes) or (p.ONE,)
    when = jointly(when, all_given(untested(value)))
    tensor = Tensor(name, (dtype_for(Kind.FLOAT),), shape, Role.TEMPORARY, when)
    if model:  # rows are kept in the precision that they are computed in, and numbers as doubles
        tensor = replace(tensor, dtypes=dtypes.WIDE, like=model, wide=True)
    builder.tensors[name] = tensor
    place = p.at(stated or [p.ZERO], shape)
    stored = value if value.column else p.convert(value, Kind.FLOAT)
    load = node(p.LOAD, stored.kind, tensor.ref, place)
    return Precomputed(Store(tensor, tuple(levels), place, stored), p.convert(load, value.kind))


def _repeated(store: Store) -> Iterator[Expr]:
    """The reductions in its value that hoisting cannot help, outermost first: those that need an
    inner loop's variable, but not that of some loop outside it."""
    stated = implied(store.levels, store.indices)
    # `accumulate` will make sums of the loops that the place leaves out, so those go innermost.
    order = sorted(store.levels, key=lambda var: store.adds and var not in stated)
    pending, seen = [(store.value, tuple(order))], set()
    for expr, around in pending:
        if not expr.has_loop or (expr, around) in seen:
            continue
        seen.add((expr, around))
        if is_float_reduction(expr):
            needed = tuple(var for var in around if var.name in expr.names)
            if needed != around[: len(needed)]:
                yield expr
            around = (*needed, expr.args[1])  # it will be hoisted out of the others
        pending += [(operand, around) for operand in expr.operands]


def _precompute_in(builder: Builder, step: Step) -> Iterator[Step]:
    stores = stores_of(step)
    fixed = compared_extremes(*(store.value for store in stores))
    for value in (e for s in stores for e in _repeated(s) if not e.anchored and e not in fixed):
        users = (store for store in stores if value in walk(store.value))
        if found := precomputed(builder, value, when_any(step, users)):
            title = f"{step.title}: a {value.value} that it needs often"
            filling = replace(step, title=title, sink=Stores((found.store,)), levels=())
            yield from _precompute_in(builder, filling)
            yield from _precompute_in(builder, mapped(step, replacing(value, found.load)))
            return
    yield step


def precompute(op: Op) -> Op:
    return rewrite_steps(op, _precompute_in)
