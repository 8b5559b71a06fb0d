"""What has a name at one point of a kernel."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from ...ir import primitives as p
from ...ir.analysis import untested
from ...ir.expr import FLOATS, Expr, node, substitute
from .tree import is_function, is_loop_variable


class FreeVariables:
    """The loop variables that an expression depends on, with those that their ranges need."""

    def __init__(self) -> None:
        self._found: dict[Expr, frozenset[Expr]] = {}

    def __call__(self, expr: Expr) -> frozenset[Expr]:
        if expr not in self._found:
            if is_loop_variable(expr):
                found = frozenset([expr]).union(*map(self, expr.args))
            else:
                found = frozenset().union(*map(self, expr.operands)) - set(bound_by(expr))
            self._found[expr] = found
        return self._found[expr]


def bound_by(expr: Expr) -> tuple[Expr, ...]:
    return expr.args[len(expr.args) - expr.op.binds :]


@dataclass(frozen=True)
class Table:
    """The values of an expression for all of the range of `var`."""

    name: Expr
    var: Expr


@dataclass
class Scope:
    """A name holds its value wherever the program would compute that; elsewhere it may be zero."""

    free: FreeVariables
    values: dict[Expr, Expr] = field(default_factory=dict)  # loop variables too
    tables: dict[Expr, Table] = field(default_factory=dict)
    partial: frozenset[Expr] = frozenset()  # those with a name that are not always computed
    outer: Expr | None = None  # the variable of the step's outermost loop, which is not empty
    share: tuple[Expr, Expr] | None = None  # the part of its range that the thread has taken
    shares: bool = True  # its loops may be spread over the threads

    def inner(self) -> Scope:
        return replace(self, values=dict(self.values), tables=dict(self.tables))

    def entering(self, var: Expr, name: Expr) -> Scope:
        """Inside a loop. If its variable hides an outer one, so it does what depends on that."""
        values = {expr: known for expr, known in self.values.items() if var not in self.free(expr)}
        tables = {e: t for e, t in self.tables.items() if t.var is var or var not in self.free(e)}
        return replace(self, values=values | {var: name}, tables=tables, shares=False)

    def unshadowed(self, root: Expr, var: Expr) -> Expr:
        """With another variable for each loop over `var` that is still to be run."""
        done: dict[Expr, Expr] = {}

        def visit(expr: Expr) -> Expr:
            if not expr.has_loop or self.knows(expr):
                return expr
            if expr not in done:
                args = list(expr.args)
                if var in bound_by(expr):
                    twin = node(var.op, var.kind, *var.args, value=f"{var.name}_inner_")
                    args[-1] = twin
                    body = -1 - expr.op.binds
                    args[body] = substitute(args[body], {var.name: twin})
                done[expr] = expr.with_args(map(visit, args))
            return done[expr]

        return visit(root)

    def knows(self, expr: Expr) -> bool:
        return expr in self.values or expr in self.tables

    def remaining(self, root: Expr, known: Iterable[Expr] = ()) -> Iterator[Expr]:
        """The nodes that are still to be computed, other than those in `known`."""
        seen, pending = set(known), [root]
        while pending:
            expr = pending.pop()
            if expr not in seen and not self.knows(expr):
                seen.add(expr)
                yield expr
                pending += expr.operands

    def has_loop(self, expr: Expr) -> bool:
        return any(part.op.binds for part in self.remaining(expr))

    def has_function(self, expr: Expr) -> bool:
        return any(map(is_function, self.remaining(expr)))

    def is_safe(self, root: Expr) -> bool:
        """Whether it can be computed where the program would not. No float leads to a fault."""
        optionals, seen, pending = False, set(), [root]
        while pending:
            expr = pending.pop()
            if expr in seen or (self.knows(expr) and expr.kind in FLOATS):
                continue
            if expr.op.anchored or expr in self.partial:
                return False
            optionals |= expr.op is p.UNWRAP
            seen.add(expr)
            pending += expr.args if expr.op is p.INDEX and not self.knows(expr) else expr.operands
        return not (optionals and untested(root))
