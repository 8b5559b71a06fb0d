"""Gives a derived backward op its own gradients, without adding an op to the build.

The backward of a linear op is its transpose, whose backward is the op again. Any other is derived
and compiled when a second derivative is first asked for, by `jagforge.on_demand`.
"""

from __future__ import annotations

from dataclasses import replace

from ..ir import primitives as p
from ..ir.dependence import results_reached, sources
from ..ir.expr import Expr
from ..ir.formula import (
    ON_DEMAND,
    Apply,
    Constant,
    Formula,
    Gradient,
    Item,
    OpCall,
    Upstream,
    Wanted,
)
from ..ir.graph import Argument, Op
from .linear import is_linear


def differentiable(op: Op, backward: Op, *, op_is_built: bool = True) -> Op:
    """`backward`, which was derived from `op`, with its gradients."""
    constant = {gradient.argument for gradient in op.gradients if gradient.formula is None}
    found = (op_is_built and _transposed(op, backward, constant)) or _on_demand(backward, constant)
    given = {gradient.argument for gradient in found}
    rest = (t.name for t in backward.tensor_args if t.is_floating and t.name not in given)
    return replace(backward, gradients=(*found, *(Gradient(name, None) for name in rest)))


def _passed(op: Op, argument: Argument) -> Expr:
    tensor = op.tensor(argument.name)
    return tensor.whole if tensor else p.name(argument.name, argument.kind)


def _on_demand(backward: Op, constant: set[str]) -> list[Gradient]:
    plain = backward.recomputing
    assert plain is not None
    varying = (tensor.name for tensor in plain.tensor_args if tensor.name not in constant)
    reached = results_reached(plain, varying)
    names = [name for name in reached if reached[name]]
    arguments = tuple(_passed(plain, argument) for argument in plain.args)
    upstream = tuple(Upstream(result.name) for result in plain.results)
    wanted = tuple(map(Wanted, names))
    call = Apply(ON_DEMAND, (Constant(repr(backward.name)), arguments, upstream, wanted))
    return [Gradient(name, Item(call, at), stated=reached[name]) for at, name in enumerate(names)]


def _transposed(op: Op, backward: Op, constant: set[str]) -> list[Gradient] | None:
    """None unless `op` is linear, and each result of `backward` is an argument's gradient."""
    varying = {t.name for t in op.tensor_args if t.is_floating and t.name not in constant}
    hollow = {argument.name for argument in backward.args if argument.hollow}
    calls = (part for g in op.gradients for part in g.parts if isinstance(part, OpCall))
    call = next(call for call in calls if call.op == backward.name)
    shares = {g.argument: _share(g, call, backward) for g in op.gradients if call in g.parts}
    if not varying <= hollow or None in shares.values() or not is_linear(op, varying):
        return None

    def run(directions: dict[str, str | None]) -> OpCall:
        args: list[Formula] = []
        for argument in op.args:
            own: Formula = _passed(backward, argument)
            if argument.name in hollow:
                share = directions.get(argument.name)
                coming = Upstream(share, True) if share else Constant("None")
                own = Apply("direction", (own, coming))
            args.append(own)
        return OpCall(op.name, tuple(args))

    found, names, flows = [], [result.name for result in op.results], sources(op)
    for argument, formula in zip(backward.args, call.args, strict=True):
        if isinstance(formula, Upstream):
            at = names.index(formula.result)
            # The op may add a constant, so its value at zero is subtracted.
            ends: tuple[Formula, ...] = (run(shares), run({}))
            if names[1:] or op.returns_list:
                ends = tuple(Item(end, at) for end in ends)
            reaching = flows[op.results[at].tensor.ref.name]
            stated = tuple(share for name, share in shares.items() if share and name in reaching)
            found.append(Gradient(argument.name, Apply("linear_part", ends), stated=stated))
    return found


def _share(gradient: Gradient, call: OpCall, backward: Op) -> str | None:
    """The one result of `backward` that is the gradient, but perhaps for its shape."""
    formula = gradient.formula
    if isinstance(formula, Apply) and formula.function == "shaped":
        formula = formula.args[0]
    if formula == call or isinstance(formula, Item):
        return backward.results[formula.index if isinstance(formula, Item) else 0].name
    return None
