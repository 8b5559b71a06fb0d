"""The ops of variants.yaml in PyTorch, and calls of them."""

import torch
import torch.nn.functional as F


def _by_bag(one, offsets, *tensors):
    return torch.cat([*map(one, *(x.split(offsets.diff().tolist()) for x in tensors))])


def capped_attention(q, k, v, slopes, offsets):
    def one(q, k, v):
        distances = torch.arange(len(q))[:, None] - torch.arange(len(q))
        scores = 8 * (torch.einsum("ihd,jhd->hij", q, k) / 32).tanh()
        scores = scores - slopes[:, None, None] * distances / 64
        weights = scores.masked_fill(distances < 0, -torch.inf).softmax(2)
        return torch.einsum("hij,jhd->ihd", weights, v)

    return _by_bag(one, offsets, q, k, v)


def recent_attention(q, k, table, ids, times, offsets):
    def one(q, k, v, times):
        gaps = times[:, None] - times
        weights = torch.einsum("ihd,jhd->hij", q, k).relu().square() * ((gaps >= 0) & (gaps < 100))
        return torch.einsum("hij,jhd->ihd", weights, v) / max(len(q), 1)

    return _by_bag(one, offsets, q, k, table[ids], times)


def gated_bmm(x, w, gate, offsets):
    bags = x.split(offsets.diff().tolist())
    return torch.cat([*map(F.linear, bags, w)]) * gate.sigmoid()


def arguments(op, lengths, width):
    offsets, rows = F.pad(lengths.cumsum(0), (1, 0)), int(lengths.sum())
    heads = tuple(torch.randn(3, rows, 2, width))
    times = torch.randint(4, (rows,)).cumsum(0)
    matrices = torch.randn(len(lengths), width + 8, width)
    return {
        capped_attention: (*heads, torch.rand(2), offsets),
        recent_attention: (*heads, torch.randint(rows, (rows,)), times, offsets),
        gated_bmm: (torch.randn(rows, width), matrices, torch.randn(rows, width + 8), offsets),
    }[op]
