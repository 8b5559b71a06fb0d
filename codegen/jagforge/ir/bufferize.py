"""Allocates each result and temporary just before the first statement that needs it.

This is the last of the passes. It stands here because the interpreter needs it for any graph.
"""

from __future__ import annotations

from dataclasses import replace

from .graph import Allocate, Op, Split, Statement, reads
from .tensor import Role


def bufferize(op: Op) -> Op:
    placed = {s.tensor.name for s in op.program if isinstance(s, Allocate)}
    own = (t for t in op.tensors.values() if t.role is not Role.ARGUMENT and not t.item_of)
    pending = {tensor.name: tensor for tensor in own if tensor.name not in placed}
    program: list[Statement] = []

    def place(statement: Statement) -> None:
        needed = reads(statement)
        for tensor in list(pending.values()):
            if needed & {tensor.name, tensor.ref.name} and tensor.name in pending:
                del pending[tensor.name]
                place(Allocate(tensor))
                if tensor.packed:
                    program.append(Split(tensor))
        program.append(statement)

    for statement in op.program:
        place(statement)
    return replace(op, program=tuple(program))
