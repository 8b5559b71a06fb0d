"""Finds the part of a forward program that a backward op has to run again."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ..ir import primitives as p
from ..ir.analysis import root_name
from ..ir.expr import walk_with_facts
from ..ir.graph import Allocate, Check, Statement, reads
from ..ir.sinks import Stores
from ..ir.step import Step
from ..ir.tensor import Tensor
from ..ir.traverse import exprs_in, tensors_in

_OF_CONTENTS = (p.LOAD, p.LOAD_BITS, p.FIRST, p.SEARCH, p.HOLDS)


@dataclass(frozen=True)
class Live:
    """`program` has a tensor, in place of its step, where the forward has kept it."""

    program: list[Statement | Tensor]
    contents: set[str]  # the tensors of which more is needed than their types


def live_part(
    forward: Sequence[Statement], adjoint: Sequence[Statement], can_keep: Callable[[Tensor], bool]
) -> Live:
    """Goes backward through the forward program, and keeps what the adjoint needs of it. A tensor
    that passes `can_keep` is taken as a residual instead of being computed again."""
    names: set[str] = set()
    contents: set[str] = set()

    def use(statement: Statement) -> None:
        names.update(reads(statement))
        if isinstance(statement, Step):
            names.update(name for t in statement.outputs for name in reads(Allocate(t)))
            contents.update(tensor.ref.name for tensor in tensors_in(statement))
            exprs = walk_with_facts(*exprs_in(statement))
            contents.update(root_name(e) for e in exprs if e.op in _OF_CONTENTS)
            names.update(contents)

    for statement in adjoint:
        use(statement)
    program: list[Statement | Tensor] = []
    dead: set[str] = set()
    for statement in reversed(forward):
        if not isinstance(statement, Step):
            program.append(statement)
            if not isinstance(statement, Check):
                use(statement)
            continue
        wanted = [t for t in statement.outputs if names & {t.name, t.ref.name}]
        defines = statement.sink.defines and statement.sink.defines.name in names
        must_run = defines or not contents.isdisjoint(statement.proves)
        kept = [tensor for tensor in wanted if can_keep(tensor)]
        if isinstance(statement.sink, Stores):
            computed = [tensor for tensor in wanted if tensor not in kept]
            stores = (store for store in statement.sink.stores if store.target in computed)
            own = replace(statement, sink=Stores(tuple(stores)))
        elif must_run or kept != wanted:
            # A backward op that needs a step's integers should not need the floats beside them.
            unused = [t for t in statement.outputs if t.is_floating and t not in wanted]
            own, kept = statement.without(unused), []
        else:
            own = replace(statement, sink=Stores(()), writes=())
        dead.update(t.ref.name for t in statement.outputs if t not in (*own.outputs, *kept))
        program += kept
        if own.outputs or must_run:
            program.append(own)
            use(own)
    alive = (s for s in reversed(program) if not isinstance(s, Check) or reads(s).isdisjoint(dead))
    return Live(list(alive), contents)
