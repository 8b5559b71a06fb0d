"""The commands of `build.py`. Each imports what it needs only once that is there."""

from __future__ import annotations

import argparse
import importlib
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from itertools import chain
from typing import IO, TYPE_CHECKING

from . import GENERATED, IMPORT_ROOTS, OPS_PAGE, PACKAGE, ROOT, SOURCE, environment

if TYPE_CHECKING:
    from jagforge.generate import Changes
    from jagforge.ir.graph import Spec

ARCHITECTURE = "90"
FURTHER_ARCHITECTURES = ("80", "100")  # checked only on the tiles and the covering ops
USERS_OPS = ROOT / "examples" / "standardize_bags.yaml"  # held to the rules for machine code too
_LINT_IMPORTS = "from importlinter.cli import lint_imports_command as main; main()"  # it has no -m
LINTERS = {
    "ruff check": ("-m", "ruff", "check"),
    "ruff format --check": ("-m", "ruff", "format", "--check"),
    "mypy": ("-m", "mypy"),
    "lint-imports": ("-c", _LINT_IMPORTS, "--no-cache", "--no-logo"),
}


def _python(*arguments: str) -> int:
    return subprocess.call([sys.executable, *arguments], cwd=ROOT)


@cache
def _spec() -> Spec:
    from jagforge.check import read_spec

    return read_spec(SOURCE)


@cache
def _changes() -> Changes:
    from jagforge.generate import changes_for

    return changes_for(_spec(), GENERATED, OPS_PAGE)


def _generate() -> None:
    changes = _changes()
    changes.apply()
    print(f"generated/ is up to date; {len(changes.paths)} files changed", flush=True)


def _compile() -> None:
    _generate()
    importlib.import_module("jagforge_ops")


def build(_: list[str]) -> int:
    from .trial import report_cuda, try_ops

    _compile()
    report_cuda()
    return try_ops()


def test(arguments: list[str]) -> int:
    _compile()
    os.environ["PYTHONPATH"] += f"{os.pathsep}{ROOT / 'tests'}"  # for its sitecustomize.py
    workers = min(len(os.sched_getaffinity(0)), 8)
    return _python("-m", "pytest", "-q", f"-n{workers}", "--dist=worksteal", *arguments)


def bench(arguments: list[str]) -> int:
    _compile()
    return _python("-m", "benchmarks", *arguments)


def fuzz(arguments: list[str]) -> int:
    from .fuzz import run

    return run(arguments)


def random(arguments: list[str]) -> int:
    from .random_ops.command import run

    return run(arguments)


def oracle(arguments: list[str]) -> int:
    from .oracle.compare import run

    return run(arguments)


def coverage(arguments: list[str]) -> int:
    from .coverage import run

    _generate()
    return run(arguments)


def kernels(architectures: list[str]) -> int:
    from .trial import print_kernels

    _generate()
    return print_kernels(architectures or [ARCHITECTURE])


def gpu(arguments: list[str]) -> int:
    started = time.monotonic()  # importing torch counts towards the deadline too
    from .gpu import run

    _generate()
    return run(arguments, started)


def _lint() -> list[str]:
    return [f"{name} failed" for name, arguments in LINTERS.items() if _python(*arguments)]


def _check_cuda() -> list[str]:
    from jagforge.check import read_spec
    from jagforge.compile import toolchain
    from jagforge.compile.kernel_report import check_kernels
    from jagforge.extension import cached_package

    from .cover import ALL_OPS, cover
    from .machine_rules import RULES, TILE_RULES, broken
    from .table_kernels import table_kernels
    from .tensor_cores import tile_kernels

    if not toolchain.nvcc():
        return ["nvcc was not found, so the CUDA kernels cannot be checked"]
    further = FURTHER_ARCHITECTURES if os.environ.get(ALL_OPS) else FURTHER_ARCHITECTURES[:1]
    found = check_kernels(cached_package(cover(_spec())), further)
    users = cached_package(read_spec(USERS_OPS))
    held = [k for package in (PACKAGE, users) for k in check_kernels(package, [ARCHITECTURE])]
    found += {kernel.symbol: kernel for kernel in held}.values()  # both have the runtime's
    found += table_kernels(ARCHITECTURE)
    tiles = tile_kernels(ARCHITECTURE, FURTHER_ARCHITECTURES)
    found += tiles
    for architecture, count in Counter(kernel.architecture for kernel in found).items():
        print(f"nvcc compiled {count} kernels for sm_{architecture}")
    spills = [
        f"{k.name} in {k.file} spills {k.spilled_bytes} bytes on sm_{k.architecture}"
        for k in found
        if k.spilled_bytes
    ]
    held_to = [(held, RULES)] + [
        ([k for k in found if k.architecture == architecture], TILE_RULES)
        for architecture in (ARCHITECTURE, *FURTHER_ARCHITECTURES)
    ]
    with ThreadPoolExecutor() as pool:
        unmet = [*pool.map(lambda pair: list(broken(*pair)), held_to)]
    return [*spills, *chain.from_iterable(unmet)]


