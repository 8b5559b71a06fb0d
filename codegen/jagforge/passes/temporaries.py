"""Makes the temporary that holds a value for each iteration of some loops."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from .. import dtypes
from ..ir import primitives as p
from ..ir.analysis import can_speculate, is_dense, jointly, root_name
from ..ir.builder import Builder, dtype_for
from ..ir.expr import FLOATS, Expr, Kind, node, walk
from ..ir.loops import extents_of
from ..ir.sinks import Store
from ..ir.step import Step
from ..ir.tensor import Role, Tensor


@dataclass(frozen=True)
class Kept:
    store: Store  # fills the temporary
    load: Expr  # takes the place of the value


def row_sources(builder: Builder, row: Expr) -> list[Tensor]:
    """The tensors that give a row its dtype."""
    loads = (e for e in walk(row) if e.op is p.LOAD and e.column)
    names = {builder.tensors[root_name(load)].dtype_source.name for load in loads}
    return [tensor for tensor in builder.tensors.values() if tensor.name in names]


def widest(column: Expr) -> Expr | None:
    """What the host knows that rows are no wider than. Those of a list may differ."""
    width = column.stop.stripped
    if width.op is p.ENTRY and not is_dense(column):
        return p.measure(p.LARGEST, width.args[0]) if can_speculate(width.args[0]) else None
    return column.stop if is_dense(column) else None


def kept(builder: Builder, value: Expr, levels: Sequence[Expr], when: Expr) -> Kept | None:
    """None if the host cannot tell how large the temporary is. It exists only if `when` holds."""
    sizes = extents_of(levels)
    return None if sizes is None else kept_at(builder, value, levels, sizes, when)


def kept_at(
    builder: Builder,
    value: Expr,
    levels: Sequence[Expr],
    sizes: Mapping[Expr, Expr],
    when: Expr,
    stem: str = "",
    model: Tensor | None = None,
) -> Kept:
    """`sizes` has the indices that tell the iterations apart, each with what it is below. A row
    that loads no other takes its precision from `model`."""
    if value.column:
        sizes = {**sizes, value.column: widest(value.column) or value.column.stop}
    shape = tuple(sizes.values()) or (p.ONE,)
    name = builder.unused(f"{stem.rstrip('_') or kind_of_sum(value)}_")
    tensor = Tensor(name, (dtype_for(value.kind),), shape, Role.TEMPORARY, when)
    # Rows are kept in the precision that they are computed in, and numbers as doubles.
    sources = [*row_sources(builder, value), *filter(None, [model])] if value.column else []
    if model := next((t for t in sources if t.always_there and t.is_floating), None):
        tensor = replace(tensor, dtypes=dtypes.WIDE, like=model, wide=True)
    builder.tensors[name] = tensor
    place = p.at(sizes or [p.ZERO], shape)
    stored = p.convert(value, Kind.FLOAT) if value.kind in FLOATS and not value.column else value
    span = (value.low, value.high) if value.kind is Kind.INT else None
    load = node(p.LOAD, stored.kind, tensor.ref, place, value=span)
    return Kept(Store(tensor, tuple(levels), place, stored), p.convert(load, value.kind))


def kind_of_sum(value: Expr) -> str:
    """A word for its last reduction, such as `max`."""
    *_, last = None, *(e for e in walk(value) if e.op is p.REDUCE)
    if last is None:
        return "terms"
    return "test" if last.kind is Kind.BOOL else str(last.value)


def part_of(builder: Builder, target: Tensor, step: Step) -> Tensor:
    """For one of a step's stores. Parts are kept wide, so that their sum is rounded once."""
    name = builder.unused(f"{target.name}_part_")
    when = jointly(step.when, target.when) if step.device else target.when
    part = replace(target, name=name, role=Role.TEMPORARY, when=when)
    part = replace(part, dtypes=dtypes.WIDE, wide=True) if part.like else part
    builder.tensors[part.name] = part
    return part
