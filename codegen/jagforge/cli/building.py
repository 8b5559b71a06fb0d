"""The commands that compile. Each checks the file before it imports torch, which is slow."""

from __future__ import annotations

import sys
from argparse import Namespace
from pathlib import Path

from ..diagnostics import UserError
from .files import chosen

BACKENDS = ("cpu", "cuda", "cuda-emulated")


def _usable() -> list[str]:
    from ..compile import toolchain

    toolchain.require_torch()
    if toolchain.torch_has_cuda() and toolchain.nvcc():
        return ["cpu", "cuda"]
    no_nvcc = f"no nvcc was found; {toolchain.nvcc_advice()}"
    lacks = no_nvcc if toolchain.torch_has_cuda() else "this torch is not built for CUDA"
    print(f"building for the CPU only, as {lacks}", file=sys.stderr)
    return ["cpu"]


def _library(package: Path, backend: str, *, portable: bool = False) -> Path:
    from ..compile import cache, recipes, toolchain

    if backend == "cuda-emulated":
        return cache.library(recipes.emulated(package, cache.library(recipes.emulator())))
    if backend == "cpu":
        return cache.library(recipes.cpu(package))
    if not toolchain.torch_has_cuda():
        raise UserError("the cuda back end needs nvcc, and a torch that is built for CUDA")
    return cache.library(recipes.cuda(package, toolchain.architectures(portable=portable)))


def build(options: Namespace) -> None:
    """Generate and compile, and leave a compile_commands.json beside the package.

    With a torch that lacks CUDA, the cuda back end is compiled with nvcc as a check.
    """
    spec, directory = chosen(options), options.out or options.file.parent / "generated"
    from ..compile import cache, database, kernel_report, toolchain
    from ..generate import changes_for

    backends = options.backends or _usable()
    changes = changes_for(spec, directory)
    changes.apply()
    commands = database.compile_commands(changes.package)
    cache.write_whole(directory / "compile_commands.json", commands.encode())
    for backend in backends:
        if backend == "cuda" and toolchain.nvcc() and not toolchain.torch_has_cuda():
            count = len(kernel_report.check_kernels(changes.package, ["90"]))
            print(f"cuda: {count} kernels compile for sm_90; this torch cannot load them")
        else:
            print(f"{backend}: {_library(changes.package, backend)}")
    print(f"with {directory} on the path: import {spec.package}")


def test(options: Namespace) -> int:
    """Test the ops on each back end, with no test code.

    Runs the examples, random valid calls of every variant, broken calls, opcheck, gradcheck and
    the op's `reference`. A failure prints its call and its seed.
    """
    spec = chosen(options)
    from ..testing.launch import run_on_backends
    from ..testing.settings import Effort

    names = options.ops or list(spec.ops)
    effort = Effort(
        options.seed, options.calls, options.quick, options.verbose, options.all_targets
    )
    return run_on_backends(options.file, names, options.backends, effort, options.sanitize)


def bench(options: Namespace) -> None:
    """Time the ops on large random input, beside a copy and each op's `reference`.

    The reference runs eagerly and under torch.compile. An op with a gradient is also timed with
    its backward. With --device cuda-emulated, it counts what each launch would cost a GPU instead.
    """
    spec = chosen(options)
    from ..testing.costs import cost_tables
    from ..testing.speed import speed_table

    ops = [op for op in spec.ops.values() if (op.name in options.ops if options.ops else op.public)]
    sizes, compiles = dict(options.set), not options.no_compile
    if options.device == "cuda-emulated":
        for text in cost_tables(spec, ops, sizes):
            print(text, flush=True)
    else:
        print(speed_table(spec, ops, sizes, options.device, options.seconds, compiles))


def wheel(options: Namespace) -> None:
    """Build a wheel that needs only torch 2.11 or later: no compiler, and no jagforge."""
    spec = chosen(options)
    from ..compile.wheel import write_wheel
    from ..extension import cached_package

    package = cached_package(spec)
    backends = dict.fromkeys(["cpu", *(options.backends or _usable())])  # it defines the ops
    libraries = [_library(package, backend, portable=True) for backend in backends]
    print(write_wheel(spec, package, libraries, options.out or options.file.parent / "dist"))
