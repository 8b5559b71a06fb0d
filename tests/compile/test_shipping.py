"""What leaves the checkout: the installed package, prebuilt wheels, the library in a C++ host."""

import os
import platform
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

import jagforge_ops
from devtools import ROOT, SOURCE
from installs import PIP, installed_from
from jagforge.compile import toolchain
from jagforge.compile.wheel import platform_tag
from support import assert_ran, cli_here, lacking, run_python, run_script


def output_of(*command, **options):
    done = subprocess.run(
        [*map(str, command)], capture_output=True, text=True, check=False, **options
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def test_the_library_imports_only_stable_symbols():
    library = jagforge_ops.library_paths()[0]
    symbols = [line.split()[-1] for line in output_of("nm", "-D", "-u", library).splitlines()]
    own = [s for s in symbols if not re.search(r"@(GLIBC|GLIBCXX|CXXABI|GCC)_|^_ITM_|^__gmon", s)]
    assert "aoti_torch_empty_strided" in own
    assert [s for s in own if not s.startswith(("aoti_torch_", "torch_"))] == []
    assert "python" not in output_of("readelf", "-d", library).lower()


def test_of_the_lambdas_in_a_row_kernel_only_shared_loops_stay_calls():
    symbols = output_of("nm", "-C", jagforge_ops.library_paths()[0])
    lambdas = r" jagforge_ops::kernels::(\w+).*::operator\(\)[^(){}]*\(([^()]*)\) const$"
    found = re.findall(lambdas, symbols, re.M)
    others = {("tiles" in step, own) for step, own in found if not own.startswith("jf::Worker&")}
    assert len(found) > len(others)
    # Code that is compiled once calls a query's range, and the masks of a block and of a query.
    callbacks = ("long", "long, long, long, long", "long, unsigned long, unsigned long, long")
    assert others == {(True, parameters) for parameters in callbacks}
    assert not re.search(rf"operator\(\)\({callbacks[-1]}\) const::\{{lambda", symbols)


def test_a_cpp_program_with_no_python_calls_an_op(tmp_path):
    home, program = Path(torch.__file__).parent, tmp_path / "host"
    libraries = (f"-L{home}/lib", f"-Wl,-rpath,{home}/lib", "-ltorch_cpu", "-lc10", "-ldl")
    source = ("-std=c++20", f"-I{home}/include", Path(__file__).with_name("host.cpp"))
    output_of(*toolchain.host_compiler(), *source, "-o", program, *libraries)
    assert "libpython" not in output_of("ldd", program)
    printed = output_of(program, jagforge_ops.library_paths()[0])
    assert printed == "[1, 2, 0] invert_permute: permute[1] is 5, but permute has 2 entries"


def test_a_wheel_of_our_ops_needs_no_compiler_and_no_jagforge(capfd, tmp_path):
    done = cli_here(capfd, "wheel", SOURCE, "-o", tmp_path, "--backends", "cpu")
    wheel = Path(assert_ran(done).split()[-1])
    tag = re.fullmatch(r"jagforge_ops-0\.3\.0-py3-none-(manylinux_2_\d+_\w+)\.whl", wheel.name)[1]
    needed = re.findall(r"Name: (\S+)", output_of("readelf", "-V", jagforge_ops.library_paths()[0]))
    assert tag == platform_tag(f"\0{name}\0".encode() for name in needed)
    assert b"Requires-Dist: torch>=2.11\n" in zipfile.ZipFile(wheel).read(
        "jagforge_ops-0.3.0.dist-info/METADATA"
    )
    assert_ran(run_python(*PIP, "install", "--no-deps", "--target", tmp_path / "site", wheel))
    bare = {"PYTHONPATH": tmp_path / "site", "PATH": "", "JAGFORGE_CACHE": tmp_path / "cache"}
    assert "works" in assert_ran(
        run_python(Path(__file__).with_name("wheel_check.py"), cwd=tmp_path, **bare)
    )
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize(
    ("needs", "glibc"),
    [
        ("GLIBC_2.2.5 GLIBCXX_3.4 GCC_3.0", 28),
        ("GLIBC_2.32 GLIBC_2.4 GLIBCXX_3.4.21", 32),
        ("GLIBC_2.14 GLIBCXX_3.4.26", 31),
        ("GLIBC_2.14 CXXABI_1.3.13", 34),
        ("GLIBC_2.34 GLIBCXX_3.4.30", 35),
        ("GLIBC_2.14 GLIBC_ABI_DT_RELR", 36),
        ("GLIBC_2.38 GLIBCXX_3.4.32", 39),
        ("GLIBC_2.14 GLIBCXX_3.4.99", 44),
    ],
)
def test_a_wheel_is_tagged_for_what_its_libraries_need(monkeypatch, needs, glibc):
    monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc", "2.44"))
    names = "\0".join(["", *needs.split(), ""]).encode()
    assert platform_tag([b"", names]) == f"manylinux_2_{glibc}_{platform.machine()}"


def test_installed_from_git_the_ops_import_from_any_directory(tmp_path):
    if not (ROOT / ".git").exists():
        lacking("a git repository")
    settings = installed_from(f"git+file://{ROOT}", tmp_path)
    script = """
        import torch, jagforge_ops
        print(jagforge_ops.__file__, jagforge_ops.invert_permute(torch.tensor([1, 2, 0])))
    """
    printed = assert_ran(run_script(script, cwd="/", **settings))
    assert f"{tmp_path}/site/jagforge_ops/__init__.py tensor([2, 0, 1])" in printed
    assert "next:" in output_of("jagforge", "init", "new", cwd=tmp_path, env=os.environ | settings)


@pytest.mark.skipif(sys.platform != "linux", reason="the tutorial's commands are for a Linux shell")
def test_the_tutorial_works_with_a_built_package(tmp_path):
    """Runs each `sh` block. A block after 'Add this to `FILE`' is appended to that file."""
    assert_ran(run_python(*PIP, "wheel", "--no-deps", "-w", tmp_path, ROOT, PYTHONPATH=None))
    settings = os.environ | installed_from(next(tmp_path.glob("jagforge-*.whl")), tmp_path)
    blocks = r"(?:[Aa]dd this to `(\S+)`[^`]*)?```(\w+)\n(.*?)```"
    printed = ""
    for file, language, text in re.findall(
        blocks, (ROOT / "docs/tutorial.md").read_text(), re.DOTALL
    ):
        if file:
            with (tmp_path / file).open("a") as opened:
                opened.write("\n" + text)
        elif language in ("sh", "python") and "git+" not in text:
            shell = ("bash", "-ec") if language == "sh" else (sys.executable, "-c")
            printed += output_of(*shell, text, cwd=tmp_path, env=settings)
        elif language == "text":
            assert all(line in printed for line in text.splitlines()), text
    assert printed.count("all passed") == 2
    assert (tmp_path / "site/my_ops/lib/my_ops_cpu.so").exists()
