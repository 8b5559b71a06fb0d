"""Reads `uniform`, `dropout` and `round_randomly`, and gives an op that has them its key."""

from __future__ import annotations

import ast
from functools import cache

from .. import dtypes
from ..ir import access, draws
from ..ir import arithmetic as ar
from ..ir import primitives as p
from ..ir.access import View
from ..ir.analysis import all_given, is_on_host, passed, untested, with_arms
from ..ir.expr import INTEGERS, NUMBERS, Expr, Kind, node, walk
from ..ir.graph import KEY, Argument, Bind, CheckDType, Op
from ..ir.simplify import simplified
from ..ir.tensor import Tensor
from ..ir.traverse import exprs_in
from .reader import Reader
from .scope import Draft

KEY_ARGUMENT = Argument(KEY, "Tensor?", "None", "What its random numbers follow from.")


def key_of(op: Draft) -> Tensor:
    """The first use declares it."""
    if KEY not in op.tensors:
        ref = p.name(KEY, Kind.TENSOR)
        key = Tensor(KEY, (dtypes.INT64,), (p.ONE,), when=p.test(p.GIVEN, ref))
        op.add_tensor(key)
        op.program.append(CheckDType(key))
        for measured in (p.measure(p.DIM, ref), p.measure(p.SIZE, ref, p.ZERO)):
            is_one = p.test(p.EQ, measured, p.ONE)
            op.passed(ar.check(is_one, f"{KEY} must have the shape [1]"), when=key.present)
    return op.tensors[KEY]


def _drawn(reader: Reader, kind: Kind, trees: tuple[ast.expr, ...], *column: Expr) -> Expr:
    key = key_of(reader.op)
    value = p.choice(key.present, access.element(reader.op, key, p.ZERO), p.ZERO)
    return draws.uniform(kind, value, *(reader.read(tree, *INTEGERS) for tree in trees), *column)


def uniform(reader: Reader, text: str, *integers: ast.expr) -> Expr:
    reader.require_kernel(reader.source.tree, "uniform()")
    return _drawn(reader, Kind.FLOAT, integers)


def dropout(reader: Reader, _: str, what: ast.expr, rate: ast.expr, *integers: ast.expr) -> Expr:
    reader.require_kernel(what, "dropout()")
    value = ar.as_float(reader.read(what, *NUMBERS))
    probability, scale = _probability(reader, rate)
    number = _drawn(reader, value.kind, integers, *filter(None, [value.column]))
    draws_at_all = simplified(p.test(p.NE, probability, p.const(0.0)))
    if probability.op is p.CONST:
        draws_at_all = p.const(probability.value != 0)
    number = p.choice(draws_at_all, number, p.const(0, value.kind))
    least = p.convert(node(draws.SINGLE, Kind.FLOAT, probability), value.kind)
    masked = node(draws.MASKED, value.kind, value, number, least)
    return p.mul(masked, p.convert(scale, value.kind))


def round_randomly(
    reader: Reader, _: str, what: ast.expr, model: ast.expr, *integers: ast.expr
) -> Expr:
    reader.require_kernel(what, "round_randomly()")
    op, value = reader.op, ar.as_float(reader.read(what, *NUMBERS))
    view = View.of(op, reader.read(model, Kind.TENSOR))
    tensor = view.tensor.original
    if view.index is not None or tensor.element_kind is not Kind.FLOAT or tensor.optional:
        raise reader.source.mistake(model, "expected a required tensor of floats")
    bits = _bound(op, "fraction_bits_", p.measure(draws.FRACTION_BITS, tensor.ref))
    number = _drawn(reader, value.kind, integers, *filter(None, [value.column]))
    is_narrow = p.test(p.LT, bits, p.const(draws.FLOAT32_FRACTION_BITS))
    return p.choice(is_narrow, node(draws.ROUNDED, value.kind, value, number, bits), value)


def _bound(op: Draft, stem: str, value: Expr) -> Expr:
    """A name under which the host has computed the value."""
    known = (s.name for s in op.program if isinstance(s, Bind) and s.value is value)
    if (name := next(known, None)) is None:
        op.program.append(Bind(name := op.unused(stem), value))
    return p.name(name, value.kind)


def _probability(reader: Reader, tree: ast.expr) -> tuple[Expr, Expr]:
    """Its value, which the host checks, and the factor of what is kept."""
    op, text = reader.op, reader.text(tree)
    value = ar.as_float(reader.read(tree, *NUMBERS))
    if not all(e.op.python and e.op not in p.LOOP_VARIABLES for e in walk(value)):
        hint = "for one that varies, write 'x / (1 - p) if uniform(i) >= p else 0.0'"
        raise reader.source.mistake(tree, f"the host must know the probability '{text}'", hint)
    if value.op is p.CONST and not 0 <= value.value <= 1:
        raise reader.source.mistake(tree, "a probability must be from 0 to 1")
    when, zero, one = p.both(op.step.when, all_given(untested(value))), p.const(0.0), p.const(1.0)
    is_valid = p.both(p.test(p.GE, value, zero), p.test(p.LE, value, one))
    op.passed(ar.check(is_valid, f"the probability {text} must be from 0 to 1"), when=when)
    value = passed(value)
    factor = p.choice(p.both(when, p.test(p.LT, value, one)), p.over(one, p.sub(one, value)), zero)
    return value, _bound(op, "kept_scale_", factor)


def when_drawing(op: Op) -> Expr:
    """When a call needs its key, as far as its arguments that are numbers can tell."""
    numbers = {arg.name for arg in op.args if arg.kind in (*NUMBERS, Kind.BOOL)}

    def is_told(test: Expr) -> bool:
        has_python = all(e.op.python for e in walk(test))
        return test.reads <= numbers and has_python and is_on_host(test)

    @cache
    def visit(expr: Expr) -> Expr:
        if expr.op is draws.UNIFORM or KEY not in expr.reads:
            return p.const(expr.op is draws.UNIFORM)
        if expr.op.lazy and is_told(expr.args[0]):
            a, b = with_arms(expr, visit, p.FALSE)
            return p.both(expr.args[0], a) if b is p.FALSE else p.choice(expr.args[0], a, b)
        found = [*map(visit, expr.operands)]
        return p.TRUE if p.TRUE in found else p.any_of(found)

    steps = (step for step in op.steps if any(KEY in e.reads for e in exprs_in(step)))
    return p.any_of(
        p.both(step.when if is_told(step.when) else p.TRUE, p.any_of(map(visit, exprs_in(step))))
        for step in steps
    )
