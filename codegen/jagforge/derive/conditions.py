"""The conditions under which a value is computed, as a tuple of tests that must all hold.

Their order matters, as each is safe to evaluate only after those before it: in `(i < N, x[i] > 0)`,
the first protects the load in the second.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import reduce
from itertools import takewhile

from ..ir import primitives as p
from ..ir.analysis import is_not_empty, select
from ..ir.expr import Expr, Kind
from ..ir.loops import common_prefix

Conditions = tuple[Expr, ...]


def is_exact(test: Expr) -> bool:
    """Whether all kernels agree on the test, for a whole row. Only such a test can keep something
    from being evaluated. The others choose between values that are both computed."""
    return not (test.inexact or test.column)


def extended(conditions: Conditions, test: Expr) -> Conditions:
    return tuple(dict.fromkeys((*conditions, *p.conjuncts(test))))


def where(conditions: Sequence[Expr], value: Expr) -> Expr:
    """The value, or zero."""
    zero = p.FALSE if value.kind is Kind.BOOL else p.const(0, value.kind)
    for test in reversed(conditions):
        value = test if value is p.TRUE else select(test, value, zero)
    return value


def before(conditions: Conditions, var: Expr) -> Conditions:
    """The leading tests, up to the first that depends on the variable."""
    return tuple(takewhile(lambda test: var.name not in test.names, conditions))


def _exact_part(conditions: Iterable[Expr]) -> Expr:
    return p.both(*filter(is_exact, conditions))


def union(each: Sequence[Conditions]) -> Conditions:
    """Conditions that hold if any of these do."""
    prefix = common_prefix(each)
    rests = list(dict.fromkeys(conditions[len(prefix) :] for conditions in each))
    rests = [a for a in rests if not any(set(b) < set(a) for b in rests)]
    if len(rests) == 1:
        return prefix + rests[0]
    if any(len(rest) == 1 and (p.negation(rest[0]),) in rests for rest in rests):
        return prefix
    exact = [_exact_part(rest) for rest in rests]
    found = extended(prefix, p.TRUE if p.TRUE in exact else p.either(*exact))
    if all(is_exact(test) for rest in rests for test in rest):
        return found
    masks = (where(rest, p.TRUE) for rest in rests)
    return (*found, reduce(lambda a, b: select(a, p.TRUE, b), masks))


def simplest_or(tests: Iterable[Expr]) -> Expr:
    """`p.any_of`, with what the tests have in common taken out, and without those implied."""
    return p.both(*union([p.conjuncts(test) for test in tests]))


def in_any_iteration(conditions: Conditions, var: Expr) -> Conditions:
    """Conditions that hold if these do for some value of the variable."""
    prefix = before(conditions, var)
    rest = conditions[len(prefix) :]
    exact = _exact_part(rest)
    if var.op is p.COLUMN:  # a row's checks have run even if it has no columns
        found = extended(prefix, exact)
    elif var.name in exact.names:
        found = extended(prefix, p.reduce(p.ANY, exact, var))
    else:
        found = extended(prefix, p.both(is_not_empty(var), exact))
    if all(map(is_exact, rest)):
        return found
    ever = p.reduce(p.GREATEST, where(rest, p.const(1, Kind.REAL)), var)
    return (*found, p.test(p.GT, ever, p.const(0, Kind.REAL)))
