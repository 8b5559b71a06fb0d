"""The GPU's workloads and their targets. Each is one entry of `goals`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from .workloads import Call, batch, bucketize, group, log_normal, permute, permute_features, uniform


@dataclass(frozen=True)
class Goal:
    """A row meets its target if it meets any one of the three that it states.

    `make` runs with the GPU as torch's default device. With `sums`, results may differ from the
    CPU op's by rounding.
    """

    name: str
    make: Callable[[], Call]
    microseconds: float = 0
    of_copy: float = 0
    times_plain: float = 0
    sums: bool = False

    def __str__(self) -> str:
        stated = (
            self.microseconds and f"{self.microseconds:g} µs",
            self.of_copy and f"{self.of_copy:.0%} of copy",
            self.times_plain and f"{self.times_plain:g} times PyTorch",
        )
        return " or ".join(text for text in stated if isinstance(text, str))

    def is_met(self, seconds: dict[str, float]) -> bool:
        ours = seconds["jagforge"]
        return (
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
