"""Tells for which values of its variables a step evaluates an expression.

A guard protects only the iterations that reach it. In

    for k in K, i in N: out[k] += t(i) if keep[k, i] else 0.0

`t(i)` may be unsafe for an `i` that no `k` keeps. So a step that computes it ahead for each `i`
must ask `any(keep[k, i] for k in K)`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ..ir import primitives as p
from ..ir.analysis import arms, for_any
from ..ir.builder import Builder
from ..ir.expr import Expr, substitute, substituter, walk
from ..ir.sinks import Store

# For each set of the value's variables whose loops lie within an expression: when that evaluates
# the value. A test outside those loops that has the same name means another variable.
_Ways = dict[frozenset[Expr], Expr]


def where_evaluated(builder: Builder, filling: Store, value: Expr, users: Sequence[Store]) -> Store:
    """`filling` stores the value in its own loops. This has it skip what no user evaluates."""
    twins: dict[str, Expr] = {}
    for var in filling.levels:
        start, stop = (substitute(end, twins) for end in var.args)
        twins[var.name] = p.index(builder.unused(f"{var.name.rstrip('_')}_"), stop, start)

    def out_of(var: Expr, ways: _Ways) -> _Ways:
        found: _Ways = {}
        for passed, test in ways.items():
            if var in filling.levels and var not in passed:
                _add(found, passed | {var}, substitute(test, {var.name: twins[var.name]}))
            else:
                _add(found, passed, for_any(var, test))
        return found

    done: dict[Expr, _Ways] = {}
    roots = [
        p.choice(s.when, p.choice(s.condition, s.value, p.blank(s.value)), p.blank(s.value))
        for s in users
    ]
    for expr in walk(*roots):
        done[expr] = {frozenset(): p.TRUE} if expr is value else {}
        parts = [] if expr is value or expr.op is p.FOLD else [done[e] for e in expr.operands]
        if parts and expr.op.lazy:
            tests = {True: expr.args[0], False: p.negation(expr.args[0])}
            parts[1:] = (_under(tests[outcome], done[arm]) for arm, outcome in arms(expr))
        elif parts and expr.op is p.REDUCE and expr.args[1].op is p.INDEX:
            parts[-1] = out_of(expr.args[1], parts[-1])
        for passed, test in (way for part in parts for way in part.items()):
            _add(done[expr], passed, test)

    total: _Ways = {}
    for root, store in zip(roots, users, strict=True):
        ways = done[root]
        for var in reversed(store.levels):
            ways = out_of(var, ways)
        for passed, test in ways.items():
            _add(total, passed, test)
    rule = substituter(twins)
    own = filling.in_loops(twins.values(), rule)
    test = total.get(frozenset(filling.levels), p.FALSE)
    return replace(own, value=p.choice(test, own.value, p.blank(own.value)))


def _under(condition: Expr, ways: _Ways) -> _Ways:
    return {passed: p.both(condition, test) for passed, test in ways.items()}


def _add(ways: _Ways, passed: frozenset[Expr], test: Expr) -> None:
    before = ways.get(passed, p.FALSE)
    ways[passed] = p.TRUE if test is p.TRUE else p.either(before, test)
