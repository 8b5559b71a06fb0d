"""`multi_copy`: runs from several tensors, laid end to end in one tensor or in several.

The runs lie anywhere in the *loose* tensors, and one after another in the *packed* ones. The step
packs them, and its adjoint unpacks.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from .. import dtypes
from ..diagnostics import Mistake
from ..frontend import access, fields
from ..frontend import arithmetic as ar
from ..frontend.access import View
from ..frontend.expressions import expression, integer
from ..frontend.fields import Fields
from ..frontend.scope import Draft, Scope
from ..frontend.step import TOTAL_KEYS
from ..ir import primitives as p
from ..ir.algebra import all_same, same
from ..ir.expr import INTEGERS, NON_NEGATIVE, Expr, Kind, node
from ..ir.graph import Total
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
    value_key,
)
from ..ir.tensor import Contents, Role, Tensor
from ..nodes import Node
from . import Pattern, scan
from .elements import Elements

if TYPE_CHECKING:
    from ..derive.backward import Backward
    from ..frontend.step import StepReader
    from ..reference.steps import StepRun

Side = tuple[Tensor, ...]  # one list, or single tensors

_CHOSEN = "the chosen lengths"

ROOM_CHECK = "the room for its runs"


@dataclass(frozen=True)
class Runs:
    """Tables with an entry for each run. The packed tensors each take `each` runs, in order."""

    starts: Tensor
    items: Tensor | None  # which loose tensor it lies in, if there are several
    froms: Tensor
    lengths: Tensor | None  # if runs are repeated or cut
    each: Expr
    axis: int


@dataclass(frozen=True)
class LocateRuns(Sink):
    """A scan of each run's `length`, whose step writes the other tables."""

    starts: Tensor

    schedule, passes = "multi_copy", "sums of shares, then starts"
    flat = carries = True

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return (self.starts,)

    def interpret(self, run: StepRun) -> None:
        runs = run.compute_all()
        run.total(lengths := [one["length"] for one in runs])
        run.store(runs)
        run.assign(self.starts, [0, *accumulate(lengths)])

    def launch(self, step: Step) -> Launch:
        count = size_operand("count", step.levels[0].stop)
        return Launch("jf::locate_runs", (count, tensor_operand("starts", self.starts)))


@dataclass(frozen=True)
class _Between(Sink):
    runs: Runs
    packed: Side
    loose: Side

    schedule = "multi_copy"

    def pieces(self, run: StepRun) -> Iterator[tuple[int, slice, int, list[int]]]:
        """For each run: its packed tensor and rows, and the loose tensor and rows that they are."""
        tables = (self.runs.starts, self.runs.items, self.runs.froms, self.runs.lengths)
        read: list[list[int]] = [run.buffer(t).elements if t else [] for t in tables]
        starts, items, froms, lengths = read
        each = run.value(self.runs.each)
        for number, start in enumerate(froms):
            at, room = starts[number], starts[number + 1] - starts[number]
            at -= starts[number - number % each]
            if room and (length := lengths[number] if lengths else room):
                rows = [start + row % length for row in range(room)]
                yield number // each, slice(at, at + room), items[number] if items else 0, rows

    def _launch(self, kernel: str) -> Launch:
        runs = self.runs
        tables = (
            Call("jf::starts_in", (table.whole if table else Call("jf::Tensor", ()),))
            for table in (runs.starts, runs.items, runs.froms, runs.lengths)
        )
        count = p.measure(p.NUMEL, runs.froms.whole)
        operands = (
            Operand("const jf::Runs&", "runs", braces(*tables, count, p.const(runs.axis))),
            Operand("jf::TensorList", "packed", _listed(self.packed)),
            Operand("jf::TensorList", "loose", _listed(self.loose)),
        )
        return Launch(kernel, operands)


