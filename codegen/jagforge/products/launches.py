"""Divides a plan into launches in which no two tiles have a sum in common, as CUDA needs.

The first has the outputs for each query. The sums for each key get further ones, transposed.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

from .. import dtypes
from ..ir import primitives as p
from ..ir.algebra import same, sizes_at
from ..ir.analysis import extent_of, implied, is_dense, is_on_host
from ..ir.expr import Expr, Kind, node
from ..ir.tensor import Role, Tensor
from . import values as v
from .plan import Plan
from .terms import ONE, ZERO
from .transposed import Transposer
from .values import KEY, WIDTH

_OWN = "own_key_"


@dataclass(frozen=True)
class Launch:
    """Its plan's groups are spread over the device. If it is `by_key`, each tile runs the `summed`
    loops itself, and adds up the outputs of those iterations that pass the test."""

    plan: Plan
    summed: tuple[Expr, ...] = ()
    test: Expr = p.TRUE
    limit: Expr | None = None  # of its queries. Their range may go further, where no pair is live

    @property
    def by_key(self) -> bool:
        return self.plan.query.name == _OWN


@dataclass(frozen=True)
class Launches:
    each: tuple[Launch, ...]
    temporaries: tuple[Tensor, ...]  # what the first leaves for the others
    zeroed: tuple[Tensor, ...]  # the targets of which those may not reach all that the step must


def limit_of(var: Expr) -> Expr | None:
    """A size that the host knows, and that a variable is below."""
    return extent_of(var) or (var.stop if var.low >= 0 and is_on_host(var.stop) else None)


def _beside_the_query(plan: Plan) -> list[Expr]:
    """The loops whose iterations one query is in several of."""
    known = implied([*plan.groups, plan.query], [plan.query])
    return [var for var in plan.groups if var not in known]


def _swept_for_keys(plan: Plan) -> Iterator[v.Node]:
    sums = Plan(plan.query, plan.groups, tuple(o for o in plan.outputs if isinstance(o, v.KeySum)))
    swept = (v.Reduced, v.RowSum, v.LooseSum, v.Repeated)
    return (own for own in sums.nodes if isinstance(own, swept))


def cuda_obstacle(plan: Plan) -> str | None:
    """What keeps CUDA from running it in tiles."""
    if not all(map(is_dense, plan.groups)):
        return "a jagged loop lies around its tiles"
    overlaps = any(var.name in plan.query.names for var in _beside_the_query(plan))
    if any(_swept_for_keys(plan)) and (overlaps or not limit_of(plan.query)):
        return "its sums for each key need a temporary whose size the host cannot tell"
    return None


class _Temporaries:
    """Has the first launch write the swept values that later ones read."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        sums = tuple(own for own in plan.outputs if isinstance(own, v.KeySum))
        self._when = Plan(plan.query, plan.groups, sums).when
        self.outputs: dict[v.Node, v.QueryOutput] = {}

    def load(self, value: Expr) -> Expr:
        """For a `held` at the query and, if it is a row, at the variable along that."""
        if value.value not in self.outputs:
            self.outputs[value.value] = self._output(value)
        output = self.outputs[value.value]
        load = node(p.LOAD, Kind.REAL, output.target.ref, output.place)
        return p.test(p.NE, load, ZERO) if value.kind is Kind.BOOL else load

    def _output(self, value: Expr) -> v.QueryOutput:
        query, limit, when = self._plan.query, limit_of(self._plan.query), self._when[value.value]
        width = getattr(value.value, "width", None)
        others = [*_beside_the_query(self._plan), *filter(None, [width])]
        assert limit
        shape = (limit, *(var.stop for var in others))
        name = f"swept{len(self.outputs) + 1}_"
        tensor = Tensor(name, dtypes.WIDE, shape, Role.TEMPORARY, when, wide=True)
        number = p.choice(value, ONE, ZERO) if value.kind is Kind.BOOL else value
        return v.QueryOutput(tensor, p.at((query, *others), shape), number, when, width)


@lru_cache(maxsize=256)
def launches_of(plan: Plan) -> Launches:
    """For a plan with no `cuda_obstacle`."""
    temporaries, zeroed = _Temporaries(plan), list[Tensor]()
    alike: dict[tuple[v.Keys, Launch], list[tuple[v.KeySum, Expr]]] = {}
    for output in (own for own in plan.outputs if isinstance(own, v.KeySum)):
        alone = Plan(plan.query, plan.groups, (output,))
        box = alone.box(output, alone.independent)
        launch, place = _by_key(alone, box)
        alike.setdefault((output.keys, launch), []).append((output, place))
        if not _covers(plan, output, box):
            zeroed.append(output.target)
    by_key = []
    for (keys, launch), members in alike.items():
        transposer = Transposer(plan.query, keys, launch.plan.query, temporaries.load)
        outputs = tuple(transposer.output(*member) for member in members)
        by_key.append(replace(launch, plan=replace(launch.plan, outputs=outputs)))
    saved = tuple(temporaries.outputs.values())
    rest = (*(own for own in plan.outputs if not isinstance(own, v.KeySum)), *saved)
    first = [Launch(Plan(plan.query, plan.groups, rest))] if rest else []
    return Launches((*first, *by_key), tuple(own.target for own in saved), tuple(zeroed))


def _by_key(alone: Plan, box: list[tuple[Expr, Expr]]) -> tuple[Launch, Expr]:
    """The launch for a plan's one sum, with no outputs yet, and that sum's place in it.

    An index that is no constant and no independent loop becomes a group, which takes the iterations
    that give the index its value."""
    indices, groups, tests = [*p.indices_of(alone.outputs[0].place)], [*alone.independent], []
    for at, (var, size) in enumerate(box):
        if KEY in indices[at].reads:
            indices[at], limit = (own := p.index(_OWN, var.stop, var.start)), size
        elif indices[at].op is not p.CONST and WIDTH not in indices[at].reads and var not in groups:
            groups.append(var)
            tests.append(p.test(p.EQ, indices[at], var))
            indices[at] = var
    summed = tuple(var for var in alone.groups if var not in groups)
    launch = Launch(Plan(own, tuple(groups), ()), summed, p.both(*tests), limit)
    return launch, p.at(indices, (size for _, size in box))


def _covers(plan: Plan, output: v.KeySum, box: list[tuple[Expr, Expr]]) -> bool:
    """Whether its tiles write all that no step before has cleared."""
    whole = [p.index("all_", size) for size in sizes_at(output.place, output.target.shape)]
    due = [var for var, _ in plan.box(output)] if output in plan.key_sums else whole
    ours = [var for var, _ in box]
    if any(index.op is p.CONST for index in p.indices_of(output.place)):
        return False
    if output.width:
        ours[-1] = output.width
    return all(
        a is b or (is_dense(a) and any(same(a.stop, c.stop) for c in (b, every) if is_dense(c)))
        for a, b, every in zip(ours, due, whole, strict=True)
    )
