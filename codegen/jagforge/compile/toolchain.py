"""Finds the compilers, and tells them apart without running them."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

import torch

from ..diagnostics import UserError
from ..paths import TEMPLATES
from . import driver

OLDEST_TORCH = (2, 11)
ABI_TARGET = "0x020b000000000000"  # 2.11: one binary serves that version and all later ones
DEFAULT_ARCHITECTURES = "8.0;9.0+PTX"
_USUAL_FOLDER = "/usr/local/cuda/bin"
_FIRST_WHEELS = 13  # of CUDA with an nvcc; the earlier wheels of that name have only ptxas


class BuildError(UserError, RuntimeError):
    """The ops cannot be compiled or loaded. The message says what to do."""


class MissingCompiler(BuildError):
    """Nothing can be built here, but what the cache holds can still be loaded."""


def require_torch() -> None:
    version = tuple(int(part) for part in re.findall(r"\d+", torch.__version__)[:2])
    if version < OLDEST_TORCH:
        oldest = ".".join(map(str, OLDEST_TORCH))
        raise BuildError(f"jagforge needs torch {oldest} or later, but this is {torch.__version__}")


def torch_has_cuda() -> bool:
    return torch.version.cuda is not None


def _torch_cuda_major() -> int:
    return int((torch.version.cuda or "0").partition(".")[0])


def jobs() -> int:
    chosen = os.environ.get("MAX_JOBS", "")
    return int(chosen) if chosen.isdigit() and int(chosen) else len(os.sched_getaffinity(0))


def vector_target() -> str:
    """The instruction set that the kernels choose here, by the rule of templates/cpu/device.cpp."""
    features = set(Path("/proc/cpuinfo").read_text().split())
    allowed = os.environ.get("JAGFORGE_CPU_ISA")
    if allowed == "portable" or not {"avx2", "bmi2", "fma"} <= features:
        return "portable"
    if allowed == "avx2" or not {"avx512bw", "avx512dq", "avx512vl"} <= features:
        return "avx2"
    return "avx512"


def search_path() -> str:
    """PATH, and then this environment's scripts: it has ninja even if it was never activated."""
    return os.pathsep.join([os.environ.get("PATH", os.defpath), sysconfig.get_path("scripts")])


def host_compiler() -> list[str]:
    """CXX is a command, which may have a launcher and flags: `ccache g++ -m64`."""
    command = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    if not (found := shutil.which(command[0])):
        raise MissingCompiler(
            f"the C++ compiler '{command[0]}' was not found; "
            "install g++ (for example, 'apt-get install g++') or set CXX to a compiler"
        )
    return [os.path.abspath(found), *command[1:]]


def nvcc_host_compiler() -> str:
    """The compiler in CC, if any. nvcc takes one program, so a launcher is left out."""
    programs = [
        path for word in shlex.split(os.environ.get("CC", "")) if (path := shutil.which(word))
    ]
    return os.path.abspath(programs[-1]) if programs else ""


def _wheel_folders() -> list[str]:
    """Where the `cuda` extra has put nvcc for torch's CUDA.

    Other packages bring nvcc's wheel for its ptxas, and without the headers of CUB.
    """
    wheels = metadata.distributions(name="nvidia-cuda-cccl")
    return [str(wheel.locate_file(f"nvidia/cu{_torch_cuda_major()}/bin")) for wheel in wheels]


def nvcc() -> Path | None:
    """CUDA_HOME's if that is set; otherwise the extra's, or that on PATH or in the usual place."""
    if home := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        folders = [f"{home}/bin"]
    else:
        folders = [*_wheel_folders(), *os.get_exec_path(), _USUAL_FOLDER]
    found = shutil.which("nvcc", path=os.pathsep.join(folders))
    return Path(found).absolute() if found else None


def nvcc_advice() -> str:
    """How to get an nvcc that fits this torch."""
    major = _torch_cuda_major()
    toolkit = f"a toolkit for CUDA {major}" if major else "a CUDA toolkit"
    for variable in ("CUDA_HOME", "CUDA_PATH"):
        if home := os.environ.get(variable):
            return f"{variable} is {home}; unset it, or set it to {toolkit}"
    if not major:
        return f"install {toolkit}, or set CUDA_HOME to one"
    if major < _FIRST_WHEELS:
        return (
            f"install {toolkit}, or set CUDA_HOME to one; jagforge's [cuda] extra has an nvcc "
            f"only with a torch for CUDA {_FIRST_WHEELS} or later"
        )
    # No index has jagforge, so its name serves only where pip finds it installed.
    project = "jagforge" if any(metadata.distributions(name="jagforge")) else TEMPLATES.parent
    command = shlex.join([sys.executable, "-m", "pip", "install", f"{project}[cuda]"])
    return f"get one for CUDA {major} with: {command}"


def require_nvcc() -> Path:
    if found := nvcc():
        return found
    raise MissingCompiler(f"no nvcc was found; {nvcc_advice()}")


def version_warning(compiler: Path) -> str | None:
    """Compare nvcc's CUDA version with torch's, and raise if the driver cannot run its output.

    The library carries its own CUDA runtime, so only the driver can rule a version out.
    """
    command = [str(compiler), "--version"]
    output = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    if not (release := re.search(r"release (\d+)", output)):
        raise BuildError(f"'{compiler} --version' names no release; set CUDA_HOME to a toolkit")
    major, torch_major = int(release[1]), _torch_cuda_major()
    if major > torch_major and (installed := driver.query()) and installed.cuda_major < major:
        raise BuildError(
            f"{compiler} is for CUDA {major}, but the driver runs only CUDA "
            f"{installed.cuda_major}; {nvcc_advice()}"
        )
    if major != torch_major:
        versions = f"{compiler} is for CUDA {major}, but torch is for CUDA {torch_major}"
        return f"{versions}; {nvcc_advice()}"
    return None


def cuda_home(compiler: Path) -> Path:
    """Asks nvcc itself, because the one on PATH may be a wrapper script."""
    command = [str(compiler), "--dryrun", "-E", "-x", "cu", os.devnull]
    output = subprocess.run(command, capture_output=True, text=True, check=False).stderr
    top = re.search(r"^#\$ TOP=(.+)$", output, re.MULTILINE)
    return Path(top[1]).resolve() if top else compiler.resolve().parents[1]


def architectures(*, portable: bool = False) -> str:
    """TORCH_CUDA_ARCH_LIST, else the GPUs that are present, else the common ones.

    A `portable` list, for a wheel, has the common ones beside those that are present.
    """
    if (listed := os.environ.get("TORCH_CUDA_ARCH_LIST")) and listed != "native":
        return listed
    installed = driver.query()
    if not installed or not installed.capabilities:
        return DEFAULT_ARCHITECTURES
    present = [f"{major}.{minor}" for major, minor in installed.capabilities]
    if portable:
        others = (name for name in present if name not in DEFAULT_ARCHITECTURES)
        return ";".join([DEFAULT_ARCHITECTURES, *others])
    return ";".join(present) + "+PTX"


def fingerprint(command: list[str]) -> str:
    """Changes whenever a program in `command` is replaced."""
    programs = (Path(found).resolve() for word in command if (found := shutil.which(word)))
    stamps = (f"{path}:{path.stat().st_size}:{path.stat().st_mtime_ns}" for path in programs)
    return " ".join([*command, *stamps])
