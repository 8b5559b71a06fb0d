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
from ..frontend.scope import Draft
from ..ir import primitives as p
from ..ir.dependence import sources
from ..ir.expr import Kind
from ..ir.formula import Apply, Formula, Gradient, Item, OpCall, TypeOf, Upstream
from ..ir.graph import MAX_ARGUMENTS, Op, Statement
from ..ir.step import Step
from ..ir.tensor import Tensor
from ..passes.prove import prove
from ..passes.segments import share_starts
from .backward import Backward
from .identity import without_copy
from .reach import Reach
from .residuals import Residuals
from .signature import Signature


@dataclass(frozen=True)
class Derived:
    gradients: tuple[Gradient, ...]
    backward: Op | None = None
    keeper: Op | None = None


def derive(op: Op, arguments: Collection[str], *, keep: bool = True) -> Derived:
    """The gradients of these arguments. Raises `Mistake` at a step that has no adjoint.

    Without `keep`, the forward has already run, so the backward op gets no residuals.
    """
    op = _prepared(share_starts(prove(op)))
    found = sources(op)
    reached = {
        name: tuple(r.name for r in op.results if name in found.get(r.tensor.ref.name, ()))
        for name in arguments
    }
    draft = Draft.of(op)
    active = [name for name in arguments if reached[name]]
    # The backward op runs only if some gradient is wanted, so a single one needs no flag.
    wanted = {
        name: p.name(draft.unused(f"wants_{name}_"), Kind.BOOL) if active[1:] else p.TRUE
        for name in active
    }
    back = Backward(op, draft, wanted)
    coming = {result for name in active for result in reached[name]}
    reach = back.reach = Reach(op, draft, wanted, coming)
    signature = Signature(back, wanted, coming)
    adjoints: list[tuple[Step, list[Statement]]] = []
    for back.step in reversed(op.steps):
        reach.step = back.step
        if any(back.shares.get(tensor.name) for tensor in back.step.outputs):
            draft.program = []
            back.step.sink.adjoint(back.step, back)
            reach.follow_moves()
            adjoints.append((back.step, draft.program))

    shares = {name: back.shares.get(name, []) for name in arguments}
    passed_on = {}
    for name, own in shares.items():
        for step, adjoint in adjoints if len(own) == 1 else ():
            tensor = op.tensors.get(name)
            always = tensor and step.when is p.TRUE and not (tensor.optional or tensor.flat)
            if always and (result := without_copy(adjoint, own[0], signature.upstream)):
                passed_on[name] = Gradient(name, Upstream(result), stated=reached[name])
                del draft.tensors[own.pop().name]
                break
    results = [share for own in shares.values() for share in own]
    if not results:
        return Derived(tuple(Gradient(name, None) for name in arguments))
    plain, call = signature.backward([s for _, own in adjoints for s in own], results, None)
    backward, keeper = replace(plain, recomputing=plain), None
    if len(plain.args) > MAX_ARGUMENTS:
        text = (
            f"its backward would take {len(plain.args)} arguments, but torch allows {MAX_ARGUMENTS}"
        )
        raise Mistake(op.location, text, "pass or return tensors together, as a Tensor[]")
    if keep:
        residuals = Residuals(op, draft, adjoints)
        keeping = signature.backward(residuals.adjoint, results, residuals, plain)
        if len(keeping[0].args) <= MAX_ARGUMENTS:  # or else it computes them again
            (backward, call), keeper = keeping, residuals.keeper()
    gradients = (
        passed_on.get(name)
        or Gradient(name, _formula(back, name, own, results, call), stated=reached[name])
        for name, own in shares.items()
    )
    return Derived(tuple(gradients), backward, keeper)


def _prepared(op: Op) -> Op:
    """With steps that also write what their adjoints need."""
    draft = Draft.of(op)
    for s in op.program:
        draft.program += s.sink.keeping(s, draft) if isinstance(s, Step) else [s]
    return draft.changed(op)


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
    return Apply("added", tuple(parts)) if parts[1:] else parts[0] if parts else None
