"""A checked file: each op as a signature, and a program that the host runs from top to bottom.

Outside `Check` statements and a step's functions, expressions are bare: an earlier `Check` has
passed their guards.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from . import expr as ex
from .dtypes import DType
from .expr import Expr, Kind

# The types that an argument can have, each of them also with '?'.
KINDS = {
    "Tensor": Kind.TENSOR,
    "Tensor[]": Kind.TENSORS,
    "SymInt": Kind.INT,
    "int": Kind.INT,
    "SymInt[]": Kind.INTS,
    "int[]": Kind.INTS,
    "float": Kind.FLOAT,
    "bool": Kind.BOOL,
}


@dataclass(frozen=True)
class Loop:
    var: Expr
    count: Expr

    @property
    def name(self) -> str:
        return str(self.var.value)


@dataclass(frozen=True)
class Tensor:
    """An argument, result or temporary. With `each`, `shape` is that of one item or part.

    A list that is spread over several dimensions counts as one in `shape`, with their product.
    """

    name: str
    dtypes: tuple[DType, ...]
    shape: tuple[Expr, ...]
    trailing: bool = False  # the shape ends in `...`
    flat: bool = False
    each: Loop | None = None
    packed: bool = False  # the parts lie in one flat tensor
    optional: bool = False
    like: Tensor | None = None  # gives the dtype and the trailing dimensions
    unit: str = "entries"  # what messages call its first dimension
    spread: tuple[int, Expr] | None = None  # a place in `shape`, and the list that stands there

    @property
    def extents(self) -> tuple[Expr, ...]:
        """The shape as it is written, with the list in its place."""
        if self.spread is None:
            return self.shape
        return (*self.shape[: self.spread[0]], self.spread[1], *self.shape[self.spread[0] + 1 :])

    def dims_before(self, place: int) -> Expr:
        """How many real dimensions the first `place` sizes of `shape` stand for."""
        if self.spread is None or place <= self.spread[0]:
            return ex.const(place)
        count = ex.node("count", Kind.INT, self.spread[1], span=ex.NON_NEGATIVE)
        rest = ex.const(place - 1)
        return count if place == 1 else ex.node("add", Kind.INT, count, rest, span=ex.NON_NEGATIVE)

    @property
    def rank(self) -> Expr:
        """Its dimensions, without those of `...`."""
        return self.dims_before(len(self.shape))

    @property
    def merges_rows(self) -> bool:
        return self.spread is not None and self.spread[0] == 0

    @property
    def is_list(self) -> bool:
        return self.each is not None and not self.packed

    @property
    def whole(self) -> Expr:
        """What the caller passes or receives."""
        return ex.name(self.name, Kind.TENSORS if self.is_list else Kind.TENSOR)

    @property
    def ref(self) -> Expr:
        """What its name means in an expression."""
        return ex.name(f"{self.name}_parts_", Kind.TENSORS) if self.packed else self.whole

    @property
    def dtype_source(self) -> Tensor:
        return self.like.dtype_source if self.like else self


@dataclass(frozen=True)
class Contents:
    """What is known of the integers in an argument or a temporary."""

    low: int = ex.INT_MIN
    below: Expr | None = None  # already proven
    bound: Expr | None = None  # checked on each read
    bound_reason: tuple[str | Expr, ...] = ()
    ascending: bool = False
    from_zero: bool = False  # the first of the ascending entries is 0
    starts: Tensor | None = None  # for lengths: their prefix sums
    limit: Expr | None = None  # what the sum of lengths, or an ascending entry, is at most
    total: Expr | None = None  # for lengths: their exact sum


@dataclass(frozen=True)
class Argument:
    name: str
    type: str  # as in the op's schema
    default: str | None  # as in the op's schema and in Python
    doc: str
    summary: str  # its dtype, shape and contents, as the YAML states them
    variant: bool = False
    on_host: bool = False  # a tensor that the host reads, as a list of integers

    @property
    def optional(self) -> bool:
        return self.type.endswith("?")

    @property
    def base_type(self) -> str:
        return self.type.removesuffix("?")

    @property
    def kind(self) -> Kind:
        return Kind.INTS if self.on_host else KINDS[self.base_type]


@dataclass(frozen=True)
class Result:
    tensor: Tensor
    doc: str
    summary: str

    @property
    def name(self) -> str:
        return self.tensor.name

    @property
    def type(self) -> str:
        return "Tensor[]" if self.tensor.is_list else "Tensor" + "?" * self.tensor.optional


@dataclass(frozen=True)
class CheckDType:
    tensor: Tensor


@dataclass(frozen=True)
class Check:
    """Evaluates `value` for the sake of its guards."""

    value: Expr
    each: Loop | None = None


@dataclass(frozen=True)
class Bind:
    """Names an integer or, with `each`, a list of them."""

    name: str
    value: Expr
    each: Loop | None = None


@dataclass(frozen=True)
class Allocate:
    tensor: Tensor
    shape: tuple[Expr, ...]  # a list among them gives a dimension for each of its entries
    when: Expr = ex.TRUE
    temporary: bool = False


@dataclass(frozen=True)
class Split:
    """Views a flat tensor as its parts."""

    tensor: Tensor
    rows: Expr
    widths: Expr
    side_by_side: Expr


@dataclass(frozen=True)
class Branch:
    when: tuple[Expr, ...]
    checks: tuple[Expr, ...]
    values: Mapping[str, Expr]


@dataclass(frozen=True)
class Function:
    """What a kernel asks of a step in one iteration. The first branch that applies answers."""

    params: tuple[Expr, ...]
    branches: tuple[Branch, ...]

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return tuple(e for b in self.branches for e in (*b.when, *b.checks, *b.values.values()))


@dataclass(frozen=True)
class Move:
    target: Tensor
    source: Tensor


@dataclass(frozen=True)
class Total:
    """A size that only the data tells, unless the caller passes it as `given`."""

    name: str
    given: Expr = ex.ZERO
    is_given: Expr = ex.FALSE
    allocations: tuple[Statement, ...] = ()  # what had to wait for it


@dataclass(frozen=True)
class Reduction:
    name: str
    operation: str  # sum, min or max
    kind: Kind


@dataclass(frozen=True)
class UserPattern:
    """A pattern that a file brings along. `sources` has the text of each device's header."""

    name: str
    folder: Path
    sources: Mapping[str, str]
    values: Mapping[str, Kind]
    sizes: tuple[str, ...]
    reads: tuple[str, ...]
    writes: tuple[str, ...]