@dataclass(frozen=True)
class PackRuns(_Between):
    """Rows that follow a packed tensor's last run are zeros."""

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return self.packed

    @property
    def moves(self) -> tuple[Move, ...]:
        return tuple(Move(target, source) for target in self.packed for source in self.loose)

    def interpret(self, run: StepRun) -> None:
        packed, loose = (
            [self._as_bytes(buffer) for buffer in _buffers(run, side)]
            for side in (self.packed, self.loose)
        )
        for owner, place, item, rows in self.pieces(run) if any(map(len, packed)) else ():
            packed[owner][:, place] = loose[item][:, rows]

    def _as_bytes(self, buffer: Any) -> Any:
        """By band and by row."""
        axis, shape = self.runs.axis, buffer.tensor.shape
        rows = buffer.merged(axis + 1).rows
        return rows.view(math.prod(shape[:axis]), shape[axis], rows.size(1))

    def adjoint(self, step: Step, back: Backward) -> None:
        packed = tuple(filter(None, map(back.gradient, self.packed)))
        if not packed:
            return
        when = p.either(*dict.fromkeys(gradient.when for gradient in packed))
        # A source that never has a gradient still keeps its place among the others.
        loose = tuple(
            back.share(t, when) or back.like(t, f"grad_{t.name}_", Role.TEMPORARY, p.FALSE)
            for t in self.loose
        )
        when = p.either(*dict.fromkeys(share.when for share in loose if share.when is not p.FALSE))
        back.require_summable(next(share for share in loose if share.when is not p.FALSE))
        if packed[0].is_list or packed[1:]:
            room = _room_check(back.draft, step, self.runs, packed)
            back.add(replace(room, title="the room for its runs", when=when))
        back.add(Step("", step.location, UnpackRuns(self.runs, packed, loose), when=when))

    def launch(self, step: Step) -> Launch:
        return self._launch("jf::pack_runs")


@dataclass(frozen=True)
class UnpackRuns(_Between):
    """A loose row is the sum of the packed rows that stand for it. Any tensor may be absent."""

    rounds = True

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return self.loose

    @property
    def moves(self) -> tuple[Move, ...]:
        return tuple(Move(target, source) for target in self.loose for source in self.packed)

    def interpret(self, run: StepRun) -> None:
        axis, loose = self.runs.axis, _buffers(run, self.loose)
        terms = [
            buffer and buffer.precise.movedim(axis, 0) for buffer in _buffers(run, self.packed)
        ]
        sums = [buffer and buffer.precise.movedim(axis, 0).clone() for buffer in loose]
        for owner, place, item, rows in self.pieces(run):
            if terms[owner] is not None and loose[item]:
                for row, term in zip(rows, terms[owner][place], strict=True):
                    sums[item][row] += term
        for buffer, total in zip(loose, sums, strict=True):
            if buffer:
                buffer.tensor.copy_(total.movedim(0, axis))

    def launch(self, step: Step) -> Launch:
        return self._launch("jf::unpack_runs")


def _buffers(run: StepRun, side: Side) -> list[Any]:
    return list(run.buffer(side[0]) or ()) if side[0].is_list else [*map(run.buffer, side)]


def _listed(side: Side) -> Expr | Call:
    return side[0].ref if side[0].is_list else Call("jf::listed", (braces(*(t.ref for t in side)),))


def _count(side: Side) -> Expr:
    return side[0].each.stop if side[0].each else p.const(len(side))


def _rows(side: Side, item: Expr, axis: int) -> Expr:
    if side[0].is_list:
        return side[0].shape_of_item(item)[axis]
    rows = side[-1].shape[axis]
    for number, tensor in reversed([*enumerate(side[:-1])]):
        rows = p.choice(p.test(p.EQ, item, p.const(number)), tensor.shape[axis], rows)
    return rows


def _label(side: Side, item: Expr) -> tuple[ar.Piece, ...]:
    if side[0].is_list:
        return (f"{side[0].name}[", item, "]")
    names = ", ".join(tensor.name for tensor in side)
    return (f"[{names}][", item, "]") if side[1:] else (names,)


def _filled(op: Draft, runs: Runs, item: Expr) -> Expr:
    """The rows of the runs of one packed tensor."""
    starts = View(runs.starts.ref, runs.starts)
    ends = (p.mul(at, runs.each) for at in (item, p.add(item, 1)))
    first, last = (node(p.CHECKED, Kind.INT, end, p.TRUE) for end in ends)
    return access.length_of(access.segment(op, starts, first, last))


def _room_check(op: Draft, step: Step, runs: Runs, packed: Side, exact: bool = False) -> Step:
    item = p.index("item_", _count(packed))
    filled, rows = _filled(op, runs, item), _rows(packed, item, runs.axis)
    words = (
        "the runs of ",
        *_label(packed, item),
        " add up to ",
        filled,
        ", but its size is ",
        rows,
    )
    check = ar.check(p.test(p.EQ if exact else p.LE, filled, rows), *words)
    functions = {"compute": Function.of((item,), check)}
    title = f"{step.title}: {ROOM_CHECK}"
    return Step(title, step.location, Elements(), (item,), functions, when=step.when)


