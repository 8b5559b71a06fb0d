"""The statements of a recurrence, for either device: see cpu/simd/recurrence.h.

A *slot* holds one outer iteration while it runs, with a *cell* for each state and for both sides of
each product. A state's cell has two halves, `before` and `after`, which change places each time.

Where all iterations multiply by one matrix, several slots advance together. An iteration is then
cut into phases, between which the rows of all slots are multiplied at once:

    phase 1     left = sigmoid(x[i]) * h
    multiply    result = left @ u
    phase 2     next h = tanh(result)
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce

from ..ir import primitives as p
from ..ir.analysis import root_name, variables
from ..ir.builder import Builder
from ..ir.expr import Expr, Kind, node, rewrite, rewriter, substitute, walk
from ..ir.graph import Op
from ..ir.recurrences import Product, Products, states_in
from ..ir.sinks import Recurrence
from ..ir.step import Step
from ..ir.traverse import mapped
from . import tree
from .lower import Lowering, Out
from .names import Labels, Names
from .rows import Kernel, prepare_divisors
from .scope import Scope
from .statements import (
    ELEMENT,
    LOCAL,
    Assign,
    Block,
    Define,
    Function,
    If,
    Intrinsic,
    Statement,
    Store,
    call,
    element,
    intrinsic,
    local,
    names_read,
    rewritten,
)
from .targets import TYPES, Target
from .tree import Write

SLOT, SLOTS = intrinsic("slot"), intrinsic("slots")
_ITERATION, _TIME, _LATER = (
    intrinsic(f"slot.{name}", kind=Kind.INT) for name in ("iteration", "time", "later()")
)


@dataclass(frozen=True)
class Cell:
    kind: Kind
    width: Expr
    is_state: bool = False


@dataclass(frozen=True)
class Multiplication:
    left: Expr  # a table
    result: Expr
    product: Product


class Plan:
    """A table is a name for a cell, or for a half of one."""

    def __init__(self, op: Op, step: Step) -> None:
        assert isinstance(step.sink, Recurrence)
        self.labels = Labels()
        simplify = rewriter(
            lambda e: self.labels.taken_from(e) if e.op is p.LET else tree.cheaper(e)
        )
        self.sink = sink = mapped(step.sink, simplify)
        self.cells: list[Cell] = []
        self.tables: dict[Expr, tuple[str, int]] = {}  # each with its half and its cell
        self.phases: dict[int, list[Write]] = defaultdict(list)
        self.multiplications: dict[int, list[Multiplication]] = defaultdict(list)  # after a phase
        self.begin, self.end = list[Write](), list[Write]()
        self._builder, self._ready = Builder.of(op), dict[Expr, int]()
        self._products: dict[Product, Expr] = {}
        self._cut = Products(self._builder, sink, step.when).replacing(self._product)

        self._states, afters = dict[str, Expr](), list[Expr]()
        for state in sink.states:
            self.cells.append(Cell(state.next.kind, _width(state.column), is_state=True))
            self._states[state.name] = self._table(state.name, "before")
            afters.append(self._table(f"next_{state.name}", "after"))
        for state, after in zip(sink.states, afters, strict=True):
            self.begin.append(_filling(self._states[state.name], state.column, state.first))
            self._add(_filling(after, state.column, self._lowered(state.next)))
        for store in sink.stores:
            unknown = (t for t in p.conjuncts(store.when) if t not in p.conjuncts(step.when))
            stored = tree.store(store.target.ref, store.place, self._lowered(store.value))
            write = Write(tuple(filter(None, [store.place.column])), p.both(*unknown), stored)
            if store.levels == sink.over:
                self._add(write)
            else:
                self.end.append(write)

        inside = [write for writes in self.phases.values() for write in writes]
        products = (own.product for own in self.shared)
        matrices = (tree.each(own.var, tree.each(own.column, own.entry)) for own in products)
        each = tree.each(sink.over[-1], tree.block(tree.nest(inside), *matrices))
        root = tree.block(tree.nest(self.begin), each, tree.nest(self.end))
        for var in reversed(sink.outer):
            root = tree.each(var, root)
        self.root = tree.block(root, *(tensor.ref for tensor in sink.listing), self.count)

    @property
    def count(self) -> Expr:
        """Of the outer iterations. The host has checked that it does not overflow."""
        if self.sink.listing:
            return self.sink.listing[0].shape[0]
        return reduce(p.mul, (var.stop for var in self.sink.outer), p.ONE)

    @property
    def shared(self) -> list[Multiplication]:
        return [own for each in self.multiplications.values() for own in each]

    def _table(self, stem: str, half: str) -> Expr:
        """Of the latest cell."""
        table = local(self._builder.unused(f"{stem}_cell_"), self.cells[-1].kind)
        self.tables[table] = half, len(self.cells) - 1
        return table

    def _row(self, stem: str, column: Expr) -> Expr:
        self.cells.append(Cell(Kind.REAL, column.stop))
        return self._table(stem, "kept")

    def _lowered(self, value: Expr) -> Expr:
        states = {state.name: state for state in self.sink.states}
        names = [var.name for var in self.sink.over]

        def rule(e: Expr) -> Expr:
            if e.op is not p.STATE:
                return e
            loops = e.args[: len(e.args) - bool(states[e.value].column)]
            assert [var.stripped.name for var in loops] == names[: len(loops)], e
            return element(self._states[e.value], e.args[-1] if states[e.value].column else p.ZERO)

        return rewrite(self._cut(value), rule)

    def _phase_of(self, value: Expr) -> int:
        return max((self._ready.get(e, 0) for e in walk(value) if e.op is LOCAL), default=0)

    def _add(self, write: Write) -> int:
        """To the first phase that has all it reads."""
        self.phases[phase := self._phase_of(write.store.args[2])].append(write)
        return phase

    def _product(self, product: Product) -> Expr | None:
        if not states_in(product.left) or self.sink.over[-1].name not in product.left.reads:
            return None
        if product not in self._products:
            inner, value = product.inner_column, self._lowered(product.left)
            if value.op is ELEMENT and not self._phase_of(value):  # a state, which is ready
                left, phase = value.args[0], -1
            else:
                left = self._row("left", inner)
                phase = self._add(_filling(left, inner, value))
                self._ready[left] = phase + 1
            entry = product.entry
            *leading, _, last = p.indices_of(entry.args[1])
            copy = self._builder.tensors[root_name(entry)]
            if copy.wide and last.column and not variables(*leading) and not entry.anchored:
                result = self._row("product", product.column)
                self.multiplications[phase].append(Multiplication(left, result, product))
                self._ready[result] = phase + 1
                self._products[product] = element(result, product.column)
            else:
                term = p.mul(element(left, product.var), self._lowered(entry))
                self._products[product] = p.reduce(p.SUM, term, product.var)
        return self._products[product]


@lru_cache(maxsize=64)
def _plan(op: Op, number: int) -> Plan:
    return Plan(op, op.steps[number])


def plan_of(op: Op, step: Step) -> Plan:
    return _plan(op, next(at for at, own in enumerate(op.steps) if own is step))


def _width(column: Expr | None) -> Expr:
    return column.stop if column else p.ONE


def _filling(table: Expr, column: Expr | None, value: Expr) -> Write:
    return Write((column,) if column else (), p.TRUE, tree.store(table, column or p.ZERO, value))


def lowered(op: Op, plan: Plan, target: Target) -> Kernel:
    return _Writer(plan, target).kernel(op)


class _Writer:
    def __init__(self, plan: Plan, target: Target) -> None:
        self.plan, self.sink = plan, plan.sink
        self.names, self.scope = Names(sorted(plan.root.reads)), Scope()
        counts = (node(p.DIVIDER, Kind.DIVIDER, var.stop) for var in self.sink.outer[1:])
        self.dividers = prepare_divisors(
            plan.root, self.scope, self.names, () if self.sink.listing else counts
        )
        self.counters = {var: local(self.names.fresh(var.name), Kind.INT) for var in self.sink.over}
        self.lowering = Lowering(target, self.names, Labels(plan.labels))

    def kernel(self, op: Op) -> Kernel:
        plan, body = self.plan, Out()
        begin, end = (local(self.names.fresh(name), Kind.OPAQUE) for name in ("begin", "end"))
        matrices = {own: self._matrix(own.product, body) for own in plan.shared}
        body += (Function(begin, SLOT, self._begin()), Function(end, SLOT, self._run(plan.end)))
        steps = Out()
        for phase in sorted({*plan.phases, *plan.multiplications}):
            if writes := plan.phases.get(phase):
                own = self._run(writes, is_inside=True)
                steps.append(Intrinsic(intrinsic("slots.each"), (), (("const auto&", SLOT),), own))
            for one in plan.multiplications.get(phase, ()):
                sides = (self._cell(table, SLOTS) for table in (one.left, one.result))
                steps.append(call(SLOTS, "multiply", matrices[one], *sides))
        flags = f"{str(bool(plan.shared)).lower()}, {str(self.sink.reverse).lower()}"
        driver = intrinsic(f"recurrence.template run<{flags}>")
        body.append(Intrinsic(driver, (begin, end), (("auto&", SLOTS),), tuple(steps)))
        target, tables = self.lowering.target, self.lowering.tables
        return Kernel(op, plan.root, target, self.names, tuple(body), self.dividers, tables)

    def _matrix(self, product: Product, out: Out) -> Expr:
        corner = {product.var.name: p.ZERO, product.column.name: p.ZERO}
        tensor, place = substitute(product.entry, corner).args
        sizes = (place, product.var.stop, product.column.stop)
        values = (self.lowering.value(size, self.scope.inner(), None) for size in sizes)
        name = local(self.names.fresh(f"{root_name(tensor)}matrix"), Kind.OPAQUE)
        form = "recurrence.matrix({0}, {1}, {2}, {3})"
        out.append(Define(name, intrinsic(form, tensor.stripped, *values), mutable=True))
        return name

    def _cell(self, table: Expr, slot: Expr = SLOT) -> Expr:
        half, cell = self.plan.tables[table]
        return intrinsic(f"{{0}}.template {half}<{TYPES[table.kind]}>({cell})", slot)

    def _entered(self, is_inside: bool) -> tuple[Scope, Out]:
        """With the slot's loop variables."""
        sink, scope, out, rest = self.sink, self.scope.inner(), Out(), _ITERATION
        values: dict[Expr, Expr] = {}
        for var, listed in zip(sink.outer, sink.listing[1:], strict=False):
            values[var] = _entry(listed.ref)
        for var in reversed(() if sink.listing else sink.outer):
            values[var] = rest
            if var is not sink.outer[0]:
                divider = self.dividers[node(p.DIVIDER, Kind.DIVIDER, var.stop)]
                values[var], rest = (p.measure(op, rest, divider) for op in (p.MOD, p.DIV))
        for var, value in (*values.items(), *([(sink.over[-1], _TIME)] if is_inside else ())):
            scope.placed[var] = self.counters[var]
            out.append(Define(scope.placed[var], value))
        return scope, out

    def _stores(self, writes: Sequence[Write], scope: Scope, out: Out) -> None:
        root = tree.nest(writes)
        for var in (var for var in self.sink.over if var in scope.placed):
            root = scope.unshadowed(root, var)
        self.lowering.stores(root, scope.counting(root), out)

    def _with_tables(self, block: Sequence[Statement]) -> Block:
        def rule(statement: Statement) -> Iterator[Statement]:
            if isinstance(statement, Store) and statement.tensor in self.plan.tables:
                yield Assign(element(statement.tensor, statement.position), statement.value)
            else:
                yield statement

        used = (table for table in self.plan.tables if table.name in names_read(block))
        tables = (Define(local(t.name, Kind.OPAQUE), self._cell(t), mutable=True) for t in used)
        return (*tables, *rewritten(tuple(block), rule))

    def _begin(self) -> Block:
        scope, out = self._entered(False)
        self._stores(self.plan.begin, scope, out)
        ends = [self.lowering.prepared(end, scope, out) for end in self.sink.over[-1].args]
        block = self._with_tables([*out, call(SLOT, "run", *ends)])
        if not self.sink.listing:
            return block
        return (If(p.test(p.NE, _entry(self.sink.listing[0].ref), p.ZERO), block),)

    def _run(self, writes: Sequence[Write], is_inside: bool = False) -> Block:
        scope, out = self._entered(is_inside)
        if is_inside:
            out += self._prefetches(writes, scope)
        self._stores(writes, scope, out)
        return self._with_tables(out)

    def _prefetches(self, writes: Sequence[Write], scope: Scope) -> Iterator[Statement]:
        """For the rows that a later iteration will read, where only arithmetic tells them."""
        time = self.sink.over[-1]
        later = scope.inner()
        later.placed[time] = _LATER
        for load in walk(*(write.store.args[2] for write in writes)):
            is_row = load.op is p.LOAD and load.kind is Kind.REAL and load.column
            if not is_row or load.anchored or load.args[0].stripped.op is not p.NAME:
                continue
            indices = p.indices_of(load.args[1])
            if time in indices and all(
                index in (*self.sink.over, load.column) for index in indices
            ):
                assert load.column is not None
                parts = (substitute(load.args[1], {load.column.name: p.ZERO}), load.column.stop)
                start, width = (self.lowering.value(part, later.inner(), None) for part in parts)
                yield call(SLOT, "prefetch", load.args[0].stripped, start, width)


def _entry(listed: Expr) -> Expr:
    return node(p.LOAD, Kind.INT, listed, _ITERATION, value=Kind.INT.limits)
