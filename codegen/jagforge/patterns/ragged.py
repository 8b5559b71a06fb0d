"""`segment_map` and `segment_reduce`: expressions over the elements of each segment."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import reduce
from typing import TYPE_CHECKING, Any

from ..diagnostics import Mistake
from ..frontend import arithmetic as ar
from ..frontend import fields
from ..frontend.expressions import expression
from ..frontend.scope import Scope
from ..ir import primitives as p
from ..ir.expr import SCALARS, Expr, Kind, substituter, walk
from ..ir.step import Call, Function, Launch, Operand, Reduction, Sink, Step, braces
from ..ir.tensor import Tensor
from ..ir.traverse import mapped
from ..nodes import Mapping
from . import Pattern

if TYPE_CHECKING:
    from ..derive.backward import Backward
    from ..frontend.step import StepReader
    from ..reference.steps import StepRun

OPERATIONS = {"sum": p.SUM, "min": p.LEAST, "max": p.GREATEST}


@dataclass(frozen=True)
class _Ragged(Sink):
    starts: Tensor
    elements: Expr

    positioned = True

    def operands(self, step: Step) -> tuple[Operand, ...]:
        starts = Call("jf::starts_in", (self.starts.ref,))
        ragged = braces(starts, step.levels[0].stop, self.elements)
        return (Operand("const jf::Ragged&", "ragged", ragged),)


@dataclass(frozen=True)
class SegmentMap(_Ragged):
    schedule = "segment_map"

    def interpret(self, run: StepRun) -> None:
        run.store(run.compute_all())

    def launch(self, step: Step) -> Launch:
        """Iterations past a segment's end may be computed if they can neither fail nor read."""
        reads = (e for e in walk(*step.body) if e.op in p.READS)
        harmless = not any(e.can_fail or e.has_loop for e in step.body)
        harmless &= all(step.levels[1].name not in read.reads for read in reads)
        return Launch("jf::segment_map", self.operands(step), traits={"may_overrun": harmless})

    def adjoint(self, step: Step, back: Backward) -> None:
        back.through_writes(step.levels[1])


@dataclass(frozen=True)
class SegmentReduce(_Ragged):
    """`compute` gives an element's terms, and `finish` a segment's values from their reductions."""

    own_reductions: tuple[Reduction, ...]

    schedule, rounds = "segment_reduce", True

    @property
    def reductions(self) -> tuple[Reduction, ...]:
        return self.own_reductions

    def interpret(self, run: StepRun) -> None:
        compute, finish, results = run.function("compute"), run.function("finish"), []
        for (segment,) in run.iterations(run.step.levels[:1]):
            terms = [compute(segment, *i) for i in run.iterations(run.step.levels[1:])]
            reduced = (_reduced(r, [term[r.key] for term in terms]) for r in self.reductions)
            results.append(finish(segment, *reduced))
        run.store(results)

    def launch(self, step: Step) -> Launch:
        return Launch("jf::segment_reduce", self.operands(step))

    def adjoint(self, step: Step, back: Backward) -> None:
        (segment, element), compute = step.levels, step.functions["compute"]
        reduced = {
            r.name: p.reduce(OPERATIONS[r.operation], compute.value(r.key), element)
            for r in self.reductions
        }
        finish = mapped(step.functions["finish"], substituter(reduced))
        back.through_writes(segment, finish, [segment])


def _reduced(reduction: Reduction, terms: list[Any]) -> Any:
    reducer, (low, high) = OPERATIONS[reduction.operation], Kind.INT.limits
    total = reduce(reducer.combine, terms, reducer.identity(reduction.kind).value)
    return total if reduction.kind is Kind.FLOAT else min(max(total, low), high)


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
