"""Turns the expressions of a step into nodes, given the loop whose iterations are its queries.

There are three kinds of code in a tiled kernel, and a method for each:

    for_query   runs once for each query. Its sums over keys become sweeps
    for_pairs   is arithmetic on vectors of pairs. Its dots become products
    for_a_pair  runs once for each live pair, as a kernel on rows would
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, reduce

from ..ir import primitives as p
from ..ir.analysis import arms, can_speculate, is_not_empty, is_on_host, variables
from ..ir.draws import MASKED, UNIFORM
from ..ir.expr import FLOATS, SCALARS, Expr, Kind, Rule, node, rewriter, substitute, walk
from ..ir.hulls import hull
from ..ir.simplify import holds
from . import values as v
from .logarithms import without_log
from .terms import (
    ONE,
    ZERO,
    Split,
    Term,
    as_dot,
    as_weighted_rows,
    factors_of,
    filtered,
    is_keyed_by,
    is_uniform,
    products_in,
    real,
    terms,
)
from .values import HELD, KEY, WIDTH, Operand, held

Path = tuple[Expr, ...]  # the conditions under which a query needs a value
_CHEAP = 8  # the weight of an index that is computed again rather than kept


@dataclass(frozen=True)
class Sweep:
    """Where pairs are computed: `keys` is the `held` of their `Keys`: whether a query has any."""

    keys: Expr
    key: Expr
    tests: tuple[Expr, ...]  # all that is known to hold of a live pair
    path: Path


def is_exact(test: Expr) -> bool:
    return not (test.inexact or test.column)


def of_host(test: Expr) -> bool:
    return is_on_host(test) and can_speculate(test) and not test.inexact and not variables(test)


def renamed(var: Expr, name: str) -> Expr:
    """A key is never a column, whatever it was."""
    return node(p.INDEX if name == KEY else var.op, Kind.INT, *var.args, value=name)


class Planner:
    """`fixed` names the loops around the tile, which have one value in it. The functions of pairs
    in `kept` become nodes."""

    def __init__(
        self, query: Expr, fixed: frozenset[str], kept: frozenset[Expr] = frozenset()
    ) -> None:
        self.query, self.fixed, self.kept = query, fixed, kept
        self.functions: dict[Expr, Expr] = {}  # of pairs that it has met, by what they became
        self.for_query = cache(self._for_query)
        self.for_pairs = cache(self._for_pairs)

    def axes(self, *exprs: Expr) -> list[Expr]:
        """The variables that they read, besides the query and the fixed ones."""
        read = frozenset().union(*(e.reads for e in exprs)) - self.fixed - {self.query.name}
        return [var for var in variables(*exprs) if var.name in read]

    def is_width(self, var: Expr) -> bool:
        """Whether a whole tile has one range for it, from 0."""
        is_fixed = self.query.name not in var.stop.reads and not self.axes(var.stop)
        return var.start is p.ZERO and is_fixed and is_on_host(var.stop)

    def can_sweep(self, var: Expr) -> bool:
        return not (self.axes(*var.args) or is_keyed_by(var, self.query))

    # Keys

    def sweep(self, key: Expr, tests: Iterable[Expr], path: Path) -> Sweep:
        """A test of the host is the caller's to make."""
        known = tuple(dict.fromkeys((*path, *tests)))
        own = [test for test in known if not (of_host(test) or holds(test))]
        of_pairs = [test for test in own if KEY in test.reads]
        implied = _implied_by(key, own)
        of_query = [implied(test) for test in own if test not in of_pairs]
        keys = v.Keys(key, _in_order(of_query), _in_order(map(implied, of_pairs)))
        path = tuple(dict.fromkeys((*path, *p.conjuncts(keys.has_keys))))
        return Sweep(held(keys, self.query, kind=Kind.BOOL), key, known, path)

    def rows(self, term: Term, along: Expr | None, path: Path) -> Expr:
        """The `held` of an operand with a row for each query."""
        width = along and renamed(along, WIDTH)
        value = substitute(term.operand, {along.name: width}) if along and width else term.operand
        operand = Operand(self.for_query(value, path), width, bool(term.conditions))
        return held(v.Rows(operand), self.query)

    def weight(self, term: Term, sweep: Sweep) -> Operand:
        rest = term.only(lambda part: part not in sweep.tests)
        implied = _for_live_pairs(sweep)
        tests = tuple(test for test in map(implied, rest.conditions) if test is not p.TRUE)
        own = Term(tests, rest.factors, rest.divisors)
        return Operand(self.for_pairs(implied(own.operand), sweep), None, bool(tests))

    # For each query

    def _for_query(self, expr: Expr, path: Path) -> Expr:
        if not expr.has_loop or self.query.name not in expr.reads or expr.op is p.FOLD:
            return expr
        if expr.op is p.REDUCE:
            term, var = expr.args
            if expr.kind is Kind.REAL and (swept := self._swept(expr, path)):
                return swept
            return expr.with_args((self.for_query(term, path), var)) if var.column else expr
        operands = [self.for_query(operand, path) for operand in expr.operands]
        if expr.op.lazy and not self.axes(test := expr.args[0]):
            taken = ((arm, test if way else p.negation(test)) for arm, way in arms(expr))
            operands[1:] = (self.for_query(arm, extended(path, own)) for arm, own in taken)
        return expr.with_args((*operands, *expr.args[len(operands) :]))

    def _swept(self, expr: Expr, path: Path) -> Expr | None:
        (term, var), axes = expr.args, self.axes(expr)
        if var.name == self.query.name or axes[1:] or not self.can_sweep(var):
            return None
        if not axes:
            return None if var.column else self._reduced(expr, path)
        if expr.value is not p.SUM or not self.is_width(along := axes[0]):
            return None
        key, width = renamed(var, KEY), renamed(along, WIDTH)
        own = substitute(term, {var.name: key, along.name: width})
        if found := self._row_sum(own, key, width, path):
            return substitute(found, {WIDTH: along})
        if repeated := self._repeated(substitute(term, {along.name: width}), var, width, path):
            return held(repeated, self.query, along)
        if not self._has_dots(own):
            return None
        tests, sweep, rest = self.filtered(own, key, path, 0.0)
        loose = v.LooseSum(sweep.keys, width, self.for_a_pair(rest, sweep))
        return p.choice(tests, held(loose, self.query, along), ZERO)

    def _repeated(self, term: Expr, var: Expr, width: Expr, path: Path) -> v.Repeated | None:
        """For a sum of products, as over the taps of a convolution."""
        if not any(len(self.axes(e)) > 1 for e in products_in(term)):
            return None
        if not (whole := hull(var, self.query)):
            return None
        if whole is not var:
            inside = p.both(p.test(p.GE, whole, var.start), p.test(p.LT, whole, var.stop))
            term = p.choice(inside, substitute(term, {var.name: p.checked(whole, inside)}), ZERO)
        body = Planner(self.query, self.fixed | {var.name}).for_query(term, path)
        has_products = any(isinstance(part, v.RowSum | v.Repeated) for part in v.nodes_in(body))
        return v.Repeated(whole, var.args, width, body) if has_products else None

    def filtered(
        self, term: Expr, key: Expr, path: Path, identity: float
    ) -> tuple[Expr, Sweep, Expr]:
        """The host's tests, the sweep that makes the other exact ones, and the rest of the term."""
        tests, rest = filtered(term, identity)
        exact = [test for test in tests if is_exact(test) and WIDTH not in test.reads]
        sweep, others = self.sweep(key, exact, path), tuple(t for t in tests if t not in exact)
        rest = Term(others).where(rest, p.const(identity, rest.kind))
        return p.both(*filter(of_host, exact)), sweep, _for_live_pairs(sweep)(rest)

    def _reduced(self, expr: Expr, path: Path) -> Expr | None:
        term, var = expr.args
        key, identity = renamed(var, KEY), expr.value.identity(Kind.REAL)
        if not self._has_dots(own := substitute(term, {var.name: key})):
            return None
        tests, sweep, rest = self.filtered(own, key, path, identity.value)
        total = v.Reduced(sweep.keys, expr.value, self.for_pairs(rest, sweep))
        return p.choice(tests, held(total, self.query), identity)

    def splits(self, term: Expr, key: Expr, width: Expr | None, kept: Expr) -> list[Split] | None:
        """For a sum of weighted rows. A factor can stay outside only if the keys' tests leave out
        all that is left out, since the sum must stay 0 if it has no terms."""
        found = terms(term, (self.query, key, width)) if width else [_whole(term)]
        splits = [as_weighted_rows(own, kept, width) for own in found or ()]
        common = shared_tests(splits)
        for split in splits:
            gaps = {*split.first.conditions, *split.second.conditions} - {*common}
            if gaps and (split.outside.factors or split.outside.divisors):
                return None
        return [_with_outside(split, common, is_uniform) for split in splits] or None

    def _row_sum(self, term: Expr, key: Expr, width: Expr, path: Path) -> Expr | None:
        splits = self.splits(term, key, width, self.query)
        if not splits or not any(s.first.reads(self.query) and s.second.reads(key) for s in splits):
            return None
        common = shared_tests(splits)
        sweep, by_factor = self.sweep(key, common, path), dict[Term, list[Split]]()
        for split in splits:
            own = _with_outside(split, common, _is_a_total)
            by_factor.setdefault(own.outside, []).append(own)
        sums = []
        for outside, group in by_factor.items():
            products = tuple(
                (
                    self.weight(s.first, sweep),
                    Operand(s.second.operand, width, bool(s.second.conditions)),
                )
                for s in group
            )
            total = held(v.RowSum(sweep.keys, width, products), self.query, width)
            value = outside.where(outside.times(total), ZERO)
            value = self.for_query(value, sweep.path)
            sums.append(p.choice(sweep.keys, value, ZERO) if outside.parts else value)
        return p.choice(p.both(*filter(of_host, common)), reduce(p.add, sums), ZERO)

    # For vectors of pairs

    def _has_dots(self, expr: Expr) -> bool:
        sums = (e for e in walk(expr) if e.op is p.REDUCE and e.kind is Kind.REAL)
        return any(self._as_dots(e) for e in sums if KEY in e.reads)

    def _as_dots(self, expr: Expr) -> list[Split] | None:
        (term, var), axes = expr.args, self.axes(expr)
        is_pair = self.query.name in expr.reads and [axis.name for axis in axes] == [KEY]
        if not (is_pair and expr.value is p.SUM and self.is_width(var)):
            return None
        found = terms(term, (self.query, axes[0], var))
        splits = [as_dot(own, self.query, axes[0], var) for own in found or ()]
        is_product = all(s.first.reads(self.query) and s.second.parts for s in splits)
        return splits if splits and is_product else None

    def _dots(self, splits: Sequence[Split], along: Expr, sweep: Sweep) -> Expr:
        sums, width = [], renamed(along, WIDTH)
        for split in splits:
            columns = substitute(split.second.operand, {along.name: width})
            operand = Operand(columns, width, bool(split.second.conditions))
            dots = v.Dots(sweep.keys, self.rows(split.first, along, sweep.path), operand)
            outside, value = split.outside, held(dots, self.query, sweep.key)
            if outside.factors or outside.divisors:
                value = p.choice(is_not_empty(along), outside.times(value), ZERO)
            sums.append(outside.where(value, ZERO))
        return self.for_pairs(reduce(p.add, sums), sweep)

    def _for_pairs(self, expr: Expr, sweep: Sweep) -> Expr:
        """Of a REAL or a bool."""
        by_query, by_key = self.query.name in expr.reads, KEY in expr.reads
        if expr.op is HELD or not (by_query or by_key or expr.has_loop):
            return expr
        if not by_key:
            value = self.for_query(_as_real(expr), sweep.path)
            own = value if value.op is HELD else held(v.Numbers(value), self.query)
            return _as_kind(own, expr.kind)
        if not by_query:
            return _as_kind(held(v.KeyNumbers(sweep.keys, _as_real(expr)), sweep.key), expr.kind)
        if expr.op is p.CONVERT and (inner := expr.args[0]).kind in FLOATS:
            if real(expr) is not expr:
                return self.for_pairs(real(expr), sweep)
            if inner.op is p.IF and KEY not in inner.args[0].reads:
                return self.for_pairs(p.choice(inner.args[0], *map(real, inner.args[1:])), sweep)
        if expr.op is p.REDUCE and expr.kind is Kind.REAL and (splits := self._as_dots(expr)):
            return self._dots(splits, expr.args[1], sweep)
        if expr.op is UNIFORM and self._is_drawn_anywhere(expr):
            return expr
        kinds = {operand.kind for operand in expr.operands}
        if expr.inexact and kinds <= {Kind.REAL, Kind.BOOL} and not expr.op.binds:
            operands = [self.for_pairs(operand, sweep) for operand in expr.operands]
            if expr.op is p.QUOTIENT and KEY not in expr.args[1].reads:  # a division takes longer
                return p.mul(operands[0], self.for_pairs(p.over(ONE, expr.args[1]), sweep))
            own = operands[0] if expr.op.transparent else expr.with_args(operands)
            if expr.op.costly and expr.op.vector:
                self.functions[own] = expr
            return (
                held(v.Vectors(sweep.keys, own), self.query, sweep.key)
                if expr in self.kept
                else own
            )
        scalars = v.Scalars(sweep.keys, _as_real(self._inside(expr, sweep)))
        return _as_kind(held(scalars, self.query, sweep.key), expr.kind)

    def _is_drawn_anywhere(self, number: Expr) -> bool:
        """Whether its integers are safe to compute for the pairs that are not live."""
        reads = (e for e in walk(number) if e.op in p.READS or e.op.binds)
        return all(e.reads.isdisjoint((KEY, self.query.name)) for e in reads)

    # For one pair

    def for_a_pair(self, expr: Expr, sweep: Sweep, user: Expr | None = None) -> Expr:
        """Products, and costly values that several heads share, come from tiles."""
        if KEY not in expr.reads:
            return self.for_query(expr, sweep.path)
        is_pair = self.query.name in expr.reads and len(self.axes(expr)) == 1
        if not is_pair or expr.kind not in SCALARS or expr.op is p.AT:
            return self._inside(expr, sweep)
        if expr.kind in (Kind.REAL, Kind.BOOL) and self._has_dots(expr):
            value = self.for_pairs(_as_real(expr), sweep)
            value = (
                held(v.Vectors(sweep.keys, value), self.query, sweep.key)
                if value.op is not HELD
                else value
            )
            return _as_kind(value, expr.kind)
        is_shared = user and (user.reads - expr.reads) & self.fixed
        is_index = expr.kind is Kind.INT and (user is None or user.op in (p.AT, p.LOAD))
        own = self._inside(expr, sweep)
        is_looked_up = own.op is p.LOAD and own.args[1].stripped.op is HELD  # as cheap as a copy
        is_dear = expr.plain.weight > _CHEAP and not is_looked_up
        if (is_shared or is_index) and is_dear and expr.kind is not Kind.UINT:
            value = held(v.Scalars(sweep.keys, own), self.query, sweep.key, kind=expr.kind)
            return value if expr.kind in FLOATS else p.pinned(value)
        return own

    def _inside(self, expr: Expr, sweep: Sweep) -> Expr:
        if expr.op is p.FOLD or expr.op is HELD or self.query.name not in expr.reads:
            return expr
        count = 1 if expr.op.binds else len(expr.operands)
        operands = [self.for_a_pair(operand, sweep, expr) for operand in expr.args[:count]]
        return without_log(expr.with_args((*operands, *expr.args[count:])))


