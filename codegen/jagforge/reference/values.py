"""Evaluates expressions on plain Python numbers, by the table of primitives."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from operator import itemgetter
from typing import Any
from weakref import WeakKeyDictionary

from ..ir import primitives as p
from ..ir.analysis import checks_of
from ..ir.expr import INT_MAX, INT_MIN, INTEGERS, SCALARS, Expr, Kind, walk
from ..ir.printer import shown
from ..ir.verifier import Invalid

Names = dict[Any, Any]
Memo = dict[Expr, Any]  # the values of one iteration
Evaluator = Callable[[Names, Memo], Any]

# Keys of `Names` that no name can have.
LOOPS = "the values of the loops in this step"
SPEND = "pay for so many iterations"


class Refusal(RuntimeError):
    """A failed check, in the words of the kernels."""

    def __init__(self, text: str, guard: Expr | None = None, names: Names | None = None) -> None:
        super().__init__(text)
        self.guard = guard
        self.names = dict(names or {})


def _guarded(expr: Expr, body: Evaluator, holds: Evaluator, *values: Evaluator) -> Evaluator:
    message = expr.value

    def run(names: Names, memo: Memo) -> Any:
        if not holds(names, memo):
            raise Refusal(message.format(*(int(v(names, memo)) for v in values)), expr, names)
        return body(names, memo)

    return run


def _iterations(names: Names, memo: Memo, start: Evaluator, stop: Evaluator) -> range:
    span = range(start(names, memo), stop(names, memo))
    if SPEND in names:
        names[SPEND](span.stop - span.start)
    return span


def _folded(
    expr: Expr, start: Evaluator, stop: Evaluator, first: Evaluator, body: Evaluator
) -> Evaluator:
    accumulator, variable = (var.name for var in expr.args[2:])

    def run(names: Names, memo: Memo) -> Any:
        inner = {**names, accumulator: first(names, memo)}
        for inner[variable] in _iterations(names, memo, start, stop):
            inner[accumulator] = body(inner, {})
        return inner[accumulator]

    return run


def _reduced(
    expr: Expr, start: Evaluator, stop: Evaluator, term: Evaluator, checks: Evaluator
) -> Evaluator:
    combine, identity = expr.value.combine, expr.value.identity(expr.kind).value
    name = expr.args[1].name

    def run(names: Names, memo: Memo) -> Any:
        checks(names, memo)
        total, inner = identity, dict(names)
        for inner[name] in _iterations(names, memo, start, stop):
            total = combine(total, term(inner, {}))
        return min(max(total, INT_MIN), INT_MAX) if expr.kind is Kind.INT else total

    return run


def _once_in_a_step(loop: Expr, run: Evaluator) -> Evaluator:
    """However many iterations of other loops need it."""
    inside = list(walk(loop))
    free = sorted({e.name for e in inside if e.op.variable and e.kind in SCALARS} & loop.reads)
    hoisted = {(e.op, e.value) for e in inside if e.op in (p.HOISTED, p.MODE)}
    keys = [*free, *hoisted]
    place = itemgetter(*keys) if keys else lambda _: None

    def once(names: Names, memo: Memo) -> Any:
        known, key = names.get(LOOPS, {}), (loop, place(names))
        if key not in known:
            known[key] = run(names, memo)
        return known[key]

    return once


def _remembered(expr: Expr, run: Evaluator) -> Evaluator:
    def remembering(names: Names, memo: Memo) -> Any:
        if expr not in memo:
            memo[expr] = run(names, memo)
        return memo[expr]

    return remembering


def _applied(expr: Expr, args: list[Evaluator]) -> Evaluator:
    operation = expr.op.meaning(expr) if expr.op.meaning else expr.op.value
    assert operation is not None
    match args:  # the common counts are spelled out, as the general form is much slower
        case [a]:
            return lambda names, memo: operation(a(names, memo))
        case [a, b] if expr.operands[1].op is p.CONST:
            constant = expr.operands[1].value
            return lambda names, memo: operation(a(names, memo), constant)
        case [a, b] if expr.operands[1].op.variable:
            name = expr.operands[1].value
            return lambda names, memo: operation(a(names, memo), names[name])
        case [a, b]:
            return lambda names, memo: operation(a(names, memo), b(names, memo))
        case [a, b, c] if expr.op is p.AT:
            return lambda names, memo: a(names, memo) * b(names, memo) + c(names, memo)
    return lambda names, memo: operation(*[arg(names, memo) for arg in args])


class Evaluators:
    """`wrap` may watch or change the value of each node."""

    def __init__(self, wrap: Callable[[Expr, Evaluator], Evaluator] = lambda _, run: run) -> None:
        self._wrap = wrap
        self._built: WeakKeyDictionary[Expr, Evaluator] = WeakKeyDictionary()

    def __call__(self, root: Expr) -> Evaluator:
        if known := self._built.get(root):
            return known
        for expr in walk(root):
            if expr not in self._built:
                run = self._build(expr)
                run = self._wrap(expr, _once_in_a_step(expr, run) if expr.op.binds else run)
                shared = expr.weight > 40 or (expr.op in (p.GUARD, p.LET) and expr.weight > 8)
                self._built[expr] = _remembered(expr, run) if shared else run
        return self._built[root]

    def _build(self, expr: Expr) -> Evaluator:
        op, value, args = expr.op, expr.value, [self._built[arg] for arg in expr.operands]
        if op is p.CONST:
            return lambda names, memo: value
        if op.variable:
            return lambda names, memo: names[value]
        if op in (p.HOISTED, p.MODE):
            return lambda names, memo: names[op, value]
        if op is p.GUARD:
            return _guarded(expr, *args)
        if op is p.FOLD:
            return _folded(expr, *args)
        if op is p.REDUCE:
            term, var = expr.args
            start, stop, each = args
            return _reduced(
                expr, start, stop, each, self(checks_of(term) if var.column else p.TRUE)
            )
        if op.transparent:
            return args[0]
        if op.lazy:
            test, a, b = args[0], args[1], args[-1]
            if op is p.IF:
                return lambda names, memo: a(names, memo) if test(names, memo) else b(names, memo)
            if op is p.AND:
                return lambda names, memo: test(names, memo) and a(names, memo)
            return lambda names, memo: test(names, memo) or a(names, memo)
        return _applied(expr, args)


def _audited(expr: Expr, run: Evaluator) -> Evaluator:
    """Asserts every range and fact that the graph claims, as it is met."""
    if expr.kind not in INTEGERS and expr.op is not p.UNWRAP:
        return run
    claim = expr.args[1] if expr.op in (p.ASSUME, p.CHECKED) else p.TRUE
    holds = PLAIN(p.test(p.GIVEN, expr.args[1]) if expr.op is p.UNWRAP else claim)
    ceilings = [(PLAIN(e), more) for e, more in (expr.op.ceilings or (lambda _: ()))(expr)]

    def audited(names: Names, memo: Memo) -> Any:
        value = run(names, memo)
        if value is None and expr.op is p.NAME:  # an optional argument that is absent
            return None
        if expr.kind in INTEGERS and not expr.low <= value <= expr.high:
            raise Invalid(f"{shown(expr)} is {value}, not within {expr.low} to {expr.high}")
        if not holds(names, {}) or (
            expr.kind in INTEGERS and any(value > c(names, {}) + more for c, more in ceilings)
        ):
            raise Invalid(f"what is claimed of {shown(expr)} does not hold")
        return value

    return audited


PLAIN, AUDITING = Evaluators(), Evaluators(_audited)


def evaluate(expr: Expr, names: Names) -> Any:
    return PLAIN(expr)(names, {})


def evaluate_shape(extents: Iterable[Expr], names: Names) -> list[int]:
    values = (evaluate(extent, names) for extent in extents)
    return [size for value in values for size in (value if isinstance(value, list) else [value])]
