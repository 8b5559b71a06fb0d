"""What a step has required of each of its iterations, as later steps may rely on it.

After a step has required `ids[i] < R` for each `i in N`, `prove` can use that in a later loop over
`N`, unless that loop may run in the same launch.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from . import primitives as p
from .algebra import same
from .analysis import chained, is_dense
from .expr import Expr, substitute
from .step import Step


@dataclass(frozen=True)
class Requirement:
    """If `when` holds, so does `condition`, for each value of `each`."""

    when: Expr
    condition: Expr
    each: Expr

    def within(self, levels: Iterable[Expr], known: Iterable[Expr]) -> Iterator[Expr]:
        """What it says in these loops, where the `known` conditions hold."""
        facts = {part.plain for test in known for part in p.conjuncts(test)}
        if self.when is not p.TRUE and facts.isdisjoint(o.plain for o in chained(self.when, p.OR)):
            return
        for level in levels:
            if is_dense(level) and same(level.stop, self.each.stop):
                options = chained(substitute(self.condition, {self.each.name: level}), p.OR)
                left = [option for option in options if p.negation(option.plain) not in facts]
                if len(left) == 1:
                    yield left[0]


def requirements(step: Step) -> Iterator[Requirement]:
    if len(step.levels) != 1 or not is_dense(step.levels[0]) or "compute" not in step.functions:
        return
    case = step.functions["compute"].cases[0]
    if case.when:  # its checks do not run in every iteration
        return
    for check in case.checks:
        if check.op is p.GUARD and check.args[0] is p.TRUE and not check.has_loop:
            yield Requirement(step.when, check.args[1], step.levels[0])
