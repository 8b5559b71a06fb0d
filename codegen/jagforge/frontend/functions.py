"""The functions of the expression language. Each gets the call's text, then its arguments.

A function of one float needs no entry here: `FUNCTIONS` of ir/primitives.py has those.
"""

from __future__ import annotations

import ast
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from ..ir import access
from ..ir import arithmetic as ar
from ..ir import primitives as p
from ..ir.access import View
from ..ir.expr import FLOATS, INT_MAX, INTEGERS, NUMBERS, Expr, Kind, Primitive, Rule, node
from ..ir.groups import counter_of
from . import draws, ranges
from .reader import EXACT, Reader

_SOFTPLUS_THRESHOLD = 20.0  # as in torch


def _given(reader: Reader, _: str, what: ast.expr) -> Expr:
    if isinstance(what, ast.Name) and reader.symbol(what) and what.id in reader.op.optional:
        return p.test(p.GIVEN, reader.op.values[what.id])
    raise reader.source.mistake(what, f"'{reader.text(what)}' is not an optional argument")


def _len(reader: Reader, text: str, what: ast.expr) -> Expr:
    if part := reader.part(what):
        return part.shape[0]
    if (name := reader.parts_named(what)) and (each := reader.op.parts[name].declared.each):
        return each.stop
    value = reader.read(what, Kind.TENSOR, Kind.TENSORS, Kind.INTS, Kind.RANGE)
    if value.kind is Kind.RANGE:
        return ranges.length(value.stripped, text)
    if value.kind is Kind.INTS:
        return reader.op.list_lengths[value.stripped.name]
    view = View.of(reader.op, value)
    size = view.tensor.each.stop if view.tensor.each and not view.index else view.shape[0]
    # The checks behind an optional tensor's sizes have run only if it is there.
    return access.unwrapped(size, view.tensor.ref) if view.tensor.optional and size.args else size


def _sum(reader: Reader, text: str, what: ast.expr) -> Expr:
    if isinstance(what, ast.GeneratorExp):
        return ranges.reduction(reader, p.SUM, what, text)
    if reader.scope.has_rows and reader.read(what).kind is not Kind.INTS:
        return ranges.along_row(reader, p.SUM, what)
    return ar.total(_sizes(reader, what), f"'{text}'")


def _extreme(op: Primitive, reducer: p.Reducer) -> Callable[..., Expr]:
    def function(reader: Reader, text: str, a: ast.expr, b: ast.expr | None = None) -> Expr:
        if b is not None:
            return ar.extreme(op, reader.read(a, *NUMBERS), reader.read(b, *NUMBERS), text)
        if isinstance(a, ast.GeneratorExp):
            return ranges.reduction(reader, reducer, a, text)
        return ranges.along_row(reader, reducer, a)

    return function


def _dot(reader: Reader, _: str, a: ast.expr, b: ast.expr) -> Expr:
    x, y = ranges.row(reader, a), ranges.row(reader, b)
    assert x.column is not None
    if x.column is not y.column:
        return p.mul(x, y)  # which the reader refuses, with both widths
    return p.reduce(p.SUM, p.mul(x, y), x.column)


def _float(reader: Reader, _: str, what: ast.expr) -> Expr:
    return ar.as_float(reader.read(what, *NUMBERS, Kind.BOOL))


def _detach(reader: Reader, _: str, what: ast.expr) -> Expr:
    value = reader.read(what, *NUMBERS)
    return node(p.DETACH, value.kind, value)


def _approximate(reader: Reader, _: str, what: ast.expr) -> Expr:
    value = reader.read(what, *FLOATS)
    if value.kind is Kind.REAL:
        hint = "apply it before the number meets a row, as in approximate(now - t[i]) * x[i]"
        raise reader.source.mistake(what, "this is computed from rows already", hint)
    return node(p.APPROXIMATE, value.kind, value)


def _unsigned(reader: Reader, _: str, value: ast.expr) -> Expr:
    return access.as_unsigned(reader.read(value, *INTEGERS))


