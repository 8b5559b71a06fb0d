"""Gives the commonest sums at any places to a tuned kernel, on the CPU.

    for i: table[ids[i]] += w[i] * x[b]

notes `ids[i]`, `w[i]` and `b`, as for any grouping. That is all there is to know of such a term, so
the sink `AddRows` can take it from there, with no work for the rows that get nothing. The steps
that group the terms stay in the program, for other devices and for float64.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ..ir import primitives as p
from ..ir.algebra import same
from ..ir.builder import Builder
from ..ir.expr import FLOATS, Expr
from ..ir.graph import Op
from ..ir.precision import precision_of
from ..ir.sinks import AddRows, RowTerms, Store, when_any
from ..ir.step import ON_CPU, Step
from ..ir.tensor import Tensor
from .grouping import Grouping


def sum_terms(op: Op, builder: Builder, step: Step, groupings: Sequence[Grouping]) -> None:
    """Adds the steps that turn the notes of the groupings into their sums."""
    program, stores, sums = builder.program, list[Store](), list[RowTerms]()
    in_double = precision_of(op).in_double(step) if groupings else p.TRUE
    tuned = p.both(ON_CPU, p.negation(in_double))
    for grouping in groupings:
        first = len(program)
        grouping.finish()
        own = [terms for store in grouping.adds if (terms := _as_terms(grouping, store))]
        if in_double is p.TRUE or step.device == "cuda" or len(own) < len(grouping.adds):
            continue
        stores += grouping.adds
        sums += own
        for at, general in enumerate(program[first:], first):
            assert isinstance(general, Step)
            program[at] = replace(general, when=p.both(general.when, p.negation(tuned)))
    if sums:
        title, when = f"{step.title}: add its terms", p.both(when_any(step, stores), tuned)
        program.append(Step(title, step.location, AddRows(tuple(sums)), when=when))


def _as_terms(grouping: Grouping, store: Store) -> RowTerms | None:
    """If each term is a row of a matrix with the target's dtype, perhaps times a noted number."""
    row, weights = store.value.stripped, None
    if row.op is p.MUL:
        number, row = sorted(row.args, key=lambda factor: bool(factor.column))
        if number.kind not in FLOATS or not (weights := _note_of(grouping, number)):
            return None
    row, column = row.stripped, store.place.column
    if not column or row.op is not p.LOAD or row.args[0].stripped.op is not p.NAME:
        return None
    source, place = grouping.builder.tensors[row.args[0].stripped.name], row.args[1]
    if place.op is not p.AT or len(place.args) != 3 or place.args[2].stripped is not column:
        return None
    picks, model = _note_of(grouping, place.args[0]), source.dtype_source
    alike = model.name == store.target.dtype_source.name and model.always_there and not model.wide
    if not (picks and alike and same(place.args[1], column.stop)) or store.target.each:
        return None
    return RowTerms(store.target, source, column.stop, grouping.keys, picks, weights)


def _note_of(grouping: Grouping, number: Expr) -> Tensor | None:
    return grouping.noted.get(number) or grouping.noted.get(number.stripped)
