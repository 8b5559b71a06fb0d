"""An op's program while it is being written: by the front end, by `derive` or by a pass."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from .. import dtypes
from ..dtypes import DType
from . import arithmetic as ar
from . import primitives as p
from .algebra import same
from .analysis import passed, unused_name
from .expr import FLOATS, NON_NEGATIVE, Expr, Kind, node, walk_with_facts
from .graph import Bind, Check, Op, Statement, Total
from .step import ON_CPU, Step
from .tensor import Contents, Role, Tensor
from .traverse import exprs_in

_DEVICE = Bind(ON_CPU.name, p.IS_CPU, of_device=True)  # first in a program that asks for it


def dtype_for(kind: Kind) -> DType:
    """The dtype of a temporary that holds numbers of this kind without loss."""
    if kind in FLOATS:
        return dtypes.BY_NAME["float64"]
    return dtypes.BY_NAME["bool"] if kind is Kind.BOOL else dtypes.INT64


@dataclass(kw_only=True)
class Builder:
    program: list[Statement] = field(default_factory=list)
    tensors: dict[str, Tensor] = field(default_factory=dict)
    contents: dict[str, Contents] = field(default_factory=dict)
    list_lengths: dict[str, Expr] = field(default_factory=dict)
    columns: dict[str, Expr] = field(default_factory=dict)  # one for each width of row
    names: set[str] = field(default_factory=set)  # all that are taken
    _checked: set[tuple[Expr, Expr | None]] = field(default_factory=set)

    @staticmethod
    def of(op: Op) -> Builder:
        """With the op's tensors and names, and an empty program. `finish` gives the new op."""
        variables = [e for e in walk_with_facts(*exprs_in(op.program)) if e.op.variable]
        names = {e.name for e in variables}
        names.update(s.name for s in op.program if isinstance(s, Bind | Total))
        names.update(arg.name for arg in op.args)
        names.update(tensor.name for tensor in op.tensors.values())
        return Builder(
            tensors={**op.tensors},
            contents={**op.contents},
            list_lengths={**op.lengths},
            columns={e.name: e for e in variables if e.op is p.COLUMN},
            names=names,
        )

    def finish(self, op: Op) -> Op:
        program = tuple(self.program)
        if _DEVICE not in program and any(isinstance(s, Step) and s.device for s in program):
            program = (_DEVICE, *program)
        return replace(op, program=program, tensors=self.tensors, contents=self.contents)

    def unused(self, stem: str) -> str:
        """`stem`, or a name like it that means nothing yet."""
        name = unused_name(stem, [*self.names, *self.tensors])
        self.names.add(name)
        return name

    def temporary(self, stem: str, size: Expr, when: Expr, kind: Kind = Kind.INT) -> Tensor:
        """A new vector, which exists only if `when` holds."""
        tensor = Tensor(self.unused(stem), (dtype_for(kind),), (size,), Role.TEMPORARY, when)
        self.tensors[tensor.name] = tensor
        return tensor

    def column(self, width: Expr) -> Expr:
        """The variable that runs along rows of this width."""
        found = next((c for c in self.columns.values() if same(c.stop, width)), None)
        if found is None:
            found = node(p.COLUMN, Kind.INT, p.ZERO, width, value=self.unused("column_"))
            self.columns[found.name] = found
        return found

    def passed(self, value: Expr, each: Expr | None = None, when: Expr = p.TRUE) -> Expr:
        """Has the host run the guards of `value`, which is then safe to use without them."""
        guarded = p.choice(when, value, p.blank(value))
        if value.can_fail and (guarded, each) not in self._checked:
            self._checked.add((guarded, each))
            self.program.append(Check(guarded, each))
        return passed(value)

    def iterations(self, levels: Iterable[Expr], when: Expr) -> Expr:
        """Has the host count the iterations of a rectangular nest, which may overflow."""
        count = ar.volume([level.stop for level in levels], "the number of iterations")
        return self.passed(count, when=when)

    def sum_over(self, each: Expr, size: Expr, text: str, when: Expr) -> Expr:
        """Has the host add up a size that each item of a list has."""
        sizes = p.name(self.unused("sizes_"), Kind.INTS, NON_NEGATIVE)
        self.program.append(Bind(sizes.name, p.choice(when, size, p.ZERO), each))
        return self.passed(ar.total(sizes, text))


def rewrite_steps(op: Op, rewrite: Callable[[Builder, Step], Iterable[Statement]]) -> Op:
    """With what `rewrite` gives in place of each step, after anything that it adds meanwhile."""
    builder = Builder.of(op)
    for statement in op.program:
        new = list(rewrite(builder, statement)) if isinstance(statement, Step) else [statement]
        builder.program += new
    return builder.finish(op)
