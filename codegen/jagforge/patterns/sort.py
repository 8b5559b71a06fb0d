"""`segment_sort`: the stable order of each segment's keys, or the first few of that order.

The sort itself gives only integers. Rows follow in a step of their own, which has the adjoint.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TYPE_CHECKING

from .. import dtypes
from ..diagnostics import Mistake
from ..frontend import access, declarations, fields
from ..frontend import arithmetic as ar
from ..frontend.access import View
from ..frontend.expressions import condition, expression
from ..frontend.scope import Scope
from ..frontend.step import storable
from ..ir import primitives as p
from ..ir.algebra import same
from ..ir.analysis import extent_of, is_dense, segment_of
from ..ir.expr import SCALARS, Expr, Kind
from ..ir.step import (
    Call,
    Case,
    Function,
    Launch,
    Move,
    Operand,
    Sink,
    Step,
    braces,
    tensor_operand,
)
from ..ir.tensor import Role, Tensor
from ..nodes import Node, Scalar
from . import Pattern
from .elements import Elements
from .map import read_loops
from .stores import Require, Store, Stores

if TYPE_CHECKING:
    from ..derive.backward import Backward
    from ..frontend.step import StepReader
    from ..reference.steps import StepRun

_NO_LIMIT = p.const(-1)


@dataclass(frozen=True)
class Sort(Sink):
    """A segment has `limit` slots in the outputs or, with none, those of its own elements."""

    keys: Tensor
    starts: Tensor | None  # with none, all keys are one segment
    segments: Expr
    descending: Expr
    limit: Expr
    order: Tensor | None
    positions: Tensor | None

    schedule = "segment_sort"

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return tuple(filter(None, (self.order, self.positions)))

    def interpret(self, run: StepRun) -> None:
        keys = [(key != key, key if key == key else 0) for key in run.buffer(self.keys).elements]
        starts = run.buffer(self.starts).elements if self.starts else [0, len(keys)]
        segments, limit = run.value(self.segments), run.value(self.limit)
        slots = len(keys) if limit < 0 else segments * limit
        run.afford(slots)
        order, positions = [-1] * slots, [-1] * slots
        for segment, (start, stop) in enumerate(pairwise(starts[: segments + 1])):
            own = sorted(
                range(start, stop), key=keys.__getitem__, reverse=run.value(self.descending)
            )
            first, kept = (start, own) if limit < 0 else (segment * limit, own[:limit])
            for slot, element in enumerate(kept, first):
                order[slot], positions[slot] = element, element - start
        run.assign(self.order, order)
        run.assign(self.positions, positions)

    def launch(self, step: Step) -> Launch:
        starts, order, positions = (
            tensor.whole if tensor else Call("jf::Tensor", ())
            for tensor in (self.starts, self.order, self.positions)
        )
        how = (self.segments, self.descending, self.limit)
        sort = braces(self.keys.whole, starts, *how, order, positions)
        return Launch("jf::segment_sort", (Operand("const jf::SegmentSort&", "sort", sort),))


@dataclass(frozen=True)
class FollowOrder(Sink):
    """Slot `j` takes row `order[j]`, or zeros for -1. If it `returns`, rows go the other way."""

    move: Move
    order: Tensor
    returns: bool = False

    schedule = "segment_sort"

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return (self.move.target,)

    @property
    def moves(self) -> tuple[Move, ...]:
        return (self.move,)

    @property
    def _sides(self) -> tuple[Tensor, Tensor]:
        """The tensor with a row for each slot, and that with one for each element."""
        target, source = self.move.target, self.move.source
        return (source, target) if self.returns else (target, source)

    def interpret(self, run: StepRun) -> None:
        order = run.buffer(self.order).elements
        by_slot, by_element = map(run.buffer, self._sides)
        slots, elements = by_slot.as_rows(len(order), by_element).rows, by_element.rows
        for slot, element in enumerate(order):
            if element >= 0 and self.returns:
                elements[element] = slots[slot]
            elif element >= 0:
                slots[slot] = elements[element]

    def adjoint(self, step: Step, back: Backward) -> None:
        for move in back.reversed_moves(self.moves):
            back.add(_order_check(back, self.order, move.target))
            sink = FollowOrder(move, self.order, returns=True)
            back.add(Step("", step.location, sink, when=move.target.when))

    def launch(self, step: Step) -> Launch:
        by_slot, by_element = self._sides
        slots = p.measure(p.NUMEL, self.order.whole)
        move = Call("jf::move_rows", (by_slot.whole, slots, by_element.rows()))
        operands = (tensor_operand("order", self.order), Operand("const jf::Move&", "move", move))
        return Launch("jf::return_rows" if self.returns else "jf::take_rows", operands)


def _order_check(back: Backward, order: Tensor, rows: Tensor) -> Step:
    """The order may be a residual, which a caller of the backward op passes."""
    slot = p.index("slot_", order.while_written(back.step.when).numel)
    element = access.load(back.draft, View.generic(order), slot)
    words = ("the order names row ", element, ", but there are ", rows.shape[0])
    functions = {
        "compute": Function.of((slot,), ar.check(p.test(p.LT, element, rows.shape[0]), *words))
    }
    return Step("its order", back.step.location, Elements(), (slot,), functions, when=rows.when)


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
        table = segment.table.stripped
        starts = step.op.tensors[table.name] if table.op is p.NAME else None
        if starts and set(starts.dtypes) <= {dtypes.INT32, dtypes.INT64}:
            step.op.passed(_has_segments(starts, outer[0].stop), when=step.when)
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


def _own_tensor(step: StepReader, stem: str, dtype: dtypes.DType, size: Expr) -> Tensor:
    name = step.op.unused(stem)
    step.op.tensors[name] = Tensor(name, (dtype,), (size,), Role.TEMPORARY, step.when)
    return step.op.tensors[name]


def _read_keys(step: StepReader, count: Expr) -> Tensor:
    """A vector that is named whole, or else a temporary that a step before the sort fills."""
    op, entry, element = step.op, step.entry, step.levels[-1]
    if (named := op.values.get(entry.text("key"))) and named.kind is Kind.TENSOR:
        entry.refuse(["cases", "require"], "needs a 'key' that is an expression")
        keys = View.of(op, expression(step.host, entry["key"], Kind.TENSOR)).tensor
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
            dtype = "int64" if key.kind in (Kind.INT, Kind.UINT) else "float64"
            made.append(_own_tensor(step, "keys_", dtypes.BY_NAME[dtype], count))
        key = storable(made[0], key, entry["key"])
        return {"key": p.convert(key, Kind.FLOAT) if key.kind is Kind.REAL else key}

    step.scope = replace(step.scope, has_rows=True)
    compute, levels = step.function(values), tuple(step.levels)
    checks = (Case(case.when, (), {"checks": p.both(*case.checks)}) for case in compute.cases)
    sink = Stores(
        (
            Require(levels, Function(levels, tuple(checks)).value("checks")),
            Store(made[0], levels, element, compute.value("key")),
        )
    )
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
    target = step.result(name)
    view = View.generic(target).merged(max(len(target.shape) - len(source.shape) + 1, 1))
    step.check_rows(view, View.generic(source), name)
    if target.each or not same(view.shape[0], slots):
        hint = "it needs a row for each element or, with 'limit', so many for each segment"
        raise Mistake(name.location, f"'{target.name}' has the wrong shape", hint)
    return Move(target, source)


def _read(step: StepReader) -> None:
    op, entry = step.op, step.entry
    count, starts = _read_loops(step)
    segments = step.levels[0].stop if starts else p.ONE
    keys = _read_keys(step, count)
    descending = condition(step.host, entry["descending"]) if "descending" in entry else p.FALSE
    limit, slots = _NO_LIMIT, count
    if "limit" in entry:
        limit = declarations.extent(step.host, entry["limit"], when=step.when)
        slots = op.passed(ar.exact(p.MUL, segments, limit, "the number of slots"), when=step.when)
    order, positions = (_read_output(step, key, slots) for key in ("order_into", "positions_into"))
    moves = [_read_move(step, *pair, count, slots) for pair in fields.entries(entry.get("copy"))]
    if not (order or positions or moves):
        hint = "give it 'order_into', 'positions_into' or 'copy'"
        raise Mistake(entry.location, "the step writes nothing", hint)
    if moves and order and order.when is not step.when and order.optional:
        hint = "rows follow it, so it must be present whenever the step runs"
        raise Mistake(entry["order_into"].location, f"'{order.name}' cannot be absent", hint)
    if moves and not order:
        order = _own_tensor(step, "order_", dtypes.INT64, slots)
    descending = op.passed(descending, when=step.when)
    step.add(Sort(keys, starts, segments, descending, limit, order, positions))
    for move in moves:
        assert order is not None
        title, when = f"{step.title}: the rows of {move.target.name}", move.target.present
        sink = FollowOrder(move, order)
        op.program.append(Step(title, step.location, sink, when=p.both(step.when, when)))


_KEYS = ("key", "descending", "limit", "order_into", "positions_into", "copy")
PATTERNS = {"segment_sort": Pattern(_read, _KEYS)}
