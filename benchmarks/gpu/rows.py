"""The workloads of the ops that compute on rows."""

from __future__ import annotations

import importlib
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ..row_workloads import LONGEST, ROWS, SAMPLES, Batch, Function
from .goal import REHEARSAL, Goal, Mode, Peer, compiled, converted

# How many rows an op must move for each of its terms, forward and backward.
_ROWS_MOVED = {
    "target_attention": (2, 4),
    "gather_pool": (1, 2),
    "jagged_softmax": (2, 3),
    "gather_dot": (1, 2),
    "jagged_sum": (1, 1),
    "jagged_mean": (1, 1),
    "jagged_max": (1, 1),
    "jagged_dense_elementwise_add_jagged_output": (3, 4),
    "jagged_dense_elementwise_mul": (3, 6),
    "jagged_dense_elementwise_add": (5, 2),
    "batched_dense_vec_jagged_2d_mul": (1, 2),
    "add_position_embeddings": (2, 2),
}
_MODES: tuple[Mode, ...] = ("forward", "backward")
_USUAL = Batch(2, 8, shrink=2000) if REHEARSAL else Batch(65_536)
_BATCHES = {"float32": _USUAL, "bfloat16": replace(_USUAL, dtype=torch.bfloat16)}


def _fused(plain: Function, dtype: torch.dtype, *_: Any) -> Function:
    """It sums in float32, as the op does. The conversions fuse with their neighbours."""
    return compiled(lambda *given: converted(plain(*converted(given, torch.float32)), dtype))


def _goal(op: str, variant: str, batch: Batch, mode: Mode) -> Goal:
    arguments = next(one for one in ROWS if one.op == op).arguments
    plain = getattr(importlib.import_module("ops.rows"), op)  # Dynamo imports what it inlines
    terms = batch.bags * (SAMPLES if op == "gather_dot" else LONGEST // 2)
    traffic = _ROWS_MOVED[op][_MODES.index(mode)] * terms * batch.width * batch.dtype.itemsize
    return Goal(
        *(f"{op}/{variant}, {mode}", op, mode, partial(arguments, batch), plain),
        traffic=lambda *_: traffic,
        of_copy=0.7,
        peers=[Peer("compiled", partial(_fused, plain, batch.dtype), 1, compiles=True)],
    )


GOALS = [
    *(_goal(op, *each, mode) for op in _ROWS_MOVED for each in _BATCHES.items() for mode in _MODES),
    _goal("gather_pool", "one giant bag", replace(_USUAL, one_giant=True), "forward"),
]