def shared_tests(splits: Sequence[Split]) -> list[Expr]:
    """The exact tests of pairs that all the terms have."""
    tests = filter(is_exact, splits[0].first.conditions if splits else ())
    return [test for test in tests if all(test in split.first.conditions for split in splits)]


def _whole(term: Expr) -> Term:
    tests, rest = filtered(term)
    return Term(tests, (real(rest),))


def _is_a_total(factor: Expr) -> bool:
    """A softmax divides each weight by a sum over the same keys. If the row of sums is divided
    instead, one sweep makes both."""
    return factor.kind is Kind.REAL and factor.has_loop and KEY not in factor.reads


def _with_outside(split: Split, common: Sequence[Expr], moves: Callable[[Expr], bool]) -> Split:
    """With some factors of the weight applied to the sum."""
    if split.second.conditions or set(split.first.conditions) - set(common):
        return split
    weight = split.first.times()
    others = (e for e in walk(weight) if e.op not in (p.MUL, p.QUOTIENT, MASKED))
    flat = factors_of(weight, {operand for e in others for operand in e.operands})
    moved = flat.only(moves)
    if not moved.parts:
        return split
    rest = Term(split.first.conditions) * flat.only(lambda e: not moves(e))
    return Split(rest, split.second, split.outside * moved)


