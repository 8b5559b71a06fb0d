"""Checks `backward`: for each argument with a gradient, calls to other ops that compute it."""

from __future__ import annotations

import ast
from collections.abc import Mapping

from .. import dtypes
from ..diagnostics import AlreadyReported, Mistake, suggestion
from ..expr import Expr, Kind, same
from ..model import (
    KINDS,
    Argument,
    Constant,
    Formula,
    Gradient,
    Item,
    Op,
    OpCall,
    Upstream,
    parts,
    result_of_size,
)
from ..nodes import Node, Scalar
from . import fields
from .expressions import Source, expression
from .gradient_shapes import Misfit, check_gradient, tensor_of
from .scope import Scope


def read_gradients(
    scope: Scope, op: Op, ops: Mapping[str, Op | None], node: Node | None
) -> tuple[Gradient, ...]:
    gradients = []
    for key, value in fields.entries(node):
        with scope.op.report.attempt(f"the backward of {op.name}"):
            gradients.append(_Reader(scope, op, ops, Source(value)).gradient(key))
    return tuple(gradients)


class _Reader:
    def __init__(self, scope: Scope, op: Op, ops: Mapping[str, Op | None], source: Source) -> None:
        self.scope = scope
        self.op = op
        self.ops = ops
        self.source = source
        self.args = {arg.name: arg for arg in op.args}
        self.results = {result.name: result for result in op.results}

    def gradient(self, key: Scalar) -> Gradient:
        tensors = {t.name: t for t in self.op.tensors.values() if t.name in self.args}
        if key.text not in tensors:
            hint = suggestion(key.text, tensors)
            raise Mistake(key.location, f"'{key.text}' is not a tensor argument", hint)
        tensor = tensors[key.text]
        if set(tensor.dtypes).isdisjoint(dtypes.SUMMABLE) or tensor.flat:
            raise Mistake(key.location, f"'{key.text}' is not floating, or is read flat")
        formula = self.read(self.source.tree, self.args[key.text].base_type)
        try:
            if (found := tensor_of(formula, self.op, self.ops)) and not tensor.each:
                check_gradient(found, tensor)
        except Misfit as misfit:
            raise Mistake(self.source.scalar.location, str(misfit)) from None
        upstream = {part.result for part in parts(formula) if isinstance(part, Upstream)}
        if len(upstream) != 1:
            raise Mistake(self.source.scalar.location, "a gradient must use one 'grad.<result>'")
        if len(self.results) > 1 and any(result.tensor.is_list for result in self.op.results):
            raise Mistake(key.location, "an op with gradients can return a list only on its own")
        result, per_item = self.results[upstream.pop()].tensor, set()
        if tensor.is_list and tensor.each:
            lengths = dict(self.scope.op.list_lengths)
            lengths |= {t.name: t.each.count for t in tensors.values() if t.each and t.is_list}
            matched = result.is_list and result.each and same(result.each.count, tensor.each.count)
            if not matched or tensor.optional:
                raise Mistake(
                    key.location, "only a required list with one result per item has a gradient"
                )
            per_item = {name for name, count in lengths.items() if same(count, tensor.each.count)}
        elif result.is_list:
            raise Mistake(key.location, "the gradient of a list of results must go to a list")
        return Gradient(key.text, result.name, formula, frozenset(per_item))

    def read(self, tree: ast.expr, wanted: str) -> Formula:
        formula, found = self.typed(tree, wanted.removesuffix("?"))
        if found == "None" and wanted.endswith("?"):
            return formula
        if KINDS.get(found.removesuffix("?")) is not KINDS[wanted.removesuffix("?")]:
            raise self.source.mistake(tree, f"expected {wanted}, but this is {found}")
        return formula

    def typed(self, tree: ast.expr, wanted: str) -> tuple[Formula, str]:
        match tree:
            case ast.Constant(value=None):
                return Constant("None"), "None"
            case ast.Attribute(value=ast.Name(id="grad"), attr=name):
                if name not in self.results:
                    hint = suggestion(name, self.results, listed=True)
                    raise self.source.mistake(tree, f"'{name}' is not a result", hint)
                return Upstream(name), self.results[name].type
            case ast.Attribute(value=ast.Call() as call, attr=name):
                return self.call(call, name)
            case ast.Call(func=ast.Name(id=name)) if wanted.startswith("Tensor"):
                return self.call(tree, None)
            case ast.List(elts=items) if wanted.endswith("[]"):
                return tuple(self.read(item, wanted[:-2]) for item in items), wanted
            case ast.Subscript(value=ast.Call() as call, slice=ast.Constant(value=int(index))):
                return Item(self.read(call, "Tensor[]"), index), "Tensor"
            case ast.Name(id=name) if name in self.args:
                return self.own(self.args[name]), self.args[name].type
            case ast.Name(id=name) if name in self.results:
                hint = f"call the op again for it; its gradient is grad.{name}"
                raise self.source.mistake(tree, "results are not saved", hint)
        value = expression(self.scope, self.source.part(tree))
        kinds = {Kind.INT: "SymInt", Kind.INTS: "SymInt[]", Kind.BOOL: "bool", Kind.FLOAT: "float"}
        if value.kind not in kinds or value.can_fail or value.names & self.scope.op.on_host:
            raise self.source.mistake(tree, "expected an argument, a size or a call to an op")
        for total in (step.total for step in self.op.steps):
            if total and total.name in value.names and not result_of_size(self.op, total.name):
                raise self.source.mistake(tree, f"no result is sure to have the size {total.name}")
        return value.bare, kinds[value.kind]

    def own(self, argument: Argument) -> Expr:
        value = self.scope.op.values[argument.name]
        tensor = self.op.tensors.get(value.value)
        return tensor.whole if tensor else value

    def call(self, tree: ast.Call, result: str | None) -> tuple[Formula, str]:
        name = self.source.part(tree.func).text
        if name not in self.ops:
            raise self.source.mistake(tree.func, f"unknown op '{name}'", suggestion(name, self.ops))
        callee = self.ops[name]
        if callee is None:
            raise AlreadyReported
        names = [result.name for result in callee.results]
        if result not in names and (result is not None or len(names) > 1):
            hint = f"end the call with one of: {', '.join('.' + name for name in names)}"
            raise self.source.mistake(tree, f"which result of '{name}' is meant?", hint)
        index = names.index(result) if result else 0
        if callee.returns_list and callee.results[index].tensor.optional:
            raise self.source.mistake(tree, f"'{result}' may be missing from the list of results")
        several = len(names) > 1 or callee.returns_list
        call = OpCall(name, self.call_args(tree, callee), index if several else None)
        return call, callee.results[index].type

    def call_args(self, tree: ast.Call, callee: Op) -> tuple[Formula, ...]:
        """A `...` after the positional arguments passes on this op's own of the same names."""
        positional = list(tree.args)
        rest = bool(positional) and self.source.part(positional[-1]).text == "..."
        positional = positional[: len(positional) - rest]
        params = {arg.name: arg for arg in callee.args}
        if len(positional) > len(params):
            raise self.source.mistake(tree, f"'{callee.name}' takes {len(params)} arguments")
        passed = dict(zip(params, positional, strict=False))
        for keyword in tree.keywords:
            if keyword.arg not in params or keyword.arg in passed:
                hint = suggestion(keyword.arg or "", set(params) - set(passed))
                raise self.source.mistake(keyword, f"unexpected argument '{keyword.arg}'", hint)
            passed[keyword.arg] = keyword.value
        values: list[Formula] = []
        for name, param in params.items():
            own = self.args.get(name) if rest else None
            if name in passed:
                values.append(self.read(passed[name], param.type))
            elif own and (own.kind, own.on_host) == (param.kind, param.on_host):
                values.append(self.own(own))
            elif param.default is not None:
                values.append(Constant(param.default))
            else:
                raise self.source.mistake(tree, f"'{callee.name}' needs the argument '{name}'")
        return tuple(values)
