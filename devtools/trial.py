"""What a build prints: the state of the CUDA kernels, and each op tried against the reference."""

from __future__ import annotations

import time
import warnings
from collections.abc import Sequence

import torch

import jagforge_ops
from jagforge.check import read_spec
from jagforge.compile import backend, cache, recipes, toolchain
from jagforge.compile.kernel_report import check_kernels
from jagforge.reference import interpret
from jagforge.tables import table
from jagforge.testing.compare import Kernels, Mismatch, moved, tensors_in

from . import PACKAGE, SOURCE
from .realistic import realistic_calls


def report_cuda() -> None:
    if not toolchain.nvcc():
        print(f"CUDA: no nvcc was found, so the ops run on the CPU only; {toolchain.nvcc_advice()}")
    elif toolchain.torch_has_cuda() and backend() == "native":
        cache.library(recipes.cuda(PACKAGE))  # an import outlives a failed build; this raises
        print(f"CUDA: compiled for {toolchain.architectures()} and registered")
    else:
        print("CUDA: this torch cannot load its kernels; `python build.py check` compiles them")


def print_kernels(architectures: Sequence[str]) -> int:
    found = check_kernels(PACKAGE, architectures)
    rows = [
        (
            k.file,
            k.name[:90],
            k.architecture,
            k.registers,
            k.shared_bytes,
            k.stack_bytes,
            k.spilled_bytes,
        )
        for k in found
    ]
    print(table(("File", "Kernel", "sm", "Registers", "Shared", "Stack", "Spilled"), rows))
    return int(any(kernel.spilled_bytes for kernel in found))


def try_ops() -> int:
    warnings.filterwarnings("ignore", "ComplexHalf support is experimental")
    spec, rows, failures = read_spec(SOURCE), [], []
    has_gpu = len(jagforge_ops.library_paths()) > 1 and torch.cuda.is_available()
    devices = ["cpu", "cuda"] if has_gpu else ["cpu"]
    calls = realistic_calls()
    for op in (op for op in spec.ops.values() if op.public):
        arguments = calls(op)
        expected = interpret(op, arguments)
        for device in devices:
            kernels, placed = Kernels(jagforge_ops, device), moved(arguments, device)
            try:
                kernels.hold_to(op, placed, expected)
            except Mismatch as mismatch:
                failures.append(f"{op.name} on {device}: {mismatch}")
                rows.append((op.name, device, "", "", "DIFFERS"))
                continue
            times = []
            for _ in range(5):
                started = time.perf_counter()
                kernels.run(op, placed)
                times.append(time.perf_counter() - started)
            elements = sum(tensor.numel() for tensor in tensors_in(expected))
            rows.append((op.name, device, f"{elements:,}", f"{min(times) * 1e6:,.0f}", "equal"))
    print(
        table(("Op", "Device", "Elements out", "µs", "To the reference"), rows), *failures, sep="\n"
    )
    return 1 if failures else 0
