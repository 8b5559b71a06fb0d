"""Calls that the tiles of both devices are held to."""

import math

import torch

from support import t


def converted(arguments, dtype):
    floating = [torch.is_tensor(x) and x.is_floating_point() for x in arguments]
    return [x.to(dtype) if own else x for x, own in zip(arguments, floating, strict=True)]


def assert_near(found, expected, error):
    """Relative to the largest element of each tensor."""
    for ours, exact in zip(found, expected, strict=True):
        largest = float(exact.abs().max()) if exact.numel() else 0
        torch.testing.assert_close(ours.double(), exact, rtol=0, atol=error * largest)


def shipped_calls(lengths, width):
    offsets, rows, bags = t(0, *lengths).cumsum(0), sum(lengths), len(lengths)
    q, k, v = torch.randn(rows, 4, width), torch.randn(rows, 2, width), torch.randn(rows, 2, 19)
    x, matrices = torch.randn(rows, width), torch.randn(bags, width, width + 1)
    new, targets = t(0, *(min(n, 2) for n in lengths)).cumsum(0), torch.randint(9, (bags,))
    return [
        ("jagged_attention", (q, k, v, offsets)),
        ("jagged_attention", (q, k, v, offsets, None, True, 70, torch.randn(4, 33))),
        ("jagged_attention", (q[: new[-1]], k, v, new, offsets, True)),
        ("jagged_attention", (q, k, v, offsets, None, True, None, None, None, 0.3, t(-7))),
        ("hstu_attention", (k, k.flip(0), v, offsets, 7, 0.2)),
        ("hstu_attention", (k, k.flip(0), v, offsets, 7, 0.2, None, 0, 0, 0.3, t(1 << 40))),
        ("hstu_attention", (k, k.flip(0), v, offsets, 7, 0.2, targets, 100, 3)),
        ("jagged_bmm", (x, offsets, matrices, matrices[:, 0] * 2)),
        ("jagged_dense_bmm", (x, offsets, matrices, 100)),
        ("jagged_jagged_bmm", (x, v[:, 0].contiguous(), offsets, 100)),
    ]


def masked(q, v, offsets, groups, times, kind, n):
    bags = torch.repeat_interleave(offsets.diff())
    i, j = torch.arange(len(q))[:, None], torch.arange(len(q))
    places, gaps = j - offsets[bags], times.float()[:, None] - times.float()
    seen = [
        places[:, None] // n == places // n,
        (j <= i) & ((i - j) % n == 0),
        groups[:, None] == groups,
        (gaps >= 0) & (gaps < n),
        ((i - j) ** 2 >= n) & ((i - j) ** 2 <= 9 * n),
        ((i - j).abs() >= n) & (places > 0),
    ][kind] & (bags[:, None] == bags)
    return torch.einsum("hij,jhd->ihd", torch.einsum("ihd,jhd->hij", q, v) * seen, v)


def masked_call(rows, kind, n):
    q, v = torch.randint(-3, 4, (2, rows, 2, 5)).float()
    groups = torch.arange(rows) // n % 3 + (torch.rand(rows) < 0.02)
    times = torch.rand(rows).cumsum(0)
    times[[rows // 7, rows // 2 - 17, rows * 6 // 7]] = torch.tensor([math.nan, math.inf, -50.0])
    return q, v, t(0, 0, 130, 131, rows), groups, times, kind, n
