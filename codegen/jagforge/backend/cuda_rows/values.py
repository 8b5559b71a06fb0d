"""Writes the numbers and rows of a kernel, given the loops that some of them need.

A row is written as its element `k_`, in the chunk `columns_`: see cuda/rows/formats.cuh.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable

from ...ir import primitives as p
from ...ir.analysis import arms, stem, unused_name
from ...ir.expr import SCALARS, Expr, Kind, Primitive, Syntax, node, walk
from ..cpp import SCALAR_TYPES, CppPrinter, identifier, indented
from ..rows.scope import Scope
from .loops import Loops
from .tensors import Tensors, row_start

Lines = list[str]

_TEXT = Primitive("text", cpp=lambda e: Syntax("{value}"))
_FIXED_NAMES = "team_ outer_ size_ Format_ columns_ turn_ k_ work_ fit_ width_ run_".split()


def text(text: str, kind: Kind) -> Expr:
    """C++ that needs no parentheses around it."""
    return node(_TEXT, kind, value=text)


def braced(head: str, body: Iterable[str]) -> Lines:
    return [f"{head} {{", *indented(body), "}"]


def row_of(element: str) -> str:
    return f"jf::teams::Row<{element}, size_>"


def each(statement: str) -> str:
    return f"JF_EACH(k_, size_) {statement}"


def assignment(target: str, value: str, is_row: bool) -> str:
    return each(f"{target}[k_] = {value};") if is_row else f"{target} = {value};"


def _with_operands(expr: Expr, operands: list[Expr]) -> Expr:
    if expr.op.transparent and expr.op is not p.UNWRAP:
        return operands[0]
    return expr.with_args((*operands, *expr.args[len(operands) :]))


class Values(ABC):
    def __init__(self, loops: Loops, tensors: Tensors, cpp: CppPrinter) -> None:
        self.loops, self.tensors, self.cpp = loops, tensors, cpp
        nodes = list(walk(loops.body))
        self.taken = {*(identifier(e.name) for e in nodes if e.op is p.NAME), *_FIXED_NAMES}
        self.uses = Counter(operand for e in nodes for operand in e.operands)
        self.dividers: dict[Expr, Expr] = {}  # which the host prepares, with their names

    @abstractmethod
    def _result_of_loop(self, expr: Expr, scope: Scope, lines: Lines) -> Expr: ...

    def _fresh(self, name: str) -> str:
        if (name := identifier(name)) in self.taken:
            name = unused_name(f"{name.rstrip('_')}_", self.taken)
        self.taken.add(name)
        return name

    def _stem(self, expr: Expr) -> str:
        if label := self.loops.labels.get(expr):
            return label
        core = expr.stripped
        if core.op is p.REDUCE:
            return f"{core.value}_"
        return f"{stem(core).rstrip('_')}_{'at' if core.op is p.LOAD else core.op}_"

    def _define(self, name: str, value: Expr, lines: Lines, is_row: bool = False) -> Expr:
        element = SCALAR_TYPES[value.kind]
        if is_row:
            lines += [f"{row_of(element)} {name};", each(f"{name}[k_] = {self.cpp(value)};")]
        else:
            lines.append(f"const {element} {name} = {self.cpp(value)};")
        return text(name + "[k_]" * is_row, value.kind)

    def _divider(self, expr: Expr) -> Expr:
        if expr not in self.dividers:
            self.dividers[expr] = text(self._fresh(f"by_{stem(expr)}_"), Kind.DIVIDER)
        return self.dividers[expr]

    def _assign(self, target: str, expr: Expr, scope: Scope) -> Lines:
        lines: Lines = []
        value = self.cpp(self.value(expr, scope, lines))
        return [*lines, assignment(target, value, bool(expr.column))]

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
            return text(f"{name}[k_]", expr.kind)
        if expr.op is p.DIVIDER:
            return self._divider(expr)
        if expr.op.binds:
            return self._result_of_loop(expr, scope, lines)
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
        return text(loaded if expr.kind is Kind.REAL else f"double({loaded})", expr.kind)

    def _inline(self, expr: Expr, scope: Scope) -> Expr:
        """Needs no statements, so that each element of a row can decide whether to evaluate it."""
        if expr in scope.values or expr.op is p.DIVIDER:
            return scope.values.get(expr) or self._divider(expr)
        if table := scope.tables.get(expr):
            return text(f"{self.cpp(table.name)}.get(team_, columns_.chunk)[k_]", expr.kind)
        return _with_operands(expr, [self._inline(operand, scope) for operand in expr.operands])

    def _choice(self, expr: Expr, scope: Scope, lines: Lines) -> Expr:
        condition, *others = expr.args
        test = self.value(condition, scope, lines)
        if condition.column:
            if all(map(scope.is_safe, others)):
                return expr.with_args([test, *(self.value(e, scope, lines) for e in others)])
            return expr.with_args([test, *(self._inline(e, scope) for e in others)])
        bodies = [Lines() for _ in others]
        values = (self.value(e, scope.inner(), b) for e, b in zip(others, bodies, strict=True))
        choice = expr.with_args([test, *values])
        if not any(bodies):
            return choice
        name, is_row = self._fresh(self._stem(expr)), bool(expr.column)
        element = SCALAR_TYPES.get(expr.kind) or self.cpp.type(expr)
        lines.append(f"{row_of(element) if is_row else element} {name};")
        taken = {True: (Lines(), p.TRUE), False: (Lines(), p.FALSE)}  # for `or`, and for `and`
        taken |= {way: (b, value) for b, (value, way) in zip(bodies, arms(choice), strict=True)}
        for body, value in taken.values():
            body.append(assignment(name, self.cpp(value), is_row))
        lines += [f"if ({self.cpp(test)}) {{", *indented(taken[True][0])]
        lines += braced("} else", taken[False][0])
        return text(name + "[k_]" * is_row, expr.kind)
