"""Compiles the tiles for every architecture. One format is enough, and much quicker than all."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from jagforge.backend import render
from jagforge.check import read_spec
from jagforge.compile.cache import write_files
from jagforge.compile.kernel_report import Kernel, check_kernels
from jagforge.ir.graph import Spec
from jagforge.selection import only

from . import ROOT, SOURCE
from .cover import kernels_of

USERS_PRODUCTS = ROOT / "tests/products/variants.yaml"
_FORMATS = re.compile(r"(?<=tiles::launch<\d)(, tiles::\w+)+")


def tile_kernels(usual: str, further: Sequence[str]) -> list[Kernel]:
    """A user's, and those of the shipped ops, which are compiled whole for the `usual` one."""
    shipped = read_spec(SOURCE)
    names = [op.name for op in shipped.ops.values() if op.public and "tiles" in kernels_of(op)]
    users = read_spec(USERS_PRODUCTS)
    return [*_in_bfloat16(only(shipped, names), further), *_in_bfloat16(users, [usual, *further])]


def _in_bfloat16(spec: Spec, architectures: Sequence[str]) -> list[Kernel]:
    files = {name: _FORMATS.sub(", tiles::Bfloat16", text) for name, text in render(spec).items()}
    with tempfile.TemporaryDirectory(prefix="jagforge-") as folder:
        write_files(Path(folder), {name: text.encode() for name, text in files.items()})
        found = check_kernels(Path(folder), architectures)
    return [kernel for kernel in found if kernel.name.startswith("tiles_kernel")]
