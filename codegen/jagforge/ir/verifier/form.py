"""Finds what is used too early, or has the wrong kind."""

from __future__ import annotations

from collections.abc import Iterator

from .. import primitives as p
from .. import slices
from ..analysis import root_name
from ..expr import NUMBERS, Expr, Kind
from ..graph import Allocate, Bind, Op, Split, Statement, Total, reads
from ..printer import shown
from ..sinks import Clear
from ..step import Step
from ..tensor import Role
from .accesses import evaluated_in

_ARITHMETIC = (p.ADD, p.SUB, p.MUL, p.QUOTIENT, p.MIN, p.MAX)
_POSITIONS = (p.AT, p.COLUMN, *slices.PLACES)
_OF_ONE_KIND = (*_ARITHMETIC, p.POW, p.RELU, p.SILU, *p.FUNCTIONS.values())


def malformed(op: Op) -> Iterator[str]:
    defined, proven = {arg.name for arg in op.args}, set[str]()
    own = {t.ref.name for t in op.tensors.values() if t.role is not Role.ARGUMENT and not t.item_of}
    unwritten = set(own)
    if not any(isinstance(statement, Allocate) for statement in op.program):
        defined |= own | {result.name for result in op.results}
    for statement in op.program:
        if missing := reads(statement) - defined:
            yield f"{', '.join(sorted(missing))} is used before it has a value"
        if isinstance(statement, Step):
            for expr, problem in _faults_of(op, statement, proven, unwritten):
                yield f"{statement.title}: {shown(expr)} {problem}"
            if not isinstance(statement.sink, Clear):
                unwritten -= {tensor.ref.name for tensor in statement.outputs}
            proven.update(statement.proves)
        defined.update(_defined_by(statement))
    for result in op.results:
        if result.tensor.ref.name in unwritten:
            yield f"no step writes {result.name}"


def _defined_by(statement: Statement) -> list[str]:
    match statement:
        case Bind(name) | Total(name):
            return [name]
        case Allocate(tensor):
            return [tensor.name]
        case Split(tensor):
            return [tensor.ref.name]
        case Step(sink=sink) if sink.defines:
            return [sink.defines.name]
    return []


def _faults_of(
    op: Op, step: Step, proven: set[str], unwritten: set[str]
) -> Iterator[tuple[Expr, str]]:
    for expr in evaluated_in(step):
        kinds = [arg.kind for arg in expr.args]
        if expr.op in _OF_ONE_KIND and set(kinds) != {expr.kind}:
            yield expr, "mixes kinds"
        if expr.op in (p.IF, p.SELECT) and kinds != [Kind.BOOL, expr.kind, expr.kind]:
            yield expr, "mixes kinds"
        if expr.op.lazy and expr.args[0].column:
            yield expr, "is lazy along a row"
        is_row = expr.column and expr.kind in NUMBERS and expr.stripped.op not in _POSITIONS
        if is_row and expr.kind is not Kind.REAL:
            yield expr, "is a row, but not of a row's precision"
        if expr.op in (p.CHECKED, p.ASSUME) and expr.args[1] is p.TRUE:
            yield expr, "has a fact that states nothing"
        if expr.op is p.HOLDS and op.tensors[root_name(expr)].name not in proven:
            yield expr, "is relied on before it is proven"
        if expr.op in p.INDEXED and root_name(expr) in unwritten:
            yield expr, "is read before it is written"
