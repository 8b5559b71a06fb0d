"""What `jagforge test hstu.yaml` compares the kernels with."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import layer_norm, silu

import jagforge


def project(x: Tensor, gain: Tensor, shift: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    return silu(layer_norm(x, gain.shape, gain, shift) @ weight.mT).unbind()


def gate(
    x: Tensor,
    attended: Tensor,
    u: Tensor,
    gain: Tensor,
    shift: Tensor,
    weight: Tensor,
    p: float,
    key_: Tensor,
) -> Tensor:
    gated = u * layer_norm(attended, gain.shape, gain, shift, eps=1.0)
    drawn = jagforge.uniform(key_, torch.arange(len(x))[:, None], torch.arange(len(gain)))
    return x + (gated * (drawn >= p) / (1 - p if p < 1 else 1)) @ weight.T


def _places(rows: int, targets: int) -> Tensor:
    return torch.arange(rows).clamp(max=max(rows - targets, 0))


def _attention(
    q: Tensor, k: Tensor, v: Tensor, seen: Tensor, distances: Tensor, gaps: Tensor, *tables: Tensor
) -> Tensor:
    scores = torch.einsum("ihd,jhd->hij", q, k) / q.size(2) ** 0.5
    buckets = (gaps.clamp(min=1).double().log() / 0.301).long()
    for table, index in zip(tables, (distances, buckets), strict=True):
        scores = scores + table[index.clamp(0, len(table) - 1)]
    return torch.einsum("hij,jhd->ihd", silu(scores) * seen, v)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    times: Tensor,
    offsets: Tensor,
    targets: int,
    by_distance: Tensor,
    by_time: Tensor,
) -> Tensor:
    out = torch.zeros_like(q)
    for start, stop in pairwise(offsets.tolist()):
        bag, places = slice(start, stop), _places(stop - start, targets)
        distances, gaps = places[:, None] - places, times[bag, None] - times[bag]
        seen = (distances > 0) | torch.eye(len(places), dtype=torch.bool)
        out[bag] = _attention(q[bag], k[bag], v[bag], seen, distances, gaps, by_distance, by_time)
    return out


def recall(
    q: Tensor,
    times: Tensor,
    offsets: Tensor,
    targets: int,
    by_distance: Tensor,
    by_time: Tensor,
    users: Tensor,
    keys: Tensor,
    values: Tensor,
    stamps: Tensor,
    lengths: Tensor,
) -> Tensor:
    out = torch.zeros_like(q)
    for user, (start, stop) in zip(users, pairwise(offsets.tolist()), strict=True):
        bag, count = slice(start, stop), min(int(lengths[user]), keys.size(1))
        k, v = keys[user, :count], values[user, :count]
        distances = count + _places(stop - start, targets)[:, None] - torch.arange(count)
        gaps = times[bag, None] - stamps[user, :count]
        out[bag] = _attention(q[bag], k, v, distances > 0, distances, gaps, by_distance, by_time)
    return out


def remember(
    k: Tensor,
    v: Tensor,
    times: Tensor,
    offsets: Tensor,
    targets: int,
    users: Tensor,
    keys: Tensor,
    values: Tensor,
    stamps: Tensor,
    lengths: Tensor,
) -> None:
    for user, (start, stop) in zip(users, pairwise(offsets.tolist()), strict=True):
        for row in range(start, stop - targets):
            for cache, new in ((keys, k), (values, v), (stamps, times)):
                cache[user, lengths[user]] = new[row]
            lengths[user] += 1
