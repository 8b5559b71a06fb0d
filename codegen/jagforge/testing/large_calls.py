"""Draws a large and typical call of an op, for timing."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from random import Random

import torch

from ..diagnostics import UserError, suggestion
from ..ir import primitives as p
from ..ir.expr import Kind, walk
from ..ir.graph import Bind, Op
from ..ir.sinks import Distinct
from ..ir.tensor import Contents, Role
from ..ir.traverse import exprs_in
from ..reference import Refusal, TooLarge, interpret
from . import trials
from .calls import Arguments, tensors_in
from .compare import Kernels, Mismatch, moved
from .samples import Draw

ELEMENTS, FEW = 1_000_000, 8
# For an op that computes on rows:
ROWS, BAG, WIDTH, HEADS, TABLE_ROWS = 100_000, 50, 64, 2, 20_000


def settable(op: Op) -> list[str]:
    sizes = (s.name for s in op.program if isinstance(s, Bind) and s.free and not s.each)
    return [*sizes, *(arg.name for arg in op.args if arg.kind is Kind.INT)]


def require_sizes(ops: Sequence[Op], chosen: Mapping[str, int]) -> None:
    names = dict.fromkeys(name for op in ops for name in settable(op))
    for name in set(chosen) - set(names):
        raise UserError(f"no op has a size '{name}'; {suggestion(name, names, listed=True)}")


def _sizes(op: Op, elements: int) -> dict[str, int]:
    """Bags of about ten elements. All other sizes, and integer arguments, are small."""
    sizes = dict.fromkeys(settable(op), FEW)
    for tensor in op.tensors.values():
        known = None if tensor.element_kind is Kind.FLOAT else op.contents.get(tensor.name)
        if tensor.name in (arg.name for arg in op.args) and not (tensor.each or tensor.optional):
            per_segment = known is not None or len(tensor.shape) > 1
            if known and known.bound is None and not (known.starts or known.ascending):
                continue  # a table of settings, such as one for each feature
            for name in tensor.shape[0].names & set(sizes):
                many = max(elements // 10, 1) if per_segment else elements
                sizes[name] = many if sizes[name] == FEW else min(sizes[name], many)
    for known in op.contents.values():
        if known.limit is not None and known.limit.op is p.NAME:
            sizes[known.limit.value] = elements
    return sizes


def _row_sizes(op: Op, rows: int, table_rows: int) -> dict[str, int]:
    """Each size gets the value of the last of these parts that it plays."""
    tensors = [tensor for tensor in op.tensor_args if not tensor.each]
    contents = [op.contents[t.name] for t in op.tensor_args if t.name in op.contents]
    later = {name for tensor in tensors for size in tensor.extents[1:] for name in size.names}
    leading = {name for tensor in tensors for name in tensor.extents[0].names} - later
    jagged = leading & {name for known in contents if known.limit for name in known.limit.names}
    inner = (size for t in tensors if t.extents[0].names & jagged for size in t.extents[1:-1])
    grouped = (step.sink.keys for step in op.steps if isinstance(step.sink, Distinct))
    keys = {name for t in grouped if t.role is Role.ARGUMENT for name in t.extents[0].names}
    bounds = (op.contents.get(t.name, Contents()).bound for t in op.tensor_args if not t.optional)
    room = (size for arg in op.mutables for size in op.tensors[arg.name].extents[1:-1])
    parts = (
        (settable(op), WIDTH),
        (leading, max(rows // BAG, 1)),
        ([name for bound in bounds if bound for name in bound.names], table_rows),
        (jagged | keys or _rows_without_bags(op), rows),
        ([name for size in room for name in size.names], 4 * BAG),
        ([name for size in inner for name in size.names], HEADS),
        ([name for t in op.tensor_args if t.each for name in t.each.stop.names], 1),
    )
    return {name: size for names, size in parts for name in names if name in settable(op)}


def _rows_without_bags(op: Op) -> frozenset[str]:
    """The first size of the first tensor, if all that the op does is done once for each row."""
    loops = (e for e in walk(*exprs_in(op.steps)) if e.op is p.INDEX)
    first = next(op.tensor_args).extents[0].names
    return first if all(loop.names - {loop.name} <= first for loop in loops) else frozenset()


def large_call(
    kernels: Kernels, op: Op, chosen: Mapping[str, int], shrink: int = 1
) -> tuple[Arguments, dict[str, int]]:
    """The kernels judge a draw, as the interpreter is too slow. It is asked only to mend one."""
    has_rows = any(e.op is p.COLUMN for e in walk(*exprs_in(op.steps)))
    for_rows = partial(_row_sizes, table_rows=max(TABLE_ROWS // shrink, 2 * BAG))
    sizes_for: Callable[[Op, int], dict[str, int]] = for_rows if has_rows else _sizes
    many = (ROWS if has_rows else ELEMENTS) // shrink
    reason, usual = "", sizes_for(op, many)
    elements = next((size for name, size in chosen.items() if usual.get(name) == many), many)
    floats = {a.name: float(a.default) for a in op.args if a.type == "float" and a.default}
    spreads = (op.tensors[arg.name].spread for arg in op.mutables)
    updated_rows = [spread[1].name for spread in spreads if spread]
    for attempt in range(9):
        draw = Draw(op, Random(attempt), 1000, trials.common_dtypes(op), typical=True)
        draw.names.update(
            floats
            | {name: [WIDTH] for name in updated_rows}
            | sizes_for(op, elements // 10 ** (attempt // 3))
            | {k: chosen[k] for k in settable(op) if k in chosen}
        )
        for _ in range(6):
            try:
                arguments = draw.arguments()
                results = kernels.run(op, moved(arguments, kernels.device))
                if not all(any(t.numel() for t in tensors_in(s)) for s in (arguments, results)):
                    reason = "its arguments or its results are empty"
                    break
                sizes = {
                    name: draw.names[name]
                    for name in settable(op)
                    if draw.names.get(name) is not None
                }
                if all(sizes.get(name, value) == value for name, value in chosen.items()):
                    return moved(arguments, kernels.device), sizes
                reason = "they break one of its checks"
                break
            except (IndexError, TooLarge, torch.OutOfMemoryError):
                break
            except RuntimeError as error:
                reason = str(error)
            try:
                interpret(op, arguments, 4 * ELEMENTS)
            except (Refusal, TooLarge) as refusal:
                if not isinstance(refusal, Refusal) or not draw.repairs.mend(refusal):
                    break
            else:
                raise Mismatch(f"a large call raised: {reason}\nnot: a result")
    raise UserError(
        f"found no valid call of {op.name} ({reason}); if the op is right, --set other sizes"
    )
