"""Computes a temporary where it is read, if that costs little more than reading it."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ..ir import primitives as p
from ..ir.expr import Expr, rewriter, substitute, walk, walk_with_facts
from ..ir.graph import Allocate, Op, Statement, reads
from ..ir.loops import covers
from ..ir.sinks import Elements, Stores, stores_of
from ..ir.step import Step, value_key
from ..ir.tensor import Role, Tensor
from ..ir.traverse import exprs_in, mapped, tensors_in

_MOST_LOADS, _MOST_NODES = 3, 24  # of a value that may be computed more than once


@dataclass(frozen=True)
class _Definition:
    """`value` is the element of `tensor` at `indices`, which are loop variables and its column."""

    tensor: Tensor
    indices: tuple[Expr, ...]
    value: Expr

    @property
    def is_cheap(self) -> bool:
        nodes = [e for e in walk(self.value) if e.operands and not e.op.transparent]
        loads = [e for e in nodes if e.op in p.READS]
        others = [e for e in nodes if e.op.costly and not e.op.lazy and e not in loads]
        return len(nodes) <= _MOST_NODES and len(loads) <= _MOST_LOADS and not others

    def in_place_of(self, load: Expr) -> Expr:
        if load.op is not p.LOAD or load.args[0] is not self.tensor.ref:
            return load
        pairs = zip(self.indices, p.indices_of(load.args[1]), strict=True)
        value = substitute(self.value, {var.name: index for var, index in pairs})
        return p.let(self.tensor.name, p.convert(value, load.kind))


def _definitions(step: Step) -> list[_Definition]:
    """The temporaries that the step writes in full, if it always runs and cannot fail."""
    if step.when is not p.TRUE or any(e.can_fail for e in exprs_in(step)):
        return []
    if isinstance(step.sink, Elements):
        compute = step.functions["compute"]
        found = [_Definition(t, step.levels, compute.value(value_key(t))) for t in step.writes]
    else:
        own = (store for store in stores_of(step) if not store.adds)
        found = [_Definition(s.target, p.indices_of(s.place), s.value) for s in own]
    return [
        d
        for d in found
        if d.tensor.role is Role.TEMPORARY and not (d.tensor.optional or d.tensor.overwrites)
        if covers(d.indices, d.tensor.shape)
        # Checks may depend on a stored sum, but not on an inexact one, so that one stays stored.
        if d.value.column or not d.value.inexact
        if all(e.args[-1].op is p.COLUMN for e in walk(d.value) if e.op.binds)
    ]


def _can_inline(definition: _Definition, readers: list[Statement]) -> bool:
    """Whether it is only loaded from, and is either cheap or read once for each element."""
    ref, sites = definition.tensor.ref, []
    for reader in readers:
        if not isinstance(reader, Step) or any(t.ref is ref for t in tensors_in(reader)):
            return False
        users = [e for e in walk_with_facts(*exprs_in(reader)) if ref in e.args]
        sites += [(reader, e) for e in users]
    for _, load in sites:
        indices = p.indices_of(load.args[1]) if load.op is p.LOAD else ()
        if len(indices) != len(definition.indices) or load.can_fail:
            return False
        if load.column is not definition.indices[-1].column or p.is_transposed(load.args[1]):
            return False
    if definition.is_cheap or not sites:
        return True
    reader, load = sites[0]
    own = {index for index in p.indices_of(load.args[1]) if index.op is not p.COLUMN}
    once = isinstance(reader.sink, Elements | Stores) and not sites[1:]
    return once and own == {level for level in reader.all_levels if level.op is p.INDEX}


def _inlined(step: Step, later: list[Statement], tensors: dict[str, Tensor]) -> Step:
    """What is left of the step. `later` and `tensors` are changed to match."""
    for definition in _definitions(step):
        tensor = definition.tensor
        readers = {at: s for at, s in enumerate(later) if tensor.name in reads(s)}
        is_model = any(tensor.name in reads(Allocate(t)) for t in tensors.values())
        is_fleeting = any(
            t.overwrites.name in definition.value.reads for t in tensors.values() if t.overwrites
        )
        if not (is_model or is_fleeting) and _can_inline(definition, list(readers.values())):
            for at, reader in readers.items():
                later[at] = mapped(reader, rewriter(definition.in_place_of))
            step = step.without([tensor])
            del tensors[tensor.name]
    return step


def inline(op: Op) -> Op:
    pending, program, tensors = list(op.program), list[Statement](), dict(op.tensors)
    while pending:
        statement = pending.pop(0)
        if isinstance(statement, Step) and statement.outputs:
            statement = _inlined(statement, pending, tensors)
            if not statement.outputs:
                continue
        program.append(statement)
    return replace(op, program=tuple(program), tensors=tensors)
