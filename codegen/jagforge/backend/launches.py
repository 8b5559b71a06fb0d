"""For each sink, the call of its tuned kernel."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from ..ir import primitives as p
from ..ir import sinks
from ..ir.expr import Expr, walk
from ..ir.sinks import Direction
from ..ir.step import Move, Step
from ..ir.tensor import Tensor
from ..kernel.names import member


@dataclass(frozen=True)
class Call:
    """C++ that calls a function or, with no name, lists its arguments in braces."""

    function: str
    args: tuple[Expr | Call, ...]


@dataclass(frozen=True)
class Operand:
    type: str  # in C++
    name: str
    value: Expr | Call


@dataclass(frozen=True)
class Launch:
    """The call of a tuned kernel: `kernel(device, step, operands..., failures...)`.

    A step with no functions is not passed.
    """

    kernel: str
    operands: tuple[Operand, ...]
    failures: tuple[str, ...] = ()  # functions that only fail, which the kernel takes by number
    traits: Mapping[str, bool] = field(default_factory=dict)  # what the kernel may rely on


def launch_of(step: Step) -> Launch:
    sink = step.sink
    kernel = f"jf::{sink.schedule}"
    match sink:
        case sinks.Elements() | sinks.Scatter():
            return Launch(kernel, (_count(step),))
        case sinks.SegmentMap():
            return Launch(
                kernel, (_ragged(step, sink),), traits={"may_overrun": _may_overrun(step)}
            )
        case sinks.SegmentReduce():
            return Launch(kernel, (_ragged(step, sink),))
        case sinks.Clear():
            return Launch(kernel, (_tensor("target", sink.target),))
        case sinks.CopyOrScan(move=move):
            scanned = (_count(step), _tensor("starts", sink.starts))
            rows = _struct("Move", "move", move.target.rows(), move.source.rows())
            return Launch("jf::copy_or_scan", (*scanned, Operand("i64", "inner", sink.inner), rows))
        case sinks.Scan():
            return Launch(kernel, (_count(step), _tensor("starts", sink.starts)))
        case sinks.Measure():
            return _measure(step, sink)
        case sinks.Mark():
            return Launch(kernel, (_count(step), _tensor("marks", sink.marks)))
        case sinks.Sort():
            how = (sink.segments, sink.descending, sink.limit)
            tensors = map(_optional, (sink.order, sink.positions))
            sort = (sink.keys.whole, _optional(sink.starts), *how, *tensors)
            return Launch(kernel, (_struct("SegmentSort", "sort", *sort),))
        case sinks.Distinct():
            outputs = (tensor.whole for tensor in sink.outputs)
            groups = _struct("Distinct", "groups", sink.keys.whole, sink.bound, *outputs)
            return Launch(kernel, (groups,))
        case sinks.PickRows(copies=[move]):
            lists = (_items("targets", move.target), _items("sources", move.source))
            return Launch(kernel, lists)
        case sinks.FollowOrder(copies=[move]):
            rows = Operand("const jf::Move&", "move", _gather(sink, move))
            kernel = "jf::take_rows" if sink.gathers else "jf::return_rows"
            return Launch(kernel, (_tensor("order", sink.order), rows))
        case sinks.CopyMarked():
            moves = _moves(*(_gather(sink, move) for move in sink.copies))
            return Launch(
                kernel, (_tensor("marks", sink.marks), _tensor("starts", sink.starts), moves)
            )
        case sinks.MoveRuns():
            return _move_runs(sink)
        case sinks.SumRuns(copies=[move]):
            sums = _struct("Move", "move", move.target.rows(), move.source.rows())
            return Launch(kernel, (_count(step), sums), failures=("report_overflow",))
        case sinks.AddRows():
            each = Call("", tuple(map(_row_terms, sink.sums)))
            return Launch(kernel, (Operand("std::initializer_list<jf::RowTerms>", "sums", each),))
        case sinks.MultiCopy():
            return _multi_copy(sink)
        case sinks.Partition():
            return _partition(step, sink)
        case sinks.CumulativeSum(copies=[move]):
            how = (sink.rows, p.const(sink.backward), p.const(sink.shift))
            sums = _struct("CumulativeSum", "sums", move.target.whole, move.source.whole, *how)
            return Launch(kernel, (sums,))
        case sinks.AddUp():
            return _add_up(sink)
        case sinks.UserSink():
            sizes = (Operand("i64", key, size) for key, size in sink.sizes.items())
            operands = (*sizes, *(_tensor(key, tensor) for key, tensor in sink.tensors.items()))
            return Launch(f"::patterns::{member(sink.pattern.name)}", (_count(step), *operands))
    raise NotImplementedError(f"{type(sink).__name__} has no tuned kernel")


def _count(step: Step) -> Operand:
    return Operand("i64", "count", step.levels[0].stop)


def _tensor(name: str, tensor: Tensor) -> Operand:
    return Operand("const jf::Tensor&", name, tensor.rows())


def _optional(tensor: Tensor | None) -> Expr | Call:
    return tensor.whole if tensor else Call("jf::Tensor", ())


def _items(name: str, tensor: Tensor) -> Operand:
    items = tensor.ref if tensor.each else Call("jf::as_list", (tensor.rows(),))
    return Operand("jf::TensorList", name, items)


def _struct(type_name: str, name: str, *members: Expr | Call) -> Operand:
    return Operand(f"const jf::{type_name}&", name, Call("", members))


def _moves(*moves: Call) -> Operand:
    return Operand("std::initializer_list<jf::Move>", "moves", Call("", moves))


def _gather(sink: sinks.FollowOrder | sinks.CopyMarked | sinks.MoveRuns, move: Move) -> Call:
    """Whichever way the rows go, a kernel takes the packed tensor as the target of its `Move`."""
    packed, loose = sink.sides(move)
    return Call("jf::move_rows", (packed.whole, sink.rows, loose.rows(sink.merged)))


def _ragged(step: Step, sink: sinks.SegmentMap | sinks.SegmentReduce) -> Operand:
    starts = Call("jf::starts_in", (sink.starts.ref,))
    return _struct("Ragged", "ragged", starts, step.levels[0].stop, sink.elements)


def _may_overrun(step: Step) -> bool:
    """Iterations past a segment's end may be computed if they can neither fail nor read."""
    if any(e.can_fail or e.has_loop for e in step.body):
        return False
    return not any(e.op in p.READS and step.levels[1].name in e.reads for e in walk(*step.body))


