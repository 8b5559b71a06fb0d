"""The long run: valid and broken calls of every op under the sanitizers, on both back ends."""

from __future__ import annotations

import argparse
import math
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from jagforge.check import read_spec

from . import SOURCE

_CALLS_PER_SEED = 9  # one valid and eight broken
_SHARES = {"cuda-emulated": 0.05, "cpu": 0.95}  # the emulator is far slower
_SEEDS_PER_RUN = 200


def _one(backend: str, first: int, seeds: int) -> int | None:
    """The number of calls that it made, or None if it failed."""
    options = f"--sanitize --quick --backends {backend} --seed {first} --calls {seeds}".split()
    command = [sys.executable, "-m", "jagforge", "test", str(SOURCE), *options]
    done = subprocess.run(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    calls = sum(int(n.replace(",", "")) for n in re.findall(r"ok, ([\d,]+) calls", done.stdout))
    failures = re.sub(r".*: ok, .*\n|  \[.*\n", "", done.stdout)
    outcome = f"FAILED\n{failures}" if done.returncode else f"{calls:,} calls passed"
    print(f"{backend}, seeds {first} to {first + seeds - 1}: {outcome}", flush=True)
    return None if done.returncode else calls


def run(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python build.py fuzz", description=__doc__)
    parser.add_argument("--calls", type=int, default=1_000_000, help="at least so many")
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    options = parser.parse_args(arguments)
    runs, first = [], options.seed
    for backend, share in _SHARES.items():
        seeds = math.ceil(options.calls * share / _CALLS_PER_SEED / len(read_spec(SOURCE).ops))
        runs += [
            (backend, first + at, min(_SEEDS_PER_RUN, seeds - at))
            for at in range(0, seeds, _SEEDS_PER_RUN)
        ]
        first += seeds
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        counts = list(pool.map(lambda run: _one(*run), runs))
    print(f"{sum(filter(None, counts)):,} calls passed; {counts.count(None)} runs failed")
    return int(None in counts)
