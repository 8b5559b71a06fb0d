"""Turns a `holds` statement into checks, and into facts that spare later steps theirs."""

from __future__ import annotations

import re

from .. import dtypes
from .. import expr as ex
from ..diagnostics import Mistake
from ..expr import Expr, Kind
from ..model import Bind, Contents, Loop, Tensor
from ..nodes import Node, Scalar
from . import access, fields, lowering
from . import arithmetic as ar
from .access import View
from .declarations import extent
from .expressions import expression
from .scope import Scope

FORMS = (
    "at least <number>",
    "index into <tensor>",
    "index below <size>",
    "lengths",
    "lengths within <size>",
    "lengths summing to <size>",
    "offsets",
    "offsets within <size>",
    "ascending",
    "ascending within <size>",
)
_SYNTAX = re.compile(
    r"(at least|index into|index below|lengths summing to|(?:lengths|offsets|ascending) within)"
    r"\s+(.+)|lengths|offsets|ascending"
)


def _parse(node: Node) -> tuple[str, Scalar]:
    text = fields.scalar(node)
    if not (match := _SYNTAX.fullmatch(text.text.rstrip())):
        hint = f"expected one of: {', '.join(FORMS)}"
        raise Mistake(node.location, f"'{text.text}' is not something that values can hold", hint)
    return (match[1], text.part(*match.span(2))) if match[1] else (match[0], text)


def _minimum(operand: Scalar) -> Expr:
    if not re.fullmatch(r"-?\d{1,18}", operand.text):
        raise Mistake(operand.location, "expected a whole number")
    return ex.const(int(operand.text))


def _at_least(value: Expr, low: Expr, *label: ar.Piece) -> Expr:
    words = (" is ", value, f", but must be at least {low.value}")
    return ar.check(ar.compare("ge", value, low), *label, *words)


def check_host_integers(scope: Scope, value: Expr, node: Node | None) -> Expr:
    """Check an integer argument, or a list of them. Returns it with the range that it then has."""
    if node is None:
        return value
    form, operand = _parse(node)
    if form != "at least":
        raise Mistake(node.location, "integer arguments can only hold 'at least <number>'")
    low, name = _minimum(operand), value.value
    if value.kind is Kind.INTS:
        count = access.size_of("count", value)
        each = Loop(ex.counter("entry_", count), count)
        entry = ex.node("load", Kind.INT, value, each.var)
        scope.op.passed(_at_least(entry, low, f"{name}[", each.var, "]"), each)
    elif name in scope.op.optional:
        check = _at_least(ex.alike(value, "unwrap", value), low, name)
        scope.op.passed(check, when=access.is_given(value))
    else:
        scope.op.passed(_at_least(value, low, name))
    scope.op.contents[name] = Contents(low=low.value)
    return ex.name(name, value.kind, (low.value, ex.INT_MAX))


def check_tensor(scope: Scope, view: View, node: Node) -> None:
    tensor = view.tensor
    form, operand = _parse(node)
    if access.element_kind(tensor) is not Kind.INT or tensor.trailing:
        raise Mistake(node.location, "'holds' needs integer dtypes and a shape without '...'")
    if form.startswith("index"):
        contents = _index(scope, tensor, form, operand)
    elif form.startswith("lengths"):
        contents = _lengths(scope, view, form, operand)
    else:
        contents = _bounded(scope, view, form, operand)
    scope.op.contents[tensor.name] = contents


def _index(scope: Scope, tensor: Tensor, form: str, operand: Scalar) -> Contents:
    if form == "index below":
        bound = extent(scope, operand, tensor.each)
        return Contents(bound=bound, bound_reason=(f"{operand.text} is ", bound))
    into = expression(scope.inside(tensor.each), operand, Kind.TENSOR)
    target = View.of(scope.op, scope.op.passed(into, tensor.each))
    return Contents(bound=target.shape[0], bound_reason=target.extent_reason())


