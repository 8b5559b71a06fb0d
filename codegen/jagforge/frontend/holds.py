"""Reads `holds`: the facts that later steps may use, and a statement that a pass will check."""

from __future__ import annotations

import re
from dataclasses import replace

from ..diagnostics import Mistake
from ..ir import access
from ..ir import expr as ex
from ..ir import primitives as p
from ..ir.access import View
from ..ir.common_steps import at_least, new_starts
from ..ir.expr import Expr, Kind
from ..ir.graph import Bind, Holds, Lengths, Limit
from ..ir.tensor import Contents, Tensor
from ..nodes import Node, Scalar
from . import fields
from .declarations import extent
from .expressions import expression, part_of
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
_FLOAT = r"-?(?:\d{1,30}(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d{1,2})?"


def _parse(node: Node) -> tuple[str, Scalar]:
    text = fields.scalar(node)
    if not (match := _SYNTAX.fullmatch(text.text.rstrip())):
        hint = f"expected one of: {', '.join(FORMS)}"
        raise Mistake(node.location, f"'{text.text}' is not something that values can hold", hint)
    return (match[1], text.part(*match.span(2))) if match[1] else (match[0], text)


def _minimum(operand: Scalar, of_floats: bool) -> Contents:
    if not of_floats:
        fields.matching(operand, r"-?\d{1,18}", "a whole number")
        return Contents(low=int(operand.text))
    fields.matching(operand, _FLOAT, "a number, such as 0.01 or 1e-5")
    return Contents(least=float(operand.text))


def check_host_numbers(scope: Scope, value: Expr, node: Node | None) -> Expr:
    """Check a number, or a list of integers. Returns it with the range that it then has."""
    if node is None:
        return value
    form, operand = _parse(node)
    if form != "at least":
        raise Mistake(node.location, "only a tensor can hold this", "write 'at least <number>'")
    name = value.name
    facts = scope.op.contents[name] = _minimum(operand, value.kind is Kind.FLOAT)
    if value.kind is Kind.INTS:
        each = p.index("entry_", p.measure(p.COUNT, value))
        entry = p.measure(p.ENTRY, value, each)
        scope.op.passed(at_least(entry, facts, f"{name}[", each, "]"), each)
    elif name in scope.op.optional:
        check = at_least(access.unwrapped(value, value), facts, name)
        scope.op.passed(check, when=p.test(p.GIVEN, value))
    else:
        scope.op.passed(at_least(value, facts, name))
    return value if value.kind is Kind.FLOAT else p.name(name, value.kind, (facts.low, ex.INT_MAX))


def check_tensor(scope: Scope, tensor: Tensor, node: Node) -> None:
    form, operand = _parse(node)
    kinds = (Kind.INT, Kind.FLOAT) if form == "at least" else (Kind.INT,)
    if tensor.element_kind not in kinds or tensor.trailing:
        needed = "integer dtypes or floating ones," if form == "at least" else "integer dtypes"
        raise Mistake(node.location, f"'holds' needs {needed} and a shape without '...'")
    if form.startswith("index"):
        contents = _index(scope, tensor, form, operand)
    elif form.startswith("lengths"):
        contents = _lengths(scope, tensor, form, operand)
    else:
        contents = _bounded(scope, tensor, form, operand)
    scope.op.contents[tensor.name] = contents


def _index(scope: Scope, tensor: Tensor, form: str, operand: Scalar) -> Contents:
    if form == "index below":
        bound = extent(scope, operand, tensor.each)
        return Contents(bound=bound, bound_reason=(f"{operand.text} is ", bound))
    inside = scope.inside(tensor.each)
    if (target := part_of(inside, operand)) and target.index:
        target = replace(target, index=scope.op.passed(target.index, tensor.each))
    else:
        into = expression(inside, operand, Kind.TENSOR)
        target = View.of(scope.op, scope.op.passed(into, tensor.each))
    return Contents(bound=target.shape[0], bound_reason=target.extent_reason())


def _lengths(scope: Scope, tensor: Tensor, form: str, operand: Scalar) -> Contents:
    op, name = scope.op, tensor.name
    if tensor.each:
        raise Mistake(operand.location, "only a single tensor can hold lengths")
    entry, exact = p.index("entry_", tensor.numel), form == "lengths summing to"
    limit = None if form == "lengths" else extent(scope, operand, when=tensor.present)
    bound = None if limit is None else Limit(limit, _size_words(scope, operand), exact)
    starts = new_starts(op, f"{name}_starts_", entry.stop, tensor.present, limit)
    title, length = _title(tensor, form, operand), access.element(op, tensor, entry)
    op.program.append(Lengths(title, operand.location, starts, entry, length, name, bound, (name,)))
    return Contents(low=0, starts=starts, limit=limit, total=limit if exact else None)


def _title(tensor: Tensor, form: str, operand: Scalar) -> str:
    has_operand = " " in form
    return f"{tensor.name} holds {form}" + (f" {operand.text}" if has_operand else "")


def _size_words(scope: Scope, size: Scalar) -> str:
    """A size as the caller knows it: by the first required argument that is so long."""
    value = scope.op.values.get(size.text)
    for tensor in scope.op.tensors.values():
        if tensor.shape[:1] == (value,) and not (tensor.each or tensor.optional):
            return f"the length of {tensor.name}"
    return size.text


def _bounded(scope: Scope, tensor: Tensor, form: str, operand: Scalar) -> Contents:
    op, size = scope.op, tensor.numel
    if tensor.each and tensor.each.name in size.names:  # all items take as long as the longest
        op.program.append(Bind(sizes := f"{tensor.name}_counts_", size, tensor.each))
        size = p.measure(p.LARGEST, p.name(sizes, Kind.INTS, ex.NON_NEGATIVE))
    entry = p.index("entry_", size)
    levels = (tensor.each, entry) if tensor.each else (entry,)
    op.iterations(levels, tensor.present)
    if form == "at least":
        facts = _minimum(operand, tensor.element_kind is Kind.FLOAT)
    elif len(tensor.shape) > 1:
        raise Mistake(operand.location, "only a tensor of one dimension can hold this")
    else:
        limit = extent(scope, operand, tensor.each, tensor.present) if "within" in form else None
        facts = Contents(low=0, ascending=True, from_zero=form.startswith("offsets"), limit=limit)
    title, limit_text = _title(tensor, form, operand), _size_words(scope, operand)
    op.program.append(Holds(title, operand.location, tensor, levels, facts, limit_text))
    return facts
