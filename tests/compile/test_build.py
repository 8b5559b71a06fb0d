"""The build survives crowds, crashes and changes, and says what to do when it cannot go on."""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

import jagforge
from devtools import ROOT
from jagforge import compile as build
from jagforge.check import read_spec
from jagforge.cli import main
from jagforge.compile import cache, driver, kernel_report, recipes, toolchain
from jagforge.extension import cached_package
from support import HANG, assert_ran, environment, lacking, op_file, run_python, run_script

USE = """
import pathlib, sys
sys.path.append(pathlib.Path("not a string"))
import jagforge, torch
print("got", jagforge.load("ops.yaml").step_up(torch.tensor([1])))
"""
CACHE = "the $cache: it's odd"
# CXX has a launcher, as in `ccache g++`. These tests are about what is compiled, not how well.
COLD = {"CXX": "env c++", "JAGFORGE_CXXFLAGS": "-O0"}


@pytest.fixture
def folder(tmp_path):
    """A file, and a cold cache, on a path that means something to ninja and to the shell."""
    folder = tmp_path / "my ops"
    folder.mkdir()
    (folder / "ops.yaml").write_text(op_file("cold"))
    return folder


def start(folder, **changes):
    settings = environment(JAGFORGE_CACHE=folder / CACHE, **COLD | changes)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(
        [sys.executable, "-c", USE], cwd=folder, env=settings, start_new_session=True, **pipes
    )


def finish(process, result=2):
    output = process.communicate(timeout=HANG)[0]
    assert f"got tensor([{result}])" in output, output
    return output


def compiled(output):
    return [line.split()[-1] for line in output.splitlines() if line.startswith("  [")]


def test_eight_processes_compile_once_and_the_cache_then_heals_and_follows_edits(folder):
    outputs = [finish(process) for process in [start(folder) for _ in range(8)]]
    assert sum("built in" in output for output in outputs) == 1
    assert "compiling" not in finish(start(folder))
    assert "compiling" not in finish(start(folder, PATH=""))  # no compiler is needed now

    (library,) = folder.glob(f"{CACHE}/lib/*/*/*.so")
    library.write_bytes(library.read_bytes()[:5000])
    assert compiled(finish(start(folder))) == ["empty", "cold_ops_cpu.so"]

    (folder / "ops.yaml").write_text(op_file("cold", "x[i] + 5"))
    assert compiled(finish(start(folder), 6)) == ["op-step_up", "cold_ops_cpu.so"]

    # Another extension shares the runtime's object files, all but a damaged one.
    (damaged,) = folder.glob(f"{CACHE}/obj/*/device.o")
    damaged.write_bytes(b"half")
    (folder / "ops.yaml").write_text(op_file("next"))
    made = sorted(compiled(finish(start(folder))))
    assert made == ["device", "next_ops_cpu.so", "op-step_up", "register"]


def test_a_killed_build_neither_hangs_nor_misleads_the_next(folder):
    for awaited, kill in (("lock", os.killpg), ("*.o", os.kill), ("*.o", os.killpg)):
        before = {
            path: path.stat().st_mtime_ns for path in folder.glob(f"{CACHE}/work/cold*/{awaited}")
        }
        with start(folder) as process:
            while process.poll() is None and not set(
                folder.glob(f"{CACHE}/work/cold*/{awaited}")
            ) - set(before):
                time.sleep(0.02)
                before = {path: stamp for path, stamp in before.items() if path.exists()}
            kill(process.pid, signal.SIGKILL)
        assert process.returncode == -signal.SIGKILL
    for path in folder.glob(f"{CACHE}/work/cold*/*.o"):
        path.write_bytes(b"half")
    finish(start(folder))


def test_nothing_that_decides_the_binary_is_left_out_of_its_key(write, tmp_path, monkeypatch):
    templates = shutil.copytree(ROOT / "templates", tmp_path / "templates")
    monkeypatch.setattr(recipes, "TEMPLATES", templates)
    package, compiler = cached_package(read_spec(write(op_file("keyed")))), tmp_path / "c++"
    compiler.touch(0o755)
    changes = [
        lambda: None,
        lambda: (templates / "include/base.h").write_text("// another header"),
        lambda: (templates / "cpu/device.cpp").write_text("// another source"),
        lambda: monkeypatch.setenv("JAGFORGE_CXXFLAGS", "-O1"),
        lambda: monkeypatch.setenv("CXX", str(compiler)),
        lambda: compiler.write_text("another compiler at the same path"),
        lambda: monkeypatch.setattr(torch, "__version__", "2.99.0"),
        lambda: monkeypatch.setattr(recipes.platform, "machine", lambda: "another"),
    ]
    paths, objects = set(), set()
    for change in changes:
        change()
        paths.add(cache.path_of(recipes.cpu(package)))
        objects.add(cache.objects_of(recipes.cpu(package))["cpu/device.cpp"])
    assert len(paths) == len(objects) == len(changes)


