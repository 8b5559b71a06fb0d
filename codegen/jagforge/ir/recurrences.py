"""The states of a `Recurrence`, and the products of matrices in its expressions.

A state is read through a `STATE` node, whose operands are the loops around the read and, for a row,
its column. Within the last loop it has the value before that iteration, and outside it the
final one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache

from . import primitives as p
from .analysis import can_speculate, is_dense, variables
from .builder import Builder
from .expr import Expr, Kind, node, substitute, walk
from .sinks import Recurrence, State


def reading(name: str, kind: Kind, loops: Iterable[Expr], column: Expr | None) -> Expr:
    return node(p.STATE, kind, *loops, *filter(None, [column]), value=name)


def value_of(state: State, loops: Iterable[Expr]) -> Expr:
    return reading(state.name, state.next.kind, loops, state.column)


def states_in(*roots: Expr) -> list[Expr]:
    return [e for e in walk(*roots) if e.op is p.STATE]


@dataclass(frozen=True)
class Product:
    """`total` is `left @ matrix`. `entry` loads the matrix at the row `var` and a column."""

    total: Expr
    left: Expr

    @property
    def var(self) -> Expr:
        return self.total.args[1]

    @property
    def entry(self) -> Expr:
        return self.total.args[0].args[1]

    @property
    def column(self) -> Expr:
        assert self.total.column is not None
        return self.total.column

    @property
    def inner_column(self) -> Expr:
        assert self.left.column is not None
        return self.left.column


def outer_index(total: Expr) -> Expr | None:
    """Of a sum that has the form of a product: what runs along its result. That is a column, or
    the variable of another product of which this one is part."""
    if total.op is not p.REDUCE or total.value is not p.SUM or total.kind is not Kind.REAL:
        return None
    term, var = total.args
    if term.op is not p.MUL or term.args[1].op is not p.LOAD or var.op is not p.INDEX:
        return None
    last = [index.stripped for index in p.indices_of(term.args[1].args[1])[-2:]]
    others = [index for index in last if index is not var and index.op in p.LOOP_VARIABLES]
    if len(others) != 1 or var not in last or not (is_dense(var) and is_dense(others[0])):
        return None
    reads = term.args[0].reads
    return others[0] if var.name in reads and others[0].name not in reads else None


def _always_evaluated(roots: Iterable[Expr]) -> set[Expr]:
    found, pending = set[Expr](), list(roots)
    while pending:
        if (expr := pending.pop()) not in found:
            found.add(expr)
            is_skipped = expr.op.binds and not (expr.bound[-1].column or outer_index(expr))
            pending += expr.operands[: 1 if expr.op.lazy else 2 if is_skipped else None]
    return found


class Products:
    """Finds the products that an iteration of some loops can compute ahead of their use."""

    def __init__(self, builder: Builder, sink: Recurrence, when: Expr) -> None:
        self._builder, self._loops = builder, set(sink.over)
        roots = [s.value for s in sink.stores if set(p.conjuncts(s.when)) <= {*p.conjuncts(when)}]
        roots += (part for state in sink.states for part in (state.first, state.next))
        self._sure = _always_evaluated(roots)

    def replacing(self, use: Callable[[Product], Expr | None]) -> Callable[[Expr], Expr]:
        """A rule. `use` gives the row that takes the place of a product, if any, and is asked about
        one before those within it."""

        @cache
        def visit(expr: Expr) -> Expr:
            if not expr.has_loop:
                return expr
            if (found := self._product(expr)) and (row := use(found[0])):
                return substitute(row, {found[0].column.name: found[1]})
            return expr.with_args(arg if arg in expr.bound else visit(arg) for arg in expr.args)

        return visit

    def _product(self, total: Expr) -> tuple[Product, Expr] | None:
        index = outer_index(total)
        if (
            index is None
            or index in self._loops
            or not {*variables(total)} <= {*self._loops, index}
        ):
            return None
        if not (total in self._sure or can_speculate(total)):
            return None
        whole = substitute(total, {index.name: self._builder.column(index.stop)})
        (term, var), is_sure = whole.args, total in self._sure
        left = substitute(term.args[0], {var.name: self._builder.column(var.stop)})
        self._sure |= _always_evaluated([left]) if is_sure else set()
        return Product(whole, left), index


def needed_states(sink: Recurrence, roots: Sequence[Expr]) -> tuple[State, ...]:
    names = {e.value for root in roots for e in states_in(*sink.sources_of(root))}
    return tuple(state for state in sink.states if state.name in names)
