"""Checks what every pass on statements must preserve. A failure here is a fault of jagforge."""

from __future__ import annotations

from ..ir import primitives as p
from ..ir.expr import Expr, walk
from ..ir.verifier import Invalid
from .statements import (
    LOCAL,
    Accumulate,
    Allocate,
    Assign,
    Block,
    Define,
    Function,
    Intrinsic,
    Loop,
    Statement,
    blocks_of,
    defined_by,
    operands_of,
)


def verify(block: Block, known: frozenset[str], mutable: frozenset[str] = frozenset()) -> None:
    """`known` are the names that hold at its start, and `mutable` those that it may assign."""
    for statement in block:
        for expr in walk(*operands_of(statement)):
            if expr.op.binds or expr.op is p.GUARD:
                raise Invalid(f"{expr!r} has not become statements")
            if expr.op is LOCAL and expr.name not in known:
                raise Invalid(f"{expr.name} is used where it has no value")
        is_write = isinstance(statement, Assign | Accumulate)
        if (
            is_write
            and (target := operands_of(statement)[0]).op is LOCAL
            and target.name not in mutable
        ):
            raise Invalid(f"{target.name} is assigned, but is constant")
        name = defined_by(statement)
        total = {name.name} if name and isinstance(statement, Loop) else set()
        for inner in blocks_of(statement):
            verify(inner, known | total | {e.name for e in _parameters(statement)}, mutable | total)
        if name:
            if name.name in known:
                raise Invalid(f"{name.name} is defined twice")
            known |= {name.name}
            if isinstance(statement, Allocate) or (
                isinstance(statement, Define) and statement.mutable
            ):
                mutable |= {name.name}


def _parameters(statement: Statement) -> list[Expr]:
    match statement:
        case Loop(counter) | Function(parameter=counter):
            return [counter]
        case Intrinsic(parameters=parameters):
            return [name for _, name in parameters]
    return []
