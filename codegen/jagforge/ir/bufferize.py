"""Allocates each result and temporary just before the first statement that needs it.

This is the last of the passes. It stands here because the interpreter needs it for any graph.
"""

from __future__ import annotations

from dataclasses import replace

from .graph import Allocate, Bind, Op, Split, Statement, Total, reads
from .step import Step
from .tensor import Role, Tensor


def bufferize(op: Op) -> Op:
    placed = {s.tensor.name for s in op.program if isinstance(s, Allocate)}
    own = (t for t in op.tensors.values() if t.role is not Role.ARGUMENT and not t.item_of)
    pending = {tensor.name: tensor for tensor in own if tensor.name not in placed}
    program: list[Statement] = []

    def place(statement: Statement) -> None:
        needed = reads(statement)
        for tensor in list(pending.values()):
            if needed & {tensor.name, tensor.ref.name} and tensor.name in pending:
                allocate(tensor)
        program.append(statement)

    def allocate(tensor: Tensor) -> None:
        del pending[tensor.name]
        place(Allocate(tensor))
        if tensor.packed:
            program.append(Split(tensor))

    for statement in op.program:
        if isinstance(statement, Step) and any(t.overwrites for t in statement.outputs):
            # No lack of memory may come after an update.
            unknown = {
                s.name for s in op.program if isinstance(s, Bind | Total) and s not in program
            }
            for tensor in list(pending.values()):
                is_sized = reads(Allocate(tensor)).isdisjoint(unknown)
                if is_sized and tensor.name in pending and not tensor.overwrites:
                    allocate(tensor)
        place(statement)
    return replace(op, program=tuple(program))
