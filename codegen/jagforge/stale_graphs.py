"""Keeps a backward pass from running ops that were edited after its forward.

Autograd's own nodes never call our ops. Those that can are Python's: our functions, compiled
graphs, checkpoints, and a user's own. So the nodes of that kind that exist when a file is loaded
again are noted, and the new kernels refuse a call that comes from one of them.
"""

from __future__ import annotations

import gc
from collections.abc import Iterable
from functools import partial
from types import ModuleType
from typing import Any
from weakref import WeakSet

import torch

_BELOW = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)


def refuse_earlier_graphs(package: ModuleType, ops: Iterable[str]) -> None:
    """For a package that has just taken the place of another."""
    kind = torch.autograd.function.BackwardCFunction
    nodes = WeakSet(found for found in gc.get_objects() if issubclass(type(found), kind))
    for name in ops if nodes else ():
        # Unlike the autograd keys, this one is met by every call that runs a kernel.
        guard = partial(_guard, nodes, getattr(package._ops, name).default)
        package._support._library.impl(name, guard, "BackendSelect", with_keyset=True)


def _guard(nodes: WeakSet[Any], op: Any, keyset: Any, *args: Any) -> Any:
    if nodes and torch._C._current_autograd_node() in nodes:
        raise RuntimeError(
            f"{op.name()}: its file was edited and loaded again after the forward pass of this "
            "graph, so the gradient would be that of other code; run the forward pass again"
        )
    return op.redispatch(keyset & _BELOW, *args)
