"""Checks `backward`: for each argument with a gradient, calls to other ops that compute it."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from dataclasses import replace

from ..diagnostics import AlreadyReported, Mistake, suggestion
from ..ir.analysis import passed
from ..ir.dependence import left_out, per_item
from ..ir.expr import Expr, Kind
from ..ir.formula import Constant, Formula, Gradient, Item, OpCall, Saved, Upstream
from ..ir.graph import KEY, KINDS, Argument, Check, Op, result_of_size
from ..ir.simplify import simplified, simplifier, surely_run
from ..ir.tensor import Tensor
from ..nodes import Node, Scalar
from . import fields
from .calls import written_arguments
from .expressions import expression
from .gradient_shapes import Misfit, check_gradient, tensor_of
from .reader import Source
from .scope import Scope


def with_gradients(scope: Scope, op: Op, ops: Mapping[str, Op | None], node: Node | None) -> Op:
    """The op with the gradients that the file states, and the names of those to derive."""
    if node is None:
        return op
    report, context = scope.op.report, f"the backward of {op.name}"
    gradients, derived, failures = list[Gradient](), list[str](), report.failures
    if isinstance(node, Scalar) and node.text == "derived":
        derived = [tensor.name for tensor in op.tensor_args if tensor.is_floating]
        if not derived:
            raise Mistake(node.location, f"'{op.name}' has no floating argument")
    elif isinstance(node, Scalar):
        raise Mistake(node.location, "expected 'derived', or an entry for each argument")
    for key, value in () if derived else fields.entries(node):
        with report.attempt(context):
            reader = _Reader(scope, op, ops, Source(value))
            if reader.source.scalar.text == "derived":
                derived.append(reader.argument(key).name)
            else:
                gradients.append(reader.gradient(key))
    if report.failures > failures:
        return op
    op = replace(op, gradients=tuple(gradients), to_derive=tuple(derived))
    for name, result in left_out(op):
        text = f"{context} leaves out how '{result}' depends on '{name}'"
        hint = "asking for that gradient raises; write 'derived', a formula, or 'none'"
        report.warn(node.location, text, hint)
    return op


class _Reader:
    def __init__(self, scope: Scope, op: Op, ops: Mapping[str, Op | None], source: Source) -> None:
        self.scope = scope
        self.op = op
        self.ops = ops
        self.source = source
        self.args = {arg.name: arg for arg in op.args}
        self.results = {result.name: result for result in op.results}

    def argument(self, key: Scalar) -> Tensor:
        tensors = {tensor.name: tensor for tensor in self.op.tensor_args}
        if key.text not in tensors:
            hint = suggestion(key.text, tensors)
            raise Mistake(key.location, f"'{key.text}' is not a tensor argument", hint)
        if not tensors[key.text].is_floating:
            raise Mistake(key.location, f"'{key.text}' is not floating, so has no gradient")
        return tensors[key.text]

    def gradient(self, key: Scalar) -> Gradient:
        tensor, at = self.argument(key), self.source.scalar.location
        if self.source.scalar.text == "none":
            return Gradient(key.text, None)
        if tensor.flat:
            raise Mistake(key.location, f"'{key.text}' is read flat", "write 'derived'")
        formula = self.read(self.source.tree, self.args[key.text].base_type)
        try:
            if (found := tensor_of(formula, self.op, self.ops)) and not tensor.each:
                check_gradient(found, tensor)
        except Misfit as misfit:
            raise Mistake(at, str(misfit)) from None
        gradient = Gradient(key.text, formula, per_item(self.op, tensor, formula, self.ops))
        if not gradient.upstreams:
            raise Mistake(at, "a gradient must use a 'grad.<result>'", "or write 'none'")
        return gradient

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
                return Saved(name), self.results[name].type
        checks = (s.value for s in self.op.program if isinstance(s, Check) and s.each is None)
        simplify = simplifier({guard for c in checks for guard in surely_run(simplified(c))})
        value = simplify(expression(self.scope, self.source.part(tree)))
        kinds = {Kind.INT: "SymInt", Kind.INTS: "SymInt[]", Kind.BOOL: "bool", Kind.FLOAT: "float"}
        if value.kind not in kinds or value.can_fail or value.reads & self.scope.op.on_host:
            raise self.source.mistake(tree, "expected an argument, a size or a call to an op")
        for total in self.op.totals:
            if total.name in value.names and not result_of_size(self.op, total.name):
                raise self.source.mistake(tree, f"no result is sure to have the size {total.name}")
        return passed(value), kinds[value.kind]

    def own(self, argument: Argument) -> Expr:
        value = self.scope.op.values[argument.name]
        tensor = self.op.tensors.get(value.name)
        return tensor.whole if tensor else value

    def call(self, tree: ast.Call, result: str | None) -> tuple[Formula, str]:
        name = self.source.part(tree.func).text
        if name not in self.ops:
            raise self.source.mistake(tree.func, f"unknown op '{name}'", suggestion(name, self.ops))
        callee = self.ops[name]
        if callee is None:
            raise AlreadyReported
        if callee.mutables:
            raise self.source.mistake(tree.func, f"a gradient cannot call '{name}', which updates")
        names = [result.name for result in callee.results]
        if result not in names and (result is not None or len(names) > 1):
            hint = f"end the call with one of: {', '.join('.' + name for name in names)}"
            raise self.source.mistake(tree, f"which result of '{name}' is meant?", hint)
        index = names.index(result) if result else 0
        if callee.returns_list and callee.results[index].tensor.optional:
            raise self.source.mistake(tree, f"'{result}' may be missing from the list of results")
        several = len(names) > 1 or callee.returns_list
        call = OpCall(name, self.call_args(tree, callee))
        return Item(call, index) if several else call, callee.results[index].type

    def call_args(self, tree: ast.Call, callee: Op) -> tuple[Formula, ...]:
        written, rest = written_arguments(self.source, tree, callee)
        values: list[Formula] = []
        for name, param in ((arg.name, arg) for arg in callee.args):
            own = self.args.get(name) if rest or name == KEY else None
            if name in written:
                values.append(self.read(written[name], param.type))
            elif own and (own.kind, own.on_host) == (param.kind, param.on_host):
                values.append(self.own(own))
            elif param.default is not None:
                values.append(Constant(param.default))
            else:
                raise self.source.mistake(tree, f"'{callee.name}' needs the argument '{name}'")
        return tuple(values)
