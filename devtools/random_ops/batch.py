"""Tries some random ops on one back end. This runs in a process of its own, which may crash.

It prints a line of JSON before each op, and one with the op's outcome.
"""

from __future__ import annotations

import faulthandler
import json
import re
import sys
import tempfile
import traceback
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from jagforge.backend import render
from jagforge.check import read_spec
from jagforge.compile import BuildError
from jagforge.diagnostics import SpecError
from jagforge.ir.graph import Spec
from jagforge.testing.compare import Kernels, Mismatch
from jagforge.testing.settings import collect_garbage_rarely

from . import packages
from .draw import file_text, op_name
from .graphs import verified_stages
from .outcome import INTERPRETER, MARK, Outcome
from .products import FIRST_SEED
from .trial import try_op, try_tiles
from .work import hold_to_forward

_HANGS_AFTER = 300  # seconds for one op, which then fails with its stack


def _checked(seed: int, folder: Path) -> Spec:
    path = folder / f"{op_name(seed)}.yaml"
    path.write_text(file_text(seed))
    return read_spec(path)


def _failed(seed: int, error: Exception) -> Outcome:
    plain = isinstance(error, Mismatch | BuildError)
    return Outcome(seed, failure=str(error) if plain else traceback.format_exc(-8))


def _compiled(specs: dict[int, Spec], folder: Path) -> Iterator[Outcome | Kernels]:
    """The ops that the compiler complains of fail, and the others are built again."""
    namespace = f"randoms_{min(specs, default=0)}"
    while specs:
        ops = {name: op for spec in specs.values() for name, op in spec.ops.items()}
        spec = replace(specs[min(specs)], ops=ops, namespace=namespace)
        try:
            yield Kernels(packages.compiled(spec, folder))
            return
        except BuildError as error:
            named = {int(seed) for seed in re.findall(r"random_(\d+).*: error", str(error))}
            for seed in named & specs.keys() or set(specs):
                del specs[seed]
                yield _failed(seed, error)


def try_ops(
    backend: str, seeds: Sequence[int], pending: Sequence[int], folder: Path
) -> Iterator[Outcome | int]:
    """Each pending seed as its op's calls begin, and each outcome.

    All of `seeds` are compiled, so that the cache still has their package after a crash.
    """
    specs = {}
    for seed in pending if backend == INTERPRETER else seeds:
        try:
            if backend == INTERPRETER:
                yield seed
            spec = _checked(seed, folder)
            if backend == INTERPRETER:
                for op in spec.ops.values():
                    verified_stages(op)
                kernels = Kernels(packages.interpreted(spec, folder))
                op = spec.ops[op_name(seed)]
                outcome = try_op(kernels, op, seed, backend)
                counts = hold_to_forward(spec, op, seed)
                yield replace(outcome, counts=counts)
            else:
                render(spec)  # so that a fault here is not taken for one of the whole package
                specs[seed] = spec
        except SpecError as refusal:
            yield Outcome(seed, refusal=str(refusal))
        except Exception as error:
            yield _failed(seed, error)
    for built in _compiled(specs, folder):
        if isinstance(built, Outcome):
            yield built
            continue
        for seed in (seed for seed in pending if seed in specs):
            yield seed
            try:
                op = specs[seed].ops[op_name(seed)]
                outcome = try_op(built, op, seed, backend)
                if seed >= FIRST_SEED:
                    try_tiles(built, specs[seed], op, backend, outcome)
                yield outcome
            except Exception as error:
                yield _failed(seed, error)


if __name__ == "__main__":
    collect_garbage_rarely()
    warnings.filterwarnings("ignore", "ComplexHalf support is experimental")
    with tempfile.TemporaryDirectory(prefix="jagforge-random-") as temporary:
        for event in try_ops(**json.loads(sys.argv[1]), folder=Path(temporary)):
            print(MARK, json.dumps(event if isinstance(event, int) else asdict(event)), flush=True)
            if isinstance(event, int):
                faulthandler.dump_traceback_later(_HANGS_AFTER, exit=True)
            else:
                faulthandler.cancel_dump_traceback_later()
