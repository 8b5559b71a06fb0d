"""Adds at any places, in an order that does not depend on threads.

The iterations note their row and the numbers that they need. A stable partition brings those of
each row together, and each row then sums its own. No row of data is ever put aside.

    for i: table[ids[i]] += w[i] * x[i]

notes `ids[i]`, `w[i]` and `i`, groups the last two by the first, and ends as

    for r: table[r] = sum(weights[t] * x[picks[t]] for t in segment(starts, r))
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from ..ir import access
from ..ir import arithmetic as ar
from ..ir import primitives as p
from ..ir.access import View
from ..ir.algebra import sizes_at
from ..ir.analysis import needed, root_name
from ..ir.builder import Builder
from ..ir.common_steps import new_starts, scan_lengths, summing_within
from ..ir.expr import FLOATS, SCALARS, Expr, Kind, node
from ..ir.graph import Total
from ..ir.loops import extents_of, independent
from ..ir.sinks import Partition, Store, Stores, when_any
from ..ir.step import Function, Step, value_key
from ..ir.tensor import Tensor


def row_of(store: Store) -> tuple[Expr, Expr]:
    """Which row of the target it adds to, and how many there are. A number is a row of its own."""
    if not store.place.column:
        return store.place, store.target.numel
    if store.place.op is not p.AT:
        return p.ZERO, p.ONE
    row = store.place.args[:-2]
    rows = reduce(p.mul, store.target.shape[:-1])
    return p.measure(p.AT, *row) if row[1:] else row[0], rows


class Grouping:
    """Groups stores that have the same loops, condition and row.

    The caller puts `notes` into the original step, in place of the stores. Then `finish` adds the
    steps that partition and sum.
    """

    def __init__(self, builder: Builder, step: Step, stores: Sequence[Store]) -> None:
        self.builder, self.step, self.stores = builder, step, stores
        self.levels, self.condition = stores[0].levels, stores[0].condition
        self.when = when_any(step, stores)
        self.number, self.count = self._numbered(self.levels)
        row, self.rows = row_of(stores[0])
        self.notes: list[Store] = []
        # Key 0 is that of an iteration which adds nothing, or which no loop reaches.
        self.keys = self._note("row_", p.choice(self.condition, p.add(row, 1), p.ZERO))
        self.noted: dict[Expr, Tensor] = {}
        alike = len({store.when for store in stores}) == 1  # then `self.when` tests it for all
        for value in dict.fromkeys(v for store in stores for v in self._numbers_in(store.value)):
            tests = (p.both(p.TRUE if alike else s.when, needed(s.value, value)) for s in stores)
            wanted = p.both(self.condition, p.any_of(tests))
            self.noted[value] = self._note("term_", p.choice(wanted, value, p.blank(value)))

    def _temporary(self, stem: str, size: Expr, kind: Kind = Kind.INT) -> Tensor:
        return self.builder.temporary(stem, size, self.when, kind)

    def _add(self, title: str, step: Step) -> None:
        title = f"{self.step.title}: {title}"
        self.builder.program.append(replace(step, title=title, when=self.when))

    def _stores(self, title: str, *stores: Store) -> None:
        self._add(title, replace(self.step, sink=Stores(stores), levels=()))

    def _load(self, tensor: Tensor, at: Expr) -> Expr:
        return access.load(self.builder, View(tensor.ref, tensor), at)

    def _scan(self, lengths: Tensor, total: Expr, *, is_known: bool) -> Tensor:
        """`total` bounds the sum. If it is not known yet, it is the name that the sum will get."""
        entry = p.index("entry_", lengths.shape[0])
        builder, value = self.builder, self._load(lengths, entry)
        starts = new_starts(builder, builder.unused("starts_"), entry.stop, self.when, total)
        length = p.assume(value, p.test(p.GE, value, p.ZERO))
        location = self.step.location
        step = scan_lengths(builder, "", location, starts, entry, length, "the iterations")
        self._add("where each group starts", summing_within(step, total) if is_known else step)
        return starts

    def _numbered(self, levels: tuple[Expr, ...]) -> tuple[Expr, Expr]:
        """A distinct number for each iteration, rising in their order, and a bound on those
        numbers. If the host cannot tell how long the loops are, this adds steps that count them."""
        stated = independent(levels)
        if (sizes := extents_of(stated)) is not None:
            volume = ar.volume(sizes, "the number of iterations")
            count = self.builder.passed(volume, when=self.when)
            return p.at(stated or [p.ZERO], sizes or [p.ONE]), count
        outer, count = self._numbered(levels[:-1])
        var, lengths = levels[-1], self._temporary("iterations_", count)
        length = ar.choose(p.test(p.LT, *var.args), p.sub(var.stop, var.start), p.ZERO)
        self._stores("count its iterations", Store(lengths, levels[:-1], outer, length))
        total = p.size_named(self.builder.unused("iteration_count_"))
        starts = self._scan(lengths, total, is_known=False)
        self.builder.program.append(Total(total.name, starts.ref, p.ZERO, p.negation(self.when)))
        number = p.add(self._load(starts, outer), p.position(var))
        return p.assume(number, p.test(p.BELOW, number, total)), total

    def _note(self, stem: str, value: Expr) -> Tensor:
        """A temporary in which each iteration stores the value."""
        tensor = self._temporary(stem, self.count, value.kind)
        if value.kind is Kind.UINT:
            value = node(p.REINTERPRET, Kind.INT, value)
        value = p.convert(value, Kind.FLOAT) if value.kind in FLOATS else value
        self.notes.append(Store(tensor, self.levels, self.number, value))
        return tensor

    def _is_noted(self, expr: Expr, inner: frozenset[str]) -> bool:
        """Whether it is a single number that varies with the iteration. `inner` has the variables
        of the reductions around it, on which it must not depend."""
        varies = not expr.reads.isdisjoint(var.name for var in self.levels)
        return varies and expr.kind in SCALARS and not expr.column and expr.reads.isdisjoint(inner)

    def _numbers_in(self, expr: Expr, inner: frozenset[str] = frozenset()) -> list[Expr]:
        """The largest parts of a value that are single numbers, known in each iteration."""
        if self._is_noted(expr, inner):
            return [expr]
        inner |= {var.name for var in expr.bound}
        operands = (e for e in expr.operands if not e.reads.isdisjoint(v.name for v in self.levels))
        return list(dict.fromkeys(part for e in operands for part in self._numbers_in(e, inner)))

    def _in_terms_of(self, expr: Expr, loads: dict[Expr, Expr], inner: frozenset[str]) -> Expr:
        """The expression, with `loads` in place of the numbers that were noted.

        Facts about the old loops are dropped. What they made safe is pinned, and each read states
        its bounds anew.
        """
        if expr.names.isdisjoint({var.name for var in self.levels} - inner):
            return expr
        if self._is_noted(expr, inner):
            return loads[expr]
        if expr.op.transparent and expr.op is not p.HOLDS and expr.args[1:]:
            body = self._in_terms_of(expr.args[0], loads, inner)
            return expr.with_args((body, expr.args[1])) if expr.op is p.UNWRAP else p.pinned(body)
        if expr.op is p.INDEX:
            ends = (self._in_terms_of(end, loads, inner) for end in expr.args)
            return expr.with_args(ends)
        inner |= {var.name for var in expr.bound}
        count = len(expr.args) if expr.op.binds else len(expr.operands)
        args = [self._in_terms_of(arg, loads, inner) for arg in expr.args[:count]]
        if expr.op is p.HOLDS:
            return args[0]
        if expr.op is p.SEARCH:
            return node(p.SEARCH, expr.kind, *args, p.measure(p.NUMEL, args[0]))
        if expr.op in p.INDEXED:
            args[1] = self._inside(expr, *args)
        return expr.with_args(args)

    def _inside(self, read: Expr, base: Expr, place: Expr) -> Expr:
        """The new place of a read, stated to be in bounds: its value is the same as in the old
        loops."""
        if read.op is p.ENTRY:
            return p.checked_below(place, p.measure(p.COUNT, base))
        tensor = self.builder.tensors[root_name(base)]
        if tensor.each and read.op is p.ITEM:
            return p.checked_below(place, tensor.each.stop)
        if tensor.each:
            shape = tensor.shape_of_item(base.stripped.args[1])
            sizes = shape if place.op is p.AT else (reduce(p.mul, shape),)
        else:
            sizes = sizes_at(read.args[1], tensor.shape)
        pairs = zip(p.indices_of(place), sizes, strict=True)
        return p.at((i if i.op is p.COLUMN else p.checked_below(i, n) for i, n in pairs), sizes)

    def finish(self) -> None:
        entry, buckets = p.index("entry_", self.count), p.add(self.rows, 1)
        key = self._load(self.keys, entry)
        bucket = p.assume(key, p.test(p.BELOW, key, buckets))
        counts = self._temporary("counts_", buckets)
        grouped = {v: self._temporary("grouped_", self.count, v.kind) for v in self.noted}
        values = {value_key(grouped[v]): self._load(self.noted[v], entry) for v in grouped}
        levels = (p.index("group_", p.ONE), p.index("segment_", p.ONE), entry)
        functions = {
            "classify": Function.of(levels, bucket=bucket),
            "compute": Function.of(levels, bucket=bucket, **values),
        }
        sink = Partition((), p.ONE, self.count, buckets, counts=counts)
        partition = Step("", self.step.location, sink, levels, functions, tuple(grouped.values()))
        self._add("group its terms by row", partition)
        starts = self._scan(counts, self.count, is_known=True)

        row = p.index(self.builder.unused("row_"), self.rows)
        span = access.segment(self.builder, View(starts.ref, starts), p.add(row, 1), p.add(row, 2))
        term = p.index(self.builder.unused("term_"), span.stop, span.start)
        loads = {v: _as_kind(self._load(tensor, term), v.kind) for v, tensor in grouped.items()}
        sums = []
        for store in self.stores:
            total = p.reduce(p.SUM, self._in_terms_of(store.value, loads, frozenset()), term)
            column = store.place.column
            place = p.at([row, column], [self.rows, column.stop]) if column else row
            value = access.stored_sum(store.target, total) if total.kind is Kind.INT else total
            sums.append(Store(store.target, (row,), place, value))
        self._stores("sum each row's terms", *sums)


def _as_kind(value: Expr, kind: Kind) -> Expr:
    return node(p.REINTERPRET, kind, value) if kind is Kind.UINT else p.convert(value, kind)
