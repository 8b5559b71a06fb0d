"""A backward op under construction, as the adjoint of a pattern sees it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from .. import dtypes
from ..diagnostics import Mistake
from ..frontend import access
from ..frontend.access import View
from ..frontend.scope import Draft
from ..ir import primitives as p
from ..ir.analysis import can_speculate, jointly, known_given, root_name, untested, variables
from ..ir.dependence import flows, sources
from ..ir.expr import Expr, Kind, Rule, node, rewriter, substituter
from ..ir.graph import CheckDType, Op
from ..ir.step import Function, Move, Sink, Step, value_key
from ..ir.tensor import Role, Tensor
from ..ir.traverse import mapped
from ..patterns import scan
from ..patterns.add_up import AddUp
from ..patterns.stores import Require, Store, Stores, sum_of_tensors
from . import conditions as c
from .folds import released
from .reverse import Adjoint, Reverse

if TYPE_CHECKING:
    from .reach import Reach


def standalone(tensor: Tensor) -> Tensor:
    """Its type, with a dtype that comes straight from an argument."""
    like, wide = tensor.like, tensor.wide
    while like and like.role is not Role.ARGUMENT and not like.item_of:
        wide, like = wide or like.wide, like.like
    return replace(tensor, like=like, wide=wide and like is not None)


def seen_as(gradient: Tensor, tensor: Tensor) -> Tensor:
    """A step of a called op may count the rows of a tensor by other sizes than its caller does."""
    if gradient.spread == tensor.spread:
        return gradient
    return replace(gradient, shape=tensor.shape, spread=tensor.spread)


class Backward:
    """The adjoints run last step first. Each takes the `gradient` of what its step wrote, fills a
    `share` for each tensor that the step read, and `add`s the steps that do so.

    Gradients and shares have the types of their tensors, and are present only under their `when`.
    """

    def __init__(self, op: Op, draft: Draft, wanted: Mapping[str, Expr]) -> None:
        self.op = op
        self.draft = draft
        self.shares: dict[str, list[Tensor]] = {}  # by the tensor's name
        self.joined: set[str] = set()  # the shares that have the items of a list end to end
        self._wanted = wanted
        self._sources = sources(op)
        self.step: Step = op.steps[-1]  # whose adjoint is being written
        self.reach: Reach  # of the one that makes gradients

    @staticmethod
    def any_of(conditions: Iterable[Expr]) -> Expr:
        return p.both(*c.any_of([p.conjuncts(condition) for condition in conditions]))

    def refuse(self, reason: str) -> Mistake:
        hint = "give the arguments that it reads a formula, or 'none'"
        return Mistake(self.step.location, f"no gradient can be derived: {reason}", hint)

    def wanted(self, tensor: Tensor) -> Expr:
        """Whether a call asks for a gradient that flows through the tensor."""
        reached = self._sources.get(tensor.ref.name, frozenset())
        return p.either(*(test for name, test in self._wanted.items() if name in reached))

    def passes_through(self, step: Step) -> bool:
        """Whether anything that the step moves or computes from may need a gradient."""
        read = (self.op.tensors[source] for _, source in flows(step))
        return any(self.wanted(tensor) is not p.FALSE for tensor in read)

    def like(self, tensor: Tensor, stem: str, role: Role, when: Expr) -> Tensor:
        """A new tensor with the dtype and the shape of `tensor`."""
        model = replace(tensor, like=tensor) if tensor.role is Role.ARGUMENT else standalone(tensor)
        new = replace(model, name=self.draft.unused(stem), role=role, when=when, flat=False)
        new = replace(new, wide=new.wide and tensor.role is not Role.ARGUMENT, item_of=None)
        if tensor.layout and tensor.role is Role.ARGUMENT:  # a size that a fake function knows too
            size = p.measure(p.SIZE, tensor.whole, p.ZERO)
            new = replace(new, layout=replace(tensor.layout, size=size))
        self.draft.tensors[new.ref.name] = new
        return new

    def gradient(self, tensor: Tensor) -> Tensor | None:
        """Of a tensor that the step wrote. None if none can reach it, or none is ever wanted."""
        parts = self.shares.get(tensor.name, [])
        if not parts or self.wanted(tensor) is p.FALSE:
            return None
        if parts[1:] or parts[0].name in self.joined:
            when = self.any_of(part.when for part in parts)
            total = self.like(tensor, f"grad_{tensor.name}_", Role.TEMPORARY, when)
            self.add_up(total, parts)
            parts[:] = [total]
        return seen_as(parts[0], tensor)

    def add_up(self, total: Tensor, parts: Sequence[Tensor]) -> None:
        if total.each or total.trailing or total.element_kind is not Kind.FLOAT:
            self.require_summable(total)
            if parts[2:]:
                when = self.any_of(part.when for part in parts[1:])
                rest = self.like(total, total.name, Role.TEMPORARY, when)
                self.add_up(rest, parts[1:])
                parts = [parts[0], rest]
            sink: Sink = AddUp(total, tuple(parts))
        else:
            sink = Stores((sum_of_tensors(self.draft, total, parts),))
        self.add(Step(f"add up {total.name}", self.step.location, sink, when=total.when))

    def require_summable(self, gradient: Tensor) -> None:
        """Data of any dtype can be moved, but a call whose gradient needs sums of it is refused."""
        source = gradient.dtype_source
        allowed = tuple(dtype for dtype in source.dtypes if dtype in dtypes.SUMMABLE)
        if allowed != source.dtypes:
            summable = replace(source, dtypes=allowed or dtypes.SUMMABLE, like=None)
            self.draft.program.append(CheckDType(summable, gradient.when))

    def reversed_moves(self, moves: Iterable[Move]) -> list[Move]:
        """From the gradient of each target to a share of its source, which the caller fills."""
        found = []
        for move in (move for move in moves if self.wanted(move.source) is not p.FALSE):
            gradient = self.gradient(move.target)
            if gradient and (share := self.share(move.source, gradient.when)):
                found.append(Move(share, gradient))
        return found

    def share(self, tensor: Tensor, when: Expr) -> Tensor | None:
        """For the adjoint to fill, all of it, if its `when` holds. None if it is never wanted."""
        if (wanted := self.wanted(tensor)) is p.FALSE:
            return None
        role = Role.RESULT if tensor.role is Role.ARGUMENT else Role.TEMPORARY
        when = jointly(wanted, when, self.step.when, tensor.when)
        share = self.like(tensor, f"grad_{tensor.name}_", role, when)
        self.shares.setdefault(tensor.name, []).append(share)
        return share

    def add(self, step: Step) -> None:
        self.draft.program.append(
            replace(
                step, title=f"backward of {self.step.title}" + f": {step.title}" * bool(step.title)
            )
        )

    def through_writes(
        self, place: Expr, function: Function | None = None, levels: Sequence[Expr] = ()
    ) -> None:
        """For a step whose function, by default `compute`, gives what it `writes` at `place`."""
        step = self.step
        function = function or step.functions["compute"]
        floating = (t for t in step.writes if t.element_kind is Kind.FLOAT)
        own = tuple(levels or step.levels)
        self.through([Store(t, own, place, function.value(value_key(t))) for t in floating])

    def through(self, stores: Sequence[Store]) -> None:
        """Differentiates values that are computed, as if these stores had written them."""
        reverse = Reverse(lambda e: e.op is p.LOAD and self.wanted(self._read_by(e)) is not p.FALSE)
        seeds = [
            (s, g) for s in stores if reverse.depends(s.value) and (g := self.gradient(s.target))
        ]
        if not seeds:
            return
        comes = [jointly(self.step.when, store.when, grad.when) for store, grad in seeds]
        always = c.common([p.conjuncts(when) for when in comes])
        for (store, grad), when in zip(seeds, comes, strict=True):
            live = c.extended(p.conjuncts(when)[len(always) :], store.condition)
            live = c.extended(live, self.reach.reached(store.target, store.place, grad.when))
            seed = p.convert(
                access.load(self.draft, View.generic(grad), store.place), store.value.kind
            )
            around = [*store.levels, *filter(None, [store.place.column])]
            reverse.send(store.value, Adjoint(seed, live, live), around)

        by_tensor: dict[Tensor, list[tuple[Expr, Adjoint]]] = {}
        for load, adjoint in reverse.leaves():
            by_tensor.setdefault(self._read_by(load), []).append((load, adjoint))
        items: list[Require | Store] = []
        for tensor, loads in by_tensor.items():
            reads = (
                when
                for when, (s, _) in zip(comes, seeds, strict=True)
                if tensor.ref.name in s.value.reads
            )
            share = self.share(tensor, self.any_of(reads))
            assert share is not None
            items += self.adds(tensor, share, loads)
            items += self.reach.marks_for(tensor, share.when, loads)
        when = self.any_of(item.when for item in items)
        known = set(p.conjuncts(when))
        for check, live in reverse.checks:
            tests = [test for test in live if test not in known]
            levels, rule = _safe_levels(variables(check, *filter(c.is_exact, tests)), tests, when)
            items.append(Require(levels, rule(c.where([*filter(c.is_exact, tests)], check))))
        sink = mapped(Stores(tuple(items)), rewriter(released))
        self.add(Step("", self.step.location, sink, when=when))

    def _read_by(self, load: Expr) -> Tensor:
        return self.op.tensors[root_name(load)]

    def adds(self, tensor: Tensor, share: Tensor, loads: list[tuple[Expr, Adjoint]]) -> list[Store]:
        if tensor.each:
            share, starts = self._joined(tensor, share)
        known, stores = set(p.conjuncts(share.when)), []
        for load, adjoint in loads:
            live, needs = ([t for t in s if t not in known] for s in (adjoint.live, adjoint.needs))
            place, levels = load.args[1], [var for var in variables(load) if var.op is p.INDEX]
            protects = not can_speculate(load.args[1]) or load.args[0].anchored
            exact = [*filter(c.is_exact, live)] if protects or _shifts(place) else []
            value = c.where([test for test in needs if test not in exact], adjoint.value)
            store = Store(share, tuple(levels), place, value, True, p.both(*exact))
            if tensor.each:
                store = _among_items(
                    store, access.load(self.draft, starts, load.args[0].stripped.args[1])
                )
            levels_, rule = _safe_levels(store.levels, live, share.when)
            stores.append(
                Store(
                    share,
                    levels_,
                    rule(store.place),
                    rule(store.value),
                    True,
                    rule(store.condition),
                )
            )
        return stores

    def _joined(self, tensor: Tensor, share: Tensor) -> tuple[Tensor, View]:
        """One vector for all items or parts, in place of `share`, and where each starts in it."""
        assert tensor.each is not None
        draft, each = self.draft, tensor.each
        total = draft.sum_over(each, tensor.numel, f"the size of {tensor.name}", share.when)
        starts = scan.starts_of(draft, draft.unused("item_starts_"), each, share.when, total)
        lengths = scan.Lengths(each, tensor.numel, f"the sizes of {tensor.name}")
        self.add(
            scan.step(draft, "where each item starts", self.step.location, starts, lengths, None)
        )
        joined = Tensor(share.name, (dtypes.BY_NAME["float64"],), (total,), share.role, share.when)
        del draft.tensors[share.ref.name]
        draft.tensors[joined.name] = self.shares[tensor.name][-1] = joined
        self.joined.add(joined.name)
        return joined, View(starts.ref, starts)


def _shifts(place: Expr) -> bool:
    """Whether iterations may be grouped, which is cheaper without those that add nothing."""
    return any(index.stripped.op not in (p.INDEX, p.COLUMN) for index in p.indices_of(place))


def _among_items(store: Store, start: Expr) -> Store:
    """Items differ in width, so each element of a row is added by itself."""
    place = node(p.CHECKED, Kind.INT, p.add(start, store.place), p.TRUE)
    if (column := store.place.column) is None:
        return replace(store, place=place)
    var = p.index(f"{column.name}entry_", column.stop)
    rule = substituter({column.name: var})
    return Store(
        store.target, (*store.levels, var), rule(place), rule(store.value), True, store.condition
    )


def _safe_levels(
    levels: Sequence[Expr], live: Sequence[Expr], when: Expr
) -> tuple[tuple[Expr, ...], Rule]:
    """A range that has a value only under the conditions is empty elsewhere."""
    changed: dict[str, Expr] = {}
    found = []
    for at, level in enumerate(var for var in levels if var.op is p.INDEX):
        rule = substituter(dict(changed))
        absent = {optional.name for optional in untested(*level.args)} - known_given(when)
        tests = min((c.before(tuple(live), var) for var in levels[at:]), key=len)
        test = p.both(*filter(c.is_exact, tests))
        if test is not p.TRUE and (absent or any(end.anchored for end in level.args)):
            start, stop = (rule(p.choice(test, end, p.ZERO)) for end in level.args)
            own = p.index(level.name, stop, start)
            changed[level.name] = node(p.CHECKED, Kind.INT, own, p.TRUE)
            found.append(own)
        else:
            found.append(rule(level))
    return tuple(found), substituter(changed)
