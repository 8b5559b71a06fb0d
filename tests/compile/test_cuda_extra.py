"""Which nvcc is found, with NVIDIA's wheels laid out as pip does it, and what is said of none."""

import shlex
import subprocess
import sys
from importlib import metadata

import pytest
import torch

from devtools import ROOT
from jagforge.compile import cache, recipes, toolchain


def program(path):
    cache.write_whole(path, b"#!/bin/sh\n")
    path.chmod(0o755)
    return path


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Torch is for CUDA 13, and there is no nvcc, and no package but those that are installed."""
    site, distributions = tmp_path / "site", metadata.distributions
    for variable in ("CUDA_HOME", "CUDA_PATH"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr(toolchain, "_USUAL_FOLDER", str(tmp_path / "usual"))
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(
        metadata, "distributions", lambda name: distributions(name=name, path=[str(site)])
    )

    def install(*names):
        for name in names:
            described = f"Name: {name}\nVersion: 13.0\n".encode()
            cache.write_whole(site / f"{name.replace('-', '_')}-13.0.dist-info/METADATA", described)
        if "nvidia-cuda-nvcc" in names:
            return program(site / "nvidia/cu13/bin/nvcc")

    return install


def test_the_extra_comes_after_cuda_home_and_before_the_system(install, tmp_path, monkeypatch):
    assert toolchain.nvcc() is None
    for path in (tmp_path / "usual/nvcc", tmp_path / "bin/nvcc"):
        assert program(path) == toolchain.nvcc()
    assert install("nvidia-cuda-nvcc", "nvidia-cuda-cccl") == toolchain.nvcc()
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "chosen"))
    assert program(tmp_path / "chosen/bin/nvcc") == toolchain.nvcc()


def test_wheels_that_cannot_serve_hide_no_toolkit(install, tmp_path, monkeypatch):
    system = program(tmp_path / "bin/nvcc")
    install("nvidia-cuda-nvcc")
    assert toolchain.nvcc() == system
    install("nvidia-cuda-cccl")
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    assert toolchain.nvcc() == system


def complaint():
    with pytest.raises(toolchain.MissingCompiler, match="no nvcc was found; ") as raised:
        toolchain.require_nvcc()
    return str(raised.value)


def test_the_command_names_the_project_only_where_it_is_installed(install):
    pip = [sys.executable, "-m", "pip", "install"]
    assert shlex.split(complaint().partition(" with: ")[2]) == [*pip, f"{ROOT}[cuda]"]
    install("jagforge")
    assert shlex.split(complaint().partition(" with: ")[2]) == [*pip, "jagforge[cuda]"]


def test_no_command_is_named_where_the_extra_would_not_help(install, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    assert "install a toolkit for CUDA 12" in complaint() and " -m pip " not in complaint()
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert f"CUDA_HOME is {tmp_path}; unset it" in complaint() and " -m pip " not in complaint()


def test_it_links_with_only_the_static_runtime(tmp_path):
    """cpp_extension ends the command with the toolkit's folder and `-lcudart`."""
    recipe = recipes.cuda(ROOT / "generated/jagforge_ops", "9.0")
    cache.write_files(tmp_path / "src", recipe.files)
    cache.write_whole(tmp_path / "lib/libcudart_static.a", b"!<arch>\n")
    command = [*toolchain.host_compiler(), "-shared", *recipe.link_flags, "-Llib", "-lcudart"]
    subprocess.run(command, cwd=tmp_path, check=True)
