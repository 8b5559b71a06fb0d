"""The positions of a vector, grouped by their values: what `distinct` and `occurrences` run over.

Both are ordinary loops over the outputs of a `Distinct` step:

    r in distinct(ids)      u in range(0, count[0]),        with r = values[u]
    i in occurrences(r)     t in segment(starts, u),        with i = order[t]
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from ..diagnostics import Location
from . import access
from . import primitives as p
from .access import View
from .analysis import root_name
from .builder import Builder
from .expr import Expr, Kind, node
from .sinks import Distinct
from .step import Step
from .tensor import Contents, Tensor


def grouping(
    builder: Builder, title: str, at: Location, keys: Tensor, bound: Expr | None, when: Expr
) -> Step:
    """The caller sees to it that the keys are from 0 to below `bound`, if there is one."""
    size, stem = keys.while_written(when).numel, keys.name.rstrip("_")

    def output(role: str, length: Expr, facts: Contents) -> Tensor:
        tensor = replace(builder.temporary(f"{stem}_{role}_", length, when), is_shown=False)
        builder.tensors[tensor.name], builder.contents[tensor.name] = tensor, facts
        return tensor

    ascending = Contents(low=0, ascending=True, limit=size)
    sink = Distinct(
        keys,
        bound or p.const(-1),
        output("distinct_count", p.ONE, ascending),
        output("distinct", size, Contents(low=0, limit=p.sub(bound, 1)) if bound else Contents()),
        output("group_starts", p.add(size, 1), replace(ascending, from_zero=True)),
        output("positions", size, Contents(low=0, limit=p.sub(size, 1))),
    )
    return Step(title, at, sink, when=when, proves=tuple(t.name for t in sink.outputs))


def entry(builder: Builder, tensor: Tensor, at: Expr) -> Expr:
    return access.load(builder, View(tensor.ref, tensor), at)


def all_groups(builder: Builder, groups: Distinct) -> Expr:
    """A range. Its value names the tensor that has its items."""
    count = entry(builder, groups.count, p.ZERO)
    return node(p.RANGE, Kind.RANGE, p.ZERO, count, value=groups.values.name)


def members(builder: Builder, groups: Distinct, number: Expr) -> Expr:
    span = access.segment(builder, View(groups.starts.ref, groups.starts), number)
    return node(p.RANGE, Kind.RANGE, *span.args, value=groups.order.name)


def groupings(program: Iterable[object]) -> list[Distinct]:
    return [s.sink for s in program if isinstance(s, Step) and isinstance(s.sink, Distinct)]


def counter_of(program: Iterable[object], value: Expr) -> Expr | None:
    """The loop variable that a value is, or that gives a different such item in each iteration."""
    value = value.stripped
    if value.op is p.LOAD and (var := value.args[1].stripped).op is p.INDEX:
        for groups in groupings(program):
            read_by = {groups.values.name: groups.count.name, groups.order.name: groups.starts.name}
            if read_by.get(root_name(value)) in var.stop.reads:
                return var
    return value if value.op is p.INDEX else None


def counts_groups(program: Iterable[object], var: Expr) -> bool:
    """Whether a loop runs over distinct values. It is empty only if their vector is."""
    counts = {groups.count.name for groups in groupings(program)}
    return var.start is p.ZERO and var.stop.op is p.LOAD and root_name(var.stop) in counts
