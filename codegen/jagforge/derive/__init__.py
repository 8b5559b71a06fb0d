"""`backward: derived`: makes the private ops that compute an op's gradients.

    _backward__<op>  takes the op's arguments, the gradients of its results, a bit for each
                     gradient that is wanted, and the residuals. It runs the op's own checks, the
                     steps whose values it needs and does not get, and the adjoint of each step.
    _keep__<op>      is the op, and also returns the residuals. It runs in the op's place when
                     autograd records the call.

The backward op has `recomputing`: the same function, without residuals. That is the one to derive
again, since autograd does not know how the residuals depend on the arguments.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace

from ..diagnostics import Mistake
from ..ir import primitives as p
from ..ir import slices
from ..ir.builder import Builder, rewrite_steps
from ..ir.dependence import per_item, results_reached
from ..ir.expr import Kind
from ..ir.formula import Apply, Formula, Gradient, Item, OpCall, TypeOf, Upstream
from ..ir.graph import MAX_ARGUMENTS, Op, Statement
from ..ir.sinks import Recurrence
from ..ir.step import Step
from ..ir.tensor import Tensor
from ..ir.traverse import exprs_in
from ..passes.prove import prove
from ..passes.segments import share_starts
from .adjoints import add_adjoint, keeping_destinations
from .backward import Backward
from .checks import checked_once
from .computed import Gradients
from .identity import without_copy
from .recurrences import run_backwards, with_history
from .residuals import Residuals
from .second import differentiable
from .signature import Signature


@dataclass(frozen=True)
class Derived:
    gradients: tuple[Gradient, ...]
    backward: Op | None = None
    keeper: Op | None = None


def with_derived(op: Op) -> list[Op]:
    """The op with the gradients that it has `to_derive`, and then the ops that those call."""
    if not op.to_derive:
        return [op]
    found = derive(op, op.to_derive)
    derived = found.gradients
    if found.backward and len(derived) == 1 and (only := derived[0]).formula:
        (argument,) = (tensor for tensor in op.tensor_args if tensor.name == only.argument)
        lists = per_item(op, argument, only.formula, {found.backward.name: found.backward})
        derived = (replace(only, per_item=lists),)
    keeper = found.keeper.name if found.keeper else None
    ops = [replace(op, gradients=(*op.gradients, *derived), to_derive=(), keeper=keeper)]
    if found.keeper:  # a traced program may call it, and then be trained
        ops.append(replace(found.keeper, gradients=ops[0].gradients))
    if found.backward:
        ops.append(differentiable(ops[0], found.backward))
    return ops


def derive(op: Op, arguments: Collection[str], *, keep: bool = True) -> Derived:
    """The gradients of these arguments. Raises `Mistake` at a step that has no adjoint.

    Without `keep`, the forward has already run, so the backward op gets no residuals.
    """
    op = rewrite_steps(share_starts(prove(op, portable=True)), keeping_destinations)
    op = rewrite_steps(op, with_history)
    reached = results_reached(op, arguments)
    builder = Builder.of(op)
    active = [name for name in arguments if reached[name]]
    # The backward op runs only if some gradient is wanted, so a single one needs no flag.
    wanted = {
        name: p.name(builder.unused(f"wants_{name}_"), Kind.BOOL) if active[1:] else p.TRUE
        for name in active
    }
    coming = {result for name in active for result in reached[name]}
    back = Gradients(op, builder, wanted, coming)
    signature = Signature(back, wanted, coming)
    adjoints: list[tuple[Step, list[Statement]]] = []
    for step in reversed(op.steps):
        if any(back.shares.get(tensor.name) for tensor in step.outputs):
            if slices.any_in(*exprs_in(step)):
                text = "no gradient can be derived through a slice, or a row of a part"
                raise Mistake(step.location, text, "give each gradient as a call of another op")
            back.step = back.reach.step = step
            builder.program = []
            if isinstance(step.sink, Recurrence):
                run_backwards(step.sink, step, back)
            else:
                add_adjoint(step.sink, step, back)
            back.reach.follow_moves()
            adjoints.append((step, builder.program))

    shares = {name: back.shares.get(name, []) for name in arguments}
    passed_on = {}  # the gradients that are an upstream gradient itself
    for name, own in shares.items():
        tensor = op.tensors.get(name)
        if len(own) != 1 or not tensor or tensor.optional or tensor.flat:
            continue
        for adjoint in (adjoint for step, adjoint in adjoints if step.when is p.TRUE):
            if result := without_copy(op, adjoint, own[0], signature.upstream):
                passed_on[name] = Gradient(name, Upstream(result), stated=reached[name])
                del builder.tensors[own.pop().name]
                break
    results = [share for own in shares.values() for share in own]
    if not results:
        return Derived(tuple(Gradient(name, None) for name in arguments))
    plain, call = signature.backward([s for _, own in adjoints for s in own], results, None)
    backward, keeper = replace(plain, recomputing=plain), None
    if len(plain.args) > MAX_ARGUMENTS:
        count = len(plain.args)
        text = f"its backward would take {count} arguments, but torch allows {MAX_ARGUMENTS}"
        raise Mistake(op.location, text, "pass or return tensors together, as a Tensor[]")
    if keep:
        residuals = Residuals(op, builder, adjoints)
        keeping = signature.backward(residuals.adjoint, results, residuals, plain)
        if len(keeping[0].args) <= MAX_ARGUMENTS:  # or else it computes them again
            (backward, call), keeper = keeping, residuals.keeper()
    gradients = (
        passed_on.get(name)
        or Gradient(name, _formula(back, name, own, results, call), stated=reached[name])
        for name, own in shares.items()
    )
    return Derived(tuple(gradients), checked_once(backward), keeper)


def _formula(
    back: Backward, name: str, own: list[Tensor], results: list[Tensor], call: OpCall
) -> Formula | None:
    tensor = back.op.tensor(name)
    assert tensor is not None
    parts: list[Formula] = []
    for share in own:
        part: Formula = Item(call, results.index(share)) if results[1:] else call
        is_vector = share.name in back.joined or tensor.flat
        parts.append(Apply("shaped", (part, TypeOf(name))) if is_vector else part)
    if not parts:
        return None
    return Apply("added", tuple(parts)) if parts[1:] else parts[0]
