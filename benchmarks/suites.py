"""The rows of each table. A target is how many times the peer's speed a row should reach."""

from __future__ import annotations

from functools import partial

import torch

from .workloads import Workload, batch, bucketize, group, invert, log_normal, permute, uniform

WIDTHS = [4, 16, 32, 64] * 16
I32, HALF, FLOAT = torch.int32, torch.float16, torch.float32


def main_rows(times: int = 1) -> list[Workload]:
    """`times` multiplies the number of segments, bags, tables or groups."""

    def sharding(
        features: int, bags: int, most: int, ranks: int, kind: str, *targets: float
    ) -> Workload:
        count = features * bags * times
        return Workload(
            f"bucketize/{kind}",
            lambda: bucketize(features, uniform(count, most), ranks, kind=kind),
            *targets,
        )

    tables = partial(batch, WIDTHS * times, 1024, 2048)
    groups = partial(group, 64 * times, (1024, 64), 1024)
    return [
        Workload(
            "permute/bags", lambda: permute(uniform(200_000 * times, 20), weights=FLOAT), 3, 1.5
        ),
        Workload("permute/one-hot", lambda: permute(uniform(1_000_000 * times, 2)), 3, 1.5),
        Workload("permute/skewed-keys", lambda: permute(log_normal(256 * times, 8000)), 1.6),
        Workload("invert/million", partial(invert, 1_000_000 * times), 1),
        sharding(26, 4096, 20, 8, "pooled", 4, 2.5),
        sharding(8, 1024, 200, 64, "sequence", 4, 2.8),
        sharding(26, 4096, 20, 16, "uneven", 5, 3.5),
        sharding(26, 256, 20, 4, "inference", 3, 2.5),
        Workload("batch/forward", tables, 3.5),
        Workload("batch/permuted", partial(tables, permuted=True), 3),
        Workload("batch/train", partial(tables, train=True), 6),
        Workload("group/forward", groups, 1.5),
        Workload("group/train", partial(groups, train=True), 35),
    ]


def _by_ranks(ranks: int, kind: str) -> Workload:
    bags = 26 * min(4096, 65536 // ranks)  # the counts, one for each rank and bag, stay in bounds
    return Workload(
        f"bucketize/{kind}, {ranks} ranks",
        lambda: bucketize(26, uniform(bags, 20), ranks, kind=kind),
    )


SWEEP = [
    Workload("permute/int32 bags", lambda: permute(uniform(200_000, 20), ids=I32, weights=FLOAT)),
    Workload("permute/int32 one-hot", lambda: permute(uniform(1_000_000, 2), ids=I32)),
    Workload("permute/bags of 0-6", lambda: permute(uniform(500_000, 6))),
    Workload("permute/bags of 0-200", lambda: permute(uniform(20_000, 200))),
    Workload("permute/skewed bags", lambda: permute(log_normal(200_000, 10, 2))),
    Workload("permute/one giant", lambda: permute(torch.tensor([3, 2_000_000, 5]))),
    Workload("permute/2,000 bags", lambda: permute(uniform(2000, 20))),
    Workload("invert/10,000", partial(invert, 10_000)),
    *(_by_ranks(ranks, kind) for kind in ("pooled", "uneven") for ranks in (2, 7, 64, 1024)),
    Workload("bucketize/int32", lambda: bucketize(26, uniform(26 * 4096, 20), 8, ids=I32)),
    Workload("bucketize/one-hot", lambda: bucketize(26, uniform(26 * 16384, 2), 8)),
    Workload("bucketize/skewed bags", lambda: bucketize(26, log_normal(26 * 4096, 10, 2), 8)),
    Workload("bucketize/one giant", lambda: bucketize(1, torch.tensor([1_000_000]), 8)),
    Workload(
        "bucketize/ids past the blocks", lambda: bucketize(26, uniform(26 * 4096, 20), 8, spread=2)
    ),
    Workload("bucketize/1,000 features", lambda: bucketize(1000, uniform(1000 * 16, 20), 8)),
    Workload("batch/half", partial(batch, WIDTHS, 1024, 2048, dtype=HALF)),
    Workload("batch/half train", partial(batch, WIDTHS, 1024, 2048, dtype=HALF, train=True)),
    Workload("batch/odd widths", partial(batch, [1, 3, 17, 61] * 16, 1024, 2048)),
    Workload("batch/odd widths train", partial(batch, [1, 3, 17, 61] * 16, 1024, 2048, train=True)),
    Workload("batch/one table train", partial(batch, [32], 65536, 131072, train=True)),
    Workload("group/half", partial(group, 64, (1024, 64), 1024, dtype=HALF)),
    Workload("group/odd width", partial(group, 64, (1024, 37), 1024)),
    Workload("group/wide rows", partial(group, 8, (512, 2048), 256)),
    Workload("group/one group", partial(group, 1, (65536, 64), 65536)),
]

TINY = [
    Workload("permute", lambda: permute(uniform(4, 3))),
    Workload("invert", partial(invert, 4)),
    Workload("bucketize", lambda: bucketize(2, uniform(4, 3), 2)),
    Workload("bucketize/inference", lambda: bucketize(2, uniform(4, 3), 2, kind="inference")),
    Workload("batch/2 tables", partial(batch, [4] * 2, 4, 2)),
    Workload("batch/64 tables", partial(batch, [4] * 64, 4, 2)),
    Workload("group/1 group", partial(group, 1, (4, 4), 2)),
    Workload("group/64 groups", partial(group, 64, (4, 4), 2)),
]
TINY_TRAINING = [
    Workload("batch/2 tables train", partial(batch, [4] * 2, 4, 2, train=True)),
    Workload("group/1 group train", partial(group, 1, (4, 4), 2, train=True)),
    Workload("group/64 groups train", partial(group, 64, (4, 4), 2, train=True)),
]
