"""Runs the `kernels` tests again, in a process for each other back end that this machine has."""

import ctypes
import os
from pathlib import Path

import pytest
import torch

import jagforge_ops
from devtools import ROOT
from devtools.cover import ALL_OPS
from jagforge.compile import toolchain
from support import assert_ran, rerun, run_script

ISAS = ["avx512", "avx2", "portable"]
OF_KERNELS = ("ops", "backend", "kernel", "ir", "tools/test_oracle.py")  # which test vector code


def current_isa():
    function = ctypes.CDLL(jagforge_ops.library_paths()[0]).jagforge_cpu_isa
    function.restype = ctypes.c_char_p
    return function().decode()


def test_the_test_command_compiles_the_target_that_the_kernels_choose():
    assert toolchain.vector_target() == current_isa()


def on_the_emulator(*arguments):
    rerun("kernels or cuda or emulated", *arguments, JAGFORGE_BACKEND="cuda-emulated")


def test_the_trials_of_every_op_on_the_emulator():
    on_the_emulator("-k", "trials")


def test_the_other_kernel_tests_on_the_emulator():
    """The trials hold CUDA's kernels to the interpreter, and the peers are held to the CPU's."""
    narrowed = () if os.environ.get(ALL_OPS) else ("--ignore", ROOT / "tests/peers")
    on_the_emulator("-k", "not trials", "-p", "only_cover", *narrowed)


@pytest.mark.parametrize("isa", ISAS[1:])
def test_each_lower_instruction_set(isa):
    if ISAS.index(isa) <= ISAS.index(current_isa()):
        pytest.skip("this processor has nothing above it")
    script = "import test_backends as t; print(t.current_isa())"
    chosen = run_script(script, cwd=Path(__file__).parent, JAGFORGE_CPU_ISA=isa)
    assert assert_ran(chosen).split()[-1] == isa
    valid_calls = ("-k", "not broken and not gradcheck and not bad_input")
    folders = () if os.environ.get(ALL_OPS) else (ROOT / "tests" / name for name in OF_KERNELS)
    rerun("kernels", *folders, "-p", "only_cover", *valid_calls, JAGFORGE_CPU_ISA=isa)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_the_gpu():
    rerun("kernels or cuda or gpu", f"-n{min(os.cpu_count(), 4)}", JAGFORGE_TEST_DEVICE="cuda")


@pytest.mark.parametrize("variable", ["JAGFORGE_BACKEND", "JAGFORGE_CPU_ISA"])
def test_an_unknown_setting_is_an_error(variable):
    done = run_script("import jagforge_ops", **{variable: "fastest"})
    assert done.returncode == 1
    assert f"{variable} is 'fastest', but must be unset or one of" in done.stdout
