"""Finds the rows that a loop will read some iterations from now."""

from __future__ import annotations

from collections.abc import Container, Iterator
from dataclasses import dataclass

from ...ir import primitives as p
from ...ir.expr import Expr, Kind, Syntax, walk
from ..rows.scope import Scope
from .code import code
from .values import number, row_of

_ARITHMETIC = (p.AT, p.ADD, p.SUB, p.MUL, p.POSITION)


@dataclass(frozen=True)
class Upcoming:
    tensor: Expr
    start: Expr  # of the row
    width: Expr
    indices: frozenset[str]  # the tensors that are read to find it
    reads: frozenset[str]  # all that its place is computed from


class _Ahead:
    """Nothing has checked what lies ahead, so arithmetic wraps and each load tests its position."""

    def __init__(self, var: Expr, by: str, scope: Scope, indices: Container[str]) -> None:
        self.var, self.by, self.scope, self.indices = var, by, scope, indices
        self.read: set[str] = set()

    def __call__(self, expr: Expr) -> Expr | None:
        if expr is self.var:
            return code(Syntax("{0:6} + " + self.by, 6), self.scope.values[expr], kind=Kind.INT)
        if expr.op in (p.CHECKED, p.PINNED) and not self.scope.knows(expr):
            found = self(expr.args[0])
            varies = self.var in self.scope.free(expr.args[0])
            return code("u64({0})", found, kind=Kind.INT) if found and not varies else found
        if self.var not in self.scope.free(expr):
            cheap = self.scope.knows(expr) or (not expr.has_loop and self.scope.is_safe(expr))
            known = self.scope.free(expr) <= self.scope.values.keys()
            return number(expr, self.scope) if cheap and known else None
        if expr.op.transparent:
            return self(expr.args[0])
        if expr.op is p.LOAD and (tensor := expr.args[0].stripped).op is p.NAME:
            if tensor.name not in self.indices or not (at := self(expr.args[1])):
                return None
            self.read.add(tensor.name)
            return code("{0}[{1}]", p.name(ahead_name(tensor.name), Kind.TENSOR), at, kind=Kind.INT)
        operands = (
            [found for found in map(self, expr.args) if found] if expr.op in _ARITHMETIC else []
        )
        return expr.with_args(operands) if operands and len(operands) == len(expr.args) else None


def ahead_name(tensor: str) -> str:
    return f"{tensor.rstrip('_')}_ahead_"


def upcoming(
    body: Expr, var: Expr, scope: Scope, rows: Container[str], indices: Container[str]
) -> Iterator[Upcoming]:
    """`scope` is that within the loop over `var`. Rows that inner loops choose are left to them."""
    seen: set[tuple[Expr, Expr]] = set()
    for load in scope.remaining(body):
        if (
            load.op is not p.LOAD
            or not load.column
            or (tensor := load.args[0].stripped).op is not p.NAME
        ):
            continue
        start = row_of(load.args[1], load.column, scope) if tensor.name in rows else None
        if start and var in scope.free(start):
            gathered = any(e.op is p.LOAD and var in scope.free(e) for e in walk(start))
            ahead = _Ahead(var, "jf::kGatherAhead" if gathered else "jf::kAhead", scope, indices)
            width, later = ahead(load.column.stop), ahead(start)
            if width and later and (tensor, later) not in seen:
                seen.add((tensor, later))
                yield Upcoming(tensor, later, width, frozenset(ahead.read), start.reads)
