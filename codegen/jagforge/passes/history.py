"""Has a recurrence write down its states and products, so that later steps can read them."""

from __future__ import annotations

from dataclasses import replace

from ..ir import primitives as p
from ..ir.analysis import root_name
from ..ir.builder import Builder
from ..ir.expr import Expr, Kind, node, rewrite, substitute, walk
from ..ir.loops import extents_of
from ..ir.recurrences import Product, Products, states_in, value_of
from ..ir.sinks import Record, Recurrence
from ..ir.step import Step
from ..ir.tensor import Tensor
from ..ir.traverse import exprs_in
from .numbering import Preparation
from .temporaries import Kept, kept_at


class History:
    """It starts with the records that the step has. `step` has all that have been asked for."""

    def __init__(self, builder: Builder, step: Step) -> None:
        assert isinstance(step.sink, Recurrence)
        self.builder, self._step, self.sink = builder, step, step.sink
        self._records = [store for store in self.sink.stores if isinstance(store, Record)]
        self._sizes: dict[tuple[Expr, ...], dict[Expr, Expr]] = {}
        self.products: dict[Product, Expr] = {}  # with their loads, each after those within it
        self._with_products = Products(builder, self.sink, step.when).replacing(self._product)

    @property
    def step(self) -> Step:
        new = (record for record in self._records if record not in self.sink.items)
        return replace(self._step, sink=replace(self.sink, items=(*self.sink.items, *new)))

    def load(self, value: Expr, levels: tuple[Expr, ...], stem: str) -> Expr:
        """Of the value that each iteration of these loops has had."""
        for record in self._records:
            if record.levels == levels and value in (record.value, *_unconverted(record.value)):
                break
        else:
            own = self.kept(value, levels, stem).store
            self._records.append(record := Record(**vars(own)))
        stored = record.value.kind
        span = Kind.INT.limits if stored is Kind.INT else None
        load = node(p.LOAD, stored, record.target.ref, record.place, value=span)
        if value.kind is Kind.UINT:
            return node(p.REINTERPRET, value.kind, load)
        return p.convert(load, value.kind)

    def kept(self, value: Expr, levels: tuple[Expr, ...], stem: str) -> Kept:
        """A new temporary for the value. The caller sees to its store."""
        builder, when = self.builder, self._step.when
        if levels not in self._sizes and (sizes := extents_of(levels)) is not None:
            self._sizes[levels] = sizes
        elif levels not in self._sizes:
            number, count = Preparation(builder, self._step, when).numbered(levels)
            self._sizes[levels] = {p.pinned(number): count}
        if value.kind is Kind.UINT:
            value = node(p.REINTERPRET, Kind.INT, value)
        return kept_at(builder, value, levels, self._sizes[levels], when, stem, self._model())

    def _model(self) -> Tensor | None:
        """A tensor whose rows have the precision of the step's."""
        loads = (e for e in walk(*exprs_in(self.sink)) if e.op is p.LOAD and e.kind is Kind.REAL)
        rows = [self.builder.tensors[root_name(load)] for load in loads]
        rows += (store.target for store in self.sink.stores if store.place.column)
        sources = (tensor.dtype_source for tensor in rows if tensor.is_floating)
        models = (own.like.dtype_source if own.wide and own.like else own for own in sources)
        return next((t for t in models if t.always_there and not t.wide), None)

    def states(self, expr: Expr) -> Expr:
        """With loads in place of the states."""
        by_name = {state.name: state for state in self.sink.states}

        def rule(e: Expr) -> Expr:
            if e.op is not p.STATE:
                return e
            state = by_name[e.value]
            loops = self.sink.over[: len(e.args) - bool(state.column)]
            stem = state.name if loops == self.sink.over else f"final_{state.name}"
            load = self.load(value_of(state, loops), loops, stem)
            own = [*loops, *filter(None, [state.column])]
            return substitute(
                load, {a.name: b for a, b in zip(own, e.args, strict=True) if a is not b}
            )

        return rewrite(expr, rule)

    def loads(self, expr: Expr) -> Expr:
        """With loads in place of the states, and of each iteration's products of those."""
        return self.states(self._with_products(expr))

    def _product(self, product: Product) -> Expr | None:
        if not states_in(product.left) or self.sink.over[-1].name not in product.left.reads:
            return None
        if product not in self.products:
            self._with_products(product.left)
            self.products[product] = self.load(product.total, self.sink.over, "product")
        return self.products[product]


def _unconverted(stored: Expr) -> tuple[Expr, ...]:
    """A number is stored as a double or as an int64."""
    return stored.args if stored.op in (p.CONVERT, p.REINTERPRET) else ()
