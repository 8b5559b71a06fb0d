"""Tells whether an op's floating results are linear in some of its arguments, or else constant."""

from __future__ import annotations

from collections.abc import Collection
from functools import cache

from ..ir import primitives as p
from ..ir.analysis import root_name
from ..ir.dependence import sources
from ..ir.draws import MASKED
from ..ir.expr import FLOATS, Expr
from ..ir.graph import Op
from ..ir.traverse import exprs_in


def is_linear(op: Op, arguments: Collection[str]) -> bool:
    """Of its expressions. Data that a sink moves or sums is linear, unless it picks the places."""
    varying = {name for name, reached in sources(op).items() if not reached.isdisjoint(arguments)}
    reductions = [reduction for step in op.steps for reduction in step.sink.reductions]
    reduced = {r.name: r.operation for r in reductions if r.kind in FLOATS}

    @cache
    def varies(expr: Expr) -> bool:
        if expr.op in (p.LOAD, p.LOAD_BITS) and root_name(expr) in varying:
            return True
        if expr.op is p.STATE:
            return True
        return (expr.op is p.NAME and expr.name in reduced) or any(map(varies, expr.operands))

    @cache
    def linear(expr: Expr) -> bool:
        if not varies(expr):
            return True
        if expr.kind not in FLOATS or not all(map(linear, expr.operands)):
            return False
        if expr.op is p.NAME:
            return reduced[expr.name] == "sum"
        if expr.op in (p.ADD, p.SUB):
            return all(varies(e) or (e.op is p.CONST and e.value == 0) for e in expr.args)
        if expr.op is p.MUL:
            return not all(map(varies, expr.args))
        if expr.op is p.QUOTIENT:
            return not varies(expr.args[1])
        if expr.op is p.REDUCE:
            return expr.value is p.SUM
        passes_on = expr.op.transparent and expr.op is not p.DETACH
        return passes_on or expr.op in (
            p.LOAD,
            p.STATE,
            p.CONVERT,
            p.NEGATE,
            p.IF,
            p.SELECT,
            MASKED,
        )

    return all(map(linear, exprs_in(op.steps)))
