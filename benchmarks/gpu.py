"""The GPU's tables: each workload as a call, as the replay of a graph, and kernel by kernel.

Rows are printed as they come. They are measured in a process that is replaced after a failure,
since a bad access leaves a CUDA context unusable.
"""

from __future__ import annotations

import importlib.util
import multiprocessing
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

import jagforge_ops
from jagforge.compile import backend
from jagforge.diagnostics import UserError
from jagforge.testing.compare import moved
from jagforge.timing import compare, copy_of, cuda_events, race, wall_clock

from .gpu_goals import Goal, goals, row_goals
from .rows import agree
from .workloads import Call

REHEARSAL = backend() == "cuda-emulated"
DEVICE = "cpu" if REHEARSAL else "cuda"
GOALS = {goal.name: goal for goal in goals(shrink=2000 if REHEARSAL else 1)}
ROW_GOALS = {goal.name: goal for goal in row_goals(REHEARSAL)}

_CONTENDERS = ("jagforge", "replay", "PyTorch", "compiled", "FBGEMM", "copy")
_PROFILED_CALLS = 1 if REHEARSAL else 10

Rows = list[list[str]]


class CpuOps:
    """The CPU kernels, for arguments that are on the device. Gradients flow through them too."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        op = getattr(torch.ops.jagforge, name)
        return lambda *args, **named: moved(op(*moved(args, "cpu"), **moved(named, "cpu")), DEVICE)


@contextmanager
def _workload(goal: Goal) -> Iterator[Call]:
    """Everything runs on one stream that can be captured, as a backward pass returns to the
    stream on which its leaves were first used."""
    with nullcontext() if REHEARSAL else torch.cuda.stream(torch.cuda.Stream()):
        torch.manual_seed(0)
        with torch.device(DEVICE):
            call = goal.make()
        yield call
        jagforge_ops.check_errors()
    torch.cuda.empty_cache()


def _replay_of(run: Callable[[], Any]) -> Callable[[], Any] | None:
    """None for a call that waits for the device, and so cannot be captured."""
    graph = torch.cuda.CUDAGraph()
    try:
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            results = run()
    except RuntimeError as error:
        if "cannot be captured in a CUDA graph" in str(error):
            return None
        raise

    def replay() -> Any:
        graph.replay()
        return results

    return replay


def _has_fbgemm() -> bool:
    if REHEARSAL or not importlib.util.find_spec("fbgemm_gpu"):
        return False
    importlib.import_module("fbgemm_gpu")
    return torch._C._dispatch_has_kernel_for_dispatch_key("fbgemm::invert_permute", "CUDA")


def call_times(goal: Goal, seconds: float) -> Rows:
    with _workload(goal) as call:
        expected = call.run(CpuOps())
        contenders: dict[str, Callable[[], Any]] = {}

        def enter(who: str, run: Callable[[], Any] | None) -> None:
            if run:
                found = run()
                jagforge_ops.check_errors()
                if goal.traffic:
                    agree(f"{goal.name}: {who} and the CPU op", found, expected)
                else:
                    compare(goal.name, {"the CPU op": expected, who: found}, sums=goal.sums)
                contenders[who] = run

        enter("jagforge", partial(call.run, torch.ops.jagforge))
        enter("replay", None if REHEARSAL else _replay_of(contenders["jagforge"]))
        enter("PyTorch", call.plain)
        enter("compiled", call.compiled)
        if goal.traffic:  # a copy reads and writes each of its bytes
            contenders["copy"] = copy_of(torch.empty(goal.traffic // 8, device=DEVICE))
        else:
            enter("FBGEMM", partial(call.run, torch.ops.fbgemm) if _has_fbgemm() else None)
            contenders["copy"] = copy_of(expected)
        times = race(contenders, seconds, wall_clock if REHEARSAL else cuda_events)
    cells = (f"{times[who] * 1e6:.1f}" if who in times else "" for who in _CONTENDERS)
    share = f"{times['copy'] / times['jagforge']:.0%}"
    return [[*cells, share, f"{'met' if goal.is_met(times) else 'missed'}: {goal}"]]


def _short_name(kernel: str) -> str:
    return re.sub(r"^void |(\w+|\(anonymous namespace\))::", "", kernel).partition("(")[0][:60]


def kernel_times(goal: Goal) -> Rows:
    """A rehearsal has no kernels to show, and lists the host's ops in their place."""
    activity = ProfilerActivity.CPU if REHEARSAL else ProfilerActivity.CUDA
    with _workload(goal) as call:
        call.run(torch.ops.jagforge)
        jagforge_ops.check_errors()
        with profile(activities=[activity], acc_events=True) as profiler:
            for _ in range(_PROFILED_CALLS):
                call.run(torch.ops.jagforge)
            jagforge_ops.check_errors()
    found = [
        (event.cpu_time_total if REHEARSAL else event.device_time_total, event.count, event.key)
        for event in profiler.key_averages()
        if ("jagforge::" in event.key if REHEARSAL else event.device_type == DeviceType.CUDA)
    ]
    if not found:
        raise RuntimeError("torch's profiler has recorded no kernel")
    return [
        [f"{total / _PROFILED_CALLS:.1f}", f"{count / _PROFILED_CALLS:g}", _short_name(kernel)]
        for total, count, kernel in sorted(found, reverse=True)
    ]


def _measure(measure: Callable[[Goal], Rows], name: str) -> Rows:
    return measure((GOALS | ROW_GOALS)[name])


def print_table(
    names: Sequence[str], headings: Sequence[str], measure: Callable[[Goal], Rows]
) -> list[str]:
    """Returns the names of the workloads that failed. All columns but the last hold numbers."""
    widths = [max(len(heading), 8) for heading in headings[:-1]]
    first = max(map(len, ["Workload", *names]))

    def show(name: str, cells: Sequence[str]) -> None:
        numbers = map(str.rjust, cells, widths)
        print(f"| {' | '.join([name.ljust(first), *numbers, cells[-1]])} |", flush=True)

    print()
    show("Workload", headings)
    show("-" * first, [*("-" * (width - 1) + ":" for width in widths), "---"])
    failed, traces, waiting = [], [], list(names)
    while waiting:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
            try:
                while waiting:
                    name = waiting.pop(0)
                    for index, row in enumerate(worker.submit(_measure, measure, name).result()):
                        show("" if index else name, row)
            except Exception as error:
                words = str(error).partition("\n")[0][:200]
                show(name, [*[""] * len(widths), f"FAILED: {type(error).__name__}: {words}"])
                failed.append(name)
                traces.append(str(error.__cause__ or traceback.format_exc()))
    for trace in traces[:2]:
        print(f"\n```{trace}\n```", file=sys.stderr)
    return failed


def run(names: Sequence[str], seconds: float) -> str:
    """The profiler slows later launches in its process, so the kernels' table comes second."""
    if not REHEARSAL and not torch.cuda.is_available():
        raise UserError("this table needs a GPU, and a torch that is built for CUDA")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler writes between the rows
    headings = [*(f"{who} µs" for who in _CONTENDERS), "Of copy speed", "Target"]
    failed = print_table(names, headings, partial(call_times, seconds=0 if REHEARSAL else seconds))
    sound = [name for name in names if name not in failed]
    failed += print_table(sound, ["µs a call", "Launches", "Kernel"], kernel_times)
    if failed:
        raise UserError(f"\n{len(failed)} of {len(names)} workloads failed")
    return f"All {len(names)} workloads agree with the CPU op."
