"""Reads the expression in a field of the YAML."""

from __future__ import annotations

import re

from ..diagnostics import Mistake
from ..ir import access
from ..ir import arithmetic as ar
from ..ir import expr as ex
from ..ir import primitives as p
from ..ir.access import View
from ..ir.expr import Expr, Kind
from ..nodes import Node, Scalar
from . import fields
from .functions import FUNCTIONS
from .reader import Reader, Source
from .scope import Scope


def expression(scope: Scope, node: Node, *kinds: Kind) -> Expr:
    source = Source(node)
    return Reader(scope, source, FUNCTIONS).read(source.tree, *kinds)


def condition(scope: Scope, node: Node | None) -> Expr:
    return p.TRUE if node is None else expression(scope, node, Kind.BOOL)


def integer(scope: Scope, node: Node) -> Expr:
    value = expression(scope, node, *ex.INTEGERS)
    return ar.convert(value, Kind.INT, fields.scalar(node).text)


def length_of(scope: Scope, node: Node) -> Expr:
    """An integer, guarded not to be negative."""
    return access.non_negative(scope.op, integer(scope, node), fields.scalar(node).text.strip())


def index_below(scope: Scope, node: Node, size: Expr, *reason: ar.Piece) -> Expr:
    """An integer, guarded to be from 0 to below `size`."""
    value = expression(scope, node, *ex.INTEGERS)
    return access.index_into(scope.op, value, fields.scalar(node).text.strip(), size, *reason)


def view_of(scope: Scope, node: Node, *, or_list: bool = False) -> View:
    kinds = (Kind.TENSOR, Kind.TENSORS) if or_list else (Kind.TENSOR,)
    return View.of(scope.op, expression(scope, node, *kinds))


def part_of(scope: Scope, node: Node) -> View | None:
    source = Source(node)
    return Reader(scope, source, FUNCTIONS).part(source.tree)


def requirement(scope: Scope, key: Scalar, message: Node) -> Expr:
    """One entry of a `require`: a condition, and a message with {expressions} in it."""
    text = fields.scalar(message, "a message")
    pieces: list[ar.Piece] = []
    for match in re.finditer(r"\{\{|\}\}|\{([^{}]*)\}|[^{}]+|.", text.text.rstrip()):
        if match[1] is not None:
            pieces.append(expression(scope, text.part(*match.span(1)), *ex.INTEGERS))
        elif match[0] in ("{", "}"):
            at = text.locate(match.start(), 1)
            raise Mistake(at, f"a lone '{match[0]}'", "double it to have it printed")
        else:
            pieces.append(match[0][0] if match[0] in ("{{", "}}") else match[0])
    if len({piece for piece in pieces if isinstance(piece, Expr)}) > p.MAX_MESSAGE_VALUES:
        raise Mistake(text.location, f"a message can show {p.MAX_MESSAGE_VALUES} values at most")
    if (holds := condition(scope, key)).column:
        raise Mistake(key.location, "expected one condition, but this is a row of them")
    return ar.check(holds, *pieces)
