"""The calls of the ops that sort, join, regroup and select, their peers, and their targets."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from .cpu import peer
from .row_workloads import LONGEST, Batch, Peer, RowWorkload, eager, fbgemm
from .workloads import uniform

Arguments = tuple[Any, ...]
FEATURES = 26


def _offsets(lengths: Tensor) -> Tensor:
    return F.pad(lengths.cumsum(0, dtype=lengths.dtype), (1, 0))


def _parts(batch: Batch) -> Arguments:
    offsets = [_offsets(uniform(batch.bags, LONGEST // 2)) for _ in range(2)]
    return [batch.rows(own[-1]) for own in offsets], offsets


def _joined(batch: Batch) -> Arguments:
    parts, offsets = _parts(batch)
    return torch.cat(parts), offsets


@lru_cache(1)
def _places(left: Tensor, right: Tensor) -> list[Tensor]:
    """Where each part's rows are in the whole. The peers are not timed finding that."""
    shifts = (right[:-1].repeat_interleave(left.diff()), left[1:].repeat_interleave(right.diff()))
    return [torch.arange(len(shift)) + shift for shift in shifts]


def _index_copy(parts: list[Tensor], offsets: list[Tensor]) -> tuple[Tensor, Tensor]:
    joined = parts[0].new_empty(sum(map(len, parts)), parts[0].size(1))
    for part, places in zip(parts, _places(*offsets), strict=True):
        joined.index_copy_(0, places, part)
    return joined, offsets[0] + offsets[1]


def _index_select(values: Tensor, offsets: list[Tensor]) -> list[Tensor]:
    return [values.index_select(0, places) for places in _places(*offsets)]


def _scores(bags: int, least: int, most: int, *rest: int) -> Callable[[Batch], Arguments]:
    def arguments(_: Batch) -> Arguments:
        """They are distinct, since `topk` orders ties in its own way."""
        offsets = _offsets(uniform(bags, most - least) + least)
        return torch.randperm(int(offsets[-1])).div(7).sub(1000), offsets, *rest

    return arguments


def _padded_topk(values: Tensor, offsets: Tensor, k: int) -> tuple[Tensor, Tensor]:
    lengths = offsets.diff()
    longest = max(int(lengths.max()), k)
    padded = peer().jagged_to_padded_dense(values[:, None], [offsets], [longest], -torch.inf)
    (top, places), real = padded[..., 0].topk(k), torch.arange(k) < lengths[:, None]
    return top.where(real, 0), places.where(real, -1)


def _ids(batch: Batch) -> Arguments:
    """Each feature has a table of a million rows, a few of which are most of its ids."""
    offsets, features = _offsets(uniform(FEATURES * batch.bags, 20)), torch.arange(FEATURES + 1)
    return features * 1_000_000, features, offsets, (1e6 ** torch.rand(int(offsets[-1]))).long()


