"""Reads `row_gather` and its adjoint `row_scatter_add`: single rows, picked by number."""

from __future__ import annotations

import ast
from dataclasses import dataclass
from functools import partial

from ...diagnostics import Mistake
from ...ir import primitives as p
from ...ir.access import View
from ...ir.algebra import same
from ...ir.expr import Expr, Kind
from ...ir.sinks import Direction, PickRows
from ...ir.step import Move
from ...nodes import Node, Scalar
from ..expressions import expression, index_below
from ..reader import Source
from ..scope import Scope
from ..step import Pattern, StepReader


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
        return {"row": index_below(scope, chosen.row, table.shape[0], *table.extent_reason())}

    direction = Direction.GATHER if gathers else Direction.ADD
    sink = PickRows((Move(target.tensor, source.tensor),), direction=direction)
    step.add(sink, [target.tensor], compute=step.function(values))


PATTERNS = {
    "row_gather": Pattern(partial(_read, True), ("from", "into")),
    "row_scatter_add": Pattern(partial(_read, False), ("from", "into")),
}