class _Reader:
    def __init__(self, step: StepReader) -> None:
        self.step, self.op, self.entry = step, step.op, step.entry
        self.count = step.dense_loops()
        self.axis = fields.whole_number(self.entry.get("axis"), default=0)
        self.loose = self.side("source", [self.source(at) for at in self.nodes("source")])
        self.several = self.loose[0].is_list or len(self.loose) > 1
        if not self.several:
            self.entry.refuse(["item"], "needs several tensors under 'source'")
        self.op.passed(ar.exact(p.ADD, self.count, p.ONE, "count + 1"), when=step.when)
        run, name = p.index("run_", self.count), self.op.unused("run_starts_")
        self.runs = Runs(
            scan.starts_of(self.op, name, run, step.when, None),
            self.table("run_items_") if self.several else None,
            self.table("run_froms_"),
            self.table("run_lengths_") if "repeat_to" in self.entry else None,
            self.count,
            self.axis,
        )

    def nodes(self, key: str) -> tuple[Node, ...]:
        if not (nodes := fields.one_or_more(self.entry[key])):
            raise Mistake(self.entry[key].location, "expected at least one tensor")
        return nodes

    def source(self, at: Node) -> Tensor:
        view = View.of(self.op, expression(self.step.host, at, Kind.TENSOR, Kind.TENSORS))
        if view.index is not None:
            raise Mistake(at.location, "expected a whole tensor or list", "choose with 'item'")
        return view.tensor

    def side(self, key: str, tensors: list[Tensor]) -> Side:
        for tensor, at in zip(tensors, self.nodes(key), strict=True):
            problem = ""
            if tensor.packed or tensor.spread or tensor.stored:
                problem = "has 'parts', a 'view' or a list in its shape"
            elif not 0 <= self.axis < len(tensor.shape):
                problem = f"has no size number {self.axis}"
            elif tensors.count(tensor) > 1 or (tensor.is_list and tensors[1:]):
                problem = "is a list among other tensors, or is named twice"
            elif key == "into" and set(p.conjuncts(tensor.when)) - set(p.conjuncts(self.step.when)):
                problem = "may be absent while the step runs"
            if problem:
                raise Mistake(at.location, f"'{tensor.name}' {problem}")
        return tuple(tensors)

    def table(self, stem: str, size: Expr | None = None) -> Tensor:
        name, shape = self.op.unused(stem), (size or self.count,)
        self.op.tensors[name] = Tensor(name, (dtypes.INT64,), shape, Role.TEMPORARY, self.step.when)
        self.op.contents[name] = Contents(low=0)
        return self.op.tensors[name]

    def values(self, scope: Scope) -> dict[str, Expr]:
        op, entry, runs, item, found = self.op, self.entry, self.runs, p.ZERO, {}
        if runs.items:
            item, count = expression(scope, entry["item"], *INTEGERS), _count(self.loose)
            reason = ("there are ", count, " sources")
            item = access.index_into(op, item, entry.text("item"), count, *reason)
            found[value_key(runs.items)] = item
        start, length = (integer(scope, entry[key]) for key in ("from", "length"))
        room = length = access.non_negative(op, length, entry.text("length"))
        if runs.lengths:
            room = integer(scope, entry["repeat_to"])
            room = access.non_negative(op, room, entry.text("repeat_to"))
            found[value_key(runs.lengths)] = length
        rows = _rows(self.loose, item, self.axis)
        fits = p.both(p.test(p.GE, start, p.ZERO), p.test(p.LE, start, p.sub(rows, length)))
        unit = f" entries in dimension {self.axis}" if self.axis else f" {self.loose[0].unit}"
        words = ("a run of ", length, " starts at ", start, ", but ", *_label(self.loose, item))
        inside = ar.demand(start, fits, *words, " has ", rows, unit)
        return {**found, "length": room, value_key(runs.froms): inside}

    def locate(self, compute: Function, limit: scan.Limit | None) -> Step:
        step, runs = self.step, self.runs
        located = Step(
            step.title,
            step.location,
            LocateRuns(runs.starts),
            tuple(step.levels),
            {"compute": compute, "check_total": scan.check_total(_CHOSEN, limit)},
            tuple(filter(None, (runs.items, runs.froms, runs.lengths))),
            step.when,
            proves=(runs.starts.name,),
        )
        self.op.program.append(located)
        return located

    def targets(self) -> Side:
        packed = self.side("into", [self.step.result(at) for at in self.nodes("into")])
        for target, at in zip(packed, self.nodes("into"), strict=True):
            for source in self.loose:
                _check_alike(target, source, self.axis, at)
        return packed

    def into_one(self, compute: Function) -> Side:
        if "total" not in self.entry:
            (target,) = packed = self.targets()
            room = scan.Limit(target.shape[self.axis], f"the room in {target.name}", exact=False)
            self.locate(compute, room)
            return packed
        total, limit = self.step.total(self.runs.starts.ref)
        self.locate(compute, limit)
        rows = self.step.name_total(total)
        (target,) = packed = self.targets()
        if not same(target.shape[self.axis], rows):
            hint = f"its size number {self.axis} must be {total.name}"
            raise Mistake(self.entry["into"].location, f"'{target.name}' has the wrong shape", hint)
        return packed

    def into_several(self, compute: Function) -> Side:
        step, outer = self.step, self.step.levels[0]
        inner = [level.stop for level in step.levels[1:]] or [p.ONE]
        each = self.op.passed(ar.volume(inner, "the number of iterations"), when=step.when)
        self.runs = replace(self.runs, each=each)
        located = self.locate(compute, None)
        if "total" in self.entry:
            self.name_totals(outer)
        packed = self.targets()
        if not same(_count(packed), outer.stop):
            hint = "the first loop has one iteration for each tensor under 'into'"
            raise Mistake(self.entry["for"].location, "the first loop has the wrong size", hint)
        exact = "total" in self.entry
        self.op.program.append(_room_check(self.op, located, self.runs, packed, exact))
        return packed

    def name_totals(self, item: Expr) -> None:
        """The step's `total`, which is a list with an entry for each tensor that it fills."""
        step, op = self.step, self.op
        if step.when is not p.TRUE:
            raise Mistake(self.entry["when"].location, "a step that finds a size cannot be skipped")
        entry, found = (
            Fields(self.entry["total"], TOTAL_KEYS, op.report),
            self.table("totals_", item.stop),
        )
        total = Total(op.declare(entry["name"]), found.ref, count=item.stop)
        if "given" in entry:
            sizes = expression(step.host.anywhere(), entry["given"], Kind.INTS)
            if sizes.low < 0:
                hint = "add 'holds: at least 0'"
                raise Mistake(entry["given"].location, "expected a list of sizes", hint)
            name, count = sizes.stripped.name, p.measure(p.COUNT, sizes.stripped)
            given = p.test(p.GIVEN, sizes.stripped) if name in op.optional else p.TRUE
            words = (f"{name} has ", count, " entries, but must have ", item.stop)
            op.passed(ar.check(p.test(p.EQ, count, item.stop), *words), when=given)
            total = replace(total, given=sizes.stripped, is_given=given)
        compute = Function.of((item,), **{value_key(found): _filled(op, self.runs, item)})
        title, wanted = f"{step.title}: its totals", p.negation(total.is_given)
        counting = Step(
            title, step.location, Elements(), (item,), {"compute": compute}, (found,), wanted
        )
        op.program += [counting, total]
        op.values[total.name] = p.name(total.name, Kind.INTS, NON_NEGATIVE)
        op.list_lengths[total.name] = item.stop


