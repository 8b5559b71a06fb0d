"""Writes what a warp does with one block of keys.

Arithmetic on pairs is unrolled over the registers that the tensor cores leave. Code that goes
through the pairs one at a time reads them from a square in shared memory.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import permutations

from ....ir import primitives as p
from ....ir.draws import MASKED, UNIFORM
from ....ir.expr import Expr, Kind
from ....products import values as v
from ....products.plan import Plan, in_a_block
from ....products.softmax import Sweep
from ....products.terms import ONE, ZERO, real
from ... import tree
from ...lower import Out
from ...statements import (
    ELEMENT,
    Assign,
    Define,
    If,
    Intrinsic,
    K,
    Loop,
    LoopKind,
    Store,
    call,
    intrinsic,
)
from ...tile_code import TILE, member, number_at
from .code import LIVE, Code, flag, if_needed
from .operands import Stages

_FOR_PAIRS = intrinsic("tiles::for_pairs<real>")
_NO_PAIRS, _SOME_KEYS = intrinsic("tiles::Pairs<real>{{}}"), intrinsic("keys")
_IS_FIRST = intrinsic("(columns.first == 0)", kind=Kind.BOOL)
_QUICK = {p.EXP: "Format::exp({0})", p.SIGMOID: "Format::sigmoid({0})"}


def uniform_parts(sweep: Sweep) -> list[Expr]:
    """The largest parts of its arithmetic that are the same for all pairs."""
    vectors = (own.value for own in in_a_block(sweep.made) if isinstance(own, v.Vectors))
    roots = [*vectors, *(tile for own in sweep.made for tile in own.tiles)]

    def varies(expr: Expr) -> bool:
        return v.KEY in expr.reads or any(v.nodes_in(expr))

    def operands(user: Expr) -> Sequence[Expr]:
        return user.args[:1] if _is_dropout(user) else () if user.op is UNIFORM else user.operands

    found = dict[Expr, None]()

    @cache
    def visit(expr: Expr) -> None:
        if not varies(expr):
            found[expr] = None
        elif expr.op is not v.HELD:
            for operand in operands(expr):
                visit(operand)

    for root in roots:
        visit(root)
    return [*found]


def _is_dropout(expr: Expr) -> bool:
    """Of pairs, by numbers that no node has."""
    tested = expr.args[1:] if expr.op is MASKED else ()
    return any(v.KEY in part.reads for part in tested) and not any(v.nodes_in(*tested))


class Block:
    """`totals` has what takes the terms of each swept node, and `uniform` what stands for each of
    the `uniform_parts`."""

    def __init__(
        self,
        code: Code,
        plan: Plan,
        stages: Stages,
        phase: int,
        totals: Mapping[v.Node, Expr],
        uniform: Mapping[Expr, Expr],
    ) -> None:
        self.code, self.plan, self.stages, self.phase = code, plan, stages, phase
        self.totals, self.uniform = totals, uniform
        self._pairs: dict[Expr, Expr] = {}  # in registers, by their values
        self._squares: set[v.Node] = set()
        self._running: set[v.Node] = set()

    def write(self, sweep: Sweep) -> None:
        code, totals, self.key = self.code, self.totals, sweep.members[0].keys.key
        self.stages.name_numbers(code)
        for own in sweep.running:
            (terms,) = self._tiles([own.maximum.term])
            scaled = (totals[node] for node in own.scaled)
            code.out.append(call(totals[own.maximum], "take", terms, LIVE, *scaled))
            self._running.add(own.maximum)
        self._tiles([tile for node in sweep.members for tile in node.tiles])
        # Weights that nothing needs after a product take half the registers during it.
        for node in sorted(sweep.members, key=lambda own: not isinstance(own, v.Reduced)):
            if isinstance(node, v.Reduced):
                with code.when(self.plan.when[node]) as inner:
                    inner.out.append(call(totals[node], "take", self._pairs[node.term], LIVE))
            elif isinstance(node, v.RowSum):
                for weight, rows in node.products:
                    method = f"template add<{flag(weight.has_gaps)}, {flag(rows.has_gaps)}>"
                    operands = self._pairs[weight.value], LIVE, self.stages.for_sums(code, rows)
                    code.out.append(call(totals[node], method, *operands))
            else:
                self._one_by_one(node)

    # In registers

    def _tiles(self, values: Sequence[Expr]) -> list[Expr]:
        """The registers with each value for a thread's pairs."""
        code = self.code
        missing = [own for own in dict.fromkeys(values) if own not in self._pairs]
        elements = [self._element(value) for value in missing]
        computed = {}
        for value, element in zip(missing, elements, strict=True):
            if element.op is ELEMENT and element.args[1] is K:
                self._pairs[value] = element.args[0]
            else:
                computed[value] = element
        if computed:
            self._pairs |= {value: self._named("weights", _NO_PAIRS) for value in computed}
            _for_pairs(code, {self._pairs[value]: own for value, own in computed.items()})
        return [self._pairs[value] for value in values]

    def _named(self, stem: str, pairs: Expr) -> Expr:
        """Whatever takes them may change those that are not live."""
        self.code.out.append(Define(name := self.code.name(stem), pairs, mutable=True))
        return name

    def _element(self, root: Expr) -> Expr:
        """Of a thread's pair `k`."""

        @cache
        def visit(expr: Expr) -> Expr:
            if expr in self.uniform:
                return self.uniform[expr]
            if expr in self._pairs:
                return number_at(self._pairs[expr], K)
            if expr.op is v.HELD and isinstance(expr.value, v.Vectors):
                return visit(expr.value.value)
            if expr.op is v.HELD and isinstance(expr.value, v.OfPairs):
                return self._of_node(expr)
            if _is_dropout(expr):
                kept = intrinsic("({0} >> {1} & 1)", self._kept(*expr.args[1:]), K, kind=Kind.BOOL)
                return p.mul(visit(expr.args[0]), p.choice(kept, ONE, ZERO))
            if expr.op is UNIFORM:
                self._pairs[expr] = self._of_each("template numbers<real>", expr)
                return number_at(self._pairs[expr], K)
            if optional := self._optional_term(expr):
                self._pairs[expr] = self._sum(*optional)
                return number_at(self._pairs[expr], K)
            if expr.op is v.HELD:
                handles = self.totals if expr.value in self._running else self.code.handles
                return member(handles[expr.value], "in_pair", K, kind=Kind.REAL)
            operands = [visit(operand) for operand in expr.operands]
            if expr.op in _QUICK and expr.kind is Kind.REAL:
                return intrinsic(_QUICK[expr.op], *operands, kind=Kind.REAL)
            if expr.op.transparent:
                return operands[0]
            return tree.cheaper(expr.with_args((*operands, *expr.args[len(operands) :])))

        return visit(root)

    def _kept(self, number: Expr, least: Expr) -> Expr:
        """A bit for each pair, in one register. A call with no dropout draws nothing."""
        if (test := p.test(p.GE, number, least)) not in self._pairs:
            draws, drawn = number.args[:2] if number.op is p.IF else (p.TRUE, number)
            keeps = p.test(p.GE, drawn, least)
            self._pairs[test] = self._of_each("kept", keeps, self.code.value(draws))
        return self._pairs[test]

    def _of_each(self, method: str, value: Expr, *args: Expr) -> Expr:
        """Of a value that can be computed for any query and key, live or not."""
        name, variables = self.code.name("drawn"), (self.plan.query, self.key)
        function = intrinsic(f"live.{method}")
        with self.code.over(function, *args, variables=variables, result=name) as pair:
            pair.gives(value)
        return name

    def _optional_term(self, expr: Expr) -> tuple[Expr, Expr, Expr] | None:
        """The parts of `a + (b if test else 0.0)`, where the test is the same for all pairs."""
        for first, second in permutations(expr.args) if expr.op is p.ADD else ():
            if second.op is p.IF and second.args[0] in self.uniform and second.args[2] is ZERO:
                return first, second.args[0], second.args[1]
        return None

    def _sum(self, first: Expr, test: Expr, second: Expr) -> Expr:
        """A term that the call does not have, such as a bias, costs one branch."""
        code, (always, sometimes) = self.code, map(self._element, (first, second))
        _for_pairs(code, {(sums := self._named("sums", _NO_PAIRS)): always})
        inner = code.inner()
        _for_pairs(inner, {sums: p.add(number_at(sums, K), sometimes)})
        code.out.append(If(self.uniform[test], tuple(inner.out)))
        return sums

    def _of_node(self, value: Expr) -> Expr:
        code, node, when = self.code, value.value, self.plan.when[value.value]
        if isinstance(node, v.Dots):
            rows: v.Rows = node.rows.value
            gaps = f"{flag(rows.operand.has_gaps)}, {flag(node.columns.has_gaps)}"
            form = f"Format::template dots<{gaps}>({{0}}, {{1}}, int({{2}}), live)"
            keys = self.stages.for_dots(code, node.columns)
            width = code.value(if_needed(when, node.columns.width))
            pairs = intrinsic(form, code.handles[rows], keys, width)
        elif node in self.stages.weights:
            pairs = intrinsic("Format::pairs_of({0})", self.stages.panel_of_weights(code, node))
            pairs = p.choice(code.value(when), pairs, _NO_PAIRS)
        else:
            self._square(node, when)
            element = member(code.handles[node], "in_pair", K, kind=Kind.REAL)
            return p.choice(code.value(when), element, ZERO)
        self._pairs[value] = self._named(type(node).__name__.lower(), pairs)
        return number_at(self._pairs[value], K)

    # One pair at a time

    def _squares_for(self, exprs: Iterable[Expr]) -> None:
        for node in (own for own in v.nodes_in(*exprs) if isinstance(own, v.OfPairs)):
            if isinstance(node, v.Scalars) and node.value.kind is not Kind.REAL:
                self._squares_for([node.value])
            else:
                self._square(node, self.plan.when[node])

    def _square(self, node: v.OfPairs, when: Expr) -> None:
        if node in self._squares:
            return
        code, query, key = self.code, self.plan.query, node.keys.key
        self._squares.add(node)
        slot = code.room.slot("Squares", if_needed(when, None), self.phase)
        square = member(TILE, "square", slot, intrinsic("block.first"))
        code.handles[node] = square = code.define("square", square)
        if not isinstance(node, v.Scalars) or node in self.stages.weights:
            (pairs,) = self._tiles([v.held(node, query, key)])
            with code.when(when) as own:
                own.out.append(call(square, "put", pairs))
            return
        self._squares_for([node.value])
        with code.when(when) as own, self._live_pairs(own, key, node.value) as pair:
            place = member(square, "at", pair.counter(query.name), pair.counter(key.name))
            pair.out.append(Assign(place, pair.value(node.value)))

    @contextmanager
    def _live_pairs(self, code: Code, key: Expr, *values: Expr) -> Iterator[Code]:
        function = intrinsic("live.for_queries")
        with code.over(function, variables=(self.plan.query,), more=(_SOME_KEYS,)) as row:
            row.hoist(key, *values)
            with row.over(intrinsic("keys.each"), variables=(key,)) as pair:
                yield pair

    def _one_by_one(self, node: v.Swept) -> None:
        """These are done in the first of a sweep's runs."""
        query, key = self.plan.query, node.keys.key
        if isinstance(node, v.PairWrite):
            terms = v.Vectors(node.of_keys, node.value)
            self._square(terms, self.plan.when[node])
        else:
            self._squares_for(node.exprs)
        with self.code.when(self.plan.when[node]) as wanted, wanted.when(_IS_FIRST) as code:
            if isinstance(node, v.PairWrite):
                with self._live_pairs(code, key) as pair:
                    value = pair.value(v.held(terms, query, key))
                    pair.out.append(Store(node.target.ref, pair.value(node.place, True), value))
            elif isinstance(node, v.LooseSum):
                code.along(node.width)
                args, variables = (self.totals[node], LIVE), (query, key, node.width)
                with code.over(intrinsic("tile.add_terms"), *args, variables=variables) as term:
                    term.gives(real(node.term))
            else:
                assert isinstance(node, v.PairScatter)
                with (
                    for_columns(code, node.width) as column,
                    column.over(intrinsic("live.for_diagonals"), variables=(query, key)) as pair,
                ):
                    parts = map(pair.value, (node.place, real(node.value)))
                    pair.out.append(call(self.totals[node], "add", *parts))


def _for_pairs(code: Code, elements: Mapping[Expr, Expr]) -> None:
    """Gives each of some registers its element, for each of a thread's pairs."""
    body, scope = Out(), code.scope.counting(tree.block(*elements.values()))
    for pairs, element in elements.items():
        value = code.lowering.value(element, scope, body)
        body.append(Assign(number_at(pairs, K), value))
    code.out.append(Intrinsic(_FOR_PAIRS, (), (("int", K),), tuple(body)))


@contextmanager
def for_columns(code: Code, width: Expr | None) -> Iterator[Code]:
    """One thread goes through all of them, if there are any."""
    if not width:
        yield code
        return
    inner = code.inner()
    inner.along(width)
    counter = inner.enter(width.name)
    yield inner
    code.out.append(
        Loop(counter, p.ZERO, code.width(width), tuple(inner.out), LoopKind.SERIAL, unroll=1)
    )
