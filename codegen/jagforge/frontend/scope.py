"""The op that is being checked, and the names that one of its expressions can see."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from ..diagnostics import Location, Mistake, Report
from ..dtypes import DType
from ..ir.analysis import known_given, unused_name
from ..ir.builder import Builder
from ..ir.expr import Expr, Kind
from ..ir.graph import Op
from ..ir.tensor import Contents, Tensor
from ..nodes import Node, Scalar
from . import fields

# The names of functions are free, so that a new function never breaks a file that has its name.
BUILT_IN = ("grad", "true", "false")


@dataclass(frozen=True)
class Macro:
    """A `let`, or a name that a case defines. Its body is checked where it is used."""

    key: Scalar
    params: tuple[str, ...]
    body: Scalar


@dataclass(frozen=True)
class Current:
    """The step that is being read."""

    title: str
    location: Location
    when: Expr


@dataclass(frozen=True)
class Parts:
    """Of a tensor that steps see as one vector: see slices.py."""

    declared: Tensor
    starts: Expr  # a list
    across: Expr  # the width of all together, if they lie side by side


@dataclass
class Draft(Builder):
    """An op that is being read: its program so far, and what the names in its YAML mean."""

    name: str
    report: Report
    dtype_sets: Mapping[str, tuple[DType, ...]]
    callee: Callable[[Scalar], Op]  # finds another op
    values: dict[str, Expr] = field(default_factory=dict)
    optional: set[str] = field(default_factory=set)
    on_host: set[str] = field(default_factory=set)
    mutable: set[str] = field(default_factory=set)
    moves_parts: bool = False  # it has a step that takes them as a list
    parts: dict[str, Parts] = field(default_factory=dict)
    step: Current = field(init=False)
    drawing_calls: int = 0
    declared: dict[str, Location] = field(default_factory=dict)
    broken: set[str] = field(default_factory=set)  # names whose mistake is already reported
    used: set[str | Scalar] = field(default_factory=set)
    # The loop variables of the current step: by the ends of their range or, for those of products,
    # by the column that they replace.
    ranges: dict[tuple[Expr, Expr] | Expr, list[Expr]] = field(default_factory=dict)

    def unused_variable(self, stem: str, more: Iterable[str] = ()) -> str:
        """A name that no loop of the current step has, and that is none of `more`."""
        taken = (var.name for variables in self.ranges.values() for var in variables)
        return unused_name(stem, [*taken, *more])

    def fresh(self, node: Node) -> str:
        """A valid name that means nothing yet."""
        name = fields.identifier(node)
        if name in BUILT_IN:
            raise Mistake(node.location, f"'{name}' is a built-in name", "choose another")
        if name in self.declared:
            hint = f"it is defined on line {self.declared[name].line}"
            raise Mistake(node.location, f"the name '{name}' is already in use", hint)
        return name

    def declare(self, node: Node) -> str:
        name = self.fresh(node)
        self.declared[name] = node.location
        self.names.add(name)
        return name

    def tensor(self, name: str) -> Tensor:
        """By its name in the YAML. One with parts has another in expressions."""
        return self.tensors[self.values[name].name]

    def add_tensor(self, tensor: Tensor) -> None:
        self.values[tensor.name] = tensor.ref
        self.tensors[tensor.ref.value] = tensor
        if tensor.optional:
            self.optional.add(tensor.name)

    def note_update(self, new: Tensor) -> None:
        """Later steps read the new value under the argument's name. Of what that holds, they know
        only what is checked on each read."""
        assert new.overwrites is not None
        old, self.tensors[new.name] = new.overwrites, new
        known = self.contents.get(old.name, Contents())
        self.contents[new.name] = Contents(bound=known.bound, bound_reason=known.bound_reason)
        self.values |= {name: new.ref for name in self.mutable if self.values[name] is old.ref}
        if new.optional:
            self.optional.add(new.name)


@dataclass(frozen=True)
class Scope:
    op: Draft
    macros: Mapping[str, Macro] = field(default_factory=dict)
    loops: Mapping[str, Expr] = field(default_factory=dict)
    params: Mapping[str, Expr] = field(default_factory=dict)
    given: frozenset[str] = frozenset()  # the optional names that are known to be present here
    in_kernel: bool = False
    has_rows: bool = False  # the step can compute on rows, and reduce
    open_variables: tuple[Expr, ...] = ()  # of the generators around it, even if hidden by a name
    expanding: tuple[str, ...] = ()  # the `let`s that are being read, to find a cycle
    nexts: Mapping[str, Kind] = field(default_factory=dict)  # the states that have a `next.` here
    folds: int = 0  # how many are around the expression

    def assuming(self, condition: Expr, holds: bool = True) -> Scope:
        return replace(self, given=self.given | known_given(condition, holds))

    def inside(self, *variables: Expr | None) -> Scope:
        return replace(self, loops={**self.loops, **{v.name: v for v in variables if v}})

    def anywhere(self) -> Scope:
        """For naming a tensor without reading it, which needs no test that it is given."""
        return replace(self, given=frozenset(self.op.optional))

    def kernel(self) -> Scope:
        return replace(self, in_kernel=True)

    def fresh(self, node: Node) -> str:
        name = self.op.fresh(node)
        if name in self.macros or name in self.loops:
            raise Mistake(node.location, f"the name '{name}' is already in use")
        return name

    def with_macros(self, entries: tuple[tuple[Scalar, Node], ...]) -> Scope:
        scope = self
        for key, body in entries:
            with self.op.report.attempt(on_failure=partial(scope._excuse, key)):
                match = re.fullmatch(r"(\w+)\s*(?:\((.*)\))?", key.text)
                if not match:
                    raise Mistake(key.location, "expected a name, or a name with (parameters)")
                name = scope.fresh(key.part(*match.span(1)))
                params = tuple(
                    self.op.fresh(key.part(match.start(2) + at.start(), match.start(2) + at.end()))
                    for at in re.finditer(r"[^,\s]+", match[2] or "")
                )
                macro = Macro(key, params, fields.scalar(body, "an expression"))
                scope = replace(scope, macros={**scope.macros, name: macro})
        return scope

    def _excuse(self, key: Scalar) -> None:
        """The uses of a faulty `let` are not reported too."""
        name = key.text.partition("(")[0].strip()
        if name not in self.op.declared and name not in self.macros:
            self.op.broken.add(name)

    def note_uses(self, outer: Scope) -> None:
        """Tells the report which `let`s beyond those of `outer` were used. Several ops may share
        one, by `extends` or by an anchor, so only the report can tell that none of them uses it."""
        for name, macro in self.macros.items():
            if name not in outer.macros:
                self.op.report.note_use(macro.key.location, name, macro.key in self.op.used)
