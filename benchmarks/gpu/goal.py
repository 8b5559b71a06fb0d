"""What a workload of the GPU's tables is. On the emulator, all of them are tiny."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from jagforge.compile import backend

from ..row_workloads import Function

REHEARSAL = backend() == "cuda-emulated"
DEVICE = "cpu" if REHEARSAL else "cuda"

Arguments = tuple[Any, ...]
Mode = Literal["forward", "backward", "train"]  # to train is to run forward and backward


@dataclass(frozen=True)
class Peer:
    """`prepare` takes the op's arguments and is not timed. It gives the function that is.

    The op should reach `times` its speed. A peer computes what the op does, or else what
    `instead` does with the same arguments.
    """

    name: str
    prepare: Callable[..., Function]
    times: float = 0
    compiles: bool = False
    instead: Function | None = None


@dataclass(frozen=True)
class Goal:
    """`arguments`, `plain` and each `prepare` run with the GPU as torch's default device.

    `plain` is the op in PyTorch, and judges it in float32. `traffic` counts the bytes that must be
    read and written, from the arguments and the results. `flops` takes the op's arguments.
    """

    name: str
    op: str | Callable[[], Function]  # the name of a shipped op, or what makes a function
    mode: Mode
    arguments: Callable[[], Arguments]
    plain: Function
    exact: bool = False
    traffic: Callable[[Arguments, Any], int] | None = None
    flops: Callable[..., int] | None = None
    microseconds: float = 0
    of_copy: float = 0
    peers: Sequence[Peer] = ()


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def bytes_in(value: Any) -> int:
    return sum(tensor.nbytes for tensor in tensors_in(value))


def converted(value: Any, dtype: torch.dtype) -> Any:
    return tree_map_only(Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, value)


def compiled(function: Function) -> Function:
    """Dynamo forgets the earlier workloads, or they would count towards its limit of recompiles."""
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, dynamic=False, disable=REHEARSAL)
