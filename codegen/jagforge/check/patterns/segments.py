"""Runs of whole rows: `segment_copy`, its adjoint `segment_scatter_add`, and `segment_sum`."""

from __future__ import annotations

from dataclasses import replace

from ... import expr as ex
from ...diagnostics import Mistake
from ...expr import Expr, Kind
from ...model import Branch, Contents, Function, Move, Step, value_key
from ...nodes import Node
from .. import access, fields, lowering
from .. import arithmetic as ar
from ..access import View
from ..expressions import expression, integer
from ..lowering import Lengths, Limit
from ..scope import Scope
from ..step import StepReader

_CHOSEN = "the chosen lengths"


def read_copy(step: StepReader) -> Step:
    op, entry, loop = step.op, step.entry, step.dense_loops()
    merged = fields.whole_number(entry.get("merge"), default=1)
    sources = [_source(step, node, merged) for _, node in step.move_entries("copy")]
    if not sources:
        raise Mistake(entry["copy"].location, "expected at least one 'result: source' entry")
    lengths_into = step.optional_result("lengths_into", loop.count)
    step.writes += filter(None, [lengths_into])
    sizes = {"count": loop.count, "reach": _reach(sources), "merged": ex.const(merged)}
    if "pad_to" in entry:
        fill = expression(step.host, entry["fill"], *ex.NUMBERS) if "fill" in entry else ex.ZERO
        sizes["fill"] = op.passed(ar.convert(fill, Kind.FLOAT, ""), when=step.when)
        sizes["reach"] = ex.const(ex.INT_MAX)
    else:
        entry.refuse(["fill"], "needs 'pad_to'")

    def values(scope: Scope) -> dict[str, Expr]:
        start, length, within = _segment(step, scope)
        found = {"length": length}
        if "pad_to" in entry:
            room = Lengths(integer(scope, entry["pad_to"]), entry.text("pad_to"))
            found["length"] = lowering.non_negative(op, room)
            found["copied"] = length = ar.extreme("min", length, found["length"], "")
        if lengths_into:
            found[value_key(lengths_into)] = access.stored(lengths_into, length)
        return {"from": _inside(start, length, within, sources), **found}

    compute = step.function([loop.var], values)
    if "total" in entry:
        total, limit = step.total()
        sizes["rows"], mark = step.name_total(total), len(op.program)
        moves = _moves(step, sources, sizes["rows"])[0]
        total = replace(total, allocations=tuple(op.program[mark:]))
        del op.program[mark:]
    else:
        total, (moves, sizes["rows"]) = None, _moves(step, sources, None)
        limit = Limit(sizes["rows"], f"the room in {moves[0].target.name}", exact=True)
    functions = {"compute": compute, "check_total": lowering.check_total(_CHOSEN, limit)}
    return step.finish("segment_copy", functions, sizes=sizes, moves=moves, total=total)


def _source(step: StepReader, node: Node, merged: int) -> View:
    tensor = step.whole_tensor(node)
    if not 1 <= merged <= len(tensor.shape):
        raise Mistake(step.entry["merge"].location, f"'{tensor.name}' does not have so many sizes")
    return View.generic(tensor).merged(merged)


def _moves(
    step: StepReader, sources: list[View], rows: Expr | None
) -> tuple[tuple[Move, ...], Expr]:
    """A result's rows have the shape of its source's. The sizes before those count its rows."""
    moves = []
    for (name, _), source in zip(step.move_entries("copy"), sources, strict=True):
        target, original = step.result(name), step.op.tensors[source.tensor.name]
        leading = max(len(target.shape) - len(source.shape) + 1, 1)
        view = View.generic(target).merged(leading)
        like = source.tensor if target.like is original else target.like
        step.check_rows(replace(view, tensor=replace(view.tensor, like=like)), source, name)
        if rows is None and target.optional:
            raise Mistake(name.location, "without 'total', the first result must not be optional")
        if rows is None:
            rows = step.op.passed(ar.volume(target.shape[:leading], f"the size of {target.name}"))
        if target.each or not ex.same(view.shape[0], rows):
            hint = "its first size must be the number of rows that the step writes"
            raise Mistake(name.location, f"'{target.name}' has the wrong shape", hint)
        moves.append(Move(target, original))
    assert rows is not None
    return tuple(moves), rows


