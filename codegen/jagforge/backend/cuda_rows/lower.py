"""Writes the statements of a kernel, from the outermost scope inwards.

A row is written as its element `k_`, in the chunk `columns_`: see cuda/rows/formats.cuh.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace

from ...ir import primitives as p
from ...ir.analysis import arms, stem, unused_name
from ...ir.expr import FLOATS, SCALARS, Expr, Kind, Primitive, Syntax, node, walk
from ..cpp import SCALAR_TYPES, CppPrinter, indented
from ..rows import tree
from ..rows.liveness import needed, useful
from ..rows.scope import Scope, Table
from .loops import Loops, is_index_loop
from .placement import memos, place
from .tensors import Tensors, row_start

Lines = list[str]

_TEXT = Primitive("text", cpp=lambda e: Syntax("{value}"))
_FIXED_NAMES = "team_ outer_ size_ Format_ columns_ turn_ k_ work_ fit_ run_".split()
_REDUCERS = {p.SUM: "Sum", p.GREATEST: "Greatest", p.LEAST: "Least", p.ANY: "Greatest"}
_REDUCERS[p.ALL] = "Least"
_EXACT = "jf::teams::Exact"


def _text(text: str, kind: Kind) -> Expr:
    """C++ that needs no parentheses around it."""
    return node(_TEXT, kind, value=text)


def _braced(head: str, body: Iterable[str]) -> Lines:
    return [f"{head} {{", *indented(body), "}"]


def _row_of(element: str) -> str:
    return f"jf::teams::Row<{element}, size_>"


def _each(statement: str) -> str:
    return f"JF_EACH(k_, size_) {statement}"


def _with_operands(expr: Expr, operands: list[Expr]) -> Expr:
    if expr.op.transparent and expr.op is not p.UNWRAP:
        return operands[0]
    return expr.with_args((*operands, *expr.args[len(operands) :]))


class Lowering:
    """A scope `shares` if the whole team runs it, and not just one group."""

    def __init__(self, loops: Loops, tensors: Tensors, cpp: CppPrinter, taken: Iterable[str]):
        self.loops, self.tensors, self.cpp = loops, tensors, cpp
        self.taken = {*taken, *_FIXED_NAMES}
        self.uses = Counter(operand for e in walk(loops.body) for operand in e.operands)
        self.dividers: dict[Expr, Expr] = {}  # which the host prepares, with their names
        self.memos: dict[Expr, str] = {}
        self.remembered: set[Expr] = set()
        self.turning: Expr | None = None  # the variable of the shared loop that is being written
        self.stages = self.tables = self.element_bytes = self.most_rows = 0

    def iteration(self) -> Lines:
        """The body of `run_`."""
        lines: Lines = []
        scope, body = Scope(self.loops.free, outer=self.loops.outer[0]), self.loops.body
        rest = _text("outer_", Kind.INT)
        for var in reversed(self.loops.outer):
            index = rest
            if var is not scope.outer:
                divider = self._divider(node(p.DIVIDER, Kind.DIVIDER, var.stop))
                index, rest = (node(op, Kind.INT, rest, divider) for op in (p.MOD, p.DIV))
            scope.values[var] = self._define(self._fresh(var.name), index, lines)
            body = scope.unshadowed(body, var)
        for expr in memos(self.loops):
            name = self.memos[expr] = self._fresh(f"{self._stem(expr).rstrip('_')}_memo_")
            memo, cells = f"jf::teams::Memo<{SCALAR_TYPES[expr.kind]}>", self._fresh("cells_")
            lines += [f"JF_SHARED({cells}, typename {memo}::Cells);", f"{memo} {name}({cells});"]
        self.prepare(body, scope, lines)
        if self.stages:
            lines.append(f"if (!team_.reaches({self.stages})) return;")
        self.statements(body, scope, lines)
        return lines

    # Names

    def _fresh(self, name: str) -> str:
        if name in self.taken:
            name = unused_name(f"{name.rstrip('_')}_", self.taken)
        self.taken.add(name)
        return self.cpp(p.name(name, Kind.INT))

    def _stem(self, expr: Expr) -> str:
        if label := self.loops.labels.get(expr):
            return label
        core = expr.core
        if core.op is p.REDUCE:
            return f"{core.value}_"
        return f"{stem(core).rstrip('_')}_{'at' if core.op is p.LOAD else core.op}_"

    def _define(self, name: str, value: Expr, lines: Lines, is_row: bool = False) -> Expr:
        element = SCALAR_TYPES[value.kind]
        if is_row:
            lines += [f"{_row_of(element)} {name};", _each(f"{name}[k_] = {self.cpp(value)};")]
        else:
            lines.append(f"const {element} {name} = {self.cpp(value)};")
        return _text(name + "[k_]" * is_row, value.kind)

    def _divider(self, expr: Expr) -> Expr:
        if expr not in self.dividers:
            self.dividers[expr] = _text(self._fresh(f"by_{stem(expr)}_"), Kind.DIVIDER)
        return self.dividers[expr]

    # What a scope computes first

    def prepare(self, root: Expr, scope: Scope, lines: Lines) -> None:
        root = tree.block(root)
        for expr in place(root, scope):
            if scope.knows(expr):  # as the guard of another
                continue
            if not scope.is_safe(expr):
                guard = needed(root, expr, None, scope)
            elif expr.column or scope.has_loop(expr):
                guard = useful(root, expr, None, scope, by_entry=False)
            else:
                guard = p.TRUE
            if not expr.op.binds and scope.has_loop(guard):
                continue  # it is cheaper to compute where it is used
            if expr.column:
                self._define_table(expr, expr.column, guard, scope, lines)
            else:
                self._define_number(expr, guard, scope, lines)
            if guard is not p.TRUE and expr.kind not in FLOATS:
                scope.partial |= {expr}

    def _if(self, guard: Expr, scope: Scope, lines: Lines, write: Callable[[Scope], Lines]) -> None:
        if guard is p.TRUE:
            lines += write(scope)
            return
        if scope.has_loop(guard):  # what it places is computed only where the guard needs it
            apart = scope.inner()
            self.prepare(guard, apart, lines)
            scope.values[guard] = self._named(guard, apart, lines)
        test = self.cpp(self.value(guard, scope, lines))
        lines += _braced(f"if ({test})", write(scope.inner()))

    def _define_number(self, expr: Expr, guard: Expr, scope: Scope, lines: Lines) -> None:
        if guard is p.TRUE:
            self._named(expr, scope, lines)
            return
        name = self._fresh(self._stem(expr))
        lines.append(f"{SCALAR_TYPES[expr.kind]} {name}{{}};")
        self._if(guard, scope, lines, lambda inner: self._assign(name, expr, inner))
        scope.values[expr] = _text(name, expr.kind)

    def _assign(self, target: str, expr: Expr, scope: Scope, is_row: bool = False) -> Lines:
        lines: Lines = []
        value = self.cpp(self.value(expr, scope, lines))
        return [*lines, _each(f"{target}[k_] = {value};") if is_row else f"{target} = {value};"]

    def _define_table(
        self, expr: Expr, column: Expr, guard: Expr, scope: Scope, lines: Lines
    ) -> None:
        name, element = self._fresh(self._stem(expr)), SCALAR_TYPES[expr.kind]
        lines.append(f"jf::teams::Table<{_row_of(element)}, {self.tables}> {name};")
        self.tables += 1
        self._count(element)

        def put(value: Expr, inside: Lines) -> None:
            part = self._fresh("part_")
            self._define(part, value, inside, is_row=True)
            inside.append(f"{name}.put(team_, columns_.chunk, {part});")

        def write(scope: Scope) -> Lines:
            own: Lines = []
            if not is_index_loop(expr):
                self._along(
                    column, scope, own, lambda s, body: put(self.value(expr, s, body), body)
                )
                return own
            stage = self._begin(expr.args[1], scope, own)
            self._along(column, scope, own, lambda s, b: put(self._reduce(expr, stage, s, b), b))
            return own + self._end(stage)

        self._if(guard, scope, lines, write)
        scope.tables[expr] = Table(_text(name, expr.kind), column)

    def _count(self, element: str) -> None:
        """Scratch must have room for this type."""
        size = {"real": 0, "bool": 1, _EXACT: 16}.get(element, 8)
        self.element_bytes = max(self.element_bytes, size)

    # Loops

    def _along(
        self, column: Expr, scope: Scope, lines: Lines, write: Callable[[Scope, Lines], None]
    ) -> None:
        width, body = self.cpp(self.value(column.stop, scope, lines)), Lines()
        inner = replace(scope.entering(column, _text("columns_[k_]", Kind.INT)), shares=False)
        write(inner, body)
        head = f"auto columns_ = team_.columns<Format_>({width})"
        lines += ["JF_ROLLED", *_braced(f"for ({head}; columns_.remain(); ++columns_.chunk)", body)]

    def _range(self, var: Expr, scope: Scope, lines: Lines) -> tuple[str, str]:
        start, stop = (self.cpp(self._named(end, scope, lines)) for end in var.args)
        return start, stop

    def _begin(self, var: Expr, scope: Scope, lines: Lines, reduces: bool = True) -> int | None:
        """The stage of a loop, if the team shares it out."""
        start, stop = self._range(var, scope, lines)
        if not scope.shares:
            return None
        stage = self.stages
        self.stages += reduces
        tests = [f"!team_.reaches({stage})"] * reduces
        tests.append(f"team_.cuts(outer_, jf::teams::length({start}, {stop}))")
        lines.append(f"if ({' || '.join(tests)}) return;")
        return stage

    def _end(self, stage: int | None) -> Lines:
        return [] if stage is None else [f"if (team_.ends_with({stage})) return;"]

    def _loop(
        self,
        loop: Expr,
        stage: int | None,
        scope: Scope,
        lines: Lines,
        finish: Callable[[Expr, Scope, Lines], None],
    ) -> None:
        inside, var = loop.args
        (start, stop), counter, body = (
            self._range(var, scope, lines),
            self._fresh(var.name),
            Lines(),
        )
        head = f"i64 {counter} = {start}; {counter} < {stop}; ++{counter}"
        if stage is not None:
            length = f"jf::teams::length({start}, {stop})"
            head = f"auto turn_ = team_.first_turn({stage}); turn_.position < {length}; "
            head += "turn_.advance()"
            body.append(f"const i64 {counter} = {start} + turn_.position;")
            self.turning = var
            if loop.column:  # it runs again for each further chunk
                self.remembered.update(walk(inside))
        inner = scope.entering(var, _text(counter, Kind.INT))
        inside = inner.unshadowed(inside, var)
        innermost = loop.op is p.REDUCE and not inner.has_loop(inside)
        self._prepare_within(inside, loop.column, inner, body)
        finish(inside, inner, body)
        self.turning = None if stage is not None else self.turning
        lines += ["JF_TWICE" if innermost else "JF_ROLLED", *_braced(f"for ({head})", body)]

    def _prepare_within(self, term: Expr, column: Expr | None, scope: Scope, lines: Lines) -> None:
        """What is placed has loops along rows of its own, so the open one is set aside for it."""
        if column is None:
            self.prepare(term, scope, lines)
            return
        apart = scope.entering(column, column)
        del apart.values[column]
        self.prepare(tree.each(column, term), apart, lines)
        scope.values |= apart.values
        scope.tables |= apart.tables
        scope.partial = apart.partial

    def _total(self, expr: Expr, lines: Lines) -> tuple[str, Callable[[Expr, Scope, Lines], str]]:
        """Declares what a reduction adds to. The function gives the statement that adds a term."""
        element = (
            _EXACT if (expr.value, expr.kind) == (p.SUM, Kind.INT) else SCALAR_TYPES[expr.kind]
        )
        name, identity = self._fresh(self._stem(expr)), self.cpp(expr.value.identity(expr.kind))
        self._count(element)
        total = name + "[k_]" * bool(expr.column)
        if expr.column:
            lines += [f"{_row_of(element)} {name};", _each(f"{total} = {identity};")]
        else:
            lines.append(f"{element} {name} = {identity};")

        def add(term: Expr, scope: Scope, body: Lines) -> str:
            value = self.cpp(self.value(term, scope, body))
            self._note_rows(scope)
            return f"{total} = jf::teams::{_REDUCERS[expr.value]}::of<{element}>({total}, {value});"

        return name, add

    def _result(self, expr: Expr, name: str) -> Expr:
        total = name + "[k_]" * bool(expr.column)
        exact = (expr.value, expr.kind) == (p.SUM, Kind.INT)
        return _text(f"jf::teams::saturated({total})" if exact else total, expr.kind)

    def _reduce(self, expr: Expr, stage: int | None, scope: Scope, lines: Lines) -> Expr:
        name, add = self._total(expr, lines)

        def finish(term: Expr, inner: Scope, body: Lines) -> None:
            statement = add(term, inner, body)
            body.append(_each(statement) if expr.column else statement)

        self._loop(expr, stage, scope, lines, finish)
        if stage is not None:
            where = f"{stage}, columns_.chunk" if expr.column else stage
            merged = f"team_.merged<jf::teams::{_REDUCERS[expr.value]}>({name}, {where})"
            lines.append(f"{name} = {merged};")
        return self._result(expr, name)

    def _reduce_to_number(self, expr: Expr, scope: Scope, lines: Lines) -> Expr:
        term, var = expr.args
        assert not expr.column, "a row that has a loop is placed"
        if var.op is p.INDEX:
            stage = self._begin(var, scope, lines)
            result = self._reduce(expr, stage, scope, lines)
            lines += self._end(stage)
            return result
        name, add = self._total(expr, lines)

        def write(inner: Scope, body: Lines) -> None:
            statement = add(term, inner, body)
            body.append(_each(f"if (columns_.has(k_)) {statement}"))

        self._along(var, scope, lines, write)
        lines.append(f"{name} = team_.along_row<jf::teams::{_REDUCERS[expr.value]}>({name});")
        return self._result(expr, name)

    def _recalled(self, expr: Expr, scope: Scope, lines: Lines) -> Expr:
        memo, name, missing = self.memos[expr], self._fresh(self._stem(expr)), Lines()
        value = self.cpp(self._reduce_to_number(expr, scope.inner(), missing))
        missing += [f"{name} = {value};", f"{memo}.keep(team_, turn_, {name});"]
        declared = f"{SCALAR_TYPES[expr.kind]} {name}"
        if expr in self.remembered:
            lines.append(f"{declared} = {memo}.recall(team_, turn_);")
            lines += _braced(f"if ({name} != {name})", missing)
        else:
            lines += [f"{declared};", *missing]
        self.remembered.add(expr)
        return _text(name, expr.kind)

    def _fold(self, expr: Expr, scope: Scope, lines: Lines) -> Expr:
        first, step, accumulator, var = expr.args
        start, stop = self.value(first, scope, lines), self._range(var, scope, lines)[1]
        name, counter = self._fresh(accumulator.name), self._fresh(var.name)
        inner = scope.entering(var, _text(counter, Kind.INT))
        inner.values = {e: v for e, v in inner.values.items() if accumulator.name not in e.reads}
        inner.values[accumulator] = _text(name, expr.kind)
        lines.append(f"{SCALAR_TYPES[expr.kind]} {name} = {self.cpp(start)};")
        head = f"for (i64 {counter} = 0; {counter} < {stop}; ++{counter})"
        lines += _braced(head, self._assign(name, step, inner))
        return inner.values[accumulator]

    # Values

    def _named(self, expr: Expr, scope: Scope, lines: Lines) -> Expr:
        value = self.value(expr, scope, lines)
        if value.operands:
            name = self._fresh(self._stem(expr))
            value = scope.values[expr] = self._define(name, value, lines, bool(expr.column))
        return value

    def value(self, expr: Expr, scope: Scope, lines: Lines) -> Expr:
        """An expression that can be printed, after `lines`."""
        if expr not in scope.values:
            scope.values[expr] = self._computed(expr, scope, lines)
            repeated = self.uses[expr] > 1 and (expr.op.costly or expr.weight > 3)
            if expr.kind in SCALARS and (repeated or expr in self.loops.labels):
                self._named(expr, scope, lines)
        return scope.values[expr]

    def _computed(self, expr: Expr, scope: Scope, lines: Lines) -> Expr:
        if table := scope.tables.get(expr):
            name = self._fresh(self._stem(expr))
            lines.append(f"const auto {name} = {self.cpp(table.name)}.get(team_, columns_.chunk);")
            return _text(f"{name}[k_]", expr.kind)
        if expr.op is p.DIVIDER:
            return self._divider(expr)
        if expr.op is p.FOLD:
            return self._fold(expr, scope, lines)
        if expr in self.memos and self.turning in scope.free(expr):
            return self._recalled(expr, scope, lines)
        if expr.op is p.REDUCE:
            return self._reduce_to_number(expr, scope, lines)
        if expr.op.lazy:
            return self._choice(expr, scope, lines)
        if expr.op is p.LOAD and (loaded := self._load(expr, scope, lines)):
            return loaded
        return _with_operands(
            expr, [self.value(operand, scope, lines) for operand in expr.operands]
        )

    def _load(self, expr: Expr, scope: Scope, lines: Lines) -> Expr | None:
        handle, position = expr.args
        start = row_start(position) if position.column else position
        accessor = start and self.tensors.accessor(handle, of_row=bool(position.column))
        if not start or not accessor:
            return None
        where = ", ".join(self.cpp(self.value(e, scope, lines)) for e in (handle, start))
        name = self._fresh(self._stem(expr))
        lines.append(
            f"const auto {name} = {accessor}::load({where}{', columns_' * bool(expr.column)});"
        )
        loaded = name + "[k_]" * bool(expr.column)
        return _text(loaded if expr.kind is Kind.REAL else f"double({loaded})", expr.kind)

    def _inline(self, expr: Expr, scope: Scope) -> Expr:
        """Needs no statements, so that each element of a row can decide whether to evaluate it."""
        if expr in scope.values or expr.op is p.DIVIDER:
            return scope.values.get(expr) or self._divider(expr)
        if table := scope.tables.get(expr):
            return _text(f"{self.cpp(table.name)}.get(team_, columns_.chunk)[k_]", expr.kind)
        return _with_operands(expr, [self._inline(operand, scope) for operand in expr.operands])

    def _choice(self, expr: Expr, scope: Scope, lines: Lines) -> Expr:
        condition, *others = expr.args
        test = self.value(condition, scope, lines)
        if condition.column:
            lower = self.value if all(map(scope.is_safe, others)) else None
            values = (lower(e, scope, lines) if lower else self._inline(e, scope) for e in others)
            return expr.with_args([test, *values])
        bodies = [Lines() for _ in others]
        values = (self.value(e, scope.inner(), b) for e, b in zip(others, bodies, strict=True))
        choice = expr.with_args([test, *values])
        if not any(bodies):
            return choice
        name, is_row = self._fresh(self._stem(expr)), bool(expr.column)
        element = SCALAR_TYPES.get(expr.kind) or self.cpp.type(expr)
        lines.append(f"{_row_of(element) if is_row else element} {name};")
        taken = {True: (Lines(), p.TRUE), False: (Lines(), p.FALSE)}  # for `or`, and for `and`
        taken |= {way: (b, value) for b, (value, way) in zip(bodies, arms(choice), strict=True)}
        for body, value in taken.values():
            text = self.cpp(value)
            body.append(_each(f"{name}[k_] = {text};") if is_row else f"{name} = {text};")
        lines += [f"if ({self.cpp(test)}) {{", *indented(taken[True][0])]
        lines += _braced("} else", taken[False][0])
        return _text(name + "[k_]" * is_row, expr.kind)

    def _note_rows(self, scope: Scope) -> None:
        """A guess at how many rows are in registers at once."""
        loads = [e for e in scope.values if e.column and e.op is p.LOAD]
        held = (1 if e.kind in (Kind.REAL, Kind.BOOL) else 2 for e in (*scope.tables, *loads))
        self.most_rows = max(self.most_rows, 1 + sum(held))

    # Stores

    def statements(self, part: Expr, scope: Scope, lines: Lines) -> None:
        """Of a part of the tree, whose scope has been prepared."""
        if part.op is tree.BLOCK:
            for inner in part.args:
                self.statements(inner, scope, lines)
        elif part.op is tree.WHEN:
            self._if(part.args[0], scope, lines, lambda s: self._statements(part.args[1], s))
        elif is_index_loop(part):
            stage = self._begin(part.args[1], scope, lines, reduces=False)
            self._loop(part, stage, scope, lines, self.statements)
        elif scope.shares:
            alone = replace(scope.inner(), shares=False)
            lines += _braced("if (team_.leads())", self._statements(part, alone))
        elif part.op is tree.EACH:
            inside, column = part.args
            self._along(column, scope, lines, lambda s, body: self.statements(inside, s, body))
        else:
            self._store(*part.args, scope=scope, lines=lines)

    def _statements(self, part: Expr, scope: Scope) -> Lines:
        lines: Lines = []
        self.statements(part, scope, lines)
        return lines

    def _store(self, target: Expr, position: Expr, value: Expr, scope: Scope, lines: Lines) -> None:
        start = row_start(position) if position.column else None
        accessor = start and self.tensors.accessor(target, of_row=True)
        tensor, at, stored = (
            self.value(e, scope, lines) for e in (target, (accessor and start) or position, value)
        )
        self._note_rows(scope)
        if accessor:
            name = self._fresh(f"{stem(target)}_row_")
            self._define(name, p.convert(stored, Kind.REAL), lines, is_row=True)
            lines.append(
                f"{accessor}::store({self.cpp(tensor)}, {self.cpp(at)}, columns_, {name});"
            )
            return
        store = f"{self.cpp.operand(tensor)}.store({self.cpp(at)}, {self.cpp(stored)});"
        by_lane = _each(f"if (columns_.has(k_)) {store}")
        lines.append(by_lane if position.column else f"if (team_.lane() == 0) {store}")
