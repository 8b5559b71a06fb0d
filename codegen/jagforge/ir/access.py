"""Builds reads of tensors and lists, with their bounds checks and the words for a failed one."""

from __future__ import annotations

from dataclasses import dataclass, replace

from . import arithmetic as ar
from . import primitives as p
from .arithmetic import Piece
from .builder import Builder
from .expr import Expr, Kind, node, substitute
from .tensor import Contents, Tensor


def unwrapped(value: Expr, optional: Expr) -> Expr:
    """`value`, which may be used only where `optional` is given."""
    is_scalar = value is optional and value.kind not in (Kind.TENSOR, Kind.TENSORS, Kind.INTS)
    return node(p.UNWRAP, value.kind, value, optional, value=is_scalar)


@dataclass(frozen=True)
class View:
    """A tensor, or one item or part of it."""

    expr: Expr
    tensor: Tensor
    index: Expr | None = None

    @classmethod
    def of(cls, builder: Builder, value: Expr) -> View:
        inner = value.stripped
        if inner.op is p.ITEM:
            return cls(value, builder.tensors[inner.args[0].stripped.name], inner.args[1])
        return cls(value, builder.tensors[inner.name])

    @classmethod
    def generic(cls, tensor: Tensor) -> View:
        """The tensor, or the item of its own loop variable."""
        ref = unwrapped(tensor.ref, tensor.ref) if tensor.optional else tensor.ref
        if tensor.each is None:
            return cls(ref, tensor)
        return cls(node(p.ITEM, Kind.TENSOR, ref, tensor.each), tensor, tensor.each)

    def here(self, value: Expr) -> Expr:
        """An expression from the tensor's declaration, for this item."""
        if self.tensor.each is None or self.index is None:
            return value
        return substitute(value, {self.tensor.each.name: self.index})

    @property
    def shape(self) -> tuple[Expr, ...]:
        return self.tensor.shape_of_item(self.index)

    def merged(self, sizes: int) -> View:
        """With its first `sizes` sizes read as one."""
        if sizes == 1:
            return self
        head = replace(self.tensor, shape=self.tensor.shape[:sizes]).numel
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
            flat = p.measure(p.ORIGIN, self.tensor.ref, self.index, position)
            return (f"{self.tensor.name}[", flat, "]")
        return (*self.label, "[", position, "]")

    def extent_reason(self, dim: int = 0) -> tuple[Piece, ...]:
        unit = self.tensor.unit if dim == 0 else f"entries in dimension {dim}"
        return (*self.label, " has ", self.shape[dim], f" {unit}")


def label(builder: Builder, value: Expr, text: str) -> tuple[Piece, ...]:
    """How a message names a value: as the element that it was read from, if it is one."""
    inner = value
    while inner.op in (p.GUARD, p.LET, p.CONVERT):
        inner = inner.args[0]
    if inner.op is p.LOAD and (view := View.of(builder, inner.args[0])).tensor.is_shown:
        return view.element_label(inner.args[1])
    return (inner.name if inner.op.variable else f"'{text}'",)


def index_into(builder: Builder, index: Expr, text: str, size: Expr, *reason: Piece) -> Expr:
    return ar.as_index(index, size, *label(builder, index, text), " is ", index, ", but ", *reason)


def non_negative(builder: Builder, length: Expr, text: str) -> Expr:
    words = (*label(builder, length, text), " is ", length, ", but must not be negative")
    return ar.non_negative(length, *words)


def item(builder: Builder, tensors: Expr, index: Expr, text: str) -> Expr:
    tensor = builder.tensors[tensors.stripped.name]
    assert tensor.each is not None
    count, unit = tensor.each.stop, " parts" if tensor.packed else " tensors"
    inside = index_into(builder, index, text, count, f"{tensor.name} has ", count, unit)
    return node(p.ITEM, Kind.TENSOR, tensors, inside)


def list_entry(builder: Builder, values: Expr, index: Expr, text: str) -> Expr:
    name = values.stripped.name
    count = builder.list_lengths[name]
    inside = index_into(builder, index, text, count, f"{name} has ", count, " entries")
    return p.measure(p.ENTRY, values, inside)


