"""Draws random ops, and tries them on the interpreter and on both back ends, sanitized."""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from jagforge.compile import sanitizers
from jagforge.testing.settings import ENVIRONMENT

from .. import IMPORT_ROOTS
from .draw import file_text, has_state, op_name
from .outcome import INTERPRETER, MARK, Outcome, summary
from .products import FIRST_SEED

_BATCH = {INTERPRETER: 200, "cpu": 20, "cuda-emulated": 20}  # ops in a process


def _environment(backend: str, sanitize: bool) -> dict[str, str]:
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(IMPORT_ROOTS),
        "JAGFORGE_BACKEND": backend if backend == "cuda-emulated" else "native",
        **ENVIRONMENT,
        **(sanitizers.environment() if sanitize and backend != INTERPRETER else {}),
    }


def try_batch(seeds: Sequence[int], backend: str, sanitize: bool = True) -> Iterator[Outcome]:
    """If the process dies, the op that it was in fails, and a new one takes the others."""
    pending = list(seeds)
    while pending:
        request = json.dumps({"backend": backend, "seeds": [*seeds], "pending": pending})
        done = subprocess.run(
            [sys.executable, "-m", f"{__package__}.batch", request],
            env=_environment(backend, sanitize),
            capture_output=True,
            text=True,
            errors="replace",
            check=False,
        )
        begun = None
        for line in (line for line in done.stdout.splitlines() if line.startswith(MARK)):
            event = json.loads(line.removeprefix(MARK))
            begun = event if isinstance(event, int) else None
            if begun is None and event["seed"] in pending:
                pending.remove(event["seed"])
                yield Outcome(**event)
        for seed in list(pending) if begun is None else [begun]:
            pending.remove(seed)
            yield Outcome(seed, failure=f"exit status {done.returncode}\n{done.stderr[-5000:]}")


def account(outcome: Outcome, backend: str) -> str:
    name = op_name(outcome.seed)
    return (
        f"{name} {'FAILED' if outcome.failure else 'is refused'} on {backend}\n"
        f"{file_text(outcome.seed)}{outcome.failure or outcome.refusal}\n"
        f"to run it again: python build.py random --seed {outcome.seed} --ops 1 --on {backend}\n"
    )


def _seeds(first: int, count: int, only_products: bool) -> list[int]:
    """A run of any ops ends with a product for each twenty."""
    if first >= FIRST_SEED or only_products:
        first += FIRST_SEED if first < FIRST_SEED else 0
        return [*range(first, first + count)]
    products = range(FIRST_SEED + first // 20, FIRST_SEED + first // 20 + count // 20)
    return [*range(first, first + count), *products]


def run(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python build.py random", description=__doc__)
    parser.add_argument("--ops", type=int, default=2000, help="how many; each has its own seed")
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--products", action="store_true", help="only attention and matmuls")
    parser.add_argument("--state", action="store_true", help="of those, the ones with state")
    parser.add_argument("--on", nargs="+", choices=_BATCH, default=[*_BATCH], help="back ends")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--optimized", action="store_true", help="build as users do, unsanitized")
    parser.add_argument("--refusals", action="store_true", help="show the ops that are refused")
    options = parser.parse_args(arguments)
    seeds = _seeds(options.seed, options.ops, options.products)
    seeds = [seed for seed in seeds if has_state(seed) or not options.state]

    def try_and_report(backend: str, first: int) -> list[Outcome]:
        batch = seeds[first : first + _BATCH[backend]]
        found = list(try_batch(batch, backend, not options.optimized))
        shown = (o for o in found if o.failure or (o.refusal and options.refusals))
        title = f"{backend}, seeds {batch[0]} to {batch[-1]}: {summary(found)}"
        print("\n".join([*(account(outcome, backend) for outcome in shown), title]), flush=True)
        return found

    outcomes: dict[str, list[Outcome]] = {}
    with ThreadPoolExecutor(options.jobs) as pool:
        for backend in options.on:
            firsts = range(0, len(seeds), _BATCH[backend])
            batches = pool.map(try_and_report, [backend] * len(firsts), firsts)
            outcomes[backend] = [outcome for batch in batches for outcome in batch]
    for backend, found in outcomes.items():
        print(f"{backend}, in all: {summary(found)}")
    return int(any(outcome.failure for found in outcomes.values() for outcome in found))
