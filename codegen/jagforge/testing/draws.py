"""What a trial must know of an op that draws random numbers."""

from __future__ import annotations

import ast
from functools import cache

from ..ir import draws
from ..ir import primitives as p
from ..ir.expr import Expr, Kind, walk
from ..ir.graph import KEY, Bind, Op
from ..ir.traverse import exprs_in
from ..reference.values import evaluate
from .calls import Arguments


@cache
def probabilities(op: Op) -> frozenset[str]:
    """The float arguments that a random number is compared with."""

    def rates(expr: Expr) -> tuple[Expr, ...]:
        if expr.op is draws.MASKED:
            return expr.args[2:]
        is_drawn = any(arg.stripped.op is draws.UNIFORM for arg in expr.args)
        return expr.args if is_drawn and expr.op in (p.LT, p.LE, p.GT, p.GE) else ()

    exprs = walk(*exprs_in(op.steps)) if KEY in op.tensors else ()
    names = {name for expr in exprs for rate in rates(expr) for name in rate.reads}
    for bind in (s for s in reversed(op.program) if isinstance(s, Bind)):
        names |= bind.value.reads if bind.name in names else set()
    return frozenset(arg.name for arg in op.args if arg.kind is Kind.FLOAT and arg.name in names)


def needs_key(op: Op, arguments: Arguments) -> bool:
    defaults = {arg.name: ast.literal_eval(arg.default) for arg in op.args if arg.default}
    return bool(evaluate(op.draws, defaults | arguments))
