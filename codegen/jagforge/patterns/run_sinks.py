"""The sinks that measure runs of whole rows and move them, each with its adjoint."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from ..frontend import access
from ..frontend import arithmetic as ar
from ..frontend.access import View
from ..ir import primitives as p
from ..ir.algebra import same
from ..ir.analysis import jointly
from ..ir.expr import INT_MAX, Expr, Kind, node
from ..ir.step import (
    Call,
    Function,
    Launch,
    Move,
    Operand,
    Sink,
    Step,
    braces,
    size_operand,
    tensor_operand,
)
from ..ir.tensor import Tensor
from .run_forms import follow_each_other, whole_segments
from .scan import Limit, check_total

if TYPE_CHECKING:
    from ..derive.backward import Backward
    from ..reference.steps import StepRun

CHOSEN = "the chosen lengths"
UNBOUNDED = p.const(INT_MAX)


@dataclass(frozen=True)
class Measure(Sink):
    """Notes each iteration's run: `from`, `length` and, if it pads, how much is `copied`."""

    runs: Expr
    reach: Expr  # a bound on every start and every length
    pads: bool = False

    schedule, passes = "segments", "measure"
    flat = carries = True
    tiled = ("compute",)

    @property
    def defines(self) -> Expr:
        return self.runs

    def interpret(self, run: StepRun) -> None:
        runs = run.names[self.runs.name] = run.compute_all()
        run.total([one["length"] for one in runs])
        run.store(runs)

    def launch(self, step: Step) -> Launch:
        operands = (size_operand("count", step.levels[0].stop), size_operand("reach", self.reach))
        return Launch("jf::measure_segments" + "<true>" * self.pads, operands)


@dataclass(frozen=True)
class MeasureInOrder(Measure):
    """For `ReturnRuns`, into so many `rows`. No run may start before an earlier one ends."""

    rows: Expr = p.ZERO

    schedule = "segment_return"

    def interpret(self, run: StepRun) -> None:
        super().interpret(run)
        end = 0
        for iteration, one in zip(run.iterations(), run.names[self.runs.name], strict=True):
            if count := one.get("copied", one["length"]):
                if one["from"] < end:
                    run.function("report_disorder")(*iteration)
                end = one["from"] + count

    def launch(self, step: Step) -> Launch:
        operands = (*super().launch(step).operands, size_operand("rows", self.rows))
        return Launch("jf::measure_in_order" + "<true>" * self.pads, operands, ("report_disorder",))


@dataclass(frozen=True)
class _OfRuns(Sink):
    copies: tuple[Move, ...]

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return tuple(move.target for move in self.copies)

    @property
    def moves(self) -> tuple[Move, ...]:
        return self.copies

    def without(self, targets: Collection[Tensor]) -> Sink:
        return replace(self, copies=tuple(m for m in self.copies if m.target not in targets))


@dataclass(frozen=True)
class _Packing(_OfRuns):
    """Between measured runs of a loose tensor, and `rows` rows of a packed one that has them end
    to end. So many sizes of the loose tensor count its rows."""

    runs: Expr
    rows: Expr
    merged: int = 1

    def packing(self, packed: Tensor, loose: Tensor) -> Call:
        return Call("jf::move_rows", (packed.whole, self.rows, loose.rows(self.merged)))

    def buffers(self, run: StepRun, packed: Tensor, loose: Tensor) -> tuple[Any, Any]:
        rows = run.value(loose.rows(self.merged))
        return run.buffer(packed).as_rows(run.value(self.rows), rows), rows

    @property
    def measured(self) -> Operand:
        return Operand("const jf::Segments&", "runs", self.runs)


