"""Puts a reduction into a small temporary where the loops around it would repeat it.

In `out[i, j] = x[i, j] / sum(x[k, j] for k in N)`, the sum does not depend on `i`. It cannot be
hoisted, as the loop over `j` lies inside that over `i`, so a step before computes it for each `j`.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from .. import dtypes
from ..ir import primitives as p
from ..ir.analysis import (
    extent_of,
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
from ..ir.loops import independent, loop_variables
from ..ir.sinks import Store, Stores, stores_of
from ..ir.step import Step
from ..ir.tensor import Role, Tensor
from ..ir.traverse import mapped, replacing

_ORDERS = (p.EQ, p.NE, p.LT, p.LE, p.GT, p.GE)


@dataclass(frozen=True)
class Table:
    store: Store
    load: Expr  # stands for the value that is stored


def is_loop(expr: Expr) -> bool:
    return expr.op is p.REDUCE and expr.kind in FLOATS and expr.args[1].op is p.INDEX


def pinned(*roots: Expr) -> set[Expr]:
    """Extremes that are compared with their own terms. Two kernels may round a term differently."""
    tests = (e for e in walk(*roots) if e.op in _ORDERS and e.inexact)
    pairs = ((a.stripped, b) for test in tests for a, b in (test.args, test.args[::-1]))
    return {a for a, b in pairs if is_loop(a) and a.args[0].plain is b.plain}


def _given(*roots: Expr) -> Expr:
    """That the optional values are present which the expressions read with no test."""
    return p.both(*(p.test(p.GIVEN, o) for o in sorted(untested(*roots), key=lambda o: o.name)))


def _type(builder: Builder, value: Expr, shape: tuple[Expr, ...], when: Expr) -> Tensor | None:
    """Numbers are kept as doubles, and rows in the precision of those that they come from."""
    table = Tensor("", (dtype_for(Kind.FLOAT),), shape, Role.TEMPORARY, when)
    if not value.column:
        return table
    loads = (e for e in walk(value) if e.op is p.LOAD and e.column)
    sources = {builder.tensors[root_name(load)].dtype_source.name for load in loads}
    like = next((t for t in builder.tensors.values() if {t.name} == sources), None)
    if like is None or like.is_list or like.optional:
        return None
    return replace(table, dtypes=dtypes.WIDE, like=like, wide=True)


def table_of(builder: Builder, value: Expr, when: Expr) -> Table | None:
    """For a number in each iteration, or a row for each segment. Anything larger gets none."""
    levels = loop_variables(value)
    stated = independent(levels)
    sizes = [size for size in map(extent_of, stated) if size]
    column = [value.column] if value.column else []
    if len(sizes) < len(stated) or sum(not is_dense(v) for v in stated) > 1:
        return None
    if column and not (all(map(is_dense, levels)) and segment_of(value.args[1])):
        return None
    shape = (*sizes, *(c.stop for c in column)) or (p.ONE,)
    when = jointly(when, _given(value))
    if (tensor := _type(builder, value, shape, when)) is None:
        return None
    tensor = replace(tensor, name=builder.unused(f"{value.value}_"))
    builder.tensors[tensor.name] = tensor
    place = p.at([*stated, *column] or [p.ZERO], shape)
    stored = value if column else p.convert(value, Kind.FLOAT)
    load = node(p.LOAD, stored.kind, tensor.ref, place)
    return Table(Store(tensor, tuple(levels), place, stored), p.convert(load, value.kind))


def _repeated(store: Store) -> Iterator[Expr]:
    """The loops in its value, outermost first, that lie inside a loop which they do not need."""
    stated = implied(store.levels, (index.stripped for index in p.indices_of(store.place)))
    order = sorted(store.levels, key=lambda var: store.adds and var not in stated)
    pending, seen = [(store.value, tuple(order))], set()
    for expr, around in pending:
        if not expr.has_loop or (expr, around) in seen:
            continue
        seen.add((expr, around))
        needs = [var.name in expr.names for var in around]
        if is_loop(expr) and needs != sorted(needs, reverse=True):
            yield expr
        if is_loop(expr):  # it will be hoisted out of the loops that it does not need
            around = (*(var for var in around if var.name in expr.names), expr.args[1])
        pending += [(operand, around) for operand in expr.operands]


def _tabulated(builder: Builder, step: Step) -> Iterator[Step]:
    while stores := stores_of(step):
        fixed = pinned(*(store.value for store in stores))
        for value in (e for s in stores for e in _repeated(s) if not e.anchored and e not in fixed):
            users = (store.when for store in stores if value in walk(store.value))
            if table := table_of(
                builder, value, jointly(step.when, p.either(*dict.fromkeys(users)))
            ):
                title = f"{step.title}: a {value.value} that it needs often"
                own = replace(step, title=title, sink=Stores((table.store,)), levels=())
                yield from _tabulated(builder, own)
                step = mapped(step, replacing(value, table.load))
                break
        else:
            break
    yield step


def tabulate(op: Op) -> Op:
    return rewrite_steps(op, _tabulated)
