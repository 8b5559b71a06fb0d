"""Measures memory as Linux sees it, which includes the scratch that kernels take from malloc."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from pathlib import Path

_LIBC = ctypes.CDLL(None)
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # of glibc's mallopt


def _status(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(1024 * int(line.split()[1]) for line in lines if line.startswith(field))


def peak_of(work: Callable[[], None]) -> int:
    """By how many bytes the process grows at most while `work` runs."""
    _LIBC.mallopt(_MMAP_THRESHOLD, 64 * 1024)  # a tensor's pages then go back when it is freed
    _LIBC.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _status("VmRSS")
    work()
    return _status("VmHWM") - before


def keep_what_is_freed() -> None:
    """Otherwise each large tensor is mapped afresh, and page faults slow the padded model most."""
    _LIBC.mallopt(_MMAP_MAX, 0)
    _LIBC.mallopt(_TRIM_THRESHOLD, -1)
