"""What the lowering needs to know of the code that it writes for. The rest is in the headers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from ..ir import primitives as p
from ..ir.draws import UNIFORM
from ..ir.expr import Expr, Kind, Primitive, Syntax
from .statements import Space

TYPES = {
    Kind.BOOL: "bool",
    Kind.INT: "i64",
    Kind.UINT: "u64",
    Kind.FLOAT: "double",
    Kind.REAL: "real",  # which each variant of a kernel defines
    Kind.SUM: "jf::ExactSum",
}

# What a value costs to compute again, in arithmetic operations: see `placement`.
FUNCTION_COST = 16
MANY_TIMES = 16  # a guess at the iterations of a loop


@dataclass(frozen=True)
class Target:
    name: str
    # Its code has guards, so a value is computed where the program has it, and failures keep their
    # order. Without them, a value may move wherever it is best computed.
    has_checks: bool = False
    # A row is kept in a table if that saves so many operations for each column.
    cost_of_a_row_table: int = 0
    divides_slowly: bool = False  # so a quotient is as well worth a table as a function is
    # Whether a number for each index of a range can be kept in a table. If not, a few are memoized.
    has_range_tables: bool = False
    most_memos: int = 0
    # A sum of rows goes through its range once for each part of a row that registers hold.
    # Otherwise it adds whole rows to a table.
    columns_outermost: bool = False
    # The threads that run an outer iteration together, and those that run one of an inner loop.
    meetings: tuple[str, str] | None = None
    namespace: str = ""  # of the reducers Sum, Max and Min
    declarations: Mapping[Space, str] = field(default_factory=dict)

    def reducer(self, reducer: p.Reducer) -> str:
        name = "Sum" if reducer is p.SUM else "Max" if combiner(reducer) is p.MAX else "Min"
        return f"{self.namespace}::{name}"


def combiner(reducer: p.Reducer) -> Primitive:
    """The operation that takes in a term. Of bools, the greatest is whether any holds."""
    return p.ADD if reducer is p.SUM else p.MAX if reducer in (p.GREATEST, p.ANY) else p.MIN


# The two factors by which CUDA multiplies in place of a division: see cuda/rows/reciprocals.cuh.
SCALE = Primitive("scale", cpp=Syntax("teams::scale_for({0})"), costly=True)
RECIPROCAL = Primitive("reciprocal", cpp=Syntax("teams::scaled_reciprocal({0})"), costly=True)


def is_function(expr: Expr) -> bool:
    return expr.op in (p.POW, UNIFORM, SCALE, RECIPROCAL) or expr.op in p.FUNCTIONS.values()


# Host programs, and the functions that a tuned kernel calls in each iteration, on any device.
NUMBERS = Target("numbers", has_checks=True)

CPU = Target(
    "cpu",
    cost_of_a_row_table=15,
    has_range_tables=True,
    namespace="simd",
    declarations={
        Space.REGISTERS: "{type} {name}[simd::kGroup];",
        Space.SCRATCH: "const auto {name} = worker.table<{type}>({slot}, {start}, {stop});",
    },
)

# Between the products of CUDA's tiles, a thread computes single numbers and has no tables.
CUDA_TILES = Target("cuda tiles", namespace="teams")

CUDA = Target(
    "cuda",
    cost_of_a_row_table=128,  # its first part takes registers
    divides_slowly=True,
    most_memos=4,  # each takes 2 KB of a block's shared memory
    columns_outermost=True,
    meetings=("team.mask()", "teams::mask_of_run(team.job().lane_bits)"),
    namespace="teams",
    declarations={
        Space.REGISTERS: "teams::Row<{type}, size> {name};",
        Space.SCRATCH: "teams::Table<teams::Row<{type}, size>, {slot}> {name};",
        Space.SHARED: "JF_MEMO({name}, {type});",
    },
)

# The rows that a phase of a recurrence keeps are cells of its slot.
CUDA_RECURRENCE = replace(
    CUDA,
    most_memos=0,
    declarations={
        **CUDA.declarations,
        Space.SCRATCH: "const auto {name} = slot.template table<{type}>({slot});",
    },
)
