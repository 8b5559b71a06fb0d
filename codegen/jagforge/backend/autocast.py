"""Finds the arguments that autocast could leave with dtypes that their op refuses."""

from __future__ import annotations

from dataclasses import dataclass

from ..dtypes import FLOATING
from ..ir.graph import Op, Spec
from ..ir.tensor import Tensor


@dataclass(frozen=True)
class Group:
    """Arguments that must have one dtype."""

    places: list[int]
    dtypes: list[str]  # the floating ones that it may be
    mutables: list[int]  # those of the places that must not be cast


def groups_by_op(spec: Spec) -> dict[str, list[Group]]:
    return {op.name: groups for op in spec.ops.values() if op.public and (groups := _groups(op))}


def _groups(op: Op) -> list[Group]:
    places = {arg.name: place for place, arg in enumerate(op.args)}
    tied: dict[str, list[Tensor]] = {}
    for tensor in op.tensor_args:
        if not tensor.dtype_source.is_list:  # or else each item has a dtype of its own
            tied.setdefault(tensor.dtype_source.name, []).append(tensor)
    found = []
    for tensors in tied.values():
        dtypes = [dtype.name for dtype in FLOATING if dtype in tensors[0].dtypes]
        can_differ = len(tensors) > 1 or tensors[0].is_list
        if dtypes and (can_differ or len(dtypes) < len(FLOATING)):
            own = [places[tensor.name] for tensor in tensors]
            found.append(Group(own, dtypes, [place for place in own if op.args[place].mutable]))
    return found
