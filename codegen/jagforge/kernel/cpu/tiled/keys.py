"""Writes the functions that tell a tile which of its pairs are live: see cpu/products/keys.h."""

from __future__ import annotations

from ....ir import primitives as p
from ....ir.expr import Expr, Kind
from ....ir.intervals import Bounds, Intervals
from ....products.values import KEY, Keys
from ...statements import Return, intrinsic
from ...tile_code import braced, within
from .code import Code

_QUERIES, _KEYS = (
    (intrinsic(f"least_{name}", kind=Kind.INT), intrinsic(f"most_{name}", kind=Kind.INT))
    for name in ("query", "key")
)
_NARROWED = (("u64", intrinsic("bits")), ("u64", intrinsic("before")), ("i64", intrinsic("origin")))


def define_keys(code: Code, keys: Keys, query: Expr, when: Expr) -> Expr:
    functions = [_range(code, keys, query)]
    if keys.test is not p.TRUE:
        functions.append(
            _judge(code, keys, {query.name: within(query, _QUERIES), KEY: within(keys.key, _KEYS)})
        )
        functions.append(_narrow(code, keys, query))
    listed = ", ".join(f"{{{at}}}" for at in range(len(functions) + 2)).split(", ")
    form = f"tiles::Keys(worker, {listed[0]}, tile.first, tile.last, {', '.join(listed[1:])})"
    return code.define("keys", intrinsic(form, code.slots(3), code.value(when), *functions))


def _range(code: Code, keys: Keys, query: Expr) -> Expr:
    inner, name = code.inner(), code.name("range_of")
    inner.out = code.out
    with inner.function(name, ("i64", inner.enter(query.name))) as body:
        ends = (body.value(p.choice(keys.has_keys, end, p.ZERO)) for end in keys.key.args)
        body.out.append(Return(intrinsic("tiles::Range{0}", braced(*ends))))
    return name


def _judge(code: Code, keys: Keys, ranges: dict[str, Bounds]) -> Expr:
    """Only for a whole block is it worth a loop to find the bounds of a vector."""
    parameters = (("i64", end.stripped) for ends in ranges.values() for end in ends)
    with code.function(name := code.name("judge"), *parameters) as body:
        must, may = Intervals(code.tensors, ranges, scans=len(ranges) > 1).of_test(keys.test)
        both = intrinsic("tiles::verdict({0}, {1})", must, may)
        body.out.append(Return(body.value(both, is_safe=True)))
    return name


def _narrow(code: Code, keys: Keys, query: Expr) -> Expr:
    inner, name = code.inner(), code.name("narrow")
    inner.out = code.out
    parameters = (("i64", inner.enter(query.name)), *_NARROWED)
    with inner.function(name, *parameters) as body:
        among = _judge(body, keys, {KEY: within(keys.key, _KEYS)})
        pair = body.inner()
        pair.out = body.out
        with pair.function(at := code.name("holds_at"), ("i64", pair.enter(KEY))) as one:
            one.out.append(Return(one.value(keys.test)))
        body.out.append(
            Return(intrinsic("tiles::narrowed(bits, before, origin, {0}, {1})", among, at))
        )
    return name
