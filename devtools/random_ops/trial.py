"""All that is asked of one op on one back end."""

from __future__ import annotations

from contextlib import nullcontext
from random import Random

import torch

from jagforge import emulator
from jagforge.ir.graph import Op
from jagforge.testing.breakage import disguised
from jagforge.testing.compare import Kernels, Mismatch

from .calls import calls
from .draft import WIDTHS
from .fakes import try_fake
from .gradients import try_gradients
from .outcome import INTERPRETER, Outcome


def try_op(kernels: Kernels, op: Op, seed: int, backend: str) -> Outcome:
    random, outcome = Random(seed), Outcome(seed, derived=bool(op.gradients))
    for number, call in enumerate(calls(op, random, large=backend != INTERPRETER)):
        torch.set_num_threads(1 if backend == INTERPRETER else 1 + number % 4)
        varied = emulator.settings(seed=number, small_device=number % 2 == 1)
        try:
            with varied if backend == "cuda-emulated" else nullcontext():
                kernels.hold_to(op, disguised(call.arguments, random), call.expected)
        except Mismatch as mismatch:
            widths = (call.arguments.get(name) or 0 for name in WIDTHS)
            if "a row has at most 2^30 columns" in str(mismatch) and max(widths) > 1 << 30:
                continue  # the limit that docs/cuda.md states
            raise
        if backend == INTERPRETER and (call.busy or not call.valid or number < 2):
            try_fake(kernels, op, call, symbolic=call.busy and not outcome.busy)
        outcome.valid += call.valid
        outcome.broken += not call.valid
        outcome.busy |= call.busy
    wide = dict.fromkeys(WIDTHS, random.choice([17, 40]))
    if op.gradients:
        for sizes in ({}, {}) if backend == INTERPRETER else ({}, {}, wide):
            outcome.slopes += try_gradients(kernels, op, random, sizes)
    return outcome
