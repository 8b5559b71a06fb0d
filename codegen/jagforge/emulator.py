"""The controls of the CUDA emulator, for a process with JAGFORGE_BACKEND=cuda-emulated."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from . import compile as build


class Controls(ctypes.Structure):
    """`launches` and `waits` count what the ops have asked of the device."""

    _fields_ = [
        (name, ctypes.c_uint64)
        for name in ("seed", "small_device", "defer_errors", "launches", "waits")
    ]


@cache
def _controls() -> Controls:
    library = ctypes.CDLL(str(build.cache.library(build.recipes.emulator())))
    library.jagforge_emulator_controls.restype = ctypes.c_void_p
    return Controls.from_address(library.jagforge_emulator_controls())


@contextmanager
def settings(
    *, seed: int = 0, small_device: bool = False, defer_errors: bool = False
) -> Iterator[Controls]:
    """Run the block with these settings, and with the counters starting at 0."""
    controls = _controls()
    before = (controls.seed, controls.small_device, controls.defer_errors)
    controls.seed, controls.small_device, controls.defer_errors = seed, small_device, defer_errors
    controls.launches = controls.waits = 0
    try:
        yield controls
    finally:
        controls.seed, controls.small_device, controls.defer_errors = before
