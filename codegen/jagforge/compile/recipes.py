"""What goes into each library: sources, headers and flags."""

from __future__ import annotations

import os
import platform
import re
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch

from ..paths import TEMPLATES
from . import sanitizers, toolchain

_COMPILED = (".cpp", ".cu")
_HOST_FLAGS = (
    "-fvisibility=hidden",
    "-Wno-psabi",  # its notes are about calls that are all inlined
    "-ffp-contract=off",  # floats round alike on every instruction set, and in the interpreter
    f"-DTORCH_TARGET_VERSION={toolchain.ABI_TARGET}",
)
_LINK_FLAGS = (
    "-Wl,--as-needed",  # drops torch_python, which cpp_extension always names
    "-lstdc++",  # before torch, whose libraries export some of its symbols in some versions
)
_INCLUDE = re.compile(rb'#\s*(?:include|define JF_KERNEL_FILE)\s*["<](.+?)[">]')
_REPORT_ACCESSES = ("-fsanitize=thread", "--param=tsan-instrument-func-entry-exit=0")
NVCC_FLAGS = ("-O3", "-std=c++17", "--fmad=false", "-Xcompiler=-fvisibility=hidden")


@dataclass(frozen=True)
class Recipe:
    """`files` maps a path in the build directory to its content. Flags are unquoted words."""

    name: str
    files: Mapping[str, bytes]
    flags: tuple[str, ...]
    link_flags: tuple[str, ...] = _LINK_FLAGS
    cuda_flags: tuple[str, ...] = ()
    environment: Mapping[str, str] = field(default_factory=dict)

    @property
    def sources(self) -> list[str]:
        """Those that take longest come first, so that the cores finish together."""
        compiled = [name for name in self.files if name.endswith(_COMPILED)]
        return sorted(compiled, key=lambda name: (not name.startswith("csrc/"), name))

    @property
    def options(self) -> str:
        """What decides an object file, besides its sources and the compilers."""
        flags = (self.flags, self.cuda_flags, sorted(self.environment.items()))
        return repr((flags, platform.machine(), torch.__version__, torch.version.git_version))

    @property
    def compilers(self) -> str:
        """Tells the compilers from any others. Raises `MissingCompiler`."""
        programs = toolchain.host_compiler()
        if self.cuda_flags:
            programs += [str(toolchain.require_nvcc()), toolchain.nvcc_host_compiler()]
        return toolchain.fingerprint(programs)


def inputs(source: str, files: Mapping[str, bytes]) -> list[bytes]:
    """The content of `source` and of every one of `files` that it includes, however indirectly."""
    found = [source]
    for name in found:
        for path in map(bytes.decode, _INCLUDE.findall(files[name])):
            beside = os.path.normpath(Path(name).parent / path)
            found += sorted({path, beside} & files.keys() - set(found))
    return [files[name] for name in found]


def _read(root: Path, *folders: str) -> dict[str, bytes]:
    paths = (path for folder in folders for path in sorted((root / folder).glob("*")))
    code = (path for path in paths if path.suffix in (*_COMPILED, ".h", ".cuh"))
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in code}


def kernel_files(package: Path, device: str) -> dict[str, bytes]:
    inner = ("cpu/simd", "cpu/products") if device == "cpu" else ("cuda/rows", "cuda/products")
    files = _read(TEMPLATES, "include", device, *inner)
    files |= _read(package, "csrc/ops", "csrc/patterns", f"csrc/{device}")
    # Object files are named after their sources' base names, and an op may be called anything.
    for name in [n for n in files if n.startswith(f"csrc/{device}/") and n.endswith(_COMPILED)]:
        files[name.replace(f"/{device}/", f"/{device}/op-")] = files.pop(name)
    unused = _unused_sources(files, device)
    used = {name: data for name, data in files.items() if name not in unused}
    return joined(used, lambda source: re.sub(r"(?<=/op-)_(backward|keep)__(?=\w+\.)", "", source))


def _has_user_pattern(source: bytes) -> bool:
    return b'"../patterns/' in source


def joined(files: Mapping[str, bytes], unit_of: Callable[[str], str]) -> dict[str, bytes]:
    """With the generated sources of each unit as one, so that they read their headers once.

    Those of users' patterns stay apart, as their names might clash.
    """
    units: dict[str, list[str]] = {}
    for name, data in files.items():
        if "/op-" in name and name.endswith(_COMPILED) and not _has_user_pattern(data):
            units.setdefault(unit_of(name), []).append(name)
    result = dict(files)
    for unit, sources in units.items():
        if unit in sources or unit not in files:
            result[unit] = b"".join(result.pop(source) for source in sources)
    return result


