"""The adjoint of computed values: one step, which adds to a share of each tensor that they read."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from ..ir import access
from ..ir import primitives as p
from ..ir.analysis import implies, jointly, root_name, variables
from ..ir.builder import Builder
from ..ir.expr import Expr, rewriter
from ..ir.graph import Op
from ..ir.loops import common_prefix
from ..ir.sinks import Require, Store, Stores
from ..ir.tensor import Tensor
from ..ir.traverse import mapped
from . import conditions as c
from .backward import Backward, safe_levels
from .checks import forward_checks
from .folds import released
from .reach import Reach
from .reverse import Adjoint, Reverse


class Gradients(Backward):
    """Its shares are gradients. `reached` names the results that have one."""

    def __init__(
        self, op: Op, builder: Builder, wanted: Mapping[str, Expr], reached: Collection[str]
    ) -> None:
        super().__init__(op, builder, wanted)
        self.reach = Reach(op, builder, wanted, reached)

    def through(self, stores: Sequence[Store]) -> None:
        reverse = Reverse(lambda e: e.op is p.LOAD and self.is_wanted(self._read_by(e)))
        seeds = [
            (store, grad, jointly(self.step.when, store.when, grad.when))
            for store in stores
            if reverse.depends(store.value) and (grad := self.gradient(store.target))
        ]
        if not seeds:
            return
        # The new step runs only if these tests hold, so its body need not repeat them.
        always = common_prefix([p.conjuncts(when) for _, _, when in seeds])
        for store, grad, when in seeds:
            live = c.extended(p.conjuncts(when)[len(always) :], store.condition)
            # Later passes take an optional tensor to be there, unless its own `given` guards it.
            if not implies(p.both(*always), grad.when):
                live = c.extended(live, grad.present)
            reached = self.reach.reached(store.target, store.place, grad.when, p.both(*always))
            live = c.extended(live, reached)
            seed = p.convert(access.element(self.builder, grad, store.place), store.value.kind)
            around = [*store.levels, *filter(None, [store.place.column])]
            reverse.send(store.value, Adjoint(seed, live, live), around)

        by_tensor: dict[Tensor, list[tuple[Expr, Adjoint]]] = {}
        for load, adjoint in reverse.leaves():
            by_tensor.setdefault(self._read_by(load), []).append((load, adjoint))
        adds: list[Store] = []
        for tensor, loads in by_tensor.items():
            reads = (when for store, _, when in seeds if tensor.ref.name in store.value.reads)
            share = self.share(tensor, c.simplest_or(reads))
            assert share is not None
            adds += self.adds(tensor, share, loads)
            adds += self.reach.counts_for(tensor, share.when, loads)
        when = c.simplest_or(store.when for store in adds)
        items: list[Require | Store] = [*forward_checks([seed[0] for seed in seeds], adds), *adds]
        known = set(p.conjuncts(when))
        for check, live in reverse.checks:
            tests = [test for test in live if test not in known]
            exact = [*filter(c.is_exact, tests)]
            levels, rule = safe_levels(variables(check, *exact), tests, when)
            items.append(Require(levels, rule(c.where(exact, check))))
        sink = mapped(Stores(tuple(items)), rewriter(released))
        self.add_sink(sink, when)

    def _read_by(self, load: Expr) -> Tensor:
        return self.op.tensors[root_name(load)]
