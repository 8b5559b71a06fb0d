"""`row_gather` and its adjoint `row_scatter_add`: single rows, picked by number."""

from __future__ import annotations

import ast
from dataclasses import dataclass

from ... import expr as ex
from ...diagnostics import Mistake
from ...expr import Expr, Kind
from ...model import Loop, Move, Step
from ...nodes import Node, Scalar
from .. import access
from ..access import View
from ..expressions import Source, expression
from ..scope import Scope
from ..step import StepReader


@dataclass(frozen=True)
class _Row:
    """`tensor[row]`, or `tensor[group][row]`."""

    tensor: Scalar
    row: Scalar


def _row(node: Node, group: Loop | None) -> _Row:
    source = Source(node)
    tree = source.tree
    form = f"tensor[{group.name}][row]" if group else "tensor[row]"
    if isinstance(tree, ast.Subscript):
        base = tree.value
        if group and isinstance(base, ast.Subscript):
            base = base.value if source.part(base.slice).text == group.name else base
        if isinstance(base, ast.Name) and (base is not tree.value) == (group is not None):
            return _Row(source.part(base), source.part(tree.slice))
    raise Mistake(node.location, f"expected a row, written as {form}")


def _read(step: StepReader, pattern: str, gathers: bool) -> Step:
    op, entry, nodes = step.op, step.entry, step.loop_nodes(2)
    group = step.loop(nodes[0]) if len(nodes) == 2 else None
    pick = step.loop(nodes[-1], group)
    origin, destination = _row(entry["from"], group), _row(entry["into"], group)
    value = expression(step.host, origin.tensor, Kind.TENSORS if group else Kind.TENSOR)
    tensors = View.of(op, value).tensor, step.result(destination.tensor)
    views = []
    for tensor, row in zip(tensors, (origin, destination), strict=True):
        count = tensor.each.count if tensor.each else None
        if not (count and group and ex.same(count, group.count)) and (count or group):
            raise Mistake(row.tensor.location, f"'{tensor.name}' must have one item per group")
        views.append(View(tensor.ref, tensor, group.var if group else None))
    source, target = views
    step.check_rows(target, source, destination.tensor)
    if not gathers:
        step.check_summable(source.tensor, origin.tensor)

    table, picked = (source, target) if gathers else (target, source)
    chosen, in_order = (origin, destination) if gathers else (destination, origin)
    if in_order.row.text != pick.name or not ex.same(picked.shape[0], pick.count):
        hint = f"it needs one row for each turn of the loop, and the row [{pick.name}]"
        raise Mistake(in_order.row.location, f"'{picked.tensor.name}' is not walked in order", hint)

    def values(scope: Scope) -> dict[str, Expr]:
        row, text = expression(scope, chosen.row, *ex.INTEGERS), chosen.row.text
        return {"row": access.index_into(op, row, text, table.shape[0], *table.extent_reason())}

    outer = group.var if group else ex.counter("group_", ex.ONE)
    return step.finish(
        pattern,
        {"compute": step.function([outer, pick.var], values)},
        sizes={},
        moves=(Move(target.tensor, source.tensor),),
        group=outer,
        rounds=not gathers,
    )


def read_gather(step: StepReader) -> Step:
    return _read(step, "row_gather", gathers=True)


def read_scatter_add(step: StepReader) -> Step:
    return _read(step, "row_scatter_add", gathers=False)
