"""Writes the statements of a kernel, from the outermost scope inwards."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

from ...ir import primitives as p
from ...ir.analysis import root_name, unused_name
from ...ir.expr import FLOATS, Expr, Kind, node
from ..cpp import identifier
from ..rows import tree
from ..rows.liveness import needed, stays_in_place, useful
from ..rows.scope import Scope, Table
from .code import (
    REDUCERS,
    TYPES,
    Assign,
    Closure,
    Define,
    Evaluate,
    For,
    If,
    Return,
    Statement,
    Value,
    code,
    entry,
    splat,
)
from .placement import Use, is_along_row, place
from .prefetch import upcoming
from .values import Vectors, number, row_of


def _named(text: str, kind: Kind = Kind.INT) -> Expr:
    return p.name(text, kind)


FIRST, LAST = _named("first_"), _named("last_")  # a thread's part of a shared loop
BEGIN, END = _named("begin_"), _named("end_")  # and of the outermost loop
_LANES, _BLOCK, _GROUP, _K = map(_named, ("lanes_", "block_", "group_", "k_"))
_TOTAL, _TOTALS = _named("total_", Kind.REAL), _named("totals_", Kind.REAL)
_BLOCK_SIZE, _GROUP_SIZE = code("block_.kSize"), code("simd::kGroup")
_PART = ("jf::Worker& worker_", "i64 first_", "i64 last_")
_FIXED_NAMES = (
    "begin_",
    "end_",
    "part_",
    "operands_",
    "first_",
    "last_",
    "lanes_",
    "block_",
    "group_",
    "k_",
    "total_",
    "totals_",
    "worker_",
)

# Writes a loop over a part of a range, in a scope.
Loop = Callable[[Expr, Expr, Scope], list[Statement]]


@dataclass(frozen=True)
class Access:
    """What a kernel can do with its tensors, by their names."""

    rows: frozenset[str]  # load and store vectors
    indices: frozenset[str]  # read ahead
    flags: frozenset[str]  # load vectors of bools


class Lowering:
    def __init__(self, labels: Mapping[Expr, str], access: Access, taken: Iterable[str]) -> None:
        self.labels, self.access = labels, access
        self.taken = {*map(identifier, taken), *_FIXED_NAMES}
        self.counters: set[str] = set()
        self.tables = 0
        self.read_ahead: set[str] = set()

    # Names

    def name_for(self, expr: Expr) -> Expr:
        stem = identifier(self.labels.get(expr) or _stem(expr.stripped))
        if stem in self.taken | self.counters:
            stem = unused_name(f"{stem.rstrip('_')}_", self.taken | self.counters)
        self.taken.add(stem)
        return _named(stem, expr.kind)

    def enter(self, var: Expr, scope: Scope) -> Scope:
        """Loops that are not nested use the same name for their variable."""
        around = {name.name for name in scope.values.values() if name.op is p.NAME}
        name = unused_name(identifier(var.name), self.taken | around)
        self.counters.add(name)
        return scope.entering(var, _named(name))

    # Scopes

    def prepare(self, root: Expr, scope: Scope, untabled: Expr | None = None) -> list[Statement]:
        """Computes what belongs in `scope` of all that `root` needs, and adds it there."""
        body: list[Statement] = []
        root = tree.block(root)
        uses = place(root, scope, self.labels, untabled)
        ends = {end for use in uses if use.var for end in use.var.args}
        for use in uses:
            guard = self._guard(root, use, scope)
            if stays_in_place(use.expr, guard):
                continue
            # A loop that only tells whether to compute a value early costs more than it saves.
            if scope.has_loop(guard) and not (use.expr in ends or scope.has_loop(use.expr)):
                continue
            if use.var:
                self._define_table(use.expr, use.var, guard, scope, body)
            else:
                self._define_number(use.expr, guard, scope, body)
        return body

    def _guard(self, root: Expr, use: Use, scope: Scope) -> Expr:
        expr, var = use.expr, use.var
        if not all(map(scope.is_safe, (expr, *(var.args if var else ())))):
            return needed(root, expr, var, scope)
        loops = scope.has_loop(expr)
        return useful(root, expr, var, scope, by_entry=loops) if var or loops else p.TRUE

    def _guarded(
        self, guard: Expr, scope: Scope, inside: list[Statement], body: list[Statement]
    ) -> None:
        if guard is p.TRUE:
            body += inside
            return
        if scope.has_loop(guard):
            scope = scope.inner()
            body += self.prepare(guard, scope)
        test, last = number(guard, scope), body[-1] if body else None
        if isinstance(last, If) and last.condition is test:
            last.body.extend(inside)
        else:
            body.append(If(test, inside))

    def _define_number(self, expr: Expr, guard: Expr, scope: Scope, body: list[Statement]) -> None:
        name, inside = self.name_for(expr), list[Statement]()
        value, blank = self._value(expr, scope, inside), code("{T}{{}}", kind=expr.kind)
        if guard is p.TRUE:
            body += [*inside, Define(TYPES[expr.kind], name, value)]
        elif isinstance(value, Expr) and not inside and not scope.has_loop(guard):
            body.append(
                Define(TYPES[expr.kind], name, p.choice(number(guard, scope), value, blank))
            )
        else:
            body.append(Define(TYPES[expr.kind], name, blank, mutable=True))
            self._guarded(guard, scope, [*inside, Assign(name, value)], body)
        scope.values[expr] = name
        scope.partial |= {expr} if guard is not p.TRUE and expr.kind not in FLOATS else set()

    def _slot(self) -> Expr:
        """The number of a further piece of each worker's memory."""
        self.tables += 1
        return p.const(self.tables - 1)

    def _define_table(
        self, expr: Expr, var: Expr, guard: Expr, scope: Scope, body: list[Statement]
    ) -> None:
        name, slot = self.name_for(expr), self._slot()
        taken = code("worker_.table<{T}>({0}, {1}, {2})", slot, *_range(var, scope), kind=expr.kind)
        # Ahead of the last condition, so that the next can join that if it is the same.
        ahead = bool(body) and isinstance(body[-1], If) and scope.partial.isdisjoint(var.args)
        body.insert(len(body) - ahead, Define("auto", name, taken))
        if var in scope.free(guard):
            inner = scope.inner()
            body += self.prepare(tree.each(var, guard), inner, untabled=var)
            body += self._fill(name, p.choice(guard, expr, p.blank(expr)), var, inner)
        else:
            self._guarded(guard, scope, self._fill(name, expr, var, scope), body)
        scope.tables[expr] = Table(name, var)
        scope.partial |= {expr} if guard is not p.TRUE and expr.kind not in FLOATS else set()

    def statements(self, part: Expr, scope: Scope) -> list[Statement]:
        """Of a part of the tree, whose scope has been prepared."""
        if part.op is tree.BLOCK:
            return [line for inner in part.args for line in self.statements(inner, scope)]
        if part.op is tree.WHEN:
            return [If(number(part.args[0], scope), self.statements(part.args[1], scope))]
        if part.op is tree.STORE:
            return [Evaluate(code("{0}.store({1}, {2})", *(number(a, scope) for a in part.args)))]
        inside, var = part.args
        if var.op is p.COLUMN and (stored := self._store_rows(inside, var, scope)):
            return stored
        return self._shared(var, inside, scope, self.loop(var, inside, self.statements))

    # Loops

    def loop(
        self,
        var: Expr,
        root: Expr,
        finish: Callable[[Expr, Scope], list[Statement]],
        shares: bool = False,
    ) -> Loop:
        """One iteration at a time: `finish` uses `root` once its scope is prepared."""

        def write(start: Expr, stop: Expr, scope: Scope) -> list[Statement]:
            inner = replace(self.enter(var, scope), shares=shares)
            inside = inner.unshadowed(root, var)
            body = self._prefetch(inside, var, inner)
            body += self.prepare(inside, inner)
            return [For(inner.values[var], start, stop, body + finish(inside, inner))]

        return write

    def _shared(self, var: Expr, root: Expr, scope: Scope, loop: Loop) -> list[Statement]:
        """For a loop that reduces nothing."""
        if not _is_shared(var, scope):
            return loop(*_range(var, scope), scope)
        chunk = code("jf::Worker::kNestedChunk" if _has_nest(root, scope) else "jf::Worker::kChunk")
        body = loop(FIRST, LAST, replace(scope, shares=False))
        return [
            Evaluate(Closure("worker_.share", (*_range(var, scope), chunk), _PART, body, False))
        ]

    def _prefetch(
        self, root: Expr, var: Expr, scope: Scope, in_block: bool = False
    ) -> list[Statement]:
        """Rows that a loop further out goes through again are in the cache, unless gathered."""
        body: list[Statement] = []
        around = {e.name for e in scope.values if e.op is p.INDEX and e is not scope.outer}
        innermost = not _has_nest(root, scope)
        rows = upcoming(root, var, scope, self.access.rows, self.access.indices)
        for row in rows if var.op is p.INDEX else ():
            if row.indices or (innermost and around <= row.reads):
                self.read_ahead |= row.indices
                extent = _BLOCK if in_block else row.width
                body.append(Evaluate(code("{0}.prefetch({1}, {2})", row.tensor, row.start, extent)))
        return body

    def _vectors(self, roots: list[Expr], var: Expr, scope: Scope, lanes: Expr = _LANES) -> Vectors:
        def new_name(expr: Expr) -> Expr:
            return self.enter(var, scope).values[var] if expr is var else self.name_for(expr)

        return Vectors(roots, var, lanes, scope, self.access.rows, self.access.flags, new_name)

    def _store_rows(self, part: Expr, column: Expr, scope: Scope) -> list[Statement]:
        """Nothing, unless all of its stores can be made a vector at a time."""
        stores = [store.args for store in tree.stores_in(part)]
        vectors = self._vectors([value for _, _, value in stores], column, scope)
        for tensor, position, value in stores:
            start = row_of(position, column, scope)
            if not start or tensor.op is not p.NAME or tensor.name not in self.access.rows:
                return []
            if value.kind is not Kind.REAL and column in scope.free(value):
                return []
            row = vectors(p.convert(value, Kind.REAL))
            line = code("{0}.store({1}, {2}, {3})", tensor, number(start, scope), _LANES, row)
            vectors.body.append(Evaluate(line))
        return [_for_vectors(column, *_range(column, scope), vectors.body)]

    # Tables

    def _fill(self, table: Expr, value: Expr, var: Expr, scope: Scope) -> list[Statement]:
        real = value.kind is Kind.REAL
        if real and value.op is p.REDUCE and var.op is p.COLUMN and not is_along_row(value):
            return self._reduce_rows(table, value, var, scope)

        def in_vectors(start: Expr, stop: Expr, inner: Scope) -> list[Statement]:
            vectors = self._vectors([value], var, inner)
            line = Evaluate(code("simd::store({0}, {1}, {2})", table, _LANES, vectors(value)))
            return [_for_vectors(var, start, stop, [*vectors.body, line])]

        def in_groups(start: Expr, stop: Expr, inner: Scope) -> list[Statement]:
            return self._reduce_in_groups(table, value, var, start, stop, inner)

        def assign(root: Expr, inner: Scope) -> list[Statement]:
            return [Assign(entry(table, inner.values[var]), number(root, inner))]

        loop = self.loop(var, value, assign)
        if real and not scope.has_loop(value):
            loop = in_vectors
        elif real and is_along_row(value) and not scope.has_loop(value.args[0]):
            uniform = var.op is p.INDEX and var not in scope.free(value.args[1])
            loop = in_groups if uniform and not scope.has_function(value) else loop
        return self._shared(var, value, scope, loop)

    def _reduce_in_groups(
        self, table: Expr, reduction: Expr, var: Expr, start: Expr, stop: Expr, scope: Scope
    ) -> list[Statement]:
        """Reduces the rows of several iterations at once, so that they share loads and overlap."""
        (term, column), inner = reduction.args, self.enter(var, scope)
        counter = inner.values[var]
        latest = node(p.MIN, Kind.INT, p.add(_GROUP, _K), p.sub(stop, p.ONE))
        setup: list[Statement] = [Define("i64", counter, latest)]
        setup += self._prefetch(term, var, inner)
        setup += self.prepare(tree.each(column, term), inner, untabled=column)
        arrays: list[Statement] = []
        own = {expr for expr in inner.values if var in inner.free(expr) or expr not in scope.values}
        parts = dict.fromkeys(o for e in inner.remaining(tree.block(term)) for o in e.operands)
        for expr in [expr for expr in parts if expr in own]:
            stem = f"{inner.values[expr].name.rstrip('_')}_of_"
            array = _named(unused_name(stem, self.taken), expr.kind)
            self.taken.add(array.name)
            arrays.append(Define(TYPES[expr.kind], array, count=_GROUP_SIZE))
            setup.append(Assign(entry(array, _K), inner.values[expr]))
            inner.values[expr] = entry(array, _K)
        if (
            any(e in inner.tables and inner.tables[e].var is var for e in parts)
            and var not in parts
        ):
            inner.values[var] = latest
        vectors = self._vectors([term], column, inner)
        total = vectors.combined(reduction.value, _TOTAL, term)
        reduce = Closure(
            f"simd::reduce_group<{REDUCERS[reduction.value]}>",
            (code("&{0}", entry(table, _GROUP)), number(column.stop, scope)),
            ("Vec total_", "auto lanes_", "int k_"),
            [*vectors.body, Return(total)],
        )
        body = [*arrays, For(_K, p.ZERO, _GROUP_SIZE, setup, unrolled=True), Evaluate(reduce)]
        return [For(_GROUP, start, stop, body, step=_GROUP_SIZE)]

    def _reduce_rows(
        self, row: Expr, reduction: Expr, column: Expr, scope: Scope
    ) -> list[Statement]:
        var, width = reduction.args[1], number(column.stop, scope)
        in_memory = scope.has_loop(reduction.args[0])
        write = self._reduce_in_memory if in_memory else self._reduce_in_registers
        shared = _is_shared(var, scope)
        if not shared and not (reduction.value is p.SUM and _may_be_long(var)):
            return write(row, reduction, column, *_range(var, scope), scope)
        body = write(row, reduction, column, FIRST, LAST, scope)
        args, params = (*_range(var, scope), row, width), (*_PART, "jf::Table<real> part_")
        if shared:
            function = f"worker_.reduce_rows<{REDUCERS[reduction.value]}>"
            return [Evaluate(Closure(function, args, params, body, False))]
        memory = (_named("worker_"), self._slot())
        return [Evaluate(Closure("simd::sum_rows", (*memory, *args), params[1:], body))]

    def _terms(
        self,
        reducer: p.Reducer,
        term: Expr,
        column: Expr,
        scope: Scope,
        add: Callable[[Expr, Scope], Statement],
    ) -> list[Statement]:
        """One iteration of a reduction of rows. Where its `if` fails, it skips the row."""
        identity = reducer.identity(Kind.REAL)
        skips = term.op is p.IF and term.args[2] is identity and not term.args[0].column
        if not skips or scope.knows(term):
            return [*self.prepare(tree.each(column, term), scope), add(term, scope)]
        body, inner = self.prepare(term.args[0], scope), scope.inner()
        taken = self._terms(reducer, term.args[1], column, inner, add)
        return [*body, If(number(term.args[0], scope), taken)]

    def _reduce_in_registers(
        self, row: Expr, reduction: Expr, column: Expr, start: Expr, stop: Expr, scope: Scope
    ) -> list[Statement]:
        """Goes through the range once for each block of columns."""
        (term, var), total, lanes = reduction.args, entry(_TOTALS, _K), entry(_BLOCK, _K)
        row, reducer = _PART_ROW if start is FIRST else row, REDUCERS[reduction.value]

        def add(term: Expr, inner: Scope) -> Statement:
            vectors = self._vectors([term], column, inner, lanes)
            combined = vectors.combined(reduction.value, total, term)
            return For(
                _K, p.ZERO, _BLOCK_SIZE, [*vectors.body, Assign(total, combined)], unrolled=True
            )

        inner = self.enter(var, scope)
        iteration = self._prefetch(term, var, inner, in_block=True)
        iteration += self._terms(reduction.value, inner.unshadowed(term, var), column, inner, add)
        size = sum(column in scope.free(expr) for expr in scope.remaining(term))
        most = 2 if scope.has_function(term) or size > 12 else 8
        width = number(column.stop, scope)
        params = ("auto block_", "Vec* totals_", f"i64 {identifier(inner.values[var].name)}")
        function = f"simd::reduce_blocks<{reducer}, {most}>"
        return [Evaluate(Closure(function, (row, start, stop, width), params, iteration))]

    def _reduce_in_memory(
        self, row: Expr, reduction: Expr, column: Expr, start: Expr, stop: Expr, scope: Scope
    ) -> list[Statement]:
        """Goes through the range once, because each term has loops of its own."""
        (term, var), ends = reduction.args, _range(column, scope)
        row = _PART_ROW if start is FIRST else row

        def put(value: Expr) -> Statement:
            return Evaluate(code("simd::store({0}, {1}, {2})", row, _LANES, value))

        def add(term: Expr, inner: Scope) -> Statement:
            vectors = self._vectors([term], column, inner)
            total = vectors.combined(
                reduction.value, code("simd::load({0}, {1})", row, _LANES), term
            )
            return _for_vectors(column, *ends, [*vectors.body, put(total)])

        inner = self.enter(var, scope)
        iteration = self._prefetch(term, var, inner)
        iteration += self._terms(reduction.value, inner.unshadowed(term, var), column, inner, add)
        identity = splat(reduction.value.identity(Kind.REAL))
        return [
            _for_vectors(column, *ends, [put(identity)]),
            For(inner.values[var], start, stop, iteration),
        ]

    # Numbers

    def _value(self, expr: Expr, scope: Scope, body: list[Statement]) -> Value:
        """What must run before the value is used is added to `body`."""
        if expr.op is p.FOLD:
            return self._fold(expr, scope, body)
        if expr.op is not p.REDUCE:
            return number(expr, scope)
        var = expr.args[1]
        exact = expr.kind is Kind.INT and expr.value is p.SUM
        type_ = "__int128" if exact else TYPES[expr.kind]
        if _is_shared(var, scope):
            inside: list[Statement] = []
            inside.append(Return(self._reduce(expr, type_, FIRST, LAST, scope, inside)))
            function = f"worker_.reduce<{REDUCERS[expr.value]}, {type_}>"
            value: Value = Closure(function, _range(var, scope), _PART, inside, False)
        else:
            value = self._reduce(expr, type_, *_range(var, scope), scope, body)
        if not exact:
            return value
        if isinstance(value, Closure):
            body.append(Define(type_, total := self.name_for(_WHOLE_SUM), value))
            value = total
        return code("jf::saturated({0})", value, kind=Kind.INT)

    def _reduce(
        self, expr: Expr, type_: str, start: Expr, stop: Expr, scope: Scope, body: list[Statement]
    ) -> Value:
        (term, var), reducer = expr.args, REDUCERS[expr.value]
        if expr.kind is Kind.REAL and not scope.has_loop(term):
            vectors = self._vectors([term], var, scope)
            returned = Return(vectors.combined(expr.value, _TOTAL, term))
            function, args = (
                ("columns", (stop,)) if var.op is p.COLUMN else ("parts", (start, stop))
            )
            params = ("Vec total_", "auto lanes_")
            return Closure(
                f"simd::reduce_{function}<{reducer}>", args, params, [*vectors.body, returned]
            )
        total = self.name_for(_named("running_", expr.kind))

        def add(root: Expr, inner: Scope) -> list[Statement]:
            value = number(root, inner)
            if expr.value is p.SUM:
                return [Assign(total, p.add(total, value))]
            return [Assign(total, code(f"{reducer}::combine<{type_}>({{0}}, {{1}})", total, value))]

        widened = expr.kind is Kind.REAL and expr.value is p.SUM  # or a long one would lose bits
        identity = expr.value.identity(expr.kind)
        body.append(Define("double" if widened else type_, total, identity, mutable=True))
        body += self.loop(var, term, add)(start, stop, scope)
        return code("real({0})", total) if widened else total

    def _fold(self, fold: Expr, scope: Scope, body: list[Statement]) -> Expr:
        """It uses no name from outside but the variables, as no liveness counts what is in it."""
        first, step, accumulator, var = fold.args
        variables = {e: name for e, name in scope.values.items() if tree.is_loop_variable(e)}
        inner = Scope(scope.free, variables, shares=False)
        body += self.prepare(tree.block(first, *var.args), inner)
        total = self.name_for(_named("running_", fold.kind))
        body.append(Define(TYPES[fold.kind], total, number(first, inner), mutable=True))
        ends, inner = _range(var, inner), Scope(scope.free, variables | {accumulator: total})
        body += self.loop(var, step, lambda root, s: [Assign(total, number(root, s))])(*ends, inner)
        return total


