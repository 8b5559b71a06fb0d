"""Chooses the few ops on which the costly checks run: other compilers, targets and sanitizers."""

from __future__ import annotations

import os

from jagforge.ir import primitives as p
from jagforge.ir.expr import walk
from jagforge.ir.graph import Op, Spec
from jagforge.passes import lowered
from jagforge.selection import only

ALL_OPS = "JAGFORGE_TEST_ALL_OPS"


def kernels_of(op: Op) -> set[str]:
    """What a cover must hold at least once."""
    steps = lowered(op).steps
    searches = any(e.op is p.SEARCH for step in steps for e in walk(*step.body))
    return {step.sink.schedule for step in steps} | ({"searcher"} if searches else set())


def cover(spec: Spec) -> Spec:
    """Few ops that between them use every kernel, and the ops that their gradients call.

    Each round takes the op that adds most kernels; of equals, the one with the fewest steps.
    """
    if os.environ.get(ALL_OPS):
        return spec
    kernels = {op.name: kernels_of(op) for op in spec.ops.values()}
    missing, chosen = set().union(*kernels.values()), []
    while missing:
        best = max(kernels, key=lambda n: (len(kernels[n] & missing), -len(spec.ops[n].steps)))
        chosen.append(best)
        missing.difference_update(*(kernels[name] for name in only(spec, [best]).ops))
    return only(spec, chosen)
