"""Runs every trial of every op, in a process for each back end."""

from __future__ import annotations

import importlib
import multiprocessing
import os
import re
import shlex
import signal
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import torch

from .. import emulator
from ..check import read_spec
from ..compile import backend, sanitizers
from ..diagnostics import UserError
from ..extension import cached_package, import_package
from ..ir.graph import Op, Spec
from ..selection import only
from . import emulated, trials
from .calls import Arguments
from .checks import failing_calls, stated_checks
from .compare import Kernels
from .gradients import gradcheck
from .settings import Effort
from .sharing import sharing_in
from .tensor_cores import in_tiles

_BREAKS = 8  # of each valid call
_MOST_SHARED_CALLS = 200  # the files of a longer run could fill the disk
_LARGE_SCALES = {4: 30, 7: 300, 13: 300, 16: 30, 19: 5000}  # by the seed's place among twenty


def _scale(seed: int) -> int:
    """The interpreter is slow on large calls, so a long run has a smaller share of them."""
    place = seed % 400
    if place < 40 and place % 20 in _LARGE_SCALES:
        return _LARGE_SCALES[place % 20]
    return 30 if place % 16 == 5 else 4 + place % 5


class _OpRun:
    def __init__(self, spec: Spec, op: Op, kernels: Kernels, effort: Effort) -> None:
        self.spec, self.op, self.kernels, self.effort = spec, op, kernels, effort
        self.unmet = stated_checks(op)
        self.calls = 0
        self.latest: Arguments | None = None

    def trials(self) -> Iterator[tuple[str, int, Callable[[], object]]]:
        """Small calls come first, so that the first failure is one that can be read."""
        op, kernels, first = self.op, self.kernels, self.effort.seed
        for number, example in enumerate(op.examples, 1):
            yield f"example {number}", first, partial(trials.example, kernels, op, example)
        yield "a call that is not empty", first, partial(trials.busy_call, kernels, op, first)
        for seed in range(first, first + self.effort.calls):
            scale = _scale(seed)
            yield "a valid call", seed, partial(self.valid, seed, scale)
            valid = self.latest if scale <= 300 else None
            yield "a broken call", seed, partial(self.broken, seed, min(scale, 300), valid)
            if op.reference:
                compared = partial(trials.reference, kernels, self.spec, op, seed, scale)
                yield "the reference", seed, compared
        if self.effort.quick:
            return
        for number, fixed in enumerate(trials.variants(op)):
            call = partial(trials.valid_call, kernels, op, first + number, 30, fixed)
            yield f"the variant {fixed}", first, call
        for check, arguments in failing_calls(op, first).items():
            self.unmet.discard(check)
            yield "a broken call", first, partial(trials.failing_call, kernels, op, arguments)
            if backend() == "cuda-emulated":
                yield (
                    "a late error",
                    first,
                    partial(emulated.late_failure, kernels, op, arguments, first),
                )
        if backend() == "cuda-emulated":
            yield "a large grid", first, partial(emulated.on_any_grid, kernels, op, first)
        for dtype in (torch.bfloat16, torch.float16) if kernels.has_tensor_cores(op) else ():
            yield f"tiles of {dtype}", first, partial(in_tiles, kernels, op, dtype)
        for seed in (first, first + 1) if op.gradients else ():
            yield "gradcheck", seed, partial(gradcheck, kernels, op, seed)
        for number, fixed in enumerate(trials.gradient_variants(self.spec, op)):
            trial = partial(gradcheck, kernels, op, first + number, 20, fixed)
            yield f"gradcheck of the variant {fixed}", first, trial
        if backend() == "native" and not sanitizers.active():  # tracing is the same everywhere
            yield "opcheck", first, partial(trials.opcheck, kernels, op, first)

    def valid(self, seed: int, scale: int) -> None:
        self.latest = trials.valid_call(self.kernels, self.op, seed, scale)

    def broken(self, seed: int, scale: int, valid: Arguments | None = None) -> None:
        trials.broken_calls(self.kernels, self.op, seed, _BREAKS, scale, valid)
        self.calls += _BREAKS - 1

    def passes(self, name: str) -> bool:
        print(f"{name}: {self.op.name}: ", end="", flush=True)
        for title, seed, trial in self.trials():
            torch.set_num_threads(1 + seed % 4)
            varied = emulator.settings(seed=seed % (1 << 63), small_device=seed % 2 == 1)
            try:
                with varied if name == "cuda-emulated" else nullcontext():
                    trial()
            except Exception as error:
                again = f"--ops {self.op.name} --backends {name} --seed {seed} --calls 1"
                if sanitizers.active():
                    again += " --sanitize"
                print(f"FAILED in {title}, with seed {seed}\n{error}")
                path = shlex.quote(str(self.spec.path))
                print(f"to run it again: jagforge test {path} {again}", flush=True)
                return False
            self.calls += 1
        if self.effort.quick:
            print(f"ok, {self.calls:,} calls", flush=True)
            return True
        stated = len(stated_checks(self.op))
        met = f"broken calls met {stated - len(self.unmet)} of {stated} checks"
        print(f"ok, {self.calls:,} calls; {met}", flush=True)
        if self.effort.verbose:
            for message in sorted(self.unmet):
                print(f"    no broken call gave: {re.sub(r'[{][0-9][}]', '_', message)}")
        return True


