"""Reads `segment_sort`: the stable order of each segment's keys, or the first few of that order.

The sort itself gives only integers. Rows follow in a step of their own, which has the adjoint.
"""

from __future__ import annotations

from dataclasses import replace

from ... import dtypes
from ...diagnostics import Mistake
from ...ir import arithmetic as ar
from ...ir import primitives as p
from ...ir.access import View
from ...ir.algebra import same
from ...ir.analysis import extent_of, is_dense, segment_of
from ...ir.expr import SCALARS, Expr, Kind
from ...ir.sinks import FollowOrder, Require, Sort, Store, Stores
from ...ir.step import Move, Step
from ...ir.tensor import Tensor
from ...nodes import Node, Scalar
from .. import declarations
from ..expressions import condition, expression, view_of
from ..scope import Scope
from ..step import Pattern, StepReader, check_row_count, storable
from .map import read_loops

_NO_LIMIT = p.const(-1)


def _read_loops(step: StepReader) -> tuple[Expr, Tensor | None]:
    """The number of elements, and where each segment starts."""
    first, *inner = step.loop_nodes(2)
    if inner and declarations.split_loop(inner[0])[1].text.endswith("at a time"):
        return step.ragged_loop(inner[0], step.loop(first))
    read_loops(step)
    *outer, element = step.levels
    count, segment = extent_of(element), segment_of(element)
    if not outer and is_dense(element):
        return element.stop, None
    if count and segment and [segment.number.stripped] == outer and is_dense(outer[0]):
        read = segment.starts.stripped
        starts = step.op.tensors[read.name] if read.op is p.NAME else None
        if starts and set(starts.dtypes) <= {dtypes.INT32, dtypes.INT64}:
            step.passed(_has_segments(starts, outer[0].stop))
            return count, starts
    hint = (
        "write 'i in N', or [b in B, 'i in segment(t, b)'] where t is one int32 or int64 tensor "
        "that holds '... within N', or [b in B, 'i in N, lengths[b] at a time']"
    )
    raise Mistake(step.entry["for"].location, "these loops give no segments to sort", hint)


def _has_segments(starts: Tensor, count: Expr) -> Expr:
    most = ar.extreme(p.MAX, p.sub(starts.shape[0], 1), p.ZERO, "")
    words = ("the loop has ", count, " segments, but there are only ", most)
    return ar.check(ar.compare(p.LE, count, most), *words)


def _read_keys(step: StepReader, count: Expr) -> Tensor:
    """A vector that is named whole, or else a temporary that a step before the sort fills."""
    op, entry, element = step.op, step.entry, step.levels[-1]
    if (named := op.values.get(entry.text("key"))) and named.kind is Kind.TENSOR:
        entry.refuse(["cases", "require"], "needs a 'key' that is an expression")
        keys = view_of(step.host, entry["key"]).tensor
        is_vector = len(keys.shape) == 1 and not (keys.trailing or keys.spread)
        if not is_vector or not same(keys.numel, count) or set(keys.dtypes) - set(dtypes.NUMERIC):
            hint = "it needs 'dtype: numeric' or a part of that set, and one entry for each element"
            raise Mistake(entry["key"].location, f"'{keys.name}' cannot be the keys", hint)
        return keys
    made: list[Tensor] = []

    def values(scope: Scope) -> dict[str, Expr]:
        key = expression(scope, entry["key"], *SCALARS)
        if key.column:
            raise Mistake(entry["key"].location, "expected a number, but this is a row")
        key = ar.choose(key, p.ONE, p.ZERO) if key.kind is Kind.BOOL else key
        if not made:
            made.append(op.temporary("keys_", count, step.when, key.kind))
        key = storable(made[0], key, entry["key"])
        return {"key": p.convert(key, Kind.FLOAT) if key.kind is Kind.REAL else key}

    step.scope = replace(step.scope, has_rows=True)
    compute, levels = step.function(values), tuple(step.levels)
    store = Store(made[0], levels, element, compute.value("key"))
    sink = Stores((Require(levels, compute.checks), store))
    op.program.append(Step(f"{step.title}: its keys", step.location, sink, when=step.when))
    return made[0]


def _read_output(step: StepReader, key: str, slots: Expr) -> Tensor | None:
    tensor = step.optional_result(key, slots)
    if tensor and tensor.dtypes != (dtypes.INT64,):
        raise Mistake(step.entry[key].location, f"'{tensor.name}' must have 'dtype: int64'")
    return tensor


def _read_move(step: StepReader, name: Scalar, at: Node, count: Expr, slots: Expr) -> Move:
    source = step.whole_tensor(at)
    if not same(source.shape[0], count):
        raise Mistake(at.location, f"'{source.name}' does not have one row for each element")
    if not step.is_result(name.text):
        return Move(step.temporary_like(name, source, slots, *source.shape[1:]), source)
    target, leading = step.rows_result(name, View.generic(source))
    hint = "it needs a row for each element or, with 'limit', so many for each segment"
    check_row_count(View.generic(target).merged(leading), slots, name, hint)
    return Move(target, source)


def _read(step: StepReader) -> None:
    op, entry = step.op, step.entry
    count, starts = _read_loops(step)
    segments = step.levels[0].stop if starts else p.ONE
    keys = _read_keys(step, count)
    descending = condition(step.host, entry["descending"]) if "descending" in entry else p.FALSE
    limit, slots = _NO_LIMIT, count
    if "limit" in entry:
        limit = step.extent(entry["limit"])
        slots = step.passed(ar.exact(p.MUL, segments, limit, "the number of slots"))
    order, positions = (_read_output(step, key, slots) for key in ("order_into", "positions_into"))
    moves = [_read_move(step, *pair, count, slots) for pair in entry.entries("copy")]
    if not (order or positions or moves):
        hint = "give it 'order_into', 'positions_into' or 'copy'"
        raise Mistake(entry.location, "the step writes nothing", hint)
    if moves and order and order.when is not step.when and order.optional:
        hint = "rows follow it, so it must be present whenever the step runs"
        raise Mistake(entry["order_into"].location, f"'{order.name}' cannot be absent", hint)
    if moves and not order:
        order = op.temporary("order_", slots, step.when)
    step.add(Sort(keys, starts, segments, step.passed(descending), limit, order, positions))
    for move in moves:
        assert order is not None
        title, when = f"{step.title}: the rows of {move.target.name}", move.target.present
        sink = FollowOrder((move,), order)
        op.program.append(Step(title, step.location, sink, when=p.both(step.when, when)))


_KEYS = ("key", "descending", "limit", "order_into", "positions_into", "copy")
PATTERNS = {"segment_sort": Pattern(_read, _KEYS)}
