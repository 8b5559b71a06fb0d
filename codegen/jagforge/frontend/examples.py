"""Checks `examples`: literal calls with their results, which are both tests and documentation."""

from __future__ import annotations

from typing import Any

from ..diagnostics import Mistake, Report
from ..ir.graph import Argument, Example, Op, Result
from ..nodes import Node, Sequence
from . import fields
from .fields import Fields


def read_examples(op: Op, node: Node | None, report: Report) -> tuple[Example, ...]:
    examples = []
    for item in fields.items(node):
        with report.attempt(f"an example of {op.name}"):
            entry = Fields(item, ("args", "returns"), report)
            args = Fields(entry["args"], (arg.name for arg in op.stated_args), report)
            returns = Fields(entry["returns"], op.outcomes, report)
            passed = (a for a in op.args if a.name in args or a.default is None)
            shown = (r for r in op.results if r.name in returns or not r.tensor.optional)
            changed = (a for a in op.mutables if a.name in returns or not a.optional)
            outcomes: tuple[Result | Argument, ...] = (*shown, *changed)
            examples.append(
                Example(
                    {arg.name: _value(args[arg.name], arg.type) for arg in passed},
                    {own.name: _value(returns[own.name], own.type) for own in outcomes},
                )
            )
    return tuple(examples)


def _shape(value: Any) -> tuple[int, ...]:
    return (len(value), *_shape(value[0] if value else 0)) if isinstance(value, list) else ()


def _value(node: Node, declared: str) -> Any:
    if declared.endswith("?") and fields.is_null(node):
        return None
    declared = declared.removesuffix("?")
    if declared.endswith("[]"):
        return [_value(item, declared[:-2]) for item in fields.items(node)]
    if declared == "Tensor" and isinstance(node, Sequence):
        rows = [_value(item, declared) for item in node.items]
        if len({_shape(row) for row in rows}) > 1:
            raise Mistake(node.location, "the rows of a tensor must be equally long")
        return rows
    text = fields.scalar(node, f"a value of type {declared}").text
    if declared == "bool" or (declared == "Tensor" and text.lower() in ("true", "false")):
        return fields.flag(node)
    for convert in (int, float) if declared in ("Tensor", "float") else (int,):
        try:
            return convert(text)
        except ValueError:
            continue
    raise Mistake(node.location, f"expected a value of type {declared}")
