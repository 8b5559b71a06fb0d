"""One next-item model in three forms: on jagforge's ops, and in plain PyTorch, padded or by bag."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from histories import Batch, Sizes
from torch import Tensor, nn
from torch.nn import functional

import jagforge
import jagforge_ops

own_ops = jagforge.load(Path(__file__).with_name("attention.yaml"))

QUERY_BLOCK = 128


class Block(nn.Module):
    """Gated attention in the manner of HSTU. It takes rows with any leading dimensions."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.heads, self.scale = sizes.heads, (sizes.width // sizes.heads) ** -0.5
        self.norm_in = nn.LayerNorm(sizes.width)
        self.norm_out = nn.LayerNorm(sizes.width, eps=1.0)  # a short history's sum may be near 0
        self.project_in = nn.Linear(sizes.width, 4 * sizes.width)
        self.project_out = nn.Linear(sizes.width, sizes.width)

    def forward(self, x: Tensor, attend: Callable[..., Tensor]) -> Tensor:
        gate, *qkv = functional.silu(self.project_in(self.norm_in(x))).chunk(4, dim=-1)
        attended = attend(*(part.unflatten(-1, (self.heads, -1)) for part in qkv), scale=self.scale)
        update: Tensor = self.project_out(self.norm_out(attended.flatten(-2)) * gate)
        return x + update


class NextItem(nn.Module):
    """The weights, and the loss: a softmax over the next item and the sampled negatives."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.items = nn.Parameter(0.05 * torch.randn(sizes.items, sizes.width))
        self.positions = nn.Parameter(0.05 * torch.randn(sizes.longest, sizes.width))
        self.blocks = nn.ModuleList(Block(sizes) for _ in range(sizes.blocks))
        self.norm = nn.LayerNorm(sizes.width)

    def logits(self, batch: Batch) -> Tensor:
        raise NotImplementedError

    def forward(self, batch: Batch) -> Tensor:
        return functional.cross_entropy(self.logits(batch), torch.zeros_like(batch.ids))


class Jagged(NextItem):
    def logits(self, batch: Batch) -> Tensor:
        x = functional.embedding(batch.ids, self.items)
        x = jagforge_ops.add_position_embeddings(x, batch.offsets, self.positions)
        for block in self.blocks:
            x = block(x, partial(own_ops.causal_attention, offsets=batch.offsets))
        return jagforge_ops.gather_dot(self.norm(x), self.items, batch.candidates)


class Padded(NextItem):
    """The padding is dropped before the logits, which are the larger part of the work."""

    def logits(self, batch: Batch) -> Tensor:
        x = functional.embedding(batch.padded_ids, self.items) + self.positions
        for block in self.blocks:
            x = block(x, padded_attention)
        return sampled_logits(self, x.flatten(0, 1).index_select(0, batch.places), batch)


class ByBag(NextItem):
    """Jagged rows with no padding, and matmuls for each history."""

    def logits(self, batch: Batch) -> Tensor:
        x = embedded(self, batch)
        for block in self.blocks:
            x = block(x, partial(attention_by_bag, offsets=batch.offsets))
        return sampled_logits(self, x, batch)


# torch.compile gives up on the loop in `ByBag.logits`, but still compiles the functions it calls.
def embedded(model: NextItem, batch: Batch) -> Tensor:
    positions = functional.embedding(batch.places % len(model.positions), model.positions)
    return functional.embedding(batch.ids, model.items) + positions


def sampled_logits(model: NextItem, x: Tensor, batch: Batch) -> Tensor:
    """On the CPU this trains faster than `embedding` and `bmm` do."""
    rows = model.items.index_select(0, batch.candidates.flatten())
    return torch.sum(rows.unflatten(0, batch.candidates.shape) * model.norm(x)[:, None], dim=2)


def padded_attention(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """Padding comes after a history's items, so the causal mask hides it too."""
    q, k, v = (part.transpose(1, 2) for part in (q * scale, k, v))
    return (functional.silu(q @ k.mT).tril() @ v).transpose(1, 2)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def attention_by_bag(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, scale: float) -> Tensor:
    """A long history goes in blocks of queries, each of which skips the keys after it.

    With `split` and `cat`, and no slice of the batch, the backward is linear in the histories.
    """
    sizes, parts = offsets.diff().tolist(), []
    for bag in zip(*(rows.split(sizes) for rows in (q * scale, k, v)), strict=True):
        queries, keys, values = (rows.transpose(0, 1) for rows in bag)
        if queries.size(1) <= QUERY_BLOCK:
            parts.append(functional.silu(queries.bmm(keys.mT)).tril_().bmm(values))
            continue
        for number, block in enumerate(queries.split(QUERY_BLOCK, dim=1)):
            start, stop = number * QUERY_BLOCK, (number + 1) * QUERY_BLOCK
            weights = functional.silu(block.bmm(keys[:, :stop].mT)).tril_(start)
            parts.append(weights.bmm(values[:, :stop]))
    return torch.cat([part.transpose(0, 1) for part in parts])
