"""The controls of the CUDA emulator, for a process with JAGFORGE_BACKEND=cuda-emulated."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache

from . import compile as build

_SETTINGS = "seed small_device defer_errors lagging capturing old_driver failing_call".split()
_COUNTERS = ["launches", "waits", "device_switches"]


class Controls(ctypes.Structure):
    """`launches`, `waits` and `device_switches` count what the ops have asked of the device."""

    _fields_ = [(name, ctypes.c_uint64) for name in _SETTINGS + _COUNTERS]


@cache
def _controls() -> Controls:
    library = ctypes.CDLL(str(build.cache.library(build.recipes.emulator())))
    library.jagforge_emulator_controls.restype = ctypes.c_void_p
    return Controls.from_address(library.jagforge_emulator_controls())


@contextmanager
def settings(
    *,
    seed: int = 0,
    small_device: bool = False,
    defer_errors: bool = False,
    lagging: bool = False,
    capturing: bool = False,
    old_driver: bool = False,
    failing_call: int = 0,
) -> Iterator[Controls]:
    """Run the block with these settings, and with the counters starting at 0."""
    controls = _controls()

    def assign(names: Sequence[str], values: Sequence[int]) -> None:
        for name, value in zip(names, values, strict=True):
            setattr(controls, name, value)

    before = [getattr(controls, name) for name in _SETTINGS]
    chosen = (seed, small_device, defer_errors, lagging, capturing, old_driver, failing_call)
    assign(_SETTINGS, chosen)
    assign(_COUNTERS, [0] * len(_COUNTERS))
    try:
        yield controls
    finally:
        assign(_SETTINGS, before)
