"""The type of a tensor: its dtypes, its shape, and what is known of its contents."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import Enum
from functools import reduce

from ..dtypes import DType
from . import primitives as p
from .analysis import implies
from .expr import Expr, Kind, node, substitute

_KINDS = {"bool": Kind.BOOL, "int": Kind.INT, "float": Kind.FLOAT}


class Role(Enum):
    ARGUMENT = "argument"
    RESULT = "result"
    TEMPORARY = "temporary"


@dataclass(frozen=True)
class Layout:
    """Where the parts of a flat tensor lie. `rows` and `widths` are lists."""

    size: Expr
    rows: Expr
    widths: Expr
    side_by_side: Expr


@dataclass(frozen=True, eq=False)
class Tensor:
    """With `each`, `shape` is that of one item or part.

    A list that is spread over several dimensions counts as one in `shape`, with their product.
    """

    name: str
    dtypes: tuple[DType, ...]
    shape: tuple[Expr, ...]
    role: Role = Role.ARGUMENT
    when: Expr = p.TRUE  # it is present only then
    trailing: bool = False  # the shape ends in `...`
    flat: bool = False  # any shape is read as one dimension
    each: Expr | None = None  # the variable that counts its items or parts
    layout: Layout | None = None  # if it has parts
    in_parts: Tensor | None = None  # its declaration with parts, if steps see it as one vector
    like: Tensor | None = None  # gives the dtype and the trailing dimensions
    wide: bool = False  # instead of the dtype of `like`, that in which its rows are computed
    # Of a residual that was a temporary: the tensors that decided its precision in the forward.
    # Its own dtype does not tell that, since numbers are always kept as doubles.
    origins: tuple[str, ...] | None = None
    item_of: Tensor | None = None  # it is the first item of this list
    stands_for_all: bool = True  # all items of that list have its dtype and its rows
    unit: str = "entries"  # what messages call its first dimension
    spread: tuple[int, Expr] | None = None  # a place in `shape`, and the list that stands there
    stored: tuple[Expr, ...] | None = None  # the caller's shape, if steps see another
    # Of what an `update` makes of a mutable argument: the earlier value, whose memory it takes.
    overwrites: Tensor | None = None
    is_shown: bool = True  # a message may name its elements, as its name means something to users

    @property
    def original(self) -> Tensor:
        """The mutable argument that it is a new value of, or else itself."""
        return self.overwrites.original if self.overwrites else self

    @property
    def label(self) -> str:
        return f"{self.item_of.name}[0]" if self.item_of else self.name

    @property
    def optional(self) -> bool:
        return self.when is not p.TRUE

    @property
    def schema_type(self) -> str:
        return "Tensor[]" if self.is_list else "Tensor?" if self.optional else "Tensor"

    @property
    def always_there(self) -> bool:
        """A list is not, as it may be empty."""
        return not (self.optional or self.is_list)

    @property
    def present(self) -> Expr:
        return p.test(p.GIVEN, self.whole) if self.optional else p.TRUE

    @property
    def packed(self) -> bool:
        return self.layout is not None

    @property
    def has_parts(self) -> bool:
        """By its declaration, whether steps see them as a list or as one vector."""
        return self.packed or self.in_parts is not None

    @property
    def is_list(self) -> bool:
        return self.each is not None and not self.packed

    @property
    def extents(self) -> tuple[Expr, ...]:
        """The shape that the caller sees. A list among them gives several dimensions."""
        if self.layout:
            return (self.layout.size,)
        if self.spread is None:
            return self.stored or self.shape
        return (*self.shape[: self.spread[0]], self.spread[1], *self.shape[self.spread[0] + 1 :])

    def dims_before(self, place: int) -> Expr:
        """How many real dimensions the first `place` sizes of `shape` stand for."""
        if self.spread is None or place <= self.spread[0]:
            return p.const(place)
        count = p.measure(p.COUNT, self.spread[1])
        return count if place == 1 else p.add(count, place - 1)

    @property
    def rank(self) -> Expr:
        """Its dimensions, without those of `...`."""
        return self.dims_before(len(self.stored or self.shape))

    @property
    def numel(self) -> Expr:
        """Of one item, and without `...`. The tensor exists, so the product cannot overflow."""
        return reduce(p.mul, self.shape)

    def while_written(self, when: Expr) -> Tensor:
        """A temporary is empty if its step is skipped. This is its type within that step."""
        shape = (s.args[1] if s.op is p.IF and implies(when, s.args[0]) else s for s in self.shape)
        return replace(self, shape=tuple(shape))

    def shape_of_item(self, index: Expr | None) -> tuple[Expr, ...]:
        if self.each is None or index is None:
            return self.shape
        return tuple(substitute(size, {self.each.name: index}) for size in self.shape)

    @property
    def whole(self) -> Expr:
        """What the caller passes or receives. Of a tensor with parts, this is the flat tensor."""
        return p.name(self.name, Kind.TENSORS if self.is_list else Kind.TENSOR)

    @property
    def ref(self) -> Expr:
        """What its name means in an expression. Of a tensor with parts, this is their list."""
        return p.name(f"{self.name}_parts_", Kind.TENSORS) if self.packed else self.whole

    def rows(self, sizes: int = 1) -> Expr:
        """As a kernel takes it: with its first `sizes` sizes counting its rows."""
        if sizes == 1 and not (self.spread and self.spread[0] == 0):
            return self.ref
        return node(p.MERGED, Kind.TENSOR, self.ref, self.dims_before(sizes))

    @property
    def dtype_source(self) -> Tensor:
        return self.like.dtype_source if self.like and not self.wide else self

    @property
    def rows_source(self) -> Tensor:
        """The argument whose last dimensions its `...` stands for."""
        return self.like.rows_source if self.like and self.like.trailing else self.item_of or self

    @property
    def element_kind(self) -> Kind | None:
        """What its elements are in an expression, if all of its dtypes agree on that."""
        families = {dtype.family for dtype in self.dtypes}
        return _KINDS.get(families.pop()) if len(families) == 1 else None

    @property
    def limits(self) -> list[tuple[int, int]]:
        """Of each of its dtypes, which are integers."""
        return [dtype.limits for dtype in self.dtypes]

    @property
    def is_floating(self) -> bool:
        """Whether it can have a gradient."""
        return any(d.family == "float" or d.name.startswith("complex") for d in self.dtypes)


@dataclass(frozen=True)
class Contents:
    """What `holds` says of the values in an argument, or what a step has put in a temporary."""

    low: int = Kind.INT.limits[0]
    least: float | None = None  # what `low` is for floats
    bound: Expr | None = None  # checked on each read
    bound_reason: tuple[str | Expr, ...] = ()
    ascending: bool = False
    from_zero: bool = False  # the first of the ascending entries is 0
    starts: Tensor | None = None  # for lengths: their prefix sums
    limit: Expr | None = None  # what the sum of lengths, or an ascending entry, is at most
    total: Expr | None = None  # for lengths: their exact sum
