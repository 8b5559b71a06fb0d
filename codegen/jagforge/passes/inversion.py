"""Turns a store that adds into one that writes, where the loops can be made to follow its place.

    for i, k: out[i - k] += v                  becomes    for j, k: out[j] += v, with i = j + k
    for i, j in range(i, i + W): out[j] += v   becomes    for j: out[j] = sum(v for i near j)
    for b, k: out[b] += x[b, k]                becomes    for b: out[b] = sum(x[b, k] for k)

These are `shifts.py`, `_exchanged` and `_summed`, which are tried in that order. A place such as
`table[ids[j]]` cannot be followed, but `partly_summed` leaves it only the loops that it reads.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import takewhile

from ..ir import primitives as p
from ..ir.algebra import at_most, gap, is_below, sizes_at
from ..ir.analysis import can_speculate, chained, for_any, untested
from ..ir.expr import Expr, rewrite, substitute, substituter, walk
from ..ir.loops import dropped_loops, loop_variables
from ..ir.sinks import Store
from ..ir.traverse import replacing
from .pieces import taps_of
from .shifts import fresh_name, loosened, unshifted

_SMALL = 1 << 31  # so that no sum of this and a size overflows


def as_write(store: Store) -> Store | None:
    store = unshifted(store)
    own = [index for index in store.indices if index.op not in (p.CONST, p.COLUMN)]
    if len(set(own)) < len(own) or not set(own) <= set(store.levels):
        return None
    store = _exchanged(store) or _with_all_taps(store) or store
    dropped = dropped_loops(store.levels, store.place)
    if store.place.anchored and (dropped or store.condition is not p.TRUE):
        return None  # its place was checked only in the iterations that add
    summed = _summed(store, dropped)
    return summed and Store(store.target, summed.levels, store.place, summed.value)


def partly_summed(store: Store) -> Store:
    """It still adds, but once for all the iterations that differ only in what its place ignores."""
    exchanged = _exchanged(store) or store
    dropped = [var for var in exchanged.levels if var.name not in exchanged.place.names]
    if not dropped or not (summed := _summed(exchanged, dropped)):
        return store
    ever = reduce(lambda test, var: for_any(var, test), reversed(dropped), exchanged.condition)
    return replace(summed, condition=ever)


def _summed(store: Store, dropped: Sequence[Expr]) -> Store | None:
    """With a sum in place of each of these loops. The value is zero where the condition fails."""
    kept = tuple(var for var in store.levels if var not in dropped)
    inner = store.levels[store.levels.index(dropped[0]) :] if dropped else ()
    ends = [end for var in inner if var in kept for end in var.args]
    if any(not can_speculate(end) or end.names & {var.name for var in dropped} for end in ends):
        return None
    tests, value, zero = p.conjuncts(store.condition), store.value, p.const(0, store.value.kind)
    for var in reversed(dropped):
        outer = tuple(takewhile(partial(_is_known_outside, var), tests))
        value = p.reduce(p.SUM, p.choice(p.both(*tests[len(outer) :]), value, zero), var)
        tests = outer
    return replace(store, levels=kept, value=p.choice(p.both(*tests), value, zero))


def _is_known_outside(var: Expr, test: Expr) -> bool:
    return var.name not in test.names and can_speculate(test)


def _with_all_taps(store: Store) -> Store | None:
    """For the weights of a convolution whose range leaves out some taps near the ends."""
    dropped = dropped_loops(store.levels, store.place)
    names = {var.name for var in dropped}
    taps = [tap for var in dropped for tap in taps_of(store.value, var) if tap.names & names]
    if not taps or taps[0] not in store.indices or store.place.anchored:
        return None
    sizes = sizes_at(store.place, store.target.shape)
    if not (loose := loosened(store, taps[0], names)):
        return None
    fits = all(is_below(*pair) for pair in zip(loose.indices, sizes, strict=True))
    return replace(loose, place=p.at(loose.indices, sizes)) if fits else None


def _offset(term: Expr, var: Expr) -> Expr | None:
    """`term - var`, if the host knows it. It is clamped to the length of the loop, against
    overflow."""
    if (constant := gap(term, var)) is not None:
        return p.const(constant) if abs(constant) < _SMALL else None
    bare = rewrite(term, lambda e: e.args[0] if e.op.transparent and e.op is not p.HOLDS else e)
    offset = substitute(bare, {var.name: p.ZERO})
    if term.anchored and any(e.op in p.READS for e in walk(offset)):
        return None
    if loop_variables(offset) or gap(term, p.add(var, offset)) != 0 or untested(term):
        return None
    return p.measure(p.MAX, p.measure(p.MIN, offset, var.stop), p.minus(var.stop))


def _exchanged(store: Store) -> Store | None:
    """For `i`, and `j` in a window around it, where the place reads only `j`: that goes outside."""
    dropped = dropped_loops(store.levels, store.place)
    pairs = [(i, j) for i in dropped for j in store.levels if i.name in j.names and j is not i]
    if not pairs:
        return None
    outer, inner = pairs[-1]
    if inner in dropped or outer.start.low < 0:
        return None
    if any(v.names & {outer.name, inner.name} for v in store.levels if v not in (outer, inner)):
        return None
    starts, stops = chained(inner.start, p.MAX), chained(inner.stop, p.MIN)
    if not any(at_most(outer.start, term) for term in starts):
        return None
    if not any(at_most(term, outer.stop) for term in stops):
        return None

    # From here on `outer` stands for `j`, whose values are all in its range. Where `j` never took
    # them all, reads may have been proven safe by that, so `facts` says it again.
    firsts, lasts, tests, facts = [outer.start], [outer.stop], [], []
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
            if is_start and term.low > outer.low:
                facts.append(p.test(p.GE, outer, p.const(term.low)))
            elif not is_start and offset.high < 1:
                facts.append(p.test(p.LT, outer, p.sub(outer.stop, 1 - offset.high)))
    firsts = [outer] if firsts == [outer.start, outer] else firsts
    start = reduce(partial(p.measure, p.MAX), firsts)
    stop = reduce(partial(p.measure, p.MIN), lasts)
    across = p.index(fresh_name(store, f"{outer.name}_across_"), stop, start)
    own = p.checked(outer, p.both(*tests, *facts)) if tests or facts else outer
    plain = replacing(p.measure(p.POSITION, inner, inner.start), p.sub(inner, inner.start))
    exchange = substituter({outer.name: across, inner.name: own})
    levels = (*(level for level in store.levels if level is not inner), across)
    swapped = store.in_loops(levels, lambda expr: exchange(plain(expr)))
    sizes = sizes_at(store.place, store.target.shape)
    indices = zip(p.indices_of(swapped.place), sizes, strict=True)
    place = p.at((outer if i is own and is_below(outer, n) else i for i, n in indices), sizes)
    return replace(swapped, place=place, condition=p.both(*tests, swapped.condition))
