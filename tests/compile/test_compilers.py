"""Other compilers and processors, on ops that cover every kernel."""

import os
import shutil
import subprocess
from pathlib import Path

import torch

from devtools import SOURCE
from devtools.cover import ALL_OPS, kernels_of
from jagforge.compile import cache, recipes, toolchain
from jagforge.extension import cached_package
from jagforge.selection import only
from support import COVER, COVER_OWNERS, SPEC, assert_ran, cli_here, lacking, rerun

ARM_COMPILER = "aarch64-linux-gnu-g++"
ELF_AARCH64 = 183


def installed(program):
    return shutil.which(program) or lacking(program)


def test_the_cover_has_every_kernel():
    found, wanted = (set().union(*map(kernels_of, spec.ops.values())) for spec in (COVER, SPEC))
    assert found == wanted >= {"partition", "searcher", "copy_marked"}


def test_the_ops_pass_when_built_with_clang(capfd):
    options = ("--backends", "cpu", "--calls", 10, "--quick", "--all-targets", "--ops", *COVER.ops)
    output = assert_ran(cli_here(capfd, "test", SOURCE, *options, CXX=installed("clang++")))
    assert output.count(": ok, ") == len(COVER_OWNERS)
    if os.environ.get(ALL_OPS):
        rerun("kernels", CXX="clang++")


def compiles_for_aarch64(command, files, sources, folder):
    """Nothing is linked or run, as there is no torch here for that processor."""
    cache.write_files(folder, files)
    subprocess.run([*command, "-I.", "-c", *sources], cwd=folder, check=True)
    return [path.read_bytes()[18] for path in folder.glob("*.o")] == [ELF_AARCH64] * len(sources)


def test_the_cpu_library_compiles_for_aarch64(tmp_path):
    recipe = recipes.cpu(cached_package(COVER))
    headers = ("-isystem", Path(torch.__file__).parent / "include")
    command = [installed(ARM_COMPILER), "-std=c++20", *recipe.flags, "-O0", *headers]
    assert compiles_for_aarch64(command, recipe.files, recipe.sources, tmp_path)


def test_the_cuda_kernels_compile_for_grace_hopper(tmp_path):
    """A sample of one op: the device's code is the same for any host, and nvcc is slow."""
    nvcc = toolchain.nvcc() or lacking("nvcc")
    spec = SPEC if os.environ.get(ALL_OPS) else only(SPEC, ["invert_permute"])
    files = recipes.kernel_files(cached_package(spec), "cuda")
    # The toolkit's headers are the same for each processor, and only this machine's are installed.
    # NVIDIA's wheels have them in no target's folder.
    command = [nvcc, *recipes.NVCC_FLAGS, "-arch=sm_90", "-ccbin", installed(ARM_COMPILER)]
    for target in [*toolchain.cuda_home(nvcc).glob("targets/*")][:1]:
        command += ["-target-dir", target.name]
    assert compiles_for_aarch64(command, files, [n for n in files if n.endswith(".cu")], tmp_path)
