"""The ops of scans.yaml, as loops of plain PyTorch."""

from itertools import pairwise

import torch

import jagforge


def _bags(offsets):
    return [range(*ends) for ends in pairwise(offsets.tolist())]


def _stacked(rows, like, *shape):
    return torch.stack(rows) if rows else like.new_zeros(0, *shape)


def gated(x, w, u, offsets, p, key_):
    out, finals = list(torch.zeros_like(x)), []
    for bag in _bags(offsets):
        h = x.new_zeros(x.size(1))
        for i in bag:
            z = torch.sigmoid(x[i] @ w + h @ u)
            h = (1 - z) * h + z * x[i]
            kept = jagforge.uniform(key_, i, torch.arange(len(h))) >= p
            out[i] = h * kept / (1 - p or 1)
        finals.append(h)
    return _stacked(out, x, x.size(1)), _stacked(finals, x, x.size(1))


def two_phases(x, up, bias, start, offsets):
    out = list(torch.zeros_like(x))
    for h, bag in zip(start, _bags(offsets), strict=True):
        c = 0
        for i in reversed(bag):
            c = 0.5 * c + torch.tanh(h @ up + bias) / 4
            out[i] = h = torch.tanh(c @ up.T + x[i])
    return _stacked(out, x, x.size(1))


def running_softmax(x, offsets):
    scores, tops, pooled = x.sum(1) / max(x.size(1), 1), list(x.new_zeros(len(x))), []
    for bag in _bags(offsets):
        own = torch.cat([x.new_tensor([-9.0]), scores[bag.start : bag.stop]])
        tops[bag.start : bag.stop] = own.cummax(0).values[:-1]
        pooled.append(own.softmax(0)[1:] @ x[bag.start : bag.stop])
    return _stacked(tops, x), _stacked(pooled, x, x.size(1))


def sessions(gaps, weights):
    numbers = (gaps > 5).cumsum(0)
    return numbers, weights[numbers[:-1:2]].sum(0, keepdim=True)


def own_matrices(x, u, lengths):
    h = x.new_zeros(x.size(0), *x.shape[2:])
    for t in range(x.size(1)):
        new = torch.tanh(torch.einsum("bgk,gkm->bgm", h, u) + x[:, t])
        h = torch.where((t < lengths)[:, None, None], new, h)
    return h


def horner(x, factors, offsets):
    out = list(torch.zeros_like(x))
    for own, bag in zip(factors, _bags(offsets), strict=True):
        for i in bag:
            for factor in own:
                out[i] = torch.tanh(out[i] * x[i]) + factor
    return _stacked(out, x)
