"""Builds reads of tensors and lists, with their bounds checks and the words for a failed one."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import reduce

from .. import expr as ex
from ..expr import Expr, Kind
from ..model import Contents, Tensor
from . import arithmetic as ar
from .arithmetic import Piece
from .scope import Draft

_KINDS = {"bool": Kind.BOOL, "int": Kind.INT, "float": Kind.FLOAT}


def size_of(op: str, *args: Expr, value: object = None) -> Expr:
    return ex.node(op, Kind.INT, *args, value=value, span=ex.NON_NEGATIVE)


def element_count(tensor: Tensor) -> Expr:
    """Of a tensor that exists, so the product cannot overflow."""
    return reduce(lambda a, b: size_of("mul", a, b), tensor.shape)


def is_given(value: Expr) -> Expr:
    return ex.node("given", Kind.BOOL, value)


def presence(tensor: Tensor) -> Expr:
    return is_given(tensor.whole) if tensor.optional else ex.TRUE


def element_kind(tensor: Tensor) -> Kind | None:
    """What its elements are in an expression, if all of its dtypes agree on that."""
    families = {dtype.family for dtype in tensor.dtypes}
    return _KINDS.get(families.pop()) if len(families) == 1 else None


@dataclass(frozen=True)
class View:
    """A tensor, or one item or part of it."""

    expr: Expr
    tensor: Tensor
    index: Expr | None = None

    @classmethod
    def of(cls, op: Draft, value: Expr) -> View:
        core = value.core
        if core.op == "item":
            return cls(value, op.tensors[core.args[0].core.value], core.args[1])
        return cls(value, op.tensors[core.value])

    @classmethod
    def generic(cls, tensor: Tensor) -> View:
        """The tensor, or the item of its own loop variable."""
        if tensor.each is None:
            return cls(tensor.ref, tensor)
        var = tensor.each.var
        return cls(ex.node("item", Kind.TENSOR, tensor.ref, var), tensor, var)

    def here(self, value: Expr) -> Expr:
        """An expression from the tensor's declaration, for this item."""
        if self.tensor.each is None or self.index is None:
            return value
        return ex.substitute(value, {self.tensor.each.name: self.index})

    @property
    def shape(self) -> tuple[Expr, ...]:
        return tuple(map(self.here, self.tensor.shape))

    def merged(self, sizes: int) -> View:
        """With its first `sizes` sizes read as one."""
        if sizes == 1:
            return self
        head = element_count(replace(self.tensor, shape=self.tensor.shape[:sizes]))
        shape = (head, *self.tensor.shape[sizes:])
        return replace(self, tensor=replace(self.tensor, shape=shape, spread=None, unit="rows"))

    @property
    def label(self) -> tuple[Piece, ...]:
        if self.index is None:
            return (self.tensor.name,)
        if self.tensor.packed:
            return ("part ", self.index, f" of {self.tensor.name}")
        return (f"{self.tensor.name}[", self.index, "]")

    def element_label(self, position: Expr) -> tuple[Piece, ...]:
        if self.tensor.packed and self.index is not None:
            flat = size_of("origin", self.tensor.ref, self.index, position)
            return (f"{self.tensor.name}[", flat, "]")
        return (*self.label, "[", position, "]")

    def extent_reason(self, dim: int = 0) -> tuple[Piece, ...]:
        unit = self.tensor.unit if dim == 0 else f"entries in dimension {dim}"
        return (*self.label, " has ", self.shape[dim], f" {unit}")


def label(op: Draft, value: Expr, text: str) -> tuple[Piece, ...]:
    """How a message names a value: as the element that it was read from, if it is one."""
    core = value.core
    while core.op == "convert":
        core = core.args[0].core
    if core.op == "load" and core.args[0].kind is Kind.TENSOR:
        return View.of(op, core.args[0]).element_label(core.args[1])
    return (core.value if core.op == "name" else f"'{text}'",)


def index_into(op: Draft, index: Expr, text: str, size: Expr, *reason: Piece) -> Expr:
    return ar.as_index(index, size, *label(op, index, text), " is ", index, ", but ", *reason)


def item(op: Draft, tensors: Expr, index: Expr, text: str) -> Expr:
    tensor = op.tensors[tensors.core.value]
    assert tensor.each is not None
    count, unit = tensor.each.count, " parts" if tensor.packed else " tensors"
    inside = index_into(op, index, text, count, f"{tensor.name} has ", count, unit)
    return ex.node("item", Kind.TENSOR, tensors, inside)


def list_entry(op: Draft, values: Expr, index: Expr, text: str) -> Expr:
    name = values.core.value
    count = op.list_lengths[name]
    inside = index_into(op, index, text, count, f"{name} has ", count, " entries")
    return ex.node("load", Kind.INT, values, inside, span=(values.low, values.high))


def element(op: Draft, view: View, indices: list[tuple[Expr, str]]) -> Expr:
    position = ex.ZERO
    for dim, ((index, text), size) in enumerate(zip(indices, view.shape, strict=True)):
        inside = index_into(op, index, text, size, *view.extent_reason(dim))
        position = size_of("add", size_of("mul", position, size), inside) if dim else inside
    return load(op, view, position)


def load(op: Draft, view: View, position: Expr) -> Expr:
    """Read at a position that is known to be inside."""
    kind = element_kind(view.tensor)
    assert kind is not None
    if kind is not Kind.INT:
        return ex.node("load", kind, view.expr, position)
    known = op.contents.get(view.tensor.name, Contents())
    low = max(known.low, min(dtype.limits[0] for dtype in view.tensor.dtypes))
    high = max(low, *(dtype.limits[1] for dtype in view.tensor.dtypes))
    value = ex.node("load", kind, view.expr, position, span=(low, high), below=known.below)
    if known.bound is None:
        return value
    reason = (view.here(p) if isinstance(p, Expr) else p for p in known.bound_reason)
    return index_into(op, value, "", view.here(known.bound), *reason)


def as_unsigned(value: Expr) -> Expr:
    """The bits of an element at its own width; of any other integer, at 64."""
    if value.kind is Kind.UINT or value.low >= 0:
        return ar.convert(value, Kind.UINT, "")
    if value.op == "let":
        return as_unsigned(value.args[0])
    if value.op == "load" and value.args[0].kind is Kind.TENSOR:
        return ex.node("load_unsigned", Kind.UINT, *value.args)
    return ex.node("reinterpret", Kind.UINT, value)


def stored(target: Tensor, value: Expr) -> Expr:
    """`value`, guarded so that it fits whichever dtype `target` has."""
    if element_kind(target) is not Kind.INT or value.core.op in ("wrap", "wrapping"):
        return value
    if all(d.limits[0] <= value.low and value.high <= d.limits[1] for d in target.dtypes):
        return value
    fits = ex.node("fits", Kind.BOOL, target.ref, value)
    return ar.demand(value, fits, f"the dtype of {target.name} is too narrow for ", value)
