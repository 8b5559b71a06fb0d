"""The CUDA emulator's controls and counts, for a process with JAGFORGE_BACKEND=cuda-emulated."""

from __future__ import annotations

import ctypes
import os
import re
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache

from . import compile as build

_SETTINGS = [
    *("seed", "small_device", "defer_errors", "lagging", "capturing", "old_driver", "old_device"),
    "failing_call",
]
_COUNTERS = ["launches", "waits", "device_switches"]


class Controls(ctypes.Structure):
    """`launches`, `waits` and `device_switches` count what the ops have asked of the device."""

    _fields_ = [(name, ctypes.c_uint64) for name in (*_SETTINGS, "stopped", "counting", *_COUNTERS)]


class Traffic(ctypes.Structure):
    """In global memory. A request is one instruction of a warp, and a sector has 32 bytes."""

    _fields_ = [(name, ctypes.c_uint64) for name in ("lanes", "requests", "sectors")]

    @property
    def active_lanes(self) -> float:
        return float(self.lanes / max(self.requests, 1))

    @property
    def sectors_each(self) -> float:
        return float(self.sectors / max(self.requests, 1))


class Cost(ctypes.Structure):
    """Of one launch. Of a memset or of CUB's sort, only the `operations` on the stream are counted.

    `busiest` is the number of loads of the thread that has most. `multiplies` are a warp's `mma`
    instructions. Conflicts are the wavefronts that shared memory's banks add: to `ldmatrix`, to the
    writes of `cp.async`, and to plain loads and stores.
    """

    _fields_ = [
        *(
            (name, ctypes.c_uint64)
            for name in "kernel operations blocks parameter_bytes threads busiest".split()
        ),
        ("loads", Traffic),
        ("stores", Traffic),
        *(
            (name, ctypes.c_uint64)
            for name in "multiplies matrix_conflicts copy_conflicts shared_conflicts".split()
        ),
    ]

    @property
    def name(self) -> str:
        return ("memset", "CUB's sort")[int(self.kernel)] if self.kernel < 2 else _name(self.kernel)

    @property
    def imbalance(self) -> float:
        """The busiest thread's loads, as times the mean."""
        return float(self.busiest * self.threads / max(self.loads.lanes, 1))


@cache
def _name(address: int) -> str:
    found = (ctypes.c_size_t * 4)()  # a Dl_info, which starts with the library's path and address
    ctypes.CDLL(None).dladdr(ctypes.c_void_p(address), found)
    command = [
        "addr2line",
        "-Cfe",
        os.fsdecode(ctypes.string_at(found[0])),
        hex(address - found[1]),
    ]
    symbol = subprocess.check_output(command, text=True).replace("(anonymous namespace)", "")
    return str(re.findall(r"(\w+?)(?:_kernel)?[<(]", symbol)[0])


@cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(str(build.cache.library(build.recipes.emulator())))
    library.jagforge_emulator_controls.restype = ctypes.c_void_p
    library.jagforge_emulator_take_cost.restype = ctypes.c_bool
    return library


def _controls() -> Controls:
    return Controls.from_address(_library().jagforge_emulator_controls())


def costs(call: Callable[[], object]) -> list[Cost]:
    """What the call puts on the stream of an H100, in order."""
    found = []
    with settings(defer_errors=True) as controls:
        controls.counting = True
        try:
            call()
        finally:
            controls.counting = False
            while _library().jagforge_emulator_take_cost(ctypes.byref(cost := Cost())):
                found.append(cost)
    return found


@contextmanager
def settings(
    *,
    seed: int = 0,
    small_device: bool = False,
    defer_errors: bool = False,
    lagging: bool = False,
    capturing: bool = False,
    old_driver: bool = False,
    old_device: bool = False,
    failing_call: int = 0,
) -> Iterator[Controls]:
    """Run the block with these settings, and with the counters starting at 0.

    A device that a failed check has stopped in the block runs again after it.
    """
    controls = _controls()

    def assign(names: Sequence[str], values: Sequence[int]) -> None:
        for name, value in zip(names, values, strict=True):
            setattr(controls, name, value)

    before = [getattr(controls, name) for name in _SETTINGS]
    chosen = (seed, small_device, defer_errors, lagging, capturing, old_driver, old_device)
    assign(_SETTINGS, (*chosen, failing_call))
    assign(_COUNTERS, [0] * len(_COUNTERS))
    try:
        yield controls
    finally:
        assign(_SETTINGS, before)
        controls.stopped = False
