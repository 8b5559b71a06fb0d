"""A batch as a recommendation model sees it, as the arguments of each op."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from jagforge.model import Op
from jagforge.testing.samples import sample

FEATURES, BATCH, RANKS, ROWS = 26, 128, 8, 1_000_000


def realistic_calls() -> Callable[[Op], dict[str, Any]]:
    """Gives the call for an op. One that is not listed here gets a large random call."""
    torch.manual_seed(0)
    lengths = torch.randint(21, (FEATURES * BATCH,))
    ids = torch.randint(ROWS, (int(lengths.sum()),))
    weights, order = torch.rand(len(ids)), torch.randperm(len(lengths))
    widths = [4, 16, 32, 64] * 4
    tables = [torch.rand(1024, width) for width in widths]
    picks = [torch.randint(1024, (512,)) for _ in widths]
    blocks = torch.full((FEATURES,), ROWS // RANKS)
    sharding = (lengths, ids, True, True, blocks, RANKS, weights)
    calls: dict[str, tuple[Any, ...]] = {
        "permute_1D_sparse_data": (order, lengths, ids, weights),
        "invert_permute": (order,),
        "block_bucketize_sparse_features": sharding,
        "block_bucketize_sparse_features_inference": (*sharding, None, -1, None, True),
        "batch_index_select_dim0": (
            torch.cat([table.view(-1) for table in tables]),
            torch.cat(picks),
            *([512] * len(widths), [1024] * len(widths), widths),
        ),
        "group_index_select_dim0": (tables, picks),
    }

    def call_of(op: Op) -> dict[str, Any]:
        if op.name in calls:
            return dict(zip((arg.name for arg in op.args), calls[op.name], strict=False))
        return sample(op, seed=0, scale=5000)[0]

    return call_of