def _stale() -> list[str]:
    advice = "is stale; run python build.py and commit it"
    return [f"{path.relative_to(ROOT)} {advice}" for path in _changes().paths]


def check(_: list[str]) -> int:
    problems = _stale()
    with ThreadPoolExecutor() as pool:  # mypy uses one core, and nvcc takes the rest
        linting = pool.submit(_lint)
        problems += [*_check_cuda(), *linting.result()]
    print("\n".join(problems) or "all checks passed")
    return 1 if problems else 0


def _check_into(log: IO[bytes]) -> None:
    for stream in (sys.stdout, sys.stderr):
        os.dup2(log.fileno(), stream.fileno())
    sys.exit(check([]))


def ci(arguments: list[str]) -> int:
    """Each of the three has stretches on one core, which the check and the others fill for each
    other. The check's output comes last, in one piece."""
    if stale := _stale():  # the build would write them while the check reads them
        print("\n".join(stale))
        return 1
    with tempfile.TemporaryFile() as log:
        checking = multiprocessing.get_context("fork").Process(target=_check_into, args=(log,))
        checking.start()
        try:
            status = build([]) or test(arguments)
        finally:
            checking.join()
            log.seek(0)
            print(log.read().decode(errors="replace"), end="")
    return 1 if status or checking.exitcode else 0


def full(_: list[str]) -> int:
    from .cover import ALL_OPS

    os.environ[ALL_OPS] = "1"
    # The slow tests take many gigabytes each, so they run one at a time.
    return max(check([]), test([]), _python("-m", "pytest", "-q", "-m", "slow"))


@dataclass(frozen=True)
class Command:
    run: Callable[[list[str]], int]
    summary: str
    needs: tuple[str, ...] = environment.RUN
    peer: bool = False
    takes_arguments: bool = True


COMMANDS = {
    "build": Command(build, "generate, compile, and try each op (default)", takes_arguments=False),
    "test": Command(test, "run the tests; further arguments go to pytest", environment.TEST, True),
    "check": Command(
        check, "the linters, nvcc, and that generated/ is current", environment.LINT, False, False
    ),
    "ci": Command(
        ci, "check, beside build and then test", (*environment.LINT, *environment.TEST), True
    ),
    "full": Command(
        full,
        "check and test, with every compiler, target and sanitizer on all ops",
        (*environment.LINT, *environment.TEST),
        peer=True,
        takes_arguments=False,
    ),
    "bench": Command(
        bench,
        "time the ops beside FBGEMM; see bench --help",
        (*environment.RUN, "matplotlib"),
        True,
    ),
    "fuzz": Command(fuzz, "a million random calls under AddressSanitizer and UBSan"),
    "random": Command(random, "2,000 random ops, on the interpreter and sanitized; see --help"),
    "oracle": Command(oracle, "each operator, and random expressions, beside plain PyTorch"),
    "coverage": Command(
        coverage, "what the emulated tests never reach in the CUDA sources", environment.TEST, True
    ),
    "kernels": Command(kernels, "registers and shared memory of each CUDA kernel, e.g. kernels 80"),
    "gpu": Command(gpu, "test, sanitize and time on a GPU, into a report", environment.GPU),
}


def provide(name: str) -> None:
    environment.provide(COMMANDS[name].needs, peer=COMMANDS[name].peer)


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python build.py",
        description="If this interpreter lacks a dependency, the command runs in .venv instead.",
        epilog="\n".join(f"  {name:8} {command.summary}" for name, command in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", nargs="?", default="build", choices=COMMANDS)
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    command = COMMANDS[options.command]
    if options.arguments and not command.takes_arguments:
        parser.error(f"{options.command} takes no arguments")
    provide(options.command)

    importlib.invalidate_caches()
    sys.path[:0] = IMPORT_ROOTS
    inherited = os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join([*IMPORT_ROOTS, *filter(None, [inherited])])
    from jagforge.diagnostics import UserError

    try:
        return command.run(options.arguments)
    except UserError as error:
        print(error, file=sys.stderr)
        return 1
