"""Runs a step that only checks inside the launch of a later step, on a device where launches cost.

An op that checks its offsets and then scans some lengths needs two launches on CUDA. After this
pass it needs one: the check is a *rider* in the kernel of the scan, its *carrier*.

The riders' iterations count as coming before the carrier's, so a call reports the same error. They
run at the same time, though, so neither the carrier nor a later rider may rely on what they prove.
`distrust` sees to that before guards are removed, and `carry_checks` moves them afterwards.

A rider stays in the program too. It runs by itself on the CPU, and whenever the carrier is skipped,
is much smaller, or would not be reached.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..ir import arithmetic as ar
from ..ir import primitives as p
from ..ir.analysis import checks_of, passed, root_name
from ..ir.builder import Builder
from ..ir.expr import Expr, Kind, rewriter, substituter, walk, walk_with_facts
from ..ir.graph import Bind, Check, Op, Statement, Total, reads
from ..ir.paths import ORDERS
from ..ir.simplify import simplified
from ..ir.sinks import Elements
from ..ir.step import Case, Function, Step
from ..ir.traverse import mapped

# A rider may have `_TIMES` as many iterations as its carrier, and `_SPARE` more.
_SPARE, _TIMES = 2048, 4
_MOST = 1 << 40  # the carrier's count is capped at this, so that the product cannot overflow


def _only_checks(step: Statement) -> bool:
    return isinstance(step, Step) and isinstance(step.sink, Elements) and not step.writes


def _can_carry(step: Statement) -> bool:
    return isinstance(step, Step) and step.sink.carries and not step.trusts


def _passes(check: Expr) -> Expr | None:
    """Whether a check on the host would pass. None if that takes a loop."""
    if not check.can_fail:
        return p.TRUE
    if check.op is p.GUARD:
        return None if check.args[1].has_loop else passed(check.args[1])
    if check.op not in (p.AND, p.IF) or check.has_loop:
        return None
    parts = [part for arm in check.args[-2:] if (part := _passes(arm))]
    return p.both(*parts) if check.op is p.AND else p.choice(passed(check.args[0]), *parts)


def _lets_through(statement: Statement) -> Expr | None:
    """The condition under which a statement neither launches nor fails, so that an earlier check
    can move past it. None if no such condition is known."""
    if isinstance(statement, Check):
        return None if statement.each else _passes(checks_of(statement.value))
    if isinstance(statement, Step):
        return None if statement.when is p.TRUE else p.negation(statement.when)
    return None if isinstance(statement, Total) else p.TRUE


def _groups(program: Sequence[Statement]) -> Iterator[tuple[list[int], int]]:
    """The places in the program of each series of riders, and of their carrier."""
    riders: list[int] = []
    for at, statement in enumerate((*program, Total("the end", p.ZERO))):
        if _only_checks(statement):
            riders.append(at)
        elif riders and _lets_through(statement) is None:
            carrier = at if _can_carry(statement) else riders.pop()  # or else the last check does
            if riders:
                yield riders, carrier
            riders = []


def _step_at(program: Sequence[Statement], at: int) -> Step:
    step = program[at]
    assert isinstance(step, Step)
    return step


def _facts_in(exprs: Sequence[Expr], tensors: set[str]) -> set[Expr]:
    return {e for e in walk_with_facts(*exprs) if e.op is p.HOLDS and root_name(e) in tensors}


def _without_facts(step: Step, tensors: set[str]) -> Step:
    """The step, with what it knew of these tensors forgotten, so that `prove` keeps its guards."""
    facts = _facts_in(step.body, tensors)
    users = (e for e in walk(*step.body) if e.op.binds or e.op is p.SEARCH)
    if not facts or _facts_in(list(users), tensors):  # loops and searches need checked data
        return step

    def rule(e: Expr) -> Expr:
        if e.op is p.ASSUME and any(part.op is p.LOAD for part in walk(e.args[1])):
            return ar.demand(e.args[0], e.args[1], "an earlier check has failed")
        return e.args[0] if e in facts else e

    return replace(step, functions=mapped(step.functions, rewriter(rule)))


def distrust(op: Op) -> Op:
    program = list(op.program)
    for riders, carrier in _groups(program):
        proven: set[str] = set()
        for at in (*riders, carrier):
            program[at] = _without_facts(_step_at(program, at), proven)
            proven.update(_step_at(program, at).proves)
    return replace(op, program=tuple(program))


def may_be_distrusted(op: Op, step: Step) -> bool:
    """Whether the step could come to carry a check whose facts it uses. Its guards must then stay
    until `distrust` has run."""
    checked = {name for other in op.steps if _only_checks(other) for name in other.proves}
    return step.sink.carries and bool(_facts_in(step.body, checked))


def _relies_on(step: Step, tensors: set[str]) -> bool:
    """Whether the step is safe only if the facts about these tensors hold.

    A value that is only compared is as safe without its facts, unless the comparison has taken the
    place of a guard, as in `x[i] if i < ends[b] else 0`.
    """
    facts, everything = _facts_in(step.body, tensors), list(walk_with_facts(*step.body))
    loads = {e for e in everything if e.op is p.LOAD and e.args[0] in facts}
    harmless = () if any(e.op is p.CHECKED for e in everything) else ORDERS
    users = (e for e in everything if e not in loads and e.op not in harmless)
    uses = [step.body, *(e.args for e in users)]
    return step.trusts or any(not (facts | loads).isdisjoint(used) for used in uses)


def _names_first(program: Sequence[Statement]) -> list[Statement]:
    """Moves each `Bind` up past the steps that it does not need. The host decides before a rider
    whether it rides, and that decision may need those names."""
    moved: list[Statement] = []
    for statement in program:
        at = len(moved)
        while isinstance(statement, Bind) and at and isinstance(step := moved[at - 1], Step):
            if not reads(statement).isdisjoint(tensor.name for tensor in step.outputs):
                break
            at -= 1
        moved.insert(at, statement)
    return moved


def carry_checks(op: Op) -> Op:
    builder, program = Builder.of(op), _names_first(op.program)
    decisions: dict[int, Bind] = {}
    for checks_at, carrier_at in _groups(program):
        carrier = _step_at(program, carrier_at)
        count = carrier.levels[0].stop
        room = p.add(p.mul(p.measure(p.MIN, count, p.const(_MOST)), _TIMES), _SPARE)
        rides = p.both(p.CARRIES, carrier.when, p.test(p.GT, count, p.ZERO))
        later, riders = [carrier], list[tuple[Step, Expr]]()
        for at in reversed(range(checks_at[0], carrier_at)):
            if at not in checks_at:
                rides = p.both(_lets_through(program[at]) or p.FALSE, rides)
                continue
            rider = _step_at(program, at)
            fits = p.either(p.negation(rider.when), p.test(p.LE, rider.levels[0].stop, room))
            rides = p.both(rides, fits)
            between = program[at:carrier_at]
            unknown = {s.name for s in between if isinstance(s, Bind)}
            unknown |= {t.name for s in between if isinstance(s, Step) for t in s.outputs}
            if unknown & rides.reads or any(_relies_on(step, set(rider.proves)) for step in later):
                break
            flag = p.name(builder.unused("rides_"), Kind.BOOL)
            tests = (test for test in p.conjuncts(simplified(rides)) if test is not p.CARRIES)
            decisions[at] = Bind(flag.name, p.both(p.CARRIES, *tests), of_device=True)
            program[at] = replace(rider, when=p.both(p.negation(flag), rider.when))
            later.append(rider)
            riders.insert(0, (rider, p.both(flag, rider.when)))
        if riders:
            program[carrier_at] = _with_riders(carrier, riders)
    placed = (s for at, own in enumerate(program) for s in (decisions.get(at), own) if s)
    return replace(op, program=tuple(placed))


def _with_riders(carrier: Step, riders: Sequence[tuple[Step, Expr]]) -> Step:
    """The riders' iterations are laid end to end, as one loop of the function `validate`."""
    ends = [p.ZERO]
    for rider, runs in riders:
        count = p.choice(runs, rider.levels[0].stop, p.ZERO)
        ends.append(p.add(ends[-1], count) if ends[1:] else count)
    var, cases = p.index("check_", ends[-1]), []
    for (rider, runs), first, last in zip(riders, ends, ends[1:], strict=False):
        own = var if first is p.ZERO else p.sub(var, first)
        inside = p.checked_below(own, rider.levels[0].stop)
        renumbered = substituter({rider.levels[0].name: inside})
        function = mapped(rider.functions["compute"].cases, renumbered)
        in_range = () if last is ends[-1] else (p.test(p.LT, var, last),)
        is_running = p.checked(p.TRUE, runs)  # its reads may be safe only under its `when`
        cases += [Case((*in_range, *c.when), (is_running, *c.checks), {}) for c in function]
    carrier = carrier.with_functions(validate=Function((var,), tuple(cases)))
    unproven = _facts_in(carrier.body, {name for rider, _ in riders for name in rider.proves})
    forget = rewriter(lambda e: e.args[0] if e in unproven else e)
    return replace(carrier, functions=mapped(carrier.functions, forget))
