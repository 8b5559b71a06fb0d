"""What the machine code of the tuned CUDA kernels must be like, which no emulator can tell."""

from __future__ import annotations

import math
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


ROW_LOAD = r"LDG\.E\.128\.CONSTANT"  # of a tensor; those of scratch memory are not constant
DIVISION = r"FCHK|MUFU\.RCP|CALL"
DOUBLE = r"D(ADD|MUL|FMA|SETP)|F2F\.F64"


def a_loop_has(*opcodes: str) -> Test:
    return lambda _, code: any(all(map(loop.count, opcodes)) for loop in code.loops)


def _hot_loops(code: Code) -> list[Code]:
    """What a row kernel runs for each row of a bag, within its loops over bags and over chunks."""
    inner = {loop for bags in code.loops for chunks in bags.loops for loop in chunks.loops}
    return [loop.own for loop in inner if loop.own.count(ROW_LOAD)]


def no_hot_loop_has(opcodes: str) -> Test:
    return lambda _, code: bool(hot := _hot_loops(code)) and not any(c.count(opcodes) for c in hot)


def _loads_in_flight(least: int, loops: int) -> Test:
    return lambda _, code: sum(c.in_flight(ROW_LOAD) >= least for c in _hot_loops(code)) >= loops


def _covers_latency(kernel: Kernel, code: Code) -> bool:
    threads = (64 << 10) // (math.ceil(kernel.registers / 8) * 8)
    return any(16 * loop.in_flight(ROW_LOAD) * threads >= 32 << 10 for loop in _hot_loops(code))


def _shuffles_with_the_full_mask(_: Kernel, code: Code) -> bool:
    """Any other mask is first compared between the lanes."""
    return any(loop.count("SHFL") and not loop.count("MATCH|REDUX") for loop in code.loops)


def _converts_one_type(kernel: Kernel, code: Code) -> bool:
    """It rounds to its own type in hardware, and knows nothing of the other."""
    half, brain = code.count(r"F2FP\.F16|HADD2\.F32"), code.count(r"F2FP\.BF16")
    own, other = (brain, half) if "Bfloat16" in kernel.name else (half, brain)
    return own > 0 and not other


def _rows(op: str, formats: str = "Float32|Bfloat16") -> str:
    return rf"^rows_kernel<op_{op}_\d+_rows_step\d, ({formats}),"


# Ops, each with how many of its loops load rows of a bag. The last is a user's: see `USERS_OPS`.
_PASSES = {
    "jagged_sum": 1,
    "jagged_max": 1,
    "gather_pool": 1,
    "jagged_softmax": 3,
    "target_attention": 2,
    "standardize_bags": 3,
}
_WRITERS = ("jagged_softmax", "standardize_bags")  # of a row for each row
_BACKWARDS = tuple(f"_backward__{op}" for op in (*_WRITERS, "target_attention"))

RULES = (
    *(
        Rule(_rows(op, name), "load four turns at once", _loads_in_flight(4 * vectors, loops))
        for op, loops in _PASSES.items()
        for name, vectors in (("Float32", 2), ("Bfloat16", 1))
    ),
    *(
        rule
        for op in (*_PASSES, *_BACKWARDS)
        for rule in (
            Rule(_rows(op), "keep 32 KB in flight on a multiprocessor", _covers_latency),
            Rule(_rows(op), "load 16 bytes, and not divide", no_hot_loop_has(DIVISION)),
            Rule(_rows(op), "compute no double for a row", no_hot_loop_has(DOUBLE)),
            Rule(_rows(op), "use no local memory", lambda kernel, _: not kernel.stack_bytes),
        )
    ),
    *(
        Rule(_rows(op), "store 16 bytes at a time", no_hot_loop_has(r"STG(?!\.E\.128)"))
        for op in (*_WRITERS, *_BACKWARDS, "_backward__jagged_sum")
    ),
    Rule(_rows("target_attention"), "shuffle with the full mask", _shuffles_with_the_full_mask),
    Rule(_rows("jagged_softmax", "Float16|Bfloat16"), "convert one type", _converts_one_type),
    Rule(
        _rows("jagged_sum"),
        "read the call's status through its cache",
        lambda _, code: not code.count(r"LDG.*\.(SYS|GPU)"),
    ),
    Rule(
        r"^(un)?pack_runs_kernel<",
        "move 16 bytes at a time",
        a_loop_has(r"LDG?\.E\.128", r"STG\.E\.128"),
    ),
)


def _multiplies_in_its_own_type(kernel: Kernel, code: Code) -> bool:
    own = r"HMMA\.16816\.F32\.BF16" if "Bfloat16" in kernel.name else r"HMMA\.16816\.F32$"
    return 0 < code.count(own) == code.count("HMMA")


def _sweeps(code: Code) -> list[Code]:
    """The innermost loops in which the block meets, and multiplies."""
    return [
        loop
        for loop in code.loops
        if loop.count("BAR")
        and loop.count("HMMA")
        and not any(inner.count("BAR") for inner in loop.loops)
    ]


def each_sweep_has(*opcodes: str) -> Test:
    return lambda _, code: (
        bool(_sweeps(code))
        and all(sweep.count(opcode) for sweep in _sweeps(code) for opcode in opcodes)
    )


# The last three are a user's: see tensor_cores.py.
_PRODUCTS = (
    *("jagged_attention", "hstu_attention", "jagged_bmm", "jagged_dense_bmm", "jagged_jagged_bmm"),
    *("capped_attention", "recent_attention", "gated_bmm"),
)

TILE_RULES = tuple(
    Rule(rf"^tiles_kernel<op_{way}{op}_\d+_tiles_step\d, (Float16|Bfloat16),", demand, holds)
    for op in _PRODUCTS
    for way in ("(_keep__)?", "_backward__")
    for demand, holds in (
        ("multiply on tensor cores", _multiplies_in_its_own_type),
        ("copy ahead and load matrices in each sweep", each_sweep_has(r"LDGSTS.*\.128", "LDSM")),
        ("use no local memory", lambda kernel, _: not kernel.stack_bytes),
        ("have no atomic on floats", lambda _, code: not code.count(r"(RED|ATOM).*\.(F\d|BF)")),
    )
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
