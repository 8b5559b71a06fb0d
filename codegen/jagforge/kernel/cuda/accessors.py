"""How statements read rows and numbers: see cuda/rows/formats.cuh."""

from __future__ import annotations

from ...ir.expr import Expr, Kind, Primitive, Syntax, node
from ..targets import TYPES


def _method(name: str) -> Primitive:
    """The value of such a node is its accessor."""

    def form(expr: Expr) -> Syntax:
        operands = ", ".join(f"{{{at}}}" for at in range(len(expr.args)))
        return Syntax(f"{expr.value}::{name}({operands})")

    return Primitive(name, cpp=form)


LOAD = _method("load")  # (tensor, position) of a number, or (tensor, start, column) of a row
FETCH = _method("fetch")  # the same, and of a row perhaps whether it is wanted
WIDENED = _method("widened")  # (tensor, what was fetched)
KEPT = Primitive("kept", cpp=Syntax("{0}.get(team, {1}.chunk)"))  # (table, column); always safe


def load(accessor: str, kind: Kind, *operands: Expr) -> Expr:
    return node(LOAD, kind, *operands, value=accessor)


def number(kind: Kind, tensor: Expr, position: Expr) -> Expr:
    """From a tensor of any dtype."""
    return load(f"teams::Numbers<{TYPES[kind]}>", kind, tensor, position)
