"""The adjoint of a recurrence: one that runs the other way, whose states are gradients.

The forward notes each state and each product of one. In terms of those notes an iteration is plain
arithmetic, which `Reverse` can differentiate. What it sends to a state's note is the next value of
that state's gradient. A gradient that belongs to one iteration, as that of `x[i]` does, is written
on the way. The others are sums, which a later step makes from the notes of both recurrences.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cache

from ..ir import primitives as p
from ..ir.analysis import implies, is_not_empty, root_name
from ..ir.builder import Builder
from ..ir.expr import FLOATS, Expr, Kind, rewrite, substitute, walk
from ..ir.recurrences import Product, reading, value_of
from ..ir.sinks import Recurrence, State, Store, Stores
from ..ir.step import Step
from ..ir.traverse import mapped
from ..passes.history import History
from ..passes.inversion import as_write
from ..passes.recurrences import with_states_checked
from . import conditions as c
from .computed import Gradients, Seed
from .reverse import Adjoint, Reverse, merged

_Leaves = list[tuple[Expr, Adjoint]]


def with_history(builder: Builder, step: Step) -> list[Step]:
    """The notes that no adjoint reads are dropped again."""
    if not isinstance(sink := step.sink, Recurrence):
        return [step]
    history = History(builder, step)
    for state in sink.states:
        for part in (state.next, value_of(state, sink.over), value_of(state, sink.outer)):
            history.loads(part)
    for store in sink.stores:
        history.loads(store.value)
    return [history.step]


def run_backwards(sink: Recurrence, step: Step, back: Gradients) -> None:
    def depends(value: Expr) -> bool:
        return any(map(back.reverse(p.TRUE).depends, sink.sources_of(value)))

    if seeds := back.seeds(sink.stores, depends):
        states = [
            s for s in sink.states if s.next.kind in FLOATS and depends(value_of(s, sink.over))
        ]
        _Adjoint(back, History(back.builder, step), seeds, states).add_steps()


class _Sweep:
    """Reverse mode through some of the step's expressions, down to the notes of the states."""

    def __init__(self, own: _Adjoint) -> None:
        self.own, self.builder = own, own.back.builder
        self.reverse = own.back.reverse(own.when, own.notes)
        self.others: _Leaves = []  # the loads that are no notes
        self._found: dict[str, list[Adjoint]] = {}

    def send(self, value: Expr, adjoint: Adjoint, levels: Iterable[Expr], row: Expr | None) -> None:
        self.reverse.send(value, adjoint, [*levels, *filter(None, [row])])

    def finish(self, seeds: Iterable[Seed]) -> _Sweep:
        history = self.own.history
        for seed in seeds:
            seed.send(self.reverse, history.loads(seed.store.value))
        self._collect()
        for product, load in reversed(history.products.items()):
            if adjoint := self.gradient(load):
                self._through(product, adjoint)
                self._collect()
        return self

    def gradient(self, note: Expr) -> Adjoint | None:
        parts = self._found.get(_tensor_of(note))
        return merged(parts) if parts else None

    def _collect(self) -> None:
        for load, adjoint in self.reverse.leaves():
            if (name := root_name(load)) not in self.own.notes:
                self.others.append((load, adjoint))
                continue
            index = p.indices_of(load.args[1])[-1]
            if load.kind is Kind.REAL and not load.column:  # as in a product that has no note
                adjoint = self._as_a_row(adjoint, index)
            self._found.setdefault(name, []).append(adjoint)

    def _as_a_row(self, adjoint: Adjoint, var: Expr) -> Adjoint:
        """What is a number for each value of the variable. Its own sums along rows become loops."""

        def rule(e: Expr) -> Expr:
            if e.op is not p.REDUCE or not e.args[1].column or var.name not in e.reads:
                return e
            term, column = e.args
            own = p.index(self.builder.unused("k_"), column.stop)
            return p.reduce(e.value, substitute(term, {column.name: own}), own)

        row = {var.name: self.builder.column(var.stop)}
        return mapped(adjoint, lambda e: substitute(rewrite(e, rule), row))

    def _through(self, product: Product, adjoint: Adjoint) -> None:
        """Where the product is left out, a NaN in one factor must not reach the other's gradient.
        A test that tells columns apart goes with each term, and then leaves no plain product."""
        own, column, inner = self.own, product.column, product.inner_column
        gradient = c.where(adjoint.needs, adjoint.value)
        left, entry = own.history.loads(product.left), own.history.loads(product.entry)
        live = c.in_any_iteration(adjoint.live, column)
        used, masks = (
            tuple(test for test in tests if not implies(own.when, test))
            for tests in (live, adjoint.live if own.tells_columns_apart(adjoint.live) else ())
        )
        var = p.index(self.builder.unused("k_"), column.stop)
        term = substitute(c.where(masks, p.mul(gradient, entry)), {column.name: var})
        total = p.reduce(p.SUM, substitute(term, {product.var.name: inner}), var)
        self.send(left, Adjoint(total, live, used), own.sink.over, inner)
        own.gradients.append(gradient)
        factor, tests = substitute(left, {inner.name: product.var}), masks or used
        levels = (*own.sink.over, product.var)
        self.send(entry, Adjoint(p.mul(factor, gradient), tests, tests), levels, column)


