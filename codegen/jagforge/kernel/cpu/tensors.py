"""Sorts a step's tensors by how the CPU's kernel reaches them."""

from __future__ import annotations

from collections.abc import Iterable

from ...dtypes import INT32, INT64
from ...ir import primitives as p
from ...ir.expr import Expr, Kind, walk
from .. import tree
from ..rows import Kernel, accesses_in, is_wide


class Tensors:
    """The kernel is compiled for each dtype that the tensors in `same` can have.

    Those in `wide` are then float32. Vectors are loaded straight from both kinds.
    """

    def __init__(self, kernel: Kernel) -> None:
        nodes, declared = list(walk(kernel.root)), kernel.op.tensors
        self.all = {e: declared[e.name] for e in nodes if e.op is p.NAME and e.kind is Kind.TENSOR}
        self.indices = [e for e, t in self.all.items() if set(t.dtypes) <= {INT32, INT64}]
        # One that is used in another way, as in a choice between two, keeps its general type.
        others = (e for e in nodes if e.op not in (p.LOAD, tree.STORE, p.GIVEN))
        general = {o.stripped for e in others if not e.op.transparent for o in e.operands}
        floats = (e for e, t in self.all.items() if t.element_kind is Kind.FLOAT)
        has_reals = any(e.kind is Kind.REAL for e in nodes)
        self.floats = [e for e in floats if has_reals and e not in general]
        self.rows = self.floats_of(e for e in accesses_in(kernel.root) if e.args[1].column)
        sources = {self.all[e].dtype_source for e in self.rows if not is_wide(self.all[e])}
        self.same = [e for e in self.floats if self.all[e].dtype_source in sources]
        self.wide = [e for e in self.floats if is_wide(self.all[e]) and e not in self.same]

    def floats_of(self, accesses: Iterable[Expr]) -> list[Expr]:
        found = {access.args[0].stripped for access in accesses}
        return [tensor for tensor in self.floats if tensor in found]

    def has_vectors(self, tensor: Expr) -> bool:
        return tensor.stripped in (*self.same, *self.wide)
