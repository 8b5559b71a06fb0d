"""Lets idle threads help with the long loops of one outer iteration: see cpu/simd/worker.h."""

from __future__ import annotations

from dataclasses import replace

from ...ir import primitives as p
from ...ir.expr import Kind
from ...ir.loops import length_of_piece
from ..rows import Kernel
from ..statements import (
    Block,
    If,
    Intrinsic,
    Loop,
    LoopKind,
    Return,
    Statement,
    call,
    intrinsic,
    loops_in,
    with_blocks,
)
from ..targets import CPU, TYPES

WORKER = intrinsic("worker")
SHARE = intrinsic("{0:9}.share", WORKER)
BEGIN, END = (intrinsic(name, kind=Kind.INT) for name in ("begin", "end"))  # of a thread's claim
FIRST, LAST = (intrinsic(name, kind=Kind.INT) for name in ("first", "last"))  # of a piece of a loop
_CHUNK = 256  # Worker::kChunk


def may_be_long(loop: Loop) -> bool:
    counter = loop.counter
    return counter.high - counter.low >= _CHUNK and not length_of_piece(counter)


def share_loops(kernel: Kernel) -> Kernel:
    def visit(statement: Statement, at_top: bool) -> Statement:
        if at_top and isinstance(statement, Loop) and statement.kind is LoopKind.PARALLEL:
            return _shared(statement) if may_be_long(statement) else statement
        if not isinstance(statement, If):
            at_top = isinstance(statement, Loop) and statement.kind is LoopKind.THREADS
        return with_blocks(statement, lambda block: visit_all(block, at_top))

    def visit_all(block: Block, at_top: bool) -> Block:
        return tuple(visit(statement, at_top) for statement in block)

    return replace(kernel, body=visit_all(kernel.body, True))


def _shared(loop: Loop) -> Intrinsic:
    """A piece's result has the name of the whole loop's, which it hides."""
    total, ends = loop.total, (loop.start, loop.stop)
    body: Block = (replace(loop, start=FIRST, stop=LAST),)
    parameters = [("jf::Worker&", WORKER), ("i64", FIRST), ("i64", LAST)]
    if total is None:
        is_nest = any(inner.counter.op is p.INDEX for inner in loops_in(loop.body))
        chunk = intrinsic("jf::Worker::kNestedChunk" if is_nest else "jf::Worker::kChunk")
        shared = Intrinsic(SHARE, (*ends, chunk))
    elif total.width:
        shared = call(
            WORKER, f"reduce_rows<{CPU.reducer(total.reducer)}>", *ends, total.name, total.width
        )
        parameters.append(("jf::Table<real>", total.name))
    else:
        shared = call(
            WORKER, f"reduce<{CPU.reducer(total.reducer)}, {TYPES[total.name.kind]}>", *ends
        )
        shared, body = replace(shared, result=total.name), (*body, Return(total.name))
    return replace(shared, parameters=tuple(parameters), body=body, threads=True)
