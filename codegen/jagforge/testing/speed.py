"""Times a file's ops on large random input. This is `jagforge bench`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from random import Random
from typing import Any

import torch

from ..diagnostics import UserError, suggestion
from ..extension import load_spec
from ..ir import primitives as p
from ..ir.expr import Kind
from ..ir.graph import Bind, Op, Spec
from ..reference import Refusal, TooLarge, interpret
from ..reference.user_code import reference_of
from ..tables import table
from ..timing import copy_of, cuda_events, race, wall_clock
from . import trials
from .calls import Arguments, tensors_in
from .compare import Kernels, Mismatch, moved
from .samples import Draw

ELEMENTS, FEW = 1_000_000, 8


def _settable(op: Op) -> list[str]:
    sizes = (s.name for s in op.program if isinstance(s, Bind) and s.free and not s.each)
    return [*sizes, *(arg.name for arg in op.args if arg.kind is Kind.INT)]


def _sizes(op: Op, elements: int) -> dict[str, int]:
    """Bags of about ten elements. All other sizes, and integer arguments, are small."""
    sizes = dict.fromkeys(_settable(op), FEW)
    for tensor in op.tensors.values():
        known = op.contents.get(tensor.name)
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


def _large_call(
    kernels: Kernels, op: Op, chosen: Mapping[str, int]
) -> tuple[Arguments, dict[str, int]]:
    """The kernels judge a draw, as the interpreter is too slow. It is asked only to mend one."""
    reason, usual = "", _sizes(op, ELEMENTS)
    elements = next(
        (size for name, size in chosen.items() if usual.get(name) == ELEMENTS), ELEMENTS
    )
    for attempt in range(9):
        draw = Draw(op, Random(attempt), 1000, trials.common_dtypes(op), typical=True)
        draw.names.update(
            _sizes(op, elements // 10 ** (attempt // 3))
            | {k: chosen[k] for k in _settable(op) if k in chosen}
        )
        for _ in range(6):
            try:
                arguments = draw.arguments()
                kernels.run(op, moved(arguments, kernels.device))
                sizes = {
                    name: draw.names[name]
                    for name in _settable(op)
                    if draw.names.get(name) is not None
                }
                if all(sizes.get(name, value) == value for name, value in chosen.items()):
                    return moved(arguments, kernels.device), sizes
                reason = "they break one of its checks"
                break
            except (IndexError, TooLarge):
                break
            except RuntimeError as error:
                reason = str(error)
            try:
                interpret(op, arguments, 4 * ELEMENTS)
            except (Refusal, TooLarge) as refusal:
                if not isinstance(refusal, Refusal) or not draw.repairs.mend(refusal):
                    break
    raise UserError(
        f"found no valid call of {op.name} ({reason}); if the op is right, --set other sizes"
    )


def speed_table(
    spec: Spec, ops: Sequence[Op], chosen: Mapping[str, int], device: str, seconds: float
) -> str:
    names = dict.fromkeys(name for op in ops for name in _settable(op))
    for name in set(chosen) - set(names):
        raise UserError(f"no op has a size '{name}'; {suggestion(name, names, listed=True)}")
    if device == "cuda" and not torch.cuda.is_available():
        raise UserError("there is no GPU")
    kernels, rows = Kernels(load_spec(spec), device), []
    for op in ops:
        print(f"timing {op.name}", file=sys.stderr, flush=True)
        arguments, sizes = _large_call(kernels, op, chosen)
        results = kernels.run(op, arguments)
        contenders: dict[str, Callable[[], Any]] = {
            "ours": partial(kernels.overload(op), **arguments),
        }
        # A copy reads and writes each of its bytes, so one of half the traffic moves as much.
        traffic = sum(tensor.nbytes for tensor in tensors_in([arguments, results]))
        contenders["copy"] = copy_of(torch.empty(traffic // 2, dtype=torch.uint8, device=device))
        if op.reference:
            contenders["plain"] = partial(reference_of(spec, op), **arguments)
            try:
                trials.agree_with_reference(op, arguments, results, contenders["plain"]())
            except Mismatch as mismatch:
                raise UserError(f"{op.name}: {mismatch}") from None
        times = race(contenders, seconds, cuda_events if device == "cuda" else wall_clock)
        ours, plain = times["ours"], times.get("plain")
        shown = " ".join(f"{name}={value}" for name, value in sizes.items())
        speeds = (f"{ours * 1e3:.3f}", f"{traffic / ours / 1e9:.1f}", f"{times['copy'] / ours:.0%}")
        rows.append(
            [
                op.name,
                shown,
                *speeds,
                *((f"{plain * 1e3:.3f}", f"{plain / ours:.1f}") if plain else ("", "")),
            ]
        )
    return table(
        [
            "Op",
            "Sizes",
            "ms",
            "GB/s in and out",
            "Of copy speed",
            "Reference ms",
            "Times reference",
        ],
        rows,
    )
