"""Builds with AddressSanitizer and UBSan, for a process that has been started to run them."""

from __future__ import annotations

import os
import subprocess

from . import toolchain

VARIABLE = "JAGFORGE_SANITIZE"
FLAGS = (
    "-O0",  # no access is optimised away, and compiling takes far longer than the calls do
    "--param=asan-instrumentation-with-call-threshold=0",  # the same checks, compiled sooner
    "-g1",
    "-fsanitize=address,undefined",
    "-fno-sanitize-recover=all",
    "-DJF_SANITIZED",
)
LINK_FLAGS = ("-fsanitize=address,undefined",)


def active() -> bool:
    return os.environ.get(VARIABLE) == "1"


def _runtime(name: str) -> str:
    command = [*toolchain.host_compiler(), f"-print-file-name={name}"]
    path = subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()
    if not os.path.isabs(path):
        raise toolchain.BuildError(f"the compiler has no {name}; sanitizing needs g++ with libasan")
    return path


def environment() -> dict[str, str]:
    """Python was not built with the sanitizer, so that must be loaded first. The C++ library comes
    along, or the sanitizer would not find its exceptions."""
    return {
        VARIABLE: "1",
        "LD_PRELOAD": f"{_runtime('libasan.so')} {_runtime('libstdc++.so')}",
        # Fresh memory is filled with junk, so that a result that is left unwritten shows.
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1:max_malloc_fill_size=1048576:"
        "quarantine_size_mb=32:malloc_context_size=2:handle_segv=1",
    }
