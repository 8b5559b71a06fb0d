"""Chooses what a scope computes before its body: numbers, and tables over one inner loop.

A value is placed in the outermost scope that has its variables. A table over a column is a row.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass

from ...ir import primitives as p
from ...ir.expr import SCALARS, Expr, Kind
from ..rows.scope import Scope, bound_by
from ..rows.tree import STRUCTURE, is_function, is_loop_variable, is_trivial
from .values import OPERATORS


@dataclass(frozen=True)
class Use:
    """An expression, with those of its variables whose loops are still to be entered."""

    expr: Expr
    inner: frozenset[Expr]

    @property
    def var(self) -> Expr | None:
        return next(iter(self.inner), None)


def is_along_row(expr: Expr) -> bool:
    return expr.op is p.REDUCE and expr.args[1].op is p.COLUMN


class _Uses:
    """All that is still to be computed under a root, each after its operands."""

    def __init__(self, root: Expr, scope: Scope) -> None:
        self.scope = scope
        self.order: list[Use] = []
        self.users: dict[Use, list[Use]] = defaultdict(list)
        self._visit(Use(root, frozenset()))
        # For what depends on one inner variable: the loops over that in which it is used.
        self.loops: dict[Use, set[Use]] = defaultdict(set)
        for use in reversed(self.order):
            self._pass_loops(use)

    def _operands(self, use: Use) -> list[Use]:
        if use.expr.op is p.FOLD:
            return []
        inner = use.inner | set(bound_by(use.expr))
        ends = 2 * use.expr.op.binds
        return [
            Use(operand, (use.inner if at < ends else inner) & self.scope.free(operand))
            for at, operand in enumerate(use.expr.operands)
        ]

    def _visit(self, use: Use) -> None:
        for operand in self._operands(use):
            if not self.scope.knows(operand.expr):
                if operand not in self.users:
                    self._visit(operand)
                self.users[operand].append(use)
        self.order.append(use)

    def _pass_loops(self, use: Use) -> None:
        for user in self.users[use]:
            around = {user} if user.expr.op.binds else set()
            hidden = set(bound_by(user.expr))
            around |= {loop for loop in self.loops[user] if loop.expr.args[-1] not in hidden}
            self.loops[use] |= {loop for loop in around if loop.expr.args[-1] in use.inner}

    def is_outermost(self, use: Use) -> bool:
        """Whether some user cannot stand in for it, being in other loops."""
        return any(
            user.expr.op in STRUCTURE
            or (user.inner, self.loops[user]) != (use.inner, self.loops[use])
            for user in self.users[use]
        )


def place(root: Expr, scope: Scope, labels: Container[Expr], untabled: Expr | None) -> list[Use]:
    """In the order to compute them. No table is made over `untabled`."""
    uses = _Uses(root, scope)
    placed: list[Use] = []
    for use in uses.order:
        expr = use.expr
        if expr.op in STRUCTURE or is_loop_variable(expr) or is_trivial(expr):
            continue
        if not use.inner:
            chosen = expr.kind in (*SCALARS, Kind.DIVIDER) and _deserves_name(use, uses, labels)
        elif len(use.inner) == 1 and expr.kind in SCALARS and use.var is not untabled:
            left = list(scope.remaining(expr, (earlier.expr for earlier in placed)))
            chosen = _deserves_table(use, uses, left)
        else:
            chosen = False
        placed += [use] * chosen
    return placed


def _deserves_name(use: Use, uses: _Uses, labels: Container[Expr]) -> bool:
    expr, users = use.expr, uses.users[use]
    in_loop = any(user.inner or user.expr.op.binds for user in users)
    repeated = len(users) > 1 and (expr.op.costly or expr.weight > 3)
    return bool(expr.op.binds) or in_loop or repeated or expr in labels


def _is_arithmetic(left: list[Expr]) -> bool:
    """Whether it is only arithmetic on tables, and enough of it to be worth vectors."""
    parts = [part for part in left if not is_trivial(part) or is_loop_variable(part)]
    plain = all(part.kind is Kind.REAL and part.op in OPERATORS for part in parts)
    return plain and (len(parts) > 2 or any(part.op is p.QUOTIENT for part in parts))


def _deserves_table(use: Use, uses: _Uses, left: list[Expr]) -> bool:
    """`left` is what it would compute, given what has been placed."""
    expr, loops = use.expr, uses.loops[use]
    costly = any(part.op.binds or is_function(part) for part in left)
    repeated = any(var.op is p.INDEX for loop in loops for var in loop.inner)
    if use.var and use.var.op is p.COLUMN:
        computed = expr.kind is Kind.REAL and expr.op in (
            p.ADD,
            p.SUB,
            p.NEGATE,
            p.MUL,
            p.QUOTIENT,
            p.SELECT,
        )
        saves = (costly and len(loops) > 1) or ((costly or computed) and repeated)
        return bool(expr.op.binds) or (saves and uses.is_outermost(use))
    in_row_reduction = any(loop.inner for loop in loops)  # which runs once for each block
    if not costly:
        return in_row_reduction and _is_arithmetic(left) and uses.is_outermost(use)
    # A table of these is filled faster than they are computed one at a time.
    batched = all(is_along_row(part) for part in left if part.op.binds)
    if batched and expr.kind is Kind.REAL and is_along_row(expr):
        return True
    if not uses.is_outermost(use):
        return False
    if len(loops) > 1 or repeated:
        return True
    is_term = not in_row_reduction and all(user.expr.op is p.REDUCE for user in uses.users[use])
    return batched and not is_term and (expr.kind is Kind.REAL or in_row_reduction)
