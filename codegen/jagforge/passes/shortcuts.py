"""Lets a step's kernel do the work of the next step too, where writing down what passes between
them would cost as much as the work.

    the scan of a `multi_copy` with `at`          copies each run as it checks it
    a `partition` whose counts are only compared  compares them as it finds them

The kernel returns whether it has done so, and the next step runs if not. So that step still serves
other devices, and gives every error.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise

from .. import dtypes
from ..ir import primitives as p
from ..ir.algebra import same
from ..ir.builder import Builder
from ..ir.expr import Expr, Kind, walk
from ..ir.graph import Op, Total, reads
from ..ir.sinks import CopyOrScan, Elements, MultiCopy, Partition, PartitionAndCompare, Scan
from ..ir.step import Step, value_key
from ..ir.tensor import Role, Tensor


def take_shortcuts(op: Op) -> Op:
    builder, program = Builder.of(op), list(op.program)
    for at, (first, second) in enumerate(pairwise(op.program)):
        if not isinstance(first, Step) or not isinstance(second, Step):
            continue
        if first.when is p.TRUE and second.when is p.TRUE:
            both = _copying(builder, op, first, second) or _comparing(builder, op, first, second)
            if both and both.sink.defines:
                program[at : at + 2] = both, replace(second, when=p.negation(both.sink.defines))
    steps = (_without_places(s) if isinstance(s, Step) else s for s in program)
    return replace(op, program=tuple(steps))


def _without_places(step: Step) -> Step:
    """A scan has no use for `at`, unless that can fail."""
    if not isinstance(step.sink, Scan) or any(k == "at" and v.can_fail for k, v in step.values):
        return step
    return step.with_functions(compute=step.functions["compute"].without(["at"]))


def _is_between(op: Op, tensor: Tensor, first: Step, second: Step) -> bool:
    """Whether only these two steps need its elements."""
    others = (
        s for s in op.program if isinstance(s, Step | Total) and s is not first and s is not second
    )
    return tensor.role is Role.TEMPORARY and all(tensor.name not in reads(s) for s in others)


def _copying(builder: Builder, op: Op, scan: Step, copy: Step) -> Step | None:
    if not isinstance(scan.sink, Scan) or not isinstance(copy.sink, MultiCopy) or copy.sink.adds:
        return None
    runs = copy.sink.runs
    if "at" not in dict(scan.values) or runs.starts.name != scan.sink.starts.name:
        return None
    if not all(_is_between(op, notes, scan, copy) for notes in scan.outputs):
        return None

    def named(values: Mapping[str, Expr]) -> Mapping[str, Expr]:
        taken = values[value_key(runs.lengths) if runs.lengths else "length"]
        start = values[value_key(runs.froms)]
        return {"length": values["length"], "from": start, "copied": taken, "at": values["at"]}

    (move,), inner = copy.sink.moves, scan.levels[1].stop
    copied = p.name(builder.unused("copied_"), Kind.BOOL)
    sink = CopyOrScan(runs.starts, has_writes=True, move=move, inner=inner, copied=copied)
    # Its own order of parameters keeps it from being flattened: to divide costs as much as to copy.
    locate = replace(scan.functions["compute"].with_values(named), params=scan.levels[::-1])
    return replace(scan, sink=sink).with_functions(locate=locate)


def _comparing(builder: Builder, op: Op, step: Step, check: Step) -> Step | None:
    if not isinstance(sink := step.sink, Partition) or not sink.counts:
        return None
    compared = _compared_by(check)
    if sink.counts.name not in compared or len(compared) != 2:
        return None
    (expected,) = (op.tensors[name] for name in compared - {sink.counts.name})
    if not set(expected.dtypes) <= {dtypes.INT32, dtypes.INT64} or expected in step.outputs:
        return None
    covers_all = same(check.levels[0].stop, sink.counts.numel)
    if not covers_all or not _is_between(op, sink.counts, step, check):
        return None
    agree = p.name(builder.unused("agree_"), Kind.BOOL)
    return replace(step, sink=PartitionAndCompare(**vars(sink), expected=expected, agree=agree))


def _compared_by(step: Step) -> set[str]:
    """The names of `a` and `b`, if all that the step does is to require `a[i] == b[i]`."""
    if not isinstance(step.sink, Elements) or step.writes or len(step.levels) != 1:
        return set()
    if len(step.body) != 1 or (guard := step.body[0]).op is not p.GUARD or guard.args[0].can_fail:
        return set()
    var, test = step.levels[0], guard.args[1]
    loads = test.plain.args if test.plain.op is p.EQ else ()
    if not all(e.op is p.LOAD and e.args[0].op is p.NAME and e.args[1] is var.plain for e in loads):
        return set()
    only_indices = all(e.args[0] is var for e in walk(test) if e.op is p.GUARD)
    return {load.args[0].name for load in loads if only_indices}
