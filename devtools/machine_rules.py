"""What the machine code of the tuned CUDA kernels must be like. The emulator sees only the source."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from jagforge.compile.kernel_report import Kernel
from jagforge.compile.machine_code import Code, code_of

Test = Callable[[Kernel, Code], bool]


@dataclass(frozen=True)
class Rule:
    kernels: str  # a regular expression, which must find a name that `build.py kernels` lists
    demand: str  # completes "The kernel must"
    holds: Test


def a_loop_has(*opcodes: str) -> Test:
    return lambda _, code: any(all(map(loop.count, opcodes)) for loop in code.loops)


RULES = (
    Rule(r"^rows_kernel<op_jagged_sum_\w+, Float32", "load 16 bytes", a_loop_has(r"LDG\.E\.128")),
)


def broken(kernels: Sequence[Kernel], rules: Sequence[Rule] = RULES) -> Iterator[str]:
    chosen = [[k for k in kernels if re.search(rule.kernels, k.name)] for rule in rules]
    code = code_of(kernel for found in chosen for kernel in found)
    for rule, found in zip(rules, chosen, strict=True):
        if not found:
            yield f"no kernel matches {rule.kernels}, which must {rule.demand}"
        for kernel in found:
            if not rule.holds(kernel, code[kernel]):
                yield f"{kernel.name} must {rule.demand} on sm_{kernel.architecture}"
