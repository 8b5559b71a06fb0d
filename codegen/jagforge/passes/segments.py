"""Scans a tensor of lengths once, however many loops need its segments."""

from __future__ import annotations

from dataclasses import replace

from ..ir import primitives as p
from ..ir.algebra import same
from ..ir.analysis import known_given, untested
from ..ir.expr import substitute, substituter
from ..ir.graph import Op, Statement
from ..ir.sinks import Scan
from ..ir.step import Step
from ..ir.tensor import Tensor
from ..ir.traverse import mapped


def share_starts(op: Op) -> Op:
    scans: list[Step] = []
    shared: dict[str, Tensor] = {}
    program: list[Statement] = []
    for statement in op.program:
        if shared:
            rename = substituter({name: starts.ref for name, starts in shared.items()})
            statement = mapped(statement, rename, lambda tensor: shared.get(tensor.name, tensor))
        if isinstance(statement, Step) and _only_scans(statement):
            if earlier := next((s for s in scans if _serves(op, s, statement)), None):
                shared[statement.outputs[0].name] = earlier.outputs[0]
                continue
            scans.append(statement)
        program.append(statement)
    tensors = {name: tensor for name, tensor in op.tensors.items() if name not in shared}
    return replace(op, program=tuple(program), tensors=tensors)


def _only_scans(step: Step) -> bool:
    return isinstance(step.sink, Scan) and not step.writes


def _serves(op: Op, earlier: Step, later: Step) -> bool:
    """Whether the earlier scan runs whenever the later does, with the same lengths and sum."""
    a, b = (op.contents[step.outputs[0].name].total for step in (earlier, later))
    if a is None or b is None or not same(a, b) or later.proves != (later.outputs[0].name,):
        return False
    (old,), (new,) = earlier.levels, later.levels
    first, second = (step.functions["compute"].value("length") for step in (earlier, later))
    given = known_given(later.when) | {optional.name for optional in untested(second)}
    implied = {*p.conjuncts(later.when), *(t.present for t in op.tensor_args if t.name in given)}
    return (
        same(old.stop, new.stop)
        and set(p.conjuncts(earlier.when)) <= implied
        and substitute(first, {old.name: new}).plain is second.plain
        and (not second.can_fail or first.weight == second.weight)
    )
