"""The ops of plain_products.yaml in PyTorch, and calls of them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _bags(rows: Tensor, offsets: Tensor) -> tuple[Tensor, ...]:
    return torch.split(rows, offsets.diff().tolist())


def feed_forward(x: Tensor, offsets: Tensor, up: Tensor, shift: Tensor, down: Tensor) -> Tensor:
    shifts = shift.repeat_interleave(offsets.diff(), 0, output_size=len(x))
    return torch.addmm(x, torch.addmm(shifts, x, up.T).relu_(), down)


def late_interaction(x: Tensor, offsets: Tensor, tokens: Tensor, documents: Tensor) -> Tensor:
    def score(query: Tensor, document: Tensor) -> Tensor:
        if not (len(query) and len(document)):
            return query.sum() * 0 + document.sum() * 0
        return (query @ document.T).max(1).values.relu().mean()

    return torch.stack([*map(score, _bags(x, offsets), _bags(tokens, documents))])


def table_loss(x: Tensor, table: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(x @ table.T, labels, reduction="none")


def convolution(x: Tensor, offsets: Tensor, taps: Tensor) -> Tensor:
    """One convolution over all bags, with zeros between them."""
    gap, lengths = len(taps) - 1, offsets.diff()
    places = torch.arange(len(x)) + gap * torch.arange(len(lengths)).repeat_interleave(lengths)
    spaced = x.new_zeros(len(x) + gap * len(lengths), x.size(1)).index_copy(0, places + gap, x)
    whole = F.conv1d(spaced.T, taps.flip(0).permute(2, 1, 0))
    return whole.T.index_select(0, places).tanh()


def cosine_attention(
    x: Tensor, offsets: Tensor, table: Tensor, ids: Tensor, kinds: Tensor, heat: Tensor
) -> Tensor:
    def attend(q: Tensor, k: Tensor, v: Tensor, kind: Tensor) -> Tensor:
        hidden = (kind[:, None] == kind).tril_().logical_not_()
        return (q @ k.T).masked_fill_(hidden, -torch.inf).softmax(1) @ v

    rows = table.index_select(0, ids)
    parts = (heat * F.normalize(x), F.normalize(rows), rows, kinds)
    return torch.cat([*map(attend, *(_bags(part, offsets) for part in parts))])


def projected_attention(x: Tensor, offsets: Tensor, wq: Tensor, wk: Tensor, wv: Tensor) -> Tensor:
    bags = zip(*(_bags(x @ w, offsets) for w in (wq, wk, wv)), strict=True)
    return torch.cat([(q @ k.T).relu_().tril() @ v for q, k, v in bags])


def arguments(op: Callable[..., Tensor], lengths: Tensor, width: int) -> tuple[Any, ...]:
    """For bags of these lengths. The other sizes follow from those."""
    offsets, bags, rows = F.pad(lengths.cumsum(0), (1, 0)), len(lengths), int(lengths.sum())

    def floats(*shape: int) -> Tensor:
        return torch.randn(shape) / math.sqrt(max(width, 1))

    x, table = torch.randn(rows, width), floats(rows // 2 + 1, width)
    ids, kinds = torch.randint(len(table), (rows,)), torch.randint(2, (rows,))
    hidden, others = 2 * width + 1 - (width > 32), F.pad(lengths.flip(0).cumsum(0), (1, 0))
    up, down = floats(hidden, width), floats(hidden, width)
    calls: dict[Callable[..., Tensor], tuple[Any, ...]] = {
        feed_forward: (x, offsets, up, floats(bags, hidden), down),
        late_interaction: (x, offsets, floats(rows, width), others),
        table_loss: (x, table, ids),
        convolution: (x, offsets, floats(3, width, width)),
        cosine_attention: (x, offsets, table, ids, kinds, torch.tensor([3.0])),
        projected_attention: (x, offsets, *(floats(width, width) for _ in "qkv")),
    }
    return calls[op]
