"""Removes the guards that ranges, facts or an earlier check on the host show to be needless."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from ..ir import primitives as p
from ..ir.expr import Expr
from ..ir.graph import Check, Op, Statement
from ..ir.simplify import given_that, simplifier, surely_run
from ..ir.step import Case, Function, Step
from ..ir.traverse import mapped


def prove(op: Op) -> Op:
    passed: set[Expr] = set()
    simplify = simplifier(passed)
    program: list[Statement] = []
    for original in op.program:
        statement = mapped(original, simplify)
        if isinstance(statement, Step):
            functions = {name: _reachable(f) for name, f in statement.functions.items()}
            statement = replace(statement, functions=functions)
        elif isinstance(statement, Check) and not statement.value.can_fail:
            continue
        elif isinstance(statement, Check) and statement.each is None:
            guards = [*surely_run(statement.value)]
            passed.update(guards, (g.args[1] for g in guards if not g.args[1].can_fail))
            simplify = simplifier(passed)  # the old one remembers these guards as they were
        program.append(statement)
    return replace(op, program=tuple(program))


def _reachable(function: Function) -> Function:
    """Its cases up to the first that always applies, with the checks that can fail."""
    cases = []
    skipped: list[Expr] = []
    for case in function.cases:
        tests = [*((test, False) for test in skipped), (p.both(*case.when), True)]
        skipped.append(tests[-1][0])
        for test, holds in tests:
            own = mapped(replace(case, when=()), partial(given_that, test, holds))
            case = replace(own, when=case.when)
        when, checks = p.conjuncts(p.both(*case.when)), tuple(c for c in case.checks if c.can_fail)
        if when != (p.FALSE,):
            cases.append(Case(when, checks, case.values))
        if not when:
            break
    return replace(function, cases=tuple(cases))