def _test_backend(spec: Spec, package: Path, names: list[str], name: str, effort: Effort) -> None:
    """Exits with 0 if all ops pass."""
    os.environ["JAGFORGE_BACKEND"] = name if name == "cuda-emulated" else "native"
    try:
        kernels = Kernels(import_package(package), "cuda" if name == "cuda" else "cpu")
    except UserError as mistake:
        sys.exit(str(mistake))
    passed = True
    for op in (spec.ops[chosen] for chosen in names):
        if name == "cpu" or op.has_cuda:
            passed &= _OpRun(spec, op, kernels, effort).passes(name)
        else:
            print(f"{name}: {op.name}: skipped, as one of its patterns has no cuda.cuh")
    sys.exit(0 if passed else 1)


def failing_backends(
    source: Path, names: list[str], backends: list[str] | None, effort: Effort
) -> list[str]:
    """Each back end gets a fork of this process, which a faulty kernel may crash.

    What they have in common is done before. None of that may start torch's threads or CUDA, as a
    fork could not use them.
    """
    if backends is None:
        backends = ["cpu", "cuda-emulated"]
        if torch.cuda.is_available():
            backends.append("cuda")
    elif "cuda" in backends and not torch.cuda.is_available():
        raise UserError(
            "there is no GPU; --backends cuda-emulated runs the CUDA source without one"
        )
    warnings.filterwarnings("ignore", "ComplexHalf support is experimental")
    whole = read_spec(source)
    names = list(dict.fromkeys(whole.ops[chosen].owner or chosen for chosen in names))
    spec = only(whole, names)
    package = cached_package(spec, any_processor=effort.all_targets)
    if not effort.quick and any(op.gradients for op in spec.ops.values()):
        importlib.import_module("torch.fx.experimental.symbolic_shapes")  # for autograd, and slow
    worth_sharing = len(backends) > 1 and effort.calls <= _MOST_SHARED_CALLS
    with (
        tempfile.TemporaryDirectory(prefix="jagforge-") as folder,
        sharing_in(Path(folder)) if worth_sharing else nullcontext(),
    ):
        return [name for name in backends if not _passes(spec, package, names, name, effort)]


def _passes(spec: Spec, package: Path, names: list[str], name: str, effort: Effort) -> bool:
    process = multiprocessing.get_context("fork").Process(
        target=_test_backend, args=(spec, package, names, name, effort)
    )
    process.start()
    process.join()
    if process.exitcode and process.exitcode < 0:
        cause = signal.Signals(-process.exitcode).name
        print(f"\n{name}: the process died of {cause}, in the op above", flush=True)
    return process.exitcode == 0
