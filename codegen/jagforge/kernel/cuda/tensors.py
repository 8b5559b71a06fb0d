"""Sorts a step's tensors by how CUDA's kernels reach them: see cuda/rows/formats.cuh."""

from __future__ import annotations

from collections.abc import Iterable

from ...ir import primitives as p
from ...ir.expr import Expr, Kind
from ...ir.precision import root_names
from ...ir.slices import SLICE
from ...ir.tensor import Tensor
from ..rows import Kernel, accesses_in, is_wide


def whole_row(position: Expr, column: Expr, width: Expr) -> Expr | None:
    """Where the row starts, if the position runs along all of one. Only such a row is aligned, and
    a slice if the host finds it so."""
    if position.op is SLICE:
        return position.args[0]
    *others, last = p.indices_of(position)
    if last.stripped is not column or any(index.column for index in others):
        return None
    if not others:
        return p.ZERO
    row = position.with_args(position.args[:-2]) if others[1:] else others[0]
    return p.mul(row, width) if position.args[-2] is width else None


class Tensors:
    """A format of the kernel is for one dtype of the rows in `own`. Those in `wide` are float32."""

    def __init__(self, kernel: Kernel) -> None:
        self._op = kernel.op
        self.accesses = accesses_in(kernel.root)
        self.along_rows = [e for e in self.accesses if e.args[1].column]
        whole = (e for e in self.along_rows if _is_whole_row(e.args[1]))
        rows = [t for t in self.named(e.args[0] for e in whole) if t.element_kind is Kind.FLOAT]
        self.own = [tensor for tensor in rows if not is_wide(tensor)]
        self.wide = [tensor for tensor in rows if is_wide(tensor)]

    def named(self, handles: Iterable[Expr]) -> list[Tensor]:
        """The tensors and lists that some expressions may stand for, or be items of."""
        names = dict.fromkeys(name for handle in handles for name in root_names(handle))
        return [self._op.tensors[name] for name in names]

    def row_accessor(self, handle: Expr) -> str | None:
        tensors = self.named([handle])
        if not all(tensor in (*self.own, *self.wide) for tensor in tensors):
            return None
        return "Format::Wide" if all(map(is_wide, tensors)) else "Format::Own"

    def has_own_dtype(self, handle: Expr) -> bool:
        """Whether it is sure to have the dtype of the rows, which its loads then need not test."""
        sources = {tensor.dtype_source for tensor in self.own if not tensor.optional}
        return handle.stripped.op is p.NAME and self.named([handle])[0].dtype_source in sources


def _is_whole_row(position: Expr) -> bool:
    assert position.column
    return whole_row(position, position.column, position.column.stop) is not None
