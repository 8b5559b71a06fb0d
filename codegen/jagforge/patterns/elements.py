"""One computed element for each iteration: in order, or at the place that it names."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..frontend import access, fields
from ..frontend import arithmetic as ar
from ..frontend.expressions import expression
from ..frontend.scope import Scope
from ..ir import primitives as p
from ..ir.expr import INTEGERS, Expr
from ..ir.step import Case, Function, Launch, Sink, Step, size_operand
from . import Pattern

if TYPE_CHECKING:
    from ..derive.backward import Backward
    from ..frontend.step import StepReader
    from ..reference.steps import StepRun


@dataclass(frozen=True)
class Elements(Sink):
    """Iteration `i` writes element `i`. With nothing to write, the step only checks."""

    schedule = "map"
    flat = carries = True
    tiled = ("compute",)

    def interpret(self, run: StepRun) -> None:
        run.store(run.compute_all())

    def launch(self, step: Step) -> Launch:
        return Launch("jf::map", (size_operand("count", step.levels[0].stop),))

    def adjoint(self, step: Step, back: Backward) -> None:
        back.through_writes(p.at(step.levels, [level.stop for level in step.levels]))


@dataclass(frozen=True)
class Scatter(Sink):
    """Each iteration writes the element `at`, and no two name the same."""

    schedule, passes = "scatter", "claim the places, write, verify"
    flat = lists_writes = True
    tiled = ("compute",)

    def interpret(self, run: StepRun) -> None:
        placed = {}
        for iteration, values in zip(run.iterations(), run.compute_all(), strict=True):
            if values["at"] in placed:
                run.function("report_repeat")(*iteration)
            placed[values["at"]] = values
        run.store([placed[at] for at in range(len(placed))])

    def launch(self, step: Step) -> Launch:
        return Launch("jf::scatter", (size_operand("count", step.levels[0].stop),))

    def adjoint(self, step: Step, back: Backward) -> None:
        back.through_writes(step.functions["compute"].value("at"))


def _read_scatter(step: StepReader) -> None:
    count, place = step.dense_loops(), step.entry["at"]
    written, text = step.written_values(count), fields.scalar(place).text
    labels: list[tuple[ar.Piece, ...]] = []

    def values(scope: Scope) -> dict[str, Expr]:
        at = expression(scope, place, *INTEGERS)
        labels.append(access.label(step.op, at, text))
        inside = access.index_into(step.op, at, text, count, "there are ", count, " places")
        return {"at": inside, **written(scope)}

    def repeat(label: tuple[ar.Piece, ...], case: Case) -> Case:
        words = (
            " is ",
            case.values["at"],
            " like an earlier entry, but each place must be named once",
        )
        return Case(case.when, (ar.check(p.FALSE, *label, *words),), {})

    compute = step.function(values)
    repeated = Function(compute.params, tuple(map(repeat, labels, compute.cases)))
    step.add(Scatter(), compute=compute, report_repeat=repeated)


PATTERNS = {"scatter": Pattern(_read_scatter, ("at", "write"))}
