"""The functions of the expression language. Each gets the call's text, then its arguments."""

from __future__ import annotations

import ast
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from .. import expr as ex
from ..expr import Expr, Kind
from . import access
from . import arithmetic as ar
from .access import View

if TYPE_CHECKING:
    from .expressions import Reader

EXACT: dict[type, str] = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul"}


def _given(reader: Reader, _: str, what: ast.expr) -> Expr:
    if isinstance(what, ast.Name) and reader.symbol(what) and what.id in reader.op.optional:
        return access.is_given(reader.op.values[what.id])
    raise reader.source.mistake(what, f"'{reader.text(what)}' is not an optional argument")


def _len(reader: Reader, _: str, what: ast.expr) -> Expr:
    value = reader.read(what, Kind.TENSOR, Kind.TENSORS, Kind.INTS)
    if value.kind is Kind.INTS:
        return reader.op.list_lengths[value.core.value]
    view = View.of(reader.op, value)
    return view.tensor.each.count if view.tensor.each and not view.index else view.shape[0]


def _sum(reader: Reader, text: str, what: ast.expr) -> Expr:
    return ar.total(_sizes(reader, what), f"'{text}'")


def _min(reader: Reader, text: str, a: ast.expr, b: ast.expr) -> Expr:
    return ar.extreme("min", reader.read(a, *ex.NUMBERS), reader.read(b, *ex.NUMBERS), text)


def _max(reader: Reader, text: str, a: ast.expr, b: ast.expr) -> Expr:
    return ar.extreme("max", reader.read(a, *ex.NUMBERS), reader.read(b, *ex.NUMBERS), text)


def _float(reader: Reader, text: str, value: ast.expr) -> Expr:
    return ar.convert(reader.read(value, *ex.NUMBERS), Kind.FLOAT, text)


def _unsigned(reader: Reader, _: str, value: ast.expr) -> Expr:
    return access.as_unsigned(reader.read(value, *ex.INTEGERS))


def _wrap(reader: Reader, text: str, tree: ast.expr) -> Expr:
    if isinstance(tree, ast.BinOp) and type(tree.op) in EXACT:
        a, b = _wrap(reader, text, tree.left), _wrap(reader, text, tree.right)
        kind = Kind.UINT if Kind.UINT in (a.kind, b.kind) else Kind.INT
        return ex.node("wrapping", kind, a, b, value=EXACT[type(tree.op)])
    value = reader.read(tree, *ex.INTEGERS)
    return ex.alike(value, "wrap", value)


def _overflows(reader: Reader, _: str, tree: ast.expr) -> Expr:
    if not isinstance(tree, ast.BinOp) or type(tree.op) not in EXACT:
        raise reader.source.mistake(tree, "expected a sum, a difference or a product")
    return ar.overflows(EXACT[type(tree.op)], *reader.operands(tree, ex.INTEGERS))


def _muldiv(reader: Reader, text: str, a: ast.expr, b: ast.expr, divisor: ast.expr) -> Expr:
    x, y, z = (reader.read(tree, *ex.INTEGERS) for tree in (a, b, divisor))
    return ar.muldiv(x, y, z, text)


def _search(reader: Reader, text: str, table: ast.expr, key: ast.expr) -> Expr:
    view = reader.readable(table, reader.read(table, Kind.TENSOR))
    known = reader.op.contents.get(view.tensor.name)
    if known is None or not known.ascending:
        hint = "give it 'holds: offsets' or 'holds: ascending'"
        raise reader.source.mistake(table, f"'{view.tensor.name}' may not be sorted", hint)
    wanted = ar.convert(reader.read(key, *ex.INTEGERS), Kind.UINT, text)
    size = view.shape[0]
    span = (0 if size.low > 0 else -1, max(size.high - 1, 0))
    found = ex.node("search", Kind.INT, view.expr, wanted, span=span, below=size.bare)
    if known.from_zero:
        return found
    first = access.load(reader.op, view, ex.ZERO)
    reached = ex.both(ar.compare("gt", size, ex.ZERO), ar.compare("le", first, wanted))
    return ar.choose(reached, found, ex.const(-1))


def _start(reader: Reader, _: str, lengths: ast.expr, segment: ast.expr) -> Expr:
    view = reader.readable(lengths, reader.read(lengths, Kind.TENSOR))
    known = reader.op.contents.get(view.tensor.name)
    if known is None or known.starts is None:
        hint = "give it 'holds: lengths'"
        raise reader.source.mistake(lengths, f"'{view.tensor.name}' does not hold lengths", hint)
    index, size = reader.read(segment, *ex.INTEGERS), known.starts.shape[0]
    inside = access.index_into(reader.op, index, reader.text(segment), size, *view.extent_reason())
    return access.load(reader.op, View.generic(known.starts), inside)


