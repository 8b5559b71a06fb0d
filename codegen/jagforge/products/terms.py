"""Takes the term of a sum apart, to tell whether it is a product of two matrices.

Such a sum has three axes: the one that it runs over, and one for each operand. In

    sum(silu(score(i, j)) / n * v[j] for j in bag if j <= i)

those are `j`, `i` and the column. The factors that do not read the column make one operand, and
`v[j]` makes the other. It does not matter how the author has ordered or grouped them.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from itertools import combinations

from ..ir import primitives as p
from ..ir.analysis import select, variables
from ..ir.draws import MASKED, in_row_precision
from ..ir.expr import FLOATS, Expr, Kind, node, walk

_MOST_TERMS = 8
ONE, ZERO = p.const(1, Kind.REAL), p.const(0, Kind.REAL)
GAP = p.const(-0.0, Kind.REAL)  # in an operand, it stands for a term that is left out


@dataclass(frozen=True)
class Term:
    """A product, which is left out unless all of its conditions hold."""

    conditions: tuple[Expr, ...] = ()
    factors: tuple[Expr, ...] = ()
    divisors: tuple[Expr, ...] = ()

    def __mul__(self, other: Term) -> Term:
        conditions = tuple(dict.fromkeys(self.conditions + other.conditions))
        return Term(conditions, self.factors + other.factors, self.divisors + other.divisors)

    @property
    def parts(self) -> tuple[Expr, ...]:
        return self.conditions + self.factors + self.divisors

    def only(self, keeps: Callable[[Expr], bool]) -> Term:
        parts = (self.conditions, self.factors, self.divisors)
        return Term(*(tuple(filter(keeps, own)) for own in parts))

    def reads(self, var: Expr | None) -> bool:
        return var is not None and any(var.name in part.reads for part in self.parts)

    def times(self, *more: Expr) -> Expr:
        """Its product, without its conditions."""
        return reduce(p.over, self.divisors, reduce(p.mul, (*more, *self.factors) or [ONE]))

    def where(self, value: Expr, otherwise: Expr) -> Expr:
        return reduce(lambda a, test: select(test, a, otherwise), self.conditions[::-1], value)

    @property
    def operand(self) -> Expr:
        """With a gap where it is left out. Adding 0.0 turns a true -0.0 into 0.0."""
        return self.where(p.add(self.times(), ZERO), GAP) if self.conditions else self.times()


@dataclass(frozen=True)
class Split:
    """A term by its axes. `outside` does not read the one that is summed over."""

    first: Term
    second: Term
    outside: Term


def real(value: Expr) -> Expr:
    while value.op is p.CONVERT and value.args[0].kind in FLOATS:
        value = value.args[0]
    return as_in_a_row(value)


def as_in_a_row(value: Expr) -> Expr:
    """As a REAL. A function of one element, such as `exp(k[j, d])`, is computed as one too, which
    is far faster and rounds no operand."""

    def is_function(e: Expr) -> bool:
        is_unary = e.op.costly and e.op.vector and len(e.args) == 1
        return bool(is_unary) and e.kind is Kind.FLOAT and e.args[0].stripped.op is p.LOAD

    if is_function(value):
        return node(value.op, Kind.REAL, p.convert(value.args[0], Kind.REAL))
    if value.kind is Kind.FLOAT and value.op in (p.IF, p.SELECT, p.MUL):
        *test, a, b = value.args
        has_plain_factor = value.op is not p.MUL or p.LOAD in (a.stripped.op, b.stripped.op)
        if has_plain_factor and (is_function(a) or is_function(b)):
            return node(p.SELECT if test else p.MUL, Kind.REAL, *test, *map(as_in_a_row, (a, b)))
    return in_row_precision(p.convert(value, Kind.REAL))


def filtered(value: Expr, identity: float = 0.0) -> tuple[tuple[Expr, ...], Expr]:
    """The conditions of the `if`s that leave a term out, and what is left of it."""
    inner = value.args[0] if value.op is p.CONVERT and value.args[0].kind in FLOATS else value
    if inner.op in (p.IF, p.SELECT):
        _, a, b = inner.args
        for holds, taken, other in ((True, a, b), (False, b, a)):
            if other.op is p.CONST and other.value == identity:
                test = inner.args[0] if holds else p.negation(inner.args[0])
                tests, rest = filtered(taken, identity)
                return (*p.conjuncts(test), *tests), p.convert(rest, value.kind)
    return (), value


def factors_of(value: Expr, whole: Container[Expr] = ()) -> Term:
    """A product that is needed `whole` anyway is not taken apart."""
    if value.op is MASKED:  # the mask can stay with the factor that varies most
        inside = factors_of(value.args[0], whole)
        first = max(inside.factors, key=lambda factor: len(variables(factor)))
        others = [*inside.factors]
        others.remove(first)
        return Term((), (value.with_args((first, *value.args[1:])), *others), inside.divisors)
    if value in whole or value.op not in (p.MUL, p.QUOTIENT):
        return Term(factors=(value,))
    a, b = value.args
    second = factors_of(b, whole) if value.op is p.MUL else Term(divisors=(b,))
    return factors_of(a, whole) * second


def is_uniform(factor: Expr) -> bool:
    """Whether it has one value in a whole call."""
    return not (factor.has_loop or variables(factor))


def terms(value: Expr, axes: Sequence[Expr], is_factor: bool = False) -> list[Term] | None:
    """Products that add up to the value, none of whose parts reads all of the axes.

    A sum that is itself a factor is not multiplied out if one of its terms lacks an axis, since
    `w * (x[i] - x[j])` would then lose its digits.
    """

    def is_whole(expr: Expr) -> bool:
        return any(axis.name not in expr.reads for axis in axes)

    tests, rest = filtered(value)
    if tests and not is_factor:
        found = terms(rest, axes) if all(map(is_whole, tests)) else None
        return found and [Term(tests) * term for term in found]
    if is_whole(value):
        return [Term(factors=(real(value),))]
    if value.op is p.CONVERT and value.args[0].kind in FLOATS:
        return terms(value.args[0], axes, is_factor)
    if value.op in (p.ADD, p.SUB) and not (is_factor and any(map(is_whole, value.args))):
        a, b = (terms(operand, axes, is_factor) for operand in value.args)
        sign = Term(factors=(p.minus(ONE),) if value.op is p.SUB else ())
        found = a and b and [*a, *(sign * term for term in b)]
    elif value.op is p.NEGATE:
        found = terms(value.args[0], axes, is_factor)
        found = found and [Term(factors=(p.minus(ONE),)) * term for term in found]
    elif value.op is p.MUL:
        a, b = (terms(operand, axes, True) for operand in value.args)
        found = a and b and [x * y for x in a for y in b]
    elif value.op is p.QUOTIENT and is_whole(value.args[1]):
        found = terms(value.args[0], axes, True)
        found = found and [term * Term(divisors=(real(value.args[1]),)) for term in found]
    else:
        return None
    return found if found and len(found) <= _MOST_TERMS else None


def as_dot(term: Term, query: Expr, key: Expr, along: Expr) -> Split:
    """For a sum along a row: `first` is the query's row, and `second` the key's."""
    inside = term.only(lambda part: along.name in part.reads)
    return Split(
        inside.only(lambda part: key.name not in part.reads),
        inside.only(lambda part: key.name in part.reads),
        term.only(lambda part: along.name not in part.reads),
    )


def as_weighted_rows(term: Term, kept: Expr, width: Expr | None) -> Split:
    """For a sum of rows, one for each value of `kept`: `first` is the weight, and `second` the row
    that it multiplies."""
    wide = term.only(lambda part: width is not None and width.name in part.reads)
    return Split(
        term.only(lambda part: part not in wide.parts),
        wide.only(lambda part: kept.name not in part.reads),
        wide.only(lambda part: kept.name in part.reads),
    )


def is_keyed_by(var: Expr, query: Expr) -> bool:
    """Whether each query has a run of keys to itself, as each bag has its rows."""
    loads = (e for e in walk(var.start) if e.op is p.LOAD)
    indices = (index.stripped for load in loads for index in p.indices_of(load.args[1]))
    return query.start is p.ZERO and any(i.op is p.INDEX and i.name == query.name for i in indices)


@lru_cache(maxsize=4096)
def product_axes(term: Expr, var: Expr) -> tuple[Expr, ...]:
    """The variables by which a sum of this term over `var` is a product of matrices, if it is."""
    free = [v for v in variables(term) if v.name in term.reads and v.name != var.name]
    found: list[Expr] = []
    for u, v in combinations(free if var.name in term.reads else (), 2):
        if any(is_keyed_by(a, b) for a in (u, v, var) for b in (u, v)):
            continue
        for own in terms(term, (u, v, var)) or ():
            inside = own.only(lambda part: var.name in part.reads)
            if inside.reads(u) and inside.reads(v):
                found += (u, v, var)
    return tuple(dict.fromkeys(found))


def products_in(*roots: Expr) -> Iterator[Expr]:
    sums = (e for e in walk(*roots) if e.op is p.REDUCE and e.value is p.SUM and e.kind in FLOATS)
    return (e for e in sums if product_axes(*e.args))
