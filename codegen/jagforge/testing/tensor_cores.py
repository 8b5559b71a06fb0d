"""Holds the products of 16-bit floats to the same op in wide floats, on a call that fills tiles.

The interpreter's calls are too small to need a second tile, or an operand that is copied in stages.
"""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from ..diagnostics import UserError
from ..ir.dependence import left_out
from ..ir.graph import Op
from .calls import Arguments, changed, tensors_in
from .compare import Kernels, Mismatch
from .gradients import trained
from .large_calls import ROWS, large_call

_ROWS = 149  # two bags, each of more than one tile, and with a part of a block at its end
_ROUNDINGS = 8  # what a result may be off by, as times the effect of one rounding of the arguments


def narrowed(op: Op, arguments: Arguments, dtype: torch.dtype) -> Arguments:
    """With each floating tensor in that dtype, if it may have it."""

    def rounded(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    allowed = (
        t.name for t in op.tensor_args if any(getattr(torch, d.name) is dtype for d in t.dtypes)
    )
    return arguments | {name: changed(arguments[name], rounded) for name in allowed}


def in_tiles(kernels: Kernels, op: Op, dtype: torch.dtype) -> None:
    """The results and the gradients, each by its norm."""
    names = ({own.name for own in tensor.dtypes} for tensor in op.tensor_args)
    narrow = [own for own in names if str(dtype).removeprefix("torch.") in own]
    if not narrow or not all("float32" in own for own in narrow):
        return
    try:
        arguments, sizes = large_call(kernels, op, {}, ROWS // _ROWS)
    except UserError as refusal:
        if "the emulator found" in str(refusal):
            raise Mismatch(str(refusal)) from None
        return  # its checks leave no typical call
    generator, eps = torch.Generator().manual_seed(0), torch.finfo(dtype).eps

    def widened(jolt: float, tensor: Tensor) -> Tensor:
        shifts = (torch.rand(tensor.shape, generator=generator) - 0.5).to(tensor.device) * jolt
        return tensor * (1 + shifts) if tensor.dtype is dtype else tensor

    arguments = narrowed(op, arguments, dtype)
    ours = _trained(kernels, op, arguments)
    exact, jolted = (
        _trained(kernels, op, changed(arguments, partial(widened, jolt))) for jolt in (0, eps)
    )
    for name, wide in exact.items():
        is_safe = wide.abs() < torch.finfo(dtype).max / 2
        error, moved = ((own[name] - wide)[is_safe].norm() for own in (ours, jolted))
        size = wide[is_safe].norm() + torch.finfo(dtype).tiny * wide.numel() ** 0.5
        if not error <= _ROUNDINGS * moved.nan_to_num(torch.inf) + 2 * eps * size:
            raise Mismatch(
                f"with the sizes {sizes}, {name} is off by {error / size:.2%} of its norm in "
                f"{dtype}, where rounding the arguments moves it by {moved / size:.2%}"
            )


def _trained(kernels: Kernels, op: Op, arguments: Arguments) -> dict[str, Tensor]:
    """Its floating results, and the gradients that it has."""
    arguments = changed(arguments, Tensor.detach)
    wanted = set(trained(op) if op.gradients else ()) - {name for name, _ in left_out(op)}
    leaves = _floats({f"the gradient of {name}": arguments[name] for name in sorted(wanted)})
    for leaf in leaves.values():
        leaf.requires_grad_()
    found = _floats(dict(zip(op.outcomes, kernels.run(op, arguments), strict=True)))
    if roots := [result for result in found.values() if result.requires_grad]:
        generator = torch.Generator().manual_seed(0)
        steps = (torch.randint(-64, 64, own.shape, generator=generator).to(own) for own in roots)
        with kernels.checked():
            gradients = torch.autograd.grad(
                roots, [*leaves.values()], [own / 64 for own in steps], materialize_grads=True
            )
        found |= zip(leaves, gradients, strict=True)
    return {name: tensor.detach().double() for name, tensor in found.items()}


def _floats(values: Arguments) -> dict[str, Tensor]:
    return {
        f"{name}[{at}]" if isinstance(value, list) else name: tensor
        for name, value in values.items()
        for at, tensor in enumerate(tensors_in(value))
        if tensor.is_floating_point()
    }
