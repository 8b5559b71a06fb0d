"""Matrices, and the product of a row with one.

The graph has no matrices. A product is the sum written out, over a new variable that takes the
place of the row's column:

    relu(x[i]) @ w[b]       sum(relu(x[i, k]) * w[b, k, column] for k in K)
    relu(x[i]) @ w[b].T     sum(relu(x[i, k]) * w[b, column, k] for k in K)

The second is the only load whose column is not its last index.
"""

from __future__ import annotations

from ..ir import access
from ..ir import arithmetic as ar
from ..ir import primitives as p
from ..ir.access import View
from ..ir.expr import Expr, Kind, Primitive, node, substitute, walk
from .scope import Draft

# (tensor, *indices): what lies under its last two sizes. Its value is whether it is transposed.
_MATRIX = Primitive("matrix")


def matrix(op: Draft, view: View, indices: list[tuple[Expr, str]]) -> Expr:
    leading = access.guarded_indices(op, view, indices)
    return node(_MATRIX, Kind.MATRIX, view.expr, *leading, value=False)


def transposed(value: Expr) -> Expr:
    return node(_MATRIX, Kind.MATRIX, *value.stripped.args, value=not value.stripped.value)


def sizes(op: Draft, value: Expr) -> tuple[Expr, Expr]:
    """How many rows it has, and their width."""
    *_, rows, width = View.of(op, value.stripped.args[0]).shape
    return (width, rows) if value.stripped.value else (rows, width)


def product(op: Draft, row: Expr, value: Expr) -> Expr:
    """The row must have a column for each row of the matrix."""
    assert row.column is not None
    (tensor, *leading), is_transposed = value.stripped.args, value.stripped.value
    view, column = View.of(op, tensor), op.column(sizes(op, value)[1])
    var = _summed_variable(op, row, row.column)
    place = p.at([*leading, *((column, var) if is_transposed else (var, column))], view.shape)
    entry = ar.counted(access.load(op, view, place))
    return p.reduce(p.SUM, p.mul(substitute(row, {row.column.name: var}), entry), var)


def _summed_variable(op: Draft, row: Expr, column: Expr) -> Expr:
    """The first for this width that no product within the row has, so that equal products are
    one node."""
    taken = {var for expr in walk(row) for var in expr.bound}
    known = op.ranges.setdefault(column, [])
    if taken.issuperset(known):
        known.append(p.index(op.unused_variable("k_"), column.stop))
    return next(var for var in known if var not in taken)
