"""The op that is being checked, and the names that one of its expressions can see."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from ..diagnostics import Location, Mistake, Report
from ..dtypes import DType
from ..ir import expr as ex
from ..ir import primitives as p
from ..ir.algebra import same
from ..ir.analysis import known_given, passed, unused_name
from ..ir.expr import Expr, walk_with_facts
from ..ir.graph import Bind, Check, Op, Statement, Total
from ..ir.tensor import Contents, Tensor
from ..ir.traverse import exprs_in
from ..nodes import Node, Scalar
from . import arithmetic as ar
from . import fields

if TYPE_CHECKING:
    from ..patterns import Pattern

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
    patterns: Mapping[str, Pattern | None] = field(default_factory=dict)
    callee: Callable[[Scalar], Op] | None = None  # finds another op, while the files are read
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
    columns: dict[str, Expr] = field(default_factory=dict)  # one for each width of row
    ranges: dict[tuple[Expr, Expr], list[Expr]] = field(default_factory=dict)  # their variables
    generated: set[str] = field(default_factory=set)
    _checked: set[tuple[Expr, Expr | None]] = field(default_factory=set)

    @classmethod
    def of(cls, op: Op) -> Draft:
        """For a pass that writes the op's program anew."""
        draft = cls(op.name, Report(), {}, tensors={**op.tensors}, contents={**op.contents})
        draft.list_lengths.update(op.lengths)
        exprs = walk_with_facts(*exprs_in(op.program))
        draft.generated.update(e.name for e in exprs if e.op.variable)
        draft.generated.update(s.name for s in op.program if isinstance(s, Bind | Total))
        draft.generated.update(arg.name for arg in op.args)
        draft.generated.update(tensor.name for tensor in op.tensors.values())
        return draft

    def changed(self, op: Op) -> Op:
        return replace(
            op, program=tuple(self.program), tensors=self.tensors, contents=self.contents
        )

    def sum_over(self, each: Expr, size: Expr, text: str, when: Expr) -> Expr:
        """Has the host add up a size that each item of a list has."""
        sizes = p.name(self.unused("sizes_"), ex.Kind.INTS, ex.NON_NEGATIVE)
        self.program.append(Bind(sizes.name, p.choice(when, size, p.ZERO), each))
        return self.passed(ar.total(sizes, text))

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

    def unused(self, stem: str) -> str:
        """`stem`, or a name like it that means nothing yet."""
        name = unused_name(stem, [*self.declared, *self.tensors, *self.generated])
        self.generated.add(name)
        return name

    def column(self, width: Expr) -> Expr:
        """The variable that runs along rows of this width."""
        found = next((c for c in self.columns.values() if same(c.stop, width)), None)
        if found is None:
            found = ex.node(p.COLUMN, ex.Kind.INT, p.ZERO, width, value=self.unused("column_"))
            self.columns[found.name] = found
        return found

    def passed(self, value: Expr, each: Expr | None = None, when: Expr = p.TRUE) -> Expr:
        """Have the host run the guards of `value`, which is then safe to use without them."""
        guarded = p.choice(when, value, p.blank(value))
        if value.can_fail and (guarded, each) not in self._checked:
            self._checked.add((guarded, each))
            self.program.append(Check(guarded, each))
        return passed(value)


@dataclass(frozen=True)
class Scope:
    op: Draft
    macros: Mapping[str, Macro] = field(default_factory=dict)
    loops: Mapping[str, Expr] = field(default_factory=dict)
    params: Mapping[str, Expr] = field(default_factory=dict)
    given: frozenset[str] = frozenset()
    in_kernel: bool = False
    has_rows: bool = False  # the step can compute on rows, and reduce
    open_variables: tuple[Expr, ...] = ()  # of the generators around it, even if hidden by a name
    expanding: tuple[str, ...] = ()
    folds: int = 0  # around the expression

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
            with self.op.report.attempt():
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

    def note_uses(self, outer: Scope) -> None:
        """Of the `let`s that it has beyond `outer`. Several ops may share one, by `extends` or by
        an anchor, so it is unused only if none of them uses it."""
        for name, macro in self.macros.items():
            if name not in outer.macros:
                self.op.report.note_use(macro.key.location, name, macro.key in self.op.used)
