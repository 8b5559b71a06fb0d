"""Reads `scatter`: one computed element for each iteration, at the place that it names."""

from __future__ import annotations

from ...ir import access
from ...ir import arithmetic as ar
from ...ir import primitives as p
from ...ir.expr import INTEGERS, Expr
from ...ir.sinks import Scatter
from ...ir.step import Case, Function
from .. import fields
from ..expressions import expression
from ..scope import Scope
from ..step import Pattern, StepReader


def _read(step: StepReader) -> None:
    count, place = step.dense_loops(), step.entry["at"]
    written, text = step.written_values(count), fields.scalar(place).text
    labels: list[tuple[ar.Piece, ...]] = []

    def values(scope: Scope) -> dict[str, Expr]:
        at = expression(scope, place, *INTEGERS)
        labels.append(access.label(step.op, at, text))
        inside = access.index_into(step.op, at, text, count, "there are ", count, " places")
        return {"at": inside, **written(scope)}

    def repeat(label: tuple[ar.Piece, ...], case: Case) -> Case:
        rule = " like an earlier entry, but each place must be named once"
        return Case(case.when, (ar.check(p.FALSE, *label, " is ", case.values["at"], rule),), {})

    compute = step.function(values)
    repeated = Function(compute.params, tuple(map(repeat, labels, compute.cases)))
    step.add(Scatter(), compute=compute, report_repeat=repeated)


PATTERNS = {"scatter": Pattern(_read, ("at", "write"))}
