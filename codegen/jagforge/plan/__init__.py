"""Decides how a checked op is compiled: variants, lifted values, statements and messages."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from .. import expr as ex
from ..expr import Expr, Kind
from ..model import Branch, Check, Loop, Op, Statement, Step
from . import linear
from .lift import lift
from .linear import Fail, Line
from .variants import Axis, axes


@dataclass(frozen=True)
class CheckPlan:
    lines: tuple[Line, ...]
    each: Loop | None
    exprs: tuple[Expr, ...]  # all that it evaluates


@dataclass(frozen=True)
class FunctionPlan:
    name: str
    params: tuple[Expr, ...]
    lines: tuple[Line, ...]


@dataclass(frozen=True)
class StepPlan:
    step: Step
    number: int
    axes: tuple[Axis, ...]
    members: tuple[Expr, ...]  # the host's values that its kernels see
    lifted: Mapping[str, Expr]
    lift: FunctionPlan
    modes: tuple[int, ...]
    values: Mapping[str, Kind]
    functions: tuple[FunctionPlan, ...]
    classify_needs_segment: bool
    may_overrun: bool  # computing turns past a segment's end can neither fail nor read outside
    waiting: tuple[Planned, ...]  # what follows once the step has found its total


Planned = CheckPlan | StepPlan | Statement


@dataclass(frozen=True)
class OpPlan:
    op: Op
    program: tuple[Planned, ...]

    @property
    def steps(self) -> list[StepPlan]:
        return [item for item in self.program if isinstance(item, StepPlan)]

    @property
    def prepares_search(self) -> bool:
        return any(v.kind is Kind.SEARCHER for step in self.steps for v in step.lifted.values())

    @property
    def failures(self) -> Iterator[Fail]:
        waiting = (item for step in self.steps for item in step.waiting)
        for item in (*self.program, *waiting):
            if isinstance(item, CheckPlan):
                yield from linear.failures(item.lines)
            elif isinstance(item, StepPlan):
                for function in item.functions:
                    yield from linear.failures(function.lines)


def plan_op(op: Op) -> OpPlan:
    program: list[Planned] = []
    steps = 0
    for statement in op.program:
        if isinstance(statement, Step):
            steps += 1
            program.append(_plan_step(op, statement, steps))
        else:
            program.append(_plan_host(statement))
    return OpPlan(op, tuple(program))


def _plan_host(statement: Statement) -> Planned:
    if isinstance(statement, Check):
        exprs = (statement.value, *([statement.each.count] if statement.each else []))
        return CheckPlan(linear.lines_of_check(statement.value), statement.each, exprs)
    return statement


def _may_overrun(step: Step) -> bool:
    if step.pattern != "segment_map":
        return False
    turn = {param.value for param in step.functions["compute"].params[1:]}
    reads = (e for e in ex.walk(*step.exprs) if e.op in ("load", "load_unsigned", "item"))
    return not any(e.can_fail for e in step.exprs) and not any(turn & e.names for e in reads)


def _plan_step(op: Op, step: Step, number: int) -> StepPlan:
    lifted, chosen = lift(step, op.tensors), axes(op, step)
    functions = tuple(
        FunctionPlan(name, f.params, linear.lines_of_branches(f.branches))
        for name, f in lifted.functions.items()
    )
    group = step.group or ex.name("group_", Kind.INT)
    lift_lines = linear.lines_of_branches((Branch((), (), lifted.values),))
    local = {group.value, *(p.value for function in functions for p in function.params)}
    local |= ex.bound_names(*step.exprs)
    local.update(axis.argument for axis in chosen if not axis.dtypes)
    used = ex.walk(*step.exprs, *(tensor.ref for tensor in step.writes))
    members = {e.value: e for e in used if e.op == "name" and e.value not in local}
    classify = step.functions.get("classify")
    located = {classify.params[1].value, classify.params[3].value} if classify else set()
    return StepPlan(
        step,
        number,
        chosen,
        tuple(members.values()),
        lifted.values,
        FunctionPlan("lift", (group,), lift_lines),
        lifted.modes,
        {k: v.kind for f in step.functions.values() for k, v in f.branches[0].values.items()},
        functions,
        classify is not None and any(located & expr.names for expr in classify.exprs),
        _may_overrun(step),
        tuple(map(_plan_host, step.total.allocations if step.total else ())),
    )
