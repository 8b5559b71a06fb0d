"""Checks what every pass must preserve. A failure here is a fault of jagforge, not of a file."""

from __future__ import annotations

from collections import Counter

from . import primitives as p
from .algebra import is_below
from .analysis import known_given, root_name, untested
from .expr import FLOATS, INTEGERS, Expr, Kind, walk
from .graph import Allocate, Bind, Op, Split, Statement, Total, reads
from .printer import shown
from .step import Step
from .tensor import Role
from .traverse import exprs_in

_OF_ONE_KIND = (p.ADD, p.SUB, p.MUL, p.QUOTIENT, p.MIN, p.MAX, p.POW, *p.FUNCTIONS.values())


class Invalid(AssertionError):
    """The graph breaks one of its rules."""


def verify(op: Op) -> None:
    known = {arg.name for arg in op.args}
    proven: set[str] = set()
    written: Counter[str] = Counter()
    buffered = any(isinstance(statement, Allocate) for statement in op.program)
    own = {t.ref.name for t in op.tensors.values() if t.role is not Role.ARGUMENT and not t.item_of}
    for statement in op.program:
        pending = set() if buffered else own | {r.name for r in op.results}
        if missing := reads(statement) - known - pending:
            raise Invalid(f"{op.name}: {', '.join(sorted(missing))} is used before it has a value")
        if isinstance(statement, Step):
            _verify_step(op, statement, proven, own - set(written))
            written.update(
                t.ref.name for t in statement.outputs if statement.sink.schedule != "clear"
            )
            proven.update(statement.proves)
        known.update(_defined_by(statement))
    for name in (result.tensor.ref.name for result in op.results):
        if not written[name]:
            raise Invalid(f"{op.name}: no step writes {name}")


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


def _verify_step(op: Op, step: Step, proven: set[str], unwritten: set[str]) -> None:
    def require(holds: object, expr: Expr, problem: str) -> None:
        if not holds:
            raise Invalid(f"{op.name}, {step.title}: {shown(expr)} {problem}")

    for expr in walk(*exprs_in(step)):
        if expr.op in _OF_ONE_KIND:
            require(all(a.kind is expr.kind for a in expr.args), expr, "mixes kinds")
        if expr.op in (p.IF, p.SELECT):
            require(
                [a.kind for a in expr.args] == [Kind.BOOL, *[expr.kind] * 2], expr, "mixes kinds"
            )
        if expr.op.lazy:
            require(not expr.args[0].column, expr, "is lazy along a row")
        if (
            expr.column
            and expr.kind in (*INTEGERS, *FLOATS)
            and expr.stripped.op not in (p.AT, p.COLUMN)
        ):
            require(expr.kind is Kind.REAL, expr, "is a row, but not of a row's precision")
        if expr.op is p.HOLDS:
            tensor = op.tensors[root_name(expr)]
            require(tensor.name in proven, expr, "is relied on before it is proven")
        if expr.op in (p.LOAD, p.LOAD_BITS, p.ITEM, p.ENTRY):
            require(root_name(expr) not in unwritten, expr, "is read before it is written")
            require(
                _is_inside(op, step, expr), expr, "has neither a guard nor a proof of its bounds"
            )
    given = known_given(step.when)
    for value in step.hoisted.values.values():
        require(not value.anchored, value, "is hoisted above the guard that protects it")
        absent = [optional for optional in untested(value) if optional.name not in given]
        require(not absent, value, "is hoisted above the test that its argument is given")


def _is_inside(op: Op, step: Step, read: Expr) -> bool:
    base, position = read.args
    sizes: tuple[Expr, ...]
    if step.when is p.FALSE:
        return True
    if read.op is p.ENTRY:
        sizes = (op.lengths.get(base.stripped.name) or p.measure(p.COUNT, base),)
    elif read.op is p.ITEM:
        each = op.tensors[base.stripped.name].each
        sizes = (each.stop,) if each else ()
    else:
        item = base.stripped.args[1] if base.stripped.op is p.ITEM else None
        tensor = op.tensors[root_name(base)]
        sizes = tensor.shape_of_item(item)
        if _are_below(position, tensor.while_written(step.when).shape_of_item(item)):
            return True
    return _are_below(position, sizes)


def _are_below(position: Expr, sizes: tuple[Expr, ...]) -> bool:
    indices = p.indices_of(position)
    if len(indices) != len(sizes):  # read flat, or with some sizes merged
        return position.anchored or all(index.low >= 0 for index in indices)
    return all(i.anchored or is_below(i, size) for i, size in zip(indices, sizes, strict=True))
