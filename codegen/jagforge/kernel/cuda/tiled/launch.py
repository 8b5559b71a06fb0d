"""Writes how a launch numbers its tiles, and the loops that a tile runs itself."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from ....ir import primitives as p
from ....ir.algebra import at_most
from ....ir.analysis import implied
from ....ir.expr import INT_MAX, INT_MIN, Expr, Kind, node
from ....ir.intervals import CLAMPED
from ....ir.tensor import Tensor
from ....products import values as v
from ....products.launches import Launch, limit_of
from ...statements import Block, Define, Return, call, intrinsic, local, without_unused
from ...tile_code import TILE, braced, member
from .code import Code, if_needed
from .keys import QUERIES, as_range, judged
from .tile import Tile

_ITERATION = intrinsic("iteration", kind=Kind.INT)
_MANY_TERMS = 1 << 16
# Code on pairs is called by the header's loops, and only for keys that there are.
_ANY_KEY = p.index(v.KEY, p.const(INT_MAX), p.const(INT_MIN))


def times(*factors: Expr) -> Expr:
    """Of counts. It stops at the greatest integer."""
    counts = [p.measure(p.MAX, own, p.ZERO) if own.low < 0 else own for own in factors]
    return reduce(lambda a, b: node(CLAMPED, Kind.INT, a, b, value=p.MUL), counts or [p.ONE])


def _decode(code: Code, variables: Sequence[Expr], number: Expr) -> None:
    """Gives the variables of dense loops the values of their iteration of this number."""
    for var in reversed(variables):
        size, is_last = code.value(var.stop), var is variables[0]
        name = local(code.lowering.names.fresh(var.name), Kind.INT, span=(var.low, var.high))
        code.out.append(Define(name, number if is_last else p.measure(p.MOD, number, size)))
        code.variables[var.name], number = name, p.measure(p.DIV, number, size)


class LaunchWriter:
    def __init__(self, launch: Launch) -> None:
        self.launch, self.plan, self.query = launch, launch.plan, launch.plan.query
        keys = (own for own in self.plan.nodes if isinstance(own, v.Keys))
        self.keys = next(keys) if launch.by_key else None
        ranged = self.query.names | (self.keys.key.names if self.keys else frozenset())
        self.bags = [var for var in self.plan.groups if var.name in ranged]
        self.heads = [var for var in self.plan.groups if var.name not in ranged]

    def work(self) -> dict[str, Expr]:
        bags, limit = times(*(var.stop for var in self.bags)), limit_of(self.query)
        apart = implied([*self.bags, self.query], [self.query])
        repeats = (var.stop for var in self.bags if var not in apart)
        work = {
            "bags": bags,
            "heads": times(*(var.stop for var in self.heads)),
            "queries": times(limit, *repeats) if limit else p.const(INT_MAX),
        }
        if self.keys:
            work["terms"] = self._most_terms(self.keys.key)
            work["iterations"] = times(*(var.stop for var in self.launch.summed))
            work["is_plain"], work["backwards"] = p.const(self.launch.test is p.TRUE), p.FALSE
        return work

    def _most_terms(self, key: Expr) -> Expr:
        """Of a tile's sums. If the host cannot tell, it guesses."""
        apart = implied([*self.launch.summed, key], [key])
        repeats = (var.stop for var in self.launch.summed if var not in apart)
        return times(limit_of(key) or p.const(_MANY_TERMS), *repeats)

    def bag(self, code: Code) -> Block:
        _decode(code, self.bags, intrinsic("number", kind=Kind.INT))
        terms, summed = p.ZERO, self.launch.summed
        if self.keys and any(var.name in self.keys.key.names for var in summed):
            terms = code.value(self._most_terms(self.keys.key))
        elif self.keys:
            length = member(as_range(*map(code.value, self.keys.key.args)), "length", kind=Kind.INT)
            terms = times(length, *(code.value(var.stop) for var in summed))
        (start, stop), limit = self.query.args, self.launch.limit
        if limit and not at_most(stop, limit):
            stop = p.measure(p.MIN, stop, limit)
        queries = as_range(code.value(start), code.value(stop))
        return without_unused((*code.out, Return(braced(queries, terms))))

    def run(self, code: Code, scattered: dict[Tensor, Expr]) -> None:
        _decode(code, self.bags, intrinsic("tile.bag", kind=Kind.INT))
        _decode(code, self.heads, intrinsic("tile.head", kind=Kind.INT))
        last = intrinsic("tile.last()", kind=Kind.INT)
        code.variables[self.query.name] = p.index(self.query.name, last, QUERIES[0])
        code.variables[v.KEY] = _ANY_KEY
        targets: dict[v.Node, Expr] = {}
        if not self.keys:
            for output in (own for own in self.plan.outputs if own.target in scattered):
                made = intrinsic("tiles::Scatterer<real>{{{0}}}", scattered[output.target])
                targets[output] = code.name(f"{output.target.name}_terms")
                code.out.append(Define(targets[output], made, mutable=True))
            Tile(code, self.plan, targets, is_cut=False).write()
            code.out += (call(own, "flush") for own in targets.values())
            return
        for output in self.plan.outputs:
            assert isinstance(output, v.QueryOutput)
            slot = code.room.slot("Totals", if_needed(output.when, output.width))
            matrix = code.matrix(output.target, output.place, self.query, output.width)
            code.out.append(call(TILE, "begin", slot, matrix))
            targets[output] = member(TILE, "totals", slot, matrix)
        with code.function("has_terms", ("i64", _ITERATION)) as (has_terms, body):
            self._has_terms(body, self.keys)
        with code.calling(intrinsic("tile.for_iterations"), has_terms, iteration="i64") as body:
            _decode(body, self.launch.summed, _ITERATION)
            Tile(body, self.plan, targets, is_cut=True).write()
        code.out += (call(TILE, "finish", own) for own in targets.values())

    def _has_terms(self, code: Code, keys: v.Keys) -> None:
        _decode(code, self.launch.summed, _ITERATION)
        start, stop = (code.define("end", code.value(end)) for end in keys.key.args)
        ends = start, intrinsic("({0} - 1)", stop, kind=Kind.INT)
        _, may = judged(code, keys.test, {self.query: QUERIES, keys.key: ends}, scans=False)
        with code.when(p.both(self.launch.test, p.test(p.LT, start, stop))) as some:
            some.out.append(Return(some.value(may, is_safe=True)))
        code.out.append(Return(p.FALSE))
