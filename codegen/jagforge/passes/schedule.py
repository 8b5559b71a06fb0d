"""Gives each step the loops that its kernels take, and picks the kernels for a `Stores`.

Most tuned kernels take one loop, so `for b in B, t in T` becomes a loop over `B * T` that divides.
A `Stores` that writes one number to each place in order becomes a plain map. Any other gets
generated kernels, and before it a `Clear` for the places that it does not reach.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from itertools import takewhile

from ..ir import primitives as p
from ..ir.algebra import all_same, same
from ..ir.analysis import can_speculate, implies, is_dense
from ..ir.builder import Builder, rewrite_steps
from ..ir.expr import Expr, Kind, Rule, rewriter, substituter, walk
from ..ir.graph import Op
from ..ir.groups import counts_groups
from ..ir.loops import common_prefix
from ..ir.precision import in_doubles_without_rows
from ..ir.sinks import Elements, Recurrence, Store, Stores, stores_of, when_any
from ..ir.step import Function, Step, value_key
from ..ir.traverse import mapped
from .clearing import clearing

_ONCE = p.index("once_", p.ONE)


def schedule(op: Op) -> Op:
    def scheduled(_: Builder, step: Step) -> Iterator[Step]:
        steps = [*_schedule_stores(op, step)] if isinstance(step.sink, Stores) else [step]
        if isinstance(sink := step.sink, Recurrence):
            steps = [clear for store in sink.stores for clear in clearing(op, step, store)]
            steps.append(replace(step, sink=mapped(sink, _anchoring(op, step))))
        for own in steps:
            yield _flattened(own) if own.sink.flat else own

    return rewrite_steps(op, scheduled)


def _as_one_loop(levels: Sequence[Expr]) -> tuple[Expr, Rule]:
    """One loop in place of a rectangular nest, and what puts expressions in its terms."""
    if len(levels) < 2:
        return (levels[0] if levels else _ONCE), lambda expr: expr
    flat = p.index("iteration_", reduce(p.mul, (level.stop for level in levels)))
    values, rest = {}, flat
    for level in reversed(levels):  # no count is 0 while the body runs, so the divisions are safe
        value = rest if level is levels[0] else p.measure(p.MOD, rest, level.stop)
        inside = p.assume(value, p.test(p.BELOW, value, level.stop))
        values[level.name] = p.let(level.name.rstrip("_"), inside)
        rest = p.measure(p.DIV, rest, level.stop)
    indices = tuple(values[level.name] for level in levels)
    sizes = tuple(level.stop for level in levels[1:])

    def undivided(e: Expr) -> Expr:
        whole = e.op is p.AT and p.indices_of(e) == indices and all_same(e.args[1::2], sizes)
        return flat if whole else e

    rename, shorten = substituter(values), rewriter(undivided)
    return flat, lambda expr: shorten(rename(expr))


def _flattened(step: Step) -> Step:
    if len(step.levels) == 1:
        return step
    flat, rule = _as_one_loop(step.levels)
    functions = {
        name: Function((flat,), mapped(f.cases, rule)) if f.params == step.levels else f
        for name, f in step.functions.items()
    }
    return replace(step, levels=(flat,), functions=functions)


def _schedule_stores(op: Op, step: Step) -> Iterator[Step]:
    """Stores that start with the same loop are one kernel, in which they share their values."""
    nests: dict[Expr, list[Store]] = {}
    for store in stores_of(step):
        if not store.target.overwrites:
            yield from clearing(op, step, store)
        first = store.levels[0] if store.levels else None
        if not first or not (is_dense(first) or counts_groups(op.program, first)):
            store = replace(store, levels=(_ONCE, *store.levels))
        nests.setdefault(store.levels[0], []).append(store)
    for nest in map(in_doubles_without_rows, nests.values()):
        own = replace(step, when=when_any(step, nest))
        yield _as_elements(own, nest) or _as_rows(op, own, nest)


def _as_elements(step: Step, stores: list[Store]) -> Step | None:
    """The stores as a map, if they fill their tensors in order and have no rows or reductions."""
    levels, values = stores[0].levels, {value_key(store.target): store.value for store in stores}
    in_order = all(s.levels == levels and _fills_in_order(step, s) for s in stores)
    if not in_order or stores[0].target.overwrites or len({store.when for store in stores}) > 1:
        return None
    if any(e.op is p.REDUCE or e.kind is Kind.REAL for e in walk(*values.values())):
        return None
    writes, functions = tuple(s.target for s in stores), {"compute": Function.of(levels, **values)}
    return replace(step, sink=Elements(), levels=levels, functions=functions, writes=writes)


def _fills_in_order(step: Step, store: Store) -> bool:
    sizes = tuple(level.stop for level in store.levels)
    return (
        all(map(is_dense, store.levels))
        and tuple(store.indices) == store.levels
        and all_same(p.later_sizes(store.place), sizes[1:])
        and same(reduce(p.mul, sizes), store.target.while_written(step.when).numel)
    )


def _as_rows(op: Op, step: Step, stores: list[Store]) -> Step:
    """The stores as a generated kernel, whose one outer loop is shared among threads. The leading
    dense loops are flattened into it, up to the last on which the range of another loop depends."""
    dense = list(takewhile(is_dense, common_prefix([store.levels for store in stores])))
    loops = [e.args[1] for e in walk(*(store.value for store in stores)) if e.op is p.REDUCE]
    loops += (level for store in stores for level in store.levels)
    ranged = {name for var in loops for end in var.args for name in end.reads}
    count = max((at for at, level in enumerate(dense, 1) if level.name in ranged), default=1)
    flat, rule = _as_one_loop(stores[0].levels[:count])
    inner = (mapped(replace(store, levels=store.levels[count:]), rule) for store in stores)
    sink = Stores(tuple(replace(store, levels=(flat, *store.levels)) for store in inner))
    return replace(step, sink=mapped(sink, _anchoring(op, step)), levels=(flat,))


def _anchoring(op: Op, step: Step) -> Rule:
    """A temporary that only some of the stores read may not exist, so its loads must not move."""

    def rule(expr: Expr) -> Expr:
        if expr.op not in (p.LOAD, p.LOAD_BITS) or expr.args[0].stripped.op is not p.NAME:
            return expr
        tensor = op.tensors[expr.args[0].stripped.name]
        if tensor.when is p.TRUE or implies(step.when, tensor.when) or not can_speculate(expr):
            return expr
        return expr.with_args((p.checked(expr.args[0], tensor.present), expr.args[1]))

    return rewriter(rule)
