"""The trials that only the emulator can make. Each raises `Mismatch`."""

from __future__ import annotations

import torch

from .. import emulator
from ..diagnostics import UserError
from ..ir.graph import Op
from .calls import Arguments, tensors_in
from .compare import Kernels, Mismatch, difference, left_changed, showing, verdict
from .large_calls import large_call
from .updates import with_copies

SHRINK = 30  # which leaves several blocks for the bags, and many for their elements


def on_any_grid(kernels: Kernels, op: Op, seed: int) -> None:
    """A call that is too large to interpret has the same bits on a large device and a tiny one."""
    try:
        with emulator.settings(seed=seed % (1 << 63), small_device=True):
            arguments, sizes = large_call(kernels, op, {}, SHRINK)
            expected = kernels.run(op, arguments)
    except UserError as refusal:
        if "the emulator found" in str(refusal):
            raise Mismatch(str(refusal)) from None
        return  # its checks leave no typical call
    with emulator.settings(seed=seed % (1 << 63)), showing(op.name, arguments):
        if problem := difference("the results", kernels.run(op, arguments), expected, rounds=False):
            raise Mismatch(f"on a large grid, with the sizes {sizes}, {problem}")


def late_failure(kernels: Kernels, op: Op, arguments: Arguments, seed: int) -> None:
    """In checked(), a call that returns before its failure is found gives zeros, and the error
    comes later. It changes no mutable argument."""
    numbers = (n for v in arguments.values() for n in (v if isinstance(v, list) else [v]))
    if any(isinstance(number, int) and number > 1 << 16 for number in numbers):
        return  # its results may have gigabytes to zero
    wanted, results, error = str(verdict(op, arguments)), [], "nothing"
    own = with_copies(op, arguments)
    with emulator.settings(seed=seed % (1 << 63), defer_errors=True):
        try:
            with kernels.package._errors.checked():
                results = kernels.run_in_place(op, own)[: len(op.results)]
        except RuntimeError as raised:
            error = str(raised)
    problem = (
        f"it raised: {error}\nnot: {wanted}"
        if error != wanted
        else left_changed(op, arguments, own)
    )
    if any(tensor.view(-1).view(torch.uint8).any() for tensor in tensors_in(results)):
        problem = "it failed, but its results are not zeros"
    if problem:
        with showing(op.name, arguments):
            raise Mismatch(problem)
