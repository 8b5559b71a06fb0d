"""Compiles the CUDA kernels with nvcc alone, as a check, and reads what each needs of the chip.

This works with any torch and with no GPU.
"""

from __future__ import annotations

import re
import shutil
import subprocess
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from . import cache, recipes, toolchain
from .toolchain import BuildError

_UNITS = 12  # that the ops are shared among; nvcc takes seconds to start on each
_ENTRY = re.compile(
    r"Compiling entry function '(?P<name>\w+)' for 'sm_(?P<arch>\w+)'.*?"
    r"(?P<stack>\d+) bytes stack frame, (?P<spills>\d+) bytes spill stores.*?"
    r"Used (?P<registers>\d+) registers(?P<rest>[^\n]*)",
    re.DOTALL,
)


@dataclass(frozen=True)
class Kernel:
    file: str
    name: str
    architecture: str
    registers: int
    shared_bytes: int
    stack_bytes: int
    spilled_bytes: int
    symbol: str
    compiled: Path  # an object file that has it: see machine_code.py


def check_kernels(package: Path, architectures: Sequence[str]) -> list[Kernel]:
    """Compile for architectures such as '90'. A file is compiled for each only once."""
    nvcc = toolchain.require_nvcc()
    files = recipes.joined(
        recipes.kernel_files(package, "cuda"),
        lambda source: f"csrc/cuda/op-ops_{zlib.crc32(source.encode()) % _UNITS}.cu",
    )
    flags = [flag for flag in recipes.NVCC_FLAGS if flag != "-O3"]  # it is for the host's code
    command = [str(nvcc), *flags, "-Werror=cross-execution-space-call", "-Xptxas=-v"]
    sources = [name for name in files if name.endswith(".cu")]
    with tempfile.TemporaryDirectory(prefix="jagforge-") as work:
        cache.write_files(Path(work), files)

        def compile_one(source: str, architecture: str, key: str) -> list[Kernel]:
            log = cache.root() / "nvcc" / f"{key}-{architecture}.log"
            compiled, host_passed = log.with_suffix(".o"), log.with_name(f"{key}.host")
            if not (log.is_file() and compiled.is_file()):
                cache.say(f"  nvcc {Path(source).name} for sm_{architecture}")
                target = f"-gencode=arch=compute_{architecture},code=sm_{architecture}"
                # The host's code is the same for each architecture, and a quarter of the time.
                output = "-cubin" if host_passed.is_file() else "-c"
                arguments = [*command, target, "-I.", output, source, "-o", f"{source}.o"]
                done = subprocess.run(
                    arguments, cwd=work, capture_output=True, text=True, check=False
                )
                if done.returncode:
                    raise BuildError(f"nvcc cannot compile {source}:\n{done.stderr}")
                cache.write_whole(compiled, Path(work, f"{source}.o").read_bytes())
                cache.write_whole(log, done.stderr.encode())
                host_passed.touch()
            found = _kernels(source, log.read_text(), compiled)
            return [kernel for kernel in found if kernel.architecture == architecture]

        def compile_all(source: str) -> list[Kernel]:
            inputs = recipes.inputs(source, files)
            key = cache.digest(toolchain.fingerprint(command).encode(), *inputs)
            return [kernel for arch in architectures for kernel in compile_one(source, arch, key)]

        with ThreadPoolExecutor(toolchain.jobs()) as pool:
            return [kernel for found in pool.map(compile_all, sources) for kernel in found]


def _kernels(source: str, log: str, compiled: Path) -> Iterator[Kernel]:
    entries = list(_ENTRY.finditer(log))
    names = [entry["name"] for entry in entries]
    if names and (demangler := shutil.which("c++filt")):
        names = subprocess.check_output([demangler, "-p", *names], text=True).splitlines()
    for entry, name in zip(entries, names, strict=True):
        shared = re.search(r"(\d+) bytes smem", entry["rest"])
        yield Kernel(
            Path(source).stem.removeprefix("op-"),
            re.sub(r"(\w+|\(anonymous namespace\))::", "", name),
            entry["arch"],
            int(entry["registers"]),
            int(shared[1]) if shared else 0,
            int(entry["stack"]),
            int(entry["spills"]),
            entry["name"],
            compiled,
        )
