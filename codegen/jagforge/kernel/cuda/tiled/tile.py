"""Writes what one tile does: each node before its first use, and then the outputs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import reduce

from ....ir import primitives as p
from ....ir.expr import Expr, Kind, substitute, walk
from ....products import values as v
from ....products.outputs import reachable
from ....products.plan import Plan, in_a_block
from ....products.softmax import Sweep, merged_sweeps
from ....products.terms import real
from ...statements import Assign, Define, Intrinsic, Loop, LoopKind, Store, call, intrinsic
from ...tile_code import BLOCK, TILE, member, number_at
from .blocks import Block, for_columns, uniform_parts
from .code import COLUMNS, LIVE, Code, if_needed
from .keys import define_keys, reach
from .operands import LINE, Stages, columns_held, define_rows

_PART = intrinsic("part_first"), intrinsic("part_last")
_FOR_LINES, _FOR_QUERIES = intrinsic("tile.for_lines"), intrinsic("tile.for_queries")
_ROWS_OF_SUMS = (v.RowSum, v.LooseSum, v.Repeated)


class Tile:
    """`targets` has what takes the values of the outputs that are no plain stores. With `is_cut`,
    the tile may be one of several pieces that share out its keys."""

    def __init__(
        self, code: Code, plan: Plan, targets: Mapping[v.Node, Expr], is_cut: bool
    ) -> None:
        self.code, self.plan, self.query = code, plan, plan.query
        self.targets, self.is_cut = targets, is_cut
        self._sweeps, self._made = merged_sweeps(plan), set[v.Node]()

    def write(self) -> None:
        of_queries = (node for node in self.plan.nodes if not isinstance(node, v.Keys))
        values = (
            e for node in of_queries for e in node.exprs if e is not getattr(node, "of_keys", None)
        )
        for keys in (own for own in v.nodes_in(*values) if isinstance(own, v.Keys)):
            self._numbers(keys, "has_keys")
        for output in self.plan.outputs:
            self.make(output)

    def _numbers(self, node: v.Node, stem: str) -> Expr:
        table = member(TILE, "numbers", self.code.room.slot("Numbers"))
        self.code.handles[node] = self.code.define(stem, table)
        return self.code.handles[node]

    def _sheet(self, node: v.RowSum | v.LooseSum | v.Repeated) -> Expr:
        sheet = member(TILE, "sheet", self.code.room.slot("Sheet", node.width.stop))
        self.code.handles[node] = self.code.define("sums", sheet)
        return self.code.handles[node]

    def make(self, node: v.Node) -> None:
        code, plan = self.code, self.plan
        if node in self._made or isinstance(node, v.Keys):
            return
        if isinstance(node, v.Swept):
            return self._sweep(next(sweep for sweep in self._sweeps if node in sweep.made))
        if isinstance(node, v.Repeated):
            return self._repeat(node)
        for part in node.inputs:
            self.make(part)
        if node in self._made:  # with the sweep of its sums
            return
        self._made.add(node)
        if isinstance(node, v.Rows):
            code.handles[node] = define_rows(code, plan, node)
        elif isinstance(node, v.Numbers):
            table = self._numbers(node, "numbers")
            with (
                code.when(plan.when[node]) as own,
                own.over(_FOR_QUERIES, variables=(self.query,)) as one,
            ):
                value = one.value(node.value)
                one.out.append(Assign(number_at(table, one.counter(self.query.name)), value))
        else:
            assert isinstance(node, v.QueryOutput)
            self._output(code, node, (p.ZERO, intrinsic("int({0})", code.width(node.width))))

    def _output(self, outer: Code, node: v.QueryOutput, ends: tuple[Expr, Expr]) -> None:
        query, target = self.query, self.targets.get(node)
        with outer.when(self.plan.when[node]) as code:
            if node.adds and target:
                with (
                    code.over(_FOR_QUERIES, variables=(query,)) as one,
                    one.when(node.test) as passed,
                    for_columns(passed, node.width) as column,
                ):
                    parts = map(column.value, (node.place, real(node.value)))
                    column.out.append(call(target, "add", *parts))
            elif target or (node.width and node.value.kind is Kind.REAL):
                with code.over(_FOR_LINES, variables=(query,), more=(LINE,)) as line:
                    line.write_line(target or _lines(line, node), ends, node.width, node.value)
            elif node.width:
                with code.over(_FOR_LINES, variables=(query,), more=(LINE,)) as line:
                    line.along(node.width)
                    line.hoist(node.width, node.value)
                    with line.over(intrinsic("line.each"), *ends, variables=(node.width,)) as one:
                        _store(one, node)
            else:
                with code.over(_FOR_QUERIES, variables=(query,)) as one:
                    _store(one, node)

    # Sweeps

    def _sweep(self, sweep: Sweep) -> None:
        code, plan = self.code, self.plan
        self._made.update(sweep.made)
        each_block, direct = in_a_block(sweep.made), list(self._direct_outputs(sweep))
        self._made.update(direct)
        for part in (part for node in (*sweep.made, *each_block, *direct) for part in node.inputs):
            if part not in each_block:
                self.make(part)
        kept = []
        for node in sweep.made:
            if isinstance(node, v.Reduced):
                self._numbers(node, node.reducer.name)
            elif isinstance(node, v.RowSum | v.LooseSum):
                readers = (own for own in plan.nodes if node in own.inputs)
                if not all(own in direct for own in readers):
                    kept.append((node, self._sheet(node)))
        with code.when(plan.when_any(sweep.made)) as own:
            self._runs(own, sweep, dict(kept), direct)

    def _direct_outputs(self, sweep: Sweep) -> Iterator[v.QueryOutput]:
        """Those that take its sums of rows as they leave the registers, column by column."""
        for output in self.plan.outputs:
            if not isinstance(output, v.QueryOutput) or output.adds or not output.width:
                continue
            reads = [e for e in walk(output.value) if e.op is v.HELD]
            sums = [e for e in reads if isinstance(e.value, _ROWS_OF_SUMS)]
            others = (e.value for e in reads if e.value not in sweep.made)
            is_own = all(
                isinstance(e.value, v.RowSum)
                and e.value in sweep.members
                and e.args[1].stripped.value == v.WIDTH
                and e.value.width.stop is output.width.stop
                for e in sums
            )
            is_ready = all(
                isinstance(own, v.Keys) or own in self._made or not self._waits_for(own, sweep)
                for own in others
            )
            if sums and is_own and is_ready and not output.value.has_loop:
                yield output

    def _waits_for(self, node: v.Node, sweep: Sweep) -> bool:
        """Whether it may. It is made with all others of its own sweep."""
        own = (part for part in reachable([node]) if isinstance(part, v.Swept))
        together = [n for part in own for s in self._sweeps if part in s.made for n in s.made]
        return not set(reachable(together)).isdisjoint(sweep.made)

    def _runs(
        self, code: Code, sweep: Sweep, kept: dict[v.Node, Expr], direct: list[v.QueryOutput]
    ) -> None:
        """One for each part of the columns that a thread can hold."""
        plan, run, keys = self.plan, code.inner(), sweep.members[0].keys
        whole, judge, narrow = define_keys(run, keys, self.query)
        whole = run.define("keys", member(TILE, "share_of", whole) if self.is_cut else whole)
        uniform = {}
        for part in uniform_parts(sweep):
            value = run.value(part)
            uniform[part] = value if value.op is p.CONST else run.define("uniform", value)
        phase, columns = code.room.next_phase(), columns_held(sweep)
        stages = Stages(run, plan, sweep, whole, phase)
        totals: dict[v.Node, Expr] = {
            node: self._totals(run, sweep, node, kept) for node in sweep.made
        }
        block = "const tiles::Block&", BLOCK
        with run.function("fetch", block) as (fetch, body):
            stages.fetch(body)
        with run.function("compute", block, ("tiles::Live&", LIVE)) as (compute, body):
            Block(body, plan, stages, phase, totals, uniform).write(sweep)
        seen = run.name("seen") if sweep.running or keys in run.handles else None
        args = whole, judge, narrow, fetch, compute
        run.out.append(Intrinsic(intrinsic("tile.sweep"), args, result=seen))
        if seen and keys in run.handles:
            run.out.append(call(TILE, "note", run.handles[keys], seen))
        for own in sweep.running:
            assert seen
            scaled = (totals[node] for node in own.scaled)
            run.out.append(call(totals[own.maximum], "settle", seen, *scaled))
        reduced = (node for node in sweep.made if isinstance(node, v.Reduced))
        run.out += (call(totals[node], "finish", run.handles[node]) for node in reduced)
        sums = {node: totals[node] for node in sweep.members if isinstance(node, v.RowSum)}
        if sums:
            self._parts(run, sums, kept, direct)
        widths = [if_needed(plan.when[node], node.width) for node in sums] or [p.ZERO]
        widest = code.value(reduce(lambda a, b: p.measure(p.MAX, a, b), dict.fromkeys(widths)))
        start = intrinsic(f"tiles::Columns<{columns}>{{{{int({{0}})}}}}", widest)
        code.out.append(Loop(COLUMNS, start, p.ZERO, tuple(run.out), LoopKind.TEAM, unroll=1))

    def _totals(self, code: Code, sweep: Sweep, node: v.Swept, kept: dict[v.Node, Expr]) -> Expr:
        """What takes the node's terms during the sweep."""
        if isinstance(node, v.RowSum):
            width = if_needed(self.plan.when[node], node.width)
            slot = code.room.slot("Sums", p.measure(p.MIN, width, p.const(columns_held(sweep))))
            value = member(TILE, "sums", slot, COLUMNS, code.value(width))
        elif any(own.maximum == node for own in sweep.running):
            value = intrinsic("tiles::RunningMax<Format>{{}}")
        elif isinstance(node, v.Reduced):
            reducer = code.lowering.target.reducer(node.reducer)
            value = intrinsic(f"tiles::Reduction<Format, {reducer}>{{{{}}}}")
        else:
            return kept.get(node) or self.targets.get(node, TILE)
        code.out.append(Define(name := code.name("totals"), value, mutable=True))
        return name

    def _parts(
        self,
        outer: Code,
        sums: dict[v.RowSum, Expr],
        kept: dict[v.Node, Expr],
        direct: list[v.QueryOutput],
    ) -> None:
        """The sums go through squares, 32 columns at a time."""
        phase, query = outer.room.next_phase(), self.query

        def ends(width: Expr) -> tuple[Expr, Expr]:
            return _PART[0], intrinsic("jf::min(part_last, int({0}))", code.value(width.stop))

        function = intrinsic("tile.for_parts")
        with outer.calling(function, COLUMNS, part_first="int", part_last="int") as code:
            for node, totals in sums.items():
                square = member(TILE, "square", code.room.slot("Squares", phase=phase), _PART[0])
                code.handles[node] = square = code.define("square", square)
                code.out.append(
                    call(totals, "show", square, intrinsic("part_first - columns.first"))
                )
            for node in (own for own in sums if own in kept):
                with (
                    code.when(self.plan.when[node]) as own,
                    own.over(_FOR_LINES, variables=(query,), more=(LINE,)) as line,
                ):
                    value = v.held(node, query, node.width)
                    line.write_line(kept[node], ends(node.width), node.width, value)
            for output in direct:
                assert output.width
                self._output(code, output, ends(output.width))

    def _repeat(self, node: v.Repeated) -> None:
        code, var, query = self.code, node.var, self.query
        parts = reachable(node.inputs)
        loops = {own.var.name for own in (node, *parts) if isinstance(own, v.Repeated)}
        for part in parts:
            is_of_blocks = isinstance(part, v.OfKeys) and not isinstance(part, v.Swept)
            if loops.isdisjoint(part.reads) and not is_of_blocks:
                self.make(part)
        self._made.add(node)
        sums = self._sheet(node)
        with code.when(self.plan.when[node]) as own:
            some = own.define("reach", reach(own, query, node.ends))
            start, stop = (
                p.measure(op, own.value(limit), intrinsic(f"{{0}}.{end}", some, kind=Kind.INT))
                for op, limit, end in zip((p.MAX, p.MIN), var.args, ("start", "stop"), strict=True)
            )
            body = own.inner()
            counter = body.variables[var.name] = own.name(var.name, Kind.INT)
            inner = Tile(body, self.plan, self.targets, self.is_cut)
            inner._made = {*self._made, *self.plan.outputs}
            for part in node.inputs:
                inner.make(part)
            with body.over(_FOR_LINES, variables=(query,), more=(LINE,)) as line:
                ends = p.ZERO, intrinsic("{0}.width", sums)
                line.write_line(sums, ends, node.width, node.term)
            own.out.append(Loop(counter, start, stop, tuple(body.out), LoopKind.SERIAL, unroll=1))


def _lines(code: Code, node: v.QueryOutput) -> Expr:
    """Where a query's row of the output starts."""
    start = code.value(substitute(node.place, {v.WIDTH: p.ZERO}), is_safe=True)
    return intrinsic("tiles::lines<Format>({0}, {1})", node.target.ref, start)


def _store(code: Code, node: v.QueryOutput) -> None:
    value = code.value(node.value)
    code.out.append(Store(node.target.ref, code.value(node.place, is_safe=True), value))