def _model(tensor: Tensor) -> Tensor:
    """The tensor that decides its dtype and its further dimensions."""
    while True:
        if tensor.item_of and tensor.stands_for_all:
            tensor = tensor.item_of
        elif tensor.like and not tensor.wide and (tensor.like.trailing or not tensor.trailing):
            tensor = tensor.like
        else:
            return tensor


def _check_alike(target: Tensor, source: Tensor, axis: int, at: Node) -> None:
    if _model(target) is not _model(source) or target.dtype_source.is_list:
        hint = "a result is 'like' a source or a whole list of them, and so is each further source"
        raise Mistake(at.location, f"'{target.name}' cannot take the rows of '{source.name}'", hint)
    a, b = ((*t.shape[:axis], *t.shape[axis + 1 :]) for t in (target, source))
    items = {tensor.each.name for tensor in (target, source) if tensor.each}
    if target.trailing != source.trailing or not all_same(a, b) or any(items & s.names for s in a):
        hint = f"they may differ only in size number {axis}"
        raise Mistake(at.location, f"'{target.name}' and '{source.name}' differ in shape", hint)


def _read(step: StepReader) -> None:
    reader = _Reader(step)
    compute, names = step.function(reader.values), reader.nodes("into")
    first = step.results.entries.get(fields.scalar(names[0], "the name of a result").text)
    several = len(names) > 1 or (first is not None and "each" in first)
    packed = reader.into_several(compute) if several else reader.into_one(compute)
    step.add(PackRuns(reader.runs, packed, reader.loose))


_KEYS = ("source", "item", "from", "length", "repeat_to", "axis", "total", "into")
PATTERNS = {"multi_copy": Pattern(_read, _KEYS)}
