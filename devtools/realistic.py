"""A batch as a recommendation model sees it, as the arguments of each op."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from jagforge.ir.graph import Op
from jagforge.testing.samples import sample

FEATURES, BATCH, RANKS, ROWS = 26, 128, 8, 1_000_000


def _offsets(lengths: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.pad(lengths.cumsum(0), (1, 0))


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
    features, offsets = torch.randperm(FEATURES), _offsets(lengths)
    ranks, bags = ids // (ROWS // RANKS), torch.repeat_interleave(lengths)
    counts = torch.bincount(ranks * len(lengths) + bags, minlength=RANKS * len(lengths))
    columns, swap = torch.tensor(widths), torch.randperm(len(widths))
    batch = (torch.cat([table.view(-1) for table in tables]), torch.cat(picks))
    sizes = ([512] * len(widths), [1024] * len(widths), widths)
    rows = torch.rand(len(ids), 4)
    calls: dict[str, tuple[Any, ...]] = {
        "permute_2D_sparse_data": (features, lengths.view(FEATURES, BATCH), ids, weights),
        "permute_2D_sparse_data_input1D": (features, lengths, ids, BATCH, weights),
        "keyed_jagged_index_select_dim1": (ids, lengths, offsets, torch.randperm(BATCH), BATCH),
        "permute_pooled_embs_auto_grad": (
            *(torch.rand(BATCH, sum(widths)), _offsets(columns), swap),
            *(_offsets(columns[swap]), swap.argsort()),
        ),
        "expand_into_jagged_permute": (order, offsets, _offsets(lengths[order]), len(ids)),
        "block_bucketize_sparse_features_2d_weights": (*sharding[:-1], rows, 4),
        "populate_bucketized_permute": (lengths, counts, ranks),
        "asynchronous_complete_cumsum": (lengths,),
        "asynchronous_inclusive_cumsum": (lengths,),
        "asynchronous_exclusive_cumsum": (lengths,),
        "segment_sum_csr": (1, offsets, weights),
        "offsets_range": (offsets[:-1], len(ids)),
        "lengths_range": (lengths,),
        "jagged_to_padded_dense": (rows, [offsets], [16]),
        "jagged_2d_to_dense": (rows, offsets, 16),
        "batch_index_select_dim0_tensor": (*batch, *map(torch.tensor, sizes)),
        "permute_1D_sparse_data": (order, lengths, ids, weights),
        "invert_permute": (order,),
        "block_bucketize_sparse_features": sharding,
        "block_bucketize_sparse_features_inference": (*sharding, None, -1, None, True),
        "batch_index_select_dim0": (*batch, *sizes),
        "group_index_select_dim0": (tables, picks),
    }

    def call_of(op: Op) -> dict[str, Any]:
        if op.name in calls:
            return dict(zip((arg.name for arg in op.args), calls[op.name], strict=False))
        return sample(op, seed=0, scale=5000, busy=True)[0]

    return call_of
