"""Gives filters kernels of their own, which keep one bit for each row.

A filter is a copy of runs in which each run is the iteration's own row or nothing, such as
`from: i` with `length: 1 if keep[i] else 0`. One pass tests each row and sets a bit, its *mark*. A
scan counts the marks before each word of 64, and a last pass copies the marked rows.

A neighbouring step that counts the kept rows of each segment then reads those counts, and makes no
pass over the rows.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from ..ir import access
from ..ir import primitives as p
from ..ir.access import View
from ..ir.algebra import at_most
from ..ir.analysis import segment_of
from ..ir.builder import Builder
from ..ir.common_steps import new_starts, scan, summing_within
from ..ir.expr import Expr, rewriter, substitute, substituter
from ..ir.graph import Op, Statement, Total, reads
from ..ir.sinks import WORD, CopyMarked, Elements, Mark, Measure, MoveRuns, SegmentReduce, Stores
from ..ir.step import Function, Step
from ..ir.tensor import Tensor
from ..ir.traverse import mapped


@dataclass(frozen=True)
class _Filter:
    builder: Builder
    mark: Step
    scan: Step

    @property
    def marks(self) -> Tensor:
        return self.mark.sink.outputs[0]

    @property
    def starts(self) -> Tensor:
        return self.scan.sink.outputs[0]

    def before(self, row: Expr) -> Expr:
        """How many rows before this one are marked. It may be the one after the last."""
        word = p.measure(p.DIV, row, p.const(WORD))
        word = p.assume(word, p.test(p.BELOW, word, self.marks.shape[0]))
        earlier, bits = (
            access.element(self.builder, tensor, word) for tensor in (self.starts, self.marks)
        )
        return p.add(earlier, p.measure(p.ONES, bits, p.measure(p.MOD, row, p.const(WORD))))

    def count(self, term: Expr, var: Expr) -> Expr | None:
        """The sum of the term over a segment, if that is the number of its marked rows."""
        (row,), length = self.mark.levels, self.mark.functions["compute"].value("length")
        if term.can_fail or not segment_of(var) or not at_most(var.stop, row.stop):
            return None
        if var.start.low < 0 or term.plain is not substitute(length, {row.name: var}).plain:
            return None
        return p.let("marked", p.sub(self.before(var.stop), self.before(var.start)))

    def _in_place_of_sum(self, expr: Expr) -> Expr:
        is_sum = expr.op is p.REDUCE and expr.value is p.SUM
        return (is_sum and self.count(*expr.args)) or expr

    def counting(self, step: Statement) -> Step | None:
        """The step with its counts taken from the marks, if it has any."""
        if not isinstance(step, Step):
            return None
        if isinstance(step.sink, Stores):
            sink = mapped(step.sink, rewriter(self._in_place_of_sum))
            changed = replace(step, sink=sink)
            return changed if self.marks.name in reads(changed) else None
        if not isinstance(step.sink, SegmentReduce):
            return None
        (segment, element), compute = step.levels, step.functions["compute"]
        counts = {
            r.name: count
            for r in step.sink.reductions
            if r.operation == "sum" and (count := self.count(compute.value(r.key), element))
        }
        if len(counts) < len(step.sink.reductions) or any(e.can_fail for e in compute.exprs):
            return None
        finish = Function((segment,), mapped(step.functions["finish"].cases, substituter(counts)))
        return replace(step, sink=Elements(), levels=(segment,), functions={"compute": finish})


def _copy_of(step: Step, later: list[Statement]) -> MoveRuns | None:
    """The copy that uses the runs which this step measures, if the two make a filter."""
    sink = step.sink
    if not isinstance(sink, Measure) or sink.pads or sink.in_order_within:
        return None
    if step.when is not p.TRUE or step.levels[1:]:
        return None
    for case in step.functions["compute"].cases:
        if case.values["from"].stripped is not step.levels[0] or case.values["length"].high > 1:
            return None
    users = [s.sink for s in later if isinstance(s, Step) and sink.runs.name in reads(s)]
    copy = users[0] if len(users) == 1 else None
    return copy if isinstance(copy, MoveRuns) and copy.gathers else None


def _filter_of(builder: Builder, measure: Step, copy: MoveRuns) -> _Filter:
    (row,), compute = measure.levels, measure.functions["compute"]
    sources = (View.generic(move.source).merged(copy.merged) for move in copy.copies)
    if all(at_most(row.stop, source.shape[0]) for source in sources):  # so each row is there
        compute = compute.without(["from"])
    word = p.index("word_", p.add(p.measure(p.DIV, row.stop, p.const(WORD)), 1))
    marks = builder.temporary("marks_", word.stop, p.TRUE)
    starts = new_starts(builder, builder.unused("marks_starts_"), word.stop, p.TRUE, row.stop)
    ones = Function.of(
        (word,), length=p.measure(p.ONES, access.element(builder, marks, word), p.const(WORD))
    )
    title = f"{measure.title}: count"
    counts = scan(title, measure.location, starts, ones, measure.functions["check_total"])
    mark = replace(measure, sink=Mark(marks), functions={"compute": compute})
    return _Filter(builder, mark, summing_within(counts, row.stop))


def _can_precede(found: _Filter, step: Step) -> bool:
    """Whether marking and counting can move before the step, with no value or error changed."""
    limited = sum(check.can_fail for check in found.scan.functions["check_total"].exprs) > 1
    needs = any(tensor.name in reads(found.mark) for tensor in step.outputs)
    return not (limited or needs or any(e.can_fail for e in found.mark.body))


def mark_filters(op: Op) -> Op:
    builder, pending = Builder.of(op), list(op.program)
    while pending:
        step = pending.pop(0)
        if not isinstance(step, Step) or not (copy := _copy_of(step, pending)):
            builder.program.append(step)
            continue
        found = _filter_of(builder, step, copy)
        earlier = found.counting(builder.program[-1]) if builder.program else None
        if earlier and isinstance(pending[0], Total) and _can_precede(found, earlier):
            pending.insert(
                1, builder.program.pop()
            )  # the Total reads the latest scan, so it goes first
        builder.program += [found.mark, found.scan]
        marked = CopyMarked(copy.copies, found.marks, found.starts, copy.rows, merged=copy.merged)
        for at, later in enumerate(pending):
            if isinstance(later, Total) and later.source is copy.runs:
                pending[at] = replace(later, source=found.starts.ref)
            elif isinstance(later, Step) and later.sink is copy:
                pending[at] = replace(later, sink=marked)
            else:
                pending[at] = found.counting(later) or later
    return builder.finish(op)
