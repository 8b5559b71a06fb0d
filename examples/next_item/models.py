"""A next-item model of HSTU blocks, on the ops of hstu.yaml. plain.py has it in plain PyTorch."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import cast

import torch
from histories import Batch, Sizes
from torch import Tensor, nn
from torch.nn import functional

import jagforge
import jagforge_ops

ops = jagforge.load(Path(__file__).with_name("hstu.yaml"))


def _random(*shape: int, spread: float = 0.05) -> nn.Parameter:
    return nn.Parameter(spread * torch.randn(shape))


class Block(nn.Module):
    """The weights of a block, and what comes before and after its attention."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        width, self.heads, self.dropout = sizes.width, sizes.heads, sizes.dropout
        self.norm_in, self.norm_out = nn.LayerNorm(width), nn.LayerNorm(width, eps=1.0)
        self.weight_in = _random(4, width, width, spread=(3 * width) ** -0.5)
        self.weight_out = _random(width, width, spread=(3 * width) ** -0.5)
        self.by_distance, self.by_time = _random(sizes.distances), _random(sizes.pauses)

    def project(self, x: Tensor) -> tuple[Tensor, ...]:
        u, *qkv = ops.project(x, self.norm_in.weight, self.norm_in.bias, self.weight_in)
        return u, *(rows.unflatten(1, (self.heads, -1)) for rows in qkv)

    def gate(self, x: Tensor, attended: Tensor, u: Tensor) -> Tensor:
        weights = (self.norm_out.weight, self.norm_out.bias, self.weight_out)
        p = self.dropout if self.training else 0.0
        out: Tensor = ops.gate(x, attended.flatten(1), u, *weights, p)
        return out


class NextItem(nn.Module):
    """Each row of a history picks its next item among sampled ones, and the targets are ranked."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.sizes, self.items = sizes, _random(sizes.items, sizes.width)
        blocks = nn.ModuleList(Block(sizes) for _ in range(sizes.blocks))
        self.blocks = cast("Sequence[Block]", blocks)
        self.norm, self.ranker = nn.LayerNorm(sizes.width), _random(sizes.width)

    def encode(self, batch: Batch) -> Tensor:
        """A row for each of `batch.ids`."""
        x = functional.embedding(batch.ids, self.items)
        bags = (batch.times, batch.offsets, self.sizes.targets)
        for block in self.blocks:
            u, q, k, v = block.project(x)
            x = block.gate(x, ops.attend(q, k, v, *bags, block.by_distance, block.by_time), u)
        return x

    def logits(self, x: Tensor, candidates: Tensor) -> Tensor:
        return jagforge_ops.gather_dot(x, self.items, candidates)

    def scores(self, x: Tensor, target_rows: Tensor) -> Tensor:
        scores: Tensor = self.norm(functional.embedding(target_rows, x)) @ self.ranker
        return scores

    def forward(self, batch: Batch) -> Tensor:
        x = self.encode(batch)
        logits = self.logits(self.norm(x.index_select(0, batch.history_rows)), batch.candidates)
        return _loss(logits) + _loss(self.scores(x, batch.target_rows))


def _loss(logits: Tensor) -> Tensor:
    """The first column is the right one."""
    return functional.cross_entropy(logits, logits.new_zeros(len(logits), dtype=torch.int64))
