"""Prefix sums of lengths, which turn them into segments. No YAML names this pattern."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import accumulate
from typing import TYPE_CHECKING

from .. import dtypes
from ..diagnostics import Location
from ..frontend import access
from ..frontend import arithmetic as ar
from ..frontend.scope import Draft
from ..ir import primitives as p
from ..ir.expr import INT_MAX, Expr
from ..ir.step import Function, Launch, Sink, Step, size_operand, tensor_operand
from ..ir.tensor import Contents, Role, Tensor

if TYPE_CHECKING:
    from ..reference.steps import StepRun

TOTAL = p.size_named("total_")


@dataclass(frozen=True)
class Scan(Sink):
    """Fills `starts` with where each `length` begins, and then their sum."""

    starts: Tensor

    schedule, passes = "scan", "sums of shares, then starts"
    flat = carries = True
    tiled = ("compute",)

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return (self.starts,)

    def interpret(self, run: StepRun) -> None:
        lengths = [values["length"] for values in run.compute_all()]
        run.total(lengths)
        run.buffer(self.starts).assign([0, *accumulate(lengths)])

    def launch(self, step: Step) -> Launch:
        count = size_operand("count", step.levels[0].stop)
        return Launch("jf::scan", (count, tensor_operand("starts", self.starts)))


@dataclass(frozen=True)
class Lengths:
    segment: Expr  # the loop variable
    value: Expr
    text: str


@dataclass(frozen=True)
class Limit:
    """What lengths must add up to, or at most. It binds only if `when`."""

    value: Expr
    text: str
    exact: bool
    when: Expr = p.TRUE


def check_total(subject: str, limit: Limit | None) -> Function:
    """The function that judges a sum of lengths. Kernels saturate the sum at the largest int64."""
    fits = p.test(p.LT, TOTAL, p.const(INT_MAX))
    checks = [ar.check(fits, f"the sum of {subject} overflows 64 bits")]
    if limit is not None:
        holds = p.test(p.EQ if limit.exact else p.LE, TOTAL, limit.value)
        but = f", but {limit.text} is " + "only " * (not limit.exact)
        words = (f"the sum of {subject} is ", TOTAL, but, limit.value)
        checks.append(ar.check(p.either(p.negation(limit.when), holds), *words))
    return Function.of((TOTAL,), *checks)


def starts_of(op: Draft, name: str, segment: Expr, when: Expr, limit: Expr | None) -> Tensor:
    op.tensors[name] = Tensor(
        name, (dtypes.INT64,), (p.add(segment.stop, 1),), Role.TEMPORARY, when
    )
    op.contents[name] = Contents(low=0, ascending=True, from_zero=True, limit=limit)
    return op.tensors[name]


def step(
    op: Draft, title: str, at: Location, starts: Tensor, lengths: Lengths, limit: Limit | None
) -> Step:
    levels, length = (lengths.segment,), access.non_negative(op, lengths.value, lengths.text)
    if limit and limit.exact and limit.when is p.TRUE:
        op.contents[starts.name] = replace(op.contents[starts.name], total=limit.value)
    functions = {
        "compute": Function.of(levels, length=length),
        "check_total": check_total(lengths.text, limit),
    }
    return Step(title, at, Scan(starts), levels, functions, when=starts.when, proves=(starts.name,))