@dataclass(frozen=True)
class CopyRuns(_Packing):
    """If they are `in_order`, the YAML says that the runs follow each other in the source."""

    fill: Expr | None = None
    in_order: bool = False

    schedule, passes = "segment_copy", "copy"

    def interpret(self, run: StepRun) -> None:
        for move in (move for move in self.copies if run.buffer(move.target)):
            target, source = self.buffers(run, move.target, move.source)
            if self.fill is not None:
                target.fill(run.value(self.fill))
            at, into, out_of = 0, target.rows, source.rows
            for one in run.value(self.runs) if into.numel() else ():
                count = one.get("copied", one["length"])
                into[at : at + count] = out_of[one["from"] : one["from"] + count]
                at += one["length"]

    def launch(self, step: Step) -> Launch:
        moves = (self.packing(move.target, move.source) for move in self.copies)
        operands = (
            self.measured,
            Operand("std::initializer_list<jf::Move>", "moves", braces(*moves)),
            *([Operand("jf::Number", "fill", self.fill)] if self.fill else []),
        )
        return Launch("jf::copy_segments", operands)

    def adjoint(self, step: Step, back: Backward) -> None:
        measure = _measure_of(back, self.runs)
        by_rows: dict[Expr, list[Move]] = {}
        for move in back.reversed_moves(self.copies):
            rows = View.generic(move.target).merged(self.merged).shape[0]
            by_rows.setdefault(next((r for r in by_rows if same(r, rows)), rows), []).append(move)
        for rows, moves in by_rows.items():
            form = _Unpacking((), self.runs, self.rows, self.merged)
            limit = Limit(self.rows, f"the room in {moves[0].source.name}", exact=True)
            _unpack(back, _for_moves(back, measure, moves, limit), form, moves, rows, self.in_order)


@dataclass(frozen=True)
class _Unpacking(_Packing):
    """Its one move goes from the packed tensor to the loose one, whose other rows are zeros. If it
    `repeats`, the packed tensor has one row for all of each run."""

    repeats: bool = False

    def pairs(self, run: StepRun) -> Iterator[tuple[int, int]]:
        """Each loose row with its packed row."""
        at = 0
        for number, one in enumerate(run.value(self.runs)):
            for k in range(one.get("copied", one["length"])):
                yield self.first_row(run, one["from"]) + k, number if self.repeats else at + k
            at += one["length"]

    def first_row(self, run: StepRun, start: int) -> int:
        return start

    def interpret(self, run: StepRun) -> None:
        source, target = self.buffers(run, self.copies[0].source, self.copies[0].target)
        if target.tensor.numel() and (pairs := list(self.pairs(run))):
            loose, packed = map(list, zip(*pairs, strict=True))
            if self.rounds:
                target.sum_of(source, loose, packed)
            else:
                target.rows[loose] = source.rows[packed]

    @property
    def forward(self) -> Operand:
        (move,) = self.copies
        return Operand("const jf::Move&", "forward", self.packing(move.source, move.target))

    @property
    def operands(self) -> tuple[Operand, ...]:
        return self.measured, self.forward, Operand("bool", "repeats", p.const(self.repeats))

    def launch(self, step: Step) -> Launch:
        raise AssertionError("it only has the operands of the sinks that follow")

    def packing_measure(self, back: Backward) -> Step:
        return _measure_of(back, self.runs)

    def adjoint(self, step: Step, back: Backward) -> None:
        if not (moves := back.reversed_moves(self.copies)):
            return
        measure = _for_moves(back, self.packing_measure(back), moves, None)
        if self.repeats:
            functions = dict(measure.functions)
            functions["report_overflow"] = overflow(measure.levels, moves[0].target)
            back.add(replace(measure, sink=SumRuns(tuple(moves)), functions=functions))
            return
        assert isinstance(measure.sink, Measure)
        fill = p.const(0.0) if measure.sink.pads else None
        sink = CopyRuns(tuple(moves), measure.sink.runs, self.rows, self.merged, fill)
        back.add(measure)
        back.add(Step("", step.location, sink, when=measure.when))


@dataclass(frozen=True)
class ReturnRuns(_Unpacking):
    """The runs were measured in order, so each row is copied."""

    schedule = "segment_return"

    def launch(self, step: Step) -> Launch:
        return Launch("jf::return_segments", self.operands)


@dataclass(frozen=True)
class AddRuns(_Unpacking):
    """The runs may lie anywhere, and overlap."""

    schedule, rounds = "run_scatter_add", True

    def launch(self, step: Step) -> Launch:
        return Launch("jf::add_runs", self.operands)


@dataclass(frozen=True, kw_only=True)
class AddSegments(_Unpacking):
    """Each run is `count` of the segments that `starts` gives, and its `from` numbers the first.
    That number is a multiple of `count`."""

    starts: Tensor
    count: Expr = p.ONE

    schedule, rounds = "segment_scatter_add", True

    def first_row(self, run: StepRun, start: int) -> int:
        return int(run.buffer(self.starts).elements[start])

    def launch(self, step: Step) -> Launch:
        starts, count = tensor_operand("starts", self.starts), size_operand("count", self.count)
        return Launch("jf::add_segments", (self.measured, starts, count, self.forward))

    def packing_measure(self, back: Backward) -> Step:
        measure = _measure_of(back, self.runs)
        compute, cases = measure.functions["compute"], []
        for case in compute.cases:
            segment = node(p.CHECKED, Kind.INT, case.values["from"], p.TRUE)
            start = access.load(back.draft, View.generic(self.starts), segment)
            cases.append(replace(case, values={**case.values, "from": start}))
        functions = {**measure.functions, "compute": replace(compute, cases=tuple(cases))}
        return replace(measure, functions=functions)


