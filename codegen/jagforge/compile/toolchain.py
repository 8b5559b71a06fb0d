"""Finds the compilers, and tells them apart without running them."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import torch

from ..diagnostics import UserError

OLDEST_TORCH = (2, 11)
ABI_TARGET = "0x020b000000000000"  # 2.11: one binary serves that version and all later ones
DEFAULT_ARCHITECTURES = "8.0;9.0+PTX"


class BuildError(UserError, RuntimeError):
    """The ops cannot be compiled or loaded. The message says what to do."""


def require_torch() -> None:
    version = tuple(int(part) for part in re.findall(r"\d+", torch.__version__)[:2])
    if version < OLDEST_TORCH:
        oldest = ".".join(map(str, OLDEST_TORCH))
        raise BuildError(f"jagforge needs torch {oldest} or later, but this is {torch.__version__}")


def torch_has_cuda() -> bool:
    return torch.version.cuda is not None


def jobs() -> int:
    chosen = os.environ.get("MAX_JOBS", "")
    return int(chosen) if chosen.isdigit() and int(chosen) else len(os.sched_getaffinity(0))


def search_path() -> str:
    """PATH, and then this environment's scripts: it has ninja even if it was never activated."""
    return os.pathsep.join([os.environ.get("PATH", os.defpath), sysconfig.get_path("scripts")])


def host_compiler() -> list[str]:
    command = (os.environ.get("CXX") or "c++").split()
    if not (found := shutil.which(command[0])):
        raise BuildError(
            f"the C++ compiler '{command[0]}' was not found; "
            "install g++ (for example, 'apt-get install g++') or set CXX to a compiler"
        )
    return [found, *command[1:]]


def nvcc() -> Path | None:
    """CUDA_HOME's nvcc if that is set, and otherwise the one on PATH or in the usual place."""
    if home := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        found = shutil.which("nvcc", path=f"{home}/bin")
    else:
        found = shutil.which("nvcc") or shutil.which("nvcc", path="/usr/local/cuda/bin")
    return Path(found) if found else None


def cuda_home(compiler: Path) -> Path:
    """Asks nvcc itself, because the one on PATH may be a wrapper script."""
    command = [str(compiler), "--dryrun", "-E", "-x", "cu", os.devnull]
    output = subprocess.run(command, capture_output=True, text=True, check=False).stderr
    top = re.search(r"^#\$ TOP=(.+)$", output, re.MULTILINE)
    return Path(top[1]).resolve() if top else compiler.resolve().parents[1]


def architectures() -> str:
    """TORCH_CUDA_ARCH_LIST, else the GPUs that are present, else the common ones."""
    if listed := os.environ.get("TORCH_CUDA_ARCH_LIST"):
        return listed
    # nvidia-smi leaves CUDA uninitialised in this process, which may yet fork.
    if torch.cuda.device_count() and shutil.which("nvidia-smi"):
        command = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
        output = subprocess.run(command, capture_output=True, text=True, check=False).stdout
        if present := sorted(set(re.findall(r"^\d+\.\d+$", output, re.MULTILINE))):
            return ";".join(present)
    return DEFAULT_ARCHITECTURES


def fingerprint(command: list[str]) -> str:
    """Changes whenever a program in `command` is replaced."""
    programs = (Path(found).resolve() for word in command if (found := shutil.which(word)))
    stamps = (f"{path}:{path.stat().st_size}:{path.stat().st_mtime_ns}" for path in programs)
    return " ".join([*command, *stamps])
