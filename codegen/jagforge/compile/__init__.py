"""Compiles a generated package's libraries, or finds them in the cache."""

from __future__ import annotations

import atexit
import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

from . import cache, recipes, sanitizers, toolchain
from .toolchain import BuildError, MissingCompiler

__all__ = ["BuildError", "backend", "cache", "libraries", "load", "recipes", "replacing"]

replacing: set[Path] = set()  # the packages that may take the place of a loaded one
_DEFINED = "JAGFORGE_INTERNAL_DEFINED"  # read by is_defined in binding/call.cpp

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


def load(package: Path, defined: Sequence[str]) -> list[str]:
    """Load a package's libraries. `defined` names those of its ops that exist already."""
    if defined and package not in replacing:  # defining an op twice would abort the process
        raise BuildError(
            f"{package.name}: its op {defined[0]} is already defined in this process, by another "
            "package or an earlier import; give one of them another namespace"
        )
    paths = libraries(package)
    if defined:  # a library registers its kernels only the first time that its path is opened
        folder = Path(tempfile.mkdtemp(prefix="jagforge-"))
        atexit.register(_remove, folder, os.getpid())
        own = [path.name.startswith(package.name) for path in paths]
        paths = [Path(shutil.copy(p, folder)) if o else p for p, o in zip(paths, own, strict=True)]
        os.environ[_DEFINED] = f" {' '.join(defined)} "
    try:
        for path in paths:
            torch.ops.load_library(str(path))
    finally:
        os.environ.pop(_DEFINED, None)
    return [str(path) for path in paths]


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


def libraries(package: Path) -> list[Path]:
    """The libraries that serve the ops of `package` here, in the order of loading."""
    toolchain.require_torch()
    _setting("JAGFORGE_CPU_ISA")
    needed = "cuda" if backend() == "cuda-emulated" else "cpu"
    if not any(package.glob(f"csrc/{needed}/*")):
        raise BuildError(
            f"{package} was generated without the {needed} back end; generate it again"
        )
    if backend() == "cuda-emulated":
        emulator = cache.library(recipes.emulator())
        return [emulator, cache.library(recipes.emulated(package, emulator))]
    found = [cache.library(recipes.cpu(package))]
    if toolchain.torch_has_cuda() and any(package.glob("csrc/cuda/*")) and not sanitizers.active():
        try:
            found.append(_cuda_library(package))
        except BuildError as error:
            cache.say(f"{package.name}: its ops run on the CPU only: {error}")
    return found


def _cuda_library(package: Path) -> Path:
    try:
        return cache.library(recipes.cuda(package))
    except MissingCompiler:  # the cache may have been filled on a machine with no GPU
        return cache.library(recipes.cuda(package, toolchain.DEFAULT_ARCHITECTURES))
