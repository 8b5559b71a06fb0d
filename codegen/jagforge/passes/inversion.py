"""Turns a store that adds into one that writes, where the loops can be made to follow its place.

    for i: out[i + 1] += x[i]                  becomes    for j: out[j] = x[j - 1] if j >= 1 ...
    for i, j in range(i, i + W): out[j] += v   becomes    for j: out[j] = sum(v for i near j)
    for b, k: out[b] += x[b, k]                becomes    for b: out[b] = sum(x[b, k] for k)

These are `_unshifted`, `_exchanged` and `_summed`, which are tried in that order.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial, reduce

from ..ir import primitives as p
from ..ir.algebra import at_most, gap
from ..ir.analysis import can_speculate, chained, implied, untested, unused_name
from ..ir.expr import Expr, substitute, substituter, walk
from ..ir.loops import loop_variables
from ..ir.sinks import Store
from ..ir.traverse import replacing

_SMALL = 1 << 31  # so that no sum of this and a size overflows


def as_write(store: Store) -> Store | None:
    store = _unshifted(store) or store
    return _summed(_exchanged(store) or store)


def _dropped(store: Store) -> list[Expr] | None:
    """The loops whose variables the place does not determine. None unless its indices are constants
    and distinct loop variables."""
    own = [index for index in store.indices if index.op not in (p.CONST, p.COLUMN)]
    if len(set(own)) < len(own) or not set(own) <= set(store.levels):
        return None
    return [var for var in store.levels if var not in implied(store.levels, own)]


def _summed(store: Store) -> Store | None:
    """Makes a sum of each loop that the place does not determine."""
    if (dropped := _dropped(store)) is None:
        return None
    kept = tuple(var for var in store.levels if var not in dropped)
    inner = store.levels[store.levels.index(dropped[0]) :] if dropped else ()
    moved_out = [var for var in inner if var in kept]
    ends = [end for var in moved_out for end in var.args]
    if any(not can_speculate(end) or end.names & {var.name for var in dropped} for end in ends):
        return None
    if store.place.anchored and (dropped or store.condition is not p.TRUE):
        return None  # its place was checked only in the iterations that add
    value = p.choice(store.condition, store.value, p.const(0, store.value.kind))
    for var in reversed(dropped):
        value = p.reduce(p.SUM, value, var)
    return Store(store.target, kept, store.place, value)


def _shifted_variable(index: Expr) -> tuple[Expr, int | None] | None:
    """`i` and the offset, for an index such as `i + 1`. For `position(i)` the offset is None."""
    if index.op is p.POSITION:
        var = index.args[0]
        if var.op is p.INDEX and min(end.low for end in var.args) >= 0:
            return var, None
    for var in loop_variables(index)[-1:]:
        if (offset := gap(index, var)) and abs(offset) < _SMALL:
            return var, offset
    return None


def _is_in_range(value: Expr, var: Expr) -> Expr:
    return p.both(p.test(p.GE, value, var.start), p.test(p.LT, value, var.stop))


def _unshifted(store: Store) -> Store | None:
    """An index such as `i + 1` or `position(i)` gets a loop of its own, in place of that of `i`."""
    indices = list(p.indices_of(store.place))
    sizes = [store.target.shape[0], *p.later_sizes(store.place)]
    if len(indices) != len(store.target.shape):
        return None
    for place, index in enumerate(indices):
        var, offset = _shifted_variable(index.stripped) or (None, None)
        if var is None or var not in store.levels:
            continue
        others = [other.stripped for other in indices if other is not index]
        dependent = (*others, *(level for level in store.levels if level is not var))
        if any(var.name in e.names for e in dependent):
            continue
        if not set(loop_variables(*var.args)) <= set(others):
            continue
        own = p.index(_fresh(store, f"{var.name}_place_"), sizes[place])
        if offset is None:
            value, inside = p.add(var.start, own), p.test(p.LT, own, p.sub(var.stop, var.start))
        else:
            value = p.sub(own, offset)
            inside = _is_in_range(value, var)
        plain = replacing(p.measure(p.POSITION, var, var.start), p.sub(var, var.start))
        rule = substituter({var.name: p.checked(value, _is_in_range(value, var))})
        indices[place] = own
        return Store(
            store.target,
            tuple(own if level is var else level for level in store.levels),
            p.at(indices, sizes),
            rule(plain(store.value)),
            adds=True,
            condition=p.both(inside, rule(plain(store.condition))),
        )
    return None


def _fresh(store: Store, stem: str) -> str:
    everything = walk(store.value, store.condition, *store.levels)
    return unused_name(stem, {e.name for e in everything if e.op.variable})


def _offset(term: Expr, var: Expr) -> Expr | None:
    """`term - var`, if the host knows it. It is clamped to the length of the loop, against
    overflow."""
    if (constant := gap(term, var)) is not None:
        return p.const(constant) if abs(constant) < _SMALL else None
    offset = substitute(term.plain, {var.name: p.ZERO})
    if loop_variables(offset) or gap(term, p.add(var, offset)) != 0 or untested(term):
        return None
    return p.measure(p.MAX, p.measure(p.MIN, offset, var.stop), p.minus(var.stop))


def _exchanged(store: Store) -> Store | None:
    """For `i`, and `j` in a window around it, where only `j` is in the place: `j` goes outside."""
    dropped = _dropped(store) or []
    pairs = [(i, j) for i in dropped for j in store.levels if i.name in j.names and j is not i]
    if not pairs:
        return None
    outer, inner = pairs[-1]
    if inner not in store.indices or outer.start.low < 0:
        return None
    if sum(outer.name in level.names for level in store.levels) > 2:
        return None
    starts, stops = chained(inner.start, p.MAX), chained(inner.stop, p.MIN)
    if not any(at_most(outer.start, term) for term in starts):
        return None
    if not any(at_most(term, outer.stop) for term in stops):
        return None

    # From here on `outer` stands for `j`, whose values are all in its range.
    firsts, lasts, tests = [outer.start], [outer.stop], []
    for term, is_start in (*((t, True) for t in starts), *((t, False) for t in stops)):
        if outer.name not in term.names:
            known = at_most(term, outer.start) if is_start else at_most(outer.stop, term)
            if not known:
                tests.append(p.test(p.GE if is_start else p.LT, outer, term))
        elif (offset := _offset(term, outer)) is None:
            return None
        else:
            end = outer if offset is p.ONE else p.add(outer, p.sub(p.ONE, offset))
            (lasts if is_start else firsts).append(end)
    firsts = [outer] if firsts == [outer.start, outer] else firsts
    start = reduce(partial(p.measure, p.MAX), firsts)
    stop = reduce(partial(p.measure, p.MIN), lasts)
    across = p.index(_fresh(store, f"{outer.name}_across_"), stop, start)
    exchange = substituter({outer.name: across, inner.name: outer})
    levels = (*(level for level in store.levels if level is not inner), across)
    swapped = store.in_loops(levels, exchange)
    return replace(swapped, condition=p.both(*tests, swapped.condition))
