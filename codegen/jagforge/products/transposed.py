"""Turns sums for each key into sums for each query, by exchanging the two.

    for i: for j: grad_k[j] += w(i, j) * q[i]     becomes     grad_k[j] = sum(w(i, j) * q[i] for i)

The products are the same, with their operands exchanged. What the first plan has swept for a query,
such as the sum of a softmax, is read from a temporary.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache

from ..ir import primitives as p
from ..ir.expr import Expr, Kind, rewriter, substituter
from . import values as v
from .terms import ZERO, real
from .values import HELD, KEY, Operand, held


class Transposer:
    """For the sums of one set of `keys`. `own` is the new query, whose range holds all of them.

    `saved` gives the load that takes the place of a swept node's `held`.
    """

    def __init__(self, query: Expr, keys: v.Keys, own: Expr, saved: Callable[[Expr], Expr]) -> None:
        self.own, self.key, self._saved = own, p.index(KEY, query.stop, query.start), saved
        # What is proven of a key need not hold in all of the wider range.
        self._exchanged = substituter({query.name: self.key, KEY: p.pinned(own)})
        self._in_scalars, self._in_vectors = rewriter(self._read), rewriter(self._read_in_vectors)
        self._node = cache(self._transposed)
        self._query = query
        ends = p.test(p.GE, keys.key, keys.key.start), p.test(p.LT, keys.key, keys.key.stop)
        is_whole = keys.key.args == own.args
        test = self.scalar(p.both(keys.has_keys, *(() if is_whole else ends), keys.test))
        self.keys = held(v.Keys(self.key, p.TRUE, test), own, kind=Kind.BOOL)

    def scalar(self, expr: Expr) -> Expr:
        return self._in_scalars(self._exchanged(expr))

    def output(self, total: v.KeySum, place: Expr) -> v.QueryOutput:
        """A key with no live pair gets no term, whatever the factors of its sums are."""
        value = self.scalar(real(total.value))
        value = value if value.op is HELD else p.choice(self.keys, value, ZERO)
        return v.QueryOutput(total.target, place, value, total.when, total.width)

    def _vector(self, expr: Expr) -> Expr:
        return self._in_vectors(self._exchanged(expr))

    def _operand(self, operand: Operand) -> Operand:
        return replace(operand, value=self.scalar(operand.value))

    def _load(self, expr: Expr) -> Expr:
        return self._exchanged(self._saved(held(expr.value, self._query, kind=expr.kind)))

    def _read_in_vectors(self, expr: Expr) -> Expr:
        if expr.op is HELD and isinstance(expr.value, v.Reduced):
            return held(v.KeyNumbers(self.keys, self._load(expr)), self.key)
        return self._read(expr)

    def _read(self, expr: Expr) -> Expr:
        """Its indices have been exchanged already."""
        if expr.op is not HELD:
            return expr
        match node := expr.value:
            case v.Keys() | v.Reduced():
                return self._load(expr)
            case v.RowSum() | v.LooseSum() | v.Repeated():
                load = self._saved(held(node, self._query, node.width))
                return substituter({v.WIDTH: expr.args[1]})(self._exchanged(load))
            case v.Numbers():
                return held(self._node(node), self.key)
            case v.KeyNumbers():
                return held(self._node(node), self.own)
            case v.Across() | v.LooseAcross():
                return held(self._node(node), self.own, *(expr.args[1:2] if node.width else ()))
        return held(self._node(node), self.own, self.key, kind=expr.kind)

    def _transposed(self, node: v.Node) -> v.Node:
        keys = self.keys
        match node:
            case v.Numbers():
                return v.KeyNumbers(keys, self.scalar(node.value))
            case v.KeyNumbers():
                return v.Numbers(self.scalar(node.value))
            case v.Scalars():
                return v.Scalars(keys, self.scalar(node.value))
            case v.Vectors():
                return v.Vectors(keys, self._vector(node.value))
            case v.Dots():
                rows = held(v.Rows(self._operand(node.columns)), self.own)
                return v.Dots(keys, rows, self._operand(node.rows.value.operand))
            case v.Across() if node.width:
                weight = replace(node.weight, value=self._vector(node.weight.value))
                rows_of_keys = self._operand(node.rows.value.operand)
                return v.RowSum(keys, node.width, ((weight, rows_of_keys),))
            case v.Across():
                return v.Reduced(keys, p.SUM, self._vector(node.weight.value))
            case v.LooseAcross() if node.width:
                return v.LooseSum(keys, node.width, self.scalar(node.term))
        assert isinstance(node, v.LooseAcross)
        terms = v.Scalars(keys, real(self.scalar(node.term)))
        return v.Reduced(keys, p.SUM, held(terms, self.own, self.key))
