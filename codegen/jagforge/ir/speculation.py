"""Makes an expression safe to evaluate where the program would not have.

A tiled kernel computes a query's row before it knows whether any key will need it. The checks of
`table[ids[i]]` may then not have run, so the read tests its own index:

    table[ids[i]] if 0 <= ids[i] < R else 0.0

Wherever the program does evaluate the expression, its value is the same.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache

from . import primitives as p
from . import slices
from .algebra import sizes_at
from .analysis import root_name, variables
from .expr import INTEGERS, Expr, Kind, node, walk
from .tensor import Tensor

_LARGEST = float(1 << 63)
_ARITHMETIC = {p.ADD: p.ADD, p.SUB: p.SUB, p.MUL: p.MUL, p.POSITION: p.SUB}


def is_unchecked(value: Expr) -> bool:
    """Whether it may be outside its stated range, where the program does not evaluate it."""
    ends = (end for var in variables(value) for end in var.args)
    return any(e.op.anchored or e.op is p.UNWRAP for e in walk(value, *ends))


def wrapping(value: Expr) -> Expr:
    """A sum, difference or product of integers that cannot overflow. Anything else as it is."""
    if value.op not in _ARITHMETIC or value.kind not in INTEGERS:
        return value
    return node(p.WRAPPING, value.kind, *value.args, value=_ARITHMETIC[value.op])


def truncated(number: Expr) -> Expr:
    """`int(number)`, or 0 if that does not fit."""
    least, beyond = (p.const(end, number.kind) for end in (-_LARGEST, _LARGEST))
    fits = p.both(p.test(p.GE, number, least), p.test(p.LT, number, beyond))
    return p.choice(fits, p.checked(node(p.TRUNCATE, Kind.INT, number), fits), p.ZERO)


def within(place: Expr, tensor: Tensor, indices: list[Expr]) -> tuple[Expr, Expr]:
    """The place with other indices, and the test under which it is one of the tensor's."""
    sizes, tests, inside = sizes_at(place, tensor.shape), [], []
    for old, new, size in zip(p.indices_of(place), indices, sizes, strict=True):
        is_safe = old.op is p.COLUMN or (new is old and not is_unchecked(old))
        tests.append(p.TRUE if is_safe else p.test(p.BELOW, new, size))
        inside.append(old if is_safe else p.checked_below(new, size))
    return p.at(inside, sizes), p.both(*tests)


def read_at(load: Expr, tensor: Tensor, indices: list[Expr]) -> tuple[Expr, Expr]:
    """The load at other indices, and the test under which it can be made."""
    place, inside = within(load.args[1], tensor, indices)
    handle = p.checked(load.args[0], tensor.present) if tensor.optional else load.args[0]
    return load.with_args((handle, place)), p.both(tensor.present, inside)


def is_a_picked_tensor(expr: Expr) -> bool:
    """An item of a list, a choice between tensors, or a piece of one: its sizes are not at hand."""
    return expr.op in slices.PLACES or (expr.kind is Kind.TENSOR and expr.op in (p.ITEM, p.IF))


def speculable(root: Expr, tensors: Mapping[str, Tensor]) -> Expr:
    """For an expression with no guards, and no picked tensor."""
    free = set(variables(root))

    @cache
    def visit(expr: Expr) -> Expr:
        if expr in free or expr.kind in (Kind.TENSOR, Kind.INTS) or not expr.args:
            return expr
        if expr.op in (p.CHECKED, p.PINNED):
            return wrapping(visit(expr.args[0]))
        if expr.op is p.ASSUME:
            return visit(expr.args[0])
        if expr.op in (p.LOAD, p.LOAD_BITS):
            indices = [visit(index) for index in p.indices_of(expr.args[1])]
            load, test = read_at(expr, tensors[root_name(expr)], indices)
            return p.choice(test, load, p.blank(expr))
        new = expr.with_args(map(visit, expr.args))
        if expr.op is p.TRUNCATE:
            return truncated(new.args[0])
        if expr.op is p.MOD and new.args[1].low == 0:  # it claims to be below its divisor
            return new.with_args((new.args[0], p.measure(p.MAX, new.args[1], p.const(1, new.kind))))
        if not is_unchecked(expr):
            return new
        if expr.op is p.ENTRY:
            items, index = new.args
            test = p.test(p.BELOW, index, p.measure(p.COUNT, items))
            return p.choice(test, p.measure(p.ENTRY, items, p.checked(index, test)), p.ZERO)
        if expr.op in (p.SHIFT_LEFT, p.SHIFT_RIGHT):
            return new.with_args((new.args[0], p.measure(p.BIT_AND, new.args[1], p.const(63))))
        return wrapping(new)

    return visit(root)