def _segment(step: StepReader, scope: Scope) -> tuple[Expr, Expr, Expr | None]:
    """Its start, its length, and a size that it is proven to lie within."""
    start, length = (integer(scope, step.entry[key]) for key in ("from", "length"))
    if length.op == start.op == "load" and length.args[0].op == "name":
        known, at = step.op.contents.get(length.args[0].value, Contents()), length.args[1]
        same_segment = _plain(at) is _plain(start.args[1])
        if known.starts and known.starts.ref is start.args[0] and same_segment:
            # As the difference of two starts, the length costs no cache miss of its own.
            start, end = (start.with_args((start.args[0], i)) for i in (at, lowering.one_more(at)))
            return start, ex.alike(length, "sub", end, start), known.limit
    return start, lowering.non_negative(step.op, Lengths(length, step.entry.text("length"))), None


def _plain(index: Expr) -> Expr:
    """The number itself, without what guards have proven of it."""
    return ex.rewrite(index.bare, lambda e: e.args[0] if e.op == "convert" else e)


def _inside(start: Expr, length: Expr, within: Expr | None, sources: list[View]) -> Expr:
    result, proven = start, {within}
    for source in sorted(sources, key=lambda source: source.tensor.optional):
        rows = source.shape[0]
        if rows not in proven:
            room = ex.node("sub", Kind.INT, rows, length)
            fits = ex.both(ar.compare("ge", start, ex.ZERO), ar.compare("le", start, room))
            holds = ex.either(ex.negation(access.presence(source.tensor)), fits)
            words = ("a segment of ", length, " starts at ", start, ", but ")
            result = ar.demand(result, holds, *words, *source.extent_reason())
        if not source.tensor.optional:
            proven.add(rows)
    return result


def _reach(sources: list[View]) -> Expr:
    """A bound on every start and every length."""
    required = [source.shape[0] for source in sources if not source.tensor.optional]
    return required[0] if required else ex.const(ex.INT_MAX)


def read_sum(step: StepReader) -> Step:
    loop = step.dense_loops()
    move = _single_move(step, step.moves("add", loop.count), "numeric")
    source = View.generic(move.source)

    def values(scope: Scope) -> dict[str, Expr]:
        start, length, within = _segment(step, scope)
        return {"from": _inside(start, length, within, [source]), "length": length}

    limit = Limit(source.shape[0], f"the length of {move.source.name}", exact=False)
    words = (f"the dtype of {move.target.name} is too narrow for the sum of segment ", loop.var)
    functions = {
        "compute": step.function([loop.var], values),
        "check_total": lowering.check_total(_CHOSEN, limit),
        "report_overflow": Function((loop.var,), (Branch((), (ar.check(ex.FALSE, *words),), {}),)),
    }
    sizes = {"count": loop.count}
    return step.finish("segment_sum", functions, sizes=sizes, moves=(move,), rounds=True)


def read_scatter_add(step: StepReader) -> Step:
    op, entry, loop = step.op, step.entry, step.dense_loops()
    lengths = View.generic(step.whole_tensor(entry["of"]))
    known = op.contents.get(lengths.tensor.name, Contents())
    if known.starts is None or known.limit is None or lengths.tensor.optional or lengths.shape[1:]:
        hint = "it must be required and flat, with 'holds: lengths within <rows of the result>'"
        raise Mistake(entry["of"].location, f"'{entry.text('of')}' gives no segments", hint)
    starts, rows = View.generic(known.starts), known.limit

    def values(scope: Scope) -> dict[str, Expr]:
        index, text = expression(scope, entry["segment"], *ex.INTEGERS), entry.text("segment")
        segment = access.index_into(op, index, text, lengths.shape[0], *lengths.extent_reason())
        begin, end = (access.load(op, starts, at) for at in (segment, lowering.one_more(segment)))
        return {"from": segment, "length": access.size_of("sub", end, begin)}

    compute = step.function([loop.var], values)
    move = _single_move(step, step.moves("add", rows), "summable")
    limit = Limit(move.source.shape[0], f"the length of {move.source.name}", exact=True)
    return step.finish(
        "segment_scatter_add",
        {"compute": compute, "check_total": lowering.check_total(_CHOSEN, limit)},
        sizes={"count": loop.count},
        tensors={"starts": known.starts},
        moves=(move,),
        rounds=True,
    )


def _single_move(step: StepReader, moves: tuple[Move, ...], dtypes: str) -> Move:
    node = step.entry["add"]
    if len(moves) != 1 or moves[0].target.optional:
        raise Mistake(node.location, "expected one 'result: source' entry, neither one optional")
    step.check_summable(moves[0].source, node, dtypes)
    return moves[0]
