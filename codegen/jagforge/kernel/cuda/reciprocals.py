"""Turns a division by what stays the same into products: see cuda/rows/reciprocals.cuh.

`placement` then moves the factors out of the loop. The product may differ from the quotient in its
last bit, so a quotient that is compared, rounded or taken to a root stays as it is.
"""

from __future__ import annotations

from functools import cache

from ...ir import primitives as p
from ...ir.expr import FLOATS, Expr, Kind, node, walk
from .. import tree
from ..targets import RECIPROCAL, SCALE
from .nest import Nest

_SMOOTH = (p.ADD, p.SUB, p.MUL, p.QUOTIENT, p.NEGATE, p.EXP, p.TANH, p.SIGMOID, p.IF, p.SELECT)


def _is_smooth(expr: Expr) -> bool:
    """Whether the last bits of its floats matter only to the last bits of its result."""
    is_sum = expr.op is p.REDUCE and expr.value is p.SUM
    keeps = is_sum or expr.op in (*_SMOOTH, p.CONVERT, SCALE, RECIPROCAL)
    return expr.op in tree.STRUCTURE or (expr.kind in FLOATS and keeps)


def _exact_parts(root: Expr) -> set[Expr]:
    return set(walk(*(e for e in walk(root) if not _is_smooth(e))))


def _as_product(quotient: Expr) -> Expr:
    scale, reciprocal = (node(op, Kind.REAL, quotient.args[1]) for op in (SCALE, RECIPROCAL))
    return p.mul(p.mul(quotient.args[0], scale), reciprocal)


def with_reciprocals_along(value: Expr, column: str) -> Expr:
    """For a loop over the variable of this name."""
    exact = _exact_parts(value)

    @cache
    def replaced(expr: Expr) -> Expr:
        if expr in exact or column not in expr.reads:
            return expr
        found = expr.with_args(map(replaced, expr.args))
        divides = expr.op is p.QUOTIENT and expr.kind is Kind.REAL
        return _as_product(found) if divides and column not in expr.args[1].reads else found

    return replaced(value)


def with_reciprocals(nest: Nest) -> Nest:
    exact = _exact_parts(nest.body)

    def pays(quotient: Expr) -> bool:
        dividend, divisor = quotient.args
        if nest.indices(dividend) - nest.indices(divisor) - set(nest.outer):
            return True
        return bool(dividend.column) and dividend.op is not p.REDUCE and not divisor.column

    @cache
    def replaced(expr: Expr) -> Expr:
        found = expr.with_args(map(replaced, expr.args))
        if expr.op is p.QUOTIENT and expr.kind is Kind.REAL and expr not in exact and pays(expr):
            found = _as_product(found)
        if expr in nest.labels:
            nest.labels[found] = nest.labels[expr]
        return found

    return Nest(nest.outer, replaced(nest.body), nest.labels)
