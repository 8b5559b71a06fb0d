"""Lets a temporary of rows be float64 though a float32 result is `like` it, or is moved from it.

    rows[i] = times[i] + x[i]        # float64 `times` and float32 `x`
    copy: {out: rows}                # `out` is like `rows`, and must be float32
    later[i] = sum(rows[i])          # a float64 result, which needs all the digits

Such a result takes its dtype from `x` instead. A move copies bytes, so it gets a rounded twin of
the temporary to move from. This runs before `derive`, so gradients take the same way back.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from ..ir.builder import Builder, rewrite_steps
from ..ir.common_steps import sum_of_tensors
from ..ir.graph import Op
from ..ir.precision import precision_of
from ..ir.sinks import Stores
from ..ir.step import Step
from ..ir.tensor import Role, Tensor
from ..ir.traverse import mapped


def round_for_results(op: Op) -> Op:
    temporaries = filter(_is_wide_temporary, op.tensors.values())
    if not (widened := {t.name for t in temporaries if precision_of(op).widening(t)}):
        return op

    @cache
    def retyped(tensor: Tensor) -> Tensor:
        follows = tensor.role is Role.RESULT and tensor.dtype_source.name in widened
        return _never_widened(tensor) if follows else tensor

    def with_twins(builder: Builder, step: Step) -> Iterator[Step]:
        twins: dict[str, Tensor] = {}
        for move in (move for move in step.sink.moves if move.target.role is Role.RESULT):
            source = move.source
            if source.role is not Role.TEMPORARY or source.name in twins:
                continue
            if source.dtype_source.name in widened:
                twin = replace(
                    _never_widened(source), name=builder.unused(f"{source.name}_rounded_")
                )
                twins[source.name] = builder.tensors[twin.name] = twin
                copy = Stores((sum_of_tensors(builder, twin, [source]),))
                yield Step(f"round {source.name}", step.location, copy, when=twin.when)
        yield replace(step, sink=mapped(step.sink, lambda e: e, lambda t: twins.get(t.name, t)))

    op = rewrite_steps(op, with_twins)
    program, results, tensors = mapped((op.program, op.results, op.tensors), lambda e: e, retyped)
    return replace(op, program=program, results=results, tensors=tensors)


def _is_wide_temporary(tensor: Tensor) -> bool:
    return tensor.wide and tensor.role is Role.TEMPORARY


def _never_widened(tensor: Tensor) -> Tensor:
    """Its type, made `like` what the wide temporaries behind it are like."""
    model = tensor.dtype_source
    while model.like and _is_wide_temporary(model):
        model = model.like.dtype_source
    return replace(tensor, like=model, wide=True)
