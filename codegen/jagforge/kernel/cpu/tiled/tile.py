"""Writes what one tile does: each node before its first use, and then the outputs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from ....ir import primitives as p
from ....ir.expr import Expr, Kind
from ....products import values as v
from ....products.outputs import reachable
from ....products.plan import Plan, in_a_block
from ....products.values import WIDTH
from ...statements import Assign, Loop, LoopKind, Statement, Store, call, intrinsic
from ...tile_code import TILE, member, number_at
from ..threads import WORKER
from .blocks import SumOfHeads, define_pairs, reducer_of, scatter, sweep_a_block
from .code import BLOCK_PARAMETER, Code, entry
from .keys import define_keys


def write_tile(code: Code, plan: Plan, scattered: dict[v.Output, Expr]) -> None:
    for output, sums in scattered.items():
        part = intrinsic("{0}->part({1}, {2})", sums, WORKER, code.slots())
        code.handles[output] = code.define(f"{output.target.name}_part", part)
    for node in filter(plan.is_shared, plan.nodes):
        _Tile(code, plan, p.ZERO).make(node)
    for own in scattered:
        if isinstance(own, v.PairScatter) and plan.summed_over_heads(own):
            args = (code.slots(), code.handles[own.keys], plan.when[own])
            code.handles[SumOfHeads(own)] = code.define(
                "of_heads", member(TILE, "strip<real>", *map(code.value, args))
            )
    with plain_loops(code, plan.inner) as inner:
        sizes = [inner.value(var.stop) for var in plan.inner]
        number = p.at([inner.variables[var.name] for var in plan.inner], sizes) if sizes else p.ZERO
        tile = _Tile(inner, plan, number)
        tile.expect_rows()
        for output in plan.outputs:
            tile.make(output)
    code.out += (call(code.handles[output], "commit") for output in scattered)


@contextmanager
def plain_loops(code: Code, variables: list[Expr]) -> Iterator[Code]:
    if not variables:
        yield code
        return
    var, inner = variables[0], code.inner()
    start, stop = (code.value(end) for end in var.args)
    counter = inner.variables[var.name] = code.name(var.name, Kind.INT)
    with plain_loops(inner, variables[1:]) as innermost:
        yield innermost
    code.out.append(Loop(counter, start, stop, tuple(inner.out), LoopKind.SERIAL))


class _Tile:
    """`iteration` counts those of the inner loops."""

    def __init__(self, code: Code, plan: Plan, iteration: Expr) -> None:
        self.code, self.plan, self.query, self.iteration = code, plan, plan.query, iteration
        self._written: set[v.Node] = set()
        self._sweeps = 0

    def expect_rows(self) -> None:
        code = self.code
        for own in self.plan.outputs:
            if isinstance(own, v.QueryOutput) and own.width and not own.adds:
                rows = code.matrix(own.target, own.place, self.query, own.width)
                code.out.append(call(TILE, "expect", rows, code.width(own.width)))

    def make(self, node: v.Node) -> None:
        code, plan = self.code, self.plan
        if node in self._written or (node in code.handles and not isinstance(node, v.Output)):
            return
        if isinstance(node, v.Swept):
            return self._sweep(next(sweep for sweep in plan.sweeps if node in sweep))
        if isinstance(node, v.Repeated):
            return self._repeat(node)
        for part in node.inputs:
            self.make(part)
        match node:
            case v.Keys():
                code.handles[node] = define_keys(code, node, self.query, plan.when[node])
            case v.OfPairs():
                code.handles[node] = define_pairs(code, plan, node)
            case v.Rows():
                code.handles[node] = self._rows(node)
            case v.Numbers():
                table = intrinsic("worker.table<real>({0}, tile.first, tile.last)", code.slots())
                code.handles[node] = table = code.define("numbers", table)
                with code.when(plan.when[node]) as own:
                    own.loops(
                        [self.query],
                        node.value,
                        lambda x, at: Assign(number_at(table, self._row(at)), x),
                    )
            case v.QueryOutput():
                with code.when(plan.when[node]) as own:
                    self._output(own, node)

    def _row(self, code: Code) -> Expr:
        return code.counter(self.query.name)

    def _panel(self, code: Code, value: Expr, width: Expr | None, when: Expr) -> Expr:
        """With a row for each query."""
        panel = code.define("rows", member(TILE, "for_queries", code.slots(), code.width(width)))

        def assign(own: Expr, at: Code) -> Statement:
            return Assign(entry(panel, self._row(at), at.counter(WIDTH) if width else p.ZERO), own)

        with code.when(when) as inner:
            inner.loops([self.query, width], value, assign, LoopKind.SERIAL)
        return panel

    def _rows(self, node: v.Rows) -> Expr:
        code, operand, when = self.code, node.operand, self.plan.when[node]
        if view := code.view(operand.value, self.query, operand.width):
            width = p.choice(code.value(when), code.width(operand.width), p.ZERO)
            return code.define("rows", member(TILE, "rows_of", code.slots(), view, width))
        panel = self._panel(code, operand.value, operand.width, when)
        return code.define("rows", member(panel, "matrix", p.const(operand.has_gaps)))

    def _output(self, code: Code, node: v.QueryOutput) -> None:
        if node.adds:
            scatter(
                code, self.query, code.handles[node], node.place, node.value, node.width, node.test
            )
            return

        def store(value: Expr, at: Code) -> Statement:
            place = at.lowering.value(at.here(node.place, is_safe=True), at.scope, None)
            return Store(node.target.ref, place, value)

        code.loops([self.query, node.width], node.value, store, LoopKind.SERIAL)

    def _sweep(self, members: list[v.Swept]) -> None:
        code, keys = self.code, members[0].keys
        self._written.update(members)
        each_block = in_a_block(members)
        for part in (part for node in (*members, *each_block) for part in node.inputs):
            if isinstance(part, v.OfPairs) or part not in each_block:
                self.make(part)
        for node in members:
            if isinstance(node, v.Reduced):
                totals = member(TILE, "totals", code.slots(), reducer_of(node.reducer))
                code.handles[node] = code.define(node.reducer.name, totals)
            elif isinstance(node, v.RowSum | v.LooseSum):
                code.handles[node] = self._row_sums(node.width, member(code.handles[keys], "count"))
        number = p.add(p.mul(self.iteration, len(self.plan.sweeps)), self._sweeps)
        self._sweeps += 1
        with code.when(self.plan.when_any(members)) as own:
            function = intrinsic("{0}.for_blocks", code.handles[keys])
            with own.calling(function, block=BLOCK_PARAMETER[0]) as body:
                sweep_a_block(body, self.plan, members, number)

    def _row_sums(self, width: Expr, additions: Expr) -> Expr:
        args = (self.code.slots(2), self.code.width(width), additions)
        return self.code.define("sums", member(TILE, "row_sums", *args))

    def _reach(self, node: v.Repeated) -> tuple[Expr, Expr]:
        """The part of its range that some query of this tile has."""
        code, query, found = self.code, self.code.variables[self.query.name], []
        ways = ((p.LEAST, p.MAX), (p.GREATEST, p.MIN))
        for limit, end, (farthest, within) in zip(node.var.args, node.ends, ways, strict=True):
            own = code.here(limit)
            if self.query.name in end.reads:
                own = p.measure(within, own, p.reduce(farthest, code.here(end), query))
            value = code.lowering.prepared(own, code.scope.counting(own), code.out)
            found.append(code.define("reach", value))
        return found[0], found[1]

    def _repeat(self, node: v.Repeated) -> None:
        code, var = self.code, node.var
        parts = reachable(node.inputs)
        loops = {own.var.name for own in (node, *parts) if isinstance(own, v.Repeated)}
        for part in parts:
            if loops.isdisjoint(part.reads) and not isinstance(part, v.KeyNumbers):
                self.make(part)
        sums = self._row_sums(node.width, p.ZERO)
        start, stop = self._reach(node)
        loop = var.with_args((start, stop))
        with code.when(self.plan.when[node]) as own, plain_loops(own, [loop]) as body:
            inner = _Tile(body, self.plan, self.iteration)
            for part in node.inputs:
                inner.make(part)
            terms = self._panel(body, node.term, node.width, p.TRUE)
            counter, count = body.variables[var.name], p.sub(stop, start)
            body.out += [
                call(TILE, "add_rows", sums, terms),
                call(TILE, "carry", sums, p.sub(counter, start), count),
            ]
        code.handles[node] = sums
