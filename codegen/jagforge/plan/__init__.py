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


@dataclass(frozen=True)
class FunctionPlan:
    name: str
    params: tuple[str, ...]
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
        return CheckPlan(linear.lines_of_check(statement.value), statement.each)
    return statement


def _plan_step(op: Op, step: Step, number: int) -> StepPlan:
    lifted, chosen = lift(step, op.tensors), axes(op, step)
    functions = tuple(
        FunctionPlan(name, tuple(p.value for p in f.params), linear.lines_of_branches(f.branches))
        for name, f in lifted.functions.items()
    )
    group = step.group.value if step.group else "group_"
    lift_lines = linear.lines_of_branches((Branch((), (), lifted.values),))
    local = {group, *(name for function in functions for name in function.params)}
    local.update(axis.argument for axis in chosen if not axis.dtypes)
    roots = [expr for function in step.functions.values() for expr in function.exprs]
    used = ex.walk(*roots, *(tensor.ref for tensor in step.writes))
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
        {key: value.kind for key, value in step.functions["compute"].branches[0].values.items()},
        functions,
        classify is not None and any(located & expr.names for expr in classify.exprs),
        tuple(map(_plan_host, step.total.allocations if step.total else ())),
    )
