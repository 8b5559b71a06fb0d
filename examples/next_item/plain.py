"""The same model in plain PyTorch, padded or by bag.

Each pair of rows has one index into a table of sums of the two biases, which serves all blocks and
heads. The table's last row stands for the mask: the SiLU of a very low score is exactly zero.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import torch
from histories import Batch, Sizes
from models import Block, NextItem
from torch import Tensor
from torch.nn import functional

QUERY_BLOCK = 128


class Plain(NextItem):
    def __init__(self, sizes: Sizes) -> None:
        """Every bag has a lower right corner of the distances of the longest one."""
        super().__init__(sizes)
        places = torch.arange(sizes.longest + sizes.targets).clamp(max=sizes.longest)
        distances = places[:, None] - places
        seen = (distances > 0).fill_diagonal_(True)
        rows = distances.clamp(max=sizes.distances - 1).where(seen, sizes.distances)
        self.starts = (rows * sizes.pauses).int()  # of each pair's row in the table

    def indices(self, starts: Tensor, gaps: Tensor) -> Tensor:
        buckets = gaps.to(self.items.dtype).clamp_(min=1).log_().div_(0.301).int()
        return buckets.clamp_(max=self.sizes.pauses - 1).add_(starts).flatten()

    def logits(self, x: Tensor, candidates: Tensor) -> Tensor:
        """On the CPU this trains faster than `embedding` and `bmm` do."""
        rows = self.items.index_select(0, candidates.flatten())
        return torch.sum(rows.unflatten(0, candidates.shape) * x[:, None], dim=2)


class Padded(Plain):
    """The padding is dropped before the logits, which are the larger part of the work."""

    def encode(self, batch: Batch) -> Tensor:
        x, times = functional.embedding(batch.padded_ids, self.items), batch.padded_times
        indices = self.indices(self.starts, times[:, :, None] - times[:, None])
        for block in self.blocks:
            x = apply(block, x, indices, partial(padded_attention, present=batch.present))
        return x.flatten(0, 1).index_select(0, batch.places)


class ByBag(Plain):
    """Jagged rows with no padding, and matmuls for each history.

    torch.compile gives up on the loop in `encode`, but still compiles the functions that it calls.
    """

    def encode(self, batch: Batch) -> Tensor:
        x = functional.embedding(batch.ids, self.items)
        indices = self.indices(*pairs_by_bag(self.starts, batch))
        for block in self.blocks:
            x = apply(block, x, indices, partial(attention_by_bag, offsets=batch.offsets))
        return x


def apply(block: Block, x: Tensor, indices: Tensor, attend: Callable[..., Tensor]) -> Tensor:
    normed = block.norm_in(x)
    u, *qkv = (functional.silu(normed @ weight.T) for weight in block.weight_in.unbind())
    q, k, v = (rows.unflatten(-1, (block.heads, -1)) for rows in qkv)
    table = functional.pad(block.by_distance, (0, 1), value=-1e4)[:, None] + block.by_time
    attended = attend(q, k, v, table.flatten().index_select(0, indices))
    gated = u * block.norm_out(attended.flatten(-2))
    return x + functional.dropout(gated, block.dropout, block.training) @ block.weight_out.T


def padded_attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, present: Tensor) -> Tensor:
    users, rows, _, width = q.shape
    q, k, v = (part.transpose(1, 2) for part in (q / width**0.5, k, v * present[..., None, None]))
    return (functional.silu(q @ k.mT + bias.view(users, 1, rows, rows)) @ v).transpose(1, 2)


def spans(rows: int) -> Iterator[tuple[int, int]]:
    """A long history goes in blocks of queries, each of which skips the keys after it."""
    return ((start, min(start + QUERY_BLOCK, rows)) for start in range(0, rows, QUERY_BLOCK))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def pairs_by_bag(starts: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
    corners, gaps = [], []
    for times in batch.times.split(batch.offsets.diff().tolist()):
        first = len(starts) - len(times)
        for start, stop in spans(len(times)):
            corners.append(starts[first + start : first + stop, first : first + stop].flatten())
            gaps.append((times[start:stop, None] - times[:stop]).flatten())
    return torch.cat(corners), torch.cat(gaps)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def attention_by_bag(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, offsets: Tensor) -> Tensor:
    """With `split` and `cat`, and no slice of the batch, the backward is linear in the bags."""
    sizes, scale, parts = offsets.diff().tolist(), q.size(2) ** -0.5, []
    biases = iter(bias.split([(stop - start) * stop for n in sizes for start, stop in spans(n)]))

    def attend(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        scores = next(biases).view(1, -1, keys.size(1)).baddbmm(queries, keys.mT)
        return functional.silu(scores).bmm(values)

    bags = (rows.transpose(0, 1).split(sizes, dim=1) for rows in (q * scale, k, v))
    for size, queries, keys, values in zip(sizes, *bags, strict=True):
        if size <= QUERY_BLOCK:
            parts.append(attend(queries, keys, values))
            continue
        for (_, stop), block in zip(spans(size), queries.split(QUERY_BLOCK, dim=1), strict=True):
            parts.append(attend(block, keys[:, :stop], values[:, :stop]))
    return torch.cat(parts, dim=1).transpose(0, 1)
