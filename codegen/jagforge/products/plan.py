"""The plan of a tiled step: which loops go where, and in which sweeps its nodes are made.

for outer:                 groups, which threads take in any order
  for middle, for tile:    tiles, which add to the group's sums in this order
    for inner:             heads, which share the tile's masks and positional values
      the sweeps
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

from ..ir import primitives as p
from ..ir.algebra import sizes_at
from ..ir.analysis import arms, implied, is_dense, jointly, segment_of, variables
from ..ir.expr import Expr, Kind, walk
from ..ir.hulls import hull
from ..ir.sinks import Products, Store
from . import values as v
from .outputs import output_of, products_of, reachable
from .planner import Planner, of_host
from .terms import real

KEYS_IN_A_BLOCK = 64
_QUERIES, _QUERIES_IF_KEPT = 192, 96  # in a tile


@dataclass(frozen=True)
class Plan:
    query: Expr
    groups: tuple[Expr, ...]
    outputs: tuple[v.Output, ...]

    @cached_property
    def nodes(self) -> list[v.Node]:
        return reachable(self.outputs)

    @cached_property
    def products(self) -> int:
        return len(list(products_of(self.nodes, self.query)))

    # Loops

    @cached_property
    def independent(self) -> list[Expr]:
        """The loops whose iterations have no sum in common."""
        loops = [var for var in self.groups if is_dense(var)]
        found = [self._told_apart(output, loops) for output in self.key_sums]
        return [var for var in loops if all(var in own for own in found)]

    def _told_apart(self, output: v.KeySum, fixed: Sequence[Expr]) -> set[Expr]:
        """The loops whose iterations have boxes apart, if a group has one value of each `fixed`."""
        own = [index for index in self._indices(output) if self._is_in_box(index, fixed)]
        return implied([*self.groups, *own], own) & set(self.groups)

    def _is_in_box(self, index: Expr, fixed: Sequence[Expr]) -> bool:
        """Whether a box has only the values that its group gives the index, and not all."""
        if index.op is not p.INDEX or index in fixed:
            return index in fixed
        is_segment = index in self.groups and segment_of(index) and not index.stop.anchored
        others = (var.name for var in self.groups if var not in (*fixed, index))
        return bool(index.name == v.KEY or is_segment) and index.names.isdisjoint(others)

    @cached_property
    def key_sums(self) -> list[v.KeySum]:
        """Those that a group has to itself. Beside sums for each bag's keys, one for all bags is
        not, as the bags would then wait for each other."""
        sums = [own for own in self.outputs if isinstance(own, v.KeySum)]
        jagged = [own for own in sums if not is_dense(own.keys.key)]
        apart = {own: self._told_apart(own, self.groups) for own in sums}
        bags = {var for own in jagged for var in apart[own] if var.name in own.keys.key.names}
        return [own for own in sums if own in jagged or bags <= apart[own]]

    @cached_property
    def scattered(self) -> list[v.Output]:
        """The outputs whose sums all groups share."""
        writes = (own for own in self.outputs if isinstance(own, v.PairWrite | v.QueryOutput))
        others = {*self.key_sums, *(w for w in writes if isinstance(w, v.PairWrite) or not w.adds)}
        return [own for own in self.outputs if own not in others]

    @property
    def repeats(self) -> bool:
        """Whether it makes some product again in each iteration of a loop."""
        names = {var.name for var in self.groups} - self.query.names
        return any(not names <= own.reads for own in products_of(self.nodes, self.query))

    @property
    def repeated_sums(self) -> Iterator[Expr]:
        """Those that a tile would make again for each block or query, with the same result."""
        for node in self.nodes:
            tests = [node.test] if isinstance(node, v.Keys) else []
            in_blocks = {*walk(*(node.exprs if isinstance(node, v.OfKeys) else tests))}
            for total in (e for e in walk(*node.exprs) if e.op is p.REDUCE):
                needed = {self.query.name, *([v.KEY] if total in in_blocks else [])}
                varies = any(x.name in total.reads for x in {*variables(total)} - {*self.groups})
                if not needed <= total.reads and (varies or total in in_blocks):
                    yield total

    @cached_property
    def inner(self) -> list[Expr]:
        """Those that some mask or positional value does not depend on."""
        ranged = {
            name for var in (*self.groups, self.query) for end in var.args for name in end.names
        }
        free = [var for var in self.independent if var.name not in ranged]
        if free == self.independent and len(self.groups) > 1:
            free = free[1:]  # for the threads
        return [var for var in free if any(var.name not in own.reads for own in self._positional)]

    @cached_property
    def _positional(self) -> list[v.Node]:
        masks = (own for own in self.nodes if isinstance(own, v.Keys) and own.test is not p.TRUE)
        scalars = (own for own in self.nodes if isinstance(own, v.Scalars))
        return [*masks, *(own for own in scalars if own.value.plain.weight > 8)]

    @property
    def outer(self) -> list[Expr]:
        return [var for var in self.independent if var not in self.inner]

    @property
    def middle(self) -> list[Expr]:
        return [var for var in self.groups if var not in self.independent]

    @cached_property
    def _repeated(self) -> frozenset[str]:
        """The names of the plain loops around some products."""
        return frozenset(own.var.name for own in self.nodes if isinstance(own, v.Repeated))

    def is_shared(self, node: v.Node) -> bool:
        """Whether a tile makes it once, before its inner loops."""
        loops = {*(var.name for var in self.inner), *self._repeated}
        if not self.inner or not node.reads.isdisjoint(loops):
            return False
        return isinstance(node, v.Keys | v.Scalars) and all(map(self.is_shared, node.inputs))

    def summed_over_heads(self, output: v.PairScatter) -> v.OfPairs | None:
        """Its terms, if a tile has them and their places are the same in all inner iterations."""
        value = real(output.value)
        is_alike = self.is_shared(output.keys) and not output.width
        is_alike &= output.place.reads.isdisjoint(var.name for var in self.inner)
        has_tile = value.op is v.HELD and isinstance(value.value, v.Dots | v.Vectors)
        return value.value if is_alike and has_tile else None

    # Sums for each key

    def _indices(self, output: v.KeySum) -> list[Expr]:
        """Those of its place, with a range for the key that holds for all queries, if one does."""
        keys = output.keys
        whole = hull(keys.key, self.query, p.conjuncts(keys.test))
        indices = (index.stripped for index in p.indices_of(output.place))
        return [(whole or p.ZERO) if index is keys.key else index for index in indices]

    def box(self, output: v.KeySum, fixed: Sequence[Expr] | None = None) -> list[tuple[Expr, Expr]]:
        """For each index, a variable over what one group may add to, and the size. A group has one
        value of each `fixed` loop: by default, of the outer ones."""
        fixed = self.outer if fixed is None else fixed
        sizes = sizes_at(output.place, output.target.shape)
        box = [
            (index if self._is_in_box(index, fixed) else p.index(f"all{at}_", size), size)
            for at, (index, size) in enumerate(zip(self._indices(output), sizes, strict=True))
        ]
        assert set(fixed) <= self._told_apart(output, fixed), "two groups share a sum"
        return box

    def footprint(self, output: v.KeySum) -> Store:
        """A store that reaches what the groups write."""
        indices, sizes = zip(*self.box(output), strict=True)
        levels = tuple(dict.fromkeys((*self.outer, *indices)))
        return Store(output.target, levels, p.at(indices, sizes), p.const(0.0))

    # When, and in which sweep

    @cached_property
    def when(self) -> dict[v.Node, Expr]:
        """What the host must find for each node to be needed."""
        uses: dict[v.Node, list[Expr]] = defaultdict(list)
        found: dict[v.Node, Expr] = {}
        for node in reversed(self.nodes):
            own = [node.when] if isinstance(node, v.Output) else uses[node]
            found[node] = _any_of(own)
            for part, tests in _reached(node.exprs):
                uses[part] += (jointly(one, *tests) for one in _alternatives(found[node]))
        return found

    def when_any(self, nodes: Iterable[v.Node]) -> Expr:
        return _any_of([one for node in nodes for one in _alternatives(self.when[node])])

    @cached_property
    def sweeps(self) -> list[list[v.Swept]]:
        """Each node is made as late as it can be, so that it shares the most with others."""
        depth: Counter[v.Node] = Counter()
        loops: dict[v.Node, v.Node | None] = defaultdict(lambda: None)
        for node in reversed(self.nodes):
            for part in node.inputs:
                is_late = isinstance(node, v.Swept | v.Repeated)
                depth[part] = max(depth[part], depth[node] + is_late)
                around = node if isinstance(node, v.Repeated) else loops[node]
                if isinstance(around, v.Repeated) and around.var.name in part.reads:
                    loops[part] = around
        found: dict[object, list[v.Swept]] = {}
        for node in (own for own in self.nodes if isinstance(own, v.Swept)):
            place = node.keys, depth[node], loops[node], node.reads & self._repeated
            found.setdefault(place, []).append(node)
        return list(found.values())

    @cached_property
    def kept(self) -> set[v.Node]:
        """The values of pairs that several sweeps or several heads need."""
        kept: set[v.Node] = set()
        users: dict[v.Node, set[object]] = defaultdict(set)
        for number, sweep in enumerate(self.sweeps):
            users |= {node: {number} for node in sweep}
        for node in (own for own in reversed(self.nodes) if isinstance(own, v.OfKeys)):
            if isinstance(node, v.OfPairs) and (len(users[node]) > 1 or self.is_shared(node)):
                kept.add(node)
            for part in (own for own in node.inputs if not isinstance(own, v.Swept)):
                users[part] |= {node} if node in kept and not self.is_shared(node) else users[node]
        return {node for node in kept if self._is_asked_for(node, kept)}

    def _is_asked_for(self, node: v.Node, kept: set[v.Node]) -> bool:
        """One that only another shared value reads is needed just once."""
        readers = (own for own in self.nodes if node in own.inputs)
        return not self.is_shared(node) or not all(
            own in kept and self.is_shared(own) for own in readers
        )

    def used_up(self, tiles: Sequence[Expr], fused: Sequence[v.Vectors]) -> list[v.Dots]:
        """The products that nothing needs once a sweep has computed these values from them."""

        def is_needed(node: v.Node) -> bool:
            readers = (own for own in self.nodes if node in own.inputs and own not in fused)
            by_tiles = (v.Reduced, v.RowSum, v.PairWrite, v.Across)
            is_a_tile = any(tile.op is v.HELD and tile.value == node for tile in tiles)
            return is_a_tile or not all(isinstance(own, by_tiles) for own in readers)

        if any(isinstance(node, v.Repeated) for node in self.nodes):
            return []
        dots = (own for own in v.nodes_in(*tiles) if isinstance(own, v.Dots))
        return [own for own in dots if not (own in self.kept or is_needed(own))]

    @property
    def queries_in_a_tile(self) -> int:
        return _QUERIES_IF_KEPT if any(not self.is_shared(node) for node in self.kept) else _QUERIES


def in_a_block(nodes: Iterable[v.Node]) -> list[v.Node]:
    """What they need that is made anew for each block."""
    found = list(nodes)
    for node in found:
        own = (part for part in node.inputs if isinstance(part, v.OfKeys))
        found += (part for part in own if not isinstance(part, v.Swept) and part not in found)
    return [node for node in found if not isinstance(node, v.Swept)]


def _reached(roots: Iterable[Expr]) -> Iterator[tuple[v.Node, tuple[Expr, ...]]]:
    """The nodes that some expressions read, each with the host's tests on the way to it."""
    pending: list[tuple[Expr, tuple[Expr, ...]]] = [(root, ()) for root in roots]
    seen = set(pending)
    for expr, tests in pending:
        below = [(operand, tests) for operand in expr.operands]
        if expr.op is v.HELD:
            yield expr.value, tests
        elif expr.op.lazy:
            below[1:] = (
                (arm, _with_tests(tests, expr.args[0], holds)) for arm, holds in arms(expr)
            )
        pending += (item for item in below if item not in seen)
        seen.update(below)


