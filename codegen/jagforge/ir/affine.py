"""Integers as sums of multiples of other values, which can be solved for a variable and compared.

`algebra.py` proves one comparison from the shape of its operands. This adds up several:
`i - k >= 0` follows from `k <= position(i)` and `offsets[b] >= 0`, whose sum it is.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

from . import primitives as p
from .algebra import difference
from .analysis import chained, is_on_host
from .expr import INT_MAX, INT_MIN, Expr, Kind, Primitive

_LONGEST_CHAIN = 2  # of facts that are added up in one proof
_SMALL = 1 << 32  # a ceiling that is further off tells nothing


@dataclass(frozen=True)
class Affine:
    """`constant`, plus each term so many times. Terms that are provably equal have one key."""

    terms: Mapping[object, tuple[Expr, int]]
    constant: int = 0

    def __add__(self, other: Affine | int) -> Affine:
        if isinstance(other, int):
            return Affine(self.terms, self.constant + other)
        terms = dict(self.terms)
        for key, (term, times) in other.terms.items():
            term, before = terms.get(key, (term, 0))
            terms[key] = (term, before + times)
        return Affine({k: v for k, v in terms.items() if v[1]}, self.constant + other.constant)

    def __mul__(self, factor: int) -> Affine:
        terms = {key: (term, times * factor) for key, (term, times) in self.terms.items() if factor}
        return Affine(terms, self.constant * factor)

    def __sub__(self, other: Affine | int) -> Affine:
        return self + other * -1

    def __iter__(self) -> Iterator[tuple[Expr, int]]:
        return iter(self.terms.values())

    def split(self, var: Expr) -> tuple[int, Affine] | None:
        """How many times it has the variable, and the rest. None if that reads the variable too."""
        times = sum(times for term, times in self if term.op is p.INDEX and term.name == var.name)
        rest = self - affine(var) * times
        return None if any(var.name in term.reads for term, _ in rest) else (times, rest)

    def bound_on(self, var: Expr) -> tuple[Primitive, Expr] | None:
        """That it is not negative, as `var >= value` or `var < value`."""
        sign, rest = self.split(var) or (0, self)
        value = (rest * -1 if sign > 0 else rest + 1).exactly() if abs(sign) == 1 else None
        return (p.GE if sign > 0 else p.LT, value) if value else None

    @property
    def least(self) -> int:
        return self.constant + sum(min(t.low * times, t.high * times) for t, times in self)

    def exactly(self) -> Expr | None:
        """As an expression, if its terms can be added in an order that cannot overflow."""
        if any(abs(times) > 1 for _, times in self) or abs(self.constant) > INT_MAX:
            return None
        parts = [*self, *[(p.const(abs(self.constant)), self.constant)] * bool(self.constant)]
        parts.sort(key=lambda part: part[1] < 0)
        total = parts.pop(0)[0] if parts and parts[0][1] > 0 else p.ZERO
        while parts:
            part = next((part for part in parts if _cannot_overflow(total, *part)), None)
            if part is None:
                return None
            parts.remove(part)
            total = (p.add if part[1] > 0 else p.sub)(total, part[0])
        return total


def _cannot_overflow(total: Expr, term: Expr, sign: int) -> bool:
    low, high = p.exact_span(p.ADD if sign > 0 else p.SUB, total, term)
    return low >= INT_MIN and high <= INT_MAX


@lru_cache(maxsize=4096)
def affine(value: Expr) -> Affine:
    """Of a signed integer."""
    inner = value.stripped
    if inner.op is p.CONST:
        return Affine({}, inner.value)
    if inner.op in (p.ADD, p.SUB, p.POSITION):
        left, right = map(affine, inner.args)
        return left + right if inner.op is p.ADD else left - right
    if inner.op is p.MUL:
        for factor, other in (inner.args, inner.args[::-1]):
            if factor.op is p.CONST:
                return affine(other) * int(factor.value)
    return Affine({difference(value, p.ZERO): (inner if inner.op is p.INDEX else value, 1)})


def slack(a: Expr, b: Expr, margin: int = 0) -> Affine:
    """What is not negative exactly if `a + margin <= b`."""
    return affine(b) - affine(a) - margin


def range_slacks(var: Expr) -> tuple[list[Affine], list[Affine]]:
    """How far a loop variable is from each bound in its start, and from each in its stop."""
    return (
        [slack(start, var) for start in chained(var.start, p.MAX)],
        [slack(var, stop, 1) for stop in chained(var.stop, p.MIN)],
    )


def is_non_negative(
    value: Affine, known: Sequence[Affine] = (), *, dense: bool = False, links: int = _LONGEST_CHAIN
) -> bool:
    """Whether that follows from what is `known` not to be negative, and from the ranges of its
    variables. With `dense`, only the bounds count that no other loop decides."""
    if value.least >= 0 or links == 0:
        return value.least >= 0
    facts = [*known, *(fact for term, _ in value for fact in _facts_of(term, dense))]
    return any(
        is_non_negative(value - fact, known, dense=dense, links=links - 1)
        for fact in facts
        if any(value.terms.get(key, (0, 0))[1] * n > 0 for key, (_, n) in fact.terms.items())
    )


@lru_cache(maxsize=4096)
def _facts_of(term: Expr, dense: bool) -> list[Affine]:
    """What is not negative, by the range of a variable or by the ceilings of any other term."""
    if term.op is p.INDEX:
        bounds = (bound for side in range_slacks(term) for bound in side)
        return [b for b in bounds if not dense or all(t is term or is_on_host(t) for t, _ in b)]
    found, pending = [], [(term, 0)]
    for value, margin in pending:
        for ceiling, more in value.op.ceilings(value) if value.op.ceilings else ():
            is_dependent = dense and value.op is p.INDEX and not is_on_host(ceiling)
            if ceiling.kind is Kind.INT and abs(more) < _SMALL and not is_dependent:
                found.append(slack(term, ceiling, -margin - more))
                pending.append((ceiling, margin + more))
    return found
