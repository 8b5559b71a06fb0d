"""Makes it safe to write a mutable argument in place.

In the graph an `update` gives a new tensor, which `overwrites` the old one, so other passes need
know nothing of it. Three promises are left to keep:

    check_places        two iterations with one place are an error
    separate_updates    the step sees the old values
    updates_last        a call that fails changes nothing
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..diagnostics import Mistake
from ..ir import arithmetic as ar
from ..ir import groups, slices
from ..ir import primitives as p
from ..ir.access import length_of
from ..ir.algebra import sizes_at
from ..ir.analysis import implied, jointly, root_name
from ..ir.builder import Builder, rewrite_steps
from ..ir.common_steps import check_each
from ..ir.expr import Expr, walk
from ..ir.graph import Bind, Op, Statement, Total, reads
from ..ir.sinks import Distinct, MoveRuns, Require, Store, Stores, UserSink, stores_of, when_any
from ..ir.step import Step
from ..ir.traverse import exprs_in
from ..products.terms import products_in
from .grouping import row_of
from .numbering import Preparation
from .temporaries import kept_at


def updates_in(statement: Statement) -> list[Store]:
    return [store for store in stores_of(statement) if store.target.overwrites]


def check_places(op: Op) -> Op:
    return rewrite_steps(op, _with_checked_places) if op.mutables else op


def _with_checked_places(builder: Builder, step: Step) -> list[Step]:
    """Where no proof will do, it notes each iteration's place and groups those. The cost of that
    follows the iterations, however large the tensor is."""
    doubtful = (s for s in updates_in(step) if not _tells_apart(builder, s.levels, _indices(s)))
    for store in {(s.when, _row_of(s)[0].plain): s for s in reversed([*doubtful])}.values():
        assert isinstance(step.sink, Stores)
        own = Preparation(builder, step, jointly(step.when, store.when))
        (number, count), (row, rows) = own.numbered(store.levels), _row_of(store)
        # 0 stands for a number that no iteration has.
        places = own.temporary("places_", count)
        note = Store(places, store.levels, number, p.add(row, 1))
        stated = (item for item in step.sink.items if isinstance(item, Require))
        own.add("its places", replace(step, sink=Stores((*stated, note))))
        grouping = groups.grouping(builder, "", step.location, places, p.add(rows, 1), own.when)
        own.add("group its places", grouping)
        found = grouping.sink
        assert isinstance(found, Distinct)
        entry = p.index("entry_", count)  # past the groups, the values are zeros
        place = groups.entry(builder, found.values, entry)
        is_single = p.test(p.LE, length_of(groups.members(builder, found, entry)), p.ONE)
        what = "row" if store.place.column else "element"
        if store.place.column and store.place.op is slices.IN_PART:
            what = "the row at element"
        words = (f"two iterations update {what} ", p.sub(place, 1))
        holds = p.either(p.test(p.EQ, place, p.ZERO), is_single)
        check = ar.check(holds, *words, f" of {store.target.original.name}")
        own.add("no place comes twice", check_each("", step.location, (entry,), own.when, check))
    return [step]


def _indices(store: Store) -> Sequence[Expr]:
    place = store.place
    return slices.indices_in_part(place) if place.op is slices.IN_PART else store.indices


def _row_of(store: Store) -> tuple[Expr, Expr]:
    """A row of a part is known by its first element, and is -1 if it has none."""
    if store.place.op is not slices.IN_PART or not store.place.column:
        return row_of(store)
    has_elements = p.test(p.GT, store.place.column.stop, p.ZERO)
    return p.choice(has_elements, slices.start_of(store.place), p.const(-1)), store.target.numel


def _tells_apart(builder: Builder, levels: Sequence[Expr], indices: Sequence[Expr]) -> bool:
    """Whether the indices determine all loop variables, as `b, start[b] + position(i)` do, or as
    `t, r - first[t]` do for any `t`."""
    known: set[Expr] = set()
    stated = {index.plain for index in indices}

    def varies(value: Expr) -> bool:
        """Between two iterations that have one place."""
        if value in stated or value.reads.isdisjoint(v.name for v in levels if v not in known):
            return False
        return value.op.variable or bool(value.op.binds) or any(map(varies, value.operands))

    def determined_by(index: Expr) -> Expr | None:
        index = index.stripped
        if index.op not in (p.ADD, p.SUB, p.POSITION):
            return groups.counter_of(builder.program, index)
        varying = [arg for arg in index.args if varies(arg.plain)]
        return determined_by(varying[0]) if len(varying) == 1 else None

    for _ in levels:
        known = implied(levels, known.union(filter(None, map(determined_by, indices))))
    return known.issuperset(levels)


def separate_updates(op: Op) -> Op:
    """After `split_checks`. Updates get a step to themselves, whose iterations read nothing of the
    updated tensors but their own places. A kernel reads those before it stores."""
    return rewrite_steps(op, _separated) if op.mutables else op


def _separated(builder: Builder, step: Step) -> Iterator[Step]:
    if not (updates := updates_in(step)):
        yield step
        return
    places = {s.target.overwrites.name: s.place.plain for s in updates if s.target.overwrites}
    if any(not end.reads.isdisjoint(places) for var in updates[0].levels for end in var.args):
        hint = "copy it to a temporary in a step before, and loop over that"
        raise Mistake(step.location, "the range of a loop reads a tensor that it updates", hint)

    def needs_a_copy(value: Expr) -> bool:
        """A product is also kept, as only a step of its own runs in tiles."""
        used = (e for e in walk(value) if e.op in p.READS and root_name(e) in places)
        is_own = (e.op is p.LOAD and e.args[1].plain is places[root_name(e)] for e in used)
        return not all(is_own) or any(products_in(value))

    before = [store for store in stores_of(step) if store not in updates]
    numbering: list[Expr] = []

    def early(store: Store, value: Expr) -> Expr:
        if not needs_a_copy(value):
            return value
        if not numbering:
            numbering.extend(Preparation(builder, step, step.when).numbered(store.levels))
        sizes = {p.pinned(numbering[0]): numbering[1]}
        kept = kept_at(builder, value, store.levels, sizes, jointly(step.when, store.when))
        before.append(kept.store)
        return kept.load

    def staged(store: Store) -> Store:
        sizes, place = sizes_at(store.place, store.target.shape), store.place
        if needs_a_copy(place) and place.op is slices.IN_PART:
            hint = "write its indices to a temporary, in a step before"
            raise Mistake(step.location, "a place in a part reads a tensor that it updates", hint)
        if needs_a_copy(place):
            pairs = zip(p.indices_of(place), sizes, strict=True)
            own = (p.checked_below(early(store, i), n) if needs_a_copy(i) else i for i, n in pairs)
            place = p.at(own, sizes)
        return replace(store, place=place, value=early(store, store.value))

    updates = [*map(staged, updates)]
    if before:
        yield replace(step, sink=Stores(tuple(before)), when=when_any(step, before))
    yield replace(step, sink=Stores(tuple(updates)))


def updates_last(op: Op) -> Op:
    """Moves all that needs no updated value in front of the first update."""
    first, later, updated = list[Statement](), list[Statement](), set[str]()
    for statement in op.program:
        if not updates_in(statement) and reads(statement).isdisjoint(updated):
            first.append(statement)
            continue
        if isinstance(statement, Step):
            _refuse_if_it_can_fail(statement, later)
            updated.update(tensor.ref.name for tensor in statement.outputs)
            updated.update(name.name for name in filter(None, [statement.sink.defines]))
        elif isinstance(statement, Bind | Total):
            updated.add(statement.name)
        later.append(statement)
    return replace(op, program=(*first, *later))


def _refuse_if_it_can_fail(step: Step, earlier: Sequence[Statement]) -> None:
    pads = isinstance(step.sink, MoveRuns) and step.sink.fill is not None
    if pads or isinstance(step.sink, UserSink) or any(e.can_fail for e in exprs_in(step)):
        line = next(s for s in earlier if isinstance(s, Step)).location.line
        text = f"this step may fail on what line {line} has updated, when that cannot be undone"
        hint = "write the new values to a temporary, as new[position(r)]; use that, and update last"
        raise Mistake(step.location, text, hint)
