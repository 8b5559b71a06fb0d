"""A backward op under construction, as the adjoint of a sink sees it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import takewhile

from .. import dtypes
from ..diagnostics import Mistake
from ..ir import access
from ..ir import primitives as p
from ..ir.access import View
from ..ir.analysis import can_speculate, jointly, known_given, untested
from ..ir.builder import Builder, dtype_for
from ..ir.common_steps import new_starts, scan_lengths, sum_of_tensors
from ..ir.dependence import sources
from ..ir.expr import Expr, Kind, Rule, substituter
from ..ir.graph import CheckDType, Op
from ..ir.loops import loop_variables
from ..ir.sinks import AddUp, Store, Stores
from ..ir.step import Function, Move, Sink, Step, value_key
from ..ir.tensor import Role, Tensor
from ..ir.traverse import mapped
from . import conditions as c
from .reverse import Adjoint


def standalone(tensor: Tensor) -> Tensor:
    """Its type, made `like` an argument: a backward op may lack the temporaries in between."""
    like, wide = tensor.like, tensor.wide
    while like and like.role is not Role.ARGUMENT and not like.item_of:
        wide, like = wide or like.wide, like.like
    return replace(tensor, like=like, wide=wide and like is not None)


def seen_as(gradient: Tensor, tensor: Tensor) -> Tensor:
    """The gradient, with the shape that this step sees its tensor in. A step that came from a
    called op may divide the dimensions differently from the caller."""
    if gradient.spread == tensor.spread:
        return gradient
    return replace(gradient, shape=tensor.shape, spread=tensor.spread)


class Backward:
    """The adjoints run last step first. Each takes the `gradient` of what its step wrote, fills a
    `share` for each tensor that the step read, and `add`s the steps that do so.

    A share is one reader's contribution to a tensor's gradient. If two steps read `t`, it gets two
    shares, and they are added up when the step that wrote `t` asks for its gradient.

    Gradients and shares have the types of their tensors, and are present only under their `when`.
    """

    def __init__(self, op: Op, builder: Builder, wanted: Mapping[str, Expr]) -> None:
        self.op = op
        self.builder = builder
        self.shares: dict[str, list[Tensor]] = {}  # by the tensor's name
        self.joined: set[str] = set()  # the shares that have the items of a list end to end
        self._wanted = wanted
        self._sources = sources(op)
        self._entries: dict[Expr, Expr] = {}
        self.step: Step = op.steps[-1]  # whose adjoint is being written

    def refuse(self, reason: str) -> Mistake:
        hint = "give the arguments that it reads a formula, or 'none'"
        return Mistake(self.step.location, f"no gradient can be derived: {reason}", hint)

    def wanted(self, tensor: Tensor) -> Expr:
        """Whether a call asks for a gradient that flows through the tensor."""
        reached = self._sources.get(tensor.ref.name, frozenset())
        return p.either(*(test for name, test in self._wanted.items() if name in reached))

    def is_wanted(self, tensor: Tensor) -> bool:
        """Whether any call can ask for such a gradient."""
        return self.wanted(tensor) is not p.FALSE

    def like(self, tensor: Tensor, stem: str, role: Role, when: Expr) -> Tensor:
        """A new tensor with the dtype and the shape of `tensor`."""
        model = replace(tensor, like=tensor) if tensor.role is Role.ARGUMENT else standalone(tensor)
        new = replace(model, name=self.builder.unused(stem), role=role, when=when, flat=False)
        new = replace(new, wide=new.wide and tensor.role is not Role.ARGUMENT, item_of=None)
        if tensor.layout and tensor.role is Role.ARGUMENT:  # a size that a fake function knows too
            size = p.measure(p.SIZE, tensor.whole, p.ZERO)
            new = replace(new, layout=replace(tensor.layout, size=size))
        self.builder.tensors[new.ref.name] = new
        return new

    def gradient(self, tensor: Tensor) -> Tensor | None:
        """Of a tensor that the step wrote. None if none can reach it, or none is ever wanted."""
        parts = self.shares.get(tensor.name, [])
        if not parts or not self.is_wanted(tensor):
            return None
        if parts[1:] or parts[0].name in self.joined:
            when = c.simplest_or(part.when for part in parts)
            total = self.like(tensor, f"grad_{tensor.name}_", Role.TEMPORARY, when)
            self.add_up(total, parts)
            parts[:] = [total]
        return seen_as(parts[0], tensor)

    def add_up(self, total: Tensor, parts: Sequence[Tensor]) -> None:
        if total.each or total.trailing or total.element_kind is not Kind.FLOAT:
            self.require_summable(total)
            if parts[2:]:
                when = c.simplest_or(part.when for part in parts[1:])
                rest = self.like(total, total.name, Role.TEMPORARY, when)
                self.add_up(rest, parts[1:])
                parts = [parts[0], rest]
            sink: Sink = AddUp(total, tuple(parts))
        else:
            sink = Stores((sum_of_tensors(self.builder, total, parts),))
        self.add(Step(f"add up {total.name}", self.step.location, sink, when=total.when))

    def require_summable(self, gradient: Tensor) -> None:
        """Data of any dtype can be moved, but a call whose gradient needs sums of it is refused."""
        source = gradient.dtype_source
        allowed = tuple(dtype for dtype in source.dtypes if dtype in dtypes.SUMMABLE)
        if allowed != source.dtypes:
            summable = replace(source, dtypes=allowed or dtypes.SUMMABLE, like=None)
            self.builder.program.append(CheckDType(summable, gradient.when))

    def reversed_moves(self, moves: Iterable[Move]) -> list[Move]:
        """From the gradient of each target to a share of its source, which the caller fills."""
        found = []
        for move in (move for move in moves if self.is_wanted(move.source)):
            gradient = self.gradient(move.target)
            if gradient and (share := self.share(move.source, gradient.when)):
                found.append(Move(share, gradient))
        return found

    def share(self, tensor: Tensor, when: Expr) -> Tensor | None:
        """A new share of the tensor's gradient, or None if that is never wanted. The adjoint must
        write all of it whenever its `when` holds."""
        if (wanted := self.wanted(tensor)) is p.FALSE:
            return None
        role = Role.RESULT if tensor.role is Role.ARGUMENT else Role.TEMPORARY
        when = jointly(wanted, when, self.step.when, tensor.when)
        share = self.like(tensor, f"grad_{tensor.name}_", role, when)
        self.shares.setdefault(tensor.name, []).append(share)
        return share

    def add(self, step: Step) -> None:
        title = ": ".join(filter(None, (f"backward of {self.step.title}", step.title)))
        self.builder.program.append(replace(step, title=title))

    def add_sink(self, sink: Sink, when: Expr) -> None:
        """Adds a step that has no loops."""
        self.add(Step("", self.step.location, sink, when=when))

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
        raise NotImplementedError

    def adds(self, tensor: Tensor, share: Tensor, loads: list[tuple[Expr, Adjoint]]) -> list[Store]:
        """The stores that add the gradient of each load to the share, at the place of that load."""
        if tensor.each:
            share, starts = self._joined(tensor, share)
        known, stores = set(p.conjuncts(share.when)), []
        for load, adjoint in loads:
            if load.column and p.is_transposed(load.args[1]):
                # A store has its column last, so a transposed matrix gets each element by itself.
                rule = substituter({load.column.name: self._entry_of(load.column)})
                load, adjoint = rule(load), mapped(adjoint, rule)
            live, needs = ([t for t in s if t not in known] for s in (adjoint.live, adjoint.needs))
            place, levels = load.args[1], tuple(loop_variables(load))
            protects = not can_speculate(load.args[1]) or load.args[0].anchored
            # An iteration with no gradient adds zero, or is skipped if its place may be unsafe.
            exact = [*filter(c.is_exact, live)] if protects or _is_computed(place) else []
            if not protects:
                exact = [*takewhile(lambda test: not test.has_loop, exact)]
            value = c.where([test for test in needs if test not in exact], adjoint.value)
            store = Store(share, levels, place, value, True, p.both(*exact))
            if tensor.each:
                item = load.args[0].stripped.args[1]
                store = self._among_items(store, access.load(self.builder, starts, item))
            stores.append(store.in_loops(*safe_levels(store.levels, live, share.when)))
        return stores

    def _entry_of(self, column: Expr) -> Expr:
        """The variable of an ordinary loop over the column's range."""
        if column not in self._entries:
            name = self.builder.unused(f"{column.name}entry_")
            self._entries[column] = p.index(name, column.stop)
        return self._entries[column]

    def _among_items(self, store: Store, start: Expr) -> Store:
        """A store into one item, as one into the vector of all items. They differ in width, so that
        vector has no rows, and each element is added by itself."""
        place = p.checked_below(p.add(start, store.place), store.target.numel)
        if (column := store.place.column) is None:
            return replace(store, place=place)
        var = self._entry_of(column)
        rule, levels = substituter({column.name: var}), (*store.levels, var)
        return replace(store, levels=levels, place=rule(place), value=rule(store.value))

    def _joined(self, tensor: Tensor, share: Tensor) -> tuple[Tensor, View]:
        """One vector for all items or parts, in place of `share`, and where each starts in it."""
        assert tensor.each is not None
        builder, each = self.builder, tensor.each
        total = builder.sum_over(each, tensor.numel, f"the size of {tensor.name}", share.when)
        starts = new_starts(builder, builder.unused("item_starts_"), each.stop, share.when, None)
        title, text = "where each item starts", f"the sizes of {tensor.name}"
        self.add(scan_lengths(builder, title, self.step.location, starts, each, tensor.numel, text))
        joined = Tensor(share.name, (dtype_for(Kind.FLOAT),), (total,), share.role, share.when)
        del builder.tensors[share.ref.name]
        builder.tensors[joined.name] = self.shares[tensor.name][-1] = joined
        self.joined.add(joined.name)
        return joined, View(starts.ref, starts)


def _is_computed(place: Expr) -> bool:
    """Whether an index is more than a loop variable. The adds may then have to be grouped, which is
    cheaper if the iterations that add nothing are skipped."""
    return any(index.stripped.op not in p.LOOP_VARIABLES for index in p.indices_of(place))


def safe_levels(
    levels: Sequence[Expr], live: Sequence[Expr], when: Expr
) -> tuple[tuple[Expr, ...], Rule]:
    """The loops, and a rule that puts expressions in terms of them. If the forward evaluated a
    range only under the `live` conditions, it is made empty where those do not hold."""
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
            changed[level.name] = p.checked(own, rule(test))
            found.append(own)
        else:
            found.append(rule(level))
    return tuple(found), substituter(changed)
