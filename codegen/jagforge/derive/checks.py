"""Has a backward check its indices in the loops of the forward.

An adjoint evaluates only what the forward did, but in other loops, and often for several gradients.
Its guards would be checked in each of those, with no sum hoisted. So where they lie in sums, the
step runs the forward's checks, once, and its own guards become facts.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..ir import primitives as p
from ..ir.expr import Expr, rewriter, walk
from ..ir.graph import Op, Statement
from ..ir.sinks import Require, Store, Stores
from ..ir.step import Step
from ..ir.traverse import mapped


@dataclass(frozen=True)
class ForwardCheck(Require):
    """All that one store of the forward checks."""


def forward_checks(forward: Sequence[Store], adjoint: Sequence[Store]) -> list[ForwardCheck]:
    """None if the adjoint's own checks cost no more."""
    loops = (e for e in walk(*(e for s in adjoint for e in (s.value, s.condition))) if e.op.binds)
    if not any(loop.can_fail and loop.args[-1].op is p.INDEX for loop in loops):
        return []
    return [ForwardCheck(store.levels, store.checks) for store in forward]


def checked_once(backward: Op) -> Op:
    """Without the guards that a `ForwardCheck` covers. No gradient may be derived from this op."""

    def as_fact(expr: Expr) -> Expr:
        return p.checked(*expr.args[:2]) if expr.op is p.GUARD else expr

    def rewritten(statement: Statement) -> Statement:
        if not isinstance(statement, Step) or not isinstance(sink := statement.sink, Stores):
            return statement
        if not any(isinstance(item, ForwardCheck) for item in sink.items):
            return statement
        rule = rewriter(as_fact)
        items = (mapped(item, rule) if isinstance(item, Store) else item for item in sink.items)
        return replace(statement, sink=Stores(tuple(items)))

    return replace(backward, program=tuple(map(rewritten, backward.program)))
