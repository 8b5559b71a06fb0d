"""The derivative of a fold, by the chain rule written out as a sum.

For `s = f(s, i)`, a change in iteration `i` reaches the result times the product of `df/ds` over
all later iterations. Two recurrences note the states and those products, so the cost is linear.
"""

from __future__ import annotations

from functools import partial, reduce

from ..ir import primitives as p
from ..ir.analysis import can_speculate
from ..ir.expr import Expr, Kind, substitute
from ..ir.loops import loop_variables
from ..ir.recurrences import reading
from ..ir.sinks import Recurrence, State
from ..ir.step import Step
from ..passes.history import History
from ..passes.recurrences import with_states_checked
from . import conditions as c
from .backward import Backward, safe_levels
from .reverse import Adjoint, Reverse


def unrolled(back: Backward, when: Expr, fold: Expr, live: c.Conditions) -> Expr:
    """A sum that has the fold's derivative, though not its value. It has a term for the first state
    and one for each iteration, each times the slopes of the later iterations."""
    first, body, state, var = fold.args
    tests = [*filter(c.is_exact, live)] if not can_speculate(fold) else []
    outer, rule = safe_levels(loop_variables(fold, *tests), tests, when)
    is_run = rule(p.both(*tests))
    stop = rule(var.stop) if can_speculate(var.stop) else p.choice(is_run, rule(var.stop), p.ZERO)
    time = p.index(back.builder.unused(f"{var.name}each_"), stop)
    over, one = (*outer, time), p.const(1.0)
    before, final = (reading("state", Kind.FLOAT, loops, None) for loops in (over, outer))

    def in_iteration(value: Expr) -> Expr:
        return substitute(
            rule(body), {var.name: p.checked(time, is_run) if tests else time, state.name: value}
        )

    def noted(title: str, own: State, reverse: bool, *wanted: Expr) -> list[Expr]:
        step = Step(title, back.step.location, Recurrence((), over, (own,), reverse), when=when)
        history = History(back.builder, step)
        loads = [*map(history.states, wanted)]
        for part in with_states_checked(back.builder, history.step):
            back.add(part)
        return loads

    start = p.choice(is_run, rule(first), one)
    step = State("state", start, p.choice(is_run, in_iteration(before), one), None)
    (value,) = noted("the states of a fold", step, False, before)
    iteration = in_iteration(value)
    slope = p.choice(is_run, _slope(back, when, iteration, value, tests), one)
    product = State("state", one, p.mul(before, slope), None)
    later, whole = noted("the slopes of a fold", product, True, before, final)
    total = p.add(p.mul(whole, first), p.reduce(p.SUM, p.mul(later, iteration), time))
    return substitute(total, {var.name: var for var in loop_variables(fold, *tests)})


def _slope(back: Backward, when: Expr, value: Expr, load: Expr, tests: list[Expr]) -> Expr:
    """The derivative of a number by one that it loads, in one iteration of all loops around it."""
    live = tuple(tests)
    reverse = Reverse(lambda leaf: leaf is load, partial(unrolled, back, when), fixed=value.names)
    reverse.send(value, Adjoint(p.const(1.0), live), ())
    found = [c.where(adjoint.needs, adjoint.value) for _, adjoint in reverse.leaves()]
    return reduce(p.add, found) if found else p.const(0.0)
