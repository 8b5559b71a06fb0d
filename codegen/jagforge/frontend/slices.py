"""Reads the rows of a flat tensor: `x[a : a + w]`, and `x[t][i]` of one with `parts`.

In an op that moves no rows of parts, a tensor with parts is kept as the vector that it is. Its
`Parts` then say where each row lies.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ..diagnostics import Location, Mistake
from ..ir import access, slices
from ..ir import arithmetic as ar
from ..ir import primitives as p
from ..ir.access import View
from ..ir.algebra import gap, same
from ..ir.expr import NON_NEGATIVE, Expr, Kind, node, walk
from ..ir.graph import Bind
from ..ir.printer import shown
from ..ir.tensor import Tensor
from .scope import Draft, Parts

Index = tuple[Expr, str]  # with its text


def joined(op: Draft, tensor: Tensor) -> Tensor:
    """A tensor with parts as one vector. The host lists where each part starts."""
    layout, each, name = tensor.layout, tensor.each, tensor.name
    assert layout is not None and each is not None
    width = p.measure(p.ENTRY, layout.widths, each)
    steps = p.choice(layout.side_by_side, width, op.passed(ar.volume(tensor.shape, name), each))
    op.program.append(Bind(extents := op.unused(f"{name}_extents_"), steps, each))
    listed = p.name(extents, Kind.INTS, NON_NEGATIVE)
    across = p.ZERO
    if layout.side_by_side is not p.FALSE:
        across = op.passed(ar.total(listed, f"the width of {name}"))
        op.program.append(Bind(total := op.unused(f"{name}_width_"), across))
        across = p.size_named(total)
    starts = p.name(op.unused(f"{name}_starts_"), Kind.INTS, NON_NEGATIVE)
    op.program.append(Bind(starts.name, node(slices.STARTS, Kind.INTS, listed)))
    op.list_lengths[starts.name] = each.stop
    op.parts[name] = Parts(tensor, starts, across)
    return replace(tensor, shape=(layout.size,), each=None, layout=None, in_parts=tensor)


def part(op: Draft, name: str, index: Index) -> View:
    """Only its sizes and its label can be asked for."""
    declared = op.parts[name].declared
    assert declared.each is not None
    count = declared.each.stop
    inside = access.index_into(op, *index, count, f"{name} has ", count, " parts")
    return View(declared.ref, declared, inside)


def in_part(op: Draft, name: str, indices: Sequence[Index], at: Location) -> Expr:
    """The guarded position of an element or of a row. The first index is that of the part."""
    parts, view = op.parts[name], part(op, name, indices[0])
    assert view.index is not None and view.tensor.layout is not None
    rank, own = len(view.shape), list(indices[1:])
    is_row = (rank, len(own)) == (2, 1) and view.tensor.element_kind is Kind.FLOAT
    if rank > 2:
        raise Mistake(at, f"the parts of '{name}' have {rank} dimensions, so can only be moved")
    if len(own) != rank and not is_row:
        raise Mistake(at, f"a part of '{name}' takes {rank} index(es)", _how_to_index(name, rank))
    row, *last = access.guarded_indices(op, view, own)
    rows, width = (*view.shape, p.ONE)[:2]
    if is_row and not slices.is_width(width):
        hint = "make it an entry of a list, as in widths[t]"
        raise Mistake(at, f"the width '{shown(width)}' is computed for each part", hint)
    column = op.column(width) if is_row else last[0] if last else p.ZERO
    stride = p.choice(view.tensor.layout.side_by_side, parts.across, width)
    origin = p.measure(p.ENTRY, parts.starts, view.index)
    return node(slices.IN_PART, Kind.INT, origin, row, stride, column, rows, width)


def _how_to_index(name: str, rank: int) -> str:
    return f"write {name}[t][i]" + (f" for a row, or {name}[t][i, d]" if rank == 2 else "")


def require_all_places(op: Draft, name: str, place: Expr, at: Location) -> None:
    """For a `write`, whose indices are loop variables: nothing may be left unwritten."""
    each = op.parts[name].declared.each
    assert each is not None
    for index, size in zip(
        slices.indices_in_part(place), (each.stop, *place.args[4:]), strict=True
    ):
        var = index.stripped
        if var is not p.ZERO and not (var.start is p.ZERO and same(var.stop, size)):
            hint = f"'{var.name}' must run over {shown(size)}"
            raise Mistake(at, f"the loops do not cover all of '{name}'", hint)


def width_between(start: Expr, stop: Expr) -> Expr | None:
    """A number, or whichever part of the two ends is their difference."""
    constant = gap(stop, start)
    known = [] if constant is None else [p.const(constant)]
    widths = (e for e in (*known, *reversed([*walk(start, stop)])) if e.kind is Kind.INT)
    possible = (e for e in widths if e.low >= 0 and slices.is_width(e))
    return next((width for width in possible if same(p.add(start, width), stop)), None)


def sliced(op: Draft, view: View, start: Index, width: Expr) -> Expr:
    """The guarded position of `width` neighbouring elements of a vector."""
    size, first = view.shape[0], start[0]
    words = (*access.label(op, first, start[1]), " is ", first, ", but a slice of ", width)
    reason = (" does not fit there: ", *view.extent_reason())
    inside = ar.demand(first, access.run_fits(first, width, size), *words, *reason)
    return node(slices.SLICE, Kind.INT, inside, op.column(width))
