"""Plans one store of a tiled step."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import reduce

from ..ir import primitives as p
from ..ir.expr import Expr, substituter
from ..ir.sinks import Store
from . import values as v
from .planner import Planner, extended, of_host, renamed, shared_tests
from .terms import ZERO, Term, real
from .values import KEY, WIDTH, held


def output_of(planner: Planner, store: Store, key: Expr | None, width: Expr | None) -> v.Output:
    """The store's loops are the planner's, and those over `key` and `width`."""
    own = {var.name: renamed(var, name) for var, name in ((key, KEY), (width, WIDTH)) if var}
    rule = substituter(own)
    key, width = (var and own[var.name] for var in (key, width))
    place, value, tests = rule(store.place), rule(store.value), p.conjuncts(rule(store.condition))
    target = store.target
    if key is None:
        when = p.both(store.when, *filter(of_host, tests))
        value = planner.for_query(value, extended((), p.both(*tests)))
        return v.QueryOutput(target, place, value, when, width, store.adds, p.both(*tests))
    if not store.adds:
        sweep = planner.sweep(key, (), ())
        value = planner.for_pairs(real(value), sweep)
        return v.PairWrite(sweep.keys, target, place, value, store.when)
    term = Term(tests).where(value, p.const(0, value.kind))
    if is_by_key(place, planner.query, key, width):
        return _key_sum(planner, store, place, term, key, width)
    when, sweep, rest = planner.filtered(term, key, (), 0.0)
    place, rest = (planner.for_a_pair(expr, sweep) for expr in (place, rest))
    return v.PairScatter(sweep.keys, target, place, rest, p.both(store.when, when), width)


def is_by_key(place: Expr, query: Expr, key: Expr, width: Expr | None) -> bool:
    """Whether the place is a row or a number of each key's own."""
    indices = [index.stripped for index in p.indices_of(place)]
    if width and indices.pop() is not width:
        return False
    axes = {query.name, key.name, *([width.name] if width else [])}
    return [index for index in indices if not index.reads.isdisjoint(axes)] == [key]


def _key_sum(
    planner: Planner, store: Store, place: Expr, term: Expr, key: Expr, width: Expr | None
) -> v.KeySum:
    indices = (key, *([width] if width else []))
    if not (splits := planner.splits(term, key, width, key)):
        when, sweep, rest = planner.filtered(term, key, (), 0.0)
        value = held(v.LooseAcross(sweep.keys, width, planner.for_a_pair(rest, sweep)), *indices)
        return v.KeySum(sweep.keys, store.target, place, value, p.both(store.when, when), width)
    common = shared_tests(splits)
    sweep, sums = planner.sweep(key, common, ()), []
    for split in splits:
        is_row = bool(split.second.parts)
        rows = planner.rows(split.second, width if is_row else None, sweep.path)
        across = v.Across(sweep.keys, planner.weight(split.first, sweep), rows)
        part = held(across, *indices[: 1 + is_row])
        sums.append(split.outside.where(split.outside.times(part), ZERO))
    when = p.both(store.when, *filter(of_host, common))
    return v.KeySum(sweep.keys, store.target, place, reduce(p.add, sums), when, width)


def reachable(roots: Iterable[v.Node]) -> list[v.Node]:
    """Each node once, after its inputs."""
    found: dict[v.Node, None] = {}

    def visit(node: v.Node) -> None:
        if node not in found:
            for part in node.inputs:
                visit(part)
            found[node] = None

    for root in roots:
        visit(root)
    return list(found)


def products_of(nodes: Iterable[v.Node], query: Expr) -> Iterator[v.Node]:
    """The nodes that multiply two matrices, each as often as it does."""
    for node in nodes:
        if isinstance(node, v.RowSum):
            yield from (node for _ in node.products)
        elif isinstance(node, v.Dots):
            yield node
        elif isinstance(node, v.Across):
            weight, row = node.weight.value.reads, node.rows.value.operand.value.reads
            if {query.name, KEY} <= weight and {query.name, WIDTH} <= row:
                yield node
