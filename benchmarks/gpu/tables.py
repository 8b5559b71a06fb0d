"""The GPU's tables: our own times, the peers' beside them, and each kernel's.

Rows are printed as they come. What is not measured by the deadline is a blank that says so.
"""

from __future__ import annotations

import math
import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch

from devtools.stages import DEADLINE
from jagforge.compile import toolchain
from jagforge.diagnostics import UserError

from .goal import REHEARSAL, Goal, Peer
from .measures import Figures, kernel_times, own_times, peer_times
from .worker import Failure, Worker

_LONGEST_STEP = 600 if REHEARSAL else 30  # seconds, with the start of a process
_LONGEST_COMPILE = 600 if REHEARSAL else 90
_PEER_BYTES = 12 << 30  # of the device's memory, for each process that prepares a peer


class _Table:
    """It has `labels` on the left, then columns of numbers, and then a note."""

    def __init__(self, labels: dict[str, list[str]], numbers: Sequence[str], note: str) -> None:
        self.labels = [max(map(len, [heading, *texts])) for heading, texts in labels.items()]
        self.numbers = [max(len(heading), 8) for heading in numbers]
        self.failures: list[Failure] = []
        print()
        self.add([*labels], numbers, note)
        self.add(["-" * n for n in self.labels], [":".rjust(n, "-") for n in self.numbers], "---")

    def add(self, labels: Sequence[str], numbers: Sequence[str], note: str) -> None:
        cells = [*map(str.ljust, labels, self.labels), *map(str.rjust, numbers, self.numbers)]
        print(f"| {' | '.join(cells)} | {note.replace('|', '/')} |", flush=True)

    def blank(self, labels: Sequence[str], note: str) -> None:
        self.add(labels, [""] * len(self.numbers), note)

    def close(self) -> None:
        for trace in [failure.trace for failure in self.failures if failure.trace][:2]:
            print(f"\n```\n{trace}```", file=sys.stderr)


def _within(seconds: float, spare: float = 0) -> float:
    """A deadline that leaves time to finish the table before `build.py gpu` ends its stage."""
    return min(time.monotonic() + seconds, float(os.environ.get(DEADLINE, math.inf)) - 3 - spare)


@contextmanager
def _workers(count: int) -> Iterator[list[Worker]]:
    workers = [Worker() for _ in range(count)]
    try:
        yield workers
    finally:
        for worker in workers:
            worker.stop()


def _microseconds(found: Figures, who: str) -> str:
    return f"{found[who] * 1e6:.1f}" if who in found else ""


def _teraflops(found: Figures, who: str) -> str:
    return f"{found['flops'] / found[who] / 1e12:.1f}" if "flops" in found else ""


def _verdict(is_met: bool, target: str) -> str:
    return f"{'met' if is_met else 'missed'}: {target}"


def _own_row(goal: Goal, found: Figures) -> tuple[list[str], str]:
    ours, verdict = found["jagforge"], ""
    if goal.microseconds:
        verdict = _verdict(ours * 1e6 <= goal.microseconds, f"{goal.microseconds:g} µs")
    elif goal.of_copy:
        verdict = _verdict(found["copy"] / ours >= goal.of_copy, f"{goal.of_copy:.0%} of a copy")
    times = (_microseconds(found, who) for who in ("jagforge", "replay", "copy"))
    share = f"{found['copy'] / ours:.0%}" if "copy" in found else ""
    return [*times, share, _teraflops(found, "jagforge")], verdict


def _require_all(table: _Table, goals: Sequence[Goal]) -> None:
    table.close()
    if table.failures:
        raise UserError(f"\n{len(table.failures)} of {len(goals)} workloads failed")


def own_table(goals: Sequence[Goal], seconds: float) -> str:
    numbers = ["jagforge µs", "Replay µs", "Copy µs", "Of a copy", "TFLOP/s"]
    table = _Table({"Workload": [goal.name for goal in goals]}, numbers, "Target")
    with _workers(1) as (worker,):
        for goal in goals:
            found: Figures = {}
            deadline, fault = _within(_LONGEST_STEP), ""
            try:
                worker.begin(partial(own_times, goal.name, seconds), deadline)
                found = worker.result(deadline)
                found |= worker.step(deadline)
            except Failure as failure:
                table.failures.append(failure)
                fault = f"FAILED{' in the replay' * bool(found)}: {failure}"
            if found:
                cells, verdict = _own_row(goal, found)
                table.add([goal.name], cells, "; ".join(filter(None, [verdict, fault])))
            else:
                table.blank([goal.name], fault)
            worker.end(_within(_LONGEST_STEP))
    _require_all(table, goals)
    return f"All {len(goals)} workloads agree with plain PyTorch."