def _with_tests(tests: tuple[Expr, ...], test: Expr, holds: bool) -> tuple[Expr, ...]:
    more = filter(of_host, p.conjuncts(test if holds else p.negation(test)))
    return tuple(dict.fromkeys((*tests, *more)))


def _alternatives(test: Expr) -> list[Expr]:
    is_either = test.op is p.OR and test.kind is Kind.BOOL
    return [one for part in test.args for one in _alternatives(part)] if is_either else [test]


def _any_of(tests: list[Expr]) -> Expr:
    """Without those that imply another."""
    sets = {frozenset(p.conjuncts(test)): test for test in tests}
    return p.either(*(test for own, test in sets.items() if not any(other < own for other in sets)))


@lru_cache(maxsize=256)
def plan_of(sink: Products) -> Plan:
    """A function that several sweeps compute, as a softmax's gradient does `exp`, is kept."""

    def planned(planner: Planner) -> Plan:
        pairs = zip(sink.stores, sink.axes, strict=True)
        outputs = tuple(output_of(planner, store, key, width) for store, (key, width) in pairs)
        return Plan(sink.query, sink.groups, outputs)

    first = Planner(sink.query, frozenset(var.name for var in sink.groups))
    plan = planned(first)
    sweeps = (walk(*(tile for node in sweep for tile in node.tiles)) for sweep in plan.sweeps)
    counts = Counter(expr for sweep in sweeps for expr in sweep if expr in first.functions)
    repeated = frozenset(first.functions[expr] for expr, count in counts.items() if count > 1)
    return planned(Planner(sink.query, first.fixed, repeated)) if repeated else plan