def _regrouping(width: int, batch: Batch) -> Arguments:
    keys = [[f"{source}_{n}" for n in range(2048 // width)] for source in "ab"]
    pooled, every = [torch.randn(batch.bags // 4, 2048) for _ in keys], keys[0] + keys[1]
    groups = [[every[n] for n in own] for own in torch.randperm(len(every)).chunk(3)]
    widths = [[width] * len(own) for own in keys]
    return pooled, *peer().kt_regroup_arguments(pooled[0], keys, widths, groups)


def _columns(batch: Batch) -> Arguments:
    order, offsets = torch.randperm(64), torch.arange(65) * batch.width
    return torch.randn(batch.bags // 4, int(offsets[-1])), offsets, order, offsets, order.argsort()


def _ad_lengths(most_ads: int, broadcast: bool, batch: Batch) -> Arguments:
    requests = _offsets(uniform(16 * batch.bags // most_ads, most_ads - 1).int() + 1)
    ads = int(requests[-1])
    bags = FEATURES * (len(requests) - 1 if broadcast else ads)
    return uniform(bags, 6).int(), requests, ads, broadcast


def _ad_ids(most_ads: int, broadcast: bool, batch: Batch) -> Arguments:
    lengths, *rest = _ad_lengths(most_ads, broadcast, batch)
    before, after = _offsets(lengths), _offsets(peer().reorder_batched_ad_lengths(lengths, *rest))
    return before, torch.randint(1 << 30, (int(before[-1]),)), after, *rest, int(after[-1])


def _picks(batch: Batch) -> Arguments:
    lengths = uniform(batch.bags, LONGEST // 2)
    return batch.rows(lengths.sum()), lengths, torch.randint(batch.bags, (batch.bags,))


def _pool_of_ids(batch: Batch) -> Arguments:
    lengths, picks = uniform(100_000, 20), torch.randint(100_000, (4 * batch.bags,))
    ids = torch.randint(1 << 30, (int(lengths.sum()), 1))
    return ids, picks, lengths.cumsum(0), lengths[picks].cumsum(0)


def _bags_of_ids(batch: Batch) -> tuple[Tensor, Tensor]:
    lengths = uniform(FEATURES * batch.bags, 20)
    return torch.randint(1 << 30, (int(lengths.sum()),)), lengths


def _masked(share: float, batch: Batch) -> Arguments:
    ids, lengths = _bags_of_ids(batch)
    return ids, lengths, torch.rand(len(ids)) < share


def _padded_ids(batch: Batch) -> Arguments:
    ids, lengths = _bags_of_ids(batch)
    return ids, _offsets(lengths), 16, -1


def _packed(batch: Batch) -> Arguments:
    values, lengths, _ = _picks(batch)
    return values, lengths, LONGEST // 2


def _dense(batch: Batch) -> Arguments:
    return batch.rows(batch.bags, LONGEST // 2), [_offsets(uniform(batch.bags, LONGEST // 2))]


def _weighted_features(batch: Batch) -> Arguments:
    lengths = uniform(FEATURES * batch.bags, 20).view(FEATURES, -1)
    ids = torch.randint(1 << 30, (int(lengths.sum()),))
    return torch.randperm(FEATURES).int(), lengths, ids, torch.rand(len(ids))


def _padded_rows(batch: Batch) -> Arguments:
    values, lengths, _ = _picks(batch)
    return values, [_offsets(lengths)], [LONGEST // 3]


def _sums(batch: Batch) -> Arguments:
    offsets = _offsets(uniform(FEATURES * batch.bags, 20))
    return 1, offsets, torch.rand(int(offsets[-1]))


def _segment_sums(_: int, offsets: Tensor, values: Tensor) -> Tensor:
    return torch.segment_reduce(values, "sum", offsets=offsets, unsafe=True, initial=0)


def _beside_fbgemm(
    op: str, arguments: Callable[[Batch], Arguments], variant: str = "", trains: bool = True
) -> RowWorkload:
    peers = {"FBGEMM": Peer(fbgemm(op), 1, 1)}
    return RowWorkload(op, arguments, peers, variant=variant, trains=trains)


_SORTS = {"two stable sorts": Peer(eager("jagged_sort", "ops/sorting.py"), 2)}
_TOPK = {"padding and topk": Peer(_padded_topk, 1)}
_UNIQUE = {"unique for each table": Peer(eager("jagged_unique_indices", "ops/sorting.py"), 1)}
_ADS = {"up to 200 ads": (200, False), "broadcast": (200, True), "up to 10 ads": (10, False)}

MOVES = [
    RowWorkload("jagged_concat", _parts, {"index_copy_": Peer(_index_copy, 1.2, 1.2)}),
    RowWorkload("jagged_split", _joined, {"index_select": Peer(_index_select, 1.2, 1.2)}),
    RowWorkload("jagged_sort", _scores(4096, 0, LONGEST), _SORTS),
    RowWorkload("jagged_sort", _scores(128, 2000, 2000), _SORTS, variant="bags of 2,000"),
    RowWorkload("jagged_topk", _scores(4096, 0, LONGEST, 10), _TOPK),
    RowWorkload("jagged_topk", _scores(1024, 2000, 2000, 10), _TOPK, variant="bags of 2,000"),
    RowWorkload("jagged_unique_indices", _ids, _UNIQUE, trains=False),
    *(
        _beside_fbgemm("permute_multi_embedding", partial(_regrouping, n), f"blocks of {n}")
        for n in (64, 4)
    ),
    _beside_fbgemm("permute_pooled_embs_auto_grad_split", _columns),
    *(
        _beside_fbgemm(f"reorder_batched_ad_{what}", partial(make, *how), variant, trains=False)
        for what, make in (("lengths", _ad_lengths), ("indices", _ad_ids))
        for variant, how in _ADS.items()
    ),
    _beside_fbgemm("jagged_index_select", _picks),
    _beside_fbgemm("jagged_index_select_2d_forward_v2", _pool_of_ids, trains=False),
    *(
        _beside_fbgemm("masked_select_jagged_1d", partial(_masked, share), variant, trains=False)
        for variant, share in (("half kept", 0.5), ("most kept", 0.98))
    ),
    _beside_fbgemm("pack_segments", _packed),
    _beside_fbgemm("jagged_1d_to_dense", _padded_ids, trains=False),
    _beside_fbgemm("dense_to_jagged", _dense),
    _beside_fbgemm("jagged_to_padded_dense", _padded_rows),
    _beside_fbgemm("permute_2D_sparse_data", _weighted_features),
    RowWorkload("segment_sum_csr", _sums, {"segment_reduce": Peer(_segment_sums, 1, 1)}),
]
