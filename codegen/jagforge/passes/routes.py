"""Brings a store into a form that a tiled step can take.

A tiled store has its target to itself, and adds by key only at a plain place. Any other goes
through a temporary with a row for each key or query, and a later store adds that where it belongs:

    grad_table[ids[j]] += w(i, j) * g[i]     becomes     rows[j] += w(i, j) * g[i]
                                                         grad_table[ids[j]] += rows[j]
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..ir import access
from ..ir import primitives as p
from ..ir.analysis import can_speculate, extent_of, is_dense, jointly, needed, segment_of
from ..ir.builder import Builder
from ..ir.expr import FLOATS, Expr, Kind, node, substitute, substituter, walk
from ..ir.hulls import hull
from ..ir.loops import loop_variables, rows_of_segments
from ..ir.sinks import Store
from ..ir.speculation import speculable, within
from ..ir.step import Step
from ..ir.traverse import exprs_in, replacing
from ..products.forms import Form, best_form, has_pairs, opened
from ..products.outputs import is_by_key
from ..products.terms import filtered, products_in
from ..products.values import PairScatter
from .inversion import as_write
from .pieces import taps_of
from .precompute import takes_linear_memory
from .temporaries import Kept, kept, part_of

Route = tuple[list[Form], list[Store]]  # the tiled stores, and the store that finishes their work


@dataclass
class Routes:
    """The builder gets the temporaries, which exist only when the step runs."""

    builder: Builder
    step: Step
    query: Expr

    def of(self, store: Store, is_one_of_several: bool) -> Route:
        """With no forms if there is no way."""
        if not (form := _best(store, self.query)):
            return self._with_sums_apart(store)
        if route := self._at_plain_place(form):
            return route
        if not is_one_of_several:
            return [form], []
        part, target = part_of(self.builder, store.target, self.step), store.target
        entry = p.index("entry_", target.numel)
        adding = Store(
            target, (entry,), entry, access.element(self.builder, part, entry), adds=True
        )
        return [replace(form, store=replace(form.store, target=part))], [adding]

    def _kept(self, store: Store, value: Expr, levels: Sequence[Expr]) -> Kept | None:
        found = kept(self.builder, value, levels, jointly(self.step.when, store.when))
        return found if found and (found.store.target.like or not value.column) else None

    def _at_plain_place(self, form: Form) -> Route | None:
        """For adds at a place that is computed from the key alone, or from the query alone."""
        store, key, place, query = form.store, form.key, form.store.place, self.query
        reads = [var for var in (query, key) if var and var.name in place.reads]
        if not store.adds or reads != [key or query] or store.value.column is not place.column:
            return None
        if key and is_by_key(place, query, key, form.width):
            return None
        tests = (*p.conjuncts(store.condition), *filtered(store.value)[0])
        if not (var := hull(key, query, tests) if key else query):
            return None
        levels = (*form.groups, var, *([form.width] if form.width and not place.column else []))
        if not (rows := self._kept(store, store.value, levels)) or not (size := extent_of(var)):
            return None
        own = substitute(rows.store.place, {key.name: p.checked_below(key, size)} if key else {})
        if not (first := _best(replace(store, target=rows.store.target, place=own), query, True)):
            return None
        # An index that was checked only for live pairs gets zeros, so it can be left out.
        moved = p.indices_of(substitute(place, {var.name: var}))
        at, test = within(place, store.target, [speculable(i, self.builder.tensors) for i in moved])
        return [first], [Store(store.target, levels, at, rows.load, True, test)]

    def _with_sums_apart(self, store: Store) -> Route:
        """For sums over the queries that the store goes on to compute with."""
        forms, value = [], store.value
        for total in _sums_over(value, self.query):
            levels = loop_variables(total)
            wanted = p.both(store.condition, needed(value, total)) if total.anchored else p.TRUE
            is_safe = all(map(can_speculate, (total, *(end for v in levels for end in v.args))))
            is_small = is_safe and takes_linear_memory(self.builder, total)
            if not (is_small or set(loop_variables(wanted)) <= set(levels) <= set(store.levels)):
                continue
            sums = self._kept(store, p.choice(wanted, total, p.const(0, total.kind)), levels)
            if sums and (form := _best(sums.store, self.query)):
                forms.append(form)
                value = replacing(total, sums.load)(value)
        return forms, [replace(store, value=value)]


def _best(store: Store, query: Expr, saves_memory: bool = False) -> Form | None:
    """A place that has the query is written, and not added to."""
    plain = all(index.op in (*p.LOOP_VARIABLES, p.CONST) for index in store.indices)
    written = as_write(store) if store.adds else None
    saves_memory |= has_pairs(store) and not written
    if not store.adds and query in store.indices:
        return best_form([store], query, False)
    if not written or (plain and query not in store.indices):
        return best_form([*opened(store)], query, saves_memory)
    # The terms of a bias that all bags and heads share are in the sweeps of the other gradients.
    by_pair = best_form([*opened(store)][1:], query, False, PairScatter) if plain else None
    if by_pair and by_pair.key in store.indices and not by_pair.width:
        return by_pair
    return best_form([written], query, False) or best_form([*opened(store)], query, saves_memory)


def _sums_over(value: Expr, query: Expr) -> list[Expr]:
    """The outermost, which have products in them."""
    sums = [e for e in walk(value) if e.op is p.REDUCE and e.value is p.SUM and e.kind in FLOATS]
    own = [e for e in sums if e.args[1] is query and any(products_in(e))]
    return [e for e in own if not any(e in walk(other.args[0]) for other in own)]


def with_bags_joined(store: Store) -> Store:
    """Where the bags only say which rows there are, as with one matrix for all, tiles span them."""
    for own in opened(store):
        for row in own.levels:
            segment = segment_of(row)
            if not segment or (bag := segment.number) not in own.levels or not is_dense(bag):
                continue
            if row.stop.anchored or bag.name in segment.starts.names or bag.stop.low < 0:
                continue
            first, last = rows_of_segments(row, bag, *bag.args)
            rule = substituter({row.name: node(p.INDEX, Kind.INT, first, last, value=row.name)})
            joined = own.in_loops((rule(var) for var in own.levels if var is not bag), rule)
            if all(bag.name not in e.names for e in exprs_in(joined)):
                return joined
    return store


def within_hull(store: Store) -> Store:
    """For kernels on rows: sums by key where the keys' ranges have no inverse. Each key then tests
    all queries of its bag, which takes no memory for the pairs and no wait for their number.

    A key that all bags share would test every query, though a short bag has few keys. That is left
    to the taps of a convolution, for which `pieces.py` skips the short bags.
    """
    if not has_pairs(store) or len(store.indices) != len(store.target.shape) or as_write(store):
        return store
    for at, key in enumerate(store.indices):
        queries = [var for var in store.levels if var.name in key.names - store.place.reads]
        whole = hull(key, queries[-1]) if key in store.levels and queries else None
        if not whole or extent_of(whole) is not store.target.shape[at]:
            continue
        others = (whole if var is key else var for var in store.levels if var is not queries[-1])
        inside = p.both(p.test(p.GE, whole, key.start), p.test(p.LT, whole, key.stop))
        rule = substituter({key.name: p.checked(whole, inside)})
        place = p.at((whole if i is key else i for i in store.indices), store.target.shape)
        condition = p.both(inside, rule(store.condition))
        own = Store(store.target, (*others, queries[-1]), place, rule(store.value), True, condition)
        has_a_bag = set(loop_variables(*queries[-1].args)) <= set(loop_variables(whole))
        is_tap = whole in taps_of(own.value, queries[-1])
        return own if (has_a_bag or is_tap) and as_write(own) else store
    return store
