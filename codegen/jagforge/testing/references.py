"""Calls an op's `reference`, which may update its arguments, and may not know of the key."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from ..ir.graph import KEY, Op
from .calls import Arguments
from .updates import final_values, with_copies

Function = Callable[..., Any]


def takes_key(reference: Function) -> bool:
    return KEY in inspect.signature(reference).parameters


def accepting_key(op: Op, reference: Function) -> Function:
    """The reference as a function of all the op's arguments."""

    def without_key(key_: object = None, **arguments: Any) -> Any:
        return reference(**arguments)

    return without_key if KEY in op.tensors and not takes_key(reference) else reference


def outcomes_of(op: Op, reference: Function, arguments: Arguments) -> list[Any]:
    """What it returns, and what it leaves in copies of the mutable arguments."""
    own = with_copies(op, arguments)
    returned = reference(**own)
    return [returned if op.results else None, *final_values(op, own)]
