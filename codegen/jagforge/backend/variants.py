"""Chooses a step's compiled variants: the dtypes and flags that its inner loop is built for."""

from __future__ import annotations

from dataclasses import dataclass

from ..dtypes import DType
from ..ir import primitives as p
from ..ir.expr import walk
from ..ir.graph import Op
from ..ir.step import Step
from ..ir.tensor import Tensor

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
    if not any(case.values for case in compute.cases):
        return ()  # it only checks, and a test of the dtype costs little beside that
    varying = {param.name for param in compute.params if param is not step.group}
    touched: list[Tensor] = [
        op.tensors[read.args[0].stripped.name]
        for read in walk(*compute.exprs)
        if read.op in (p.LOAD, p.LOAD_BITS) and read.args[0].stripped.op is p.NAME
        if not read.reads.isdisjoint(varying)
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
