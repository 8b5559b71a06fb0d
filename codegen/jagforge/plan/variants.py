"""Chooses a step's compiled variants: the dtypes and flags that its inner loop is built for."""

from __future__ import annotations

from dataclasses import dataclass

from .. import expr as ex
from ..dtypes import DType
from ..model import Op, Step, Tensor

MAX_VARIANTS = 16  # past this, the remaining dtypes are told apart at run time


@dataclass(frozen=True)
class Axis:
    """An argument whose dtype, or with no `dtypes` whose truth, is a template parameter."""

    argument: str
    dtypes: tuple[DType, ...] = ()

    @property
    def choices(self) -> int:
        return len(self.dtypes) or 2


def axes(op: Op, step: Step) -> tuple[Axis, ...]:
    if "compute" not in step.functions:
        return ()
    compute = step.functions["compute"]
    if not any(branch.values for branch in compute.branches):
        return ()  # it only checks, and a test of the dtype costs little beside that
    varying = {param.value for param in compute.params if param is not step.group}
    touched: list[Tensor] = [
        op.tensors[read.args[0].value]
        for read in ex.walk(*compute.exprs)
        if read.op in ("load", "load_unsigned")
        and read.args[0].op == "name"
        and read.args[0].value in op.tensors
        and not read.names.isdisjoint(varying)
    ]
    names = frozenset().union(*(expr.names for expr in compute.exprs))
    wanted = [Axis(arg.name) for arg in op.args if arg.variant and arg.name in names]
    for source in (tensor.dtype_source for tensor in (*touched, *step.writes)):
        if len(source.dtypes) > 1 and not source.is_list:
            wanted.append(Axis(source.name, source.dtypes))
    chosen, count = [], 1
    for axis in dict.fromkeys(wanted):
        if count * axis.choices <= MAX_VARIANTS:
            chosen.append(axis)
            count *= axis.choices
    return tuple(chosen)
