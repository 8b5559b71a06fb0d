"""Keeps the results of a kernel's functions in shared memory, for later loops over their range.

Attention needs each key's score for the maximum, the sum and the weights. A table as long as a bag
has no place on CUDA, so a memo holds each group's first scores, and the rest is computed again.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ...ir.expr import Expr, Primitive, Syntax, node, rewriter
from ...ir.traverse import mapped
from ..rows import Kernel
from ..statements import (
    CALL,
    Allocate,
    Block,
    Define,
    Function,
    Loop,
    LoopKind,
    Space,
    Statement,
    local,
    nodes_in,
    with_blocks,
)

# (memo, function), at the cursor's index. Its value is the memo's method.
MEMOIZED = Primitive("memoized", cpp=lambda e: Syntax(f"{{0}}.{e.value}(team, cursor, {{1}})"))


def memoize(kernel: Kernel) -> Kernel:
    memos: dict[Expr, Expr] = {}
    filled: set[Expr] = set()  # the functions whose memos may hold something by now

    def remembering(loop: Loop, index: Expr, repeats: bool) -> Loop:
        called = {e.args[0] for e in nodes_in(loop.body) if e.op is CALL and e.args[1] is index}
        recalled = called & filled
        first_use = "complete" if repeats else "compute"
        filled.update(called)

        def rule(expr: Expr) -> Expr:
            if expr.op is not CALL or expr.args[1] is not index:
                return expr
            method = "recall" if expr.args[0] in recalled else first_use
            return node(MEMOIZED, expr.kind, memos[expr.args[0]], expr.args[0], value=method)

        return mapped(loop, rewriter(rule))

    def visit(statement: Statement, repeats: bool) -> Iterator[Statement]:
        match statement:
            case Function(name):
                memos[name] = local(kernel.names.fresh(f"{name.name}memo"), name.kind)
                yield from (statement, Allocate(memos[name], Space.SHARED))
            case Loop(kind=LoopKind.TEAM, body=(Define(index), *_)):
                yield remembering(statement, index, repeats)
            case _:
                repeats = repeats or isinstance(statement, Loop)
                yield with_blocks(statement, lambda block: visit_all(block, repeats))

    def visit_all(block: Block, repeats: bool) -> Block:
        return tuple(new for statement in block for new in visit(statement, repeats))

    return replace(kernel, body=visit_all(kernel.body, False))