@dataclass(frozen=True)
class Step:
    """One use of a pattern. `sizes` and `tensors` are the operands that the pattern names."""

    pattern: str
    title: str
    functions: Mapping[str, Function]
    sizes: Mapping[str, Expr]
    tensors: Mapping[str, Tensor | None] = field(default_factory=dict)
    writes: tuple[Tensor, ...] = ()  # each has its entry among the values of `compute`
    moves: tuple[Move, ...] = ()
    group: Expr | None = None  # the loop variable that stays fixed over long runs of elements
    total: Total | None = None
    when: Expr = ex.TRUE
    reductions: tuple[Reduction, ...] = ()
    rounds: bool = False  # its floating results depend on the order of a sum
    user: UserPattern | None = None

    @property
    def exprs(self) -> list[Expr]:
        return [expr for function in self.functions.values() for expr in function.exprs]


Statement = CheckDType | Check | Bind | Allocate | Split | Step


def value_key(tensor: Tensor) -> str:
    """The name, among a function's values, of the one that is written to `tensor`."""
    return f"{tensor.name}_value_"


@dataclass(frozen=True)
class Upstream:
    """The gradient of a result."""

    result: str


@dataclass(frozen=True)
class OpCall:
    op: str
    args: tuple[Formula, ...]
    result: int | None  # which of several results


@dataclass(frozen=True)
class Item:
    of: Formula
    index: int


@dataclass(frozen=True)
class Constant:
    text: str  # Python source


Formula = Expr | Upstream | OpCall | Item | Constant | tuple["Formula", ...]


def parts(formula: Formula) -> Iterator[Formula]:
    yield formula
    if isinstance(formula, Item):
        yield from parts(formula.of)
    elif isinstance(formula, OpCall | tuple):
        for part in formula if isinstance(formula, tuple) else formula.args:
            yield from parts(part)


@dataclass(frozen=True)
class Gradient:
    argument: str
    upstream: str
    formula: Formula
    per_item: frozenset[str]  # lists that are cut down to the items whose gradient is needed


@dataclass(frozen=True)
class Example:
    args: Mapping[str, Any]
    returns: Mapping[str, Any]


@dataclass(frozen=True)
class Op:
    name: str
    doc: str
    replaces: str | None
    args: tuple[Argument, ...]
    tensors: Mapping[str, Tensor]  # by the name that stands for each in expressions
    results: tuple[Result, ...]
    program: tuple[Statement, ...]
    contents: Mapping[str, Contents]
    lengths: Mapping[str, Expr]  # of the lists of integers
    gradients: tuple[Gradient, ...] = ()
    examples: tuple[Example, ...] = ()
    returns_list: bool = False  # the results that are present come as one Tensor[]
    reference: str | None = None  # `file.py:function`, relative to the YAML file

    @property
    def steps(self) -> list[Step]:
        return [step for step in self.program if isinstance(step, Step)]

    @property
    def has_cuda(self) -> bool:
        return all(step.user is None or "cuda" in step.user.sources for step in self.steps)

    @property
    def result_types(self) -> list[str]:
        """As in the schema."""
        return ["Tensor[]"] if self.returns_list else [result.type for result in self.results]

    @property
    def public(self) -> bool:
        return not self.name.startswith("_")

    @property
    def schema(self) -> str:
        args = ", ".join(
            f"{arg.type} {arg.name}" + ("" if arg.default is None else f"={arg.default}")
            for arg in self.args
        )
        types = self.result_types
        return f"{self.name}({args}) -> " + (f"({', '.join(types)})" if types[1:] else types[0])


def result_of_size(op: Op, size: str) -> str | None:
    """A result that is always there, and whose first size has this name."""
    tensors = (result.tensor for result in op.results)
    plain = (t for t in tensors if not (t.optional or t.each or t.spread))
    return next(
        (t.name for t in plain if t.shape[0].op == "name" and t.shape[0].value == size), None
    )


@dataclass(frozen=True)
class Spec:
    path: Path
    namespace: str
    ops: Mapping[str, Op]
    version: str = "0.1.0"

    @property
    def file(self) -> str:
        return self.path.name

    @property
    def package(self) -> str:
        return f"{self.namespace}_ops"
