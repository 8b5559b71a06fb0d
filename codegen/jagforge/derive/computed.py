"""The adjoint of computed values: one step, which adds to a share of each tensor that they read."""

from __future__ import annotations

from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from ..ir import access
from ..ir import primitives as p
from ..ir.analysis import implies, jointly, root_name, variables
from ..ir.builder import Builder
from ..ir.expr import Expr
from ..ir.graph import Op
from ..ir.loops import common_prefix
from ..ir.sinks import Require, Store, Stores
from ..ir.tensor import Tensor
from . import conditions as c
from .backward import Backward, safe_levels
from .checks import forward_checks
from .folds import unrolled
from .reach import Reach
from .reverse import Adjoint, Reverse


@dataclass(frozen=True)
class Seed:
    """The gradient of what a store has written, which is there only if `when` holds."""

    store: Store
    when: Expr
    adjoint: Adjoint

    def send(self, reverse: Reverse, value: Expr) -> None:
        around = [*self.store.levels, *filter(None, [self.store.place.column])]
        reverse.send(value, self.adjoint, around)


class Gradients(Backward):
    """Its shares are gradients. `reached` names the results that have one."""

    def __init__(
        self, op: Op, builder: Builder, wanted: Mapping[str, Expr], reached: Collection[str]
    ) -> None:
        super().__init__(op, builder, wanted)
        self.reach = Reach(op, builder, wanted, reached)

    def through(self, stores: Sequence[Store]) -> None:
        if not (seeds := self.seeds(stores, self.reverse(p.TRUE).depends)):
            return
        reverse = self.reverse(c.simplest_or(seed.when for seed in seeds))
        for seed in seeds:
            seed.send(reverse, seed.store.value)

        def when_read(tensor: Tensor) -> Expr:
            return c.simplest_or(s.when for s in seeds if tensor.ref.name in s.store.value.reads)

        adds = self.adds_for(reverse.leaves(), when_read)
        self.add_stores(adds, forward_checks([seed.store for seed in seeds], adds), reverse)

    def reverse(self, when: Expr, more: Container[str] = ()) -> Reverse:
        """For steps that run under `when`. The tensors in `more` need gradients too."""

        def is_active(load: Expr) -> bool:
            return root_name(load) in more or self.is_wanted(self._read_by(load))

        return Reverse(is_active, partial(unrolled, self, when))

    def seeds(self, stores: Sequence[Store], depends: Callable[[Expr], bool]) -> list[Seed]:
        found = [
            (store, grad, jointly(self.step.when, store.when, grad.when))
            for store in stores
            if depends(store.value) and (grad := self.gradient(store.target))
        ]
        # The new steps run only if these tests hold, so their bodies need not repeat them.
        always, seeds = common_prefix([p.conjuncts(when) for _, _, when in found]), []
        for store, grad, when in found:
            live = c.extended(p.conjuncts(when)[len(always) :], store.condition)
            # Later passes take an optional tensor to be there, unless its own `given` guards it.
            if not implies(p.both(*always), grad.when):
                live = c.extended(live, grad.present)
            reached = self.reach.reached(store.target, store.place, grad.when, p.both(*always))
            live = c.extended(live, reached)
            value = p.convert(access.element(self.builder, grad, store.place), store.value.kind)
            seeds.append(Seed(store, when, Adjoint(value, live, live)))
        return seeds

    def adds_for(
        self, leaves: Iterable[tuple[Expr, Adjoint]], when_read: Callable[[Tensor], Expr]
    ) -> list[Store]:
        """The stores that make a share of each tensor, given the gradients of its loads."""
        by_tensor: dict[Tensor, list[tuple[Expr, Adjoint]]] = {}
        for load, adjoint in leaves:
            by_tensor.setdefault(self._read_by(load), []).append((load, adjoint))
        adds: list[Store] = []
        for tensor, loads in by_tensor.items():
            share = self.share(tensor, when_read(tensor))
            assert share is not None
            adds += self.adds(tensor, share, loads)
            adds += self.reach.counts_for(tensor, share.when, loads)
        return adds

    def add_stores(self, adds: list[Store], checks: Sequence[Require], reverse: Reverse) -> None:
        when = c.simplest_or(store.when for store in adds)
        self.add_sink(Stores((*checks, *adds, *self.checks_of(reverse, when))), when)

    def checks_of(self, reverse: Reverse, when: Expr) -> Iterator[Require]:
        known = set(p.conjuncts(when))
        for check, live in reverse.checks:
            tests = [test for test in live if test not in known]
            exact = [*filter(c.is_exact, tests)]
            levels, rule = safe_levels(variables(check, *exact), tests, when)
            yield Require(levels, rule(c.where(exact, check)))

    def _read_by(self, load: Expr) -> Tensor:
        return self.builder.tensors[root_name(load)]
