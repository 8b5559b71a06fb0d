"""Reads the patterns of runs of rows: `segment_copy`, `segment_scatter_add` and `segment_sum`."""

from __future__ import annotations

from ...diagnostics import Mistake
from ...ir import access
from ...ir import arithmetic as ar
from ...ir import primitives as p
from ...ir.access import View
from ...ir.common_steps import CHOSEN, UNBOUNDED, check_total, sum_overflow
from ...ir.expr import NUMBERS, Expr, Kind
from ...ir.graph import Limit
from ...ir.sinks import Direction, Measure, MoveRuns, SumRuns
from ...ir.step import Function, Move, value_key
from ...ir.tensor import Contents
from ...nodes import Node
from .. import ranges
from ..expressions import expression, index_below, integer, length_of
from ..scope import Scope
from ..step import Pattern, StepReader, check_row_count


def _measure(
    step: StepReader, runs: Expr, reach: Expr, compute: Function, limit: Limit | None
) -> None:
    sink = Measure(runs, reach, "pad_to" in step.entry)
    step.add(sink, compute=compute, check_total=check_total(CHOSEN, limit))


def _read_copy(step: StepReader) -> None:
    op, entry, count = step.op, step.entry, step.dense_loops()
    merged = entry.whole_number("merge", default=1)
    sources = [_source(step, at, merged) for _, at in step.move_entries("copy")]
    if not sources:
        raise Mistake(entry["copy"].location, "expected at least one 'result: source' entry")
    lengths_into = step.optional_result("lengths_into", count)
    if lengths_into:
        step.writes.append(lengths_into)
    required = (source.shape[0] for source in sources if not source.tensor.optional)
    reach, fill = next(required, UNBOUNDED), None
    if "pad_to" in entry:
        fill = expression(step.host, entry["fill"], *NUMBERS) if "fill" in entry else p.ZERO
        fill = fill if fill.kind is Kind.INT else p.convert(fill, Kind.FLOAT)
        reach, fill = UNBOUNDED, step.passed(fill)
    else:
        entry.refuse(["fill"], "needs 'pad_to'")

    def values(scope: Scope) -> dict[str, Expr]:
        start, length = _run(step, scope)
        found = {"length": length}
        if "pad_to" in entry:
            found["length"] = length_of(scope, entry["pad_to"])
            found["copied"] = length = ar.extreme(p.MIN, length, found["length"], "")
        if lengths_into:
            found[value_key(lengths_into)] = access.stored(lengths_into, length)
        return {"from": _inside(start, length, sources), **found}

    compute, runs = step.function(values), p.name(op.unused("runs_"), Kind.RUNS)
    if "total" in entry:
        total, limit = step.total(runs)
        _measure(step, runs, reach, compute, limit)
        moves, rows = _moves(step, sources, step.name_total(total))
    else:
        moves, rows = _moves(step, sources, None)
        limit = Limit(rows, f"the room in {moves[0].target.name}", exact=True)
        _measure(step, runs, reach, compute, limit)
    step.add(MoveRuns(moves, runs, rows, fill, entry.flag("in_order"), merged=merged))


def _source(step: StepReader, at: Node, merged: int) -> View:
    tensor = step.whole_tensor(at)
    if not 1 <= merged <= len(tensor.shape):
        raise Mistake(step.entry["merge"].location, f"'{tensor.name}' does not have so many sizes")
    return View.generic(tensor).merged(merged)


def _moves(
    step: StepReader, sources: list[View], rows: Expr | None
) -> tuple[tuple[Move, ...], Expr]:
    """A result's rows have the shape of its source's. The sizes before those count its rows."""
    moves = []
    for (name, _), source in zip(step.move_entries("copy"), sources, strict=True):
        target, leading = step.rows_result(name, source)
        if rows is None and target.optional:
            raise Mistake(name.location, "without 'total', the first result must not be optional")
        if rows is None:
            rows = step.op.passed(ar.volume(target.shape[:leading], f"the size of {target.name}"))
        check_row_count(View.generic(target).merged(leading), rows, name)
        moves.append(Move(target, step.op.tensors[source.tensor.name]))
    assert rows is not None
    return tuple(moves), rows


