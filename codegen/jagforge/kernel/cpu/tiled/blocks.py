"""Writes what a tile does with one block of keys."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ....ir import primitives as p
from ....ir.analysis import untested
from ....ir.expr import SCALARS, Expr, Kind, substitute, walk
from ....products import values as v
from ....products.plan import Plan
from ....products.terms import ONE, factors_of, is_uniform, real
from ....products.values import KEY, WIDTH, Operand
from ... import tree
from ...lower import Out
from ...statements import (
    Accumulate,
    Assign,
    Define,
    If,
    Intrinsic,
    Loop,
    LoopKind,
    Return,
    Statement,
    call,
    intrinsic,
    local,
)
from ...targets import TYPES
from ...tile_code import BLOCK, TILE, braced, member, number_at
from ..threads import WORKER
from .code import BLOCK_PARAMETER, FROM, TO, Code, entry, key_variable

_LIVE_KEYS = intrinsic("block.keys")
_KEY = key_variable()


@dataclass(frozen=True)
class SumOfHeads(v.Node):
    """Names the strip in which a tile sums the terms of a scatter."""

    output: v.PairScatter


def reducer_of(reducer: p.Reducer) -> Expr:
    return intrinsic(f"tiles::Reduce::{reducer.name.capitalize()}")


def define_pairs(code: Code, plan: Plan, node: v.OfPairs) -> Expr:
    """A function that gives a block's values, and computes them unless it still has them."""
    kind = node.value.kind if isinstance(node, v.Scalars) else Kind.REAL
    stem = type(node).__name__.lower()
    args = (code.slots(), code.handles[node.keys], p.const(node in plan.kept))
    strip = code.define(f"{stem}_strip", member(TILE, f"strip<{TYPES[kind]}>", *args))
    with code.function(name := code.name(f"{stem}_in"), BLOCK_PARAMETER, apart=True) as body:
        panel, fill = body.define(stem, member(strip, "at", BLOCK)), body.inner()
        _Block(fill, plan).fill(panel, node)
        lacks = member(strip, "lacks", BLOCK, kind=Kind.BOOL)
        body.out += [If(p.both(body.value(plan.when[node]), lacks), tuple(fill.out)), Return(panel)]
    return name


def sweep_a_block(code: Code, plan: Plan, members: Sequence[v.Swept], number: Expr) -> None:
    """`number` tells this sweep from the tile's earlier ones."""
    block = _Block(code, plan)
    parts = dict.fromkeys(part for own in members for part in own.inputs)
    fused = [part for part in parts if isinstance(part, v.Vectors) and part not in plan.kept]
    wanted = [*(tile for own in members for tile in own.tiles), *(own.value for own in fused)]
    tiles = block.tiles(wanted, plan.used_up(wanted, fused))
    for part in fused:
        block.has(part, tiles[part.value])
    terms: dict[v.KeySum, tuple[Expr, Expr]] = {}
    for own in members:
        if isinstance(own, v.KeySum):
            terms[own] = block.terms_of(own, tiles)
        else:
            block.add_to(own, tiles)
    for own in (own for own in list(terms) if own in plan.scattered):
        block.scatter_by_key(own, terms.pop(own)[0])
    if terms:
        code.out.append(call(TILE, "await", number, BLOCK))
        for own, (panel, factor) in terms.items():
            block.add_by_key(own, panel, factor)
        code.out.append(call(TILE, "pass", number, BLOCK))


def _guarded_reads(root: Expr, axes: set[str]) -> list[Expr]:
    """The largest parts that read a tensor, test that read, and are the same for all pairs. To move
    them out, `prepare` would ask whether there are keys, which only each span can tell."""
    users = (e for e in walk(root) if e is root or not e.reads.isdisjoint(axes))
    parts = dict.fromkeys(part for user in users for part in user.operands)
    same = (part for part in parts if part.reads.isdisjoint(axes) and part.kind in SCALARS)
    return [part for part in same if part.anchored and not untested(part)]


