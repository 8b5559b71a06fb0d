"""Turns expression graphs into statements, for C++ and Python alike.

A guard becomes an `if` that fails, and a value that is needed twice gets a name. What remains in
each statement is an expression that cannot fail.
"""

from __future__ import annotations

from collections import ChainMap, Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from ..ir import primitives as p
from ..ir.analysis import always_holds, stem
from ..ir.expr import Expr, Kind, node, walk
from ..ir.step import Case
from ..ir.traverse import exprs_in


@dataclass(frozen=True)
class Define:
    name: str
    value: Expr
    mutable: bool = False


@dataclass(frozen=True)
class Assign:
    name: str
    value: Expr


@dataclass(frozen=True)
class If:
    condition: Expr
    then: tuple[Line, ...]
    otherwise: tuple[Line, ...] = ()
    likely: bool = False  # an earlier case is taken to be the more usual


@dataclass(frozen=True)
class Repeat:
    counter: str
    start: Expr
    stop: Expr
    body: tuple[Line, ...]


@dataclass(frozen=True)
class Fail:
    name: str  # what generated code calls it
    message: str
    values: tuple[Expr, ...]


@dataclass(frozen=True)
class Answer:
    values: Mapping[str, Expr]


Line = Define | Assign | If | Repeat | Fail | Answer

_PROBLEMS = {p.BELOW: "out_of_range", p.FITS: "too_narrow", p.NOT: "overflows", p.GE: "too_low"}


def _needs_statements(expr: Expr) -> bool:
    return expr.can_fail or expr.has_loop


def _is_small(expr: Expr) -> bool:
    return not expr.op.costly and expr.weight <= 10


