"""The ways to read a store as part of a tiled step, and which is the best.

In `grad_k[j, h] += sum(w(i, j) * q[i, h] for i in bag)`, any variable could be the query. Each
choice is planned, and is worth as much as the products that it finds.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile

from ..ir import primitives as p
from ..ir.analysis import is_dense, segment_of
from ..ir.expr import FLOATS, Expr, Kind, node, rewriter, walk
from ..ir.loops import extents_of
from ..ir.sinks import Store
from . import values as v
from .outputs import output_of, products_of, reachable
from .planner import Planner, is_exact
from .terms import Term, as_in_a_row, filtered, is_keyed_by, product_axes, products_in

# What a form is worth. A product that it misses may be repeated for each pair.
_PRODUCT, _MISSED, _MADE, _LINEAR_MEMORY = 16, -64, -6, 8
_SCATTER, _TRANSPOSED, _HEAD = -4, -2, -6


@dataclass(frozen=True)
class Form:
    store: Store
    groups: tuple[Expr, ...]  # its loops besides the query's, the key's and the width's
    query: Expr
    key: Expr | None
    width: Expr | None
    output: v.Output
    worth: int

    def sweeps_with(self, other: Form) -> bool:
        ours, theirs = (
            {n for n in reachable([f.output]) if isinstance(n, v.Keys)} for f in (self, other)
        )
        return set(self.groups) == set(other.groups) and ours <= theirs


def bare(store: Store) -> Store:
    """Without the names that hide the shape of a product, and with its floats as those of rows."""
    widened: set[Expr] = set()

    def rule(expr: Expr) -> Expr:
        if expr.op is p.DETACH or (expr.op is p.LET and expr.kind is not Kind.INT):
            return expr.args[0]
        if expr.kind is Kind.FLOAT and expr in products_in(expr):
            own = node(expr.op, Kind.REAL, _real(expr.args[0]), expr.args[1], value=expr.value)
        elif expr.op is p.CONVERT and expr.args[0] in widened:
            return expr.args[0] if expr.kind is Kind.FLOAT else expr.args[0].args[0]
        elif not widened.isdisjoint(expr.operands) and expr.kind in (Kind.FLOAT, Kind.BOOL):
            args = (_real(arg) if arg.kind is Kind.FLOAT else arg for arg in expr.args)
            kind = Kind.REAL if expr.kind is Kind.FLOAT else expr.kind
            own = node(expr.op, kind, *args, value=expr.value)
            if kind is Kind.BOOL:
                return own
        else:
            return expr
        widened.add(as_float := p.convert(own, Kind.FLOAT))
        return as_float

    def _real(value: Expr) -> Expr:
        return value.args[0] if value in widened else as_in_a_row(value)

    simplify = rewriter(rule)
    return store.in_loops(map(simplify, store.levels), simplify)


def opened(store: Store) -> Iterator[Store]:
    """The store, and then with each sum at the top of its value as one more loop."""
    while True:
        yield store
        tests, rest = filtered(store.value)
        total = rest.args[0] if rest.op is p.CONVERT and rest.args[0].kind in FLOATS else rest
        if not (total.op is p.REDUCE and total.value is p.SUM and total.args[1].op is p.INDEX):
            return
        term, var = total.args
        if any(level.name == var.name for level in store.levels):
            return
        if not store.adds and not all(map(is_exact, tests)):
            return
        exact = [test for test in tests if is_exact(test)]
        others = Term(tuple(test for test in tests if test not in exact))
        if any(end.anchored for end in var.args) and p.both(store.condition, *exact) is not p.TRUE:
            return  # its range has a value only under those conditions
        value = others.where(p.convert(term, rest.kind), p.const(0, rest.kind))
        condition = _by_iteration(p.both(store.condition, *exact), var, term)
        store = Store(store.target, (*store.levels, var), store.place, value, True, condition)


def _by_iteration(condition: Expr, var: Expr, term: Expr) -> Expr:
    """A test that a sum has any term becomes the test of each term, once that sum is a loop."""
    own, tests = {test.plain for test in filtered(term)[0]}, list[Expr]()
    for test in p.conjuncts(condition):
        is_any = test.op is p.REDUCE and test.value is p.ANY and test.args[1] is var
        each = p.conjuncts(test.args[0]) if is_any else ()
        tests += each if each and {part.plain for part in each} <= own else [test]
    return p.both(*tests)


def has_pairs(store: Store) -> bool:
    """Whether it adds in two jagged loops, neither of which merely divides up the other."""
    if not store.adds or extents_of(store.levels) is not None:
        return False
    return any(pair_loops(store))


def pair_loops(store: Store) -> Iterator[tuple[Expr, Expr]]:
    jagged = [var for var in store.levels if not is_dense(var)]
    for at, inner in enumerate(jagged):
        segment = segment_of(inner)
        for outer in (var for var in store.levels if var in jagged[:at] or var.name in inner.names):
            is_divided = (segment and outer.name in segment.number.reads) or is_keyed_by(
                inner, outer
            )
            if outer is not inner and not is_divided:
                yield outer, inner


def queries_in(store: Store) -> Iterator[Expr]:
    """The variables that may be worth a try."""
    for total in products_in(store.value):
        yield from (var for var in product_axes(*total.args) if var.op is p.INDEX)
    for own in opened(store):
        for var in own.levels if own.adds else ():
            if var.name not in own.place.reads:
                yield from (v for v in product_axes(own.value, var) if v.op is p.INDEX)
    if has_pairs(store):
        yield from (outer for outer, _ in pair_loops(store))


def best_form(
    stores: list[Store], query: Expr, saves_memory: bool, only: type[v.Output] = v.Output
) -> Form | None:
    """Of these stores, which all do the same. One with no worth is a sum by key with no product."""
    forms = (form for store in stores for form in _forms(store, query, saves_memory))
    forms = (form for form in forms if isinstance(form.output, only))
    best = max(forms, key=lambda form: (form.worth, len(form.groups)), default=None)
    return (
        best
        if best and best.worth > (_SCATTER if isinstance(best.output, v.KeySum) else 0)
        else None
    )


def _forms(store: Store, query: Expr, saves_memory: bool) -> Iterator[Form]:
    if query not in store.levels:
        return
    others, last = [var for var in store.levels if var is not query], store.indices[-1]
    column = store.place.column
    if column and column is not last:
        return
    for key in (None, *others):
        widths = [column] if column else [None, *([last] if last in others else [])]
        for width in (own for own in widths if own is None or own is not key):
            groups = tuple(var for var in others if var not in (key, width))
            inside = {var.name for var in (query, key, width) if var}
            if any(end.names & inside for var in (*groups, query) for end in var.args):
                continue
            planner = Planner(query, frozenset(var.name for var in groups))
            if (key and not planner.can_sweep(key)) or (width and not planner.is_width(width)):
                continue
            if not store.adds and (query not in store.indices or (key and width)):
                continue
            if width and any(width.name in index.reads for index in store.indices[:-1]):
                continue
            if not store.adds and key and key not in store.indices:
                continue
            if width and not key and width.name in store.condition.reads:
                continue  # a query adds all of its row or none
            output = output_of(planner, store, key, width)
            yield Form(
                store, groups, query, key, width, output, _worth(output, query, saves_memory)
            )


def worth_together(forms: list[Form]) -> int:
    """Of one step. It is better the more of its products its forms share."""
    nodes = reachable(form.output for form in forms)
    made = len([*products_of(nodes, forms[0].query)])
    return sum(form.worth for form in forms) + _MADE * (
        made + sum(isinstance(n, v.Repeated) for n in nodes)
    )


def _worth(output: v.Output, query: Expr, saves_memory: bool) -> int:
    nodes = reachable([output])
    exprs = [expr for own in nodes for expr in own.exprs]
    missed = len(list(products_in(*exprs)))
    if missed and any(isinstance(own, v.Reduced) and own.reducer is not p.SUM for own in nodes):
        return 0  # two ways to round a product could both miss its maximum
    worth = _PRODUCT * len(list(products_of(nodes, query))) + _MISSED * missed
    if saves_memory and isinstance(output, v.Swept):
        worth += _LINEAR_MEMORY
    if isinstance(output, v.PairScatter) or (isinstance(output, v.QueryOutput) and output.adds):
        worth += _SCATTER
    places = [output.place, *(e.args[1] for e in walk(*exprs) if e.op is p.LOAD)]
    ends_with_query = [at for at in places if p.indices_of(at)[-1].stripped.value == query.name]
    worth += _TRANSPOSED * any(at.reads & {v.KEY, v.WIDTH} for at in ends_with_query)
    of_pairs = (at for at in places if {query.name, v.KEY} <= at.reads)
    lasts = (p.indices_of(at)[-1].reads for at in of_pairs)
    worth += _TRANSPOSED * any(last.isdisjoint((query.name, v.KEY, v.WIDTH)) for last in lasts)
    # Of two loops that could both be the query's, the later index is likely a head, and short.
    of_keys = frozenset().union(
        *(at.reads for at in places if query.name not in at.reads and v.WIDTH in at.reads)
    )
    before = (
        takewhile(lambda i: query.name not in i.reads, p.indices_of(at))
        for at in places
        if query.name in at.reads
    )
    is_head = any(
        i.op is p.INDEX and i.name not in of_keys | query.names | {v.KEY}
        for own in before
        for i in own
    )
    is_tap = isinstance(output, v.KeySum) and is_dense(query) and not is_dense(output.keys.key)
    return worth + _HEAD * (is_head + 2 * is_tap) - isinstance(output, v.KeySum)
