"""Everything that only a GPU can show, in one run that needs no network."""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

import torch

from jagforge.compile import toolchain
from jagforge.diagnostics import UserError
from jagforge.tables import table

from . import ROOT

SANITIZERS = ("memcheck", "racecheck", "synccheck", "initcheck")

_PYTEST = (sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider")
_QUICK = "every_variant or test_examples or any_skew or hot_row or what_is_wrong"


@dataclass(frozen=True)
class Stage:
    name: str
    command: tuple[str, ...]
    settings: dict[str, str] = field(default_factory=dict)
    shown: bool = False  # its output belongs in the report itself


def _sanitizer() -> str:
    nvcc = toolchain.nvcc()
    beside = f"{toolchain.cuda_home(nvcc)}/bin{os.pathsep}" if nvcc else ""
    path = beside + os.environ.get("PATH", "")
    return shutil.which("compute-sanitizer", path=path) or "compute-sanitizer"


def stages(rehearsal: bool) -> list[Stage]:
    device = (
        {"JAGFORGE_BACKEND": "cuda-emulated"} if rehearsal else {"JAGFORGE_TEST_DEVICE": "cuda"}
    )
    marks = ("-m", "(kernels or cuda or gpu) and not slow")
    workers = f"-n{min(toolchain.jobs(), 8)}"
    quick = (*_PYTEST, *marks, "-k", _QUICK)
    found = [
        Stage("tests", (*quick, workers) if rehearsal else (*_PYTEST, *marks, workers), device)
    ]
    if not rehearsal:
        found.append(Stage("large", (*_PYTEST, "-m", "slow and kernels"), device))
        # torch's allocator would hide an access out of bounds inside one of its own blocks.
        settings = device | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        for tool in SANITIZERS:
            found.append(
                Stage(
                    tool, (_sanitizer(), "--tool", tool, "--error-exitcode", "1", *quick), settings
                )
            )
    architecture = "90" if rehearsal else "".join(map(str, torch.cuda.get_device_capability()))
    return [
        *found,
        Stage("benchmark", (sys.executable, "-m", "benchmarks", "gpu"), device, shown=True),
        Stage("kernels", (sys.executable, "build.py", "kernels", architecture), shown=True),
    ]


def _run(stage: Stage, log: Path) -> bool:
    with log.open("w") as output:
        try:
            settings = os.environ | stage.settings
            return not subprocess.call(
                stage.command, cwd=ROOT, env=settings, stdout=output, stderr=output
            )
        except FileNotFoundError:
            output.write(f"{stage.command[0]} was not found\n")
            return False


def run(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python build.py gpu", description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "gpu-report", help="the report's folder")
    parser.add_argument("--only", nargs="+", metavar="STAGE", help="run just these stages")
    parser.add_argument("--rehearse", action="store_true", help="use the emulator, with no GPU")
    options = parser.parse_args(arguments)
    if not options.rehearse and not (torch.cuda.is_available() and toolchain.nvcc()):
        raise UserError("this needs a GPU, a CUDA build of torch, and nvcc; or pass --rehearse")
    available = {stage.name: stage for stage in stages(options.rehearse)}
    if unknown := set(options.only or ()) - set(available):
        parser.error(f"there is no stage '{unknown.pop()}'; choose from {', '.join(available)}")

    options.out.mkdir(parents=True, exist_ok=True)
    where = (
        "the emulator, so its times mean nothing"
        if options.rehearse
        else torch.cuda.get_device_name()
    )
    rows, outputs = [], []
    for stage in (available[name] for name in options.only or available):
        print(f"{stage.name}...", end=" ", flush=True)
        started, log = time.monotonic(), options.out / f"{stage.name}.log"
        outcome = "passed" if _run(stage, log) else "FAILED"
        print(outcome, flush=True)
        rows.append((stage.name, outcome, f"{time.monotonic() - started:.0f}", log.name))
        outputs += [f"## {stage.name}\n\n{log.read_text().strip()}"] * stage.shown
        heading = f"# jagforge on {where}\n\ntorch {torch.__version__}"
        summary = table(("Stage", "Outcome", "Seconds", "Log"), rows)
        # Written after every stage, so that a run that is cut short still leaves its findings.
        (options.out / "report.md").write_text("\n\n".join([heading, summary, *outputs]) + "\n")
    print(f"the report is {options.out / 'report.md'}")
    return int(any(row[1] != "passed" for row in rows))