def _position(reader: Reader, _: str, var: ast.expr) -> Expr:
    name = f"{reader.text(var)}_position_"
    if name not in reader.scope.loops:
        hint = "it needs the variable of a loop like 'i in N, lengths[b] at a time'"
        raise reader.source.mistake(var, f"'{reader.text(var)}' has no position here", hint)
    return reader.scope.loops[name]


def _product(reader: Reader, text: str, what: ast.expr) -> Expr:
    ends = [ex.ZERO, ex.const(ex.INT_MAX)]
    if isinstance(what, ast.Subscript) and isinstance(what.slice, ast.Slice):
        if what.slice.step:
            raise reader.unsupported(what)
        for side, end in enumerate((what.slice.lower, what.slice.upper)):
            if end is not None:
                ends[side] = ar.convert(reader.read(end, *ex.INTEGERS), Kind.INT, text)
        what = what.value
    return ar.product(_sizes(reader, what), ends[0], ends[1], f"'{text}'")


def _sizes(reader: Reader, what: ast.expr) -> Expr:
    values = reader.read(what, Kind.INTS)
    if values.low < 0:
        raise reader.source.mistake(what, "expected a list of sizes", "add 'holds: at least 0'")
    return values


def _fits(reader: Reader, _: str, tensor: ast.expr, value: ast.expr) -> Expr:
    view = View.of(reader.op, reader.read(tensor, Kind.TENSOR))
    if view.index is not None or access.element_kind(view.tensor) is not Kind.INT:
        raise reader.source.mistake(tensor, "expected a whole tensor of integers")
    number = ar.convert(reader.read(value, *ex.INTEGERS), Kind.INT, reader.text(value))
    return ex.node("fits", Kind.BOOL, view.tensor.ref, number)


def _fold(reader: Reader, text: str, function: ast.expr, start: ast.expr, count: ast.expr) -> Expr:
    name, scope = reader.text(function), reader.scope
    if name not in scope.macros or len(scope.macros[name].params) != 2:
        hint = "define it under 'let' as name(value, index)"
        raise reader.source.mistake(function, f"'{name}' is not a function of two values", hint)
    reader.require_kernel(function, "fold()")
    first = reader.read(start, *ex.NUMBERS)
    turns = ar.convert(reader.read(count, *ex.INTEGERS), Kind.INT, text)
    # Named by depth, so that two uses of one fold are one node and are computed once.
    names = [f"{param}{scope.folds}_" for param in scope.macros[name].params]
    bound = [ex.name(names[0], first.kind), ex.counter(names[1], turns)]
    inner = reader.under(replace(scope, folds=scope.folds + 1))
    body = inner.expand(function, name, scope.macros[name], bound)
    if body.kind not in (ex.NUMBERS if first.kind is Kind.FLOAT else ex.INTEGERS):
        raise reader.source.mistake(
            function, f"'{name}' must give {first.kind.value}, as it starts"
        )
    return ex.node("fold", first.kind, first, turns, ar.convert(body, first.kind, text), *bound)


def _abs(reader: Reader, text: str, what: ast.expr) -> Expr:
    value = reader.read(what, *ex.NUMBERS)
    if value.kind is Kind.UINT:
        return value
    return ar.extreme("max", value, ar.exact("sub", ex.ZERO, value, text), text)


def _int(reader: Reader, text: str, what: ast.expr) -> Expr:
    value = reader.read(what, *ex.NUMBERS)
    if value.kind is not Kind.FLOAT:
        return ar.convert(value, Kind.INT, text)
    reader.require_kernel(what, "int() of a float")
    end = float(1 << 63)
    inside = ex.both(
        ar.compare("ge", value, ex.const(-end)), ar.compare("lt", value, ex.const(end))
    )
    return ar.demand(ex.node("truncate", Kind.INT, value), inside, f"'{text}' does not fit int64")


def _of_a_float(name: str) -> Callable[..., Expr]:
    def function(reader: Reader, text: str, what: ast.expr) -> Expr:
        reader.require_kernel(what, f"{name}()")
        return ex.node(name, Kind.FLOAT, _float(reader, text, what))

    function.__name__ = name
    return function


_ALL: tuple[Callable[..., Expr], ...] = (
    *(_given, _len, _sum, _product, _min, _max, _float, _unsigned, _wrap, _overflows),
    *(_muldiv, _fits, _search, _start, _position, _fold, _abs, _int),
    *map(_of_a_float, ("sqrt", "exp", "log")),
)
FUNCTIONS = {function.__name__.removeprefix("_"): function for function in _ALL}
