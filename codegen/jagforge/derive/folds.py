"""The derivative of a fold, by the chain rule written out as a sum.

For `s = f(s, i)`, a change in iteration `i` reaches the result times the product of `df/ds` over
all later iterations. No state is stored: each is computed again by a shorter fold, so the cost is
the cube of the fold's length.
"""

from __future__ import annotations

from collections.abc import Callable

from ..ir import primitives as p
from ..ir.expr import Expr, node, substitute


def unrolled(fold: Expr, slope: Callable[[Expr, Expr], Expr]) -> Expr:
    """A sum that has the fold's derivative, though not its value. It has a term for the first state
    and one for each iteration, each times the slopes of the later iterations, which are held
    constant."""
    first, body, state, var = fold.args
    rate = slope(body, state)

    def in_iteration(value: Expr, at: Expr) -> Expr:
        earlier = p.index(f"{at.name}before_", at)
        step = substitute(body, {var.name: earlier})
        so_far = node(p.FOLD, fold.kind, first, step, state, earlier)
        return substitute(value, {var.name: at, state.name: _constant(so_far)})

    def propagated(value: Expr, after: Expr) -> Expr:
        product = p.name(f"{state.name}rate_", fold.kind)
        later = p.index(f"{var.name}later_", var.stop)
        factor = p.choice(p.test(p.GT, later, after), in_iteration(rate, later), p.const(1.0))
        total = node(p.FOLD, fold.kind, p.const(1.0), p.mul(product, factor), product, later)
        return p.mul(_constant(total), value)

    each = p.index(f"{var.name}each_", var.stop)
    steps = p.reduce(p.SUM, propagated(in_iteration(body, each), each), each)
    return p.add(propagated(first, p.const(-1)), steps)


def _constant(value: Expr) -> Expr:
    """Detached until `released` undoes it, as a second derivative must see how it varies."""
    return node(p.DETACH, value.kind, value, value="for now")


def released(expr: Expr) -> Expr:
    """A rule that undoes `_constant`."""
    return expr.args[0] if expr.op is p.DETACH and expr.value else expr
