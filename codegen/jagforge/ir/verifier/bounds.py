"""Finds each bound of an index that nothing proves.

It goes through the program with what the host has checked so far. `accesses` and `claims` list the
comparisons that a statement needs, and `known` must prove each from ranges, from guards that have
passed, or from stated facts. Facts are believed here: the interpreter asserts them in its audit.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache

from .. import primitives as p
from ..analysis import needed
from ..expr import Expr, Kind, rewrite, walk
from ..graph import Bind, Check, Op, Statement, Total, reads
from ..printer import shown
from ..slices import STARTS
from ..step import Step
from . import accesses, claims
from .known import NOTHING, Goal, Known, established, in_range


def unproven(op: Op) -> Iterator[str]:
    for where, goals in _goals(op):
        for goal in goals:
            if not _is_proven(goal):
                problem = f"has neither a guard nor a proof that {shown(goal.comparison)}"
                yield f"{where}: {goal.subject} {problem}"


def _goals(op: Op) -> Iterator[tuple[str, Iterator[Goal]]]:
    known, unchecked, proven = NOTHING, list(op.args), set[str]()
    for statement in op.program:
        if isinstance(statement, Step):
            used = reads(statement)
            for arg in [arg for arg in unchecked if arg.name in used]:
                yield statement.title, claims.of_argument(op, arg, known)
                unchecked.remove(arg)
            running = known.given(statement.when)
            yield statement.title, accesses.of_step(op, statement, running)
            for name in (name for name in statement.proves if name not in proven):
                yield statement.title, claims.of_contents(op, statement, name, running)
            proven.update(statement.proves)
        elif isinstance(statement, Check | Bind):
            yield "the host", _of_host(op, statement, known)
        known = known.given(_established_by(statement))
    for arg in unchecked:  # which may still have given the host a size
        yield "the host", claims.of_argument(op, arg, known)


def _of_host(op: Op, statement: Check | Bind, known: Known) -> Iterator[Goal]:
    """No pass moves a read of the host, so the conditions that lead to it count."""
    if statement.each:
        known = known.given(in_range(statement.each))
    for read in walk(statement.value):
        if read.op in p.INDEXED:
            yield from accesses.of_read(op, read, known.given(needed(statement.value, read)))


def _established_by(statement: Statement) -> Expr:
    """What the rest of the program may rely on."""
    match statement:
        case Check(value, None):
            return established(value)
        case Check(value, Expr() as each):
            return p.choice(in_range(each), established(value), p.TRUE)
        case Bind(name, value, None) if value.kind is Kind.INT:
            return p.test(p.EQ, p.name(name, Kind.INT), value)
        case Bind(name, value, None) if value.kind is Kind.BOOL:
            return p.choice(p.name(name, Kind.BOOL), value, p.negation(value))
        case Bind(name, value, None) if value.op is STARTS:
            return _has_entries(name, p.measure(p.COUNT, value.args[0]))
        case Bind(name, value, Expr() as each):
            entry = p.test(p.EQ, p.measure(p.ENTRY, p.name(name, Kind.INTS), each), value)
            return p.both(_has_entries(name, each.stop), p.choice(in_range(each), entry, p.TRUE))
        case Total(name, count=Expr() as count):
            return _has_entries(name, count)
    return p.TRUE


def _has_entries(name: str, count: Expr) -> Expr:
    return p.test(p.EQ, p.measure(p.COUNT, p.name(name, Kind.INTS)), count)


@lru_cache(maxsize=1 << 13)
def _is_proven(goal: Goal) -> bool:
    """The range of `a % b` presumes that `b` is not 0. Without a proof of that, it has none."""
    unbounded = {
        operand: p.name(repr(operand), operand.kind)
        for user in walk(goal.comparison)
        for operand in user.operands
        if operand.op is p.MOD and operand.args[1].low == 0
        if not goal.known.after(user).proves(p.test(p.GT, operand.args[1], p.ZERO))
    }
    if unbounded:
        return goal.known.proves(rewrite(goal.comparison, lambda e: unbounded.get(e, e)))
    return goal.known.proves(goal.comparison)
