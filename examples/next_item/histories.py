"""Seeded histories of skewed lengths, with three things to learn.

Some items are popular, an item is often followed by its sequel, and a user keeps to one genre for
a session. Only the times tell which of the earlier items belong to that session.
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
    targets: int = 8  # after each history: its next item, and random ones
    width: int = 64
    heads: int = 2
    blocks: int = 2
    distances: int = 128  # that have a bias of their own
    pauses: int = 64  # the same for the times between two items, on a logarithmic scale
    dropout: float = 0.2


class Batch(NamedTuple):
    """The histories in both forms, so that no model spends its time on converting them."""

    ids: Tensor  # [N], each history and then its targets, end to end
    times: Tensor  # [N], in seconds; a target has the time of the next item
    offsets: Tensor  # [users + 1]
    padded_ids: Tensor  # [users, longest + targets], with the padding in front
    padded_times: Tensor
    present: Tensor  # like padded_ids, and false for the padding
    places: Tensor  # [N], of each id in the flattened padded_ids
    history_rows: Tensor  # [M], among the N
    target_rows: Tensor  # [users, targets], among the N; the next item is first
    candidates: Tensor  # [M, 1 + negatives], the next item first


def batches(sizes: Sizes, seed: int) -> Iterator[Batch]:
    random = torch.Generator().manual_seed(seed)
    column = torch.arange(sizes.longest + sizes.targets)
    while True:
        lengths = _lengths(sizes, random)
        walks, clocks = _walks(sizes, random)
        decoys = torch.randint(sizes.items, (sizes.users, sizes.targets - 1), generator=random)
        ids, times = torch.cat([walks, decoys], dim=1), clocks[:, column.clamp(max=sizes.longest)]
        present = column >= sizes.longest - lengths[:, None]
        is_target = (column >= sizes.longest).expand_as(present)[present]
        following = walks[:, 1:][present[:, : sizes.longest]]
        negatives = torch.randint(sizes.items, (len(following), sizes.negatives), generator=random)
        yield Batch(
            ids=ids[present],
            times=times[present],
            offsets=torch.cat([lengths.new_zeros(1), (lengths + sizes.targets).cumsum(0)]),
            padded_ids=ids * present,
            padded_times=times * present,
            present=present,
            places=present.flatten().nonzero()[:, 0],
            history_rows=(~is_target).nonzero()[:, 0],
            target_rows=is_target.nonzero().view(sizes.users, sizes.targets),
            candidates=torch.cat([following[:, None], negatives], dim=1),
        )


def _lengths(sizes: Sizes, random: torch.Generator) -> Tensor:
    lengths = torch.empty(sizes.users).log_normal_(math.log(sizes.longest / 6), 1, generator=random)
    lengths[0] = sizes.longest  # so the padded batch is no wider than it must be
    return lengths.ceil().clamp(max=sizes.longest).long()


def _walks(sizes: Sizes, random: torch.Generator) -> tuple[Tensor, Tensor]:
    """Items and their times, with one more for each user than the longest history has."""
    shape, per_genre = (sizes.users, sizes.longest + 1), sizes.items // sizes.genres
    starts_session = torch.rand(shape, generator=random) < 0.05
    pauses = torch.empty(shape).log_normal_(generator=random)
    pauses *= torch.where(starts_session, 86_400, 60)
    any_genre, of_sessions = torch.randint(sizes.genres, (2, *shape), generator=random)
    favourite = of_sessions.gather(1, starts_session.cumsum(1).clamp(max=sizes.longest))
    genre = torch.where(torch.rand(shape, generator=random) < 0.7, favourite, any_genre)
    rank = (per_genre ** torch.rand(shape, generator=random)).long() - 1
    walks = genre * per_genre + rank
    is_sequel = torch.rand(shape, generator=random) < 0.4
    for at in range(1, shape[1]):
        sequel = (walks[:, at - 1] + 1) % sizes.items
        walks[:, at] = torch.where(is_sequel[:, at], sequel, walks[:, at])
    return walks, pauses.long().cumsum(1)
