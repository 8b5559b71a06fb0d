"""Reads `multi_copy`: runs from several tensors, laid end to end in one tensor or in several.

The runs lie anywhere in the *loose* tensors, and one after another in the *packed* ones. A scan
fills the arrays that say where each lies, and a second step copies them.
"""

from __future__ import annotations

from dataclasses import replace

from ...diagnostics import Mistake
from ...ir import access
from ...ir import arithmetic as ar
from ...ir import primitives as p
from ...ir.algebra import all_same, same
from ...ir.common_steps import (
    CHOSEN,
    check_total,
    count_of,
    filled_rows,
    label_of,
    new_starts,
    room_check,
    rows_of,
    scan,
    write_each,
)
from ...ir.expr import NON_NEGATIVE, Expr, Kind
from ...ir.graph import Limit, Total
from ...ir.sinks import MultiCopy, RunArrays, Scan, Side
from ...ir.step import Function, Step, value_key
from ...ir.tensor import Contents, Tensor
from ...nodes import Node
from .. import fields
from ..expressions import expression, index_below, integer, length_of, view_of
from ..scope import Scope
from ..step import Pattern, StepReader, wrong_shape


class _Reader:
    def __init__(self, step: StepReader) -> None:
        self.step, self.op, self.entry = step, step.op, step.entry
        self.count = step.dense_loops()
        self.axis = self.entry.whole_number("axis", default=0)
        self.loose = self.side("source", [self.source(at) for at in self.nodes("source")])
        self.several = self.loose[0].is_list or len(self.loose) > 1
        if not self.several:
            self.entry.refuse(["item"], "needs several tensors under 'source'")
        step.passed(ar.exact(p.ADD, self.count, p.ONE, "count + 1"))
        self.runs = RunArrays(
            new_starts(self.op, self.op.unused("run_starts_"), self.count, step.when, None),
            self.array("run_items_") if self.several else None,
            self.array("run_froms_"),
            self.array("run_lengths_") if "repeat_to" in self.entry else None,
            self.count,
            self.axis,
        )

    def nodes(self, key: str) -> tuple[Node, ...]:
        if not (nodes := fields.one_or_more(self.entry[key])):
            raise Mistake(self.entry[key].location, "expected at least one tensor")
        return nodes

    def source(self, at: Node) -> Tensor:
        view = view_of(self.step.host, at, or_list=True)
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
            elif tensors.count(tensor) > 1 or (tensor.is_list and len(tensors) > 1):
                problem = "is a list among other tensors, or is named twice"
            elif key == "into" and set(p.conjuncts(tensor.when)) - set(p.conjuncts(self.step.when)):
                problem = "may be absent while the step runs"
            if problem:
                raise Mistake(at.location, f"'{tensor.name}' {problem}")
        return tuple(tensors)

    def array(self, stem: str, size: Expr | None = None) -> Tensor:
        array = self.op.temporary(stem, size or self.count, self.step.when)
        self.op.contents[array.name] = Contents(low=0)
        return array

    def values(self, scope: Scope) -> dict[str, Expr]:
        entry, runs, item, found = self.entry, self.runs, p.ZERO, {}
        if runs.items:
            count = count_of(self.loose)
            item = index_below(scope, entry["item"], count, "there are ", count, " sources")
            found[value_key(runs.items)] = item
        start = integer(scope, entry["from"])
        room = length = length_of(scope, entry["length"])
        if runs.lengths:
            room = length_of(scope, entry["repeat_to"])
            found[value_key(runs.lengths)] = length
        rows = rows_of(self.loose, item, self.axis)
        unit = f" entries in dimension {self.axis}" if self.axis else f" {self.loose[0].unit}"
        words = ("a run of ", length, " starts at ", start, ", but ", *label_of(self.loose, item))
        inside = ar.demand(start, access.run_fits(start, length, rows), *words, " has ", rows, unit)
        found |= {"length": room, value_key(runs.froms): inside}
        if "at" in entry:
            found["at"] = integer(scope, entry["at"])
        return found

    def locate(self, compute: Function, limit: Limit | None) -> Step:
        step, runs = self.step, self.runs
        located = scan(step.title, step.location, runs.starts, compute, check_total(CHOSEN, limit))
        arrays = tuple(filter(None, (runs.items, runs.froms, runs.lengths)))
        sink = Scan(runs.starts, has_writes=True)
        self.op.program.append(replace(located, sink=sink, writes=arrays))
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
            room = Limit(target.shape[self.axis], f"the room in {target.name}", exact=False)
            self.locate(compute, room)
            return packed
        total, limit = self.step.total(self.runs.starts.ref)
        self.locate(compute, limit)
        rows = self.step.name_total(total)
        (target,) = packed = self.targets()
        if not same(target.shape[self.axis], rows):
            hint = f"its size number {self.axis} must be {total.name}"
            raise wrong_shape(target, self.entry["into"], hint)
        return packed

    def into_several(self, compute: Function) -> Side:
        step, outer = self.step, self.step.levels[0]
        inner = [level.stop for level in step.levels[1:]] or [p.ONE]
        each = step.passed(ar.volume(inner, "the number of iterations"))
        self.runs = replace(self.runs, each=each)
        located = self.locate(compute, None)
        if "total" in self.entry:
            self.name_totals(outer)
        packed = self.targets()
        if not same(count_of(packed), outer.stop):
            hint = "the first loop has one iteration for each tensor under 'into'"
            raise Mistake(self.entry["for"].location, "the first loop has the wrong size", hint)
        exact = "total" in self.entry
        self.op.program.append(room_check(self.op, located, self.runs, packed, exact))
        return packed

    def name_totals(self, item: Expr) -> None:
        """The step's `total`, which is a list with an entry for each tensor that it fills."""
        step, op = self.step, self.op
        entry, found = step.total_entry(), self.array("totals_", item.stop)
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
        title, wanted = f"{step.title}: its totals", p.negation(total.is_given)
        rows = filled_rows(op, self.runs, item)
        op.program += [write_each(title, step.location, item, wanted, found, rows), total]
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
    if several or reader.several or reader.axis or "total" in step.entry or len(step.levels) != 2:
        needs = "needs two loops, one source and one result, and no 'total' or 'axis'"
        step.entry.refuse(["at"], needs)
    packed = reader.into_several(compute) if several else reader.into_one(compute)
    step.add(MultiCopy(reader.runs, packed, reader.loose))


_KEYS = ("source", "item", "from", "length", "repeat_to", "at", "axis", "total", "into")
PATTERNS = {"multi_copy": Pattern(_read, _KEYS)}
