"""Writes what tells a sweep which of its pairs are live: see cuda/products/keys.cuh."""

from __future__ import annotations

from ....ir import primitives as p
from ....ir.expr import Expr, Kind
from ....ir.intervals import Bounds, Intervals
from ....products.values import Keys
from ...statements import Return, intrinsic
from ...tile_code import TILE, braced, member, within
from .code import Code

_KEYS = intrinsic("least_key", kind=Kind.INT), intrinsic("most_key", kind=Kind.INT)
_ALL_LIVE = intrinsic("tiles::AllLive{{}}")
QUERIES = intrinsic("tile.first", kind=Kind.INT), intrinsic("(tile.last() - 1)", kind=Kind.INT)


def as_range(start: Expr, stop: Expr) -> Expr:
    return intrinsic("tiles::Range{0}", braced(start, stop))


def reach(code: Code, query: Expr, ends: tuple[Expr, ...], test: Expr = p.TRUE) -> Expr:
    """The least range that has that of each of the tile's queries which passes the test."""
    chosen = [p.choice(test, end, p.ZERO) for end in ends]
    if all(query.name not in end.reads for end in chosen):
        return as_range(*map(code.value, chosen))
    inner = code.inner()
    inner.out = code.out
    with inner.function("range_of", ("i64", inner.enter(query.name))) as (name, body):
        body.out.append(Return(as_range(*map(body.value, chosen))))
    return member(TILE, "reach", name)


def define_keys(code: Code, keys: Keys, query: Expr) -> tuple[Expr, Expr, Expr]:
    """Their range, the judge of an interval of them, and the test of single pairs."""
    key, whole = keys.key, reach(code, query, keys.key.args, keys.has_keys)
    ends = p.test(p.GE, key, key.start), p.test(p.LT, key, key.stop)
    own = [end for end in ends if query.name in end.args[1].reads]
    of_query = keys.has_keys if query.name in keys.has_keys.reads else p.TRUE
    if (test := p.both(of_query, *own, keys.test)) is p.TRUE:
        return whole, _ALL_LIVE, _ALL_LIVE
    with code.function("judge", *(("i64", end) for end in _KEYS)) as (judge, body):
        bounds = judged(code, test, {query: QUERIES, key: _KEYS})
        body.out.append(Return(intrinsic("tiles::Verdict{0}", body.value(braced(*bounds), True))))
    inner, some = code.inner(), intrinsic("keys")
    inner.out, parameters = code.out, (("i64", inner.enter(query.name)), ("tiles::KeySet&", some))
    with inner.function("narrow", *parameters) as (narrow, body):
        body.hoist(key, test)
        with body.over(intrinsic("keys.keep"), variables=(key,)) as pair:
            pair.gives(test)
    return whole, judge, narrow


def judged(code: Code, test: Expr, ranges: dict[Expr, Bounds], scans: bool = True) -> Bounds:
    """Whether the test must hold, and whether it may, for all values in some intervals."""
    known = {var.name: within(var, ends) for var, ends in ranges.items()}
    return Intervals(code.tensors, known, scans).of_test(test)
