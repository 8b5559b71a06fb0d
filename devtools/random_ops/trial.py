"""All that is asked of one op on one back end."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from random import Random

import torch

from jagforge import emulator
from jagforge.ir.graph import Op, Spec
from jagforge.testing.breakage import disguised
from jagforge.testing.compare import Kernels, Mismatch

from .calls import calls
from .draft import WIDTHS
from .fakes import try_fake
from .gradients import try_gradients
from .outcome import INTERPRETER, Outcome
from .products import FIRST_SEED
from .products.tiles import SMALL_CALL, tile_calls, try_tile_gradients


def _varied(backend: str, number: int) -> AbstractContextManager[object]:
    """Calls take turns with the number of threads, and with the emulator's settings."""
    torch.set_num_threads(1 if backend == INTERPRETER else 1 + number % 4)
    if backend == "cuda-emulated":
        return emulator.settings(seed=number, small_device=number % 2 == 1)
    return nullcontext()


def try_op(kernels: Kernels, op: Op, seed: int, backend: str) -> Outcome:
    random, outcome = Random(seed), Outcome(seed, derived=bool(op.gradients))
    large = backend != INTERPRETER and seed < FIRST_SEED  # a product gets `try_tiles` instead
    for number, call in enumerate(calls(op, random, large)):
        try:
            with _varied(backend, number):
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
    small = SMALL_CALL if seed >= FIRST_SEED else {}
    if op.gradients:
        for sizes in ({}, small, wide) if large else ({}, small):
            outcome.slopes += try_gradients(kernels, op, random, sizes)
    return outcome


def try_tiles(kernels: Kernels, spec: Spec, op: Op, backend: str, outcome: Outcome) -> None:
    """The larger calls of a product, which are counted in the `outcome` of its other calls."""
    random = Random(outcome.seed)
    for number, call in enumerate(tile_calls(op, random)):
        with _varied(backend, number):
            kernels.hold_to(op, disguised(call.arguments, random), call.expected)
            outcome.slopes += try_tile_gradients(kernels, spec, op, call, random)
        outcome.valid += 1