def _measure(step: Step, sink: sinks.Measure) -> Launch:
    operands, pads = (
        (_count(step), Operand("i64", "reach", sink.reach)),
        "<true>" if sink.pads else "",
    )
    if sink.in_order_within is None:
        return Launch(f"jf::measure_segments{pads}", operands)
    rows = Operand("i64", "rows", sink.in_order_within)
    return Launch(f"jf::measure_in_order{pads}", (*operands, rows), ("report_disorder",))


def _move_runs(sink: sinks.MoveRuns) -> Launch:
    runs = Operand("const jf::Segments&", "runs", sink.runs)
    if sink.gathers:
        moves = _moves(*(_gather(sink, move) for move in sink.copies))
        fill = [Operand("jf::Number", "fill", sink.fill)] if sink.fill else []
        return Launch("jf::copy_segments", (runs, moves, *fill))
    forward = Operand("const jf::Move&", "forward", _gather(sink, *sink.copies))
    if sink.starts:
        segments = (_tensor("starts", sink.starts), Operand("i64", "count", sink.count))
        return Launch("jf::add_segments", (runs, *segments, forward))
    kernel = "jf::add_runs" if sink.direction is Direction.ADD else "jf::return_segments"
    return Launch(kernel, (runs, forward, Operand("bool", "repeats", p.const(sink.repeats))))


def _row_terms(terms: sinks.RowTerms) -> Call:
    notes = map(_optional, (terms.keys, terms.picks, terms.weights))
    return Call("", (terms.target.whole, terms.source.whole, terms.width, *notes))


def _multi_copy(sink: sinks.MultiCopy) -> Launch:
    def listed(name: str, side: sinks.Side) -> Operand:
        several = Call("jf::listed", (Call("", tuple(tensor.ref for tensor in side)),))
        return Operand("jf::TensorList", name, side[0].ref if side[0].is_list else several)

    runs = sink.runs
    arrays = (runs.starts, runs.items, runs.froms, runs.lengths)
    pointers = (Call("jf::starts_in", (_optional(array),)) for array in arrays)
    sizes = (p.measure(p.NUMEL, runs.froms.whole), p.const(runs.axis))
    sides = (listed("packed", sink.packed), listed("loose", sink.loose))
    kernel = "jf::unpack_runs" if sink.adds else "jf::pack_runs"
    return Launch(kernel, (_struct("Runs", "runs", *pointers, *sizes), *sides))


def _partition(step: Step, sink: sinks.Partition) -> Launch:
    group, segment, _ = step.levels
    members = (
        *(group.stop, sink.segments, sink.elements, sink.buckets),
        *map(_optional, (sink.segment_starts, sink.element_starts, sink.counts)),
        sink.from_destinations(lambda tensor: tensor.whole) or _optional(None),
        _optional(sink.chosen),
    )
    moves = _moves(*(Call("", (move.target.rows(), move.source.rows())) for move in sink.copies))
    needs_segment = any(segment.name in e.reads for e in step.functions["classify"].exprs)
    operands: tuple[Operand, ...] = (_struct("Partition", "partition", *members), moves)
    traits = {"classify_needs_segment": needs_segment}
    if isinstance(sink, sinks.PartitionAndCompare):
        operands += (_tensor("expected", sink.expected),)
        return Launch("jf::partition_and_compare", operands, traits=traits)
    return Launch("jf::partition", operands, traits=traits)


def _add_up(sink: sinks.AddUp) -> Launch:
    tensors = (sink.total, *sink.terms)
    lists = [t.whole if t.is_list else Call("jf::as_list", (t.whole,)) for t in tensors]
    named = zip(("total", "first", "second"), [*lists, Call("jf::TensorList", ())], strict=False)
    return Launch("jf::add_up", tuple(Operand("jf::TensorList", *pair) for pair in named))
