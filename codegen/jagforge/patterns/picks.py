"""`row_gather` and its adjoint `row_scatter_add`: single rows, picked by number."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from ..diagnostics import Mistake
from ..frontend import access
from ..frontend.access import View
from ..frontend.expressions import Source, expression
from ..frontend.scope import Scope
from ..ir import primitives as p
from ..ir.algebra import same
from ..ir.expr import INTEGERS, Expr, Kind
from ..ir.step import Call, Launch, Move, Operand, Sink, Step
from ..ir.tensor import Tensor
from ..nodes import Node, Scalar
from . import Pattern

if TYPE_CHECKING:
    from ..derive.backward import Backward
    from ..frontend.step import StepReader
    from ..reference.buffers import Buffer
    from ..reference.steps import StepRun


@dataclass(frozen=True)
class _Picks(Sink):
    """The levels are groups and picks. Each iteration names a `row`."""

    move: Move

    grouped = True

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return (self.move.target,)

    @property
    def moves(self) -> tuple[Move, ...]:
        return (self.move,)

    def picked(self, run: StepRun) -> Iterator[tuple[Buffer, Buffer, list[int]]]:
        compute, levels = run.function("compute"), run.step.levels
        targets, sources = (side if isinstance(side, list) else [side] for side in run.moves[0])
        for (group,) in run.iterations(levels[:1]):
            rows = [compute(group, *pick)["row"] for pick in run.iterations(levels[1:])]
            yield targets[group], sources[group], rows

    def launch(self, step: Step) -> Launch:
        sides = {"targets": self.move.target, "sources": self.move.source}
        lists = {n: t.ref if t.each else Call("jf::as_list", (t.rows(),)) for n, t in sides.items()}
        operands = tuple(Operand("jf::TensorList", name, items) for name, items in lists.items())
        return Launch(f"jf::{self.schedule}", operands)

    def adjoint(self, step: Step, back: Backward) -> None:
        for move in back.reversed_moves(self.moves):
            sink = RowScatterAdd(move) if isinstance(self, RowGather) else RowGather(move)
            if sink.rounds:
                back.require_summable(move.target)
            back.add(replace(step, title="", sink=sink, when=move.target.when))


@dataclass(frozen=True)
class RowGather(_Picks):
    schedule = "row_gather"

    def interpret(self, run: StepRun) -> None:
        for target, source, rows in self.picked(run):
            target.gather(source, rows)


@dataclass(frozen=True)
class RowScatterAdd(_Picks):
    schedule, rounds = "row_scatter_add", True

    def interpret(self, run: StepRun) -> None:
        for target, source, rows in self.picked(run):
            target.sum_of(source, rows)


@dataclass(frozen=True)
class _Row:
    """`tensor[row]`, or `tensor[group][row]`."""

    tensor: Scalar
    row: Scalar


def _row(at: Node, group: Expr | None) -> _Row:
    source = Source(at)
    tree = source.tree
    form = f"tensor[{group.name}][row]" if group else "tensor[row]"
    if isinstance(tree, ast.Subscript):
        base = tree.value
        if group and isinstance(base, ast.Subscript):
            base = base.value if source.part(base.slice).text == group.name else base
        if isinstance(base, ast.Name) and (base is not tree.value) == (group is not None):
            return _Row(source.part(base), source.part(tree.slice))
    raise Mistake(at.location, f"expected a row, written as {form}")


def _read(gathers: bool, step: StepReader) -> None:
    op, entry, nodes = step.op, step.entry, step.loop_nodes(2)
    group = step.loop(nodes[0]) if len(nodes) == 2 else None
    step.levels[:] = [group or p.index("group_", p.ONE)]
    pick = step.loop(nodes[-1], group)
    origin, destination = _row(entry["from"], group), _row(entry["into"], group)
    value = expression(step.host, origin.tensor, Kind.TENSORS if group else Kind.TENSOR)
    tensors = View.of(op, value).tensor, step.result(destination.tensor)
    for tensor, row in zip(tensors, (origin, destination), strict=True):
        count = tensor.each.stop if tensor.each else None
        if not (count and group and same(count, group.stop)) and (count or group):
            raise Mistake(row.tensor.location, f"'{tensor.name}' must have one item per group")
    source, target = (View(tensor.ref, tensor, group) for tensor in tensors)
    step.check_rows(target, source, destination.tensor)
    if not gathers:
        step.check_summable(source.tensor, origin.tensor)

    table, picked = (source, target) if gathers else (target, source)
    chosen, in_order = (origin, destination) if gathers else (destination, origin)
    if in_order.row.text != pick.name or not same(picked.shape[0], pick.stop):
        text = f"'{picked.tensor.name}' must have one row for each '{pick.name}'"
        hint = f"index it with [{pick.name}], and give it the loop's size as its first"
        raise Mistake(in_order.row.location, text, hint)

    def values(scope: Scope) -> dict[str, Expr]:
        row, text = expression(scope, chosen.row, *INTEGERS), chosen.row.text
        return {"row": access.index_into(op, row, text, table.shape[0], *table.extent_reason())}

    sink = (RowGather if gathers else RowScatterAdd)(Move(target.tensor, source.tensor))
    step.add(sink, [target.tensor], compute=step.function(values))


PATTERNS = {
    "row_gather": Pattern(partial(_read, True), ("from", "into")),
    "row_scatter_add": Pattern(partial(_read, False), ("from", "into")),
}
