"""Deals the outermost loops of an iteration out to the groups of its team: see cuda/rows/plan.cuh.

Each such reduction is a stage. An iteration that is too long for one team is cut into pieces, and
run again for each stage: a run returns once its own stage is done, and the last one stores.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ...ir import primitives as p
from ...ir.expr import Expr, Kind
from ..rows import Kernel
from ..statements import (
    Assign,
    Block,
    Define,
    If,
    Loop,
    LoopKind,
    Return,
    Statement,
    Store,
    call,
    defined_by,
    intrinsic,
    nested,
    with_blocks,
)
from ..targets import CUDA

TEAM, CURSOR = intrinsic("team"), intrinsic("cursor")
ITERATION = intrinsic("iteration", kind=Kind.INT)


def _ask(question: str, *operands: Expr) -> Expr:
    return intrinsic(f"team.{question}", *operands, kind=Kind.BOOL)


def _return_if(*conditions: Expr) -> If:
    return If(p.either(*conditions), (Return(),))


def _stores(statement: Statement) -> bool:
    return any(isinstance(inner, Store) for inner in nested([statement]))


def share_loops(kernel: Kernel) -> Kernel:
    first = next(at for at, statement in enumerate(kernel.body) if _stores(statement))
    team = _Team()
    reductions = team.reductions(kernel.body[:first])
    waiting = (_return_if(p.negation(_ask(f"reaches({team.stage})"))),) if team.stage else ()
    body = (*reductions, *waiting, *team.stores(kernel.body[first:]))
    return replace(kernel, body=body, stages=team.stage)


class _Team:
    def __init__(self) -> None:
        self.stage = 0

    def reductions(self, block: Block) -> Block:
        return tuple(new for statement in block for new in self._reduction(statement))

    def _reduction(self, statement: Statement) -> Iterator[Statement]:
        match statement:
            case If():
                yield with_blocks(statement, self.reductions)
                return
            case Loop(kind=LoopKind.PARALLEL, total=total) if total:
                loop, shared = statement, self._merged(statement)
            case Loop(kind=LoopKind.ROW, body=(*before, Loop() as loop, Assign() as put)) if (
                _has_one_range(loop, before)
            ):
                merged = self._merged(loop, intrinsic("{0}.chunk", statement.counter))
                shared = (replace(statement, body=(*before, *merged, put)),)
            case _:
                yield statement
                return
        yield _return_if(p.negation(_ask(f"reaches({self.stage})")), _cuts(loop))
        yield from shared
        yield _return_if(_ask(f"ends_with({self.stage})"))
        self.stage += 1

    def _merged(self, loop: Loop, *chunk: Expr) -> Block:
        assert loop.total
        method = f"merge<{CUDA.reducer(loop.total.reducer)}>"
        return self._dealt(loop), call(TEAM, method, loop.total.name, p.const(self.stage), *chunk)

    def _dealt(self, loop: Loop) -> Loop:
        cursor = intrinsic("team.deal({0}, {1}, {2})", p.const(self.stage), loop.start, loop.stop)
        index = Define(loop.counter, intrinsic("cursor.index()", kind=Kind.INT))
        return replace(
            loop, counter=CURSOR, start=cursor, body=(index, *loop.body), kind=LoopKind.TEAM
        )

    def stores(self, block: Block) -> Block:
        return tuple(new for statement in block for new in self._store(statement))

    def _store(self, statement: Statement) -> Iterator[Statement]:
        if isinstance(statement, If):
            yield with_blocks(statement, self.stores)
        elif not _stores(statement):
            yield statement
        elif isinstance(statement, Loop) and statement.kind is LoopKind.PARALLEL:
            yield from (_return_if(_cuts(statement)), self._dealt(statement))
        else:
            yield If(_ask("leads()"), (statement,))


def _has_one_range(loop: Loop, before: list[Statement]) -> bool:
    """Whether it is a reduction whose range is known outside the loop along a row that it is in."""
    inside = {name.name for name in map(defined_by, before) if name}
    return loop.total is not None and inside.isdisjoint(loop.start.reads | loop.stop.reads)


def _cuts(loop: Loop) -> Expr:
    return _ask("cuts(iteration, {0}, {1})", loop.start, loop.stop)
