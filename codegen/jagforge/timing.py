"""Times contenders against each other, once their results are known to agree."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping
from random import Random
from typing import Any

import torch
from torch import Tensor

Contenders = Mapping[str, Callable[[], Any]]

SHORTEST_SAMPLE = 2e-3  # seconds; a quicker call is repeated within each sample
FEWEST_ROUNDS = 7


def tensors_of(result: Any) -> list[Tensor]:
    items = [result] if isinstance(result, Tensor) else result
    return [item.detach() for item in items if item is not None]


def compare(name: str, results: Mapping[str, Any], *, sums: bool) -> None:
    """Results must be equal bit for bit; `sums` in floating point may differ by rounding."""
    (first, expected), *others = ((who, tensors_of(result)) for who, result in results.items())
    for who, actual in others:
        for a, b in zip(actual, expected, strict=True):
            slack = 64 * torch.finfo(a.dtype).eps if sums and a.is_floating_point() else 0
            note = f"{name}: {who} and {first} disagree"
            torch.testing.assert_close(a, b, rtol=slack, atol=slack, msg=note)


def copy_of(result: Any) -> Callable[[], Tensor]:
    """The limit: a clone of as many bytes as `result` has."""
    tensors = tensors_of(result)
    words = sum(tensor.nbytes for tensor in tensors) // 8
    return torch.randint(1 << 62, (words,), device=tensors[0].device).clone


def wall_clock(call: Callable[[], Any], repeats: int) -> float:
    started = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - started) / repeats


def cuda_events(call: Callable[[], Any], repeats: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    start.record()
    for _ in range(repeats):
        call()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3 / repeats


def race(
    contenders: Contenders,
    seconds: float,
    clock: Callable[[Callable[[], Any], int], float] = wall_clock,
) -> dict[str, float]:
    """The median time of each. They take turns, so that a slow spell of the machine hits all.

    Each leaves the caches and the allocator in a state of its own, which would be charged to
    whoever comes next. So the order is shuffled, and each turn starts with an untimed call.
    """
    repeats = {}
    for who, call in contenders.items():
        call()
        repeats[who] = max(1, round(SHORTEST_SAMPLE / clock(call, 1)))
    samples: dict[str, list[float]] = {who: [] for who in contenders}
    deadline, rounds = time.perf_counter() + seconds, 0
    while rounds < FEWEST_ROUNDS or time.perf_counter() < deadline:
        rounds += 1
        for who, call in Random(rounds).sample(list(contenders.items()), len(contenders)):
            call()
            samples[who].append(clock(call, repeats[who]))
    return {who: statistics.median(times) for who, times in samples.items()}
