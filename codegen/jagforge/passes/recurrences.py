"""Leaves in a recurrence only what must run in order, in the form that its kernels take."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from .. import dtypes
from ..diagnostics import Mistake
from ..ir import primitives as p
from ..ir.access import View
from ..ir.analysis import is_dense, jointly, root_name, untested, variables
from ..ir.builder import Builder, rewrite_steps
from ..ir.expr import Expr, Kind, node, rewriter, walk
from ..ir.graph import Op, reads
from ..ir.recurrences import Product, Products, needed_states, outer_index, states_in
from ..ir.simplify import simplifier
from ..ir.sinks import Recurrence, Store, Stores
from ..ir.speculation import is_a_picked_tensor, speculable
from ..ir.step import Step
from ..ir.tensor import Role, Tensor
from ..ir.traverse import exprs_in, mapped
from .checks import as_checked
from .history import History
from .numbering import Preparation


def _has_any(op: Op) -> bool:
    return any(isinstance(step.sink, Recurrence) for step in op.steps)


def hoist_products(op: Op) -> Op:
    """Products that read no state, such as `x[i] @ w`, are made for all iterations at once. That
    comes before `derive`, so their gradients are whole matmuls too."""
    return rewrite_steps(op, _with_hoisted_products) if _has_any(op) else op


def _with_hoisted_products(builder: Builder, step: Step) -> Iterator[Step]:
    if not isinstance(step.sink, Recurrence):
        yield step
        return
    sink = mapped(step.sink, simplifier())
    history, found = History(builder, replace(step, sink=sink)), dict[Expr, Expr]()
    stores: list[Store] = []

    def use(product: Product) -> Expr | None:
        total = product.total
        if states_in(total) or untested(total):
            return None
        if total not in found:
            levels = tuple(var for var in sink.over if var in variables(total))
            kept = history.kept(total, levels, "product")
            found[total] = kept.load
            stores.append(kept.store)
        return found[total]

    sink = mapped(sink, Products(builder, sink, step.when).replacing(use))
    if stores:
        yield replace(step, title=f"{step.title}: its products", sink=Stores(tuple(stores)))
    yield replace(step, sink=sink)


def check_states(op: Op) -> Op:
    return rewrite_steps(op, with_states_checked) if _has_any(op) else op


def with_states_checked(builder: Builder, step: Step) -> list[Step]:
    """A check that reads a state cannot run before the step. So the step is made safe for any
    values, and a later one checks the states that it has had. Up to the first failure those are
    the true ones."""
    if not isinstance(step.sink, Recurrence):
        return [step]
    sink = mapped(step.sink, simplifier())
    if not states_in(sink.checks.check):
        return [step]
    nodes = list(walk(*exprs_in(sink)))
    if any(map(is_a_picked_tensor, nodes)) or any(
        e.can_fail and states_in(*var.args) for e in nodes for var in e.bound
    ):
        text = "a check depends on a state, beside a list of tensors or a range that does too"
        raise Mistake(step.location, text, "write the state out, and use it in a later step")
    unguarded = rewriter(as_checked)

    def safe(value: Expr) -> Expr:
        free = {unguarded(var): var for var in sink.over}
        return rewriter(lambda e: free.get(e, e))(speculable(unguarded(value), builder.tensors))

    states = tuple(replace(s, first=safe(s.first), next=safe(s.next)) for s in sink.states)
    stores = tuple(replace(store, value=safe(store.value)) for store in sink.stores)
    history = History(builder, replace(step, sink=replace(sink, states=states, items=stores)))
    checks = Stores((replace(sink.checks, check=history.states(sink.checks.check)),))
    return [history.step, replace(step, title=f"{step.title}: its states", sink=checks)]


def prepare_recurrences(op: Op) -> Op:
    """After `split_checks`."""
    return rewrite_steps(op, partial(_prepared, op)) if _has_any(op) else op


def _prepared(op: Op, builder: Builder, step: Step) -> Iterator[Step]:
    if not isinstance(sink := step.sink, Recurrence):
        yield step
        return
    read = frozenset().union(*(reads(other) for other in op.program if other is not step))
    unread = [t for t in sink.outputs if t.role is Role.TEMPORARY and t.name not in read]
    stores = tuple(store for store in sink.stores if store.target not in unread)
    states = needed_states(sink, [store.value for store in stores])
    sink = _with_plain_matrices(builder, step, replace(sink, items=stores, states=states))
    if not all(map(is_dense, sink.outer)):
        sink = replace(sink, listing=_listed(Preparation(builder, step, step.when), sink.outer))
    if stores:
        yield replace(step, sink=sink)


def _listed(own: Preparation, outer: tuple[Expr, ...]) -> tuple[Tensor, ...]:
    number, count = own.numbered(outer)
    stems = ("is_iteration_", *(f"{var.name}_of_" for var in outer))
    tensors = tuple(own.temporary(stem, count) for stem in stems)
    pairs = zip(tensors, (p.ONE, *outer), strict=True)
    own.stores("list its outer iterations", *(Store(t, outer, number, v) for t, v in pairs))
    return tensors


def _with_plain_matrices(builder: Builder, step: Step, sink: Recurrence) -> Recurrence:
    """Each iteration reads a whole matrix. So one that is transposed is copied the other way round,
    and one that all share is copied in the precision of the rows."""
    copies: dict[tuple[Tensor, bool], Tensor] = {}
    entries: dict[Expr, Expr] = {}

    def copy_of(tensor: Tensor, transposes: bool) -> Tensor:
        sizes = tensor.while_written(step.when).shape
        shape = (*sizes[:-2], *sizes[:-3:-1]) if transposes else sizes
        name, when = builder.unused(f"{tensor.name}_copy_"), jointly(step.when, tensor.present)
        source = tensor.dtype_source
        like = source.like if source.wide and source.like else source
        copy = Tensor(name, dtypes.WIDE, shape, Role.TEMPORARY, when, like=like, wide=True)
        builder.tensors[name] = copy
        levels = tuple(p.index(builder.unused("row_"), size) for size in shape[:-1])
        indices = (*levels, builder.column(shape[-1]))
        theirs = (*indices[:-2], *indices[:-3:-1]) if transposes else indices
        value = node(p.LOAD, Kind.REAL, View.generic(tensor).expr, p.at(theirs, sizes))
        store = Store(copy, levels, p.at(indices, shape), value)
        Preparation(builder, step, when).stores(f"a copy of {tensor.name}", store)
        return copy

    for total in walk(*exprs_in(sink)):
        if not outer_index(total):
            continue
        (term, var), entry = total.args, total.args[0].args[1]
        tensor, (*leading, a, b) = builder.tensors[root_name(entry)], p.indices_of(entry.args[1])
        transposes = b.stripped is var
        is_shared = not variables(*leading) and states_in(term.args[0])
        is_plain = entry.args[0].stripped.op is p.NAME and tensor.element_kind is Kind.FLOAT
        if is_plain and len(leading) + 2 == len(tensor.shape) and (transposes or is_shared):
            if (tensor, transposes) not in copies:
                copies[tensor, transposes] = copy_of(tensor, transposes)
            copy = copies[tensor, transposes]
            place = p.at([*leading, *((b, a) if transposes else (a, b))], copy.shape)
            handle = p.checked(copy.ref, tensor.present) if untested(entry) else copy.ref
            entries[entry] = node(p.LOAD, Kind.REAL, handle, place)
    return mapped(sink, rewriter(lambda e: entries.get(e, e)))
