"""Gives a loop of its own to an index that is a loop variable plus or minus an offset.

The offset may depend on other loops, as in the gradient of a convolution:

    for i in N, k in K: out[i - k] += v(i, k)
    for i in N, k in range(0, min(K, N - i)): out[i] += v(i + k, k)

The new loops must not be much longer than the old. That holds if the index stays within the range
of its variable, such as its bag, or if the variable's window is as long as the target, or if the
one other loop can be cut down to the iterations that there were.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

from ..ir import primitives as p
from ..ir.affine import Affine, affine, is_non_negative, range_slacks, slack
from ..ir.algebra import is_below
from ..ir.analysis import can_speculate, chained, unused_name
from ..ir.expr import Expr, Kind, Primitive, Rule, node, rewriter, substitute, substituter, walk
from ..ir.loops import dropped_loops, loop_variables
from ..ir.paths import ORDERS, meaning_of, orders, slacks_of
from ..ir.sinks import Store
from ..ir.traverse import replacing


def fresh_name(store: Store, stem: str) -> str:
    everything = walk(store.value, store.condition, *store.levels)
    variables = (var for e in everything for var in (e, *e.bound) if var.op.variable)
    return unused_name(stem, {var.name for var in variables})


def unshifted(store: Store) -> Store:
    """With a loop for each index that can have one."""
    indices = p.indices_of(store.place)
    if len(indices) != len(store.target.shape):
        return store
    for at, index in enumerate(indices):
        if index.stripped.op in p.LOOP_VARIABLES:
            continue
        taken = {name for other in (*indices[:at], *indices[at + 1 :]) for name in other.names}
        for var in store.levels:
            if var.name in index.reads - taken and (solved := _solved(store, at, var)):
                return unshifted(solved)
    return store


def loosened(store: Store, level: Expr, names: Collection[str]) -> Store | None:
    """With a range for `level` that depends on none of these names, and tests for the rest of it:
    `k in range(0, min(K, i + 1))` becomes `k in K if k < i + 1`."""
    ends = chained(level.start, p.MAX), chained(level.stop, p.MIN)
    starts, stops = ([end for end in side if end.names.isdisjoint(names)] for side in ends)
    if not (starts and stops and all(map(can_speculate, level.args))):
        return None
    if _dependents(store.levels, level):
        return None
    wide = p.index(level.name, _extreme(p.MIN, stops), _extreme(p.MAX, starts))
    tests = [p.test(p.GE, wide, end) for end in ends[0] if end not in starts]
    tests += [p.test(p.LT, wide, end) for end in ends[1] if end not in stops]
    levels = (wide if other is level else other for other in store.levels)
    changed = store.in_loops(levels, in_place_of(level, wide))
    return replace(changed, condition=p.both(*tests, changed.condition))


def _extreme(op: Primitive, values: Sequence[Expr]) -> Expr:
    return reduce(partial(p.measure, op), values)


def _is_in_range(value: Expr, var: Expr) -> Expr:
    return p.both(p.test(p.GE, value, var.start), p.test(p.LT, value, var.stop))


def in_place_of(var: Expr, value: Expr) -> Rule:
    """Puts a value for a loop variable, with the fact that it is in the variable's range."""
    plain = replacing(p.measure(p.POSITION, var, var.start), p.sub(var, var.start))
    rule = substituter({var.name: p.checked(value, _is_in_range(value, var))})
    return lambda expr: rule(plain(expr))


def _unshadowed(store: Store, names: Collection[str]) -> Store:
    """With other variables for the inner loops that have one of these names."""

    def rule(expr: Expr) -> Expr:
        var = expr.args[-1] if expr.op.binds else None
        if var is None or var.name not in names:
            return expr
        twin = p.index(fresh_name(store, f"{var.name}_inner_"), var.stop, var.start)
        args, body = [*expr.args[:-1], twin], -1 - expr.op.binds
        args[body] = substitute(args[body], {var.name: twin})
        return expr.with_args(args)

    return store.in_loops(store.levels, rewriter(rule))


def _wrapping(op: Primitive, a: Expr, b: Expr) -> Expr:
    return node(p.WRAPPING, Kind.INT, a, b, value=op)


def _unguarded(term: Expr) -> Expr | None:
    """The same value wherever its guards pass, in a form that is safe anywhere."""
    if can_speculate(term):
        return term
    inner = term.stripped
    if inner.op is p.INDEX:
        return inner
    if inner.op not in (p.ADD, p.SUB, p.MUL):
        return None
    a, b = map(_unguarded, inner.args)
    return a and b and _wrapping(inner.op, a, b)


def _modulo_64_bits(value: Affine) -> Expr:
    """The new loops may meet sums that the old did not, and those may overflow. A wrapped value
    that is in its variable's range names an iteration that there was, and so is right."""
    total = p.const(p.wrapped(value.constant, Kind.INT))
    for term, times in value:
        factor = p.const(p.wrapped(abs(times), Kind.INT))
        term = term if factor is p.ONE else _wrapping(p.MUL, term, factor)
        is_first = total is p.ZERO and times > 0
        total = term if is_first else _wrapping(p.ADD if times > 0 else p.SUB, total, term)
    return total


