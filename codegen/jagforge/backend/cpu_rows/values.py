"""Turns expressions into the C++ of one number, or of a vector along a loop variable."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container

from ...ir import primitives as p
from ...ir.analysis import root_name
from ...ir.expr import Expr, Kind, Syntax
from ..rows.scope import Scope
from ..rows.tree import is_function
from .code import REDUCERS, Define, Statement, code, entry, splat

OPERATORS = (p.ADD, p.SUB, p.MUL, p.QUOTIENT)  # C++ spreads a number over a vector for these
_COMPARISONS = (p.LT, p.LE, p.GT, p.GE, p.EQ, p.NE)
_CHOICE = Syntax("{0:9} ? {1:2} : {2:2}", 1)
_LOGIC = {
    p.AND: Syntax("{0:9} & {1:9}", 1),
    p.OR: Syntax("{0:9} | {1:9}", 1),
    p.NOT: Syntax("~{0:9}", 8),
}


def number(root: Expr, scope: Scope) -> Expr:
    """Each loop in it has been given a name."""
    done: dict[Expr, Expr] = {}

    def visit(expr: Expr) -> Expr:
        if expr in scope.values:
            return scope.values[expr]
        if table := scope.tables.get(expr):
            return entry(table.name, scope.values[table.var])
        if expr not in done:
            operands = [visit(operand) for operand in expr.operands]
            if (
                is_function(expr)
                and expr.op is not p.SQRT
                and expr.kind is Kind.REAL
                and expr.op.vector
            ):
                done[expr] = code("{0}[0]", code(expr.op.vector, *map(splat, operands)))
            elif expr.op.transparent and expr.op is not p.UNWRAP:
                done[expr] = operands[0]
            elif expr.op in (p.DIV, p.MOD) and expr.args[1].kind is Kind.DIVIDER:
                done[expr] = code(f"{{1:9}}.{expr.op}({{0}})", *operands, kind=expr.kind)
            else:
                done[expr] = expr.with_args([*operands, *expr.args[len(operands) :]])
        return done[expr]

    return visit(root)


def row_of(position: Expr, var: Expr, scope: Scope) -> Expr | None:
    """Where the elements start, if the position is that plus `var`."""
    position = position.stripped
    if position is var:
        return p.ZERO
    if position.op is p.AT:
        *leading, size, last = position.args
        whole = p.mul(p.measure(p.AT, *leading) if leading[1:] else leading[0], size)
        position = p.add(whole, last)
    if position.op in (p.ADD, p.SUB, p.POSITION):
        a, b = position.args
        a, b = (b, a) if position.op is p.ADD and var in scope.free(b) else (a, b)
        if var not in scope.free(b) and (start := row_of(a, var, scope)):
            if position.op is not p.ADD:
                return p.sub(start, b)
            return b if start is p.ZERO else p.add(b, start)
    return None


class Vectors:
    """The values of expressions in some `lanes` of `var`. Those used twice are named in `body`."""

    def __init__(
        self,
        roots: list[Expr],
        var: Expr,
        lanes: Expr,
        scope: Scope,
        loadable: Container[str],
        flags: Container[str],
        new_name: Callable[[Expr], Expr],
    ) -> None:
        self.var, self.lanes, self.scope = var, lanes, scope
        self.loadable, self.flags, self.new_name = loadable, flags, new_name
        self.body: list[Statement] = []
        self._done: dict[Expr, Expr] = {}
        nodes = {expr for root in roots for expr in scope.remaining(root)}
        self._uses = Counter([*roots, *(operand for expr in nodes for operand in expr.operands)])
        self._conditional = False
        self._holding: frozenset[Expr] = frozenset()  # the tests that have led here

    def __call__(self, expr: Expr) -> Expr:
        return self._operand(expr) if self._varies(expr) else splat(self._operand(expr))

    def combined(self, reducer: p.Reducer, total: Expr, term: Expr) -> Expr:
        if reducer is not p.SUM:
            return code(REDUCERS[reducer] + "::combine({0}, {1})", total, self(term))
        if term.op is p.MUL and not self.scope.knows(term):
            return code("simd::fma({0}, {1}, {2})", *map(self, term.args), total)
        return p.add(total, self._operand(term))

    def _varies(self, expr: Expr) -> bool:
        return self.var in self.scope.free(expr)

    def _operand(self, expr: Expr) -> Expr:
        """A vector or, if it is the same in all lanes, a number."""
        if not self._varies(expr):
            return number(expr, self.scope)
        if expr in self._done:
            return self._done[expr]
        holding = self._holding
        self._holding = holding if self._uses[expr] == 1 else frozenset()  # others may reuse it
        value = self._real(expr) if expr.kind is Kind.REAL else self._bool(expr)
        self._holding = holding
        if self._uses[expr] > 1 and (not self._conditional or self.scope.is_safe(expr)):
            self._done[expr] = self.new_name(expr)
            type_ = "Vec" if expr.kind is Kind.REAL else "simd::Mask"
            self.body.append(Define(type_, self._done[expr], value))
        return self._done.get(expr, value)

    def _mask(self, expr: Expr) -> Expr:
        value = self._operand(expr)
        return value if self._varies(expr) else code("simd::splat_mask({0})", value)

    def _real(self, expr: Expr) -> Expr:
        if table := self.scope.tables.get(expr):
            if table.var is self.var:
                return code("simd::load({0}, {1})", table.name, self.lanes)
            return self._lane_by_lane(expr)
        if expr.op.transparent:
            return self(expr.args[0])
        load = expr.args[0].stripped if expr.op is p.CONVERT else expr
        start = row_of(load.args[1], self.var, self.scope) if load.op is p.LOAD else None
        if start and root_name(load) in self.flags and not self._varies(load.args[0]):
            where = (number(part, self.scope) for part in (load.args[0], start))
            return code("simd::load({0}, {1}, {2})", *where, self.lanes)
        if start and (tensor := self._viewed(load.args[0])):
            return code("{0}.load({1}, {2})", tensor, number(start, self.scope), self.lanes)
        if expr.op in OPERATORS:
            return expr.with_args(map(self._operand, expr.args))
        if expr.op.vector:
            return code(expr.op.vector, *map(self, expr.args))
        if expr.op is p.CONVERT and expr.args[0].kind is Kind.BOOL:
            return code(
                _CHOICE, self._mask(expr.args[0]), *(splat(p.const(n, expr.kind)) for n in (1, 0))
            )
        if expr.op in (p.IF, p.SELECT) and not self._varies(expr.args[0]):
            return self._uniform_choice(*expr.args)
        if expr.op is p.SELECT or (expr.op is p.IF and all(map(self.scope.is_safe, expr.args[1:]))):
            return code(_CHOICE, self._mask(expr.args[0]), *map(self, expr.args[1:]))
        return self._lane_by_lane(expr)

    def _viewed(self, tensor: Expr) -> Expr | None:
        """As what loads vectors. That of an item of a list, or of a choice, is made on the spot."""
        if tensor.stripped.op is p.NAME and tensor.stripped.name in self.loadable:
            return tensor.stripped
        if self.var.op is p.COLUMN and not self._varies(tensor):
            return code("simd::Floats<jf::AnyFloat>({0})", number(tensor, self.scope))
        return None

    def _uniform_choice(self, test: Expr, a: Expr, b: Expr) -> Expr:
        if test in self._holding:
            return self(a)
        outer = self._conditional, self._holding
        self._conditional, self._holding = True, self._holding | {test}
        first = self(a)
        self._holding = outer[1]
        chosen = code(_CHOICE, number(test, self.scope), first, self(b))
        self._conditional = outer[0]
        return chosen

    def _bool(self, expr: Expr) -> Expr:
        if not self.scope.knows(expr):
            if expr.op in _COMPARISONS and expr.args[0].kind is Kind.REAL:
                return expr.with_args(map(self._operand, expr.args))
            if expr.op in _LOGIC and all(map(self.scope.is_safe, expr.args[1:])):
                return code(_LOGIC[expr.op], *map(self._mask, expr.args))
            if expr.op is p.SELECT:
                return code(_CHOICE, *map(self._mask, expr.args))
        return code(Syntax("{0} != 0", 5), self._lane_by_lane(expr))

    def _lane_by_lane(self, expr: Expr) -> Expr:
        name = self.new_name(self.var)
        value = number(expr, self.scope.entering(self.var, name))
        return code(
            "simd::each_lane({0}, [&](i64 {1}) JF_LAMBDA {{ return {2}; }})",
            self.lanes,
            name,
            value,
        )
