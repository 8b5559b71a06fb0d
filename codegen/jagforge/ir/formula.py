"""How an argument's gradient is computed: calls of ops, on what the forward has saved."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from .expr import Expr

ON_DEMAND = "derived_on_demand"  # the function of an `Apply` that calls `jagforge.on_demand`


@dataclass(frozen=True)
class Upstream:
    """The gradient of a result. One that autograd leaves out is zeros, unless it may be absent."""

    result: str
    may_be_absent: bool = False


@dataclass(frozen=True)
class Saved:
    """A result of the forward, or one of its residuals."""

    result: str


@dataclass(frozen=True)
class Wanted:
    """Whether autograd asks for the gradient of an argument."""

    argument: str


@dataclass(frozen=True)
class OpCall:
    op: str
    args: tuple[Formula, ...]


@dataclass(frozen=True)
class TypeOf:
    """The shape, dtype and device of an argument, which is saved without its data."""

    argument: str


@dataclass(frozen=True)
class Apply:
    """A function of templates/python/gradients.py.j2, such as `hollow`."""

    function: str
    args: tuple[Formula, ...]


@dataclass(frozen=True)
class Item:
    """One of several results, or an item of a list."""

    of: Formula
    index: int


@dataclass(frozen=True)
class Constant:
    text: str  # Python source


_Leaf = Expr | Upstream | Saved | Wanted | TypeOf | Constant
Formula = _Leaf | OpCall | Apply | Item | tuple["Formula", ...]


def parts(formula: Formula) -> Iterator[Formula]:
    """Each part after those that it is made of."""
    if isinstance(formula, Item):
        yield from parts(formula.of)
    elif isinstance(formula, OpCall | Apply | tuple):
        for part in formula if isinstance(formula, tuple) else formula.args:
            yield from parts(part)
    yield formula


@dataclass(frozen=True)
class Gradient:
    argument: str
    formula: Formula | None  # None if the file says that it has none
    # If each item's gradient is computed by itself: the lists that may be cut down to the items
    # whose gradient is wanted.
    per_item: frozenset[str] = frozenset()
    stated: tuple[str, ...] = ()  # the results that it depends on, if its formula takes more

    @property
    def parts(self) -> list[Formula]:
        return [] if self.formula is None else list(parts(self.formula))

    @property
    def upstreams(self) -> list[str]:
        used = (part.result for part in self.parts if isinstance(part, Upstream))
        return list(self.stated or dict.fromkeys(used))

    def leaves_out(self, result: str) -> bool:
        """Whether a written formula ignores the gradient of a result. A derived one never does."""
        return bool(self.formula) and not self.stated and result not in self.upstreams
