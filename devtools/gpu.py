"""Everything that only a GPU can show, in one run that needs no network."""

from __future__ import annotations

import argparse
import importlib.util
import os
import shutil
import signal
import sys
from pathlib import Path

import torch

from jagforge.compile import toolchain
from jagforge.diagnostics import UserError

from . import ROOT
from .stages import Report, Round, Stage, run_rounds

SANITIZERS = ("memcheck", "racecheck", "synccheck", "initcheck")

_ON_REQUEST = {"kernels"}  # it needs no GPU, so it gets none of the GPU's time unless it is named
_PYTEST = (
    *(sys.executable, "-m", "pytest", "-v", "--tb=short", "--no-summary", "--color=no"),
    *("-p", "no:cacheprovider", "-p", "devtools.instant_failures"),
    "--continue-on-collection-errors",
)
_INSTRUCTIONS = "tests/backend/cuda/test_instructions.py"
_EXAMPLES = "tests/ops/test_trials.py::test_examples"
_SMOKE = (_INSTRUCTIONS, _EXAMPLES)  # a wrapper that is wrong explains the ops that then fail
# The quickest come first, since a sanitizer may not get through them all.
_SANITIZED = (
    _EXAMPLES,
    "tests/ops/test_bad_input.py",
    "tests/pytorch/test_autograd.py::test_a_hot_row_is_summed_in_float32",
    "tests/ops/test_sizes_and_dtypes.py::test_any_skew",
    "tests/ops/test_trials.py::test_every_variant",
    "tests/backend/cuda/test_cuda_rows.py::test_long_bags_in_each_format",
)


def _sanitizer(tool: str) -> tuple[str, ...]:
    nvcc = toolchain.nvcc()
    beside = f"{toolchain.cuda_home(nvcc)}/bin{os.pathsep}" if nvcc else ""
    program = shutil.which("compute-sanitizer", path=beside + os.environ.get("PATH", ""))
    command = (
        *(program or "compute-sanitizer", "--tool", tool, "--error-exitcode", "1"),
        *("--launch-timeout", "600"),  # importing torch can outlast the usual 10 seconds
        *("--print-limit", "20"),
    )
    if tool == "memcheck":
        # Allocations may be neighbours, and torch makes calls that it expects to fail.
        return (*command, "--padding", "256", "--report-api-errors", "no")
    return command


def plan(rehearsal: bool) -> list[Round]:
    """In order of worth. The logs and the report make eight files."""
    major, minor = (9, 0) if rehearsal else torch.cuda.get_device_capability()
    if rehearsal:
        device = {"JAGFORGE_BACKEND": "cuda-emulated", "JAGFORGE_TEST_DEVICE": "cpu"}
        device["OMP_NUM_THREADS"] = "1"  # on tiny tensors, a second thread is only waited for
    else:
        device = {"JAGFORGE_BACKEND": "native", "JAGFORGE_TEST_DEVICE": "cuda"}
        device["TORCH_CUDA_ARCH_LIST"] = f"{major}.{minor}+PTX"  # each other one costs a build
    testing = device | {"JAGFORGE_TEST_STRICT": "", "OMP_NUM_THREADS": "2"}
    # torch's allocator would hide an access out of bounds inside one of its own blocks.
    uncached = testing | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}

    if rehearsal:
        chosen: tuple[str, ...] = ("-m", "cuda", "-k", "late_errors")  # of all that it collects
        last = [Stage("memcheck", (*_PYTEST, *_SANITIZED[:2]), "memcheck.log", uncached)]
    else:
        chosen = ("-m", "(kernels or cuda or gpu) and not slow")
        last = [
            Stage(tool, (*_sanitizer(tool), *_PYTEST, *_SANITIZED), f"{tool}.log", uncached)
            for tool in SANITIZERS
        ]
        last.append(Stage("large", (*_PYTEST, "-m", "slow and kernels"), "large.log", testing))
    chosen += (f"--ignore={_INSTRUCTIONS}",)
    if importlib.util.find_spec("xdist"):
        chosen += (f"-n{min(toolchain.jobs(), 8)}", "--dist=worksteal")

    python = sys.executable
    # An import goes on with the CPU ops after a failed CUDA build, where report_cuda() raises.
    build = "import jagforge_ops" if rehearsal else "import devtools.trial as t; t.report_cuda()"
    build += "; import benchmarks.gpu.embeddings as e; e.load()"
    benchmark = (python, "-m", "benchmarks", "--seconds", "0.2")
    return [
        Round([Stage("build", (python, "-c", build), "smoke.log", device)]),
        Round([Stage("smoke", (*_PYTEST, *_SMOKE), "smoke.log", testing)], share=0.2),
        Round([Stage("benchmark", (*benchmark, "gpu"), None, device)], share=0.75),
        Round([Stage("tests", (*_PYTEST, *chosen), "tests.log", testing)], share=0.45),
        Round([Stage("peers", (*benchmark, "gpu-peers"), None, device)], share=0.65),
        Round([Stage("profile", (*benchmark, "gpu-kernels"), None, device)], share=0.5),
        Round(last),
        Round([Stage("kernels", (python, "build.py", "kernels", f"{major}{minor}"))]),
    ]


def _heading(rehearsal: bool) -> str:
    where = "the emulator, so its times mean nothing" if rehearsal else torch.cuda.get_device_name()
    return f"# jagforge on {where}\n\ntorch {torch.__version__}"


def run(arguments: list[str], started: float) -> int:
    parser = argparse.ArgumentParser(prog="python build.py gpu", description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "gpu-report", help="the report's folder")
    parser.add_argument("--only", nargs="+", metavar="STAGE", help="build, then run these stages")
    parser.add_argument("--minutes", type=float, default=9, help="for the whole run (default: 9)")
    parser.add_argument("--rehearse", action="store_true", help="use the emulator, with no GPU")
    options = parser.parse_args(arguments)
    if not options.minutes > 0:
        parser.error("--minutes must be above 0")
    if not options.rehearse and not (torch.cuda.is_available() and toolchain.nvcc()):
        raise UserError("this needs a GPU, a CUDA build of torch, and nvcc; or pass --rehearse")
    planned = plan(options.rehearse)
    names = [stage.name for each in planned for stage in each.stages]
    if unknown := set(options.only or ()) - set(names):
        parser.error(f"there is no stage '{unknown.pop()}'; choose from {', '.join(names)}")
    wanted = {"build", *(options.only or set(names) - _ON_REQUEST)}
    rounds = [
        Round(stages, each.share)
        for each in planned
        if (stages := [stage for stage in each.stages if stage.name in wanted])
    ]

    try:
        everything = [stage for each in rounds for stage in each.stages]
        report = Report(options.out, _heading(options.rehearse), everything)
    except OSError as error:
        raise UserError(f"cannot write the report: {error}; choose another --out") from error
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so the stages are stopped too
    run_rounds(rounds, started + 60 * options.minutes, report)
    print(f"\n{report.summary()}\n\nthe report is {report.path}")
    return int(not report.all_passed())
