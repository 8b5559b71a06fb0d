"""The tables of attention, of matmuls by bag and of recurrences. Each ratio is to the best peer.

Each op is built by itself, so a few rows can be timed without building all the shipped ops:

    python -m benchmarks.products silu/long bmm/short
"""

from __future__ import annotations

import argparse
import multiprocessing
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from devtools import ROOT
from jagforge.check import read_spec
from jagforge.extension import cached_package, import_package
from jagforge.selection import only
from jagforge.tables import table
from jagforge.timing import race, warm_allocator

from .cpu import peak_memory
from .product_workloads import PLAIN, PRODUCTS, SHAPES, ProductWorkload
from .row_workloads import Function
from .rows import OURS, Calls, agree, call_of
from .state_workloads import STATE, STATE_SHAPES

WORKLOADS = {one.name: one for one in (*PRODUCTS, *SHAPES, *PLAIN, *STATE, *STATE_SHAPES)}
MIB = 1 << 20


@cache
def built(file: str, op: str) -> Function:
    """In a namespace of its own, and for this processor only."""
    spec = replace(only(read_spec(ROOT / file), [op]), namespace=f"timed_{op}")
    import_package(cached_package(spec, any_processor=False))
    function: Function = getattr(getattr(torch.ops, spec.namespace), op)
    return function


def _arguments(workload: ProductWorkload) -> tuple[Any, ...]:
    torch.manual_seed(0)
    return workload.product.arguments(workload.batch)


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _calls(workload: ProductWorkload, arguments: Sequence[Any], train: bool) -> Calls:
    product = workload.product
    functions = {OURS: built(product.file, product.op), **product.peers}
    return {who: call_of(function, arguments, train) for who, function in functions.items()}


def compare(workload: ProductWorkload, train: bool) -> None:
    """Peers round 16-bit scores, so they judge in float32."""
    arguments = _arguments(workload)
    found = [*filter(_is_float, _calls(workload, arguments, train)[OURS]())]
    widened = [x.float() if _is_float(x) else x for x in arguments]
    judge = workload.product.judge
    for who, function in ({"its judge": judge} if judge else workload.product.peers).items():
        expected = [*filter(_is_float, call_of(function, widened, train)())]
        agree(f"{workload.name}: {OURS} and {who}", found, expected)


def _speed_cells(workload: ProductWorkload, train: bool, seconds: float) -> list[str]:
    compare(workload, train)
    times = race(_calls(workload, _arguments(workload), train), seconds, brief=True)
    ours = times.pop(OURS)
    best = min(times, key=lambda who: times[who])
    ratio, target = times[best] / ours, workload.train if train else workload.forward
    goal = "" if target is None else f"{target:g}"
    if target is not None and ratio < target:
        goal += " missed"
    return [f"{ours * 1e3:.2f}", best, f"{times[best] * 1e3:.2f}", f"{ratio:.2f}", goal]


def _memory_cells(name: str, threads: int) -> list[str]:
    """The peak of a train step, with its results and gradients but not its arguments.

    The limit is those, and half of what they and the arguments take together.
    """
    torch.set_num_threads(threads)
    arguments, peaks = _arguments(WORKLOADS[name]), {}
    for who, call in _calls(WORKLOADS[name], arguments, train=True).items():
        peak_memory(call)  # the first call also makes the upstream gradient
        peaks[who], results = peak_memory(call)
    ours, returned = peaks.pop(OURS), sum(x.nbytes for x in results)
    limit = returned + (returned + sum(x.nbytes for x in arguments if isinstance(x, Tensor))) / 2
    missed = " missed" if ours > limit else ""
    return [f"{ours / MIB:.0f}", f"{min(peaks.values()) / MIB:.0f}", f"{limit / MIB:.0f}{missed}"]


def product_table(
    workloads: Sequence[ProductWorkload],
    threads: Sequence[int],
    seconds: float,
    memory: bool = True,
) -> str:
    columns = ["Best peer", "Peer ms", "Times peer", "Target"]
    headings = ["Workload", "Threads", "Forward ms", *columns, "Train ms", *columns]
    cases, lines = [(workload, count) for count in threads for workload in workloads], []
    for workload, count in cases:
        torch.set_num_threads(count)
        forward, train = (_speed_cells(workload, train, seconds) for train in (False, True))
        lines.append([workload.name, str(count), *forward, *train])
    if memory:  # in another process, as a warm allocator would hide it
        headings += ["Train MiB", "Least of a peer", "Limit"]
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
            for line, (workload, count) in zip(lines, cases, strict=True):
                line += worker.submit(_memory_cells, workload.name, count).result()
    return table(headings, lines)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.products", epilog=f"Rows: {', '.join(WORKLOADS)}"
    )
    parser.add_argument("texts", nargs="+", metavar="TEXT", help="in a row's name")
    parser.add_argument("--threads", type=int, default=1, help="default: 1")
    parser.add_argument("--seconds", type=float, default=0.3, help="for each race (default: 0.3)")
    parser.add_argument("--memory", action="store_true", help="measure a train step's peak too")
    parser.add_argument("--build", action="store_true", help="only compile the rows' ops")
    options = parser.parse_args()
    chosen = [one for name, one in WORKLOADS.items() if any(t in name for t in options.texts)]
    if not chosen:
        parser.error(f"no row has such a name; choose from {', '.join(WORKLOADS)}")
    for workload in chosen:
        built(workload.product.file, workload.product.op)
    if not options.build:
        warm_allocator(512 * MIB)
        print(product_table(chosen, [options.threads], options.seconds, options.memory))


if __name__ == "__main__":
    main()
