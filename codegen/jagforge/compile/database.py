"""A compilation database, with which clangd and other tools understand the generated sources."""

from __future__ import annotations

import json
from pathlib import Path

import torch

from ..paths import TEMPLATES
from . import recipes, toolchain


def compile_commands(package: Path) -> str:
    """Its commands name the sources where they lie, not their copies in the cache."""
    includes = [f"-I{TEMPLATES}", f"-I{package.resolve()}"]
    includes += ["-isystem", str(Path(torch.__file__).parent / "include")]
    host = [*toolchain.host_compiler(), "-std=c++17", "-fPIC", *recipes.cpu(package).flags]
    device = [str(toolchain.nvcc() or "nvcc"), *recipes.NVCC_FLAGS]
    sources = [
        *package.glob("csrc/**/*.c[pu]*"),
        *TEMPLATES.glob("cpu/**/*.cpp"),
        *TEMPLATES.glob("binding/*.cpp"),
    ]
    entries = [
        {
            "directory": str(package.resolve()),
            "file": str(path.resolve()),
            "arguments": [
                *(device if path.suffix == ".cu" else host),
                *includes,
                "-c",
                str(path.resolve()),
            ],
        }
        for path in sorted(sources)
        if path.suffix in (".cpp", ".cu")
    ]
    return json.dumps(entries, indent=1) + "\n"
