"""Says why a step is not tiled, and where its scratch grows with the pairs of its rows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from ..ir import primitives as p
from ..ir.analysis import chained, variables
from ..ir.expr import Kind, walk
from ..ir.graph import Op
from ..ir.sinks import Store, stores_of
from ..ir.speculation import is_a_picked_tensor
from ..ir.step import Step
from ..ir.tensor import Role, Tensor
from ..ir.traverse import exprs_in
from .forms import bare, pair_loops, queries_in
from .terms import is_keyed_by


def obstacle(store: Store) -> str | None:
    """What keeps a store from being tiled, whatever its loops are."""
    if store.target.element_kind is not Kind.FLOAT:
        return "it writes no floats"
    if any(map(is_a_picked_tensor, walk(*exprs_in(store)))):
        return "it reads an item of a list, a part, a slice, or a choice between tensors"
    return None


def why_not_tiled(step: Step) -> str:
    """Of a step that computes on rows."""
    if step.device == "cuda":
        return "it stands in for tiles that only the CPU can run"
    stores = [bare(store) for store in stores_of(step)]
    for store in (own for own in stores if any(queries_in(own))):
        return obstacle(store) or "its products share no loop for their rows, or would repeat a sum"
    sums = (e for s in stores for e in walk(s.value) if e.op is p.REDUCE and e.value is p.SUM)
    axes = [[var for var in variables(e.args[0]) if var.name in e.args[0].reads] for e in sums]
    wide = [own for own in axes if len(own) > 2]
    if any(not any(is_keyed_by(a, b) for a in own for b in own) for own in wide):
        return "in each of its sums, some factor depends on all of the loops"
    if wide:
        return "no two of its outputs sum over the same rows"
    return "it has no product of two matrices"


def quadratic_scratch(op: Op, step: Step) -> Iterator[Tensor]:
    """The temporaries of a lowered op that the step fills with a number for each pair of rows."""
    paired = {store.target for store in stores_of(step) if _is_by_pair(store)}
    for tensor in (own for own in step.outputs if own.original.role is Role.TEMPORARY):
        if tensor in paired or not _squared(tensor) <= _stated_squares(op):
            yield tensor


def _is_by_pair(store: Store) -> bool:
    return any({outer.name, inner.name} <= store.place.reads for outer, inner in pair_loops(store))


def _squared(tensor: Tensor) -> set[object]:
    factors = Counter(own.plain for size in tensor.shape for own in chained(size, p.MUL))
    return {size for size, count in factors.items() if count > 1 and size.op is not p.CONST}


def _stated_squares(op: Op) -> set[object]:
    """A square matrix among the arguments or results makes others of that size no surprise."""
    stated = (tensor for tensor in op.tensors.values() if tensor.role is not Role.TEMPORARY)
    return {size for tensor in stated for size in _squared(tensor)}
