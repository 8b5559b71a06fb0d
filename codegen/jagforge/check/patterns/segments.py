"""`segment_copy` and its adjoint `segment_scatter_add`: runs of rows, moved whole."""

from __future__ import annotations

from ... import expr as ex
from ...diagnostics import Mistake
from ...expr import Expr, Kind
from ...model import Contents, Move, Step, Tensor, Total, value_key
from .. import access, fields, lowering
from .. import arithmetic as ar
from ..access import View
from ..expressions import expression, integer
from ..fields import Fields
from ..lowering import Lengths, Limit
from ..scope import Scope
from ..step import StepReader


def read_copy(step: StepReader) -> Step:
    op, entry, loop = step.op, step.entry, step.dense_loops()
    if step.when is not ex.TRUE:
        raise Mistake(entry["when"].location, "a step that finds a size cannot be skipped")
    sources = [step.whole_tensor(node) for _, node in fields.entries(entry["copy"])]
    lengths_into = step.optional_result("lengths_into", loop.count)
    step.writes += filter(None, [lengths_into])

    def values(scope: Scope) -> dict[str, Expr]:
        start = integer(scope, entry["from"])
        length = _from_starts(step, integer(scope, entry["length"]), start)
        length = lowering.non_negative(op, Lengths(length, entry.text("length")))
        found = {"from": _inside(start, length, sources), "length": length}
        if lengths_into:
            found[value_key(lengths_into)] = access.stored(lengths_into, length)
        return found

    compute = step.function([loop.var], values)
    total = Fields(entry["total"], ("name", "given"), op.report)
    given, limit = _given_total(step, total)
    name = op.declare(total["name"])
    op.values[name] = ex.name(name, Kind.INT, ex.NON_NEGATIVE)
    mark = len(op.program)
    moves = step.moves("copy", op.values[name])
    waiting = tuple(op.program[mark:])
    del op.program[mark:]
    return step.finish(
        "segment_copy",
        {"compute": compute, "check_total": lowering.check_total("the chosen lengths", limit)},
        sizes={"count": loop.count, "reach": _reach(sources)},
        moves=moves,
        total=Total(name, given, waiting),
    )


def _from_starts(step: StepReader, length: Expr, start: Expr) -> Expr:
    """Read `lengths[s]` as the difference of two starts, which saves a cache miss per segment."""
    if length.op != "load" or start.op != "load" or length.args[1].bare is not start.args[1].bare:
        return length
    known = step.op.contents.get(length.args[0].value, Contents())
    if known.starts is None or known.starts.ref is not start.args[0]:
        return length
    end = ex.alike(start, "load", start.args[0], lowering.one_more(length.args[1]))
    return ex.alike(length, "sub", end, start.with_args((start.args[0], length.args[1])))


def _inside(start: Expr, length: Expr, sources: list[Tensor]) -> Expr:
    result, proven = start, set()
    for source in sorted(sources, key=lambda source: source.optional):
        rows = source.shape[0]
        if rows not in proven:
            room = ex.node("sub", Kind.INT, rows, length)
            fits = ex.both(ar.compare("ge", start, ex.ZERO), ar.compare("le", start, room))
            holds = ex.either(ex.negation(access.presence(source)), fits)
            words = ("a segment of ", length, " starts at ", start, ", but ")
            result = ar.demand(result, holds, *words, *View.generic(source).extent_reason())
        if not source.optional:
            proven.add(rows)
    return result


def _reach(sources: list[Tensor]) -> Expr:
    """A bound on every start and every length."""
    required = [source.shape[0] for source in sources if not source.optional]
    return required[0] if required else ex.const(ex.INT_MAX)


def _given_total(step: StepReader, total: Fields) -> tuple[Expr | None, Limit | None]:
    if "given" not in total:
        return None, None
    text = total.text("given")
    optional = text in step.op.optional and step.op.values[text].kind is Kind.INT
    present = access.is_given(step.op.values[text]) if optional else ex.TRUE
    value = step.op.passed(integer(step.host.assuming(present), total["given"]))
    words = (f"{text} is ", value, ", but must not be negative")
    step.op.passed(ar.check(ar.compare("ge", value, ex.ZERO), *words), when=present)
    return value, Limit(value, text, exact=True, when=present)


def read_scatter_add(step: StepReader) -> Step:
    op, entry, loop = step.op, step.entry, step.dense_loops()
    lengths = View.generic(step.whole_tensor(entry["of"]))
    known = op.contents.get(lengths.tensor.name, Contents())
    if known.starts is None or known.limit is None or lengths.tensor.optional:
        hint = "it must be a required argument with 'holds: lengths within <rows of the result>'"
        raise Mistake(entry["of"].location, f"'{entry.text('of')}' gives no segments", hint)
    starts, rows = View.generic(known.starts), known.limit

    def values(scope: Scope) -> dict[str, Expr]:
        index, text = expression(scope, entry["segment"], *ex.INTEGERS), entry.text("segment")
        segment = access.index_into(op, index, text, lengths.shape[0], *lengths.extent_reason())
        begin, end = (access.load(op, starts, at) for at in (segment, lowering.one_more(segment)))
        return {"from": segment, "length": access.size_of("sub", end, begin)}

    compute = step.function([loop.var], values)
    move = _single_move(step, step.moves("add", rows))
    limit = Limit(move.source.shape[0], f"the length of {move.source.name}", exact=True)
    return step.finish(
        "segment_scatter_add",
        {"compute": compute, "check_total": lowering.check_total("the chosen lengths", limit)},
        sizes={"count": loop.count},
        tensors={"starts": known.starts},
        moves=(move,),
    )


def _single_move(step: StepReader, moves: tuple[Move, ...]) -> Move:
    node = step.entry["add"]
    if len(moves) != 1 or moves[0].target.optional:
        raise Mistake(node.location, "expected one 'result: source' entry, neither one optional")
    step.check_summable(moves[0].source, node)
    return moves[0]
