"""Gives a step of its own to each hidden layer of a step that has several.

In `(silu(x[i] @ gate) * (x[i] @ up)) @ down`, the gradient of each matrix would compute the hidden
rows again. As temporaries they are kept for the backward, as PyTorch keeps them. A single hidden
layer stays in its step, whose backward makes all its gradients in one sweep.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ..ir import primitives as p
from ..ir.analysis import all_given, is_dense, jointly, untested
from ..ir.builder import Builder, rewrite_steps
from ..ir.expr import Expr, Kind, substitute, walk
from ..ir.graph import Op
from ..ir.loops import extents_of, loop_variables
from ..ir.simplify import simplifier
from ..ir.sinks import Store, Stores, stores_of
from ..ir.step import Step
from ..ir.traverse import mapped, replacing
from ..products.terms import products_in
from .precompute import is_a_later_size
from .temporaries import kept


def keep_layers(op: Op) -> Op:
    has_products = any(any(products_in(s.value)) for step in op.steps for s in stores_of(step))
    return rewrite_steps(op, _with_layers) if has_products else op


def _hidden(builder: Builder, store: Store) -> Iterator[tuple[Expr, Expr]]:
    """Each product that has a number for each row and unit, innermost first, and its unit."""
    if len(extents_of(store.levels) or ()) != 1 or store.condition is not p.TRUE:
        return
    conditional = {*walk(*(e for e in walk(store.value) if e.op.lazy))}
    for total in products_in(store.value):
        units = [var for var in loop_variables(total) if var not in store.levels]
        stays = total.column or (total.anchored and total in conditional)
        if not stays and len(units) == 1 and store.levels[-1].name in total.reads:
            has_matrix = (
                total.kind is Kind.REAL and total.args[1].op is p.INDEX and is_dense(total.args[1])
            )
            if has_matrix and is_dense(units[0]) and is_a_later_size(builder, units[0].stop):
                yield total, units[0]


def _with_layers(builder: Builder, step: Step, least: int = 2) -> Iterator[Step]:
    own = mapped(step, simplifier()) if stores_of(step) else step
    for store in stores_of(own):
        if len(hidden := dict(_hidden(builder, store))) < least:
            continue
        value, unit = next(iter(hidden.items()))
        for e in walk(store.value):  # products that are added make one layer
            if e.op is p.ADD and value in e.args and all(hidden.get(a) is unit for a in e.args):
                value = e
        column = builder.column(unit.stop)
        row = substitute(value, {unit.name: column})
        when = jointly(step.when, store.when, all_given(untested(row)))
        if (found := kept(builder, row, store.levels, when)) and found.store.target.like:
            title = f"{step.title}: a hidden layer"
            layer = replace(step, title=title, sink=Stores((found.store,)), levels=(), when=when)
            yield from _with_layers(builder, layer, 1)
            load = substitute(found.load, {column.name: unit})
            yield from _with_layers(builder, mapped(own, replacing(value, load)), 1)
            return
    yield step
