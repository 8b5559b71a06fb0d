"""The op that is being checked, and the names that one of its expressions can see."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from .. import expr as ex
from ..diagnostics import Location, Mistake, Report
from ..dtypes import DType
from ..expr import Expr
from ..model import Check, Contents, Loop, Statement, Tensor, UserPattern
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


@dataclass
class Draft:
    """An op under construction."""

    name: str
    report: Report
    dtype_sets: Mapping[str, tuple[DType, ...]]
    patterns: Mapping[str, UserPattern | None] = field(default_factory=dict)
    values: dict[str, Expr] = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)
    contents: dict[str, Contents] = field(default_factory=dict)
    list_lengths: dict[str, Expr] = field(default_factory=dict)
    optional: set[str] = field(default_factory=set)
    on_host: set[str] = field(default_factory=set)
    declared: dict[str, Location] = field(default_factory=dict)
    broken: set[str] = field(default_factory=set)  # names whose mistake is already reported
    used: set[str | Scalar] = field(default_factory=set)
    program: list[Statement] = field(default_factory=list)
    proven: set[Expr] = field(default_factory=set)  # guards that the host has surely passed
    _checked: set[tuple[Expr, Loop | None]] = field(default_factory=set)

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
        return name

    def add_tensor(self, tensor: Tensor) -> None:
        self.values[tensor.name] = tensor.ref
        self.tensors[tensor.ref.value] = tensor
        if tensor.optional:
            self.optional.add(tensor.name)

    def passed(self, value: Expr, each: Loop | None = None, when: Expr = ex.TRUE) -> Expr:
        """Have the host run the guards of `value`, which is then safe to use without them."""
        guarded = value if when is ex.TRUE else ex.alike(value, "if", when, value, _blank(value))
        if value.can_fail and (guarded, each) not in self._checked:
            self._checked.add((guarded, each))
            self.program.append(Check(guarded, each))
            if each is None:
                self._prove(guarded)
        return value.bare

    def _prove(self, value: Expr) -> None:
        if value.can_fail and value not in self.proven:
            self.proven.add(value)
            surely_run = {"if": 1, "and": 1, "or": 1, "guard": 2}.get(value.op)
            for operand in value.args[:surely_run]:
                self._prove(operand)


def _blank(value: Expr) -> Expr:
    return ex.TRUE if value.kind is ex.Kind.BOOL else ex.const(0, value.kind)


@dataclass(frozen=True)
class Scope:
    op: Draft
    macros: Mapping[str, Macro] = field(default_factory=dict)
    loops: Mapping[str, Expr] = field(default_factory=dict)
    params: Mapping[str, Expr] = field(default_factory=dict)
    given: frozenset[str] = frozenset()
    in_kernel: bool = False
    expanding: tuple[str, ...] = ()
    folds: int = 0  # around the expression

    def assuming(self, condition: Expr, holds: bool = True) -> Scope:
        return replace(self, given=self.given | ex.known_given(condition, holds))

    def inside(self, *loops: Loop | None) -> Scope:
        return replace(self, loops={**self.loops, **{x.name: x.var for x in loops if x}})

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
            with self.op.report.attempt():
                match = re.fullmatch(r"(\w+)\s*(?:\((.*)\))?", key.text)
                if not match:
                    raise Mistake(key.location, "expected a name, or a name with (parameters)")
                name = scope.fresh(key.part(*match.span(1)))
                params = tuple(
                    self.op.fresh(key.part(match.start(2) + p.start(), match.start(2) + p.end()))
                    for p in re.finditer(r"[^,\s]+", match[2] or "")
                )
                macro = Macro(key, params, fields.scalar(body, "an expression"))
                scope = replace(scope, macros={**scope.macros, name: macro})
        return scope

    def report_unused(self, outer: Scope) -> None:
        """An unused `let` has never been checked, so it cannot stay."""
        for name, macro in self.macros.items():
            if name not in outer.macros and macro.key not in self.op.used:
                self.op.report.add(Mistake(macro.key.location, f"'{name}' is never used"))
