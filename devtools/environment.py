"""Finds an interpreter that has what a command needs. Only the standard library is used here."""

from __future__ import annotations

import os
import re
import shutil
import site
import subprocess
import sys
import sysconfig
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from . import ROOT

VENV = ROOT / ".venv"

TORCH = "torch==2.13.0"
_BUILD = (TORCH, "jinja2", "pyyaml", "ninja", "setuptools")
RUN = (*_BUILD, "numpy")
GPU = (*_BUILD, "pytest")  # the least, as a machine with a GPU may reach no package index
TEST = (*RUN, "pytest", "pytest-xdist", "jsonschema", "tensor-layouts==0.3.2")
LINT = (
    *RUN,
    "ruff==0.17.8",
    "mypy==2.5.0",
    "import-linter==2.18",
    "nvidia-cuda-cuobjdump==13.5.76",
    "nvidia-cuda-nvdisasm==13.5.76",
    "types-pyyaml",
    "matplotlib",
    "pytest",
)

# The peer's binary fits only the torch above. TorchRec's own requirements would bring a CUDA build.
PEER = (
    *("fbgemm-gpu-cpu==1.8.0", "torchrec==1.8.0", "tensordict==0.15.7", "pyvers==0.2.3"),
    *("cloudpickle==3.1.3", "pyre-extensions==0.0.32", "typing-inspect==0.9.0"),
    "mypy-extensions==1.2.0",
)


def _version(requirement: str) -> str | None:
    try:
        return metadata.version(requirement.partition("==")[0])
    except metadata.PackageNotFoundError:
        return None


def _has(requirement: str) -> bool:
    version = _version(requirement)
    if requirement == TORCH:
        return [int(part) for part in re.findall(r"\d+", version or "0")[:2]] >= [2, 11]
    return version is not None or (requirement == "ninja" and shutil.which("ninja") is not None)


def _pip(*arguments: str) -> None:
    print(f"installing {' '.join(a for a in arguments if a[0] != '-')} into {VENV}", flush=True)
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    if subprocess.call([*command, *arguments]):
        sys.exit("pip failed; its message is above")


def _enter_venv() -> None:
    python, made = VENV / "bin" / "python", VENV / "made"
    if not (made.exists() and python.exists()):
        print(f"this interpreter lacks a dependency: creating {VENV}", flush=True)
        if subprocess.call([sys.executable, "-m", "venv", "--clear", str(VENV)]):
            sys.exit("cannot create a virtual environment; on Debian, install python3-venv")
        if _has(TORCH):  # keep the torch that is here, which may be the one for this GPU
            packages = sysconfig.get_path("purelib", "posix_prefix", {"base": str(VENV)})
            Path(packages, "outer.pth").write_text("\n".join(site.getsitepackages()) + "\n")
        made.touch()
    os.execv(python, [str(python), *sys.argv])


def provide(needed: Iterable[str], *, peer: bool = False) -> None:
    """Return if this interpreter has `needed`. Otherwise run the command again in `.venv`.

    Nothing is ever installed outside `.venv`. With `peer`, `PEER` is added there if it fits.
    """
    missing = [requirement for requirement in dict.fromkeys(needed) if not _has(requirement)]
    if Path(sys.prefix).resolve() != VENV.resolve():
        return _enter_venv() if missing else None
    if missing:
        _pip(*missing)
    fits = (_version(TORCH) or "").startswith(TORCH.partition("==")[2])
    if peer and fits and (absent := [item for item in PEER if not _has(item)]):
        _pip("--no-deps", *absent)
