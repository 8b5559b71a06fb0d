"""The ops of forms.yaml in PyTorch, and calls of them."""

import torch
import torch.nn.functional as F


def relative(q, k, near, offsets):
    def one(q, k):
        places = torch.arange(len(q))
        at = near[(places[:, None] - places).clamp(0, len(near) - 1)]
        scores = q @ k.T + (q[:, None] * at).sum(2) - (q[:, None] - k).square().sum(2) / 8
        return (scores.sigmoid().tril()[:, :, None] * (k + at)).sum(1)

    lengths = offsets.diff().tolist()
    return torch.cat([*map(one, q.split(lengths), k.split(lengths))])


def experts(x, w, chosen, offsets):
    return torch.cat(
        [
            (bag @ m).tanh()
            for bag, m in zip(x.split(offsets.diff().tolist()), w[chosen], strict=True)
        ]
    )


def thresholded(q, k, v, gains, bias):
    scores = torch.einsum("bthd,bsd->bths", q, k) + bias[:, None]
    return torch.einsum("bths,bs,bse->bthe", scores.relu(), gains, v)


def layered(x, w, offsets):
    rows = ((F.silu(x @ w[0]) * (x @ w[1])) @ w[2]).tanh()
    places = torch.arange(len(x)) - offsets[:-1].repeat_interleave(offsets.diff())
    return sum((rows.roll(t, 0) * (places >= t)[:, None]) @ w[t] for t in range(3))


def windowed(x, table, ids, window):
    distances = torch.arange(len(x))[:, None] - torch.arange(len(x))
    seen = (distances >= 0) & (distances <= window) & (ids >= 0)
    return ((x @ table[ids.clamp(min=0)].T).tanh() * seen) @ x


def fields(q, k, shift, offsets):
    return (q @ k.mT + shift.repeat_interleave(offsets.diff())[:, None, None]).tanh() @ k


def pooled(q, x, w, offsets):
    def one(q, x):
        return ((x @ w * q).sum(2, keepdim=True).softmax(0) * x).sum(0)

    return torch.stack([*map(one, q, x.split(offsets.diff().tolist()))])


def weighted_keys(q, k, weights, ids):
    return (q @ (k * weights[ids, None]).T).softmax(2) @ k


def arguments(op, lengths, width):
    offsets, bags, rows = F.pad(lengths.cumsum(0), (1, 0)), len(lengths), int(lengths.sum())
    queries, keys = int(lengths[0]), int(lengths.max())

    def floats(*shape):
        return torch.randn(shape) / max(width, 1) ** 0.25

    x = floats(rows, width)
    dense = [
        (2, queries, 2, width),
        (2, keys, width),
        (2, keys, width + 1),
        (2, keys),
        (queries, keys),
    ]
    return {
        relative: (x, floats(rows, width), floats(9, width), offsets),
        experts: (x, floats(2, width, 70), torch.randint(2, (bags,)), offsets),
        thresholded: tuple(floats(*shape) for shape in dense),
        layered: (x, floats(3, width, width) / 3, offsets),
        windowed: (x, floats(30, width), torch.randint(-5, 30, (rows,)), 75),
        fields: (floats(rows, 5, width), floats(rows, 7, width), floats(bags), offsets),
        pooled: (floats(bags, 3, width), floats(rows, 3, 20), floats(20, width), offsets),
        weighted_keys: (floats(rows, 2, width), x, floats(7), torch.randint(7, (rows,))),
    }[op]