def _run(step: StepReader, scope: Scope) -> tuple[Expr, Expr]:
    """Its start and its length. `start(lengths, s)` with `lengths[s]` is segment `s`."""
    start, length = (integer(scope, step.entry[key]) for key in ("from", "length"))
    if length.op is start.op is p.LOAD and length.args[0].stripped.op is p.NAME:
        lengths, at = View.of(step.op, length.args[0]), length.args[1]
        starts = step.op.contents.get(lengths.tensor.name, Contents()).starts
        if starts and starts.ref is start.args[0].stripped and at.plain is start.args[1].plain:
            # As the difference of two starts, the length costs no cache miss of its own.
            span = access.segment(step.op, ranges.starts_view(lengths, starts), at)
            size = p.sub(span.stop, span.start)
            fits = p.both(p.test(p.GE, size, p.ZERO), p.test(p.LE, size, p.const(length.high)))
            return span.start, p.assume(size, fits)
    return start, access.non_negative(step.op, length, step.entry.text("length"))


def _inside(start: Expr, length: Expr, sources: list[View]) -> Expr:
    result, checked = start, set()
    for source in sorted(sources, key=lambda source: source.tensor.optional):
        rows = source.shape[0]
        if rows not in checked:
            fits = access.run_fits(start, length, rows)
            holds = p.either(p.negation(source.tensor.present), fits)
            words = ("a segment of ", length, " starts at ", start, ", but ")
            result = ar.demand(result, holds, *words, *source.extent_reason())
        if not source.tensor.optional:
            checked.add(rows)
    return result


def _read_sum(step: StepReader) -> None:
    move = _single_move(step, step.moves("add", step.dense_loops()), "numeric")
    source = View.generic(move.source)

    def values(scope: Scope) -> dict[str, Expr]:
        start, length = _run(step, scope)
        return {"from": _inside(start, length, [source]), "length": length}

    limit = Limit(source.shape[0], f"the length of {move.source.name}", exact=False)
    step.add(
        SumRuns((move,), step.entry.flag("in_order")),
        compute=step.function(values),
        check_total=check_total(CHOSEN, limit),
        report_overflow=sum_overflow(tuple(step.levels), move.target),
    )


def _read_scatter_add(step: StepReader) -> None:
    op, entry = step.op, step.entry
    step.dense_loops()
    lengths = View.generic(step.whole_tensor(entry["of"]))
    known = op.contents.get(lengths.tensor.name, Contents())
    is_usable = len(lengths.shape) == 1 and not lengths.tensor.optional
    if known.starts is None or known.limit is None or not is_usable:
        hint = "it must be required and flat, with 'holds: lengths within <rows of the result>'"
        raise Mistake(entry["of"].location, f"'{entry.text('of')}' gives no segments", hint)
    starts = View.generic(known.starts)

    def values(scope: Scope) -> dict[str, Expr]:
        segment = index_below(scope, entry["segment"], lengths.shape[0], *lengths.extent_reason())
        return {"from": segment, "length": access.length_of(access.segment(op, starts, segment))}

    compute, runs = step.function(values), p.name(op.unused("runs_"), Kind.RUNS)
    move = _single_move(step, step.moves("add", known.limit), "summable")
    limit = Limit(move.source.shape[0], f"the length of {move.source.name}", exact=True)
    _measure(step, runs, UNBOUNDED, compute, limit)
    step.add(MoveRuns((move,), runs, limit.value, starts=known.starts, direction=Direction.ADD))


def _single_move(step: StepReader, moves: tuple[Move, ...], dtypes: str) -> Move:
    at = step.entry["add"]
    if len(moves) != 1 or moves[0].target.optional:
        raise Mistake(at.location, "expected one 'result: source' entry, neither one optional")
    step.check_summable(moves[0].source, at, dtypes)
    return moves[0]


_COPY_KEYS = ("from", "length", "pad_to", "fill", "merge", "lengths_into", "total", "copy")
PATTERNS = {
    "segment_copy": Pattern(_read_copy, (*_COPY_KEYS, "in_order")),
    "segment_sum": Pattern(_read_sum, ("from", "length", "add", "in_order")),
    "segment_scatter_add": Pattern(_read_scatter_add, ("segment", "of", "add")),
}
