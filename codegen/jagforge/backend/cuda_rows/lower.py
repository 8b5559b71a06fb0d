"""Writes the statements of a kernel, from the outermost scope inwards."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ...ir import primitives as p
from ...ir.analysis import stem
from ...ir.expr import FLOATS, Expr, Kind, node, walk
from ..cpp import SCALAR_TYPES, CppPrinter
from ..rows import tree
from ..rows.liveness import needed, stays_in_place, useful
from ..rows.scope import Scope, Table
from .loops import Loops, is_index_loop
from .placement import memos, place, whole_rows
from .tensors import Tensors, row_start
from .values import Lines, Values, assignment, braced, each, row_of, text

_REDUCERS = {
    p.SUM: "jf::teams::Sum",
    **dict.fromkeys((p.GREATEST, p.ANY), "jf::teams::Greatest"),
    **dict.fromkeys((p.LEAST, p.ALL), "jf::teams::Least"),
}
_EXACT = "jf::teams::Exact"


def _total_type(reduction: Expr) -> str:
    is_exact = reduction.value is p.SUM and reduction.kind is Kind.INT
    return _EXACT if is_exact else SCALAR_TYPES[reduction.kind]


class Lowering(Values):
    """A scope `shares` if the whole team runs it, and not just one group."""

    def __init__(self, loops: Loops, tensors: Tensors, cpp: CppPrinter) -> None:
        super().__init__(loops, tensors, cpp)
        self.memos: dict[Expr, str] = {}
        self.remembered: set[Expr] = set()  # those that a memo may hold by now
        self.turning: Expr | None = None  # the variable of the shared loop that is being written
        self.stages = self.tables = self.element_bytes = self.most_rows = 0

    def iteration(self) -> Lines:
        """The body of `run_`."""
        lines: Lines = []
        scope, body = Scope(self.loops.free, outer=self.loops.outer[0]), self.loops.body
        rest = text("outer_", Kind.INT)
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

    # What a scope computes first

    def prepare(self, root: Expr, scope: Scope, lines: Lines) -> None:
        root = tree.block(root)
        whole = whole_rows(root)
        for expr in place(root, scope):
            if scope.knows(expr):  # as the guard of another
                continue
            if not scope.is_safe(expr):
                guard = needed(root, expr, None, scope)
            elif expr.column or scope.has_loop(expr):
                guard = useful(root, expr, None, scope, by_entry=False)
            else:
                guard = p.TRUE
            if stays_in_place(expr, guard) or (not expr.op.binds and scope.has_loop(guard)):
                continue  # it is cheaper to compute where it is used
            if expr.column and (expr.column not in scope.values or expr in whole):
                self._define_table(expr, expr.column, guard, scope, lines)
            else:
                self._define_value(expr, guard, scope, lines)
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
        lines += braced(f"if ({test})", write(scope.inner()))

    def _define_value(self, expr: Expr, guard: Expr, scope: Scope, lines: Lines) -> None:
        if guard is p.TRUE:
            self._named(expr, scope, lines)
            return
        name, element = self._fresh(self._stem(expr)), SCALAR_TYPES[expr.kind]
        lines.append(f"{row_of(element) if expr.column else element} {name}{{}};")
        self._if(guard, scope, lines, lambda inner: self._assign(name, expr, inner))
        scope.values[expr] = text(name + "[k_]" * bool(expr.column), expr.kind)

    def _define_table(
        self, expr: Expr, column: Expr, guard: Expr, scope: Scope, lines: Lines
    ) -> None:
        name, element = self._fresh(self._stem(expr)), SCALAR_TYPES[expr.kind]
        lines.append(f"jf::teams::Table<{row_of(element)}, {self.tables}> {name};")
        self.tables += 1
        self._count(element)

        def write(scope: Scope) -> Lines:
            own: Lines = []
            stage = self._begin(expr.args[1], scope, own) if is_index_loop(expr) else None

            def put(inner: Scope, body: Lines) -> None:
                if is_index_loop(expr):
                    value = self._reduce(expr, stage, inner, body)
                else:
                    value = self.value(expr, inner, body)
                part = self._fresh("part_")
                self._define(part, value, body, is_row=True)
                body.append(f"{name}.put(team_, columns_.chunk, {part});")

            self._along(column, scope, own, put)
            return own + self._end(stage)

        self._if(guard, scope, lines, write)
        scope.tables[expr] = Table(text(name, expr.kind), column)

    def _count(self, element: str) -> None:
        """Scratch must have room for this type."""
        size = {"real": 0, "bool": 1, _EXACT: 16}.get(element, 8)
        self.element_bytes = max(self.element_bytes, size)

    # Loops

    def _along(
        self, column: Expr, scope: Scope, lines: Lines, write: Callable[[Scope, Lines], None]
    ) -> None:
        width, body = self.cpp(self.value(column.stop, scope, lines)), Lines()
        inner = replace(scope.entering(column, text("columns_[k_]", Kind.INT)), shares=False)
        write(inner, body)
        head = f"auto columns_ = team_.columns<Format_>({width})"
        lines += ["JF_ROLLED", *braced(f"for ({head}; columns_.remain(); ++columns_.chunk)", body)]

    def _range(self, var: Expr, scope: Scope, lines: Lines) -> tuple[str, str]:
        start, stop = (self.cpp.operand(self._named(end, scope, lines), 6) for end in var.args)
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
        start, stop = self._range(var, scope, lines)
        counter, body = self._fresh(var.name), Lines()
        head = f"i64 {counter} = {start}; {counter} < {stop}; ++{counter}"
        if stage is not None:
            length = f"jf::teams::length({start}, {stop})"
            head = f"auto turn_ = team_.first_turn({stage}); turn_.position < {length}; "
            head += "turn_.advance()"
            body.append(f"const i64 {counter} = {start} + turn_.position;")
            self.turning = var
            if loop.column:  # it runs again for each further chunk
                self.remembered.update(walk(inside))
        inner = scope.entering(var, text(counter, Kind.INT))
        inside = inner.unshadowed(inside, var)
        innermost = loop.op is p.REDUCE and not inner.has_loop(inside)
        self.prepare(inside, inner, body)
        finish(inside, inner, body)
        self.turning = None if stage is not None else self.turning
        lines += ["JF_TWICE" if innermost else "JF_ROLLED", *braced(f"for ({head})", body)]

    def _total(self, expr: Expr, lines: Lines) -> tuple[str, str]:
        """Declares what a reduction adds to and, for a sum of reals, what keeps that accurate."""
        name, element = self._fresh(self._stem(expr)), _total_type(expr)
        identity = self.cpp(expr.value.identity(expr.kind))
        self._count(element)
        if expr.column:
            lines += [f"{row_of(element)} {name};", assignment(name, identity, is_row=True)]
        else:
            lines.append(f"{element} {name} = {identity};")
        if expr.value is not p.SUM or expr.kind is not Kind.REAL:
            return name, ""
        long_sum = self._fresh(f"{name.rstrip('_')}_long_")
        lines.append(f"jf::teams::LongSum<jf::teams::Sum, decltype({name})> {long_sum};")
        return name, long_sum

    def _addition(self, expr: Expr, total: str, term: Expr, scope: Scope, lines: Lines) -> str:
        value = self.cpp(self.value(term, scope, lines))
        self._note_rows(scope)
        return f"{total} = {_REDUCERS[expr.value]}::of<{_total_type(expr)}>({total}, {value});"

    def _result(self, expr: Expr, total: str) -> Expr:
        is_exact = _total_type(expr) == _EXACT
        return text(f"jf::teams::saturated({total})" if is_exact else total, expr.kind)

    def _reduce(self, expr: Expr, stage: int | None, scope: Scope, lines: Lines) -> Expr:
        name, long_sum = self._total(expr, lines)
        total = name + "[k_]" * bool(expr.column)

        def finish(term: Expr, inner: Scope, body: Lines) -> None:
            statement = self._addition(expr, total, term, inner, body)
            body.append(each(statement) if expr.column else statement)
            if long_sum:
                body.append(f"{long_sum}.note({name});")

        self._loop(expr, stage, scope, lines, finish)
        if long_sum:
            lines.append(f"{long_sum}.finish({name});")
        if stage is not None:
            where = f"{stage}, columns_.chunk" if expr.column else stage
            lines.append(f"{name} = team_.merged<{_REDUCERS[expr.value]}>({name}, {where});")
        return self._result(expr, total)

    def _reduction(self, expr: Expr, scope: Scope, lines: Lines) -> Expr:
        term, var = expr.args
        if var.op is p.INDEX:
            stage = self._begin(var, scope, lines)
            result = self._reduce(expr, stage, scope, lines)
            lines += self._end(stage)
            return result
        name, long_sum = self._total(expr, lines)

        def write(inner: Scope, body: Lines) -> None:
            statement = self._addition(expr, name, term, inner, body)
            body.append(each(f"if (columns_.has(k_)) {statement}"))
            if long_sum:
                body.append(f"{long_sum}.note({name}, size_);")

        self._along(var, scope, lines, write)
        if long_sum:
            lines.append(f"{long_sum}.finish({name});")
        lines.append(f"{name} = team_.along_row<{_REDUCERS[expr.value]}>({name});")
        return self._result(expr, name)

    def _result_of_loop(self, expr: Expr, scope: Scope, lines: Lines) -> Expr:
        if expr.op is p.FOLD:
            return self._fold(expr, scope, lines)
        if expr in self.memos and self.turning in scope.free(expr):
            return self._recalled(expr, scope, lines)
        return self._reduction(expr, scope, lines)

    def _recalled(self, expr: Expr, scope: Scope, lines: Lines) -> Expr:
        memo, name, missing = self.memos[expr], self._fresh(self._stem(expr)), Lines()
        value = self.cpp(self._reduction(expr, scope.inner(), missing))
        missing += [f"{name} = {value};", f"{memo}.keep(team_, turn_, {name});"]
        declared = f"{SCALAR_TYPES[expr.kind]} {name}"
        if expr in self.remembered:
            lines.append(f"{declared} = {memo}.recall(team_, turn_);")
            lines += braced(f"if ({name} != {name})", missing)
        else:
            lines += [f"{declared};", *missing]
        self.remembered.add(expr)
        return text(name, expr.kind)

    def _fold(self, expr: Expr, scope: Scope, lines: Lines) -> Expr:
        first, step, accumulator, var = expr.args
        start, stop = self.value(first, scope, lines), self._range(var, scope, lines)[1]
        name, counter = self._fresh(accumulator.name), self._fresh(var.name)
        inner = scope.entering(var, text(counter, Kind.INT))
        inner.values = {e: v for e, v in inner.values.items() if accumulator.name not in e.reads}
        inner.values[accumulator] = text(name, expr.kind)
        lines.append(f"{SCALAR_TYPES[expr.kind]} {name} = {self.cpp(start)};")
        head = f"for (i64 {counter} = 0; {counter} < {stop}; ++{counter})"
        lines += braced(head, self._assign(name, step, inner))
        return inner.values[accumulator]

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
            lines += braced("if (team_.leads())", self._statements(part, alone))
        elif part.op is tree.EACH:
            inside, column = part.args
            self._along(column, scope, lines, lambda s, body: self.statements(inside, s, body))
        else:
            self._store(part, scope, lines)

    def _statements(self, part: Expr, scope: Scope) -> Lines:
        lines: Lines = []
        self.statements(part, scope, lines)
        return lines

    def _store(self, part: Expr, scope: Scope, lines: Lines) -> None:
        target, position, value = part.args
        start = row_start(position) if position.column else None
        accessor = start and self.tensors.accessor(target, of_row=True)
        place = start if start and accessor else position
        tensor, at, stored = (self.value(e, scope, lines) for e in (target, place, value))
        self._note_rows(scope)
        if accessor:
            name = self._fresh(f"{stem(target)}_row_")
            self._define(name, p.convert(stored, Kind.REAL), lines, is_row=True)
            lines.append(
                f"{accessor}::store({self.cpp(tensor)}, {self.cpp(at)}, columns_, {name});"
            )
            return
        store = f"{self.cpp.operand(tensor)}.store({self.cpp(at)}, {self.cpp(stored)});"
        by_lane = each(f"if (columns_.has(k_)) {store}")
        lines.append(by_lane if position.column else f"if (team_.lane() == 0) {store}")
