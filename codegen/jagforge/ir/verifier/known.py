"""Proves a condition from the guards that have passed and the facts that are stated.

Where `table[ids[pick[i]]]` is read, its index has been evaluated, so each guard inside it has
passed. `established` collects them: `pick[i]` is below the size of `ids`, and `ids[pick[i]]` below
that of `table`. `Known` then answers whether a goal follows. A guard counts only for what its
condition says, so the first of the two proves nothing about the read of `table`.

The answer is good only where the premises hold, unlike that of `simplify.holds`. The passes never
use this prover, so that it checks their proofs and does not repeat them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache

from .. import primitives as p
from ..algebra import at_most, difference, same
from ..analysis import all_once, always_holds, with_arms
from ..expr import Expr, Kind, walk_with_facts
from ..paths import Order, adds_up, meaning_of
from ..simplify import holds

_LONGEST_CHAIN = 2  # of known orders, as in a <= x and x <= b
_MOST_SPLITS = 10  # into the two arms of a choice


@lru_cache(maxsize=1 << 14)
def established(expr: Expr) -> Expr:
    """What holds once the expression has been evaluated without an error."""
    if expr.op in (p.GUARD, p.CHECKED, p.ASSUME):
        return all_once(*map(established, expr.args[:2]), expr.args[1])
    if expr.op is p.UNWRAP:
        return all_once(established(expr.args[0]), p.test(p.GIVEN, expr.args[1]))
    if expr.op.lazy and not (expr.op is p.AND and always_holds(expr.args[0])):
        a, b = with_arms(expr, established, p.TRUE)
        return all_once(established(expr.args[0]), a if a is b else p.choice(expr.args[0], a, b))
    if expr.op.binds:  # its body may never run
        return established(expr.args[-1])
    return all_once(*map(established, expr.args if expr.op.variable else expr.operands))


def in_range(var: Expr) -> Expr:
    return p.both(p.test(p.LE, var.start, var), p.test(p.LT, var, var.stop))


class Known:
    """The premises, and all that `outer` knows. Nothing is worked out until a goal needs it."""

    def __init__(self, *premises: Expr, outer: Known | None = None) -> None:
        self._premises, self._outer = premises, outer
        self._decided: dict[Expr, Expr] = {}

    def given(self, *conditions: Expr) -> Known:
        return _extended(self, *(test for test in conditions if test is not p.TRUE))

    def after(self, *evaluated: Expr) -> Known:
        return self.given(*map(established, evaluated))

    def proves(self, goal: Expr, splits: int = _MOST_SPLITS) -> bool:
        if holds(goal) or self._tests.outcome(goal) or self._tests.contradict:
            return True
        goal = self.decided(goal)
        wanted = meaning_of(goal)
        if holds(goal) or (wanted and all(self._in_order(*order) for order in wanted)):
            return True
        if splits == 0 or (test := next(_choices(goal), None)) is None:
            return False
        return all(self.given(case).proves(goal, splits - 1) for case in (test, p.negation(test)))

    def decided(self, expr: Expr) -> Expr:
        """With each choice whose condition is known replaced by the arm that is taken."""
        if not _has_choice(expr):
            return expr
        if expr not in self._decided:
            outcome = self._tests.outcome(expr.args[0]) if expr.op is p.IF else None
            if outcome is None:
                self._decided[expr] = expr.with_args(map(self.decided, expr.args))
            else:
                self._decided[expr] = self.decided(expr.args[1 if outcome else 2])
        return self._decided[expr]

    @cached_property
    def _tests(self) -> _Tests:
        return (self._outer._tests if self._outer else _Tests()).with_also(self._premises)

    def _in_order(self, a: Expr, b: Expr, margin: int, links: int = _LONGEST_CHAIN) -> bool:
        """Whether `a + margin <= b`."""
        if at_most(a, b, margin) or adds_up((a, b, margin), dense=True):
            return True
        if b.op is p.MIN and all(self._in_order(a, arm, margin, links) for arm in b.args):
            return True
        if a.op is p.MUL and a.args[1].low >= 0 >= margin:  # rows of one width
            for rows in walk_with_facts(a.args[0], b):
                fits = rows.kind is Kind.INT and same(p.mul(rows, a.args[1]), b)
                if fits and self._in_order(a.args[0], rows, 0, links):
                    return True
        names = a.names | b.names
        related = (test for test in self._tests.comparisons if links and test.names & names)
        varying, constant = difference(b, a)
        rest: list[Order] = []  # any one of which is enough
        for x, y, more in (order for test in related for order in meaning_of(self.decided(test))):
            if (room := difference(y, x))[0] == varying and constant - room[1] + more >= margin:
                return True
            if same(a, x):
                rest.append((y, b, margin - more))
            if same(b, y):
                rest.append((a, x, margin - more))
        return any(self._in_order(*order, links - 1) for order in rest)


NOTHING = Known()


@lru_cache(maxsize=1 << 13)
def _extended(known: Known, *conditions: Expr) -> Known:
    """Cached, so that what is worked out after one pass serves again after the next."""
    return Known(*conditions, outer=known) if conditions else known


@dataclass
class _Tests:
    """Premises, broken up into single tests. Once one side of an alternative is known to be false,
    the other becomes a premise."""

    outcomes: dict[Expr, bool] = field(default_factory=dict)  # by their plain forms
    comparisons: tuple[Expr, ...] = ()
    alternatives: tuple[tuple[Expr, Expr], ...] = ()  # of each pair, one holds
    contradict: bool = False  # so the place is never reached

    def with_also(self, premises: Sequence[Expr]) -> _Tests:
        new = replace(self, outcomes=dict(self.outcomes))
        while premises:
            for premise in premises:
                new._add(premise.stripped)
            taken = {
                pair: pair[side]
                for pair in new.alternatives
                for side in (0, 1)
                if new.outcome(pair[1 - side]) is False
            }
            new.alternatives = tuple(pair for pair in new.alternatives if pair not in taken)
            premises = list(taken.values())
        return new

    def outcome(self, test: Expr) -> bool | None:
        test = test.plain
        if test.op is p.CONST:
            return bool(test.value)
        if test.op is p.NOT:
            opposite = self.outcome(test.args[0])
            return None if opposite is None else not opposite
        if test.op in (p.AND, p.OR) and test not in self.outcomes:
            deciding, found = test.op is p.OR, [*map(self.outcome, test.args)]
            if deciding in found:
                return deciding
            return None if None in found else not deciding
        return self.outcomes.get(test)

    def _add(self, test: Expr) -> None:
        if (outcome := self.outcome(test)) is not None:
            self.contradict |= not outcome
        elif test.op is p.AND:
            for part in test.args:
                self._add(part.stripped)
        elif test.op is p.NOT and (inner := test.args[0].stripped).op in (p.AND, p.OR):
            self._add(p.test(p.OR if inner.op is p.AND else p.AND, *map(p.negation, inner.args)))
        else:
            self.outcomes |= {test.plain: True, p.negation(test.plain): False}
            if test.op is p.IF:
                first, a, b = test.args
                self.alternatives += ((p.both(first, a), p.both(p.negation(first), b)),)
            elif test.op is p.OR:
                self.alternatives += ((test.args[0], test.args[1]),)
            else:
                self.comparisons += (test,)


@lru_cache(maxsize=1 << 14)
def _has_choice(expr: Expr) -> bool:
    """Choices in a loop do not count: a variable of the premises may mean another value there."""
    return not expr.op.binds and (expr.op is p.IF or any(map(_has_choice, expr.args)))


def _choices(expr: Expr) -> Iterator[Expr]:
    """The conditions that decide what a comparison computes with: those of a size first."""
    for operand in (arg.stripped for arg in reversed(expr.args)):
        if operand.op is p.IF:
            yield operand.args[0]
        elif operand.op in (p.ADD, p.SUB, p.MUL, p.MIN, p.MAX):
            yield from _choices(operand)


@dataclass(frozen=True)
class Goal:
    """A comparison of integers that must follow from what is `known`, for `subject` to be safe."""

    subject: str
    comparison: Expr
    known: Known
