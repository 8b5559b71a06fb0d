"""Times contenders against each other, once their results are known to agree."""

from __future__ import annotations

import ctypes
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from random import Random
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

Contenders = Mapping[str, Callable[[], Any]]

SHORTEST_SAMPLE = 2e-3  # seconds; a quicker call is repeated within each sample
FEWEST_ROUNDS = 7
BRIEF_ROUNDS = 3
LONG_CALL = 0.02  # seconds; it hardly matters to such a call what ran before it


def warm_allocator(reserve: int = 0) -> None:
    """Has glibc keep freed memory. Otherwise, the time of a large result is mostly page faults.

    Its heap still grows for dozens of calls, as aligned blocks split it up. To `reserve` bytes
    faults those pages in now.
    """
    libc = ctypes.CDLL(None)
    libc.mallopt(-4, 0)  # M_MMAP_MAX
    libc.mallopt(-1, -1)  # M_TRIM_THRESHOLD
    torch.zeros(reserve, dtype=torch.uint8)


@contextmanager
def fresh_pages() -> Iterator[None]:
    """Within a warm allocator: for what a program allocates once, such as a table. It gets
    pages that have not been touched, as at the start of a program."""
    libc = ctypes.CDLL(None)
    libc.malloc_trim(0)
    libc.mallopt(-4, 65536)
    try:
        yield
    finally:
        libc.mallopt(-4, 0)


def train_step(
    function: Callable[..., Any], arguments: Sequence[Any]
) -> Callable[[], list[Tensor]]:
    """Runs forward and backward. It gives the results and the gradients of floating arguments."""

    def leaf(value: Any) -> Any:
        floating = isinstance(value, Tensor) and value.is_floating_point()
        return value.detach().requires_grad_() if floating else value

    own = tree_map(leaf, [*arguments])
    leaves = [x for x in tree_leaves(own) if isinstance(x, Tensor) and x.requires_grad]
    upstream: list[Tensor] = []

    def step() -> list[Tensor]:
        outputs = [x for x in tree_leaves(function(*own)) if x is not None and x.requires_grad]
        if not upstream:  # the same for every contender, and exact in every dtype
            generator = torch.Generator().manual_seed(0)
            steps = (torch.randint(-64, 64, x.shape, generator=generator) for x in outputs)
            upstream.extend(k.to(x) / 64 for k, x in zip(steps, outputs, strict=True))
        gradients = torch.autograd.grad(outputs, leaves, upstream, materialize_grads=True)
        return [*(x.detach() for x in outputs), *gradients]

    return step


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
    *,
    brief: bool = False,
) -> dict[str, float]:
    """The median time of each. They take turns, so that a slow spell of the machine hits all.

    Each leaves the caches and the allocator in a state of its own, which would be charged to
    whoever comes next. So the order is shuffled, and each turn starts with an untimed call.
    A `brief` race needs fewer rounds, and leaves out the untimed call before a long one.
    """
    repeats, settles = {}, {}
    for who, call in contenders.items():
        call()
        took = clock(call, 1)
        repeats[who] = max(1, round(SHORTEST_SAMPLE / took))
        settles[who] = not brief or took < LONG_CALL
    samples: dict[str, list[float]] = {who: [] for who in contenders}
    deadline, rounds = time.perf_counter() + seconds, 0
    while rounds < (BRIEF_ROUNDS if brief else FEWEST_ROUNDS) or time.perf_counter() < deadline:
        rounds += 1
        for who, call in Random(rounds).sample(list(contenders.items()), len(contenders)):
            if settles[who]:
                call()
            samples[who].append(clock(call, repeats[who]))
    return {who: statistics.median(times) for who, times in samples.items()}