def test_an_object_file_is_shared_until_something_that_it_includes_changes(write):
    def recipe(text):
        return recipes.cpu(cached_package(read_spec(write(text))))

    def rebuilt(text, added):
        before, after = cache.objects_of(recipe(text)), cache.objects_of(recipe(text + added))
        return [name for name in before if before[name] != after[name]]

    first = op_file("keyed")
    twin = first.split("ops:\n")[1].replace("step_up", "twin")
    assert rebuilt(first, twin.replace("+ 1", "+ 2")) == ["csrc/register.cpp"]
    # A step is renamed when it comes to be shared, and keeps that name for any further op.
    assert rebuilt(first, twin) == ["csrc/cpu/op-step_up.cpp", "csrc/register.cpp"]
    assert rebuilt(first + twin, twin.replace("twin", "another")) == ["csrc/register.cpp"]
    alone = recipe(first)

    for line in (b'#include "b.h"', b"#  include <b.h>", b'#define JF_KERNEL_FILE "b.h"'):
        keys = {
            cache.objects_of(replace(alone, files={"a.cpp": line, "b.h": text}))["a.cpp"]
            for text in (b"one", b"two")
        }
        assert len(keys) == 2


def test_the_cache_command_prunes_what_is_old_and_only_what_is_ours(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("JAGFORGE_CACHE", str(tmp_path / "cache"))
    assert main(["cache", "--prune"]) == 0
    library = cache.path_of(recipes.emulator())
    old, read_lately, *_ = cache.objects_of(recipes.emulator()).values()
    foreign = tmp_path / "cache/lib/mine/notes.txt"
    long_ago = time.time() - 40 * 86_400
    for path in (library, old, read_lately, foreign):
        cache.write_whole(path, bytes(1_000_000))
        os.utime(path, (time.time() if path == read_lately else long_ago, long_ago))

    def left(*options):
        capsys.readouterr()
        assert main(["cache", *options]) == 0
        return [path for path in (library, old, read_lately, foreign) if path.exists()]

    assert len(left("--prune", "50")) == len(left()) == 4
    assert capsys.readouterr().out.split()[-6::2] == ["all", "3", "3.0"]
    assert left("--prune") == [read_lately, foreign]
    assert "removed 2.0 MB" in capsys.readouterr().out
    assert left("--prune", "0") == [foreign]


@pytest.mark.parametrize("threaded", [False, True], ids=["forked", "beside another thread"])
def test_the_worker_builds_and_reports_errors(tmp_path, monkeypatch, threaded):
    monkeypatch.setenv("JAGFORGE_CACHE", str(tmp_path))

    def built(source):
        recipe = recipes.Recipe("tiny", {"tiny.cpp": source}, ())
        if not threaded:
            return cache.library(recipe)
        with ThreadPoolExecutor() as pool:
            return pool.submit(cache.library, recipe).result()

    assert ctypes.CDLL(built(b'extern "C" int answer() { return 42; }')).answer() == 42
    with pytest.raises(jagforge.UserError, match=r"tiny\.cpp:1:\d+: error"):
        built(b"not C++")


def test_a_missing_compiler(write, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(
        jagforge.UserError, match=r"'no-such-compiler' was not found; install g\+\+"
    ):
        jagforge.load(write(op_file("uncompiled")))


def test_an_old_torch(write, monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.9.1")
    with pytest.raises(
        jagforge.UserError, match=r"needs torch 2\.11 or later, but this is 2\.9\.1"
    ):
        jagforge.load(write(op_file("uncompiled")))


def test_a_cache_that_cannot_be_written(write, monkeypatch):
    monkeypatch.setenv("JAGFORGE_CACHE", str(write("a file", "in the way") / "cache"))
    with pytest.raises(
        jagforge.UserError, match="set JAGFORGE_CACHE to a directory that is writable"
    ):
        jagforge.load(write(op_file("uncompiled")))


def test_a_warm_cache_is_only_read():
    script = """
        import os, sys
        from jagforge.compile import cache

        def refuse_writes(event, args):
            writes = event == "os.mkdir" or event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)
            if writes and str(args[0]).startswith(str(cache.root())):
                raise PermissionError(args[0])

        sys.addaudithook(refuse_writes)
        import jagforge_ops
    """
    assert_ran(run_script(script))


def test_a_full_disk(folder):
    limit = "import resource as r; r.setrlimit(r.RLIMIT_FSIZE, (40_000, 40_000))"
    done = run_python("-c", limit + USE, cwd=folder, JAGFORGE_CACHE=folder / CACHE, **COLD)
    assert "set JAGFORGE_CACHE to a directory that is writable and has space" in done.stdout
    finish(start(folder))


def test_without_nvcc_the_build_says_so(tmp_path, monkeypatch, capsys):
    from devtools.trial import report_cuda

    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setattr(toolchain, "torch_has_cuda", lambda: True)
    report_cuda()
    assert [path.name for path in build.libraries(ROOT / "generated/jagforge_ops")] == [
        "jagforge_ops_cpu.so"
    ]
    printed = capsys.readouterr()
    assert "no nvcc was found" in printed.out
    assert "no nvcc was found" in printed.err


@pytest.fixture
def cuda_torch(tmp_path, monkeypatch):
    """Torch says that it is for CUDA 12, and the nvcc in CUDA_HOME is a script that fails."""
    nvcc = tmp_path / "cuda/bin/nvcc"
    cache.write_whole(nvcc, b'#!/bin/sh\necho "release $RELEASE.0"; exit 1\n')
    nvcc.chmod(0o755)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "cuda"))
    monkeypatch.setenv("RELEASE", "12")
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    monkeypatch.setattr(driver, "query", lambda: driver.Driver(12, [(8, 6)]))
    return nvcc


def test_a_failed_cuda_build_leaves_the_cpu_ops(cuda_torch, capsys):
    (cpu,) = build.libraries(ROOT / "generated/jagforge_ops")
    assert cpu.name == "jagforge_ops_cpu.so"
    assert "on the CPU only: compiling jagforge_ops_cuda" in capsys.readouterr().err


def test_a_cuda_library_that_was_built_without_a_gpu_loads_without_nvcc(
    cuda_torch, write, tmp_path, monkeypatch
):
    monkeypatch.setenv("JAGFORGE_CACHE", str(tmp_path / "cache"))
    package = cached_package(read_spec(write(op_file("baked"))))
    wanted = [recipes.cpu(package), recipes.cuda(package, toolchain.DEFAULT_ARCHITECTURES)]
    paths = [cache.path_of(recipe) for recipe in wanted]
    for path in paths:
        cache._publish(cuda_torch, path)
    cuda_torch.unlink()
    assert build.libraries(package) == paths


def test_nvcc_is_compared_with_torch_and_the_driver(cuda_torch, monkeypatch):
    assert toolchain.version_warning(cuda_torch) is None
    monkeypatch.setenv("RELEASE", "13")
    with pytest.raises(jagforge.UserError, match="for CUDA 13, but the driver runs only CUDA 12"):
        toolchain.version_warning(cuda_torch)
    monkeypatch.setattr(driver, "query", lambda: driver.Driver(13, [(9, 0)]))
    assert "for CUDA 13, but torch is for CUDA 12" in toolchain.version_warning(cuda_torch)


NVML = """
extern "C" {
int nvmlInit_v2() { return 0; }
int nvmlSystemGetCudaDriverVersion(int* version) { return *version = 12080, 0; }
int nvmlDeviceGetCount_v2(unsigned* count) { return *count = 4, 0; }
static int gpus[4] = {120, 80, 80, 75};
int nvmlDeviceGetHandleByIndex_v2(unsigned at, int** gpu) { return *gpu = gpus + at, at == 3; }
int nvmlDeviceGetCudaComputeCapability(int* gpu, int* major, int* minor) {
  return *major = *gpu / 10, *minor = *gpu % 10, 0;
}
}
"""


def test_the_architectures_of_the_gpus_that_are_present(write, tmp_path, monkeypatch):
    library = tmp_path / "nvml.so"
    command = [*toolchain.host_compiler(), "-shared", "-fPIC", write(NVML, "nvml.cpp")]
    subprocess.run([*command, "-o", library], check=True)
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)
    monkeypatch.setattr(driver, "query", driver.query.__wrapped__)
    monkeypatch.setattr(driver, "LIBRARY", str(library))
    assert driver.query() == driver.Driver(12, [(8, 0), (12, 0)])
    assert toolchain.architectures() == "8.0;12.0+PTX"
    assert toolchain.architectures(portable=True) == "8.0;9.0+PTX;12.0"
    monkeypatch.setattr(driver, "LIBRARY", str(tmp_path / "absent.so"))
    assert toolchain.architectures() == "8.0;9.0+PTX"


def test_nvcc_is_not_run_again_for_one_of_the_architectures_it_has_checked(
    folder, monkeypatch, capsys
):
    if not toolchain.nvcc():
        lacking("nvcc")
    monkeypatch.setenv("JAGFORGE_CACHE", str(folder / CACHE))
    package = cached_package(read_spec(folder / "ops.yaml"))
    files = recipes.kernel_files(package, "cuda")
    without_runtime = {
        n: files[n] for n in files if not (n.startswith("cuda/") and n.endswith(".cu"))
    }
    monkeypatch.setattr(recipes, "kernel_files", lambda *_: without_runtime)
    both = kernel_report.check_kernels(package, ["80", "90"])
    assert {kernel.architecture for kernel in both} == {"80", "90"}
    assert "nvcc op-" in capsys.readouterr().err
    one = kernel_report.check_kernels(package, ["90"])
    assert one == [kernel for kernel in both if kernel.architecture == "90"]
    assert "nvcc" not in capsys.readouterr().err
