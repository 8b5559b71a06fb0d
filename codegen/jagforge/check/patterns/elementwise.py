"""`map` and `scatter`: one computed element for each iteration."""

from __future__ import annotations

from ... import expr as ex
from ...diagnostics import Mistake
from ...expr import Expr
from ...model import Branch, Function, Step
from .. import access, fields
from .. import arithmetic as ar
from ..expressions import expression
from ..scope import Scope
from ..step import StepReader


def read_map(step: StepReader) -> Step:
    loop = step.dense_loops()
    compute = step.function([loop.var], step.written_values(loop.count))
    counts = [nested.count for nested in step.nest]
    for tensor in step.writes:
        if len(tensor.shape) == len(counts) and not all(map(ex.same, tensor.shape, counts)):
            text = f"the loops are not in the order of the sizes of '{tensor.name}'"
            raise Mistake(step.entry["for"].location, text, "turns fill a result row by row")
    return step.finish("map", {"compute": compute}, sizes={"count": loop.count})


def read_scatter(step: StepReader) -> Step:
    loop, node = step.dense_loops(), step.entry["at"]
    written, text = step.written_values(loop.count), fields.scalar(node).text
    labels: list[tuple[ar.Piece, ...]] = []

    def values(scope: Scope) -> dict[str, Expr]:
        at = expression(scope, node, *ex.INTEGERS)
        labels.append(access.label(step.op, at, text))
        reason = ("there are ", loop.count, " places")
        return {"at": access.index_into(step.op, at, text, loop.count, *reason), **written(scope)}

    def repeat(label: tuple[ar.Piece, ...], branch: Branch) -> Branch:
        at = branch.values["at"]
        words = (" is ", at, " like an earlier entry, but each place must be named once")
        failure = ex.substitute(ar.check(ex.FALSE, *label, *words), step.counters)
        return Branch(branch.when, (failure,), {})

    compute = step.function([loop.var], values)
    repeated = Function(compute.params, tuple(map(repeat, labels, compute.branches)))
    functions = {"compute": compute, "report_repeat": repeated}
    return step.finish("scatter", functions, sizes={"count": loop.count})
