"""Finds a range that holds all the keys of all queries, such as the bag around a causal window.

The ends of a window can be any arithmetic, so a proof goes by cases. It replaces the terms of a
difference one at a time: a `min` or an `if` by its arms, a loop variable by an end of its range.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from . import primitives as p
from .affine import Affine, affine, slack
from .algebra import at_most, gap
from .analysis import chained, extent_of, is_on_host, segment_of
from .expr import Expr, Kind, walk
from .paths import Order, orders

_MOST_TRIES = 3000


def hull(key: Expr, query: Expr, conditions: Sequence[Expr] = ()) -> Expr | None:
    """The key's variable, over a range that does not depend on the query. That has every value of
    the key for which the conditions hold."""
    if query.name not in key.names:
        return key
    known = [order for test in conditions for order in orders(test, True)]
    for start, stop in dict.fromkeys(_candidates(key, query, conditions)):
        if _is_proven(start, key, 0, known) and _is_proven(key, stop, 1, known):
            return p.index(key.name, stop, start)
    return None


def _candidates(key: Expr, query: Expr, conditions: Sequence[Expr]) -> Iterator[tuple[Expr, Expr]]:
    """The segments that its range or the conditions mention, and then all of their rows."""
    loads = [e for e in walk(*key.args, *conditions, *query.args) if e.op is p.LOAD]
    facts = {e: fact for e in loads if (fact := p.holds_of(e.args[0])) and fact.value.ascending}
    starts = [e for e in facts if e.names.isdisjoint((query.name, key.name))]
    for start in starts:
        following = (e for e in starts if gap(e.args[1], start.args[1]) == 1)
        yield from ((start, stop) for stop in following if segment_of(p.index("", stop, start)))
    limits = [*chained(key.stop, p.MIN), extent_of(query)]
    limits += (limit for fact in facts.values() for limit in fact.args[1:])
    yield from ((p.ZERO, limit) for limit in limits if limit and is_on_host(limit))


def _is_proven(a: Expr, b: Expr, margin: int, known: Sequence[Order]) -> bool:
    """Whether `a + margin <= b`."""
    return _Prover().is_not_negative(slack(a, b, margin), _slacks(known))


def _slacks(known: Iterable[Order]) -> list[Affine]:
    return [slack(*order) for order in known if order[0].kind is Kind.INT]


class _Prover:
    def __init__(self) -> None:
        self._tries = 0

    def is_not_negative(self, value: Affine, known: list[Affine]) -> bool:
        """Given that none of `known` is."""
        self._tries += 1
        if value.least >= 0 or self._tries > _MOST_TRIES:
            return value.least >= 0
        for fact in known:
            rest, others = value - fact, [other for other in known if other is not fact]
            if len(rest.terms) <= len(value.terms) and self.is_not_negative(rest, others):
                return True
        return any(self._without(term, times, value, known) for term, times in value)

    def _without(self, term: Expr, times: int, value: Affine, known: list[Affine]) -> bool:
        unknown, rest = term.stripped, value - affine(term) * times

        def with_value(other: Expr, more: Iterable[Order] = ()) -> bool:
            return self.is_not_negative(rest + affine(other) * times, known + _slacks(more))

        if unknown.op in (p.MIN, p.MAX):
            enough = any if (unknown.op is p.MAX) == (times > 0) else all
            return enough(with_value(arm) for arm in unknown.args)
        if unknown.op is p.IF:
            test, a, b = unknown.args
            return with_value(a, orders(test, True)) and with_value(b, orders(test, False))
        if unknown.op is p.INDEX:
            return with_value(unknown.start if times > 0 else p.sub(unknown.stop, 1))
        if times > 0:
            return any(with_value(other) for other, _ in rest if at_most(other, term))
        fact = p.holds_of(unknown.args[0]) if unknown.op is p.LOAD else None
        return any(map(with_value, fact.args[1:] if fact else ()))
