"""Runs an op's backward formulas on the interpreter, as autograd runs them on the kernels."""

from __future__ import annotations

import ast
from collections.abc import Collection, Mapping
from functools import reduce
from typing import Any

import torch

from ..ir import primitives as p
from ..ir.expr import Expr
from ..ir.formula import Apply, Constant, Formula, Item, OpCall, Saved, TypeOf, Upstream, Wanted
from ..ir.graph import Op, Spec
from . import Runner, by_definition, interpret, named_values
from .values import evaluate


def gradients(
    spec: Spec,
    op: Op,
    arguments: Mapping[str, Any],
    upstream: Mapping[str, Any],
    wanted: Collection[str] | None = None,
    *,
    audit: bool = False,
    runner: Runner = by_definition,
) -> dict[str, Any]:
    """By argument, for the `upstream` gradients of some results. None stands for zeros."""
    wanted = [g.argument for g in op.gradients] if wanted is None else wanted
    forward = spec.ops[op.keeper] if op.keeper else op
    names, results = named_values(forward, arguments, audit=audit, runner=runner)
    defaults = {arg.name: ast.literal_eval(arg.default) for arg in op.args if arg.default}
    values = {**defaults, **arguments, **results}
    known: dict[OpCall, Any] = {}

    def value(formula: Formula) -> Any:
        match formula:
            case Expr():
                is_passed = formula.op is p.NAME and formula.name in values
                return values[formula.name] if is_passed else evaluate(formula, names)
            case Saved(name) | TypeOf(name):
                return values[name]
            case Upstream(result, may_be_absent):
                if upstream.get(result) is None and not may_be_absent:
                    return _each(torch.zeros_like, values[result])
                return upstream.get(result)
            case Wanted(argument):
                return argument in wanted
            case Constant(text):
                return ast.literal_eval(text)
            case Item(of, index):
                return value(of)[index]
            case Apply(function, args):
                return _FUNCTIONS[function](*map(value, args))
            case OpCall(name, args):
                if formula not in known:
                    callee = spec.ops[name]
                    passed = {a.name: value(f) for a, f in zip(callee.args, args, strict=True)}
                    found = interpret(callee, passed, audit=audit, runner=runner)
                    known[formula] = found if found[1:] or callee.returns_list else found[0]
                return known[formula]
        return [value(item) for item in formula]

    return {
        g.argument: value(g.formula)
        if g.formula and any(upstream.get(name) is not None for name in g.upstreams)
        else None
        for g in op.gradients
        if g.argument in wanted and values[g.argument] is not None
    }


def _each(function: Any, value: Any) -> Any:
    if isinstance(value, list):
        return [function(item) for item in value]
    return None if value is None else function(value)


def _shaped(flat: torch.Tensor | None, model: Any) -> Any:
    if flat is None or not isinstance(model, list):
        return _each(lambda vector: vector.view(model.shape).to(model.dtype), flat)
    return [*map(_shaped, flat.split([item.numel() for item in model]), model)]


def _added(*parts: Any) -> Any:
    present = [
        part for part in parts if part is not None and not (isinstance(part, list) and not part)
    ]
    if present and isinstance(present[0], list):
        return [_added(*items) for items in zip(*present, strict=True)]
    return reduce(torch.add, present) if present else None


def _reached(coming: Any, gradient: Any) -> Any:
    if isinstance(gradient, list):
        return [*map(_reached, coming or [None] * len(gradient), gradient)]
    return gradient if coming is None else torch.ones_like(gradient)


_FUNCTIONS: dict[str, Any] = {
    "hollow": lambda value: _each(lambda tensor: tensor.new_empty(0, *tensor.shape), value),
    "shaped": _shaped,
    "added": _added,
    "reached": _reached,
    "bits": lambda *flags: sum(flag << place for place, flag in enumerate(flags)),
}
