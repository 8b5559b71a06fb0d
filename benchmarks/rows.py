"""The tables of the ops that compute on rows. To train is to run forward and backward."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from jagforge.tables import table
from jagforge.timing import race, train_step

from .cpu import peak_memory
from .row_workloads import Function, RowWorkload

OURS = "jagforge"
Calls = dict[str, Callable[[], list[Tensor]]]


def _floats(results: Any) -> list[Tensor]:
    items = results if isinstance(results, tuple | list) else [results]
    return [item for item in items if isinstance(item, Tensor) and item.is_floating_point()]


def call_of(
    function: Function, arguments: Sequence[Any], train: bool
) -> Callable[[], list[Tensor]]:
    return train_step(function, arguments) if train else lambda: tree_leaves(function(*arguments))


def agree(name: str, found: list[Tensor], expected: list[Tensor]) -> None:
    """Within rounding, measured against the largest element."""
    for actual, wanted in zip(found, expected, strict=True):
        slack = 0.0
        if actual.is_floating_point():
            slack = max(2 * torch.finfo(actual.dtype).eps, 2e-4) * float(wanted.abs().max())
        if actual.shape != wanted.shape or not (actual - wanted).abs().max() <= slack:
            raise AssertionError(f"{name} disagree")


def _contenders(workload: RowWorkload, arguments: Sequence[Any], train: bool) -> Calls:
    """Their results agree. Peers round 16-bit sums at each term, so they then judge in float32."""
    peers = {who: peer.function for who, peer in workload.peers.items()}
    calls = {
        who: call_of(f, arguments, train) for who, f in ({OURS: workload.ours()} | peers).items()
    }
    found, is_narrow = calls[OURS](), workload.batch.dtype.itemsize < 4
    for who, function in peers.items():
        judge = calls[who]
        if is_narrow:
            judge = call_of(function, [x.float() if _floats([x]) else x for x in arguments], train)
        agree(f"{workload.name}: {OURS} and {who}", found, judge())
    return calls


def _arguments(workload: RowWorkload) -> tuple[Any, ...]:
    torch.manual_seed(0)
    return workload.arguments(workload.batch)


def _lines(workload: RowWorkload, threads: int, seconds: float) -> Iterator[list[str]]:
    torch.set_num_threads(threads)
    arguments = _arguments(workload)
    races = [
        race(_contenders(workload, arguments, train), seconds, brief=True)
        for train in (False, True)[: 1 + workload.trains]
    ]
    for who, peer in workload.peers.items():
        cells = [workload.name, str(threads), who]
        for times, target in zip(races, (peer.forward, peer.train), strict=False):
            ratio = times[who] / times[OURS]
            goal = "" if target is None else f"{target:g}" + " missed" * (ratio < target)
            cells += [f"{times[OURS] * 1e3:.2f}", f"{times[who] * 1e3:.2f}", f"{ratio:.2f}", goal]
        yield cells + [""] * 4 * (not workload.trains)


def speed_table(workloads: list[RowWorkload], threads: Sequence[int], seconds: float) -> str:
    lines = [line for n in threads for one in workloads for line in _lines(one, n, seconds)]
    columns = ["Peer ms", "Times peer", "Target"]
    headings = ["Workload", "Threads", "Peer", "Forward ms", *columns, "Train ms", *columns]
    shown = [n for n in range(len(headings)) if any(line[n] for line in lines)]
    return table([headings[n] for n in shown], ([line[n] for n in shown] for line in lines))


def memory_table(workloads: list[RowWorkload]) -> str:
    """The peak during a train step, with its results and gradients but not its arguments."""
    lines = []
    for workload in workloads:
        calls = _contenders(workload, _arguments(workload), train=True)
        peaks = {who: peak_memory(call)[0] / (1 << 20) for who, call in calls.items()}
        for who in workload.peers:
            lines.append([workload.name, who, f"{peaks[OURS]:.0f}", f"{peaks[who]:.0f}"])
    return table(["Workload", "Peer", "jagforge MiB", "Peer MiB"], lines)
