"""Proves how integer expressions compare: as polynomials, by ranges, and by ceilings.

As polynomials, `(b + 1) * D` and `D * b + D` are the same. A ceiling is what a primitive says that
its value is at most. So `i < N` is proven for `i in segment(offsets, b)` in two links: `i` is below
`offsets[b + 1]`, and an entry of `offsets within N` is at most `N`.
"""

from __future__ import annotations

from collections import Counter
from functools import lru_cache, reduce

from . import primitives as p
from .expr import INTEGERS, Bound, Expr, Kind, walk_with_facts

_Monomial = frozenset[tuple[object, int]]
_DEEPEST = 8  # a deeper expression counts as one unknown, so that products cannot explode


def _form(expr: Expr) -> object:
    """Equal for `B * n` and `n * B`."""
    return frozenset((term, times) for term, times in _terms(expr).items() if times)


@lru_cache(maxsize=4096)
def _terms(expr: Expr) -> Counter[_Monomial]:
    """The expression as a polynomial: the coefficient of each product of unknowns."""
    if expr.op is p.CONST and expr.kind in INTEGERS:
        return Counter({frozenset(): expr.value})
    if expr.op is p.CONVERT and expr.kind in INTEGERS:
        return _terms(expr.args[0])
    if expr.op in (p.ADD, p.SUB, p.MUL, p.POSITION) and expr.depth < _DEEPEST:
        left, right = map(_terms, expr.args)
        result: Counter[_Monomial] = Counter()
        if expr.op is not p.MUL:
            result.update(left)
            (result.update if expr.op is p.ADD else result.subtract)(right)
            return result
        for a, m in left.items():
            for b, n in right.items():
                result[frozenset((Counter(dict(a)) + Counter(dict(b))).items())] += m * n
        return result
    atom: object = expr
    if expr.op.variable:
        atom = expr.value
    elif expr.depth < _DEEPEST:
        atom = (expr.op, expr.value, tuple(map(_form, expr.operands)))
    return Counter({frozenset({(atom, 1)}): 1})


@lru_cache(maxsize=4096)
def difference(a: Expr, b: Expr) -> tuple[frozenset[object], int]:
    """`a - b` as a polynomial: its terms that vary, and its constant."""
    terms = _terms(a.plain).copy()
    terms.subtract(_terms(b.plain))
    constant = terms.pop(frozenset(), 0)
    return frozenset((term, times) for term, times in terms.items() if times), constant


def gap(a: Expr, b: Expr) -> int | None:
    """`a - b`, if that is provably a constant."""
    varying, constant = difference(a, b)
    return None if varying else constant


def same(a: Expr, b: Expr) -> bool:
    """Whether two expressions provably have one value."""
    return a.plain is b.plain or gap(a, b) == 0


def all_same(a: tuple[Expr, ...], b: tuple[Expr, ...]) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


@lru_cache(maxsize=4096)
def at_most(a: Expr, b: Expr, margin: int = 0) -> bool:
    """Whether `a + margin <= b` is proven."""
    if a.high + margin <= b.low:
        return True
    if (distance := gap(b, a)) is not None:
        return distance >= margin
    if a.op in (p.IF, p.SELECT, p.MAX):
        return all(at_most(arm, b, margin) for arm in a.args[-2:])
    if any(at_most(a, floor, margin - more) for floor, more in _floors(b.stripped)):
        return True
    if margin <= 0 and _in_order(a.stripped, b.stripped):
        return True
    ceilings = a.op.ceilings(a) if a.op.ceilings else ()
    return any(at_most(ceiling, b, margin + more) for ceiling, more in ceilings if more < 1 << 32)


def _floors(value: Expr) -> list[Bound]:
    """The expressions, each plus a constant, that the value is at least."""
    if value.op is p.MAX:
        return [(arm, 0) for arm in value.args]
    if value.op is p.ADD and value.args[1].op is p.CONST:
        return [(value.args[0], value.args[1].value)]
    return [(value.start, 0)] if value.op is p.INDEX else []


def _in_order(a: Expr, b: Expr) -> bool:
    """Whether they are entries of one ascending tensor, and `a` is not the later."""
    if not a.op is b.op is p.LOAD or a.args[0].plain is not b.args[0].plain:
        return False
    fact = p.holds_of(a.args[0])
    return bool(fact and fact.value.ascending and at_most(a.args[1], b.args[1]))


def is_below(index: Expr, size: Expr) -> bool:
    return index.low >= 0 and at_most(index, size, 1)


def sizes_at(place: Expr, shape: tuple[Expr, ...]) -> tuple[Expr, ...]:
    """The size that goes with each index of a place in a tensor of this shape.

    A place states all sizes but the first, and may merge leading dimensions. For `[A, B, C]`, the
    first size is `A * B` if the place states only `C`, and `A * B * C` if it is a single index.
    Polynomials cannot be divided here, so this looks among the sizes that the first index mentions
    for the one that makes the product come out closest.
    """
    later = p.later_sizes(place)
    if len(later) == len(shape) - 1:
        return (shape[0], *later)
    elements = reduce(p.mul, shape)
    if not later:
        return (elements,)
    left_over: dict[Expr, int] = {}
    for size in walk_with_facts(place.args[0]):
        rest = gap(elements, reduce(p.mul, later, size)) if size.kind is Kind.INT else None
        if rest is not None:
            left_over[size] = abs(rest)
    return (min(left_over, key=left_over.__getitem__, default=elements), *later)
