"""The build survives crowds, crashes and changes, and says what to do when it cannot go on."""

import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch

import jagforge
from devtools import ROOT
from jagforge.check import read_spec
from jagforge.compile import cache, kernel_report, recipes, toolchain
from jagforge.extension import cached_package
from support import assert_ran, environment, lacking, op_file, run_python, run_script

USE = "import jagforge, torch; print('got', jagforge.load('ops.yaml').step_up(torch.tensor([1])))"


@pytest.fixture
def folder(tmp_path):
    """A file, and a cold cache, on a path with spaces."""
    folder = tmp_path / "my ops"
    folder.mkdir()
    (folder / "ops.yaml").write_text(op_file("cold"))
    return folder


def start(folder, **changes):
    settings = environment(JAGFORGE_CACHE=folder / "the cache", **changes)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(
        [sys.executable, "-c", USE], cwd=folder, env=settings, start_new_session=True, **pipes
    )


def finish(process, result=2):
    output = process.communicate(timeout=600)[0]
    assert f"got tensor([{result}])" in output, output
    return output


def compiled(output):
    return [line.split()[-1] for line in output.splitlines() if line.startswith("  [")]


def test_eight_processes_compile_once_and_the_cache_then_heals_and_follows_edits(folder):
    outputs = [finish(process) for process in [start(folder) for _ in range(8)]]
    assert sum("built in" in output for output in outputs) == 1
    assert "compiling" not in finish(start(folder))

    (library,) = folder.glob("the cache/lib/*/*.so")
    library.write_bytes(library.read_bytes()[:5000])
    assert "built in" in finish(start(folder))

    (folder / "ops.yaml").write_text(op_file("cold", "x[i] + 5"))
    assert compiled(finish(start(folder), 6)) == ["op-step_up", "cold_ops_cpu.so"]

    # Another extension shares the runtime's object files, all but a damaged one.
    (damaged,) = folder.glob("the cache/obj/*/device.o")
    damaged.write_bytes(b"half")
    (folder / "ops.yaml").write_text(op_file("next"))
    made = sorted(compiled(finish(start(folder))))
    assert made == ["device", "next_ops_cpu.so", "op-step_up", "register"]


def test_a_killed_build_neither_hangs_nor_misleads_the_next(folder):
    for awaited, kill in (("lock", os.killpg), ("*.o", os.kill), ("*.o", os.killpg)):
        before = {
            path: path.stat().st_mtime_ns for path in folder.glob(f"the cache/work/cold*/{awaited}")
        }
        with start(folder) as process:
            while process.poll() is None and not set(
                folder.glob(f"the cache/work/cold*/{awaited}")
            ) - set(before):
                time.sleep(0.02)
                before = {path: stamp for path, stamp in before.items() if path.exists()}
            kill(process.pid, signal.SIGKILL)
        assert process.returncode == -signal.SIGKILL
    for path in folder.glob("the cache/work/cold*/*.o"):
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
    ]
    paths, objects = set(), set()
    for change in changes:
        change()
        paths.add(cache.path_of(recipes.cpu(package)))
        objects.add(cache.runtime_objects(recipes.cpu(package))["cpu/device.cpp"])
    assert len(paths) == len(objects) == len(changes)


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
    limit = "import resource as r; r.setrlimit(r.RLIMIT_FSIZE, (40_000, 40_000)); "
    done = run_python("-c", limit + USE, cwd=folder, JAGFORGE_CACHE=folder / "the cache")
    assert "set JAGFORGE_CACHE to a directory that is writable and has space" in done.stdout
    finish(start(folder))


def test_without_nvcc_the_build_says_so(tmp_path, monkeypatch, capsys):
    from devtools.trial import report_cuda
    from jagforge import compile as build

    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setattr(toolchain, "torch_has_cuda", lambda: True)
    report_cuda()
    assert [path.name for path in build.libraries(ROOT / "generated/jagforge_ops")] == [
        "jagforge_ops_cpu.so"
    ]
    printed = capsys.readouterr()
    assert "no nvcc was found" in printed.out
    assert "no nvcc was found" in printed.err


def test_the_gpu_report_can_be_rehearsed(tmp_path):
    assert_ran(
        run_python("build.py", "gpu", "--rehearse", "--only", "benchmark", "--out", tmp_path)
    )
    assert "| permute/103,000 of 2" in (tmp_path / "report.md").read_text()


def test_nvcc_is_not_run_again_for_one_of_the_architectures_it_has_checked(
    folder, monkeypatch, capsys
):
    if not toolchain.nvcc():
        lacking("nvcc")
    monkeypatch.setenv("JAGFORGE_CACHE", str(folder / "the cache"))
    package = cached_package(read_spec(folder / "ops.yaml"))
    both = kernel_report.check_kernels(package, ["80", "90"])
    assert {kernel.architecture for kernel in both} == {"80", "90"}
    assert "nvcc op-step_up.cu" in capsys.readouterr().err
    one = kernel_report.check_kernels(package, ["90"])
    assert one == [kernel for kernel in both if kernel.architecture == "90"]
    assert "nvcc" not in capsys.readouterr().err
