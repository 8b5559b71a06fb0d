"""Finds the gradients that are copies of an upstream one, so that no copy need be made.

In `out = x + f(y)`, the gradient of `x` is that of `out`, and autograd can be handed that tensor.
"""

from __future__ import annotations

from collections.abc import Mapping

from ..ir import primitives as p
from ..ir.algebra import all_same
from ..ir.analysis import root_name
from ..ir.graph import Statement
from ..ir.loops import covers
from ..ir.sinks import Store, stores_of
from ..ir.step import Step
from ..ir.tensor import Tensor


def without_copy(
    adjoint: list[Statement], share: Tensor, upstream: Mapping[str, Tensor]
) -> str | None:
    """Takes the copy out of `adjoint`, if the share is one. Returns whose gradient it copied."""
    for at, step in enumerate(adjoint):
        stores = stores_of(step)
        own = [store for store in stores if store.target.name == share.name]
        if len(own) != 1 or len(stores) == 1:
            continue
        for result, gradient in upstream.items():
            if isinstance(step, Step) and _copies(own[0], gradient):
                adjoint[at] = step.without([own[0].target])
                return result
    return None


def _copies(store: Store, source: Tensor) -> bool:
    target, value = store.target, store.value.stripped
    return (
        value.op is p.LOAD
        and root_name(value) == source.name
        and value.args[1].plain is store.place.plain
        and store.condition is p.TRUE
        and not source.optional
        and source.dtype_source.name == target.dtype_source.name
        and all_same(source.extents, target.extents)
        and covers(store.indices, target.shape)
        and set(store.levels) <= set(store.indices)
    )
