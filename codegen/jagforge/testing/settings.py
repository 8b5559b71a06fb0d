"""How a process that runs trials is set up. This does not import torch."""

from __future__ import annotations

import gc
from dataclasses import dataclass

ENVIRONMENT = {
    "JAGFORGE_CPU_GRAIN": "1",  # so that small calls are split over threads too
    "OMP_WAIT_POLICY": "passive",  # there may be more of those than cores
    "OPENBLAS_NUM_THREADS": "1",  # NumPy's would spin, and nothing uses them
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # so that a fork can still use the GPU that is found
}


@dataclass(frozen=True)
class Effort:
    seed: int
    calls: int
    quick: bool = False  # only the examples and the random calls
    verbose: bool = False  # name the checks that no broken call has met
    all_targets: bool = False  # also compile the vector code that this processor does not run


def collect_garbage_rarely() -> None:
    """At its usual settings, the collector takes a fifth of the time, mostly on torch's objects."""
    gc.set_threshold(200_000, 50, 100)
