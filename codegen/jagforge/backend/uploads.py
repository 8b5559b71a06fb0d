"""Keeps a step from reading lists that it has no need of. On a GPU, sending one is a launch."""

from __future__ import annotations

from ..ir import primitives as p
from ..ir.analysis import can_speculate, unused_name
from ..ir.expr import Expr, Kind, node, rewriter, substitute, walk
from ..ir.graph import Bind, Op
from ..ir.step import Step
from ..ir.traverse import exprs_in, mapped

_OF_A_LIST = (p.PRODUCT, p.LIST_SUM, p.LARGEST, p.COUNT)


def with_fewer_lists(op: Op, step: Step) -> tuple[Step, dict[str, Expr]]:
    """The step, and the new names in it, each with the value that the host must pass for it."""
    loops = (e for e in walk(*exprs_in(step)) if e.op.binds)
    bound = (var for loop in loops for var in loop.args[-loop.op.binds :])
    varying = {var.name for var in (*step.variables, *bound)}
    binds = {s.name: s for s in op.program if isinstance(s, Bind) and s.each and s.free}
    passed: dict[str, Expr] = {}

    def rule(expr: Expr) -> Expr:
        if expr.op is p.ENTRY and (bind := binds.get(expr.args[0].stripped.name)):
            return _from_its_item(bind, expr.args[1], step.when) or expr
        if expr.op not in _OF_A_LIST or not expr.reads.isdisjoint(varying):
            return expr
        of_host = not any(e.op in p.READS for e in walk(expr))
        if not (of_host and can_speculate(expr) and expr.reads.isdisjoint(passed)):
            return expr
        stem = f"{expr.args[0].stripped.name.rstrip('_')}_{expr.op}_value_"
        passed[name := unused_name(stem, passed)] = expr
        return p.name(name, Kind.INT, (expr.low, expr.high))

    return mapped(step, rewriter(rule)), passed


def _from_its_item(bind: Bind, index: Expr, when: Expr) -> Expr | None:
    """The rows of an optional list's items are a list that would be sent even if that is absent."""
    if bind.each is None or bind.value.op is not p.IF:
        return None
    given, size, absent = bind.value.args
    if size.op is not p.SIZE or size.args[1] is not p.ZERO or given in p.conjuncts(when):
        return None
    item = substitute(size.args[0], {bind.each.name: index})
    return p.choice(given, node(p.ROWS, Kind.INT, item), absent)
