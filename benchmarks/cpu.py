"""The CPU tables."""

from __future__ import annotations

import ctypes
import importlib
import platform
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from jagforge.diagnostics import UserError
from jagforge.tables import table
from jagforge.timing import compare, copy_of, race, tensors_of, wall_clock

from .workloads import Workload


@dataclass(frozen=True)
class Row:
    workload: Workload
    seconds: dict[str, float]

    def speed_over(self, other: str) -> float:
        return self.seconds[other] / self.seconds["jagforge"]


def peer() -> Any:
    try:
        importlib.import_module("fbgemm_gpu")
    except ImportError:
        raise UserError(
            "this table needs FBGEMM: pip install torch==2.13.0 fbgemm-gpu-cpu==1.8.0"
        ) from None
    return torch.ops.fbgemm


def machine() -> str:
    import jagforge_ops  # not above, since that builds all the shipped ops

    isa = ctypes.CDLL(jagforge_ops.library_paths()[0]).jagforge_cpu_isa
    isa.restype = ctypes.c_char_p
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    name = model[1] if model else platform.machine()
    return f"{name}, {isa().decode()}, {torch.get_num_threads()} threads, torch {torch.__version__}"


def contenders(workload: Workload, *, baselines: bool) -> dict[str, Callable[[], Any]]:
    """The calls to time, whose results have been found to agree."""
    torch.manual_seed(0)
    call, ours, theirs = workload.make(), torch.ops.jagforge, peer()
    found = {"jagforge": lambda: call.run(ours), "FBGEMM": lambda: call.run(theirs)}
    if baselines and call.plain:
        found["PyTorch"] = call.plain
    results = {who: run() for who, run in found.items()}
    compare(workload.name, results, sums="train" in workload.name or "sum" in workload.name)
    if baselines:
        found["copy"] = copy_of(results["jagforge"])
    return found


def measure(workloads: Iterable[Workload], seconds: float, baselines: bool = True) -> Iterator[Row]:
    for workload in workloads:
        yield Row(workload, race(contenders(workload, baselines=baselines), seconds))


def speed_table(rows: list[Row], targets: bool) -> str:
    def cells(row: Row) -> list[str]:
        times = row.seconds
        target = row.workload.target if torch.get_num_threads() > 1 else row.workload.alone
        plain = "PyTorch" in times
        missed = " missed" * (target is not None and row.speed_over("FBGEMM") < target)
        return [
            row.workload.name,
            *(f"{times[who] * 1e3:.3f}" if who in times else "" for who in _COLUMNS),
            f"{row.speed_over('FBGEMM'):.2f}",
            *[f"{target:g}{missed}" if target else ""] * targets,
            f"{row.speed_over('PyTorch'):.2f}" if plain else "",
            f"{row.speed_over('copy'):.0%}",
        ]

    ratios = ["Times FBGEMM", *["Target"] * targets, "Times PyTorch", "Of copy speed"]
    return table(["Workload", *(f"{who} ms" for who in _COLUMNS), *ratios], map(cells, rows))


_COLUMNS = ("jagforge", "FBGEMM", "PyTorch", "copy")


def _serving_clock(call: Callable[[], Any], repeats: int) -> float:
    try:
        with torch.inference_mode():
            return wall_clock(call, repeats)
    except NotImplementedError:  # the peer's batch select cannot run in that mode
        return wall_clock(call, repeats)


def tiny_table(serving: list[Workload], training: list[Workload], seconds: float) -> str:
    def cells(row: Row) -> list[str]:
        times = (f"{row.seconds[who] * 1e6:.1f}" for who in _COLUMNS[:2])
        return [*times, f"{1 / row.speed_over('FBGEMM'):.2f}"]

    rows = []
    for workload in (*serving, *training):
        calls = contenders(workload, baselines=False)
        served = [""] * 3
        if workload in serving:
            served = cells(Row(workload, race(calls, seconds, _serving_clock)))
        rows.append([workload.name, *served, *cells(Row(workload, race(calls, seconds)))])
    headings = ["inference_mode: jagforge µs", "FBGEMM µs", "Cost ratio", "Otherwise: jagforge µs"]
    return table(["Call", *headings, *headings[1:3]], rows)


def growth_table(small: list[Workload], large: list[Workload], seconds: float) -> str:
    rows = []
    for one, ten in zip(measure(small, seconds), measure(large, seconds), strict=True):
        growth = (
            f"{ten.seconds[who] / one.seconds[who]:.1f}" for who in ("jagforge", "FBGEMM", "copy")
        )
        rows.append([one.workload.name, *growth, f"{ten.speed_over('FBGEMM'):.2f}"])
    return table(["Workload", "jagforge grows", "FBGEMM grows", "Copy grows", "Times FBGEMM"], rows)


def _status(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) << 10


def peak_memory(call: Callable[[], Any]) -> tuple[int, Any]:
    """The most bytes that become resident during a call, and its results."""
    libc = ctypes.CDLL(None)
    libc.mallopt(-3, 1 << 16)  # M_MMAP_THRESHOLD: freed blocks go straight back to the system
    libc.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _status("VmRSS")
    results = call()
    return _status("VmHWM") - before, results


def scratch_table(workloads: list[Workload]) -> str:
    """The peak of resident memory during a call, less its results."""

    def scratch(call: Callable[[], Any]) -> str:
        peak, results = peak_memory(call)
        returned = sum(tensor.nbytes for tensor in tensors_of(results))
        return f"{max(peak - returned, 0) / (1 << 20):.1f}"

    rows = [[w.name, *map(scratch, contenders(w, baselines=False).values())] for w in workloads]
    return table(["Workload", "jagforge MiB", "FBGEMM MiB"], rows)
