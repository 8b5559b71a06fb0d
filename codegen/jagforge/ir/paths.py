"""Proves a test from the conditions around it, as the guard in `x[k] if 0 <= k < N else 0`.

Such a proof holds only where the expression stands. `simplify.given_that` drops guards by it, and
leaves what they protected anchored.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from . import primitives as p
from .affine import Affine, is_non_negative, slack
from .algebra import at_most, gap
from .expr import INT_MAX, INTEGERS, Expr, Kind

Order = tuple[Expr, Expr, int]  # a + margin <= b

# For each comparison: the place of its lesser operand, that of its greater, and the margin.
ORDERS = {p.LT: (0, 1, 1), p.LE: (0, 1, 0), p.GT: (1, 0, 1), p.GE: (1, 0, 0)}


def orders(test: Expr, holds: bool) -> Iterator[Order]:
    """What is known of integers if `test` is `holds`."""
    test = test.stripped
    if test.op is (p.AND if holds else p.OR):
        yield from (order for part in test.args for order in orders(part, holds))
    elif test.op is p.NOT:
        yield from orders(test.args[0], not holds)
    elif test.op in ORDERS and test.args[0].kind in INTEGERS:
        first, second, margin = ORDERS[test.op]
        a, b = test.args[first], test.args[second]
        yield (a, b, margin) if holds else (b, a, 1 - margin)
    elif test.op is (p.NE if holds else p.EQ) and test.args[0].kind is Kind.INT:
        a, b = test.args
        if at_most(b, a):
            yield b, a, 1


def meaning_of(test: Expr) -> list[Order]:
    """The orders that together say the same as a comparison of integers."""
    if test.op is p.BELOW:
        return [(p.ZERO, test.args[0], 0), (test.args[0], test.args[1], 1)]
    if test.op is p.EQ and test.args[0].kind in INTEGERS:
        return [(test.args[0], test.args[1], 0), (test.args[1], test.args[0], 0)]
    return [*orders(test, True)]


def slacks_of(known: Iterable[Order]) -> list[Affine]:
    """What the orders of signed integers say is not negative."""
    return [slack(a, b, margin) for a, b, margin in known if a.kind is b.kind is Kind.INT]


def adds_up(goal: Order, known: Sequence[Order] = (), *, dense: bool = False) -> bool:
    """Whether the order is a sum of known ones, and of the ranges of its variables."""
    return any(is_non_negative(own, slacks_of(known), dense=dense) for own in slacks_of([goal]))


def _follows(x: Expr, y: Expr, wanted: int, known: Sequence[Order]) -> bool:
    """Whether `x + wanted <= y`, by one of the known orders."""
    if y.stripped.op is p.SEARCH and x.high + wanted <= 0:  # it is -1 only in an empty table
        return _follows(p.ZERO, y.stripped.args[2], 1, known)
    for a, b, margin in known:
        bounds = [y, b]
        if b.stripped.op is p.SUB:  # from `i < stop - start` follows `start + i < stop`
            bounds.append(b.stripped.args[0])
        for bound in bounds:
            room = gap(p.sub(bound, x), p.sub(b, a))
            if room is not None and at_most(bound, y, wanted - margin - room):
                return True
    return False


def is_implied(test: Expr, known: Sequence[Order]) -> bool:
    """Whether the test follows from ranges and the known orders."""
    if test.op is p.AND:
        return all(is_implied(part, known) for part in test.args)
    if test.op is p.NOT and (sums := test.args[0]).op is p.OVERFLOWS and sums.value is p.ADD:
        rises = sums.args[0].kind is Kind.INT and min(arg.low for arg in sums.args) >= 0
        return rises and _follows(p.add(*sums.args), p.const(INT_MAX), 0, known)
    if test.op is p.NE and test.args[0].kind is Kind.INT:
        goals = [(test.args[1], test.args[0], 1)]
    else:
        goals = meaning_of(test) if test.op in (p.BELOW, *ORDERS) else []
    return bool(goals) and all(_is_proven(goal, known) for goal in goals)


def _is_proven(goal: Order, known: Sequence[Order]) -> bool:
    if at_most(*goal) or _follows(*goal, known) or adds_up(goal, known):
        return True
    lesser, greater, margin = goal
    arms = greater.stripped.args if known and greater.stripped.op is p.MIN else ()
    return bool(arms) and all(_is_proven((lesser, arm, margin), known) for arm in arms)
