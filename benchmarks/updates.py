"""The table of updates in place. Each contender changes a copy of its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from jagforge.tables import table
from jagforge.timing import race

from .products import built
from .row_workloads import Function, eager
from .rows import agree


@dataclass(frozen=True)
class Update:
    """The first two arguments are the mutable ones."""

    name: str
    file: str
    op: str
    arguments: Callable[[], tuple[Any, ...]]
    peer: Function


def _step(rows: int, width: int, ids: Callable[[int, int], Tensor], count: int) -> tuple[Any, ...]:
    tensors = torch.ones(rows, width), torch.ones(rows)
    return *tensors, ids(rows, count), torch.randn(count, width), 0.01


def _anywhere(rows: int, count: int) -> Tensor:
    return torch.randint(rows, (count,))


def _hot(rows: int, count: int) -> Tensor:
    """A row's share is about 1 over its rank."""
    return (rows ** torch.rand(count, dtype=torch.float64)).long() * 7919 % rows


def _one_row(rows: int, count: int) -> Tensor:
    return torch.full((count,), rows // 2)


def _adagrad(
    name: str, rows: int, width: int, ids: Callable[[int, int], Tensor], count: int = 100_000
) -> Update:
    peer = eager("adagrad_step", "examples/references.py")
    arguments = partial(_step, rows, width, ids, count)
    return Update(f"adagrad/{name}", "examples/adagrad_step.yaml", "adagrad_step", arguments, peer)


def _new_rows(bags: int) -> tuple[Any, ...]:
    offsets = F.pad(torch.randint(1, 5, (bags,)).cumsum(0), (1, 0))
    cache, lengths = torch.ones(8192, 64, 128), torch.zeros(8192, dtype=torch.int64)
    return cache, lengths, torch.randn(int(offsets[-1]), 128), offsets, torch.randperm(8192)[:bags]


def _append(cache: Tensor, lengths: Tensor, values: Tensor, offsets: Tensor, slots: Tensor) -> None:
    counts = offsets.diff()
    shifts = slots * cache.size(1) + lengths[slots] - offsets[:-1]
    places = shifts.repeat_interleave(counts, output_size=len(values)) + torch.arange(len(values))
    cache.flatten(0, 1).index_copy_(0, places, values)
    lengths.index_add_(0, slots, counts)


UPDATES = [
    _adagrad("1M rows", 1_000_000, 64, _anywhere),
    _adagrad("hot rows", 1_000_000, 64, _hot),
    _adagrad("one row", 1_000_000, 64, _one_row),
    _adagrad("ten times the ids", 1_000_000, 64, _anywhere, count=1_000_000),
    _adagrad("1M rows of 4", 1_000_000, 4, _anywhere),
    _adagrad("100M rows of 4", 100_000_000, 4, _anywhere),
    *(
        Update(
            f"append/{n} bags", "ops.yaml", "jagged_cache_append", partial(_new_rows, n), _append
        )
        for n in (256, 2560)
    ),
]


def _line(update: Update, threads: int, seconds: float) -> list[str]:
    torch.manual_seed(0)
    torch.set_num_threads(threads)
    first, second, *others = update.arguments()
    ours, theirs = (first, second), (first.clone(), second.clone())

    def call(function: Function, mutables: tuple[Tensor, Tensor]) -> None:
        if not mutables[1].is_floating_point():
            mutables[1].zero_()  # a cache would fill up
        function(*mutables, *others)

    calls = {
        "ours": partial(call, built(update.file, update.op), ours),
        "peer": partial(call, update.peer, theirs),
    }
    for each in calls.values():
        each()
    for found, expected in zip(ours, theirs, strict=True):
        agree(update.name, [*found.split(1 << 20)], [*expected.split(1 << 20)])
    times = race(calls, seconds, brief=True)
    cells = (times["ours"] * 1e3, times["peer"] * 1e3, times["peer"] / times["ours"])
    return [update.name, str(threads), *(f"{cell:.2f}" for cell in cells)]


def update_table(updates: Sequence[Update], threads: Sequence[int], seconds: float) -> str:
    lines = [_line(update, count, seconds) for count in threads for update in updates]
    return table(["Workload", "Threads", "ms", "Eager ms", "Times eager"], lines)
