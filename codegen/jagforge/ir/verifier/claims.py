"""Lists what must be checked before a step may believe a declaration.

An access is proven against the declared shape of its tensor, and often from what a tensor `holds`.
The caller is free to break both. So `shape: [B + 1]` needs a guard on the host, and
`holds: offsets within N` needs three in the step that `proves` the tensor.
"""

from __future__ import annotations

from collections.abc import Iterator

from .. import primitives as p
from ..expr import INT_MIN, Expr, Kind, node, substitute
from ..graph import Argument, Op
from ..groups import groupings
from ..sinks import Scan
from ..step import Step
from ..tensor import Contents, Tensor
from .accesses import bare_load, of_total
from .known import Goal, Known, in_range


def of_argument(op: Op, arg: Argument, known: Known) -> Iterator[Goal]:
    value = p.name(arg.name, arg.kind)
    if arg.optional:
        known = known.given(p.test(p.GIVEN, value))
    if tensor := op.tensor(arg.name):
        if tensor.is_list and tensor.each:
            yield Goal(arg.name, p.test(p.EQ, p.measure(p.COUNT, value), tensor.each.stop), known)
            value = node(p.ITEM, Kind.TENSOR, value, tensor.each)
            known = known.given(in_range(tensor.each))
        yield from (Goal(arg.name, test, known) for test in _has_shape(value, tensor))
    elif (low := op.contents.get(arg.name, Contents()).low) > INT_MIN:
        if arg.kind is Kind.INTS:
            entry = p.index("entry_", p.measure(p.COUNT, value))
            value, known = p.measure(p.ENTRY, value, entry), known.given(in_range(entry))
        yield Goal(arg.name, p.test(p.GE, value, p.const(low)), known)


def _has_shape(value: Expr, tensor: Tensor) -> Iterator[Expr]:
    """The sizes that a `...` stands for are left out."""
    if tensor.flat:
        yield p.test(p.EQ, p.measure(p.NUMEL, value), tensor.extents[0])
        return
    for place, size in enumerate(tensor.extents):
        if size.kind is Kind.INT:
            yield p.test(p.EQ, p.measure(p.SIZE, value, tensor.dims_before(place)), size)
    if not (tensor.spread or (tensor.trailing and tensor.like)):
        rank = p.const(len(tensor.extents))
        yield p.test(p.GE if tensor.trailing else p.EQ, p.measure(p.DIM, value), rank)


def of_contents(op: Op, step: Step, name: str, known: Known) -> Iterator[Goal]:
    """For the first step that proves a tensor: by a scan, or by a check of each entry."""
    tensor, contents = op.tensors[name], op.contents[name]
    if any(tensor in groups.outputs for groups in groupings(op.program)):
        return  # its kernels answer for them
    if isinstance(step.sink, Scan):
        length = step.functions["compute"].value("length")
        yield Goal(name, p.test(p.GE, length, p.ZERO), known.after(length))
        for comparison, size in ((p.LE, contents.limit), (p.EQ, contents.total)):
            if size is not None:
                yield of_total(op, step, comparison, size, known)
        return
    # Once `schedule` has flattened the loops over a list, no variable stands for the entry.
    if tensor.element_kind is Kind.INT and (tensor.each is None or step.levels[1:]):
        yield from _of_entries(step, tensor, contents, known)


def _of_entries(step: Step, tensor: Tensor, contents: Contents, known: Known) -> Iterator[Goal]:
    item, entry = step.levels[0] if tensor.each else None, step.levels[-1]
    own = {tensor.each.name: step.levels[0]} if tensor.each else {}
    exists = p.test(p.LT, entry, substitute(tensor.numel, own))
    known = known.given(exists).after(*step.functions["compute"].cases[0].checks)
    value, low = bare_load(tensor, entry, item), p.const(contents.low)
    if contents.limit is not None:
        yield Goal(tensor.name, p.test(p.LE, value, substitute(contents.limit, own)), known)
    if contents.ascending:  # then only the first entry needs a lower bound
        is_first, before = p.test(p.EQ, entry, p.ZERO), bare_load(tensor, p.sub(entry, 1), item)
        yield Goal(tensor.name, p.test(p.GE, value, before), known.given(p.negation(is_first)))
        known = known.given(is_first)
    yield Goal(tensor.name, p.test(p.EQ if contents.from_zero else p.GE, value, low), known)
