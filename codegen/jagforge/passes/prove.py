"""Removes the guards that ranges, facts or an earlier check show to be needless."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from ..ir import primitives as p
from ..ir.expr import Expr, Kind
from ..ir.graph import Check, Op, Statement
from ..ir.paths import orders
from ..ir.requirements import Requirement, requirements
from ..ir.simplify import given_that, simplifier, surely_run
from ..ir.sinks import Elements
from ..ir.step import Case, Function, Step
from ..ir.traverse import mapped
from .carry import may_be_distrusted


def prove(op: Op, *, portable: bool = False) -> Op:
    """`portable` is for `derive`, which copies steps into a backward op. A step then keeps the
    guards that only an earlier step makes needless, because that op may leave the earlier step out,
    or may run it as a rider at the same time."""
    passed: set[Expr] = set()
    simplify = simplifier(passed)
    program: list[Statement] = []
    required: list[Requirement] = []
    not_empty: list[Expr] = []  # as `R > 0`, which proves `table[min(i, R - 1)]`
    for original in op.program:
        statement = mapped(original, simplify)
        if portable and isinstance(original, Step) and may_be_distrusted(op, original):
            statement = original
        elif isinstance(statement, Step):
            statement = mapped(statement, partial(given_that, p.both(*not_empty), True))
            # On a GPU, an earlier check may run at the same time as a step that carries it.
            trusted = [] if portable or statement.sink.carries else required
            old = statement.functions
            functions = {name: _reachable(statement, old[name], trusted) for name in old}
            statement = replace(statement, functions=functions, trusts=bool(trusted and functions))
            if isinstance(statement.sink, Elements):
                required += requirements(statement)
        elif isinstance(statement, Check) and not statement.value.can_fail:
            continue
        elif isinstance(statement, Check) and statement.each is None:
            guards = [*surely_run(statement.value)]
            passed.update(guards, (g.args[1] for g in guards if not g.args[1].can_fail))
            not_empty += (test for g in guards for test in _positive_sizes(g.args[1]))
            simplify = simplifier(passed)  # the old one remembers these guards as they were
        program.append(statement)
    return replace(op, program=tuple(program))


def _positive_sizes(condition: Expr) -> Iterator[Expr]:
    for least, size, margin in orders(condition, True):
        if size.op is p.NAME and size.kind is Kind.INT and least.low + margin > size.low == 0:
            yield p.test(p.GT, size, p.ZERO)


def _reachable(step: Step, function: Function, required: list[Requirement]) -> Function:
    """Its cases up to the first that always applies, with the checks that can fail."""
    cases = []
    skipped: list[Expr] = []
    for case in function.cases:
        tests = [*((test, False) for test in skipped), (p.both(*case.when), True)]
        skipped.append(tests[-1][0])
        levels, known = [v for v in step.levels if v in function.params], (step.when, *case.when)
        facts = [fact for earlier in required for fact in earlier.within(levels, known)]
        if facts:
            tests.append((p.both(*case.when, *facts), True))
        for test, holds in tests:
            own = mapped(replace(case, when=()), partial(given_that, test, holds))
            case = replace(own, when=case.when)
        when, checks = p.conjuncts(p.both(*case.when)), tuple(c for c in case.checks if c.can_fail)
        if when != (p.FALSE,):
            cases.append(Case(when, checks, case.values))
        if not when:
            break
    return replace(function, cases=tuple(cases))
