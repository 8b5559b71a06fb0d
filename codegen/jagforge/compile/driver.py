"""Asks the NVIDIA driver about the GPUs through NVML.

That starts no program, and leaves CUDA uninitialised in this process, which may yet fork.
"""

from __future__ import annotations

import ctypes
from dataclasses import dataclass
from functools import cache

LIBRARY = "libnvidia-ml.so.1"


@dataclass(frozen=True)
class Driver:
    cuda_major: int  # the newest CUDA that it runs
    capabilities: list[tuple[int, int]]  # of its GPUs, ascending and without repeats


@cache
def query() -> Driver | None:
    """None where there is no working driver. Each NVML function returns 0 on success."""
    try:
        nvml = ctypes.CDLL(LIBRARY)
    except OSError:
        return None
    version, count, major, minor = (ctypes.c_int() for _ in range(4))
    if nvml.nvmlInit_v2() or nvml.nvmlSystemGetCudaDriverVersion(ctypes.byref(version)):
        return None
    nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
    device, found = ctypes.c_void_p(), set()
    for index in range(count.value):
        # A container may be denied some of the GPUs that are counted.
        if not (
            nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(device))
            or nvml.nvmlDeviceGetCudaComputeCapability(
                device, ctypes.byref(major), ctypes.byref(minor)
            )
        ):
            found.add((major.value, minor.value))
    return Driver(version.value // 1000, sorted(found))
