"""The commands of `build.py`. Each imports what it needs only once that is there."""

from __future__ import annotations

import argparse
import importlib
import os
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

from . import GENERATED, IMPORT_ROOTS, OPS_PAGE, PACKAGE, ROOT, SOURCE, environment

CHECKED_ARCHITECTURES = ("80", "90", "100")


def _python(*arguments: str) -> int:
    return subprocess.call([sys.executable, *arguments], cwd=ROOT)


def _generate() -> None:
    from jagforge.generate import generate

    changed = generate(SOURCE, GENERATED, OPS_PAGE).paths
    print(f"generated/ is up to date; {len(changed)} files changed", flush=True)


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
    workers = min(len(os.sched_getaffinity(0)), 8)
    return _python("-m", "pytest", "-q", f"-n{workers}", "--dist=worksteal", *arguments)


def bench(arguments: list[str]) -> int:
    _compile()
    return _python("-m", "benchmarks", *arguments)


def fuzz(arguments: list[str]) -> int:
    from .fuzz import run

    return run(arguments)


def kernels(architectures: list[str]) -> int:
    from .trial import print_kernels

    _generate()
    return print_kernels(architectures or ["90"])


def gpu(arguments: list[str]) -> int:
    started = time.monotonic()  # importing torch counts towards the deadline too
    from .gpu import run

    _generate()
    return run(arguments, started)


def check(_: list[str]) -> int:
    from jagforge.compile import toolchain
    from jagforge.compile.kernel_report import check_kernels
    from jagforge.generate import pending_changes

    problems = [
        f"{path.relative_to(ROOT)} is stale; run python build.py and commit it"
        for path in pending_changes(SOURCE, GENERATED, OPS_PAGE).paths
    ]
    for tool in (("ruff", "check"), ("ruff", "format", "--check"), ("mypy",)):
        problems += [f"{' '.join(tool)} failed"] * (_python("-m", *tool) != 0)
    if toolchain.nvcc():
        found = check_kernels(PACKAGE, CHECKED_ARCHITECTURES)
        print(f"nvcc compiled {len(found)} kernels for sm_{', sm_'.join(CHECKED_ARCHITECTURES)}")
        problems += [
            f"{k.name} in {k.file} spills {k.spilled_bytes} bytes on sm_{k.architecture}"
            for k in found
            if k.spilled_bytes
        ]
    else:
        problems.append("nvcc was not found, so the CUDA kernels cannot be checked")
    print("\n".join(problems) or "all checks passed")
    return 1 if problems else 0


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
        check, "ruff, mypy, nvcc, and that generated/ is current", environment.LINT, False, False
    ),
    "bench": Command(
        bench,
        "time the ops beside FBGEMM; see bench --help",
        (*environment.RUN, "matplotlib"),
        True,
    ),
    "fuzz": Command(fuzz, "a million random calls under AddressSanitizer and UBSan"),
    "kernels": Command(kernels, "registers and shared memory of each CUDA kernel, e.g. kernels 80"),
    "gpu": Command(gpu, "test, sanitize and time on a GPU, into a report", environment.GPU),
}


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
    environment.provide(command.needs, peer=command.peer)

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
