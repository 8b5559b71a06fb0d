"""The GPU's workloads and their targets. Each is one entry of `goals` or of `row_goals`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch

from .row_workloads import LONGEST, ROWS, SAMPLES, Batch, eager
from .rows import call_of
from .workloads import Call, batch, bucketize, group, log_normal, permute, permute_features, uniform


@dataclass(frozen=True)
class Goal:
    """A row meets its target if it meets any one of the three that it states.

    `make` runs with the GPU as torch's default device. With `sums`, results may differ from the
    CPU op's by rounding. A goal on rows states its `traffic`, the bytes that it must read and
    write, and must also be ahead of its plain form under `torch.compile`.
    """

    name: str
    make: Callable[[], Call]
    microseconds: float = 0
    of_copy: float = 0
    times_plain: float = 0
    sums: bool = False
    traffic: int = 0

    def __str__(self) -> str:
        stated = (
            self.microseconds and f"{self.microseconds:g} µs",
            self.of_copy and f"{self.of_copy:.0%} of copy",
            self.times_plain and f"{self.times_plain:g} times PyTorch",
        )
        either = " or ".join(text for text in stated if isinstance(text, str))
        return either + ", and ahead of compiled" * bool(self.traffic)

    def is_met(self, seconds: dict[str, float]) -> bool:
        ours = seconds["jagforge"]
        return ours <= seconds.get("compiled", ours) and (
            ours * 1e6 <= self.microseconds
            or 0 < self.of_copy <= seconds["copy"] / ours
            or 0 < self.times_plain <= seconds.get("PyTorch", 0) / ours
        )


def goals(shrink: int) -> list[Goal]:
    """`shrink` divides the sizes, for a rehearsal on the emulator."""

    def n(size: int) -> int:
        return max(size // shrink, 2)

    def sized(lengths: Callable[[], torch.Tensor]) -> Callable[[], Call]:
        return lambda: permute(lengths(), sized=True)

    groups = partial(group, 32, (n(4096), 512), n(4096))
    tables = partial(batch, [128] * n(1024), 100, 100)
    return [
        Goal("permute/103,000 of 2", sized(lambda: uniform(n(103_000), 4)), 40),
        Goal("permute/612,864 of 2", sized(lambda: uniform(n(612_864), 4)), 60),
        Goal("permute_2D/448 of 512", lambda: permute_features(uniform(448 * n(512), 64), 448), 80),
        Goal(
            "bucketize/49 million",
            lambda: bucketize(32, uniform(32 * n(76_500), 40), 8, kind="plain"),
            1500,
        ),
        Goal("permute/320 MB, even", sized(lambda: uniform(n(40_000), 2000)), of_copy=0.8),
        Goal("permute/320 MB, aligned", sized(lambda: 2 * uniform(n(40_000), 1000)), of_copy=0.8),
        Goal("permute/320 MB, of 32", sized(lambda: uniform(n(1_250_000), 64)), of_copy=0.8),
        Goal("permute/320 MB, skewed", sized(lambda: log_normal(n(4000), 10_000, 6)), of_copy=0.8),
        Goal("group/256 MB", groups, of_copy=0.8),
        Goal("batch/256 MB", partial(batch, [128] * 64, n(8192), n(8192)), of_copy=0.8),
        Goal("group/train", partial(groups, train=True), of_copy=0.7, times_plain=3, sums=True),
        Goal("batch/forward", tables, of_copy=0.7, times_plain=3),
        Goal("batch/train", partial(tables, train=True), of_copy=0.7, times_plain=3, sums=True),
    ]


# How many rows an op must move for each of its terms: forward, and to train if that is timed.
_ROWS_MOVED = {
    "target_attention": (2, 6),
    "gather_pool": (1, 3),
    "jagged_softmax": (2, 5),
    "gather_dot": (1, 3),
    "jagged_sum": (1, 2),
    "jagged_mean": (1,),
    "jagged_max": (1,),
    "jagged_dense_elementwise_add_jagged_output": (3,),
    "jagged_dense_elementwise_mul": (3,),
    "jagged_dense_elementwise_add": (5,),
    "batched_dense_vec_jagged_2d_mul": (1,),
    "add_position_embeddings": (2,),
}


def _row_call(op: str, batch: Batch, train: bool, compiles: bool) -> Call:
    arguments = next(workload for workload in ROWS if workload.op == op).arguments(batch)

    @cache
    def call_in(ops: Any) -> Callable[[], Any]:
        return call_of(getattr(ops, op), arguments, train)

    compiled = torch.compile(eager(op), fullgraph=True, dynamic=False, disable=not compiles)
    plain_forms = (call_of(function, arguments, train) for function in (eager(op), compiled))
    return Call(lambda ops: call_in(ops)(), *plain_forms)


def row_goals(rehearsal: bool) -> list[Goal]:
    """A rehearsal has tiny sizes, and compiles nothing."""
    usual = Batch(2, 8, shrink=2000) if rehearsal else Batch(65_536)

    def goal(op: str, variant: str, moved: int, batch: Batch = usual) -> Goal:
        terms = batch.bags * (SAMPLES if op == "gather_dot" else LONGEST // 2)
        make = partial(_row_call, op, batch, variant == "train", compiles=not rehearsal)
        traffic = moved * terms * batch.width * batch.dtype.itemsize
        return Goal(f"{op}/{variant}", make, of_copy=0.7, traffic=traffic)

    return [
        *(goal(op, "forward", moved[0]) for op, moved in _ROWS_MOVED.items()),
        *(goal(op, "train", moved[1]) for op, moved in _ROWS_MOVED.items() if moved[1:]),
        goal("gather_pool", "one giant bag", 1, replace(usual, one_giant=True)),
    ]
