"""Turns a `holds` statement into a step that checks it, and into facts for later steps."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import replace

from ..diagnostics import Mistake
from ..dtypes import DType
from ..ir import access
from ..ir import arithmetic as ar
from ..ir import expr as ex
from ..ir import primitives as p
from ..ir.access import View
from ..ir.common_steps import Limit, check_each, new_starts, scan_lengths
from ..ir.expr import Expr, Kind
from ..ir.graph import Bind
from ..ir.tensor import Contents, Tensor
from ..nodes import Node, Scalar
from . import fields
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


def _minimum(operand: Scalar, of_floats: bool) -> Expr:
    if not of_floats:
        if not re.fullmatch(r"-?\d{1,18}", operand.text):
            raise Mistake(operand.location, "expected a whole number")
        return p.const(int(operand.text))
    if not re.fullmatch(r"-?(\d{1,30}(\.\d*)?|\.\d+)(e[-+]?\d{1,2})?", operand.text, re.IGNORECASE):
        raise Mistake(operand.location, "expected a number, such as 0.01 or 1e-5")
    return p.const(float(operand.text))


def _at_least(value: Expr, low: Expr, *label: ar.Piece, dtypes: Iterable[DType] = ()) -> Expr:
    """An element that is the bound itself, as one of `dtypes` rounds it, passes too."""
    if low.kind is not Kind.FLOAT:
        words = (" is ", value, f", but must be at least {low.value}")
        return ar.check(ar.compare(p.GE, value, low), *label, *words)
    below = sorted({r for dtype in dtypes if (r := dtype.rounded(low.value)) < low.value})
    holds = p.either(p.test(p.GE, value, low), *(p.test(p.EQ, value, p.const(r)) for r in below))
    return ar.check(holds, *label, f" must be at least {low.value}")


def _contents_from(low: Expr) -> Contents:
    return Contents(least=low.value) if low.kind is Kind.FLOAT else Contents(low=low.value)


def check_host_numbers(scope: Scope, value: Expr, node: Node | None) -> Expr:
    """Check a number, or a list of integers. Returns it with the range that it then has."""
    if node is None:
        return value
    form, operand = _parse(node)
    if form != "at least":
        raise Mistake(node.location, "only a tensor can hold this", "write 'at least <number>'")
    low, name = _minimum(operand, value.kind is Kind.FLOAT), value.value
    if value.kind is Kind.INTS:
        count = p.measure(p.COUNT, value)
        each = p.index("entry_", count)
        entry = p.measure(p.ENTRY, value, each)
        scope.op.passed(_at_least(entry, low, f"{name}[", each, "]"), each)
    elif name in scope.op.optional:
        check = _at_least(access.unwrapped(value, value), low, name)
        scope.op.passed(check, when=p.test(p.GIVEN, value))
    else:
        scope.op.passed(_at_least(value, low, name))
    scope.op.contents[name] = _contents_from(low)
    return value if value.kind is Kind.FLOAT else p.name(name, value.kind, (low.value, ex.INT_MAX))


def check_tensor(scope: Scope, view: View, node: Node) -> None:
    tensor = view.tensor
    form, operand = _parse(node)
    kinds = (Kind.INT, Kind.FLOAT) if form == "at least" else (Kind.INT,)
    if tensor.element_kind not in kinds or tensor.trailing:
        needed = "integer dtypes or floating ones," if form == "at least" else "integer dtypes"
        raise Mistake(node.location, f"'holds' needs {needed} and a shape without '...'")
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
    tensor, op = view.tensor, scope.op
    if tensor.each:
        raise Mistake(operand.location, "only a single tensor can hold lengths")
    entry, exact = p.index("entry_", tensor.numel), form == "lengths summing to"
    limit = None if form == "lengths" else extent(scope, operand, when=tensor.present)
    title = f"{tensor.name} holds {form}" + ("" if limit is None else f" {operand.text}")
    length = access.load(op, view, entry)
    bound = None if limit is None else Limit(limit, _size_words(scope, operand), exact)
    starts = new_starts(op, f"{tensor.name}_starts_", entry.stop, tensor.present, limit)
    step = scan_lengths(op, title, operand.location, starts, entry, length, tensor.name, bound)
    op.program.append(replace(step, proves=(tensor.name, starts.name)))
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
    own, present = tensor.numel, tensor.present
    size = own
    if tensor.each and tensor.each.name in own.names:  # all items take the longest one's iterations
        op.program.append(Bind(sizes := f"{tensor.name}_counts_", own, tensor.each))
        size = p.measure(p.LARGEST, p.name(sizes, Kind.INTS, ex.NON_NEGATIVE))
    entry = p.index("entry_", size)
    levels = (tensor.each, entry) if tensor.each else (entry,)
    op.passed(ar.volume([level.stop for level in levels], "the number of iterations"), when=present)
    at = entry if size is own else p.checked(entry, p.test(p.LT, entry, own))
    if form == "at least":
        low = _minimum(operand, tensor.element_kind is Kind.FLOAT)
        value, label = access.load(op, view, at), view.element_label(entry)
        checks = [_at_least(value, low, *label, dtypes=tensor.dtypes)]
        contents = _contents_from(low)
    else:
        checks, contents = _ascending(scope, view, at, form, operand)
    if size is not own:
        checks = [p.either(p.test(p.GE, entry, own), check) for check in checks]
    title = f"{tensor.name} holds {form}" + (f" {operand.text}" if " " in form else "")
    step = check_each(title, operand.location, levels, present, *checks)
    op.program.append(replace(step, proves=(tensor.name,)))
    return contents


def _ascending(
    scope: Scope, view: View, at: Expr, form: str, operand: Scalar
) -> tuple[list[Expr], Contents]:
    tensor, op, from_zero = view.tensor, scope.op, form.startswith("offsets")
    if len(tensor.shape) > 1:
        raise Mistake(operand.location, "only a tensor of one dimension can hold this")
    value, label = access.load(op, view, at), view.element_label(at)
    back = p.sub(at, 1)
    before = access.load(op, view, p.checked(back, p.test(p.GE, back, p.ZERO)))
    first = ar.compare(p.EQ, at, p.ZERO)
    starts = p.either(p.negation(first), ar.compare(p.EQ if from_zero else p.GE, value, p.ZERO))
    least = "0" if from_zero else "at least 0"
    rises = p.either(first, ar.compare(p.GE, value, before))
    checks = [
        ar.check(starts, *label, " is ", value, f", but must be {least}"),
        ar.check(rises, *label, " is ", value, ", below the ", before, " before it"),
    ]
    limit = None
    if form.endswith("within"):
        limit = extent(scope, operand, tensor.each, tensor.present)
        words = (" is ", value, ", but must be at most ", limit, f", {_size_words(scope, operand)}")
        checks.append(ar.check(ar.compare(p.LE, value, limit), *label, *words))
    return checks, Contents(low=0, ascending=True, from_zero=from_zero, limit=limit)
