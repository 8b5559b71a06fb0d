"""Runs the tests on the emulator, and lists what they never reach in the CUDA sources."""

from __future__ import annotations

import json
import os
import shlex
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jagforge.compile import toolchain
from jagforge.paths import TEMPLATES, cache_root

from . import ROOT

# Atomic counters, as the emulator would take a plain one for a kernel's access to host memory.
_FLAGS = ("--coverage", "-fprofile-update=atomic", r"-fprofile-filter-files=src/cuda/")
_TESTS = ("-m", "(kernels or cuda or emulated) and not slow")

Place = tuple[str, int]


def _lines(cache: Path) -> Iterator[tuple[Place, dict[str, Any]]]:
    """Once for each function, or instance of a template, that has the line."""
    for counts in cache.glob("work/*/*.gcda"):
        report = subprocess.check_output(["gcov", "-btj", counts], stderr=subprocess.DEVNULL)
        for file in json.loads(report)["files"]:
            name = file["file"].removeprefix("src/").removesuffix(".h")
            if name.startswith("cuda/") and (TEMPLATES / name).is_file():
                yield from (((name, line["line_number"]), line) for line in file["lines"])


def report(cache: Path) -> str:
    """A branch counts as taken if any instance of its template takes it."""
    runs, taken = Counter[Place](), Counter[tuple[Place, int, int]]()
    for place, line in _lines(cache):
        runs[place] += line["count"]
        branches = [branch for branch in line["branches"] if not branch["throw"]]
        for number, branch in enumerate(branches):
            taken[place, len(branches), number] += branch["count"]
    forms = {(place, size) for place, size, _ in taken}
    whole = {place for place, size in forms if all(taken[place, size, n] for n in range(size))}
    branching = {place for place, _ in forms}
    holes = dict.fromkeys(branching - whole, "a branch is never taken")
    holes |= {place: "never runs" for place, count in runs.items() if not count}
    listed = []
    for (name, number), what in sorted(holes.items()):
        text = (TEMPLATES / name).read_text().splitlines()[number - 1].strip()
        listed.append(f"{name}:{number}: {what}: {text}")
    ran = f"{sum(map(bool, runs.values()))} of {len(runs)} lines ran"
    return "\n".join([*listed, f"{ran}; {len(whole)} of {len(branching)} took all their branches"])


def run(arguments: list[str]) -> int:
    cache = cache_root() / "coverage"
    for stale in cache.glob("work/*/*.gcda"):
        stale.unlink()
    settings = {
        "JAGFORGE_BACKEND": "cuda-emulated",
        "JAGFORGE_CACHE": str(cache),
        "CXX": shlex.join([*toolchain.host_compiler(), *_FLAGS]),
    }
    command = [sys.executable, "-m", "pytest", "-q", *_TESTS, *arguments]
    status = subprocess.call(command, cwd=ROOT, env=os.environ | settings)
    print(report(cache))
    return status