def _wrap(reader: Reader, text: str, tree: ast.expr) -> Expr:
    if isinstance(tree, ast.BinOp) and type(tree.op) in EXACT:
        a, b = _wrap(reader, text, tree.left), _wrap(reader, text, tree.right)
        kind = Kind.UINT if Kind.UINT in (a.kind, b.kind) else Kind.INT
        return node(p.WRAPPING, kind, a, b, value=EXACT[type(tree.op)])
    if isinstance(tree, ast.BinOp) and isinstance(tree.op, ast.LShift):
        reader.require_kernel(tree, "an operation on bits")
        a, b = _wrap(reader, text, tree.left), reader.read(tree.right, *INTEGERS)
        value = ar.bitwise(p.SHIFT_LEFT, a, b, reader.text(tree))
    else:
        value = reader.read(tree, *INTEGERS)
    return node(p.WRAP, value.kind, value)


def _overflows(reader: Reader, _: str, tree: ast.expr) -> Expr:
    if not isinstance(tree, ast.BinOp) or type(tree.op) not in EXACT:
        raise reader.source.mistake(tree, "expected a sum, a difference or a product")
    return ar.overflows(EXACT[type(tree.op)], *reader.operands(tree, INTEGERS))


def _muldiv(reader: Reader, text: str, a: ast.expr, b: ast.expr, divisor: ast.expr) -> Expr:
    x, y, z = (reader.read(tree, *INTEGERS) for tree in (a, b, divisor))
    return ar.muldiv(x, y, z, text)


def _search(reader: Reader, text: str, table: ast.expr, key: ast.expr) -> Expr:
    view, known = reader.table(table)
    if not known.ascending:
        hint = "give it 'holds: offsets' or 'holds: ascending'"
        raise reader.source.mistake(table, f"'{view.tensor.name}' may not be sorted", hint)
    wanted, size = ar.convert(reader.read(key, *INTEGERS), Kind.UINT, text), view.shape[0]
    found = p.measure(p.SEARCH, access.with_facts(view, known), wanted, size)
    if known.from_zero:
        return found
    first = p.convert(p.measure(p.FIRST, view.expr), Kind.UINT)
    reached = p.both(p.test(p.GT, size, p.ZERO), p.test(p.LE, first, wanted))
    return p.choice(reached, found, p.const(-1))


def _start(reader: Reader, _: str, lengths: ast.expr, segment: ast.expr) -> Expr:
    view, known = reader.table(lengths)
    if known.starts is None:
        hint = "give it 'holds: lengths'"
        raise reader.source.mistake(lengths, f"'{view.tensor.name}' does not hold lengths", hint)
    index, size = reader.read(segment, *INTEGERS), known.starts.shape[0]
    inside = access.index_into(reader.op, index, reader.text(segment), size, *view.extent_reason())
    return access.load(reader.op, ranges.starts_view(view, known.starts), inside)


def _position(reader: Reader, _: str, what: ast.expr) -> Expr:
    if (var := counter_of(reader.op.program, reader.read(what, *INTEGERS))) is None:
        hint = "it needs the variable of a loop or of a generator"
        raise reader.source.mistake(what, f"'{reader.text(what)}' has no position here", hint)
    return p.position(var)


def _product(reader: Reader, text: str, what: ast.expr) -> Expr:
    ends = [p.ZERO, p.const(INT_MAX)]
    if isinstance(what, ast.Subscript) and isinstance(what.slice, ast.Slice):
        if what.slice.step:
            raise reader.unsupported(what)
        for side, end in enumerate((what.slice.lower, what.slice.upper)):
            if end is not None:
                ends[side] = reader.integer(end, text)
        what = what.value
    return ar.product(_sizes(reader, what), ends[0], ends[1], f"'{text}'")


def _sizes(reader: Reader, what: ast.expr) -> Expr:
    values = reader.read(what, Kind.INTS)
    if values.low < 0:
        raise reader.source.mistake(what, "expected a list of sizes", "add 'holds: at least 0'")
    return values


def _fits(reader: Reader, _: str, tensor: ast.expr, value: ast.expr) -> Expr:
    view = View.of(reader.op, reader.read(tensor, Kind.TENSOR))
    if view.index is not None or view.tensor.element_kind is not Kind.INT:
        raise reader.source.mistake(tensor, "expected a whole tensor of integers")
    return access.fits(view.tensor, reader.integer(value, reader.text(value)))


