"""Narrows a checked file to some of its ops."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from .diagnostics import UserError, suggestion
from .ir.formula import OpCall
from .ir.graph import Op, Spec


def find_op(spec: Spec, name: str) -> Op:
    if name not in spec.ops:
        raise UserError(
            f"{spec.path} has no op '{name}'; {suggestion(name, spec.ops, listed=True)}"
        )
    return spec.ops[name]


def only(spec: Spec, names: Sequence[str] | None) -> Spec:
    """With the named ops, and those that their gradients call. With no names, all of them."""
    needed, pending = set(), list(names or spec.ops)
    while pending:
        op = find_op(spec, pending.pop())
        if op.name not in needed:
            needed.add(op.name)
            formulas = (part for gradient in op.gradients for part in gradient.parts)
            pending += [formula.op for formula in formulas if isinstance(formula, OpCall)]
            pending += filter(None, [op.keeper])
    ops = {name: op for name, op in spec.ops.items() if name in needed}
    if ops == spec.ops:
        return spec
    return replace(spec, ops=ops, replacements=(), modules=())  # which may call any op
