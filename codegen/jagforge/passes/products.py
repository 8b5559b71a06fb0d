"""Makes a tiled step of each set of stores that have products of matrices.

If CUDA cannot run it in tiles, the stores also stay as they are, and each device has its own step.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, product

from ..ir import primitives as p
from ..ir.analysis import is_dense, jointly
from ..ir.builder import Builder, rewrite_steps
from ..ir.expr import Expr
from ..ir.graph import Op, Statement
from ..ir.sinks import Products, Store, Stores, stores_of, when_any
from ..ir.step import ON_CPU, Step
from ..ir.tensor import Tensor
from ..products import values as v
from ..products.forms import Form, bare, queries_in, worth_together
from ..products.launches import cuda_obstacle
from ..products.plan import Plan, plan_of
from ..products.reasons import obstacle
from ..products.terms import products_in
from .clearing import clearing
from .precompute import is_long, precompute_in
from .routes import Routes, with_bags_joined, within_hull


def tile_products(op: Op) -> Op:
    return rewrite_steps(op, partial(_for_each_device, op))


def _for_each_device(op: Op, builder: Builder, step: Step) -> list[Statement]:
    stores = stores_of(step)
    if not any(any(queries_in(bare(store))) for store in stores if not obstacle(store)):
        return [step]
    tiler, steps, tiled = _tiled(op, builder, step)
    if not tiled or tiler.repeats_a_long_sum(steps):
        return [step]
    if any(map(cuda_obstacle, _plans(steps))):
        tiler, steps, tiled = _tiled(op, builder, replace(step, when=jointly(ON_CPU, step.when)))
        on_cuda = replace(step, when=jointly(p.negation(ON_CPU), step.when))
        steps += _with(on_cuda, [within_hull(store) for store in tiled])
    builder.tensors, builder.names = tiler.builder.tensors, tiler.builder.names
    return [*steps, *_with(step, [store for store in stores if store not in tiled])]


def _tiled(op: Op, builder: Builder, step: Step) -> tuple[_Tiler, list[Statement], list[Store]]:
    """The steps that take the place of some stores, and those stores."""
    stores, tiler = stores_of(step), _Tiler(op, _copied(builder), step)
    steps = tiler.steps_for(stores)
    if tiler.is_wasteful(stores, steps):
        second = _Tiler(op, _copied(builder), step)
        if found := second.with_sums_kept(stores):
            return second, found, stores
    return tiler, [*steps], [store for store in stores if store.target in tiler.targets]


def _plans(program: Sequence[Statement]) -> Iterator[Plan]:
    sinks = (step.sink for step in program if isinstance(step, Step))
    return (plan_of(sink) for sink in sinks if isinstance(sink, Products))


def _with(step: Step, stores: Sequence[Store]) -> list[Step]:
    return [replace(step, sink=Stores(tuple(stores)))] if stores else []


@dataclass
class _Choice:
    """What becomes of some stores with one query. The builder has the temporaries of its forms."""

    query: Expr
    builder: Builder
    forms: list[Form] = field(default_factory=list)
    later: list[Store] = field(default_factory=list)  # the rest, and those that read temporaries
    targets: set[Tensor] = field(default_factory=set)  # of which some store is tiled

    @property
    def worth(self) -> tuple[int, bool]:
        jagged = not is_dense(self.query)
        together = sum(map(worth_together, self.steps))
        return together + 2 * jagged * len(self.forms), jagged

    @property
    def steps(self) -> list[list[Form]]:
        """Forms that have the same loops around their tiles are one step."""
        by_groups: dict[frozenset[Expr], list[Form]] = {}
        for form in self.forms:
            by_groups.setdefault(frozenset(form.groups), []).append(form)
        return list(by_groups.values())


class _Tiler:
    """`step` has the title and the condition of the steps that it makes."""

    def __init__(self, op: Op, builder: Builder, step: Step) -> None:
        self.op, self.builder, self.step = op, builder, step
        self.targets: set[Tensor] = set()  # of the step, which it has taken over

    def steps_for(self, stores: list[Store]) -> list[Step]:
        """It leaves out the stores into other tensors than its `targets`."""
        return self.steps([with_bags_joined(bare(store)) for store in stores])

    def is_wasteful(self, stores: list[Store], steps: list[Step]) -> bool:
        """Whether a product is made again and again, or is left to the kernels on rows."""
        left = [s for s in stores if s.target not in self.targets] + [
            *chain(*map(stores_of, steps))
        ]
        repeats = any(plan.repeats for plan in _plans(steps)) or self.repeats_a_long_sum(steps)
        return repeats or any(products_in(*(store.value for store in left)))

    def repeats_a_long_sum(self, steps: Sequence[Statement]) -> bool:
        """Which could take cubic time, where a kernel on rows would hoist it."""
        sums = (total for plan in _plans(steps) for total in plan.repeated_sums)
        return any(is_long(self.builder, total) for total in sums)

    def _is_not_swept(self, total: Expr) -> bool:
        return is_long(self.builder, total) and not any(products_in(total))

    def with_sums_kept(self, stores: list[Store]) -> list[Statement]:
        """For all the stores, after `precompute`. Empty if that changes nothing."""
        whole = replace(self.step, sink=Stores(tuple(stores)))
        rest = precompute_in(self.builder, whole, False, self._is_not_swept)
        made, steps = self.builder.program, list[Statement]()
        for statement in (*made, *rest):
            if isinstance(statement, Step) and (own := stores_of(statement)):
                self.step = statement
                self.targets |= {store.target for store in own}
                steps += self.steps_for(own)
            else:
                steps.append(statement)
        return steps if made and any(_plans(steps)) else []

    def steps(self, stores: list[Store]) -> list[Step]:
        queries = dict.fromkeys(var for s in stores if not obstacle(s) for var in queries_in(s))
        choices = (self._choice(stores, query) for query in queries)
        best = max(choices, key=lambda choice: choice.worth, default=None)
        if not best or not best.forms:
            return _with(self.step, [store for store in stores if store.target in self.targets])
        self.targets |= best.targets
        self.builder.tensors, self.builder.names = best.builder.tensors, best.builder.names
        own = [step for forms in best.steps for step in self._tiled(best.query, forms)]
        return [*own, *self.steps(best.later)]

    def _tiled(self, query: Expr, forms: list[Form]) -> Iterator[Step]:
        stores, axes = tuple(f.store for f in forms), tuple((f.key, f.width) for f in forms)
        sink = Products(stores, query, forms[0].groups, axes)
        step = replace(self.step, sink=sink, levels=(), when=when_any(self.step, stores))
        plan, op = plan_of(sink), self.builder.finish(self.op)
        for store, output in zip(stores, plan.outputs, strict=True):
            if isinstance(output, v.KeySum) and output in plan.key_sums:
                yield from clearing(op, step, plan.footprint(output))
            elif not store.adds:
                yield from clearing(op, step, store)
        yield step

    def _choice(self, stores: list[Store], query: Expr) -> _Choice:
        """Stores with no product are taken last, and only into a sweep that is there already."""
        choice, counts = _Choice(query, _copied(self.builder)), Counter(s.target for s in stores)
        left = list(stores)
        for is_last, store in product((False, True), stores):
            if store not in left or obstacle(store):
                continue
            trial = Routes(_copied(choice.builder), self.step, query)
            forms, later = trial.of(store, is_one_of_several=counts[store.target] > 1)
            joins = all(any(form.sweeps_with(other) for other in choice.forms) for form in forms)
            if forms and (all(form.worth > 0 for form in forms) or (is_last and joins)):
                choice.builder = trial.builder
                choice.forms += forms
                choice.later += later
                choice.targets.add(store.target)
                left.remove(store)
        choice.later += left
        return choice


def _copied(builder: Builder) -> Builder:
    return replace(builder, program=[], tensors=dict(builder.tensors), names=set(builder.names))
