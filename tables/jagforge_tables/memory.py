"""A lookup misses the processor's cache of pages for nearly every row, unless pages are huge."""

from __future__ import annotations

import ctypes
import mmap

from torch import Tensor

_HUGE_PAGE = 2 << 20


def prefer_huge_pages(tensor: Tensor) -> None:
    """Advice for the pages that have not been written yet. The system is free to ignore it."""
    if type(tensor.data) is Tensor and tensor.is_cpu and tensor.nbytes >= 2 * _HUGE_PAGE:
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        start, size = ctypes.c_void_p(tensor.data_ptr() + skipped), tensor.nbytes - skipped
        ctypes.CDLL(None).madvise(start, ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
