"""Turns expression graphs into statements, for C++ and Python alike.

A guard becomes an `if` that fails, and a value that is needed twice gets a name. What remains in
each statement is an expression that cannot fail.
"""

from __future__ import annotations

from collections import ChainMap, Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from .. import expr as ex
from ..expr import Expr, Kind
from ..model import Branch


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
    count: Expr
    body: tuple[Line, ...]


@dataclass(frozen=True)
class Fail:
    message: str
    values: tuple[Expr, ...]


@dataclass(frozen=True)
class Answer:
    values: Mapping[str, Expr]


Line = Define | Assign | If | Repeat | Fail | Answer

_COSTLY = ("load", "load_unsigned", "search", "div", "mod", "muldiv", "sum", "if")


def stem(expr: Expr) -> str:
    """A name for a value that has none in the YAML, from the first named thing in it."""
    if expr.op in ("name", "let", "lifted"):
        return str(expr.value).rstrip("_")
    operand = expr.args[1] if expr.op == "if" else expr.args[0] if expr.args else None
    return stem(operand) if operand else "value"


class _Block:
    def __init__(self, uses: Counter[Expr], names: Counter[str], known: ChainMap[Expr, Expr]):
        self.uses = uses
        self.names = names
        self.known = known
        self.lines: list[Line] = []

    def nested(self, holds: Expr = ex.TRUE) -> _Block:
        return _Block(self.uses, self.names, self.known.new_child({holds: ex.TRUE}))

    def unused(self, name: str) -> str:
        self.names[name] += 1
        return f"{name.rstrip('_')}_{self.names[name]}_" if self.names[name] > 1 else name

    def define(self, value: Expr, name: str, mutable: bool = False) -> Expr:
        name = self.unused(name)
        self.lines.append(Define(name, value, mutable))
        return ex.alike(value, "name", value=name)

    def value(self, expr: Expr) -> Expr:
        if expr not in self.known:
            self.known[expr] = self._lower(expr)
        return self.known[expr]

    def inline(self, expr: Expr) -> Expr:
        """An expression that cannot fail, written out where no statement can stand."""
        if expr in self.known:
            return self.known[expr]
        args = tuple(map(self.inline, expr.args))
        return args[0] if expr.op == "let" else expr.with_args(args)

    def _lower(self, expr: Expr) -> Expr:
        if expr.op == "guard":
            body, condition, *values = expr.args
            if (failed := ex.negation(self.value(condition))) is not ex.FALSE:
                failure = self.nested()
                shown = tuple(failure.value(v) if v.can_fail else self.inline(v) for v in values)
                self.lines.append(If(failed, (*failure.lines, Fail(expr.value, shown))))
                self.known[condition] = ex.TRUE
            return self.value(body)
        if expr.op == "let":
            self.uses[expr.args[0]] = 1
            value = self.value(expr.args[0])
            self.known[expr.args[0]] = self.define(value, expr.value) if value.args else value
            return self.known[expr.args[0]]
        if expr.op == "fold":
            return self._fold(*expr.args)
        lazy = expr.op in ("if", "and", "or")
        value = self._choice(expr) if lazy else expr.with_args(map(self.value, expr.args))
        large = value.op in _COSTLY or value.weight > 10
        if self.uses[expr] > 1 and large and value.kind not in (Kind.TENSOR, Kind.SEARCHER):
            return self.define(value, f"{stem(expr)}_{'at' if value.op == 'load' else value.op}_")
        return value

    def _fold(self, start: Expr, count: Expr, body: Expr, value: Expr, index: Expr) -> Expr:
        first, turns = self.value(start), self.value(count)
        result = ex.name(self.define(first, value.value, mutable=True).value, value.kind)
        inner, counter = self.nested(), self.unused(index.value)
        inner.known[value], inner.known[index] = result, ex.alike(index, "name", value=counter)
        last = Assign(result.value, inner.value(body))
        self.lines.append(Repeat(counter, turns, (*inner.lines, last)))
        return result

    def _choice(self, expr: Expr) -> Expr:
        test = self.value(expr.args[0])
        conditions = (expr.args[0], ex.negation(expr.args[0]))[:: -1 if expr.op == "or" else 1]
        arms = [self.nested(condition) for condition in conditions[: len(expr.args) - 1]]
        values = [
            arm.value(arg) if arg.can_fail else arm.inline(arg)
            for arm, arg in zip(arms, expr.args[1:], strict=True)
        ]
        if not any(arm.lines for arm in arms):
            return expr.with_args((test, *values))
        start, name = (ex.alike(expr, "blank"), "chosen_") if expr.op == "if" else (test, "holds_")
        result = self.define(start, name, mutable=True)
        bodies = [(*a.lines, Assign(result.value, v)) for a, v in zip(arms, values, strict=True)]
        condition = {"if": test, "and": result, "or": ex.negation(result)}[expr.op]
        self.lines.append(If(condition, bodies[0], bodies[1] if bodies[1:] else ()))
        return result

    def check(self, expr: Expr) -> None:
        """Evaluate for the guards alone."""
        if not expr.can_fail:
            return
        if expr.op == "if" and not expr.args[2].can_fail:
            test, arm = self.value(expr.args[0]), self.nested()
            arm.check(expr.args[1])
            self.lines += [If(test, tuple(arm.lines))] if arm.lines else []
        else:
            self.value(expr)

    def branch(self, branch: Branch, when: tuple[Expr, ...]) -> None:
        """Conditions nest, so that what one computes is still at hand in the answer."""
        if when:
            test, inner = self.value(when[0]), self.nested(when[0])
            inner.branch(branch, when[1:])
            self.lines.append(If(test, tuple(inner.lines), likely=test.op != "mode"))
            return
        for check in branch.checks:
            self.check(check)
        self.lines.append(Answer({key: self.value(value) for key, value in branch.values.items()}))


def _block(roots: Iterable[Expr]) -> _Block:
    roots = list(roots)
    uses = Counter(arg for expr in ex.walk(*roots) for arg in expr.args) + Counter(roots)
    taken = Counter({name: 1 for root in roots for name in root.names})
    return _Block(uses, taken, ChainMap())


def lines_of_check(value: Expr) -> tuple[Line, ...]:
    block = _block([value])
    block.check(value)
    return tuple(block.lines)


def lines_of_branches(branches: tuple[Branch, ...]) -> tuple[Line, ...]:
    block = _block(e for b in branches for e in (*b.when, *b.checks, *b.values.values()))
    for branch in branches:
        block.branch(branch, branch.when)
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
