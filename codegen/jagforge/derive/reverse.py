"""Reverse mode over the expressions of one step.

A node is a function of its free loop variables, and so is its gradient: what a user of the node
passes down is summed over the variables that the node does not have. Nothing is passed down a
branch that is not taken, so such a branch can neither fail nor give a NaN.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from ..ir import arithmetic as ar
from ..ir import primitives as p
from ..ir.analysis import is_not_empty, select, variables
from ..ir.dependence import is_smooth
from ..ir.expr import Expr, Kind, walk
from ..ir.loops import common_prefix
from . import conditions as c
from .conditions import Conditions

_MOST_ROWS = 1 << 24  # float32 counts no further
# Their derivatives evaluate no operand, and keep a zero gradient zero.
LINEAR = (p.ADD, p.SUB, p.NEGATE, p.CONVERT, p.IF, p.SELECT, p.MIN, p.MAX)


@dataclass(frozen=True)
class Adjoint:
    """The gradient of a node.

    The node has a gradient where `live` holds. `value` can be evaluated wherever `needs` holds,
    which may be in more places, and is zero in those. A sum of gradients then needs fewer tests.
    """

    value: Expr
    live: Conditions = ()
    needs: Conditions = ()

    def summed(self, var: Expr) -> Adjoint:
        needs = c.before(self.needs, var)
        if any(end.anchored or end.has_loop or _is_optional(end) for end in var.args):
            needs = c.before(self.live, var)  # the range itself has a value only there
        term = c.where([test for test in self.needs if test not in needs], self.value)
        if var.name in term.names:
            total = p.reduce(p.SUM, term, var)
        else:
            count = p.convert(p.sub(var.stop, var.start), term.kind)
            total = c.where([is_not_empty(var)], p.mul(term, count))
        return Adjoint(total, c.in_any_iteration(self.live, var), needs)


def _is_optional(expr: Expr) -> bool:
    return any(e.op is p.UNWRAP for e in walk(expr))


def merged(parts: Sequence[Adjoint]) -> Adjoint:
    if len(parts) == 1:
        return parts[0]
    needs = common_prefix([part.needs for part in parts])
    value = reduce(p.add, (c.where(part.needs[len(needs) :], part.value) for part in parts))
    return Adjoint(value, c.union([part.live for part in parts]), needs)


class Reverse:
    """Call `send` with the gradient of each root, and then take the `leaves`.

    `is_active` tells the loads that need a gradient. `unrolled` gives a sum that has the derivative
    of a fold, where that is live. No `fixed` variable is summed over.
    """

    def __init__(
        self,
        is_active: Callable[[Expr], bool],
        unrolled: Callable[[Expr, Conditions], Expr],
        fixed: Container[str] = (),
    ) -> None:
        self.is_active = is_active
        self.unrolled = unrolled
        self.live: dict[Expr, Conditions] = {}  # of each node that has had its gradient
        self.fixed = fixed
        self.checks: list[tuple[Expr, Conditions]] = []  # that the gradients need
        self._parts: dict[Expr, list[Adjoint]] = {}
        self._active: dict[Expr, bool] = {}

    def depends(self, root: Expr) -> bool:
        if root not in self._active:
            for e in walk(root):
                own = is_smooth(e) and e.op is p.LOAD and self.is_active(e)
                self._active[e] = own or (is_smooth(e) and any(self._active[o] for o in e.operands))
        return self._active[root]

    def send(self, to: Expr, adjoint: Adjoint, around: Sequence[Expr]) -> None:
        """Gives a node one part of its gradient. That is summed over each of the sender's loop
        variables, in `around`, that the node does not depend on."""
        if not self.depends(to):
            return
        for var in reversed(around):
            if var.name not in to.names and var.name not in self.fixed:
                adjoint = adjoint.summed(var)
        plain = {is_not_empty(var) for var in variables(to)}
        live, needs = (tuple(t for t in s if t not in plain) for s in (adjoint.live, adjoint.needs))
        self._parts.setdefault(to, []).append(Adjoint(adjoint.value, live, needs))

    def leaves(self) -> Iterator[tuple[Expr, Adjoint]]:
        """Each active load, with its gradient."""
        while self._parts:  # a fold sends to nodes of its own making
            for expr in reversed(list(walk(*self._parts))):
                if expr not in self._parts:
                    continue
                adjoint = merged(self._parts.pop(expr))
                self.live.setdefault(expr, adjoint.live)
                if expr.op is p.LOAD:
                    yield expr, adjoint
                else:
                    self._pass_down(expr, adjoint)

    def _pass_down(self, expr: Expr, adjoint: Adjoint) -> None:
        around = variables(expr)
        if expr.op is p.FOLD:
            return self.send(self.unrolled(expr, adjoint.live), adjoint, around)
        if expr.op is p.REDUCE:
            term, var = expr.args
            if expr.value is not p.SUM:
                chosen = self._is_first_extreme(expr, adjoint.live)
                adjoint = _under(adjoint, chosen)
            return self.send(term, adjoint, [*around, var])
        assert expr.op.derivative is not None, expr
        values = expr.op.derivative(expr, adjoint.value)
        tests = expr.op.chosen(expr) if expr.op.chosen else (None,) * len(values)
        for operand, value, test in zip(expr.args, values, tests, strict=False):
            if value is not None:
                linear = expr.op.transparent or expr.op in LINEAR
                own = replace(adjoint, value=value, needs=adjoint.needs if linear else adjoint.live)
                self.send(operand, _under(own, test), around)

    def _is_first_extreme(self, extreme: Expr, live: Conditions) -> Expr:
        """Whether this iteration is the first to reach the maximum or minimum, and so gets its
        gradient.

        A NaN is the extreme of any terms that have one. A term that an `if` leaves out is never the
        first, even if the extreme is the infinity that stands in its place.
        """
        term, var = extreme.args
        position = p.convert(p.position(var), term.kind)
        reaches = select(p.test(p.EQ, term, extreme), p.TRUE, p.test(p.NE, term, term))
        reaches = c.where(_filters(term, extreme.value.identity(term.kind)), reaches)
        first = p.reduce(p.LEAST, select(reaches, position, p.const(math.inf, term.kind)), var)
        if term.kind is Kind.REAL:
            length = p.sub(var.stop, var.start)
            text = f"the gradient of a {extreme.value} takes {_MOST_ROWS} terms at most, not "
            fits = p.test(p.LE, length, p.const(_MOST_ROWS))
            self.checks.append((ar.check(fits, text, length), live))
        return p.test(p.EQ, position, first)


def _filters(term: Expr, identity: Expr) -> list[Expr]:
    """The conditions of a generator's `if`s."""
    if term.op in (p.IF, p.SELECT) and term.args[2] is identity:
        return [term.args[0], *_filters(term.args[1], identity)]
    return []


def _under(adjoint: Adjoint, test: Expr | None) -> Adjoint:
    if test is None:
        return adjoint
    live = c.extended(adjoint.live, test)
    return Adjoint(adjoint.value, live, live)
