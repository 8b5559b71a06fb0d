"""The most general sink: values, rows too, that go to stated places from any nest of loops."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import groupby, takewhile
from typing import TYPE_CHECKING, Any

from ..frontend import access
from ..frontend import arithmetic as ar
from ..ir import primitives as p
from ..ir.analysis import checks_of, for_all, is_dense, select
from ..ir.expr import INT_MAX, INT_MIN, Expr, Kind
from ..ir.step import Launch, Sink, Step, tensor_operand
from ..ir.tensor import Tensor

if TYPE_CHECKING:
    from ..derive.backward import Backward
    from ..frontend.scope import Draft
    from ..reference.steps import StepRun

_SUM = p.name("the sum", Kind.INT)


def checked_sum(target: Tensor, total: Expr) -> Expr:
    """What `add` has summed of integers, guarded for its store."""
    return access.stored(target, ar.within_64_bits(total, target.name))


@dataclass(frozen=True)
class Store:
    """For each iteration of `levels`, and each column if `place` is a row. Only if the target is
    present.

    Without `adds`, no two iterations have one place. What nothing reaches is zero.
    """

    target: Tensor
    levels: tuple[Expr, ...]
    place: Expr
    value: Expr
    adds: bool = False
    condition: Expr = (
        p.TRUE
    )  # of an iteration that adds; neither place nor value is needed otherwise

    @property
    def when(self) -> Expr:
        return self.target.when

    @property
    def checks(self) -> Expr:
        own = p.both(checks_of(self.place), checks_of(self.value))
        return checks_of(select(p.both(self.when, self.condition), own, p.TRUE))


def sum_of_tensors(op: Draft, total: Tensor, parts: Sequence[Tensor]) -> Store:
    """Of tensors of one shape. One that is absent counts as zeros."""
    entry = p.index("entry_", total.numel)
    terms = []
    for part in parts:
        value = access.load(op, access.View.generic(part), entry)
        terms.append(p.choice(part.present, value, p.const(0.0)))
    return Store(total, (entry,), entry, reduce(p.add, terms))


@dataclass(frozen=True)
class Require:
    levels: tuple[Expr, ...]
    check: Expr

    when = p.TRUE

    @property
    def checks(self) -> Expr:
        return checks_of(self.check)


def checks_in(
    levels: tuple[Expr, ...], items: list[Require | Store]
) -> tuple[tuple[Expr, ...], Expr]:
    """The leading dense loops, and all that one of their iterations checks, in its order."""
    check = p.both(*dict.fromkeys(item.checks for item in items))
    dense = tuple(takewhile(is_dense, levels))
    for level in reversed(levels[len(dense) :]):
        check = for_all(level, check)
    return dense, check


@dataclass(frozen=True)
class Stores(Sink):
    """Neighbours with the same levels run in one loop, which decides the order of their checks.

    By the time that it is launched it has no guards and nothing adds, a `Clear` has written the
    zeros, and the step's one level is the first of every store.
    """

    items: tuple[Require | Store, ...]

    schedule = "rows"
    rounds = generated = True

    @property
    def stores(self) -> list[Store]:
        return [item for item in self.items if isinstance(item, Store)]

    @property
    def loops(self) -> list[tuple[tuple[Expr, ...], list[Require | Store]]]:
        return [(levels, list(items)) for levels, items in groupby(self.items, lambda i: i.levels)]

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return tuple(dict.fromkeys(store.target for store in self.stores))

    @property
    def computed(self) -> tuple[tuple[Tensor, Expr], ...]:
        return tuple((store.target, store.value) for store in self.stores)

    @property
    def levels(self) -> tuple[Expr, ...]:
        columns = (store.place.column for store in self.stores if store.place.column)
        return tuple(dict.fromkeys([*(v for item in self.items for v in item.levels), *columns]))

    def interpret(self, run: StepRun) -> None:
        present = [target for target in self.outputs if run.buffer(target) is not None]
        found = {target: run.buffer(target).tensor.view(-1).tolist() for target in present}
        for levels, items in self.loops:
            dense, check = checks_in(levels, items)
            for _ in run.iterations(dense) if check.can_fail else ():
                run.value(check)
            stores = [item for item in items if isinstance(item, Store) and item.target in found]
            for _ in run.iterations(levels) if stores else ():
                for store in stores:
                    _interpret(run, store, found[store.target])
        for target, values in found.items():
            adds = any(store.adds for store in self.stores if store.target is target)
            if adds and target.element_kind is Kind.INT:
                check = checked_sum(target, _SUM)
                for run.names[_SUM.name] in (min(max(v, INT_MIN), INT_MAX) for v in values):
                    run.value(check)
            run.buffer(target).assign(values)

    def launch(self, step: Step) -> Launch:
        raise AssertionError("its kernels are generated, so the back end launches them")

    def adjoint(self, step: Step, back: Backward) -> None:
        back.through(self.stores)


def _interpret(run: StepRun, store: Store, values: list[Any]) -> None:
    for _ in run.iterations([store.place.column] if store.place.column else []):
        if run.value(store.condition):
            at, value = run.value(store.place), run.value(store.value)
            values[at] = values[at] + value if store.adds else value


@dataclass(frozen=True)
class Clear(Sink):
    """Writes zeros to the elements before `first` and from `last` on, which one iteration gives."""

    target: Tensor

    schedule, flat = "clear", True

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return (self.target,)

    def interpret(self, run: StepRun) -> None:
        (kept,), elements = run.compute_all(), run.buffer(self.target).tensor.view(-1)
        elements[: kept["first"]] = elements[kept["last"] :] = 0

    def launch(self, step: Step) -> Launch:
        return Launch("jf::clear", (tensor_operand("target", self.target),))
