"""Folds constants, and removes the guards that are proven to pass.

A guard that `holds` by ranges and facts vanishes, as that proof is good wherever the expression is
moved. One that only an enclosing condition makes needless becomes a CHECKED: see `given_that`.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterator
from functools import cache

from . import primitives as p
from .algebra import at_most, gap, is_below, same
from .analysis import arms, assuming, checks_of
from .expr import INTEGERS, Expr, Rule, rewriter
from .paths import ORDERS, adds_up, is_implied, meaning_of, orders


def _by_ranges(test: Expr) -> bool:
    """Whether the ranges of its operands prove a comparison of integers."""
    if test.op in ORDERS:
        first, second, margin = ORDERS[test.op]
        return test.args[first].high + margin <= test.args[second].low
    a, b = test.args
    return same(a, b) if test.op is p.EQ else a.high < b.low or a.low > b.high


def _is_comparison(test: Expr) -> bool:
    return test.op in p.COMPARISONS and test.args[0].kind in INTEGERS


def _in_order(a: Expr, b: Expr, margin: int) -> bool:
    """`at_most`, which also sees through the differences in the guards of a run."""
    if b.stripped.op is p.SUB:
        whole, less = b.stripped.args
        if a is p.ZERO:
            return at_most(less, whole, margin) or at_most(a, b, margin)
        # `start <= rows - (end - start)` says `end <= rows`.
        if less.stripped.op is p.SUB and same(less.stripped.args[1], a):
            return at_most(less.stripped.args[0], whole, margin)
    return at_most(a, b, margin)


def holds(test: Expr) -> bool:
    """Whether a condition is proven."""
    test = test.stripped
    if test.op in (p.AND, p.OR):
        return (all if test.op is p.AND else any)(map(holds, test.args))
    if test.op is p.NOT and test.args[0].op is p.OVERFLOWS:
        a, b = test.args[0].args
        low, high = p.exact_span(test.args[0].value, a, b)
        return a.kind.limits[0] <= low and high <= a.kind.limits[1]
    if test.op is p.BELOW:
        return is_below(*test.args) or all(adds_up(goal, dense=True) for goal in meaning_of(test))
    if test.op is p.FITS:
        return bool(test.value[0] <= test.args[1].low and test.args[1].high <= test.value[1])
    if test.op in (p.GE, p.LT) and p.is_root_of_natural(test.args[0]):  # as `int` asks
        bound = test.args[1].value if test.args[1].op is p.CONST else math.nan
        return bool(bound <= 0 if test.op is p.GE else bound > p.LARGEST_ROOT)
    if _is_comparison(test) and test.op in ORDERS:
        first, second, margin = ORDERS[test.op]
        return _in_order(test.args[first], test.args[second], margin)
    return test is p.TRUE or (_is_comparison(test) and _by_ranges(test))


def _tests(condition: Expr) -> Iterator[Expr]:
    if condition.op in (p.AND, p.OR):
        for part in condition.args:
            yield from _tests(part)
    else:
        yield condition


def _checks_nothing_new(condition: Expr, body: Expr) -> bool:
    """Dropping a guard also drops the guards inside its condition. That changes no error if the
    body starts with the same ones, in the same order."""
    if not condition.can_fail:
        return True
    inside = (check for test in _tests(condition) for check in p.conjuncts(checks_of(test)))
    own = tuple(dict.fromkeys(inside))
    return p.conjuncts(checks_of(body))[: len(own)] == own


def _without_guard(guard: Expr) -> Expr:
    body, condition = guard.args[:2]
    is_proven = holds(condition)
    # A pass may exchange loops whose ranges depend on each other, so a proof by those is anchored.
    by_loops = not is_proven and condition.op is p.BELOW and is_implied(condition, ())
    if not ((is_proven or by_loops) and _checks_nothing_new(condition, body)):
        return guard
    if by_loops:
        return p.checked(body, condition)
    return assuming(body, condition) if condition.op is p.GE else body


def _spelled(value: Expr) -> Expr:
    """Without the nodes that leave no trace in C++, so that two arms can be seen to be one."""
    while value.op in (p.LET, p.WRAP):
        value = value.args[0]
    return value


def given_that(test: Expr, holds: bool, value: Expr) -> Expr:
    """`value`, which is evaluated only if `test` is `holds`, without the guards that this makes
    needless. Each becomes a CHECKED, as the proof is good only where the value stands."""
    if not value.can_fail or not (known := list(orders(test, holds))):
        return value

    @cache
    def visit(expr: Expr) -> Expr:
        if not expr.can_fail or any(var.name in test.names for var in expr.bound):
            return expr
        new = expr.with_args(map(visit, expr.args))
        if new.op is not p.GUARD:
            return new
        body, condition = new.args[:2]
        is_needless = is_implied(condition, known) and _checks_nothing_new(condition, body)
        return p.checked(body, condition) if is_needless else new

    return visit(value)


def _folded(e: Expr) -> Expr:
    if e.op.lazy and e.can_fail:
        e = e.with_args((e.args[0], *(given_that(e.args[0], holds, a) for a, holds in arms(e))))
    op, args = e.op, e.args
    if op is p.GUARD:
        return _without_guard(e)
    if op in (p.AND, p.OR):
        deciding = p.const(op is p.OR)
        if args[1] is deciding and not args[0].can_fail:
            return deciding
        return (p.both if op is p.AND else p.either)(*args)
    if op is p.NOT:
        return p.negation(args[0])
    if op is p.IF and _spelled(args[1]) is _spelled(args[2]) and not args[0].can_fail:
        return args[1]
    if op is p.IF:
        return p.choice(*args)
    if op is p.LET and not args[0].operands:
        return args[0]
    if op in (p.ASSUME, p.CHECKED) and args[1] is p.TRUE:
        return args[0]
    if op is p.CONVERT:
        return p.convert(args[0], e.kind)
    if op is p.REDUCE and e.value is p.ALL and args[0] is p.TRUE and not e.can_fail:
        return p.TRUE
    if op in (p.ADD, p.SUB, p.MUL) and e.kind in INTEGERS and args[0].op is args[1].op is p.CONST:
        return p.const(e.low, e.kind) if p.exact_span(op, *args) == (e.low, e.low) else e
    if not _is_comparison(e) or e.can_fail:
        return e
    if op.value and (distance := gap(*args)) is not None:
        return p.const(op.value(distance, 0))
    return p.TRUE if _by_ranges(e) else e


def simplifier(passed: Container[Expr] = ()) -> Rule:
    """A rule that simplifies. `passed` has the guards that the host has surely run by then, and
    their conditions, both in simplified form."""

    def rule(e: Expr) -> Expr:
        is_known = e.op is p.GUARD and (e in passed or e.args[1] in passed)
        return assuming(*e.args[:2]) if is_known else _folded(e)

    return rewriter(rule)


def simplified(value: Expr) -> Expr:
    return simplifier()(value)


def surely_run(value: Expr) -> Iterator[Expr]:
    """The guards that no condition can skip."""
    pending, seen = [value], set()
    while pending:
        if (expr := pending.pop()).can_fail and expr not in seen:
            seen.add(expr)
            if expr.op is p.GUARD:
                yield expr
            if expr.op.lazy:
                pending.append(expr.args[0])
            elif expr.op is p.GUARD or expr.op.binds:  # not what it shows, nor the loop's body
                pending += expr.operands[:2]
            else:
                pending += expr.operands
