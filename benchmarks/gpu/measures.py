"""Compares and times one workload.

Each measure is a generator, so that its caller can keep what one step found if the next fails, and
can have other processes wait between steps.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.profiler import DeviceType, ProfilerActivity, profile
from torch.utils._pytree import tree_map_only

import jagforge_ops
from jagforge.timing import Contenders, copy_of, cuda_events, race, wall_clock

from ..row_workloads import Function
from . import embeddings, moves, products, rows
from .agreement import require_agreement
from .goal import DEVICE, REHEARSAL, Arguments, Goal, Mode, converted, tensors_in

GOALS = {goal.name: goal for own in (moves, rows, products, embeddings) for goal in own.GOALS}

_PROFILED_CALLS = 1 if REHEARSAL else 5

Call = Callable[[], Any]
Figures = dict[str, float]  # the seconds of each contender, and the workload's "flops"


def call_of(function: Function, arguments: Arguments, mode: Mode) -> Call:
    """The gradients that come in are the same for every function, and exact in every dtype."""
    if mode == "forward":
        return partial(function, *arguments)
    own = tree_map_only(
        Tensor, lambda x: x.detach().requires_grad_(x.is_floating_point()), arguments
    )
    leaves = [x for x in tensors_in(own) if x.requires_grad]

    def forward() -> list[Tensor]:
        return [x for x in tensors_in(function(*own)) if x.requires_grad]

    outputs, generator = forward(), torch.Generator(DEVICE).manual_seed(1)
    draw = partial(torch.randint, -64, 64, generator=generator, dtype=torch.int8, device=DEVICE)
    upstream = [draw(x.shape).to(x.dtype).div_(64) for x in outputs]
    if mode == "backward":
        return partial(torch.autograd.grad, outputs, leaves, upstream, retain_graph=True)

    def train() -> list[Tensor]:
        outputs = forward()
        return [*(x.detach() for x in outputs), *torch.autograd.grad(outputs, leaves, upstream)]

    return train


@contextmanager
def _workload(goal: Goal) -> Iterator[tuple[Arguments, Call]]:
    """Everything runs on one stream that can be captured, as a backward pass returns to the
    stream of its forward."""
    with nullcontext() if REHEARSAL else torch.cuda.stream(torch.cuda.Stream()):
        torch.manual_seed(0)
        with torch.device(DEVICE):
            arguments = goal.arguments()
        op = getattr(torch.ops.jagforge, goal.op) if isinstance(goal.op, str) else goal.op()
        yield arguments, call_of(op, arguments, goal.mode)


def _hold_to_plain(goal: Goal, arguments: Arguments, found: Any) -> None:
    jagforge_ops.check_errors()
    with torch.device(DEVICE):
        expected = call_of(goal.plain, converted(arguments, torch.float32), goal.mode)()
    require_agreement("jagforge and PyTorch", found, expected, exact=goal.exact)


def _figures(goal: Goal, arguments: Arguments, contenders: Contenders, seconds: float) -> Figures:
    if REHEARSAL:
        times = {who: wall_clock(call, 1) for who, call in contenders.items()}
    else:
        times = race(contenders, seconds, cuda_events, brief=True)
    jagforge_ops.check_errors()
    return times | ({"flops": goal.flops(*arguments)} if goal.flops else {})


def _replay_of(call: Call) -> Call | None:
    """None for a call that waits for the device, and so cannot be captured."""
    graph = torch.cuda.CUDAGraph()
    try:
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            results = call()
    except RuntimeError as error:
        if "cannot be captured in a CUDA graph" in str(error):
            return None
        raise

    def replay() -> Any:
        graph.replay()
        return results

    return replay


def own_times(name: str, seconds: float) -> Iterator[Figures]:
    """First the call beside a copy, and then its replay."""
    goal = GOALS[name]
    with _workload(goal) as (arguments, ours):
        found, contenders = ours(), {"jagforge": ours}
        _hold_to_plain(goal, arguments, found)
        if goal.traffic:  # a copy reads and writes each of its bytes
            half = goal.traffic(arguments, found) // 2
            contenders["copy"] = copy_of(torch.empty(half, dtype=torch.uint8, device=DEVICE))
        yield _figures(goal, arguments, contenders, seconds)
        if REHEARSAL or not (replay := _replay_of(ours)):
            yield {}
        else:
            require_agreement("the replay and the call", replay(), found, exact=goal.exact)
            yield _figures(goal, arguments, {"replay": replay}, seconds / 4)


def peer_times(name: str, which: int, seconds: float) -> Iterator[Figures]:
    """The first step compiles and compares, and finds nothing. The second times."""
    from torch._functorch import config

    goal, peer = GOALS[name], GOALS[name].peers[which]
    # A backward that is timed alone runs again and again, so it may not overwrite what was saved.
    with _workload(goal) as (arguments, ours), config.patch(donated_buffer=goal.mode != "backward"):
        with torch.device(DEVICE):
            function = peer.prepare(*arguments)
        theirs = call_of(function, arguments, goal.mode)
        same = call_of(peer.instead, arguments, goal.mode) if peer.instead else ours
        require_agreement("the peer and jagforge", theirs(), same(), exact=goal.exact)
        jagforge_ops.check_errors()
        torch.cuda.empty_cache()  # other processes share the device
        yield {}
        yield _figures(goal, arguments, {"jagforge": ours, "peer": theirs}, seconds)


def _short_name(kernel: str) -> str:
    return re.sub(r"^void |(\w+|\(anonymous namespace\))::", "", kernel).partition("(")[0][:60]


def kernel_times(name: str) -> Iterator[list[tuple[float, float, str]]]:
    """Each kernel's µs and launches in one call. A rehearsal lists the host's ops instead."""
    activity = ProfilerActivity.CPU if REHEARSAL else ProfilerActivity.CUDA
    with _workload(GOALS[name]) as (_, ours):
        ours()
        jagforge_ops.check_errors()
        with profile(activities=[activity], acc_events=True) as profiler:
            for _ in range(_PROFILED_CALLS):
                ours()
            jagforge_ops.check_errors()
    found = [
        (event.cpu_time_total if REHEARSAL else event.device_time_total, event.count, event.key)
        for event in profiler.key_averages()
        if (event.key.startswith("jagforge") if REHEARSAL else event.device_type == DeviceType.CUDA)
    ]
    if not found:
        raise RuntimeError("torch's profiler has recorded no kernel")
    yield [
        (total / _PROFILED_CALLS, count / _PROFILED_CALLS, _short_name(kernel))
        for total, count, kernel in sorted(found, reverse=True)
    ]
