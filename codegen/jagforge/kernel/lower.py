"""Turns expressions of the graph into statements, for numbers and rows on every device.

Each scope first computes what `placement` puts there. What remains is computed where it is used: a
guard becomes an `if` that fails, a reduction becomes a loop, and a value that is needed twice gets
a name. Statements are appended to a list, `out`, and what is returned can be evaluated after them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from ..ir import primitives as p
from ..ir.analysis import always_holds, arms
from ..ir.expr import FLOATS, INTEGERS, SCALARS, Expr, Kind, node, walk
from ..ir.slices import SLICE
from . import tree
from .names import Labels, Names
from .placement import Placement, can_be_named, is_worth_a_name, placements
from .scope import Scope, Table
from .statements import (
    CALL,
    SATURATED,
    Accumulate,
    Allocate,
    Assign,
    Define,
    Fail,
    Function,
    If,
    Intrinsic,
    Loop,
    LoopKind,
    Return,
    Space,
    Statement,
    Store,
    Total,
    element,
    intrinsic,
    local,
)
from .targets import Target

_PROBLEMS = {p.BELOW: "out_of_range", p.FITS: "too_narrow", p.NOT: "overflows", p.GE: "too_low"}

Out = list[Statement]
Body = Callable[[Expr, Scope, Out], None]  # writes one iteration, given the loop's expression


class Lowering:
    """Of one function."""

    def __init__(self, target: Target, names: Names, labels: Labels) -> None:
        self.target, self.names, self.labels = target, names, labels
        self.tables = 0

    # Values that are computed where they are used

    def value(self, expr: Expr, scope: Scope, out: Out | None) -> Expr:
        """With no `out`, the expression must need no statement."""
        if known := scope.lowered.get(expr) or scope.placed.get(expr):
            return known
        if table := scope.tables.get(expr):
            return element(table.name, scope.placed[table.var])
        value = self._computed(expr, scope, out)
        wanted = expr in self.labels or value.op is CALL or is_worth_a_name(value, scope.uses[expr])
        if out is not None and wanted and can_be_named(value):
            value = self._defined(expr, value, scope, out)
        scope.lowered[expr] = value
        return value

    def _briefly(self, expr: Expr, scope: Scope, out: Out | None) -> Expr:
        """For a value that is not always computed: as one expression, if it can be."""
        return self.value(expr, scope, out if expr.can_fail or scope.has_loop(expr) else None)

    def _computed(self, expr: Expr, scope: Scope, out: Out | None) -> Expr:
        if expr.op.lazy:
            return self._choice(expr, scope, out)
        if expr.op is p.GUARD or expr.op.binds:
            assert out is not None
            if memo := scope.memos.get(expr):
                return node(CALL, expr.kind, memo.name, scope.placed[memo.var])
            if expr.op is p.GUARD:
                return self._guarded(expr, scope, out)
            return (self._fold if expr.op is p.FOLD else self._reduction)(expr, scope, out)
        operands = [self.value(operand, scope, out) for operand in scope.operands(expr)]
        if expr.op.transparent and expr.op is not p.UNWRAP:
            return operands[0]
        if expr.op is p.NOT and operands[0].op is p.CONST:  # by a condition around it
            return p.negation(operands[0])
        return expr.with_args((*operands, *expr.args[len(operands) :]))

    def _name(self, expr: Expr, counters: Iterable[Expr], kind: Kind | None = None) -> Expr:
        """For a value that changes with these counters."""
        name = self.names.fresh(self.labels.description(expr))
        span = (expr.low, expr.high) if expr.kind in INTEGERS else None
        return local(name, kind or expr.kind, *counters, span=span)

    def _defined(self, expr: Expr, value: Expr, scope: Scope, out: Out) -> Expr:
        name = self._name(expr, (c for c in scope.counters.values() if c.name in value.reads))
        out.append(Define(name, value))
        return name

    def _guarded(self, guard: Expr, scope: Scope, out: Out) -> Expr:
        body, condition, *shown = guard.args
        if (fails := p.negation(self.value(condition, scope, out))) is not p.FALSE:
            failing, inner = Out(), scope.inner()
            values = tuple(self._briefly(value, inner, failing) for value in shown)
            name = f"{self.labels.subject(condition)}_{_PROBLEMS.get(condition.op, 'is_wrong')}"
            out.append(If(fails, (*failing, Fail(name, guard.value, values))))
            scope.lowered[condition] = p.TRUE
        return self.value(body, scope, out)

    def _choice(self, expr: Expr, scope: Scope, out: Out | None) -> Expr:
        condition = expr.args[0]
        test = self.value(condition, scope, out)
        # Vectors can take a choice that differs between iterations only if both arms may be run.
        varies = expr.kind in SCALARS and scope.loops and scope.loops[-1] in scope.free(condition)
        eager = varies and not self.target.has_checks and all(map(scope.is_safe, expr.args[1:]))
        values, blocks = {True: p.TRUE, False: p.FALSE}, {True: Out(), False: Out()}
        for arm, outcome in arms(expr):
            holds = condition if outcome else p.negation(condition)
            inner = scope.inner() if eager else scope.assuming(holds)
            values[outcome] = self._briefly(arm, inner, None if out is None else blocks[outcome])
        if out is None or not any(blocks.values()):
            if eager and test.op is not p.CONST and values != {True: p.TRUE, False: p.FALSE}:
                return node(p.SELECT, expr.kind, test, values[True], values[False])
            if expr.op is p.IF:
                return p.choice(test, values[True], values[False])
            return p.both(test, values[True]) if expr.op is p.AND else p.either(test, values[False])
        result = self._name(expr, scope.counters_of(expr))
        out.append(Define(result, p.blank(expr), mutable=True))
        body, otherwise = ((*blocks[way], Assign(result, values[way])) for way in (True, False))
        out.append(If(test, body, otherwise))
        return result

    def check(self, expr: Expr, scope: Scope, out: Out) -> None:
        """Evaluates it for its guards alone."""
        if not expr.can_fail:
            return
        if expr.op is p.AND and always_holds(expr.args[0]):
            for part in expr.args:
                self.check(part, scope, out)
        elif expr.op is p.OR or (expr.op is p.IF and not expr.args[2].can_fail):
            test, arm = self.value(expr.args[0], scope, out), Out()
            self.check(expr.args[1], scope.inner(), arm)
            if arm:
                out.append(If(p.negation(test) if expr.op is p.OR else test, tuple(arm)))
        else:
            self.value(expr, scope, out)

    # Values that are computed ahead

    def prepare(
        self,
        root: Expr,
        scope: Scope,
        out: Out,
        untabled: Expr | None = None,
        whole: Expr | None = None,
        is_guard: bool = False,
    ) -> None:
        """Computes what belongs in `scope` of all that `root` needs: see `placements`."""
        if not self.target.has_checks:
            found = placements(root, scope, self.target, self.labels, untabled, whole, is_guard)
            for placement in found:
                self.place(placement, scope, out)

    def place(self, placement: Placement, scope: Scope, out: Out) -> None:
        expr, guard, var = placement.expr, placement.guard, placement.var
        if var is None:
            scope.placed[expr] = self._number(expr, guard, scope, out)
        elif placement.memoized:
            scope.memos[expr] = Table(self._function(expr, var, scope, out), var)
        else:
            scope.tables[expr] = Table(self._table(expr, var, guard, scope, out), var)
        scope.lowered.pop(expr, None)
        if guard is not p.TRUE and expr.kind not in FLOATS:
            scope.partial |= {expr}

    def prepared(self, root: Expr, scope: Scope, out: Out) -> Expr:
        self.prepare(root, scope, out)
        return self.value(root, scope, out)

    @contextmanager
    def _when(self, guard: Expr, scope: Scope, out: Out) -> Iterator[tuple[Scope, Out]]:
        """The scope and the statements of a block that runs if the guard holds."""
        if scope.has_loop(guard) and guard not in scope.lowered:
            # In a scope of its own, since what this places is computed only as the guard needs it.
            self.prepare(guard, own := scope.inner(), out, is_guard=True)
            scope.lowered[guard] = self.value(guard, own, out)
        if (test := self.value(guard, scope, None)) is p.TRUE:
            yield scope, out
            return
        yield scope.assuming(guard), (body := Out())
        out.append(If(test, tuple(body)))

    def _number(self, expr: Expr, guard: Expr, scope: Scope, out: Out) -> Expr:
        if guard is p.TRUE:
            value = self._briefly(expr, scope, out)
            return value if value.op.variable else self._defined(expr, value, scope, out)
        if not (scope.has_loop(expr) or scope.has_loop(guard)):
            test = self.value(guard, scope, None)
            value = self.value(expr, scope.assuming(guard), None)
            return self._defined(expr, p.choice(test, value, p.blank(expr)), scope, out)
        name = self._name(expr, scope.counters_of(expr, guard))
        out.append(Define(name, p.blank(expr), mutable=True))
        with self._when(guard, scope, out) as (inner, body):
            body.append(Assign(name, self.value(expr, inner, body)))
        return name

    def _function(self, expr: Expr, var: Expr, scope: Scope, out: Out) -> Expr:
        name = local(self.names.fresh(f"{self.labels.description(expr)}_at"), expr.kind)
        inner, body = self.entering(var, scope), Out()
        body.append(Return(self.prepared(inner.unshadowed(expr, var), inner, body)))
        out.append(Function(name, inner.placed[var], tuple(body)))
        return name

    def _table(self, expr: Expr, var: Expr, guard: Expr, scope: Scope, out: Out) -> Expr:
        hidden = scope.placed.get(var)  # the counter of an outer loop over the same range
        table = self._name(expr, (c for c in scope.counters_of(expr, guard) if c is not hidden))
        out.append(Allocate(table, Space.SCRATCH, *self._range(var, scope, None), self.tables))
        self.tables += 1
        if var in scope.free(guard):
            inner, entry = scope.inner(), p.choice(guard, expr, p.blank(expr))
            self.prepare(tree.each(var, guard), inner, out, var, whole=tree.each(var, entry))
            self._fill(table, entry, var, inner, out)
        else:
            with self._when(guard, scope, out) as (inner, body):
                self._fill(table, expr, var, inner, body)
        return table

    def _fill(self, table: Expr, value: Expr, var: Expr, scope: Scope, out: Out) -> None:
        def assign(value: Expr, inner: Scope, body: Out) -> None:
            computed = self.prepared(value, inner, body)
            body.append(Assign(element(table, inner.placed[var]), computed))

        if var.op is p.COLUMN and tree.is_index_loop(value):
            if value.kind is Kind.REAL and not self.target.columns_outermost:
                total = Total(table, value.value, self.value(var.stop, scope, None))
                return self._reduce(value, total, scope, out)
            ends = tree.block(*value.args[1].args)  # one range for all columns
            self.prepare(ends, scope, out, whole=tree.each(var, value))
        out.append(self.loop(var, value, scope, out, assign))

    # Loops

    def entering(self, var: Expr, scope: Scope) -> Scope:
        name = self.names.counter(var.name, (counter.name for counter in scope.counters.values()))
        counter = node(var.op, Kind.INT, *var.args, value=name, stated=(var.low, var.high))
        return scope.entering(var, counter)

    def _range(self, var: Expr, scope: Scope, out: Out | None) -> tuple[Expr, Expr]:
        if var is scope.outer and scope.claim:
            return scope.claim
        return self.value(var.start, scope, out), self.value(var.stop, scope, out)

    def loop(self, var: Expr, inside: Expr, scope: Scope, out: Out, write: Body) -> Loop:
        """The caller adds it to `out`, which has got what its range needs."""
        start, stop = self._range(var, scope, out)
        inner, body = self.entering(var, scope), Out()
        if var.op is p.COLUMN:
            kind = LoopKind.ROW
        else:
            kind, inside = LoopKind.PARALLEL, inner.unshadowed(inside, var)
        write(inside, inner.counting(inside), body)
        kind = LoopKind.SERIAL if self.target.has_checks else kind
        return Loop(inner.placed[var], start, stop, tuple(body), kind)

    def _reduction(self, expr: Expr, scope: Scope, out: Out) -> Expr:
        term, var = expr.args
        if expr.value is p.ALL:  # of checks, which hold if they pass
            out.append(self.loop(var, term, scope, out, self.check))
            return p.TRUE
        is_exact = expr.value is p.SUM and expr.kind in INTEGERS
        name = self._name(expr, scope.counters_of(expr), Kind.SUM if is_exact else None)
        self._reduce(expr, Total(name, expr.value), scope, out)
        return node(SATURATED, expr.kind, name) if is_exact else name

    def _reduce(self, expr: Expr, total: Total, scope: Scope, out: Out) -> None:
        identity, column = total.reducer.identity(expr.kind), expr.column
        in_table = total.width is not None

        def add(term: Expr, inner: Scope, body: Out) -> None:
            value = self.prepared(term, inner, body)
            place = element(total.name, inner.placed[column]) if column and in_table else total.name
            body.append(Accumulate(place, total.reducer, value))

        def iteration(term: Expr, inner: Scope, body: Out) -> None:
            if column and term.op is p.IF and term.args[2] is identity and not inner.knows(term):
                # A row that its `if` leaves out is not even read.
                self.prepare(term.args[0], inner, body, whole=term)
                test = self.value(term.args[0], inner, body)
                iteration(term.args[1], inner.assuming(term.args[0]), taken := Out())
                body.append(If(test, tuple(taken)))
            elif column and in_table:
                self.prepare(tree.each(column, term), inner, body)
                body.append(self.loop(column, term, inner, body, add))
            else:
                add(term, inner, body)

        loop = self.loop(expr.args[1], expr.args[0], scope, out, iteration)
        out.append(replace(loop, total=total))

    def _fold(self, fold: Expr, scope: Scope, out: Out) -> Expr:
        first, step, accumulator, var = fold.args
        name = self._name(fold, scope.counters_of(fold))
        if not self.target.has_checks:
            # No guard of a placed value has counted its uses in here, so it may not be computed.
            kept = {e: v for e, v in scope.placed.items() if e.op.variable or e.op is p.DIVIDER}
            scope = Scope(scope.free, kept, loops=scope.loops)
            self.prepare(tree.block(first, *var.args), scope, out)
        out.append(Define(name, self.value(first, scope, out), mutable=True))

        def iteration(step: Expr, inner: Scope, body: Out) -> None:
            for known in (inner.placed, inner.lowered):
                for stale in [e for e in known if accumulator.name in e.reads]:
                    del known[stale]  # of an outer fold, whose accumulator has the same name
            inner.placed[accumulator] = name
            body.append(Assign(name, self.prepared(step, inner, body)))

        out.append(replace(self.loop(var, step, scope, out, iteration), kind=LoopKind.SERIAL))
        return name

    # Stores

    def stores(self, root: Expr, scope: Scope, out: Out) -> None:
        """Writes a tree: see tree.py."""
        self._read_old_values(root, scope, out)
        self.prepare(root, scope, out)
        self._stores(root, scope, out)

    def _read_old_values(self, root: Expr, scope: Scope, out: Out) -> None:
        """An iteration that updates a place reads it once, before it stores anything."""
        loads = [e for e in walk(root) if e.op is p.LOAD and e not in scope.tables]
        old = [
            Placement(load, guard, load.column)
            for guard, store in tree.own_stores(root)
            for load in loads
            if all(a.plain is b.plain for a, b in zip(load.args, store.args, strict=False))
        ]
        if sliced := [own.expr.args[1] for own in old if own.expr.args[1].op is SLICE]:
            ends = (end for place in sliced for end in (place.args[0], place.args[1].stop))
            self.prepare(tree.block(*ends), scope, out, whole=root)
        for placement in old:
            self.place(placement, scope, out)
        if old and self.target.meetings:
            threads = self.target.meetings[bool(scope.loops)]
            out.append(Intrinsic(intrinsic("__syncwarp"), (intrinsic(threads),)))

    def _stores(self, part: Expr, scope: Scope, out: Out) -> None:
        if part.op is tree.BLOCK:
            for each in part.args:
                self._stores(each, scope, out)
        elif part.op is tree.WHEN:
            with self._when(part.args[0], scope, out) as (inner, body):
                self._stores(part.args[1], inner, body)
        elif part.op is tree.EACH:
            out.append(self.loop(part.args[1], part.args[0], scope, out, self.stores))
        else:
            out.append(Store(*(self.value(operand, scope, out) for operand in part.args)))
