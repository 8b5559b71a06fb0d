"""Seeded histories of skewed lengths, with three things to learn.

Some items are popular, an item is often followed by its sequel, and each user keeps to one genre,
which only the rest of the history tells.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


@dataclass(frozen=True)
class Sizes:
    users: int = 128  # in a batch
    longest: int = 200  # items in a history; the median is a sixth of this
    items: int = 20_000
    genres: int = 20
    negatives: int = 127  # for each position
    width: int = 64
    heads: int = 2
    blocks: int = 2


class Batch(NamedTuple):
    """The histories in both forms, so that no model spends its time on converting them."""

    ids: Tensor  # [N], all histories end to end
    offsets: Tensor  # [users + 1]
    padded_ids: Tensor  # [users, longest]
    places: Tensor  # [N], of each id in the flattened padded_ids
    candidates: Tensor  # [N, 1 + negatives], the next item first


def batches(sizes: Sizes, seed: int) -> Iterator[Batch]:
    random = torch.Generator().manual_seed(seed)
    while True:
        lengths = _lengths(sizes, random)
        walks = _walks(sizes, random)
        present = torch.arange(sizes.longest) < lengths[:, None]
        ids, following = walks[:, :-1][present], walks[:, 1:][present]
        negatives = torch.randint(sizes.items, (len(ids), sizes.negatives), generator=random)
        yield Batch(
            ids=ids,
            offsets=torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]),
            padded_ids=walks[:, :-1] * present,
            places=present.flatten().nonzero()[:, 0],
            candidates=torch.cat([following[:, None], negatives], dim=1),
        )


def _lengths(sizes: Sizes, random: torch.Generator) -> Tensor:
    lengths = torch.empty(sizes.users).log_normal_(math.log(sizes.longest / 6), 1, generator=random)
    lengths[0] = sizes.longest  # so the padded batch is no wider than it must be
    return lengths.ceil().clamp(max=sizes.longest).long()


def _walks(sizes: Sizes, random: torch.Generator) -> Tensor:
    shape, per_genre = (sizes.users, sizes.longest + 1), sizes.items // sizes.genres
    favourite = torch.randint(sizes.genres, (sizes.users, 1), generator=random)
    any_genre = torch.randint(sizes.genres, shape, generator=random)
    genre = torch.where(torch.rand(shape, generator=random) < 0.7, favourite, any_genre)
    rank = (per_genre ** torch.rand(shape, generator=random)).long() - 1
    walks = genre * per_genre + rank
    is_sequel = torch.rand(shape, generator=random) < 0.4
    for at in range(1, shape[1]):
        sequel = (walks[:, at - 1] + 1) % sizes.items
        walks[:, at] = torch.where(is_sequel[:, at], sequel, walks[:, at])
    return walks