class _Block:
    def __init__(self, code: Code, plan: Plan) -> None:
        self.code, self.plan, self.query = code, plan, plan.query
        self._fetched: set[v.Node] = set()
        self._masked: set[Expr] = set()

    def has(self, node: v.Node, values: Expr) -> None:
        self._fetched.add(node)
        self.code.handles[node] = values

    def _fetch(self, *exprs: Expr) -> None:
        """Has the handles of what they read stand for this block's values."""
        code = self.code
        for node in (own for own in v.nodes_in(*exprs) if own not in self._fetched):
            self._fetched.add(node)
            if isinstance(node, v.OfPairs):
                values = intrinsic("{0}({1}, {2})", code.handles[node], WORKER, BLOCK)
                code.handles[node] = code.define(type(node).__name__.lower(), values)
            elif isinstance(node, v.KeyNumbers):
                code.handles[node] = self._key_numbers(node)

    def _key_numbers(self, node: v.KeyNumbers) -> Expr:
        table = self.code.define("of_keys", member(TILE, "numbers", self.code.slots(), BLOCK))
        with self.code.when(self.plan.when[node]) as code, code.runs(_LIVE_KEYS) as run:
            run.loops(
                [_KEY], node.value, lambda x, at: Assign(number_at(table, at.counter(KEY)), x)
            )
        return table

    def _for_keys(self, value: Expr, width: Expr | None, when: Expr = p.TRUE) -> Expr:
        """A panel with a row for each key."""
        code = self.code
        panel = code.define(
            "of_keys", member(TILE, "for_keys", code.slots(), BLOCK, code.width(width))
        )
        with code.when(when) as inner, inner.runs(_LIVE_KEYS) as run:
            run.loops([_KEY, width], value, lambda x, at: Assign(_in(panel, at, KEY, width), x))
        return panel

    def _matrix(self, operand: Operand) -> Expr:
        found = self.code.view(operand.value, _KEY, operand.width)
        gaps = p.const(operand.has_gaps)
        return found or member(self._for_keys(operand.value, operand.width), "matrix", gaps)

    # Values of pairs

    def fill(self, panel: Expr, node: v.OfPairs) -> None:
        code, query = self.code, self.query
        if isinstance(node, v.Dots):
            operands = (code.handles[node.rows.value], self._matrix(node.columns))
            code.out.append(
                call(TILE, "dots", panel, BLOCK, *operands, code.width(node.columns.width))
            )
            return
        assert isinstance(node, v.Scalars | v.Vectors)
        self._fetch(node.value)
        kind = node.value.kind
        if isinstance(node, v.Vectors):
            self._in_vectors({node.value: panel})
        elif kind is Kind.REAL and (matrix := code.view(node.value, query, _KEY)):
            code.out.append(call(TILE, "read", panel, BLOCK, matrix))
        else:

            def assign(value: Expr, at: Code) -> Statement:
                return Assign(entry(panel, at.counter(query.name), at.counter(KEY), kind), value)

            with code.live_pairs(query) as run:  # a reduction along a row gains from vectors
                run.loops(
                    [_KEY], node.value, assign, None if node.value.has_loop else LoopKind.SERIAL
                )
            if kind is Kind.REAL:  # what was there may be subnormal, and so slow to compute with
                code.out.append(call(TILE, "clear", panel, BLOCK))

    def tiles(self, values: Sequence[Expr], spare: list[v.Dots]) -> dict[Expr, Expr]:
        """A panel for each value. Those that no node has are computed together, and take the
        places of the `spare` nodes, so that a tile needs less of the cache."""
        self._fetch(*values)
        code, found, computed = self.code, {}, {}
        for value in dict.fromkeys(values):
            if value.op is v.HELD and isinstance(value.value, v.OfPairs):
                found[value] = code.handles[value.value]
            elif spare:
                computed[value] = code.handles[spare.pop()]
            else:
                panel = member(TILE, "for_pairs", code.slots(), BLOCK)
                computed[value] = code.define("weights", panel)
        if computed:
            self._in_vectors(computed)
        return found | computed

    def _in_vectors(self, panels: dict[Expr, Expr]) -> None:
        code, lowering = self.code.inner(), self.code.lowering
        root, query = tree.block(*map(code.here, panels)), code.variables[self.query.name]
        whole = tree.each(query, tree.each(_KEY, root))
        code.scope = code.scope.counting(whole)
        for own in _guarded_reads(root, {query.name, KEY}):
            value = lowering.value(own, code.scope, self.code.out)
            code.scope.placed[own] = self.code.define("for_all", value)
        lowering.prepare(whole, code.scope, self.code.out, query)

        row, in_row = code.enter(self.query.name), Out()
        scope = code.scope.counting(root)
        lowering.prepare(tree.each(_KEY, root), scope, in_row, untabled=_KEY)
        scope, body = lowering.entering(_KEY, scope).counting(root), list[Statement]()
        lowering.prepare(root, scope, body)
        key = scope.placed[_KEY]
        names = [local(lowering.names.fresh("weight"), Kind.REAL, key) for _ in panels]
        for name, value in zip(names, root.args, strict=True):  # all before any is stored
            body.append(Define(name, lowering.value(value, scope, body)))
        body += map(Assign, (entry(panel, row, key) for panel in panels.values()), names)

        in_row.append(Loop(key, FROM, TO, tuple(body), LoopKind.PADDED))
        function, lanes = intrinsic("block.for_spans"), intrinsic("simd::kLanes")
        parameters = tuple(("i64", own) for own in (row, FROM, TO))
        self.code.out.append(Intrinsic(function, (lanes,), parameters, tuple(in_row)))

    def _weights(self, weight: Operand, tiles: dict[Expr, Expr]) -> tuple[Expr, Expr]:
        panel = tiles[weight.value]
        if panel not in self._masked:
            self._masked.add(panel)
            self.code.out.append(call(TILE, "mask", panel, BLOCK))
        return panel, p.const(weight.has_gaps)

    # Sums over the keys, and adds at any place

    def add_to(self, node: v.Swept, tiles: dict[Expr, Expr]) -> None:
        weights = (
            [self._weights(w, tiles) for w, _ in node.products]
            if isinstance(node, v.RowSum)
            else []
        )
        if isinstance(node, v.LooseSum | v.PairScatter):
            self._fetch(*node.exprs)
        with self.code.when(self.plan.when[node]) as code:
            own, handle = _Block(code, self.plan), code.handles.get(node, TILE)
            match node:
                case v.Reduced():
                    how = reducer_of(node.reducer)
                    code.out.append(call(TILE, "reduce", how, handle, BLOCK, tiles[node.term]))
                case v.RowSum():
                    for weight, (_, rows) in zip(weights, node.products, strict=True):
                        matrix = own._matrix(rows)
                        code.out.append(call(TILE, "add_product", handle, BLOCK, *weight, matrix))
                case v.LooseSum():
                    args = (code.slots(), code.width(node.width), p.TRUE)
                    terms = code.define("terms", member(TILE, "for_queries", *args))
                    own._add_pairs(terms, self.query.name, node.width, node.term)
                    code.out.append(call(TILE, "add_rows", handle, terms))
                case v.PairWrite():
                    matrix = code.matrix(node.target, node.place, self.query, _KEY)
                    code.out.append(call(TILE, "write", matrix, BLOCK, tiles[node.value]))
                case v.PairScatter():
                    own._scatter(node)
            if isinstance(node, v.RowSum | v.LooseSum):
                count = member(code.handles[node.keys], "count")
                code.out.append(call(TILE, "carry", handle, intrinsic("block.number"), count))

    def _scatter(self, node: v.PairScatter) -> None:
        """If all heads add at one place, the last adds the sum of their terms."""
        code, is_due = self.code, p.TRUE
        if terms := self.plan.summed_over_heads(node):
            heads = [(code.variables[var.name], code.value(var.stop)) for var in self.plan.inner]
            is_first = p.both(*(p.test(p.EQ, head, p.ZERO) for head, _ in heads))
            is_last = p.both(*(p.test(p.EQ, p.add(head, 1), count) for head, count in heads))
            strip = code.handles[SumOfHeads(node)]
            sums = member(TILE, "summed", strip, BLOCK, code.handles[terms], is_first)
            code.handles[terms] = code.define("of_heads", sums)
            is_due = p.either(is_last, p.negation(member(strip, "keeps", BLOCK, kind=Kind.BOOL)))
        with code.when(is_due) as due, due.live_pairs(self.query) as run:
            scatter(run, _KEY, code.handles[node], node.place, node.value, node.width)

    def _add_pairs(self, panel: Expr, row: str, width: Expr | None, term: Expr) -> None:
        def add(value: Expr, at: Code) -> Statement:
            return Accumulate(_in(panel, at, row, width), p.SUM, value)

        with self.code.live_pairs(self.query) as run:
            run.loops([_KEY, width], term, add, LoopKind.SERIAL)

    # Sums over the queries

    def terms_of(self, output: v.KeySum, tiles: dict[Expr, Expr]) -> tuple[Expr, Expr]:
        """A panel with what the tile adds for each key, and a factor for all of it."""
        code, when = self.code, self.plan.when[output]
        rows = code.matrix(output.target, output.place, _KEY, output.width)
        code.out.append(call(TILE, "expect", rows, code.width(output.width), BLOCK))
        for part in (own for own in output.inputs if isinstance(own, v.Across | v.LooseAcross)):
            if part in self._fetched:
                continue
            self._fetched.add(part)
            width, is_loose = code.width(part.width), isinstance(part, v.LooseAcross)
            args = (code.slots(), BLOCK, width, p.const(is_loose))
            sums = code.handles[part] = code.define("across", member(TILE, "for_keys", *args))
            if isinstance(part, v.Across):
                operands = (
                    *self._weights(part.weight, tiles),
                    code.handles[part.rows.value],
                    width,
                )
                with code.when(self.plan.when[part]) as inner:
                    inner.out.append(call(TILE, "across", sums, BLOCK, *operands))
            else:
                self._fetch(part.term)
                with code.when(self.plan.when[part]) as inner:
                    _Block(inner, self.plan)._add_pairs(sums, KEY, part.width, part.term)
        product = factors_of(output.value)
        factor, rest = product.only(is_uniform), product.only(lambda e: not is_uniform(e)).times()
        is_plain = rest.op is v.HELD and rest.value.width is output.width
        if is_plain and not (factor.parts and output in self.plan.scattered):
            return code.handles[rest.value], factor.times()
        return self._for_keys(output.value, output.width, when), ONE

    def scatter_by_key(self, output: v.KeySum, terms: Expr) -> None:
        with self.code.when(self.plan.when[output]) as code, code.runs(_LIVE_KEYS) as run:
            key = run.inner()
            counter = key.enter(KEY)
            start, row = (
                key.value(substitute(output.place, {WIDTH: p.ZERO})),
                member(terms, "row", counter),
            )
            key.out.append(
                call(code.handles[output], "add_row", start, row, key.width(output.width))
            )
            run.out.append(Loop(counter, FROM, TO, tuple(key.out), LoopKind.SERIAL))

    def add_by_key(self, output: v.KeySum, terms: Expr, factor: Expr) -> None:
        with self.code.when(self.plan.when[output]) as code:
            indices, first = p.indices_of(output.place), intrinsic("block.first", kind=Kind.INT)
            at = [KEY in index.reads for index in indices].index(True)
            own = [
                p.ZERO if WIDTH in i.reads else first if KEY in i.reads else code.value(i)
                for i in indices
            ]
            sums, width = intrinsic("{0}->add", code.handles[output]), code.width(output.width)
            args = (BLOCK, terms, code.value(factor), width, braced(*own), p.const(at))
            code.out.append(Intrinsic(sums, args))


def scatter(
    code: Code,
    var: Expr,
    sums: Expr,
    place: Expr,
    value: Expr,
    width: Expr | None,
    test: Expr = p.TRUE,
) -> None:
    """Adds a number or a row for each value of the variable that passes the test."""
    inner = code.inner()
    counter = inner.enter(var.name)
    with inner.when(test) as own:
        start = own.value(substitute(place, {WIDTH: p.ZERO}))
        if width:
            count = own.width(width)
            row = own.define(
                "terms", intrinsic("worker.table<real>({0}, 0, {1})", own.slots(), count)
            )
            terms = real(value)
            own.loops([width], terms, lambda x, at: Assign(number_at(row, at.counter(WIDTH)), x))
            own.out.append(call(sums, "add_row", start, row, count))
        else:
            own.out.append(call(sums, "add", start, own.value(value)))
    loop = code.variables[var.name]
    code.out.append(Loop(counter, loop.start, loop.stop, tuple(inner.out), LoopKind.SERIAL))


def _in(panel: Expr, code: Code, row: str, width: Expr | None) -> Expr:
    return entry(panel, code.counter(row), code.counter(WIDTH) if width else p.ZERO)
