"""Reads `segment_map` and `segment_reduce`: expressions over the elements of each segment."""

from __future__ import annotations

from dataclasses import replace

from ...diagnostics import Mistake
from ...ir import arithmetic as ar
from ...ir import primitives as p
from ...ir.expr import SCALARS, Expr, Kind
from ...ir.sinks import SegmentMap, SegmentReduce
from ...ir.step import Function, Reduction
from ...ir.tensor import Tensor
from ...nodes import Mapping
from ..expressions import expression
from ..scope import Scope
from ..step import Pattern, StepReader

OPERATIONS = ("sum", "min", "max")


def _loops(step: StepReader) -> tuple[Expr, Tensor]:
    nodes = step.loop_nodes(2)
    if len(nodes) != 2:
        hint = "write them as [b in B, 'i in N, lengths[b] at a time']"
        raise Mistake(step.entry["for"].location, "this pattern takes 2 loops", hint)
    return step.ragged_loop(nodes[1], step.loop(nodes[0]))


def _read_map(step: StepReader) -> None:
    elements, starts = _loops(step)
    step.add(SegmentMap(starts, elements), compute=step.function(step.written_values(elements)))


def _read_reduce(step: StepReader) -> None:
    elements, starts = _loops(step)
    entries = [(how, *entry) for how in OPERATIONS for entry in step.entry.entries(how)]
    if not entries or not isinstance(step.entry["write"], Mapping):
        hint = "name what is reduced under 'sum', 'min' or 'max', and use it under 'write'"
        raise Mistake(step.entry.location, "the step reduces nothing", hint)
    reductions: dict[str, Reduction] = {}
    for _, key, _ in entries:
        if [other.text for _, other, _ in entries].count(step.scope.fresh(key)) > 1:
            raise Mistake(key.location, f"the name '{key.text}' is already in use")

    def terms(scope: Scope) -> dict[str, Expr]:
        found = {}
        for how, key, body in entries:
            value = ar.counted(expression(scope, body, *SCALARS))
            kind = Kind.FLOAT if value.kind in (Kind.FLOAT, Kind.REAL) else Kind.INT
            reduction = reductions.setdefault(key.text, Reduction(key.text, how, kind))
            if reduction.kind is not kind:
                raise Mistake(body.location, "this is a float in one case, an integer in another")
            found[reduction.key] = ar.convert(value, kind, key.text)
        return found

    compute, segment = step.function(terms), step.levels[0]
    reduced = {r.name: p.name(r.name, r.kind) for r in reductions.values()}
    summed = (r.name for r in reductions.values() if (r.operation, r.kind) == ("sum", Kind.INT))
    usable = reduced | {name: ar.within_64_bits(reduced[name], name) for name in summed}
    outer = step.host.kernel().inside(segment)
    written = step.written_values(segment.stop)(replace(outer, loops={**outer.loops, **usable}))
    finish = Function.of((segment, *reduced.values()), **written)
    sink = SegmentReduce(starts, elements, tuple(reductions.values()))
    step.add(sink, compute=compute, finish=finish)


PATTERNS = {
    "segment_map": Pattern(_read_map, ("total", "write")),
    "segment_reduce": Pattern(_read_reduce, (*OPERATIONS, "write")),
}
