"""`partition`: a stable sort of elements into a known number of buckets."""

from __future__ import annotations

from ... import dtypes
from ... import expr as ex
from ...diagnostics import Mistake
from ...expr import Expr
from ...model import Loop, Step, Tensor
from .. import access, declarations
from .. import arithmetic as ar
from ..expressions import expression
from ..scope import Scope
from ..step import StepReader


def read(step: StepReader) -> Step:
    op, entry = step.op, step.entry
    nodes = step.loop_nodes(3)
    loops = [step.loop(nodes[0])]
    starts: list[Tensor | None] = []
    for node in nodes[1:]:
        loop, table = step.ragged_loop(node, loops[-1])
        loops.append(loop)
        starts.append(table)
    # Kernels know three levels. A missing outer level has one turn, and no table of starts.
    padding = [Loop(ex.counter(name, ex.ONE), ex.ONE) for name in ("group_", "segment_")]
    group, segment, element = (*padding[: 3 - len(loops)], *loops)
    segment_starts, element_starts = (None, None, *starts)[-2:]

    buckets = declarations.extent(step.host, entry["buckets"], when=step.when)
    cells = ar.exact("mul", buckets, segment.count, "the number of counts")
    counts = step.optional_result("counts_into", op.passed(cells, when=step.when))
    destinations = step.optional_result("destination_into", element.count)
    chosen = step.optional_result("bucket_into", element.count)
    _check_fit(step, destinations, element.count, "positions")
    _check_fit(step, chosen, buckets, "buckets")
    if counts and not _counts_fit(step, counts, element_starts):
        _check_fit(step, counts, ar.exact("add", element.count, ex.ONE, "the count"), "counts")

    def bucket(scope: Scope) -> dict[str, Expr]:
        value, text = expression(scope, entry["bucket"], *ex.INTEGERS), entry.text("bucket")
        reason = ("there are ", buckets, " buckets")
        return {"bucket": access.index_into(op, value, text, buckets, *reason)}

    params = (group.var, segment.var, element.var, step.position(element))
    written = step.written_values(element.count)
    compute = step.function(params, lambda scope: {**bucket(scope), **written(scope)})
    classify = step.function(params, bucket, checks=False)
    moves = step.moves("copy", element.count)
    for move in moves:
        if not ex.same(move.source.shape[0], element.count):
            text = f"'{move.source.name}' does not have one row for each element"
            raise Mistake(entry["copy"].location, text)
    return step.finish(
        "partition",
        {"classify": classify, "compute": compute},
        sizes={
            "groups": group.count,
            "segments": segment.count,
            "elements": element.count,
            "buckets": buckets,
        },
        tensors={
            "segment_starts": segment_starts,
            "element_starts": element_starts,
            "counts": counts,
            "destinations": destinations,
            "chosen": chosen,
        },
        moves=moves,
        group=group.var,
    )


def _counts_fit(step: StepReader, counts: Tensor, starts: Tensor | None) -> bool:
    """No count passes its segment's length, so the dtype of the lengths is wide enough."""
    known = step.op.contents.get(counts.dtype_source.name)
    return starts is not None and known is not None and known.starts is starts


def _check_fit(step: StepReader, target: Tensor | None, count: Expr, what: str) -> None:
    if target is None or target.dtypes == (dtypes.INT64,):
        return
    if any(dtype.name not in ("int32", "int64") for dtype in target.dtypes):
        raise Mistake(step.op.declared[target.name], f"'{target.name}' must be int32 or int64")
    last = ar.exact("sub", count, ex.ONE, what)
    fits = ex.node("fits", ex.Kind.BOOL, target.ref, last)
    words = (f"the dtype of {target.name} is too narrow for {what} up to ", last)
    step.op.passed(ar.check(fits, *words), when=step.when)
