"""Reads `partition`: a stable sort of elements into a known number of buckets."""

from __future__ import annotations

from ... import dtypes
from ...diagnostics import Mistake
from ...ir import access
from ...ir import arithmetic as ar
from ...ir import primitives as p
from ...ir.algebra import same
from ...ir.common_steps import write_each
from ...ir.expr import Expr, Kind
from ...ir.graph import Lengths
from ...ir.sinks import Partition
from ...ir.step import Step
from ...ir.tensor import Tensor
from ..expressions import index_below
from ..scope import Scope
from ..step import Pattern, StepReader


def _read(step: StepReader) -> None:
    op, entry, nodes = step.op, step.entry, step.loop_nodes(3)
    # The kernels always take three loops, so those that the step lacks run once.
    step.levels += [p.index(name, p.ONE) for name in ("group_", "segment_")][: 3 - len(nodes)]
    sizes: list[Expr] = [p.ONE, step.loop(nodes[0]).stop]
    starts: list[Tensor | None] = [None, None]
    for loop in nodes[1:]:
        size, table = step.ragged_loop(loop, step.levels[-1])
        sizes.append(size)
        starts.append(table)
    segments, elements = sizes[-2:]

    buckets = step.extent(entry["buckets"])
    cells = step.passed(ar.exact(p.MUL, buckets, segments, "the number of counts"))
    counts = step.optional_result("counts_into", cells)
    destinations = step.optional_result("destination_into", elements)
    chosen = step.optional_result("bucket_into", elements)
    _check_fit(step, destinations, elements, "positions")
    _check_fit(step, chosen, buckets, "buckets")
    if counts and not _counts_fit(step, counts, starts[-1]):
        _check_fit(step, counts, ar.exact(p.ADD, elements, p.ONE, "the count"), "counts")

    def bucket(scope: Scope) -> dict[str, Expr]:
        reason = ("there are ", buckets, " buckets")
        return {"bucket": index_below(scope, entry["bucket"], buckets, *reason)}

    written = step.written_values(elements)
    compute = step.function(lambda scope: {**bucket(scope), **written(scope)})
    classify = step.function(bucket, checks=False)
    moves = step.moves("copy", elements)
    for move in moves:
        if not same(move.source.shape[0], elements):
            text = f"'{move.source.name}' does not have one row for each element"
            raise Mistake(entry["copy"].location, text)
    wanted = (counts, destinations, chosen)
    own = [tensor and _for_kernel(step, tensor) for tensor in wanted]
    sink = Partition(moves, segments, elements, buckets, *starts[-2:], *own)
    step.add(sink, classify=classify, compute=compute)
    for wide, narrow in zip(own, wanted, strict=True):
        if wide and narrow and wide is not narrow:
            op.program.append(_narrowing(step, wide, narrow))


def _for_kernel(step: StepReader, target: Tensor) -> Tensor:
    """The kernels write int32 or int64. Any other dtype takes a temporary, and a copy."""
    if set(target.dtypes) <= {dtypes.INT32, dtypes.INT64}:
        return target
    return step.op.temporary(f"{target.name}_wide_", target.numel, target.when)


def _narrowing(step: StepReader, wide: Tensor, target: Tensor) -> Step:
    entry, title = p.index("entry_", target.numel), f"{step.title}: {target.name} in its own dtype"
    value = access.stored(target, access.element(step.op, wide, entry))
    return write_each(title, step.location, entry, wide.present, target, value)


def _counts_fit(step: StepReader, counts: Tensor, starts: Tensor | None) -> bool:
    """No count passes its segment's length, so the dtype of the lengths is wide enough."""
    stated = (s for s in step.op.program if isinstance(s, Lengths) and s.starts is starts)
    length = next((s.length.stripped for s in stated), p.ZERO)
    return length.op is p.LOAD and length.args[0].stripped is counts.dtype_source.ref


def _check_fit(step: StepReader, target: Tensor | None, count: Expr, what: str) -> None:
    if target is not None and target.element_kind is Kind.INT:
        last = ar.exact(p.SUB, count, p.ONE, what)
        words = (f"the dtype of {target.name} is too narrow for {what} up to ", last)
        holds = access.fits(target, ar.extreme(p.MAX, last, p.ZERO, what))
        step.passed(ar.check(holds, *words))


_KEYS = ("bucket", "buckets", "counts_into", "write", "copy", "destination_into", "bucket_into")
PATTERNS = {"partition": Pattern(_read, _KEYS)}