def _offset(index: Expr, var: Expr) -> tuple[int, Affine] | None:
    """The sign of the variable in the index, and the rest, if that can be computed anywhere."""
    sign, rest = affine(index).split(var) or (0, Affine({}))
    terms = [(safe, times) for term, times in rest if (safe := _unguarded(term))]
    if abs(sign) != 1 or len(terms) < len(rest.terms):
        return None
    return sign, sum((affine(term) * times for term, times in terms), Affine({}, rest.constant))


def _stays_in_range(store: Store, index: Expr, size: Expr, var: Expr) -> bool:
    """Whether the index is always in the variable's own range, all of which is below `size`."""
    known = [*slacks_of(orders(store.condition, True)), affine(index), slack(index, size, 1)]
    goals = slack(var.start, index), slack(index, var.stop, 1)
    return is_below(var, size) and all(is_non_negative(goal, known) for goal in goals)


def _narrowed(level: Expr, limits: Sequence[Affine]) -> Expr | None:
    """The loop, for only the values that make none of the limits negative."""
    bounds = [bound for limit in limits if (bound := limit.bound_on(level))]
    if len(bounds) < len(limits):
        return None
    starts, stops = ([end for op, end in bounds if op is side] for side in (p.GE, p.LT))
    start, stop = _extreme(p.MAX, [level.start, *starts]), _extreme(p.MIN, [level.stop, *stops])
    return p.index(level.name, stop, start)


@dataclass(frozen=True)
class _Shift:
    """A loop over `own` takes the place of that over `var`, whose value is then `solution`."""

    var: Expr
    own: Expr
    solution: Affine

    def in_new_loops(self, value: Affine) -> Affine | None:
        parts = value.split(self.var)
        return parts and parts[1] + self.solution * parts[0]

    def keeps_to(self, limit: Affine) -> bool:
        return (new := self.in_new_loops(limit)) is not None and is_non_negative(new)

    def makes_needless(self, test: Expr) -> bool:
        limits = slacks_of(meaning_of(test)) if test.op in ORDERS else []
        return bool(limits) and all(map(self.keeps_to, limits))

    @property
    def limits(self) -> list[Affine]:
        """The old loops had the iterations in which none of these is negative."""
        old = (limit for side in range_slacks(self.var) for limit in side)
        new = (self.in_new_loops(limit) for limit in old if not self.keeps_to(limit))
        return [limit for limit in new if limit]

    @property
    def fills_window(self) -> bool:
        """Whether the range of `own` by itself keeps to a start and to a stop of the old range."""
        return all(any(map(self.keeps_to, side)) for side in range_slacks(self.var))

    def applied(self, store: Store, place: Expr, limits: Sequence[Affine]) -> Store:
        """With a test for each of these limits."""
        bounds = [limit.bound_on(self.own) for limit in limits]
        tests = [p.test(bound[0], self.own, bound[1]) for bound in bounds if bound]
        value = self.solution.exactly() or _modulo_64_bits(self.solution)
        if len(tests) < len(bounds):
            tests = [_is_in_range(value, self.var)]
        elif value.op is p.WRAPPING and all(arg.op is not p.WRAPPING for arg in value.args):
            value = p.measure(value.value, *value.args)  # one operation, whose result is in range
        store = _unshadowed(store, value.names - self.var.names)
        rule = in_place_of(self.var, value)
        tests += (rule(t) for t in p.conjuncts(store.condition) if not self.makes_needless(t))
        levels = tuple(self.own if level is self.var else level for level in store.levels)
        return Store(store.target, levels, place, rule(store.value), True, p.both(*tests))


def _solved(store: Store, at: int, var: Expr) -> Store | None:
    """With a loop over the index number `at`, in place of that over `var`."""
    sizes = (store.target.shape[0], *p.later_sizes(store.place))
    stays = _stays_in_range(store, p.indices_of(store.place)[at], sizes[at], var)
    for level in _dependents(store.levels, var):
        if not stays or not (looser := loosened(store, level, {var.name})):
            return None
        store = looser
    indices = list(p.indices_of(store.place))
    if not (found := _offset(indices[at], var)):
        return None
    sign, offset = found
    indices[at] = var if stays else p.index(fresh_name(store, f"{var.name}_place_"), sizes[at])
    shift = _Shift(var, indices[at], (affine(indices[at]) - offset) * sign)
    place = p.at(indices, sizes)
    if not stays and shift.fills_window:
        return shift.applied(store, place, shift.limits)

    summed = [level for level in dropped_loops(store.levels, place) if level is not var]
    deciding = set(summed) & set(loop_variables(*var.args, *(term for term, _ in offset)))
    for last in deciding & set(summed[-1:]):
        is_free = (stays or summed == [last]) and not _dependents(store.levels, last)
        if is_free and (narrow := _narrowed(last, shift.limits)):
            store = shift.applied(store, place, ())
            levels = (*(level for level in store.levels if level is not last), narrow)
            return store.in_loops(levels, substituter({last.name: narrow}))
    return shift.applied(store, place, shift.limits) if stays or not deciding else None


def _dependents(levels: Sequence[Expr], var: Expr) -> list[Expr]:
    return [level for level in levels if level is not var and var.name in level.names]