class Block:
    """The statements of one scope. `known` has what each value is called there."""

    def __init__(self, uses: Counter[Expr], names: Counter[str], known: ChainMap[Expr, Expr]):
        self.uses = uses
        self.names = names
        self.known = known
        self.lines: list[Line] = []

    @classmethod
    def of(cls, roots: Iterable[Expr], known: Mapping[Expr, Expr] | None = None) -> Block:
        roots = list(roots)
        uses = Counter(arg for expr in walk(*roots) for arg in expr.operands) + Counter(roots)
        taken = Counter({name: 1 for root in roots for name in root.names})
        return cls(uses, taken, ChainMap({**(known or {})}))

    def nested(self, holds: Expr = p.TRUE) -> Block:
        return Block(self.uses, self.names, self.known.new_child({holds: p.TRUE}))

    def unused(self, name: str) -> str:
        self.names[name] += 1
        return f"{name.rstrip('_')}_{self.names[name]}_" if self.names[name] > 1 else name

    def define(self, value: Expr, name: str, mutable: bool = False) -> Expr:
        name = self.unused(name)
        self.lines.append(Define(name, value, mutable))
        return p.name(name, value.kind)

    def value(self, expr: Expr) -> Expr:
        if expr not in self.known:
            self.known[expr] = self._lower(expr)
        return self.known[expr]

    def inline(self, expr: Expr) -> Expr:
        """An expression that needs no statements, written out where none can stand."""
        if expr in self.known:
            return self.known[expr]
        operands = tuple(map(self.inline, expr.operands))
        return operands[0] if expr.op is p.LET else _with_operands(expr, operands)

    def _lower(self, expr: Expr) -> Expr:
        if expr.op is p.GUARD:
            return self._guarded(expr, *expr.args)
        if expr.op is p.LET:
            self.uses[expr.args[0]] = 1
            value = self.value(expr.args[0])
            self.known[expr.args[0]] = self.define(value, expr.name) if value.operands else value
            return self.known[expr.args[0]]
        if expr.op is p.FOLD:
            return self._fold(*expr.args)
        if expr.op is p.REDUCE:
            return self._reduce(expr, *expr.args)
        lazy = expr.op.lazy
        value = self._choice(expr) if lazy else _with_operands(expr, map(self.value, expr.operands))
        if self.uses[expr] > 1 and not _is_small(value) and value.kind not in _HANDLES:
            return self.define(value, f"{stem(expr)}_{'at' if value.op is p.LOAD else value.op}_")
        return value

    def _guarded(self, guard: Expr, body: Expr, condition: Expr, *shown: Expr) -> Expr:
        if (failed := p.negation(self.value(condition))) is not p.FALSE:
            failure = self.nested()
            values = (failure.value(v) if _needs_statements(v) else self.inline(v) for v in shown)
            name = f"{stem(condition)}_{_PROBLEMS.get(condition.op, 'is_wrong')}_"
            fail = Fail(name, guard.value, tuple(values))
            self.lines.append(If(failed, (*failure.lines, fail)))
            self.known[condition] = p.TRUE
        return self.value(body)

    def _loop(self, var: Expr, *others: Expr) -> tuple[Block, str]:
        """The body of a loop, which knows nothing of an outer variable of the same name."""
        hidden = {var.name, *(other.name for other in others)}
        known = {e: value for e, value in self.known.items() if e.reads.isdisjoint(hidden)}
        counter = self.unused(var.name)
        return Block(
            self.uses, self.names, ChainMap({**known, var: p.name(counter, Kind.INT)})
        ), counter

    def _fold(self, first: Expr, body: Expr, accumulator: Expr, var: Expr) -> Expr:
        first, stop = self.value(first), self.value(var.stop)
        result = self.define(first, accumulator.name, mutable=True)
        inner, counter = self._loop(var, accumulator)
        inner.known[accumulator] = result
        last = Assign(result.name, inner.value(body))
        self.lines.append(Repeat(counter, p.ZERO, stop, (*inner.lines, last)))
        return result

    def _reduce(self, expr: Expr, term: Expr, var: Expr) -> Expr:
        """Of integers or bools: floats are reduced by the kernels that compute on rows."""
        start, stop = self.value(var.start), self.value(var.stop)
        inner, counter = self._loop(var)
        if expr.value is p.ALL:  # of checks, which hold if they pass
            inner.check(term)
            self.lines.append(Repeat(counter, start, stop, tuple(inner.lines)))
            return p.TRUE
        if expr.value is p.SUM:
            total = self.define(node(p.EXACT_SUM, Kind.SUM), "sum_", mutable=True)
            last = node(p.EXACT_SUM, Kind.SUM, total, inner.value(term))
            result = p.measure(p.SATURATED, total)
        else:
            total = result = self.define(expr.value.identity(expr.kind), f"{expr.value}_", True)
            last = node(_COMBINE[expr.value], expr.kind, total, inner.value(term))
        self.lines.append(Repeat(counter, start, stop, (*inner.lines, Assign(total.name, last))))
        return result

    def _choice(self, expr: Expr) -> Expr:
        test = self.value(expr.args[0])
        conditions = (expr.args[0], p.negation(expr.args[0]))[:: -1 if expr.op is p.OR else 1]
        arms = [self.nested(condition) for condition in conditions[: len(expr.args) - 1]]
        values = [
            arm.value(arg) if _needs_statements(arg) else arm.inline(arg)
            for arm, arg in zip(arms, expr.args[1:], strict=True)
        ]
        if not any(arm.lines for arm in arms):
            build = {p.IF: p.choice, p.AND: p.both, p.OR: p.either}[expr.op]
            return build(test, *values)  # type: ignore[no-any-return, operator]
        start, name = (p.blank(expr), "chosen_") if expr.op is p.IF else (test, "holds_")
        result = self.define(start, name, mutable=True)
        bodies = [(*a.lines, Assign(result.name, v)) for a, v in zip(arms, values, strict=True)]
        condition = {p.IF: test, p.AND: result, p.OR: p.negation(result)}[expr.op]
        self.lines.append(If(condition, bodies[0], bodies[1] if bodies[1:] else ()))
        return result

    def check(self, expr: Expr) -> None:
        """Evaluate for the guards alone."""
        if not expr.can_fail:
            return
        if expr.op is p.AND and always_holds(expr.args[0]):
            for part in expr.args:
                self.check(part)
        elif expr.op is p.OR or (expr.op is p.IF and not expr.args[2].can_fail):
            test, arm = self.value(expr.args[0]), self.nested()
            arm.check(expr.args[1])
            test = p.negation(test) if expr.op is p.OR else test
            self.lines += [If(test, tuple(arm.lines))] if arm.lines else []
        else:
            self.value(expr)

    def case(self, case: Case, when: tuple[Expr, ...]) -> None:
        """Conditions nest, so that what one computes is still at hand in the answer."""
        if when:
            test, inner = self.value(when[0]), self.nested(when[0])
            inner.case(case, when[1:])
            self.lines.append(If(test, tuple(inner.lines), likely=test.op is not p.MODE))
            return
        for check in case.checks:
            self.check(check)
        self.lines.append(Answer({key: self.value(value) for key, value in case.values.items()}))


_HANDLES = (Kind.TENSOR, Kind.TENSORS, Kind.INTS, Kind.SEARCHER)
_COMBINE = {p.GREATEST: p.MAX, p.LEAST: p.MIN, p.ANY: p.OR}


def _with_operands(expr: Expr, operands: Iterable[Expr]) -> Expr:
    """Facts are left behind here."""
    operands = tuple(operands)
    if expr.op in (p.ASSUME, p.CHECKED, p.PINNED, p.HOLDS, p.WRAP, p.DETACH):
        return operands[0]
    return expr.with_args((*operands, *expr.args[len(operands) :]))


def lines_of_check(value: Expr) -> tuple[Line, ...]:
    block = Block.of([value])
    block.check(value)
    return tuple(block.lines)


def lines_of_cases(
    cases: tuple[Case, ...], known: Mapping[Expr, Expr] | None = None
) -> tuple[Line, ...]:
    block = Block.of((e for c in cases for e in (*c.when, *c.checks, *c.values.values())), known)
    for case in cases:
        block.case(case, case.when)
    return tuple(block.lines)


def failures(lines: Iterable[Line]) -> list[Fail]:
    found = []
    for line in lines:
        if isinstance(line, Fail):
            found.append(line)
        elif isinstance(line, If):
            found += failures((*line.then, *line.otherwise))
        elif isinstance(line, Repeat):
            found += failures(line.body)
    return found


def exprs_of(lines: Iterable[Line]) -> list[Expr]:
    return exprs_in(tuple(lines))