def guarded_indices(builder: Builder, view: View, indices: list[tuple[Expr, str]]) -> list[Expr]:
    """Its leading indices, each guarded to be below its size."""
    return [
        index_into(builder, index, text, size, *view.extent_reason(dim))
        for dim, ((index, text), size) in enumerate(zip(indices, view.shape, strict=False))
    ]


def position(builder: Builder, view: View, indices: list[tuple[Expr, str]]) -> Expr:
    """The guarded position of an element or, if the last index is left out, of a row."""
    leading = guarded_indices(builder, view, indices)
    column = [builder.column(view.shape[-1])] if len(leading) < len(view.shape) else []
    return p.at([*leading, *column], view.shape)


def with_facts(view: View, known: Contents) -> Expr:
    """The tensor, with what a step has proven of it."""
    fact = p.Fact(known.low, known.ascending, known.from_zero)
    if fact == p.Fact():
        return view.expr
    limit = [view.here(known.limit)] if known.limit is not None else []
    return node(p.HOLDS, Kind.TENSOR, view.expr, *limit, value=fact)


def load(builder: Builder, view: View, at: Expr) -> Expr:
    """Read at a position that is inside: a guard says so, or the range of a loop."""
    kind = view.tensor.element_kind
    assert kind is not None
    if kind is Kind.BOOL and at.column:  # kernels hold every row as floats
        return p.test(p.NE, node(p.LOAD, Kind.REAL, view.expr, at), p.const(0, Kind.REAL))
    if kind is not Kind.INT:
        return node(p.LOAD, Kind.REAL if at.column else kind, view.expr, at)
    known, ends = builder.contents.get(view.tensor.name, Contents()), view.tensor.limits
    widest = (min(low for low, _ in ends), max(high for _, high in ends))
    value = node(p.LOAD, kind, with_facts(view, known), at, value=widest)
    if known.bound is None:
        return value
    reason = (view.here(word) if isinstance(word, Expr) else word for word in known.bound_reason)
    return index_into(builder, value, "", view.here(known.bound), *reason)


def element(builder: Builder, tensor: Tensor, at: Expr) -> Expr:
    """`load`, from a whole tensor or from the item of its own loop variable."""
    return load(builder, View.generic(tensor), at)


def segment(builder: Builder, starts: View, number: Expr, following: Expr | None = None) -> Expr:
    """The range between two neighbours in a tensor of starts."""
    ends = (load(builder, starts, at) for at in (number, following or p.add(number, 1)))
    return node(p.RANGE, Kind.RANGE, *ends)


def length_of(span: Expr) -> Expr:
    """The length of a segment. Its ends are in order, so it is not negative."""
    length = p.sub(span.stop, span.start)
    return p.assume(length, p.test(p.GE, length, p.ZERO))


def run_fits(start: Expr, length: Expr, rows: Expr) -> Expr:
    """Subtracts, since the sum of a bad start and a length could overflow."""
    return p.both(p.test(p.GE, start, p.ZERO), p.test(p.LE, start, p.sub(rows, length)))


def as_unsigned(value: Expr) -> Expr:
    """The bits of an element at its own width; of any other integer, at 64."""
    if value.kind is Kind.UINT or value.low >= 0:
        return p.convert(value, Kind.UINT)
    if value.op is p.LET:
        return as_unsigned(value.args[0])
    if value.op is p.LOAD:
        return node(p.LOAD_BITS, Kind.UINT, *value.args)
    return node(p.REINTERPRET, Kind.UINT, value)


def fits(target: Tensor, value: Expr) -> Expr:
    narrowest = (max(low for low, _ in target.limits), min(high for _, high in target.limits))
    return node(p.FITS, Kind.BOOL, target.ref, value, value=narrowest)


def stored(target: Tensor, value: Expr) -> Expr:
    """`value`, guarded so that it fits whichever dtype `target` has."""
    inner = value
    while inner.op in (p.GUARD, p.LET):
        inner = inner.args[0]
    if target.element_kind is not Kind.INT or inner.op in (p.WRAP, p.WRAPPING):
        return value
    words = (f"the dtype of {target.name} is too narrow for ", value)
    return ar.demand(value, fits(target, value), *words)


def stored_sum(target: Tensor, total: Expr) -> Expr:
    """What `add` has summed of integers, guarded for its store."""
    return stored(target, ar.within_64_bits(total, target.name))
