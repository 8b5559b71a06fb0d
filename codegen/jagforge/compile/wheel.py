"""Packs a generated package and its compiled libraries into a wheel that needs only torch."""

from __future__ import annotations

import base64
import hashlib
import io
import sysconfig
import zipfile
from collections.abc import Iterable
from pathlib import Path

from .. import __version__
from ..model import Spec
from . import cache, toolchain


def write_wheel(spec: Spec, package: Path, libraries: Iterable[Path], directory: Path) -> Path:
    """The libraries use no symbol of Python, so one wheel serves every Python 3 on its platform."""
    tag = f"py3-none-{sysconfig.get_platform().replace('-', '_').replace('.', '_')}"
    name = f"{spec.package.lower()}-{spec.version}"
    sources = sorted([*package.glob("*.py"), package / "py.typed"])
    files = {f"{spec.package}/{path.name}": path.read_bytes() for path in sources}
    files |= {f"{spec.package}/lib/{path.name}": path.read_bytes() for path in libraries}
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