@dataclass(frozen=True)
class SumRuns(_OfRuns):
    """Each iteration's run of the source is summed into one row."""

    in_order: bool = False

    schedule, passes = "segment_sum", "measure, add"
    flat = rounds = carries = True

    def interpret(self, run: StepRun) -> None:
        runs, ((target, source),) = run.compute_all(), run.moves
        run.total([one["length"] for one in runs])
        for row, (iteration, one) in enumerate(zip(run.iterations(), runs, strict=True)):
            if not target.sum_row(row, source.tensor[one["from"] : one["from"] + one["length"]]):
                run.function("report_overflow")(*iteration)

    def launch(self, step: Step) -> Launch:
        (move,), count = self.copies, size_operand("count", step.levels[0].stop)
        sums = Operand("const jf::Move&", "move", braces(move.target.rows(), move.source.rows()))
        return Launch("jf::segment_sum", (count, sums), failures=("report_overflow",))

    def adjoint(self, step: Step, back: Backward) -> None:
        for move in back.reversed_moves(self.copies):
            rows, runs = move.target.shape[0], p.name("runs_", Kind.RUNS)
            measure = _for_moves(back, replace(step, sink=Measure(runs, rows)), [move], None)
            form = _Unpacking((), runs, move.source.shape[0], repeats=True)
            _unpack(back, measure, form, [move], rows, self.in_order)


def overflow(levels: tuple[Expr, ...], target: Tensor) -> Function:
    return _failure(levels, f"the dtype of {target.name} is too narrow for the sum of segment ")


def _failure(levels: tuple[Expr, ...], before: str, after: str = "") -> Function:
    iteration = p.at(levels, [level.stop for level in levels])
    return Function.of(levels, ar.check(p.FALSE, before, iteration, after))


def _measure_of(back: Backward, runs: Expr) -> Step:
    return next(step for step in back.op.steps if step.sink.defines is runs)


def _for_moves(back: Backward, measure: Step, moves: list[Move], limit: Limit | None) -> Step:
    """A step that only measures the same runs again, if any of the moves takes place."""
    assert isinstance(measure.sink, Measure)
    compute, keys = measure.functions["compute"], ("from", "length", "copied")
    cases = (
        replace(case, values={key: case.values[key] for key in case.values if key in keys})
        for case in compute.cases
    )
    functions = {
        "compute": replace(compute, cases=tuple(cases)),
        "check_total": check_total(CHOSEN, limit) if limit else measure.functions["check_total"],
    }
    runs = p.name(back.draft.unused("runs_"), Kind.RUNS)
    sink = Measure(runs, measure.sink.reach, measure.sink.pads)
    when = jointly(back.step.when, back.any_of(move.target.when for move in moves))
    return Step("", measure.location, sink, measure.levels, functions, when=when)


def _unpack(
    back: Backward, measure: Step, form: _Unpacking, moves: list[Move], rows: Expr, in_order: bool
) -> None:
    """Adds the steps that take each move's source back into the `rows` rows of its target."""
    own = measure.sink
    assert isinstance(own, Measure)
    operands, functions = vars(replace(form, runs=own.runs)), dict(measure.functions)
    sink: _Unpacking
    if in_order or follow_each_other(back.draft, measure):
        words = ("run ", " starts before an earlier one ends, which 'in_order' rules out")
        functions["report_disorder"] = _failure(measure.levels, *words)
        own, sink = MeasureInOrder(own.runs, own.reach, own.pads, rows), ReturnRuns(**operands)
    elif not form.repeats and (whole := whole_segments(back.draft, measure, rows)):
        functions["compute"], own = whole.compute, Measure(own.runs, UNBOUNDED)
        sink = AddSegments(**operands, starts=whole.starts, count=whole.count)
    else:
        sink = AddRuns(**operands)
    back.add(replace(measure, sink=own, functions=functions))
    for move in moves:
        if sink.rounds:
            back.require_summable(move.target)
        back.add(Step("", measure.location, replace(sink, copies=(move,)), when=move.target.when))
