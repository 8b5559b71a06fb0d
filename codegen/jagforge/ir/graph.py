"""An op: its signature, and a program that the host runs from top to bottom.

Outside `Check` statements and steps, expressions have no guards: an earlier `Check` has passed
them.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..diagnostics import Location, Mistake
from . import primitives as p
from .expr import Expr, Kind
from .formula import ON_DEMAND, Apply, Gradient
from .step import Step, device_of
from .tensor import Contents, Tensor
from .traverse import exprs_in, tensors_in

MAX_ARGUMENTS = 64  # torch's dispatcher aborts the process on more
KEY = "key_"  # the last argument of an op that draws random numbers: an optional int64 of shape [1]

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
class Argument:
    name: str
    type: str  # as in the op's schema
    default: str | None = None  # as in the op's schema and in Python
    doc: str = ""
    summary: str = ""  # its dtype, shape and contents, as the YAML states them
    variant: bool = False
    on_host: bool = False  # a tensor that the host reads, as a list of integers
    hollow: bool = False  # only its type is needed: it comes with a first size of 0 before its own
    mutable: bool = False  # a single tensor that the op may change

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
    doc: str = ""
    summary: str = ""
    hands_back: str | None = None  # the argument that stands in its place under `replaces`

    @property
    def name(self) -> str:
        return self.tensor.name

    @property
    def type(self) -> str:
        return self.tensor.schema_type


@dataclass(frozen=True)
class CheckDType:
    """The tensor has one of its dtypes or, if it is `like` another, that one's."""

    tensor: Tensor
    when: Expr = p.TRUE


@dataclass(frozen=True)
class Check:
    """Evaluates `value` for the sake of its guards: once, or for each value of a variable."""

    value: Expr
    each: Expr | None = None


@dataclass(frozen=True)
class Bind:
    """Names a value or, with `each`, a list of integers."""

    name: str
    value: Expr
    each: Expr | None = None
    free: bool = False  # it is a size of an argument, which the caller chooses
    of_device: bool = False  # it depends on the device, and only steps use it


@dataclass(frozen=True)
class Total:
    """Names a size that a step has found. The host waits for it, unless the caller has given it."""

    name: str
    source: Expr  # the step's starts, or its runs
    given: Expr = p.ZERO
    is_given: Expr = p.FALSE
    count: Expr | None = None  # if it names a list of so many sizes, which `source` then holds

    @property
    def waits_on_cuda(self) -> bool:
        """In some calls, at least."""
        return self.is_given is not p.TRUE and device_of(p.negation(self.is_given)) != "cpu"


@dataclass(frozen=True)
class Limit:
    """What lengths must add up to, or at most. It binds only if `when`."""

    value: Expr
    text: str
    exact: bool
    when: Expr = p.TRUE


@dataclass(frozen=True)
class Lengths:
    """Segments of these lengths lie end to end, at `starts`. `insert_scans` makes it a step."""

    title: str
    location: Location
    starts: Tensor
    segment: Expr
    length: Expr  # of that segment
    text: str  # what messages call the length
    limit: Limit | None
    proves: tuple[str, ...] = ()  # the argument whose `holds` this is


@dataclass(frozen=True)
class Holds:
    """An argument's elements have a lower bound, or ascend. `insert_checks` makes it a step."""

    title: str
    location: Location
    tensor: Tensor
    levels: tuple[Expr, ...]  # the loops over its items, if it has any, and over their elements
    facts: Contents
    limit_text: str  # what messages call `facts.limit`


@dataclass(frozen=True)
class Allocate:
    tensor: Tensor


@dataclass(frozen=True)
class Split:
    """Views a flat tensor as its parts."""

    tensor: Tensor


Statement = CheckDType | Check | Bind | Total | Allocate | Split | Step | Lengths | Holds


def reads(statement: Statement) -> frozenset[str]:
    """The names that must have values by the time that a statement runs."""
    if isinstance(statement, Allocate | Split):
        tensor = statement.tensor
        own = [*tensor.extents, tensor.when, tensor.rank, *exprs_in(tensor.layout)]
        own += [tensor.each.stop] if tensor.each else []
        own += [tensor.like.whole, tensor.like.rank] if tensor.like else []
        own += [tensor.overwrites.whole] if tensor.overwrites else []
        bound = {tensor.each.name} if tensor.each else set()
    elif isinstance(statement, Step):
        own = [*exprs_in(statement), *(t.ref for t in tensors_in(statement))]
        own += [end for level in statement.all_levels for end in level.args]
        defined = filter(None, [statement.sink.defines])
        bound = {variable.name for variable in (*statement.variables, *defined)}
    elif isinstance(statement, CheckDType):
        own = [statement.when, *(t.whole for t in (statement.tensor, statement.tensor.like) if t)]
        bound = set()
    else:
        each = statement.each if isinstance(statement, Check | Bind) else None
        own = [*exprs_in(statement), *([each.stop] if each else [])]
        bound = {each.name} if each else set()
    return frozenset().union(*(expr.reads for expr in own)) - bound


