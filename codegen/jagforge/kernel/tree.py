"""A step's stores as one expression, so that one analysis covers its loops and its values."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

from ..ir import primitives as p
from ..ir import slices
from ..ir.algebra import same
from ..ir.analysis import for_any
from ..ir.draws import in_row_precision
from ..ir.expr import Expr, Kind, Primitive, node, rewriter
from ..ir.sinks import Stores
from ..ir.step import Step
from .names import Labels

BLOCK = Primitive("block")  # its operands, one after the other
EACH = Primitive("each", binds=1)  # (body, variable)
STORE = Primitive("store")  # (tensor, position, value)
WHEN = Primitive("when", lazy=True)  # (condition, body)
STRUCTURE = (BLOCK, EACH, STORE, WHEN)


def block(*parts: Expr) -> Expr:
    return node(BLOCK, Kind.BOOL, *parts)


def each(var: Expr, body: Expr) -> Expr:
    return node(EACH, Kind.BOOL, body, var)


def store(tensor: Expr, position: Expr, value: Expr) -> Expr:
    return node(STORE, Kind.BOOL, tensor, position, value)


def when(condition: Expr, body: Expr) -> Expr:
    return body if condition is p.TRUE else node(WHEN, Kind.BOOL, condition, body)


def is_index_loop(expr: Expr) -> bool:
    return expr.op in (p.REDUCE, EACH) and expr.args[1].op is p.INDEX


def is_along_row(expr: Expr) -> bool:
    return expr.op is p.REDUCE and expr.args[1].op is p.COLUMN


def own_stores(part: Expr, guard: Expr = p.TRUE) -> Iterator[tuple[Expr, Expr]]:
    """Those in no further loop but one along their row, each after its condition."""
    if part.op is STORE:
        yield guard, part
    elif part.op is WHEN:
        yield from own_stores(part.args[1], p.both(guard, part.args[0]))
    elif not is_index_loop(part):
        for inner in part.args[: len(part.args) - part.op.binds]:
            yield from own_stores(inner, guard)


@dataclass(frozen=True)
class Write:
    levels: tuple[Expr, ...]  # its column comes last
    when: Expr
    store: Expr


def writes_of(step: Step, labels: Labels) -> tuple[Expr, list[Write]]:
    """The variable of the step's outermost loop, and what is written inside that."""

    def rule(expr: Expr) -> Expr:
        if expr.op is p.INDEX:
            for end, word in zip(expr.args, ("start", "stop"), strict=True):
                labels.setdefault(end, f"{expr.name.rstrip('_')}_{word}")
        return labels.taken_from(expr) if expr.op is p.LET else cheaper(expr)

    assert isinstance(step.sink, Stores)
    simplify, writes = rewriter(rule), []
    outer = simplify(step.levels[0])
    for own in step.sink.stores:
        levels = (*own.levels[1:], own.place.column) if own.place.column else own.levels[1:]
        unknown = (test for test in p.conjuncts(own.when) if test not in p.conjuncts(step.when))
        target = own.target.overwrites or own.target  # so that its loads can be told
        stored = simplify(store(target.ref, own.place, own.value))
        writes.append(Write(tuple(map(simplify, levels)), simplify(p.both(*unknown)), stored))
    return outer, writes


def root_of(step: Step, labels: Labels) -> Expr:
    outer, writes = writes_of(step, labels)
    return each(outer, nest(writes))


def nest(writes: Sequence[Write], known: Expr = p.TRUE) -> Expr:
    """Writes that have a level in common share its loop. `known` holds already."""
    groups: dict[object, list[Write]] = {}
    for write in writes:
        # Testing for each target within a row would cost more than going along it twice.
        shares = write.levels and write.levels[0].op is p.INDEX
        key = write.levels[0] if shares else (write.levels, write.when)
        groups.setdefault(key, []).append(write)
    parts = []
    for group in groups.values():
        conditions = dict.fromkeys(write.when for write in group)
        wanted = p.TRUE if p.TRUE in conditions else p.either(*conditions)
        if levels := group[0].levels:
            inner = [Write(write.levels[1:], write.when, write.store) for write in group]
            part = each(levels[0], nest(inner, wanted))
        else:
            part = block(*(write.store for write in group))
        parts.append(part if wanted is known else when(wanted, part))
    return block(*parts)


def cheaper(expr: Expr) -> Expr:
    """Drops what only earlier stages need, and makes the operations cheaper that can be."""
    if expr.op in (p.ASSUME, p.DETACH, p.APPROXIMATE, p.WRAP):
        return expr.args[0]
    if expr.op is p.POW and expr.kind is Kind.REAL and expr.args[1].op is p.CONST:
        return _power(expr.args[0], expr.args[1].value) or expr
    if expr.op is p.QUOTIENT and expr.column and _is_root_of_a_number(root := expr.args[1]):
        return p.mul(expr.args[0], p.over(p.const(1, Kind.REAL), root))
    if expr.op is p.CONVERT and expr.kind is Kind.REAL and _is_load_or_constant(expr.args[0]):
        test, *arms = expr.args[0].args  # so that a float32 does not go through a double
        return p.choice(test, *(p.convert(arm, Kind.REAL) for arm in arms))
    if expr.op is p.CONVERT:
        return in_row_precision(expr)
    if expr.op is p.REDUCE and expr.value is p.ANY:
        return for_any(expr.args[1], expr.args[0])
    if expr.op is slices.IN_PART:
        return slices.as_slice(expr)
    if expr.op is p.AT and (column := expr.args[-1].stripped).op is p.COLUMN:
        # A row's width gets one spelling, so that statements can tell a whole row without algebra.
        width = column.stop if same(expr.args[-2], column.stop) else expr.args[-2]
        return expr.with_args((*expr.args[:-2], width, expr.args[-1]))
    return expr


def _is_root_of_a_number(expr: Expr) -> bool:
    """No such root is so small or so large that its reciprocal loses any bits."""
    return expr.op is p.SQRT and not expr.column


def _is_load_or_constant(expr: Expr) -> bool:
    is_choice = expr.op is p.IF and expr.kind is Kind.FLOAT
    return is_choice and {arm.op for arm in expr.args[1:]} == {p.LOAD, p.CONST}


def _power(base: Expr, exponent: float) -> Expr | None:
    if abs(exponent) not in (0.5, 1, 2, 3, 4):
        return None
    whole = int(abs(exponent))
    power = reduce(p.mul, [base] * whole) if whole else p.apply(p.SQRT, base)
    return power if exponent > 0 else p.over(p.const(1, Kind.REAL), power)
