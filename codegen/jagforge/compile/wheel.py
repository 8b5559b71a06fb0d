"""Packs a generated package and its compiled libraries into a wheel that needs only torch."""

from __future__ import annotations

import base64
import hashlib
import io
import platform
import re
import zipfile
from collections.abc import Iterable
from pathlib import Path

from ..ir.graph import Spec
from ..version import __version__
from . import cache, toolchain

_OLDEST_GLIBC = 28  # torch's own wheels need it
# A manylinux tag names only a glibc, 2.N. It also promises the C++ libraries of the oldest common
# distribution with that glibc, which have these symbol versions.
_CXX_LIBRARIES = {
    28: {"GLIBCXX": (3, 4, 24), "CXXABI": (1, 3, 11), "GCC": (7, 0, 0)},
    31: {"GLIBCXX": (3, 4, 28), "CXXABI": (1, 3, 12), "GCC": (7, 0, 0)},
    34: {"GLIBCXX": (3, 4, 29), "CXXABI": (1, 3, 13), "GCC": (7, 0, 0)},
    35: {"GLIBCXX": (3, 4, 30), "CXXABI": (1, 3, 13), "GCC": (12, 0, 0)},
    39: {"GLIBCXX": (3, 4, 33), "CXXABI": (1, 3, 15), "GCC": (14, 0, 0)},
}
_SYMBOL_VERSION = re.compile(rb"\0(GLIBC|GLIBCXX|CXXABI|GCC)_(\d+(?:\.\d+)*)(?=\0)")


def platform_tag(libraries: Iterable[bytes]) -> str:
    """The oldest manylinux that has every symbol version that the libraries name."""
    needed = [_OLDEST_GLIBC]
    for library in libraries:
        if b"\0GLIBC_ABI_DT_RELR\0" in library:
            needed.append(36)
        for name, number in _SYMBOL_VERSION.findall(library):
            needed.append(_first_glibc(name.decode(), tuple(map(int, number.split(b".")))))
    return f"manylinux_2_{max(needed)}_{platform.machine()}"


def _first_glibc(library: str, version: tuple[int, ...]) -> int:
    if library == "GLIBC":
        return version[1]
    for glibc, versions in _CXX_LIBRARIES.items():
        if version <= versions[library]:
            return glibc
    # Newer than the table, so only a system as new as this one is known to have it.
    return max(max(_CXX_LIBRARIES) + 1, int(platform.libc_ver()[1].split(".")[1]))


def write_wheel(spec: Spec, package: Path, libraries: Iterable[Path], directory: Path) -> Path:
    """The libraries use no symbol of Python, so one wheel serves every Python 3 on its platform."""
    compiled = {f"{spec.package}/lib/{path.name}": path.read_bytes() for path in libraries}
    tag = f"py3-none-{platform_tag(compiled.values())}"
    name = f"{spec.package.lower()}-{spec.version}"
    sources = sorted([*package.glob("*.py"), package / "py.typed"])
    files = {f"{spec.package}/{path.name}": path.read_bytes() for path in sources}
    files |= compiled
    files[f"{name}.dist-info/METADATA"] = _lines(
        "Metadata-Version: 2.1",
        f"Name: {spec.package}",
        f"Version: {spec.version}",
        f"Summary: The PyTorch ops of the namespace {spec.namespace}",
        "Requires-Python: >=3.10",
        f"Requires-Dist: torch>={'.'.join(map(str, toolchain.OLDEST_TORCH))}",
    )
    files[f"{name}.dist-info/WHEEL"] = _lines(
        "Wheel-Version: 1.0",
        f"Generator: jagforge {__version__}",
        "Root-Is-Purelib: false",
        f"Tag: {tag}",
    )
    record = f"{name}.dist-info/RECORD"
    files[record] = _lines(*(_recorded(*file) for file in files.items()), f"{record},,")
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for path, data in files.items():
            entry = zipfile.ZipInfo(path)  # with no date, so equal contents give equal bytes
            entry.external_attr = (0o100755 if path.endswith(".so") else 0o100644) << 16
            archive.writestr(entry, data, zipfile.ZIP_DEFLATED)
    cache.write_whole(directory / f"{name}-{tag}.whl", packed.getvalue())
    return directory / f"{name}-{tag}.whl"


def _lines(*lines: str) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode()


def _recorded(path: str, data: bytes) -> str:
    digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
    return f"{path},sha256={digest},{len(data)}"