def _unused_sources(files: Mapping[str, bytes], device: str) -> set[str]:
    """A source is needed if its own header is or, having none, if one that it includes is."""
    pattern = re.compile(rb'^#include "(%s/.+)"' % device.encode(), re.MULTILINE)
    includes = {name: {h.decode() for h in pattern.findall(data)} for name, data in files.items()}
    sources = {n for n in files if n.startswith(f"{device}/") and n.endswith(_COMPILED)}
    needed = {name for name in files if name.startswith("csrc/")}
    while True:
        more = {header for name in needed for header in includes.get(name, ())}
        for source in sources:
            own = {source.replace(".cpp", ".h") if device == "cpu" else f"{source}h"} & set(files)
            more |= {source} if (own or includes[source]) & needed else set()
        if more <= needed:
            return sources - needed
        needed |= more


def _files(package: Path, device: str) -> dict[str, bytes]:
    return kernel_files(package, device) | _read(TEMPLATES, "binding") | _read(package, "csrc")


def _flags(*own: str) -> tuple[str, ...]:
    sanitizing = sanitizers.FLAGS if sanitizers.active() else ()
    return (*own, *sanitizing, *_HOST_FLAGS, *shlex.split(os.environ.get("JAGFORGE_CXXFLAGS", "")))


def _link_flags(*own: str) -> tuple[str, ...]:
    sanitizing = sanitizers.LINK_FLAGS if sanitizers.active() else ()
    return (*_LINK_FLAGS, *own, *sanitizing)


def _only_target() -> str:
    return f"JF_ONLY_{toolchain.vector_target().upper()}"


def for_this_processor(files: Mapping[str, str]) -> dict[str, str]:
    """A package's files, without the vector targets that this process will never choose.

    The code that does run is compiled as in the whole package, in about half the time.
    """
    include = '#include "cpu/simd/targets.h"'
    only = f"#define {_only_target()}\n{include}"
    return {name: text.replace(include, only) for name, text in files.items()}


def cpu(package: Path) -> Recipe:
    only = (f"-D{_only_target()}=",) if sanitizers.active() else ()  # it is run only here
    flags = _flags("-O3", *only)
    return Recipe(f"{package.name}_cpu", _files(package, "cpu"), flags, _link_flags())


def cuda(package: Path, architectures: str | None = None) -> Recipe:
    return Recipe(
        f"{package.name}_cuda",
        # cpp_extension also names the shared runtime, which NVIDIA's wheels have only with a
        # version in its name. An empty archive answers for it.
        _files(package, "cuda") | {"libcudart.a": b"!<arch>\n"},
        _flags("-O2", "-DUSE_CUDA", "-DJF_CUDA_TENSORS"),
        (*_LINK_FLAGS, "-Lsrc", "-l:libcudart_static.a", "-ldl", "-lrt", "-lpthread"),
        NVCC_FLAGS,
        {"TORCH_CUDA_ARCH_LIST": architectures or toolchain.architectures()},
    )


def emulator() -> Recipe:
    return Recipe("jagforge_emulator", _read(TEMPLATES, "emulator"), _flags("-O2"), _link_flags())


def as_emulated(name: str, files: Mapping[str, bytes], runtime: Path) -> Recipe:
    """The host compiler builds each `.cu` file as it is, and reports every access it makes."""
    files = dict(files)
    for source in [source for source in files if source.endswith(".cu")]:
        lean = "" if _has_user_pattern(files[source]) else '#include "cpu/lean.h"\n'
        files[f"{source}.cpp"] = f'{lean}#include "{Path(source).name}.h"\n'.encode()
        files[f"{source}.h"] = files.pop(source)
    headers = {k: v for k, v in _read(TEMPLATES, "emulator").items() if k.endswith(".h")}
    headers["cpu/lean.h"] = (TEMPLATES / "cpu/lean.h").read_bytes()
    reporting = () if sanitizers.active() else _REPORT_ACCESSES  # the two cannot be combined
    # -Og compiles in half the time of -O1, and still keeps locals in registers, unreported.
    flags = _flags("-Og", "-DJF_EMULATED", "-fno-strict-aliasing", "-fno-plt", *reporting)
    wrapped = "-Wl,--wrap=memcpy,--wrap=memmove,--wrap=memset"
    return Recipe(name, files | headers, flags, _link_flags(wrapped, str(runtime)))


def emulated(package: Path, runtime: Path) -> Recipe:
    return as_emulated(f"{package.name}_emulated", _files(package, "cuda"), runtime)