_PART_ROW = _named("part_", Kind.REAL)
_WHOLE_SUM = _named("whole_sum_")


def _range(var: Expr, scope: Scope) -> tuple[Expr, Expr]:
    if var is scope.outer and scope.share:
        return scope.share
    return number(var.start, scope), number(var.stop, scope)


def _has_nest(body: Expr, scope: Scope) -> bool:
    """Whether it has loops, other than along rows."""
    return any(e.op.binds and e.args[-1].op is p.INDEX for e in scope.remaining(body))


def _may_be_long(var: Expr) -> bool:
    """Whether it can have more than a Worker's chunk of iterations."""
    return var.stop.high - var.start.low > 256


def _is_shared(var: Expr, scope: Scope) -> bool:
    return scope.shares and var.op is p.INDEX and _may_be_long(var)


def _for_vectors(var: Expr, start: Expr, stop: Expr, body: list[Statement]) -> Statement:
    if var.op is p.COLUMN:
        return Evaluate(Closure("simd::for_columns", (stop,), ("auto lanes_",), body))
    return Evaluate(Closure("simd::for_parts", (start, stop), ("auto lanes_",), body))


def _stem(expr: Expr) -> str:
    if expr.op is p.NAME:
        return expr.name
    if expr.op is p.REDUCE:
        return "dot_" if is_along_row(expr) and expr.args[0].op is p.MUL else f"{expr.value}_"
    if expr.op in (p.LOAD, p.LOAD_BITS):
        return f"{root_name(expr.args[0]).rstrip('_')}_at_"
    if expr.op is p.CONVERT and expr.args[0].stripped.op is p.LOAD:
        return _stem(expr.args[0].stripped)
    return f"{expr.op}_" if expr.op.costly or expr.op is p.DIVIDER else "value_"
