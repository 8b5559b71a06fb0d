"""Compiles the CUDA kernels of the embedding tables, which are no part of the shipped package."""

from __future__ import annotations

import os

from jagforge.compile.kernel_report import Kernel, check_kernels
from jagforge.extension import cached_package
from jagforge.selection import only
from jagforge_tables import kernels

from .cover import ALL_OPS


def table_kernels(architecture: str) -> list[Kernel]:
    """All of them, or else the usual lookup and the optimizer that needs the most registers."""
    chosen = {kernels.LOOKUPS: ["pool"], kernels.OPTIMIZERS: ["lamb"]}
    whole = os.environ.get(ALL_OPS)
    specs = (only(kernels.spec_of(file), None if whole else ops) for file, ops in chosen.items())
    return [
        found for spec in specs for found in check_kernels(cached_package(spec), [architecture])
    ]
