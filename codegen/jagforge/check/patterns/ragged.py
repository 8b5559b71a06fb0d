"""`segment_map` and `segment_reduce`: expressions over the elements of each segment."""

from __future__ import annotations

from dataclasses import replace

from ... import expr as ex
from ...diagnostics import Mistake
from ...expr import Expr, Kind
from ...model import Branch, Function, Loop, Reduction, Step, Tensor
from ...nodes import Mapping
from .. import arithmetic as ar
from .. import fields
from ..expressions import expression
from ..scope import Scope
from ..step import StepReader

OPERATIONS = ("sum", "min", "max")


def _loops(step: StepReader) -> tuple[Loop, Loop, Tensor, tuple[Expr, ...]]:
    nodes = step.loop_nodes(2)
    if len(nodes) != 2:
        hint = "write them as [b in B, 'i in N, lengths[b] at a time']"
        raise Mistake(step.entry["for"].location, "this pattern takes 2 loops", hint)
    segment = step.loop(nodes[0])
    element, starts = step.ragged_loop(nodes[1], segment)
    return segment, element, starts, (segment.var, element.var, step.position(element))


def read_map(step: StepReader) -> Step:
    segment, element, starts, params = _loops(step)
    return step.finish(
        "segment_map",
        {"compute": step.function(params, step.written_values(element.count))},
        sizes={"segments": segment.count, "elements": element.count},
        tensors={"starts": starts},
    )


def read_reduce(step: StepReader) -> Step:
    segment, element, starts, params = _loops(step)
    entries = [(how, *entry) for how in OPERATIONS for entry in fields.entries(step.entry.get(how))]
    if not entries or not isinstance(step.entry["write"], Mapping):
        hint = "name what is reduced under 'sum', 'min' or 'max', and use it under 'write'"
        raise Mistake(step.entry.location, "the step reduces nothing", hint)
    reductions: dict[str, Reduction] = {}
    for _, key, _ in entries:
        if [other.text for _, other, _ in entries].count(step.scope.fresh(key)) > 1:
            raise Mistake(key.location, f"the name '{key.text}' is already in use")

    def terms(scope: Scope) -> dict[str, Expr]:
        found = {}
        for how, key, node in entries:
            value = expression(scope, node, Kind.INT, Kind.UINT, Kind.FLOAT, Kind.BOOL)
            value = ar.choose(value, ex.ONE, ex.ZERO) if value.kind is Kind.BOOL else value
            kind = Kind.FLOAT if value.kind is Kind.FLOAT else Kind.INT
            if reductions.setdefault(key.text, Reduction(key.text, how, kind)).kind is not kind:
                raise Mistake(node.location, "this is a float in one case, an integer in another")
            found[f"{key.text}_term_"] = ar.convert(value, kind, key.text)
        return found

    compute = step.function(params, terms)
    reduced = {r.name: ex.name(r.name, r.kind) for r in reductions.values()}
    outer = step.host.kernel().inside(segment)
    usable = {r.name: _within_64_bits(r, reduced[r.name]) for r in reductions.values()}
    written = step.written_values(segment.count)(replace(outer, loops={**outer.loops, **usable}))
    finish = Function((segment.var, *reduced.values()), (Branch((), (), written),))
    return step.finish(
        "segment_reduce",
        {"compute": compute, "finish": finish},
        sizes={"segments": segment.count, "elements": element.count},
        tensors={"starts": starts},
        reductions=tuple(reductions.values()),
        rounds=True,
    )


def _within_64_bits(reduction: Reduction, value: Expr) -> Expr:
    """Kernels add integers in 128 bits, and saturate the result."""
    if (reduction.operation, reduction.kind) != ("sum", Kind.INT):
        return value
    inside = ex.both(*(ar.compare("ne", value, ex.const(end)) for end in Kind.INT.limits))
    return ar.demand(value, inside, f"the sum '{reduction.name}' overflows 64 bits")