def _peer_row(peer: Peer, found: Figures) -> tuple[list[str], str]:
    ratio = found["peer"] / found["jagforge"]
    cells = [
        cell(found, who) for cell in (_microseconds, _teraflops) for who in ("jagforge", "peer")
    ]
    verdict = _verdict(ratio >= peer.times, f"{peer.times:g} times") if peer.times else ""
    return [*cells, f"{ratio:.2f}"], verdict


def _side_by_side() -> int:
    if REHEARSAL:
        return 1
    memory = torch.cuda.get_device_properties(0).total_memory
    return max(min(toolchain.jobs() // 2, int(memory) // _PEER_BYTES), 1)


def _time_peers(table: _Table, wave: Sequence[tuple[Worker, Goal, Peer]], seconds: float) -> None:
    """All compile at once. Then each is timed while the others wait."""
    deadline, failed = _within(_LONGEST_COMPILE, spare=len(wave) * (seconds + 0.3)), {}
    for worker, goal, peer in wave:
        worker.begin(partial(peer_times, goal.name, goal.peers.index(peer), seconds), deadline)
    for worker, _, _ in wave:
        try:
            worker.result(deadline)
        except Failure as failure:
            failed[worker] = failure
    for worker, goal, peer in wave:
        try:
            if worker in failed:
                raise failed[worker]
            table.add([goal.name, peer.name], *_peer_row(peer, worker.step(_within(_LONGEST_STEP))))
        except Failure as failure:
            table.failures.append(failure)
            table.blank([goal.name, peer.name], str(failure))
        worker.end(_within(_LONGEST_STEP))


def peer_table(goals: Sequence[Goal], seconds: float) -> str:
    """Those that compile come last. Among each kind, the products come first."""
    pairs = [(goal, peer) for goal in goals for peer in goal.peers]
    pairs.sort(key=lambda pair: (pair[1].compiles, not pair[0].flops))
    labels = {"Workload": [goal.name for goal, _ in pairs], "Peer": [p.name for _, p in pairs]}
    numbers = ["jagforge µs", "Peer µs", "jagforge TFLOP/s", "Peer TFLOP/s", "Times peer"]
    table = _Table(labels, numbers, "Target, or why it is blank")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # or each would start a pool
    with _workers(_side_by_side()) as workers:
        for first in range(0, len(pairs), len(workers)):
            wave = zip(workers, pairs[first:], strict=False)
            _time_peers(table, [(worker, *pair) for worker, pair in wave], seconds)
    table.close()
    return f"{len(pairs) - len(table.failures)} of {len(pairs)} peers agree, and were timed."


def kernel_table(goals: Sequence[Goal], _seconds: float) -> str:
    """The profiler slows later launches in its process, so no other table shares that."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler writes between the rows
    table = _Table({"Workload": [goal.name for goal in goals]}, ["µs a call", "Launches"], "Kernel")
    with _workers(1) as (worker,):
        for goal in goals:
            deadline = _within(_LONGEST_STEP)
            worker.begin(partial(kernel_times, goal.name), deadline)
            try:
                for n, (microseconds, launches, kernel) in enumerate(worker.result(deadline)):
                    cells = [f"{microseconds:.1f}", f"{launches:g}"]
                    table.add(["" if n else goal.name], cells, kernel)
            except Failure as failure:
                table.failures.append(failure)
                table.blank([goal.name], f"FAILED: {failure}")
            worker.end(_within(_LONGEST_STEP))
    _require_all(table, goals)
    return f"All {len(goals)} workloads were profiled."


_TABLES = {"gpu": own_table, "gpu-peers": peer_table, "gpu-kernels": kernel_table}


def run(table: str, goals: Sequence[Goal], seconds: float) -> str:
    if not REHEARSAL and not torch.cuda.is_available():
        raise UserError("this table needs a GPU, and a torch that is built for CUDA")
    return _TABLES[table](goals, seconds)
