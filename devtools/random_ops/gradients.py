"""Holds derived gradients to finite differences of the interpreter."""

from __future__ import annotations

from random import Random

import torch

from jagforge.ir.graph import Op
from jagforge.testing.calls import tensors_in
from jagforge.testing.compare import Kernels
from jagforge.testing.gradients import Slopes

from .calls import attempts


def widest_floats(op: Op) -> dict[str, torch.dtype]:
    floats = {t.name: [d for d in t.dtypes if d.family == "float"] for t in op.tensor_args}
    widest = {name: max(own, key=lambda d: d.bits) for name, own in floats.items() if own}
    return {name: getattr(torch, dtype.name) for name, dtype in widest.items()}


def try_gradients(kernels: Kernels, op: Op, random: Random, sizes: dict[str, int]) -> int:
    """With all tensors and then with some frozen. Returns how many slopes agree."""
    for call in attempts(op, random, sizes, widest_floats(op)):
        floats = [t for t in tensors_in(call.expected) if t.is_floating_point() and t.numel()]
        if floats and all(tensor.isfinite().all() for tensor in floats):
            slopes, count = Slopes(op, call.arguments, random.getrandbits(32)), 0
            for share in (1, 0.6):
                wanted = [place for place in slopes.inputs if random.random() < share]
                upstream = [place for place in slopes.outputs if random.random() < share]
                if wanted and upstream:
                    call.refute(op, slopes.problem(kernels, wanted, upstream))
                    count += len(wanted)
            return count
    return 0