def _fold(reader: Reader, text: str, function: ast.expr, start: ast.expr, count: ast.expr) -> Expr:
    name, scope = reader.text(function), reader.scope
    if name not in scope.macros or len(scope.macros[name].params) != 2:
        hint = "define it under 'let' as name(value, index)"
        raise reader.source.mistake(function, f"'{name}' is not a function of two values", hint)
    reader.require_kernel(function, "fold()")
    first = reader.read(start, *NUMBERS)
    iterations = reader.integer(count, text)
    # Named by depth, so that two uses of one fold are one node and are computed once.
    names = [f"{param}{scope.folds}_" for param in scope.macros[name].params]
    bound = [p.name(names[0], first.kind), p.index(names[1], iterations)]
    inner = reader.under(replace(scope, folds=scope.folds + 1, has_rows=False))
    body = inner.expand(function, name, scope.macros[name], bound)
    if first.inexact or body.inexact:
        raise reader.source.mistake(function, "a fold cannot compute on rows or on their sums")
    if body.kind not in (NUMBERS if first.kind is Kind.FLOAT else INTEGERS):
        wanted = f"'{name}' must give {first.kind.value}, as it starts"
        raise reader.source.mistake(function, wanted)
    return node(p.FOLD, first.kind, first, ar.convert(body, first.kind, text), *bound)


def _abs(reader: Reader, text: str, what: ast.expr) -> Expr:
    value = reader.read(what, *NUMBERS)
    if value.kind is Kind.UINT:
        return value
    if value.kind in FLOATS:
        return p.apply(p.ABS, value)
    return ar.extreme(p.MAX, value, ar.exact(p.SUB, p.ZERO, value, text), text)


def _int(reader: Reader, text: str, what: ast.expr) -> Expr:
    value = ar.counted(reader.read(what, *NUMBERS, Kind.BOOL))
    if value.kind not in FLOATS:
        return ar.convert(value, Kind.INT, text)
    reader.require_kernel(what, "int() of a float")
    if value.column:
        raise reader.source.mistake(what, "expected a number, but this is a row")
    end = float(1 << 63)
    inside = p.both(ar.compare(p.GE, value, p.const(-end)), ar.compare(p.LT, value, p.const(end)))
    return ar.demand(node(p.TRUNCATE, Kind.INT, value), inside, f"'{text}' does not fit int64")


def _softplus(x: Expr) -> Expr:
    is_large = ar.compare(p.GT, x, p.const(_SOFTPLUS_THRESHOLD))
    return ar.choose(is_large, x, p.apply(p.LOG1P, p.apply(p.EXP, x)))


_OF_A_FLOAT: dict[str, Rule] = {
    **{name: partial(p.apply, op) for name, op in p.FUNCTIONS.items() if op is not p.NORMAL_CDF},
    "relu": partial(p.apply, p.RELU),
    "silu": lambda x: p.apply(p.SILU, x, p.apply(p.SIGMOID, x)),
    "gelu": lambda x: p.mul(x, p.apply(p.NORMAL_CDF, x)),
    "softplus": _softplus,
}


def _of_a_float(name: str) -> Callable[..., Expr]:
    def function(reader: Reader, text: str, what: ast.expr) -> Expr:
        reader.require_kernel(what, f"{name}()")
        return _OF_A_FLOAT[name](_float(reader, text, what))

    return function


_OWN: tuple[Callable[..., Expr], ...] = (
    *(_given, _len, _sum, _product, _float, _unsigned, _wrap, _overflows, _muldiv, _fits),
    *(_search, _start, _position, _fold, _abs, _int, _dot, _detach, _approximate),
)
FUNCTIONS: dict[str, Callable[..., Expr]] = {
    **{function.__name__.removeprefix("_"): function for function in _OWN},
    "min": _extreme(p.MIN, p.LEAST),
    "max": _extreme(p.MAX, p.GREATEST),
    "range": ranges.between,
    "segment": ranges.segment,
    "distinct": ranges.distinct,
    "occurrences": ranges.occurrences,
    "mean": ranges.mean,
    "uniform": draws.uniform,
    "dropout": draws.dropout,
    "round_randomly": draws.round_randomly,
    **{name: _of_a_float(name) for name in _OF_A_FLOAT},
}
