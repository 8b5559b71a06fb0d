"""Gives a step of its own to a product that each key needs, whichever query it meets.

In `sum(dot(q[i], x[j] @ w) * v[j] for j in past)`, the row `x[j] @ w` would be made again for each
`i`. This pass comes before `derive`, so the gradient of `w` is then a product of rows too, and not
a sum over all pairs. Beside products, a long sum that each key needs is treated alike.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ..ir import primitives as p
from ..ir.analysis import all_given, is_dense, jointly, segment_of, untested
from ..ir.builder import Builder, rewrite_steps
from ..ir.expr import Expr, substitute, walk
from ..ir.graph import Op
from ..ir.hulls import hull
from ..ir.loops import loop_variables
from ..ir.simplify import simplifier
from ..ir.sinks import Store, Stores, stores_of
from ..ir.step import Step
from ..ir.traverse import mapped, replacing
from ..products.terms import is_keyed_by, products_in
from .precompute import is_float_reduction, takes_linear_memory
from .temporaries import kept, kind_of_sum


def project_keys(op: Op) -> Op:
    has_any = any(any(_projections(store)) for step in op.steps for store in stores_of(step))
    return rewrite_steps(op, _with_projections) if has_any else op


def _projections(store: Store) -> Iterator[tuple[Expr, Expr, Expr | None]]:
    """Each such value, outermost first, with its key and a query that it does not read. With one
    query for each bag there is none, but several sums may need the value, as in a softmax."""
    products = [*products_in(store.value)]
    sums = (e for e in walk(store.value) if products and is_float_reduction(e))
    wanted = (e for e in sums if (e.column if e in products else not is_dense(e.args[1])))
    for total in reversed([*wanted]):
        keys = [v for v in loop_variables(total) if v.name in total.reads and v not in store.levels]
        if len(keys) != 1 or any(v.name in total.reads for v in store.levels if not is_dense(v)):
            continue
        for query in (var for var in reversed(store.levels) if var.name not in total.reads):
            is_bag = any(is_keyed_by(var, query) for var in (*keys, *store.levels))
            if not is_bag and total in walk(store.value):
                yield total, keys[0], query
        users = (e for e in walk(store.value) if e.op is p.REDUCE and e.args[1] is keys[0])
        is_pooled = total in products and segment_of(keys[0]) and all(map(is_dense, store.levels))
        if is_pooled and sum(total in walk(user.args[0]) for user in users) > 1:
            yield total, keys[0], None


def _with_projections(builder: Builder, step: Step) -> Iterator[Step]:
    own = mapped(step, simplifier())
    for total, key, query in (found for store in stores_of(own) for found in _projections(store)):
        if not (whole := hull(key, query) if query else key):
            continue
        value = substitute(total, {key.name: whole})
        levels, when = loop_variables(value), jointly(step.when, all_given(untested(value)))
        if value.anchored or any(end.anchored for var in levels for end in var.args):
            continue
        if not (total in products_in(total) or takes_linear_memory(builder, value)):
            continue
        if found := kept(builder, value, levels, when):
            sizes = dict(zip(found.store.indices, found.store.target.shape, strict=True))
            load = substitute(
                found.load, {key.name: p.assume(key, p.test(p.BELOW, key, sizes[whole]))}
            )
            title = f"{step.title}: a {kind_of_sum(total)} for each {key.name}"
            yield replace(step, title=title, sink=Stores((found.store,)), levels=(), when=when)
            yield from _with_projections(builder, mapped(own, replacing(total, load)))
            return
    yield step
