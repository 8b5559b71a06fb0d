"""Turns the numbers of a loop's body into vectors, which hold them for some neighbouring indices.

Rows' floats and bools have vector forms. Whatever else varies is computed one lane at a time.
"""

from __future__ import annotations

from collections.abc import Container, Iterator

from ...ir import draws
from ...ir import primitives as p
from ...ir.analysis import root_name
from ...ir.expr import Expr, Kind, Syntax, substitute
from ..statements import ELEMENT, LOCAL, Define, intrinsic, local, row_start
from ..targets import CPU
from .tensors import Tensors

_OPERATORS = (p.ADD, p.SUB, p.MUL, p.QUOTIENT)  # C++ spreads a number over a vector for these
_ROUNDED = "simd::round_randomly({0}, {1}, {2})"
_CHOICE = Syntax("{0:9} ? {1:2} : {2:2}", 1)


def _vector(form: str | Syntax, *operands: Expr) -> Expr:
    return intrinsic(form, *operands, kind=Kind.REAL)


def splat(number: Expr) -> Expr:
    return _vector("simd::splat({0})", number)


class Vectors:
    """For the indices of `counter` that `lanes` stands for. `flags` are the tensors of bools."""

    def __init__(self, counter: Expr, lanes: Expr, tensors: Tensors, flags: Container[str]) -> None:
        self.counter, self.lanes, self.tensors, self.flags = counter, lanes, tensors, flags
        # The definitions that vary, by name:
        self._vectors: dict[str, Expr] = {}  # those that have become vectors
        self._inlined: dict[str, Expr] = {}  # the others, which are put in the place of their names
        self._scalars: dict[str, Expr] = {}  # all of them, in terms of the counter alone

    def define(self, definition: Define) -> Iterator[Define]:
        name, value = definition.name, substitute(definition.value, self._inlined)
        if not self._varies(name):
            yield definition
            return
        self._scalars[name.name] = substitute(value, self._scalars)
        if name.kind in (Kind.REAL, Kind.BOOL):
            self._vectors[name.name] = value
            vector = self._whole(value) if name.kind is Kind.REAL else self._mask(value)
            yield Define(local(name.name, Kind.OPAQUE), vector)
        else:
            self._inlined[name.name] = value

    def __call__(self, expr: Expr) -> Expr:
        return self._whole(substitute(expr, self._inlined))

    def combined(self, reducer: p.Reducer, total: Expr, term: Expr) -> Expr:
        if reducer is not p.SUM:
            return _vector(f"{CPU.reducer(reducer)}::combine({{0}}, {{1}})", total, self(term))
        product = self._vectors.get(term.name, term) if term.op is LOCAL else term
        if product.op is p.MUL:
            return _vector("simd::fma({0}, {1}, {2})", *map(self, product.args), total)
        return p.add(total, self(term))

    def _varies(self, expr: Expr) -> bool:
        return self.counter.name in expr.reads

    def _whole(self, expr: Expr) -> Expr:
        return self._operand(expr) if self._varies(expr) else splat(expr)

    def _mask(self, expr: Expr) -> Expr:
        return self._operand(expr) if self._varies(expr) else _vector("simd::splat_mask({0})", expr)

    def _operand(self, expr: Expr) -> Expr:
        """A vector or, if it is the same in all lanes, a number."""
        if not self._varies(expr) or expr.op is LOCAL:
            return expr
        assert expr.kind in (Kind.REAL, Kind.BOOL), f"a {expr.kind} has no vector"
        if expr.op in (p.IF, p.SELECT):
            test, *arms = expr.args
            if expr.op is p.SELECT or not self._varies(test):
                as_vector = self._whole if expr.kind is Kind.REAL else self._mask
                return _vector(_CHOICE, self._operand(test), *map(as_vector, arms))
        return self._real(expr) if expr.kind is Kind.REAL else self._bool(expr)

    def _real(self, expr: Expr) -> Expr:
        if expr.op is ELEMENT and expr.args[1] is self.counter:
            return _vector("simd::load({0}, {1})", expr.args[0], self.lanes)
        if loaded := self._load(expr.args[0] if expr.op is p.CONVERT else expr):
            return loaded
        if expr.op in _OPERATORS:
            return expr.with_args(map(self._operand, expr.args))
        if expr.op is draws.ROUNDED:
            return _vector(_ROUNDED, *map(self._whole, expr.args[:2]), expr.args[2])
        if expr.op.vector:
            return _vector(expr.op.vector, *map(self._whole, expr.args))
        if expr.op is draws.UNIFORM and (drawn := self._drawn(*expr.args)):
            return drawn
        if expr.op is p.CONVERT and expr.args[0].kind is Kind.BOOL:
            one, zero = (splat(p.const(number, expr.kind)) for number in (1, 0))
            return _vector(_CHOICE, self._mask(expr.args[0]), one, zero)
        return self._lane_by_lane(expr)

    def _load(self, load: Expr) -> Expr | None:
        if load.op is not p.LOAD or self._varies(tensor := load.args[0]):
            return None
        if not (start := row_start(load.args[1], self.counter)):
            return None
        if root_name(tensor) in self.flags:
            return _vector("simd::load({0}, {1}, {2})", tensor, start, self.lanes)
        if not self.tensors.has_vectors(tensor):
            if self.counter.op is not p.COLUMN:
                return None
            tensor = intrinsic("simd::Floats<jf::AnyFloat>({0})", tensor)
        return _vector("{0:9}.load({1}, {2})", tensor, start, self.lanes)

    def _drawn(self, key: Expr, *integers: Expr) -> Expr | None:
        """If each integer is the same in all lanes, or counts up with them."""
        varying = [at for at, own in enumerate(integers) if self._varies(own)]
        if not all(row_start(integers[at], self.counter) for at in varying):
            return None
        first = intrinsic("{0}.at", self.lanes, kind=Kind.INT)
        own = [substitute(integer, {self.counter.name: first}) for integer in integers]
        listed = "".join(f", {{{at}}}" for at in range(1, len(own) + 1))
        stride = sum(map(draws.weight, varying)) % (1 << 64)
        return _vector(
            f"simd::uniform({{0}}, jf::counter_of({{0}}{listed}), {stride}UL)", key, *own
        )

    def _bool(self, expr: Expr) -> Expr:
        if expr.op in p.COMPARISONS and expr.args[0].kind is Kind.REAL:
            return expr.with_args(map(self._operand, expr.args))
        if expr.op is p.NOT:
            return _vector(Syntax("~{0:9}", 8), self._mask(expr.args[0]))
        if expr.op in (p.AND, p.OR) and not self._varies(test := expr.args[0]):
            arms = (expr.args[1], p.FALSE) if expr.op is p.AND else (p.TRUE, expr.args[1])
            return _vector(_CHOICE, test, *map(self._mask, arms))
        return _vector(Syntax("{0} != 0", 5), self._lane_by_lane(expr))

    def _lane_by_lane(self, expr: Expr) -> Expr:
        form = "simd::each_lane({0}, [&](i64 {1}) JF_LAMBDA {{ return {2}; }})"
        return _vector(form, self.lanes, self.counter, substitute(expr, self._scalars))
