"""Compiles a generated package's libraries, or finds them in the cache."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from . import cache, recipes, toolchain
from .toolchain import BuildError

__all__ = ["BuildError", "backend", "libraries"]

_CHOICES = {
    "JAGFORGE_BACKEND": ("native", "cuda-emulated"),
    "JAGFORGE_CPU_ISA": ("avx512", "avx2", "portable"),
}


def _setting(variable: str) -> str:
    value = os.environ.get(variable) or _CHOICES[variable][0]
    if value not in _CHOICES[variable]:
        choices = ", ".join(_CHOICES[variable])
        raise BuildError(f"{variable} is '{value}', but must be unset or one of: {choices}")
    return value


def backend() -> str:
    return _setting("JAGFORGE_BACKEND")


def libraries(package: Path) -> list[Path]:
    """The libraries that serve the ops of `package` here, in the order of loading."""
    toolchain.require_torch()
    _setting("JAGFORGE_CPU_ISA")
    if backend() == "cuda-emulated":
        emulator = cache.library(recipes.emulator())
        return [emulator, cache.library(recipes.emulated(package, emulator))]
    found = [cache.library(recipes.cpu(package))]
    if toolchain.torch_has_cuda():
        if toolchain.nvcc():
            found.append(cache.library(recipes.cuda(package)))
        else:
            print(
                f"{package.name}: no nvcc was found, so its ops run on the CPU only",
                file=sys.stderr,
            )
    return found
