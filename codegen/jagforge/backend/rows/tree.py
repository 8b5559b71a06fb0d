"""A step's stores as one expression, so that one analysis covers its loops and its values."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce

from ...ir import primitives as p
from ...ir.analysis import can_speculate, for_any
from ...ir.expr import Expr, Kind, Primitive, node, rewriter
from ...ir.sinks import Store
from ...ir.step import Step

BLOCK = Primitive("block")  # its operands, one after the other
EACH = Primitive("each", binds=1)  # (body, variable)
STORE = Primitive("store")  # (tensor, position, value)
WHEN = Primitive("when", lazy=True)  # (condition, body)
STRUCTURE = (BLOCK, EACH, STORE, WHEN)


def block(*parts: Expr) -> Expr:
    return node(BLOCK, Kind.BOOL, *parts)


def each(var: Expr, body: Expr) -> Expr:
    return node(EACH, Kind.BOOL, body, var)


def is_loop_variable(expr: Expr) -> bool:
    return expr.op in (p.INDEX, p.COLUMN)


def is_trivial(expr: Expr) -> bool:
    if expr.op.transparent or expr.op in (p.CONVERT, p.GIVEN, p.NOT):
        return not expr.anchored and is_trivial(expr.args[0])
    return not expr.operands


def is_function(expr: Expr) -> bool:
    return expr.op is p.POW or expr.op in p.FUNCTIONS.values()


@dataclass(frozen=True)
class Write:
    levels: tuple[Expr, ...]  # its column comes last
    when: Expr
    store: Expr


def nest(writes: Sequence[Write], known: Expr = p.TRUE) -> Expr:
    """Writes that have a level in common share its loop. `known` holds already."""
    groups: dict[object, list[Write]] = {}
    for write in writes:
        # Testing for each target within a row would cost more than going along it twice.
        shares = write.levels and write.levels[0].op is p.INDEX
        groups.setdefault(write.levels[0] if shares else (write.levels, write.when), []).append(
            write
        )
    parts = []
    for group in groups.values():
        conditions = dict.fromkeys(write.when for write in group)
        wanted = p.TRUE if p.TRUE in conditions else p.either(*conditions)
        if levels := group[0].levels:
            inner = [Write(write.levels[1:], write.when, write.store) for write in group]
            part = each(levels[0], nest(inner, wanted))
        else:
            part = block(*(write.store for write in group))
        parts.append(part if wanted in (p.TRUE, known) else node(WHEN, Kind.BOOL, wanted, part))
    return block(*parts)


def stores_in(part: Expr) -> Iterable[Expr]:
    """Of a body that has no loop and no condition."""
    return [part] if part.op is STORE else [s for inner in part.args for s in stores_in(inner)]


class Simplifier:
    """Drops what only earlier stages need, and makes the operations cheaper that can be."""

    def __init__(self) -> None:
        self.labels: dict[Expr, str] = {}  # the names that the YAML has for values
        self.apply = rewriter(self._rule)

    def _rule(self, expr: Expr) -> Expr:
        if expr.op is p.LET:
            self.labels.setdefault(expr.args[0], expr.name)
        if expr.op is p.INDEX:
            for end, word in zip(expr.args, ("start", "stop"), strict=True):
                self.labels.setdefault(end, f"{expr.name.rstrip('_')}_{word}_")
        if expr.op in (p.LET, p.ASSUME, p.DETACH, p.WRAP):
            return expr.args[0]
        if expr.op is p.POW and expr.kind is Kind.REAL and expr.args[1].op is p.CONST:
            return _power(expr.args[0], expr.args[1].value) or expr
        if expr.op in (p.DIV, p.MOD):
            return _by_invariant(expr)
        if expr.op is p.REDUCE and expr.value is p.ANY:
            return for_any(expr.args[1], expr.args[0])
        return expr


def write_of(store: Store, step: Step, simplify: Simplifier) -> Write:
    column = [store.place.column] if store.place.column else []
    levels = tuple(map(simplify.apply, (*store.levels[1:], *column)))
    unknown = (test for test in p.conjuncts(store.when) if test not in p.conjuncts(step.when))
    line = node(STORE, Kind.BOOL, store.target.ref, store.place, store.value)
    return Write(levels, simplify.apply(p.both(*unknown)), simplify.apply(line))


def _power(base: Expr, exponent: float) -> Expr | None:
    if abs(exponent) not in (0.5, 1, 2, 3, 4):
        return None
    whole = int(abs(exponent))
    power = reduce(p.mul, [base] * whole) if whole else p.apply(p.SQRT, base)
    return power if exponent > 0 else p.over(p.const(1, Kind.REAL), power)


def _by_invariant(division: Expr) -> Expr:
    number, divisor = division.args
    prepared = divisor.op is p.NAME and divisor.kind is Kind.INT and can_speculate(divisor)
    if prepared and number.op is not p.NAME and min(number.low, divisor.low) >= 0:
        return division.with_args([number, node(p.DIVIDER, Kind.DIVIDER, divisor)])
    return division