@dataclass(frozen=True)
class Example:
    args: Mapping[str, Any]
    returns: Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class Op:
    name: str
    location: Location
    args: tuple[Argument, ...]
    results: tuple[Result, ...]
    program: tuple[Statement, ...]
    tensors: Mapping[str, Tensor]  # by the name that stands for each in expressions
    contents: Mapping[str, Contents]
    lengths: Mapping[str, Expr]  # of the lists of integers
    doc: str = ""
    replaces: str | None = None
    gradients: tuple[Gradient, ...] = ()
    to_derive: tuple[str, ...] = ()  # the arguments whose gradients `derive` has yet to add
    keeper: str | None = None  # the private op that runs in its place to keep residuals too
    owner: str | None = None  # the op that it was derived from
    recomputing: Op | None = None  # of a derived backward op: the same, but with no residuals
    examples: tuple[Example, ...] = ()
    returns_list: bool = False  # the results that are present come as one Tensor[]
    reference: str | None = None  # `file.py:function`, relative to the outermost YAML file
    draws: Expr = p.FALSE  # when a call needs its `KEY`; this reads only arguments that are numbers

    @property
    def steps(self) -> list[Step]:
        return [step for step in self.program if isinstance(step, Step)]

    @property
    def totals(self) -> list[Total]:
        return [total for total in self.program if isinstance(total, Total)]

    def tensor(self, name: str) -> Tensor | None:
        return next((tensor for tensor in self.tensors.values() if tensor.name == name), None)

    @property
    def tensor_args(self) -> Iterator[Tensor]:
        return filter(None, (self.tensor(arg.name) for arg in self.args))

    @property
    def stated_args(self) -> tuple[Argument, ...]:
        """Those of its YAML entry, so without the key."""
        return tuple(arg for arg in self.args if arg.name != KEY)

    @property
    def mutables(self) -> list[Argument]:
        return [arg for arg in self.args if arg.mutable]

    @property
    def has_untraceable_update(self) -> bool:
        """Torch cannot trace one beside a list of results, or a result that may be absent."""
        return bool(self.mutables) and any(own != "Tensor" for own in self.result_types)

    @property
    def outcomes(self) -> list[str]:
        """What a call leaves behind: its results, and then its mutable arguments."""
        return [own.name for part in (self.results, self.mutables) for own in part]

    @property
    def has_cuda(self) -> bool:
        return all(step.sink.has_cuda for step in self.steps)

    @property
    def is_on_demand(self) -> bool:
        """Whether its backward is derived and compiled only when autograd first needs it."""
        parts = (part for gradient in self.gradients for part in gradient.parts)
        return any(isinstance(part, Apply) and part.function == ON_DEMAND for part in parts)

    @property
    def result_types(self) -> list[str]:
        """As in the schema."""
        return ["Tensor[]"] if self.returns_list else [result.type for result in self.results]

    @property
    def public(self) -> bool:
        return not self.name.startswith("_")

    @property
    def family(self) -> str:
        """The name of the entry that it comes from, which its derived ops share."""
        return re.sub("^(_backward__|_keep__)+", "", self.name)

    @property
    def label(self) -> str:
        """What its errors call it: a keeper goes by the name of the op that was called."""
        return self.name.removeprefix("_keep__")

    @property
    def schema(self) -> str:
        def declared(arg: Argument) -> str:
            alias = f"(a{self.mutables.index(arg)}!)" if arg.mutable else ""
            default = "" if arg.default is None else f"={arg.default}"
            return f"{arg.base_type}{alias}{'?' * arg.optional} {arg.name}{default}"

        types = self.result_types
        returned = types[0] if len(types) == 1 else f"({', '.join(types)})"
        return f"{self.name}({', '.join(map(declared, self.args))}) -> {returned}"


def result_of_size(op: Op, size: str) -> str | None:
    """A result that is always there, and whose first size has this name."""
    tensors = (result.tensor for result in op.results)
    plain = (t for t in tensors if not (t.optional or t.each or t.spread))
    named = (t for t in plain if t.extents[0].op is p.NAME)
    return next((t.name for t in named if t.extents[0].name == size), None)


def results_of_sizes(op: Op, total: Total) -> list[tuple[Tensor, int]]:
    """For a list of sizes: a list of results, or single ones in order, each with the dimension
    that has its entry. Empty if they do not tell all of it."""
    found: dict[Expr, tuple[Tensor, int]] = {}
    for tensor in (result.tensor for result in op.results if not result.tensor.spread):
        for dim, size in enumerate(size.stripped for size in tensor.shape):
            if size.op is p.ENTRY and size.args[0].stripped.value == total.name:
                found.setdefault(size.args[1].stripped, (tensor, dim))
    if whole := [entry for index, entry in found.items() if index is entry[0].each]:
        return whole[:1]
    count = total.count.value if total.count and total.count.op is p.CONST else 0
    single = [found.get(p.const(number)) for number in range(min(count, len(found) + 1))]
    return [entry for entry in single if entry] if all(single) else []


@dataclass(frozen=True)
class Replacement:
    """An op of another library, which `take_over()` serves with a Python function."""

    name: str
    schema: str  # without the name
    source: str  # the text of the function's file
    function: str
    goes_with: str | None  # it is taken over whenever this name is


@dataclass(frozen=True)
class ModuleGroup:
    """Python modules of another library, which `take_over()` serves from an installed package."""

    keyword: str  # of `take_over()`
    library: str
    provider: str


@dataclass(frozen=True)
class Spec:
    path: Path
    namespace: str
    ops: Mapping[str, Op]
    version: str = "0.1.0"
    replacements: tuple[Replacement, ...] = ()
    modules: tuple[ModuleGroup, ...] = ()
    warnings: tuple[Mistake, ...] = field(default=(), compare=False)
    # The text of the file and of those that it reads, by their paths from its folder.
    sources: Mapping[str, str] = field(default_factory=dict, compare=False)

    @property
    def file(self) -> str:
        return self.path.name

    def file_of(self, op: str) -> str:
        """The file that has an op's entry, as a path from this one's folder."""
        return os.path.relpath(self.ops[op].location.file, self.path.parent)

    @property
    def package(self) -> str:
        return f"{self.namespace}_ops"
