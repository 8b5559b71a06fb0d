"""Leaves the old row of an update where it is, if nothing reads it after it has been stored over.

The lowering copies each such row to a table first, as CUDA's lanes need. A thread of the CPU goes
along the row in order, and so can read each vector just before it writes it.
"""

from __future__ import annotations

from dataclasses import replace

from ...ir import primitives as p
from ...ir.expr import Expr, Kind, substitute
from ..rows import Kernel
from ..statements import (
    Allocate,
    Assign,
    Block,
    Define,
    Loop,
    LoopKind,
    Statement,
    Store,
    intrinsic,
    local,
    names_read,
    nested,
    row_start,
    with_blocks,
)
from .tensors import Tensors


def leave_old_rows(kernel: Kernel) -> Kernel:
    tensors = Tensors(kernel)

    def visit(block: Block) -> Block:
        own = [with_blocks(statement, visit) for statement in block]
        for at in reversed(range(len(own) - 1)):
            match own[at : at + 2]:
                case [Allocate(table), Loop(kind=LoopKind.ROW) as loop] if row := _copied(
                    loop, table
                ):
                    tensor, start = row
                    if tensors.has_vectors(tensor) and _is_read_first(table, tensor, own[at + 2 :]):
                        view = intrinsic("simd::row_of({0}, {1})", tensor, start)
                        own[at : at + 2] = [Define(local(table.name, Kind.OPAQUE), view)]
        return tuple(own)

    return replace(kernel, body=visit(kernel.body)) if kernel.op.mutables else kernel


def _copied(loop: Loop, table: Expr) -> tuple[Expr, Expr] | None:
    """The tensor and the start of the row, if the loop does nothing but copy that to the table."""
    *definitions, last = loop.body
    if not isinstance(last, Assign) or last.target.args[:1] != (table,):
        return None
    value = last.value
    for definition in reversed(definitions):
        if not isinstance(definition, Define) or definition.mutable:
            return None
        value = substitute(value, {definition.name.name: definition.value})
    start = row_start(value.args[1], loop.counter) if value.op is p.LOAD else None
    return (value.args[0].stripped, start) if start else None


def _is_read_first(table: Expr, tensor: Expr, later: list[Statement]) -> bool:
    """Whether each column of the table is last read by the statement that stores over it."""
    for at, statement in enumerate(later):
        if not any(
            isinstance(s, Store) and s.tensor.stripped is tensor for s in nested([statement])
        ):
            continue
        rest = later[at + 1 :]
        if isinstance(statement, Loop) and statement.kind is LoopKind.ROW:
            is_flat = all(isinstance(s, Define | Store) for s in statement.body)
            stores = [isinstance(s, Store) and s.tensor.stripped is tensor for s in statement.body]
            rest += statement.body[stores.index(True) + 1 :] if is_flat else [statement]
        else:
            rest.append(statement)
        return table.name not in names_read(tuple(rest))
    return False