def _implied_by(key: Expr, tests: Sequence[Expr]) -> Rule:
    """A rule that drops the tests of whether a query has any such key, as a live pair's has."""
    known = {test.plain for test in tests}

    def rule(expr: Expr) -> Expr:
        if expr.op is p.REDUCE and expr.value is p.ANY and renamed(expr.args[1], KEY) is key:
            term, var = expr.args
            if {test.plain for test in p.conjuncts(substitute(term, {var.name: key}))} <= known:
                return p.TRUE
        if expr is is_not_empty(key):
            return p.TRUE
        if expr.op is p.AND:
            return p.both(*expr.args)
        return p.choice(*expr.args) if expr.op is p.IF else expr

    return rewriter(rule)


def _for_live_pairs(sweep: Sweep) -> Rule:
    """A rule that also drops the sweep's own tests of pairs, which a gradient repeats."""
    implied = _implied_by(sweep.key, sweep.tests)
    known = {implied(test).plain for test in sweep.tests if KEY in test.reads}

    def rule(expr: Expr) -> Expr:
        if expr.op in (p.IF, p.SELECT) and {t.plain for t in p.conjuncts(expr.args[0])} <= known:
            return expr.args[1]
        return expr

    return lambda expr: rewriter(rule)(implied(expr))


def _in_order(tests: Iterable[Expr]) -> Expr:
    """Any order is safe in a tile, so equal sets of tests get the same one."""
    parts = dict.fromkeys(part for test in tests for part in p.conjuncts(test))
    return p.both(*sorted(parts, key=lambda test: (test.weight, repr(test.op), sorted(test.reads))))


def extended(path: Path, test: Expr) -> Path:
    own = (
        part for part in p.conjuncts(test) if not (of_host(part) or part.has_loop or holds(part))
    )
    return tuple(dict.fromkeys((*path, *own)))


def _as_real(value: Expr) -> Expr:
    return node(p.SELECT, Kind.REAL, value, ONE, ZERO) if value.kind is Kind.BOOL else value


def _as_kind(value: Expr, kind: Kind) -> Expr:
    return p.test(p.NE, value, ZERO) if kind is Kind.BOOL else value