def _lengths(scope: Scope, view: View, form: str, operand: Scalar) -> Contents:
    tensor = view.tensor
    if tensor.each:
        raise Mistake(operand.location, "only a single tensor can hold lengths")
    count, present = access.element_count(tensor), access.presence(tensor)
    loop = Loop(ex.counter("entry_", count), count)
    limit = None if form == "lengths" else extent(scope, operand, when=present)
    shape = (lowering.one_more(count),)
    starts = Tensor(f"{tensor.name}_starts_", (dtypes.INT64,), shape, optional=tensor.optional)
    exact = form == "lengths summing to"
    lowering.prefix_sums(
        scope.op,
        f"{tensor.name} holds {form}" + ("" if limit is None else f" {operand.text}"),
        loop,
        lowering.Lengths(access.load(scope.op, view, loop.var), tensor.name),
        starts,
        None if limit is None else lowering.Limit(limit, _size_words(scope, operand), exact),
        present,
    )
    return Contents(low=0, starts=starts, limit=limit, total=limit if exact else None)


def _size_words(scope: Scope, size: Scalar) -> str:
    """A size as the caller knows it: by the first required argument that is so long."""
    value = scope.op.values.get(size.text)
    for tensor in scope.op.tensors.values():
        if tensor.shape[:1] == (value,) and not (tensor.each or tensor.optional):
            return f"the length of {tensor.name}"
    return size.text


def _bounded(scope: Scope, view: View, form: str, operand: Scalar) -> Contents:
    tensor, op = view.tensor, scope.op
    own, present = access.element_count(tensor), access.presence(tensor)
    size = own
    if tensor.each and tensor.each.name in own.names:  # all items take the longest one's turns
        op.program.append(Bind(sizes := f"{tensor.name}_counts_", own, tensor.each))
        size = access.size_of("largest", ex.name(sizes, Kind.INTS, ex.NON_NEGATIVE))
    inner = Loop(ex.counter("entry_", size), size)
    flat, counters = lowering.flatten(op, [*filter(None, [tensor.each]), inner], present)
    if form == "at least":
        low = _minimum(operand)
        value, label = access.load(op, view, inner.var), view.element_label(inner.var)
        checks, contents = [_at_least(value, low, *label)], Contents(low=low.value)
    else:
        checks, contents = _ascending(scope, view, inner.var, form, operand)
    if size is not own:
        checks = [ex.either(ar.compare("ge", inner.var, own), check) for check in checks]
    title = f"{tensor.name} holds {form}" + f" {operand.text}" * (" " in form)
    lowering.check_each(op, title, flat, [ex.substitute(c, counters) for c in checks], present)
    return contents


def _ascending(
    scope: Scope, view: View, at: Expr, form: str, operand: Scalar
) -> tuple[list[Expr], Contents]:
    tensor, op, from_zero = view.tensor, scope.op, form.startswith("offsets")
    if len(tensor.shape) > 1:
        raise Mistake(operand.location, "only a tensor of one dimension can hold this")
    value, label = access.load(op, view, at), view.element_label(at)
    before = access.load(op, view, access.size_of("sub", at, ex.ONE))
    first = ar.compare("eq", at, ex.ZERO)
    starts = ex.either(ex.negation(first), ar.compare("eq" if from_zero else "ge", value, ex.ZERO))
    rises = ex.either(first, ar.compare("ge", value, before))
    checks = [
        ar.check(starts, *label, " is ", value, f", but must be {'at least ' * (not from_zero)}0"),
        ar.check(rises, *label, " is ", value, ", below the ", before, " before it"),
    ]
    limit = None
    if form.endswith("within"):
        limit = extent(scope, operand, tensor.each, access.presence(tensor))
        words = (" is ", value, ", but must be at most ", limit, f", {_size_words(scope, operand)}")
        checks.append(ar.check(ar.compare("le", value, limit), *label, *words))
    return checks, Contents(low=0, ascending=True, from_zero=from_zero, limit=limit)
