"""Adds at any places, in an order that does not depend on threads.

The iterations note their row and the numbers that they need. A stable partition brings those of
each row together, and each row then sums its own. No row of data is ever put aside.

    for i: table[ids[i]] += w[i] * x[i]

notes `ids[i]`, `w[i]` and `i`, groups the last two by the first, and ends as

    for r: table[r] = sum(weights[t] * x[picks[t]] for t in segment(starts, r))
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from ..ir import access
from ..ir import primitives as p
from ..ir.access import View
from ..ir.algebra import sizes_at
from ..ir.analysis import needed, root_name
from ..ir.builder import Builder
from ..ir.expr import FLOATS, SCALARS, Expr, Kind, node
from ..ir.sinks import Partition, Store, when_any
from ..ir.step import Function, Step, value_key
from ..ir.tensor import Tensor
from .numbering import Preparation


def row_of(store: Store) -> tuple[Expr, Expr]:
    """Which row of the target it adds to, and how many there are. A number is a row of its own."""
    if not store.place.column:
        return store.place, store.target.numel
    if store.place.op is not p.AT:
        return p.ZERO, p.ONE
    row = store.place.args[:-2]
    rows = reduce(p.mul, store.target.shape[:-1])
    return p.measure(p.AT, *row) if row[1:] else row[0], rows


class Grouping(Preparation):
    """Groups stores that have the same loops, condition and row.

    The caller puts `notes` into the original step, in place of the stores. Then `finish` adds the
    steps that partition and sum.
    """

    def __init__(self, builder: Builder, step: Step, stores: Sequence[Store]) -> None:
        super().__init__(builder, step, when_any(step, stores))
        self.adds, self.levels, self.condition = stores, stores[0].levels, stores[0].condition
        self.number, self.count = self.numbered(self.levels)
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

    def _note(self, stem: str, value: Expr) -> Tensor:
        """A temporary in which each iteration stores the value."""
        tensor = self.temporary(stem, self.count, value.kind)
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
        key = self.load(self.keys, entry)
        bucket = p.assume(key, p.test(p.BELOW, key, buckets))
        counts = self.temporary("counts_", buckets)
        grouped = {v: self.temporary("grouped_", self.count, v.kind) for v in self.noted}
        values = {value_key(grouped[v]): self.load(self.noted[v], entry) for v in grouped}
        levels = (p.index("group_", p.ONE), p.index("segment_", p.ONE), entry)
        functions = {
            "classify": Function.of(levels, bucket=bucket),
            "compute": Function.of(levels, bucket=bucket, **values),
        }
        sink = Partition((), p.ONE, self.count, buckets, counts=counts)
        partition = Step("", self.step.location, sink, levels, functions, tuple(grouped.values()))
        self.add("group its terms by row", partition)
        starts = self.scan(counts, self.count, is_known=True)

        row = p.index(self.builder.unused("row_"), self.rows)
        span = access.segment(self.builder, View(starts.ref, starts), p.add(row, 1), p.add(row, 2))
        term = p.index(self.builder.unused("term_"), span.stop, span.start)
        loads = {v: _as_kind(self.load(tensor, term), v.kind) for v, tensor in grouped.items()}
        sums = []
        for store in self.adds:
            total = p.reduce(p.SUM, self._in_terms_of(store.value, loads, frozenset()), term)
            column = store.place.column
            place = p.at([row, column], [self.rows, column.stop]) if column else row
            value = access.stored_sum(store.target, total) if total.kind is Kind.INT else total
            sums.append(Store(store.target, (row,), place, value))
        self.stores("sum each row's terms", *sums)


def _as_kind(value: Expr, kind: Kind) -> Expr:
    return node(p.REINTERPRET, kind, value) if kind is Kind.UINT else p.convert(value, kind)
