"""Reads the instructions that nvcc has made of a kernel, and finds its loops."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from . import cache, toolchain
from .kernel_report import Kernel
from .toolchain import BuildError

_LINE = re.compile(r"^\s*/\*([0-9a-f]{4,})\*/\s+(@!?\w+ )?\s*([\w.]+) ?(.*?) ?;", re.MULTILINE)
_REGISTER = re.compile(r"\bR(\d+)(\.64)?")


@dataclass(frozen=True)
class Instruction:
    address: int
    guard: str  # such as `@!P0`, if it has one
    opcode: str  # with its modifiers, such as `LDG.E.128.CONSTANT`
    operands: str

    def __str__(self) -> str:
        return f"{self.address:04x} {self.guard:6}{self.opcode} {self.operands}"

    def matches(self, pattern: str) -> bool:
        """Whether the opcode starts with this regular expression."""
        return re.match(pattern, self.opcode) is not None

    @property
    def target(self) -> int | None:
        """Where it may branch to."""
        return int(self.operands.split()[-1], 16) if self.matches("BRA") else None

    @property
    def registers(self) -> set[int]:
        """Those that it names. Of a vector, that is the first."""
        found = _REGISTER.findall(self.operands)
        return {int(number) + k for number, pair in found for k in range(2 if pair else 1)}


@dataclass(frozen=True)
class Code:
    """A kernel, or one of its loops, in the order of its addresses."""

    instructions: tuple[Instruction, ...]

    def __str__(self) -> str:
        return "\n".join(map(str, self.instructions))

    def count(self, pattern: str) -> int:
        return sum(instruction.matches(pattern) for instruction in self.instructions)

    @cached_property
    def loops(self) -> list[Code]:
        """From each target of a backward branch to the last such branch. Outer loops come first.

        nvcc puts rare paths after the kernel's end. Their branches back are not loops.
        """
        ends: dict[int, int] = {}
        limit = self._end
        for at in self.instructions:
            if (target := at.target) is not None and target < at.address <= limit:
                ends[target] = at.address
        first = self.instructions[0].address
        return [
            Code(tuple(at for at in self.instructions if start <= at.address <= end))
            for start, end in sorted(ends.items())
            if start > first
        ]

    @property
    def _end(self) -> int:
        """The address at which the main path ends."""
        exits = [at.address for at in self.instructions if at.matches("EXIT") and not at.guard]
        return exits[-1] if exits else self.instructions[-1].address

    @cached_property
    def own(self) -> Code:
        """Without its loops."""
        inner = {at.address for loop in self.loops for at in loop.instructions}
        return Code(tuple(at for at in self.instructions if at.address not in inner))

    def in_flight(self, pattern: str) -> int:
        """The most such loads that are issued before anything names a register that one fills."""
        most, waiting = 0, list[set[int]]()
        for at in self.instructions:
            if any(filled & at.registers for filled in waiting):
                waiting.clear()
            if at.matches(pattern) and (first := _REGISTER.search(at.operands)):
                words = 4 if ".128" in at.opcode else 2 if ".64" in at.opcode else 1
                waiting.append({int(first[1]) + k for k in range(words)})
                most = max(most, len(waiting))
        return most


def parsed(listing: str) -> Code:
    found = _LINE.findall(listing)
    return Code(tuple(Instruction(int(at, 16), guard.strip(), *rest) for at, guard, *rest in found))


def code_of(kernels: Iterable[Kernel]) -> dict[Kernel, Code]:
    """Each kernel is disassembled once, from the object file that `check_kernels` has kept."""
    listings = {
        kernel: kernel.compiled.with_suffix(f".{cache.digest(kernel.symbol.encode())}.sass")
        for kernel in kernels
    }
    missing = [kernel for kernel, listing in listings.items() if not listing.is_file()]

    def keep_listings(compiled: Path) -> None:
        wanted = {kernel.symbol: kernel for kernel in missing if kernel.compiled == compiled}
        architecture = next(iter(wanted.values())).architecture
        for symbol, text in _disassembled(compiled, architecture, wanted):
            cache.write_whole(listings[wanted[symbol]], text.encode())

    with ThreadPoolExecutor(toolchain.jobs()) as pool:
        list(pool.map(keep_listings, {kernel.compiled for kernel in missing}))
    return {kernel: parsed(listing.read_text()) for kernel, listing in listings.items()}


def _disassembled(
    compiled: Path, architecture: str, symbols: Iterable[str]
) -> Iterator[tuple[str, str]]:
    folders = os.pathsep.join(_tool_folders())
    if not (shutil.which("nvdisasm", path=folders) and shutil.which("cuobjdump", path=folders)):
        raise BuildError(
            "cuobjdump and nvdisasm were not found; "
            "pip install nvidia-cuda-cuobjdump nvidia-cuda-nvdisasm"
        )
    command = ["cuobjdump", "-sass", f"-arch=sm_{architecture}", f"-fun={','.join(symbols)}"]
    environment = {**os.environ, "PATH": folders}
    done = subprocess.run(
        [*command, str(compiled)], env=environment, capture_output=True, text=True, check=False
    )
    if done.returncode:
        raise BuildError(f"cuobjdump cannot read {compiled}:\n{done.stderr}")
    for function in done.stdout.split("Function : ")[1:]:
        yield function.split()[0], "\n".join(line[0] for line in _LINE.finditer(function))


def _tool_folders() -> Iterator[str]:
    """Those of NVIDIA's wheels, and then the toolkit's."""
    yield from (str(path) for root in sys.path for path in Path(root).glob("nvidia/cu*/bin"))
    yield str(toolchain.cuda_home(toolchain.require_nvcc()) / "bin")
    yield toolchain.search_path()