class _Adjoint:
    def __init__(
        self, back: Gradients, history: History, seeds: list[Seed], states: list[State]
    ) -> None:
        self.back, self.history, self.sink, self.states = back, history, history.sink, states
        self.when = c.simplest_or(seed.when for seed in seeds)
        self.writes = [seed for seed in seeds if seed.store.levels == self.sink.over]
        self.lasts = [seed for seed in seeds if seed not in self.writes]
        self.nexts = {state: history.loads(state.next) for state in states}
        self.befores = {s: history.loads(value_of(s, self.sink.over)) for s in states}
        self.finals = {s: history.loads(value_of(s, self.sink.outer)) for s in states}
        for seed in seeds:
            history.loads(seed.store.value)
        loads = (*self.befores.values(), *self.finals.values(), *history.products.values())
        self.notes = {*map(_tensor_of, loads)}
        self.gradients: list[Expr] = []  # of the products
        self.has_even_flags = False  # whether each flag is the same in all its columns

    def tells_columns_apart(self, live: c.Conditions) -> bool:
        def rule(e: Expr) -> Expr:
            return p.const(1, e.kind) if e.op is p.STATE and self.has_even_flags else e

        return any(rewrite(test, rule).column for test in live)

    def _iteration(self, lives: Mapping[State, c.Conditions]) -> _Sweep:
        """Where these are the conditions under which the states' next values have a gradient."""
        sweep, over = _Sweep(self), self.sink.over
        self.gradients = []
        for state, live in lives.items():
            gradient = reading(f"grad_{state.name}", state.next.kind, over, state.column)
            sweep.send(self.nexts[state], Adjoint(gradient, live), over, state.column)
        return sweep.finish(self.writes)

    def _is_sure(self, live: c.Conditions | None) -> bool:
        return live is not None and (not live or implies(self.when, p.both(*live)))

    def _has_dead_values(self, ends: Mapping[State, Adjoint]) -> bool:
        """Whether some next value may be of no use, as the last is if only `h` is written. Zero
        times its infinite slope would be NaN, so flags then run along with the gradients."""
        if any(e.op is p.FOLD for e in walk(*self.nexts.values())):  # each trial would add steps
            return True
        usual = self._iteration(dict.fromkeys(self.states, ()))
        found = [usual.gradient(self.befores[state]) for state in self.states]
        last = self._iteration({state: end.live for state, end in ends.items()})
        lives = [*usual.reverse.live.values(), *(end.live for end in ends.values())]
        self.has_even_flags = not any(map(self.tells_columns_apart, lives))
        active = (value for value in self.nexts.values() if last.reverse.depends(value))
        if not all(self._is_sure(last.reverse.live.get(value)) for value in active):
            return True
        return not all(adjoint and self._is_sure(adjoint.live) for adjoint in found)

    def add_steps(self) -> None:
        over, outer = self.sink.over, self.sink.outer
        after = _Sweep(self).finish(self.lasts)
        ends = {s: found for s in self.states if (found := after.gradient(self.finals[s]))}
        has_flags = self._has_dead_values(ends)

        def is_reached(state: State, loops: Sequence[Expr]) -> c.Conditions:
            flag = reading(f"reached_{state.name}", state.next.kind, loops, state.column)
            return (p.test(p.NE, flag, p.const(0, flag.kind)),)

        inside = self._iteration({s: is_reached(s, over) if has_flags else () for s in self.states})
        before, states = _Sweep(self), list[State]()
        for state in self.states:
            kind, parts = state.next.kind, (ends.get(state), inside.gradient(self.befores[state]))
            zero, one = p.const(0, kind), p.const(1, kind)
            first, then = (p.convert(c.where(a.needs, a.value), kind) if a else zero for a in parts)
            states.append(State(f"grad_{state.name}", first, then, state.column))
            if has_flags:
                first, then = (c.where(a.live, one) if a else zero for a in parts)
                states.append(State(f"reached_{state.name}", first, then, state.column))
                live = is_reached(state, outer)
            elif state in ends and self._is_sure(ends[state].live):
                live = ()
            else:
                from_last = [ends[state].live] if state in ends else []
                live = c.union([(is_not_empty(over[-1]),), *from_last])
            gradient = reading(f"grad_{state.name}", kind, outer, state.column)
            before.send(state.first, Adjoint(gradient, live), outer, state.column)
        sweeps = (after, inside, before.finish(()))
        leaves = (leaf for sweep in sweeps for leaf in sweep.others)
        for sweep in sweeps[::2]:
            inside.reverse.checks += sweep.reverse.checks
        self._add(states, self.back.adds_for(leaves, lambda _: self.when), inside.reverse)

    def _add(self, states: list[State], adds: list[Store], reverse: Reverse) -> None:
        back, sink = self.back, self.sink
        counts, own, later = Counter(store.target for store in adds), list[Store](), list[Store]()
        for store in adds:
            is_own = store.levels == sink.over and counts[store.target] == 1
            write = as_write(store) if is_own else None
            # A shifted write, as for `x[i - 1]`, would need the states of another iteration.
            if write and write.levels == sink.over and write.place is store.place:
                own.append(write)
            else:
                later.append(store)
        when = c.simplest_or(store.when for store in adds)
        backwards = Recurrence(tuple(own), sink.over, tuple(states), not sink.reverse)
        history = History(back.builder, Step("", back.step.location, backwards, when=when))

        def from_notes(value: Expr) -> Expr:
            """For a transposed matrix, a plain loop stands in for the gradient's column."""
            parts, notes = set(walk(value)), dict[Expr, Expr]()
            loops = [e for e in walk(value) if e.op in p.LOOP_VARIABLES and e not in sink.over]
            for gradient in self.gradients:
                column = gradient.column
                for own in ({column.name: v} for v in loops if column and v.stop is column.stop):
                    if (part := substitute(gradient, own)) in parts:
                        note = history.load(gradient, sink.over, "grad_product")
                        notes[part] = substitute(note, own)
            return history.loads(_replaced(value, notes))

        later = list(mapped(tuple(later), from_notes))
        reverse.checks = [mapped(check, history.loads) for check in reverse.checks]
        for step in with_states_checked(back.builder, history.step):
            back.add(step)
        if later:
            back.add_stores(later, (), reverse)
        elif checks := tuple(back.checks_of(reverse, when)):
            back.add_sink(Stores(checks), when)


def _tensor_of(note: Expr) -> str:
    return root_name(note.args[0] if note.op is p.CONVERT else note)


def _replaced(root: Expr, values: Mapping[Expr, Expr]) -> Expr:
    """The outermost of them first."""

    @cache
    def visit(expr: Expr) -> Expr:
        return values.get(expr) or expr.with_args(map(visit, expr.args))

    return visit(root) if values else root
