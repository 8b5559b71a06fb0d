"""Orders the statements of a round so that its fetches come first: see turns.py."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby

from ...ir import primitives as p
from ...ir.expr import Expr, Kind, rewriter
from ...ir.traverse import mapped
from ..statements import (
    ELEMENT,
    LOCAL,
    Accumulate,
    Allocate,
    Assign,
    Block,
    Define,
    If,
    Loop,
    LoopKind,
    Statement,
    defined_by,
    element,
    intrinsic,
    local,
    nested,
    operands_of,
    rewritten,
)
from ..targets import TYPES
from .accessors import FETCH

U, TURNS = intrinsic("u", kind=Kind.INT), intrinsic("turns", kind=Kind.INT)


def is_turns(statement: Statement) -> bool:
    return isinstance(statement, Loop) and statement.counter is U


def array(kind: Kind, *sizes: str) -> Expr:
    """Zeros in registers. The first size is the innermost."""
    text = TYPES[kind]
    for size in sizes:
        text = f"teams::Row<{text}, {size}>"
    return intrinsic(f"{text}{{{{}}}}")


def _names_in(statement: Statement) -> set[str]:
    """Those that it reads or assigns itself."""
    return {name for operand in operands_of(statement) for name in operand.reads}


@dataclass(frozen=True, eq=False)
class Item:
    statement: Statement
    mask: Expr | None = None  # the turns that run it; with none, it runs once for all
    is_fetch: bool = False
    is_barrier: bool = False  # nothing moves past it

    @cached_property
    def reads(self) -> set[str]:
        names = set().union(*map(_names_in, nested([self.statement])))
        return names.union(self.mask.reads if self.mask else ())

    @cached_property
    def writes(self) -> set[str]:
        targets = [s.target for s in nested([self.statement]) if isinstance(s, Assign | Accumulate)]
        names = (t.args[0] if t.op is ELEMENT else t for t in targets)
        return {name.name for name in (*names, defined_by(self.statement)) if name}


def scheduled(items: Sequence[Item], index: Define) -> Block:
    """`index` defines a turn's index."""
    block: list[Statement] = []
    for is_barrier, run in groupby(items, lambda item: item.is_barrier):
        for batch in [list(run)] if is_barrier else _batches(list(run)):
            for in_turns, group in groupby(batch, lambda item: item.mask is not None):
                part = list(group)
                block += [_for_turns(part, index)] if in_turns else _statements(part)
    return tuple(block)


def _statements(items: list[Item]) -> Block:
    return tuple(item.statement for item in items)


def _for_turns(items: list[Item], index: Define) -> Loop:
    runs = groupby(items, lambda item: item.mask or p.TRUE)
    body = (If(mask, _statements(list(run))) for mask, run in runs)
    return Loop(U, p.ZERO, TURNS, (index, *body), LoopKind.UNROLLED)


def _batches(items: list[Item]) -> Iterator[list[Item]]:
    """All fetches that wait for no other, then those that wait only for these, and so on, each with
    what it needs. Then comes what all turns share, and last the rest."""
    needs: dict[Item, set[Item]] = {}
    for item in items:
        direct = [earlier for earlier in needs if earlier.writes & item.reads]
        needs[item] = set(direct).union(*(needs[earlier] for earlier in direct))
    left = items

    def taken(wanted: list[Item]) -> list[Item]:
        nonlocal left
        chosen = set(wanted).union(*(needs[item] for item in wanted))
        batch, left = [i for i in left if i in chosen], [i for i in left if i not in chosen]
        return sorted(batch, key=lambda i: any(j.mask for j in (i, *needs[i]) if j in batch))

    while fetches := [item for item in left if item.is_fetch]:
        yield taken([item for item in fetches if needs[item].isdisjoint(fetches)])
    yield taken([item for item in left if item.mask is None])
    yield left


def with_arrays(block: Block, arrays: set[str]) -> Block:
    """Gives an entry for each turn to the names that outlast the `if` of their definition, and has
    each turn use its own entry of those and of `arrays`."""
    runs = [run for loop in nested(block) if is_turns(loop) for run in _runs(loop)]
    uses = [name for statement in nested(block) for name in _names_in(statement)]
    spread = {
        name.name
        for run in runs
        for name in map(defined_by, run.body)
        if name and uses.count(name.name) > sum(name.name in _names_in(s) for s in nested(run.body))
    }
    names = arrays | spread
    own_entry = rewriter(lambda e: element(e, U) if e.op is LOCAL and e.name in names else e)

    def is_spread(statement: Statement) -> bool:
        return (name := defined_by(statement)) is not None and name.name in spread

    def assigning(body: Block) -> Iterator[Statement]:
        for statement in body:
            if not is_spread(statement):
                yield statement
            elif isinstance(statement, Define):
                yield Assign(statement.name, statement.value)

    def rule(statement: Statement) -> Iterator[Statement]:
        if not (isinstance(statement, Loop) and is_turns(statement)):
            yield statement
            return
        yield from (_declared(s) for run in _runs(statement) for s in run.body if is_spread(s))
        kept = (If(run.condition, tuple(assigning(run.body))) for run in _runs(statement))
        if body := tuple(run for run in kept if run.body):
            parts = (run.body if run.condition is p.TRUE else (run,) for run in body)
            yield replace(statement, body=(statement.body[0], *mapped(sum(parts, ()), own_entry)))

    return rewritten(block, rule)


def _runs(loop: Statement) -> list[If]:
    """What a loop over the turns does under each mask."""
    assert isinstance(loop, Loop)
    return [run for run in loop.body if isinstance(run, If)]


def _declared(definition: Statement) -> Define:
    match definition:
        case Define(name, value) if value.op is FETCH:
            sample = value.with_args((value.args[0], p.ZERO, *value.args[2:3]))
            zeros = intrinsic("teams::Row<decltype({0}), turns>{{}}", sample)
        case Define(name, value) if name.kind is Kind.OPAQUE:
            zeros = array(value.kind, "size", "turns")
        case Define(name):
            zeros = array(name.kind, "turns")
        case Allocate(name):
            zeros = array(name.kind, "size", "turns")
    return Define(local(name.name, Kind.OPAQUE), zeros, mutable=True)
