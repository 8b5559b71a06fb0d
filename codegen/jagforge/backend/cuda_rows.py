"""What cuda/rows/step.cuh.j2 lays out, for a step that computes on rows."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce

from ..dtypes import BY_NAME
from ..ir import primitives as p
from ..ir import slices
from ..ir.analysis import extent_of
from ..ir.expr import Expr, Kind, walk
from ..ir.graph import Op
from ..ir.loops import length_of_piece
from ..ir.sinks import Stores
from ..ir.step import Step
from ..ir.tensor import Tensor
from ..kernel import cuda, tree
from ..kernel.cuda.nest import Nest, has_host_range
from ..kernel.cuda.tensors import Tensors
from ..kernel.cuda.turns import rows_in_a_turn
from ..kernel.lower import Lowering
from ..kernel.names import Labels
from ..kernel.rows import FLOAT32, Kernel, inputs_of
from ..kernel.scope import Scope
from ..kernel.statements import (
    Allocate,
    Block,
    Loop,
    LoopKind,
    blocks_of,
    loops_in,
    names_read,
    nested,
    nodes_in,
)
from ..kernel.targets import CUDA
from .cpp import CppPrinter, dtype_constant

_ROWS_IN_128_REGISTERS = 7
_ROWS_FOR_TURNS = 1
_ROWS_FOR_SLICES = 1  # their starts and widths, which other rows have as constants
_BYTES = {Kind.REAL: 0, Kind.BOOL: 1, Kind.SUM: 16}  # a format knows those of a real; others are 8


@dataclass(frozen=True)
class Launch:
    members: list[str]
    initializers: list[str]
    body: list[str]
    work: dict[str, str]  # the fields of a teams::Work
    cuts: bool  # an iteration may be worth cutting into pieces
    rows_in_a_turn: int  # that are loaded at once; 0 if no loop takes turns
    registers: int  # that a thread may have


@dataclass(frozen=True)
class CudaRows:
    iterations: str
    fit: str  # of a call
    widths: str
    formats: list[str]  # that are compiled, from the fastest to the most general
    temporaries: dict[str, str]  # with their dtypes
    launches: list[Launch]


@dataclass(frozen=True)
class Margins:
    """What a step's last launch clears: see cuda/margins.cuh."""

    target: str
    members: list[str]
    initializers: list[str]
    ends: list[str]


def margins_of(step: Step, cpp: CppPrinter) -> Margins | None:
    if not isinstance(step.sink, Stores) or not step.sink.cleared:
        return None
    ends = [step.functions["margins"].value(key) for key in ("first", "last")]
    inputs = dict.fromkeys(value for end in ends for value in inputs_of(end))
    lowering = Lowering(CUDA, cpp.names, Labels())
    return Margins(
        target=cpp(step.sink.cleared.ref),
        members=[f"{cpp.type(value)} {cpp(value)}" for value in inputs],
        initializers=[cpp.initializer(value) for value in inputs],
        ends=[cpp(lowering.value(end, Scope(), None)) for end in ends],
    )


def cuda_rows(op: Op, step: Step, in_float: bool, in_double: bool) -> CudaRows:
    plan = cuda.launches(op, step)
    stages = [[kernel for _, kernel in plan.stages(nest)] for nest in plan.nests]
    host = Host(stages[0][0])
    launches = [
        # What moves to the first launch must not change how the last one adds.
        _launch(nest, own[0], own[-1], host, (plan.whole if own is stages[-1] else nest).in_order)
        for nest, own in zip(plan.nests, stages, strict=True)
    ]
    fit, formats = host.choice(in_float, in_double)
    return CudaRows(
        iterations=host.iterations(plan.whole),
        fit=fit,
        widths=host.widths(),
        formats=formats,
        temporaries={host.cpp(t.ref): dtype_constant(t.dtypes[0]) for t in plan.temporaries},
        launches=launches,
    )


def _launch(nest: Nest, lowered: Kernel, kernel: Kernel, host: Host, in_order: bool) -> Launch:
    cpp, read = CppPrinter(kernel.op, kernel.names, kernel.target), names_read(kernel.body)
    inputs = [value for value in inputs_of(nest.root) if value.name in read]
    kept = [s.name for s in nested(lowered.body) if isinstance(s, Allocate)]
    kept += (loop.total.name for loop in loops_in(lowered.body) if loop.total)
    counts = {
        "reductions": kernel.stages,
        "tables": kernel.tables,
        "element_bytes": max((_BYTES.get(name.kind, 8) for name in kept), default=0),
        "nested": len(nest.inner) > len(nest.shared),
        "inner_stores": any(loop.op is tree.EACH for loop in nest.shared),
    }
    rows = rows_in_a_turn(kernel.body)
    for_slices = _ROWS_FOR_SLICES * slices.any_in(nest.root)
    held = _rows_held(lowered.body, 1 + _ROWS_FOR_TURNS * bool(rows) + for_slices)
    return Launch(
        members=[
            f"{cpp.type(value)} {cpp(value)}" for value in (*inputs, *kernel.dividers.values())
        ],
        initializers=[cpp.initializer(value) for value in (*inputs, *kernel.dividers)],
        body=cpp.lines(kernel.body),
        work={
            "iterations": host.iterations(nest),
            "width": "width",
            "inner": "0" if in_order else host.inner_iterations(nest),
            **{field: str(count).lower() for field, count in counts.items()},
        },
        cuts=not all(length_of_piece(loop.args[1]) for loop in nest.shared),
        rows_in_a_turn=rows,
        registers=128 if held <= _ROWS_IN_128_REGISTERS else 255,
    )


def _rows_held(block: Block, held: int) -> int:
    """A guess at how many rows are in registers at once, when so many already are."""
    most = held
    for statement in block:
        loaded = 0
        if isinstance(statement, Loop) and statement.kind is LoopKind.ROW:
            loads = (e for e in nodes_in(statement.body) if e.op is p.LOAD)
            loaded = sum(load.column is statement.counter for load in loads)
        most = max([most, *(_rows_held(inner, held + loaded) for inner in blocks_of(statement))])
        if isinstance(statement, Allocate):
            held += 1 if statement.name.kind in (Kind.REAL, Kind.BOOL) else 2
    return most


class Host:
    """The C++ by which the host sizes a step's launches."""

    def __init__(self, kernel: Kernel) -> None:
        self.cpp, self.tensors = CppPrinter(kernel.op, kernel.names.copy()), Tensors(kernel)
        if kernel.root.op is tree.EACH:
            self.cpp.names.admit((extent_of(kernel.root.args[1]) or p.ZERO).reads)
        loops = (e.args[1] for e in walk(kernel.root) if e.op in (p.REDUCE, tree.EACH))
        self._columns = list(dict.fromkeys(var for var in loops if var.op is p.COLUMN))
        self._slices = [e for e in walk(kernel.root) if e.op is slices.SLICE]

    def lists(self, tensors: Iterable[Tensor]) -> str:
        names = ((self.cpp(t.ref), t.ref.kind is Kind.TENSORS) for t in tensors)
        return f"{{{', '.join(n if listed else f'jf::as_list({n})' for n, listed in names)}}}"

    def choice(self, in_float: bool, in_double: bool) -> tuple[str, list[str]]:
        """What tells a call's fit, and the formats to compile."""
        own, wide = self.lists(self.tensors.own), self.lists(self.tensors.wide)
        fit = f"teams::fit_of({own}, {wide}, {self.alignments()})"
        formats = self.formats() if in_float else []
        if in_double:
            fit = f"in_double ? teams::Fit::Doubles : {fit}" if in_float else "teams::Fit::Doubles"
            formats.append("Doubles")
        return fit, formats

    def formats(self) -> list[str]:
        own, rows = self.tensors.own, [*self.tensors.own, *self.tensors.wide]
        # Only single tensors, each reached by its name, are sure to fit a tuned format.
        is_plain = all(e.args[0].stripped.op is p.NAME for e in self.tensors.along_rows)
        tuned = bool(rows) and is_plain and all(map(self._widest, self._columns))
        is_possible = {
            "Float32": tuned and all(FLOAT32 in t.dtypes for t in rows),
            **{
                name.capitalize(): tuned and own and all(BY_NAME[name] in t.dtypes for t in own)
                for name in ("float16", "bfloat16")
            },
            "Floats": True,
        }
        return [name for name, possible in is_possible.items() if possible]

    def widths(self) -> str:
        with_rows = self.tensors.named(e.args[0] for e in self.tensors.along_rows)
        widest = f"teams::widest_row({self.lists(with_rows)})"
        if across := [e.args[0] for e in self.tensors.along_rows if p.is_transposed(e.args[1])]:
            widest += f", teams::most_rows({self.lists(self.tensors.named(across))})"
        widths = (self.cpp(own) if (own := self._widest(var)) else widest for var in self._columns)
        return f"{{{', '.join(dict.fromkeys(widths))}}}"

    def _widest(self, column: Expr) -> Expr | None:
        if has_host_range(column):
            return column.stop
        return slices.widest(column) if self._slices else None

    def alignments(self) -> str:
        """The numbers that must be multiples of a vector's length, for all rows to be aligned."""
        if not self._slices:
            return self.widths()
        sizes = (*(var.stop for var in self._columns), *(place.args[0] for place in self._slices))
        known = dict.fromkeys(multiple for size in sizes for multiple in slices.multiples(size))
        forms = (
            f"jf::bits_of_any({self.cpp(e)})" if e.kind is Kind.INTS else self.cpp(e) for e in known
        )
        return f"{{{', '.join(forms)}}}"

    def iterations(self, nest: Nest) -> str:
        return _product([self.cpp.operand(extent_of(var) or var.stop, 6) for var in nest.outer])

    def inner_iterations(self, nest: Nest) -> str:
        """About how many the longest of the shared loops has, in all."""
        counts = []
        for var in (loop.args[1] for loop in nest.shared):
            size = self.cpp(var.stop) if has_host_range(var) else self._most_rows(var)
            again = (outer for outer in nest.outer if outer not in nest.free(var))
            counts.append(
                _product([size, *(self.cpp(extent_of(outer) or outer.stop) for outer in again)])
            )
        return f"teams::greatest({{{', '.join(dict.fromkeys(counts))}}})"

    def _most_rows(self, var: Expr) -> str:
        """Of the tensors whose rows a loop goes through, or else of any. A flat tensor's elements
        would be far too many, so beside slices a list of the loop's lengths comes first."""
        if self._slices and (stop := var.stop.stripped).op is p.ENTRY:
            return self.cpp(p.measure(p.LIST_SUM, stop.args[0].stripped))
        accesses = self.tensors.accesses
        walked = [e for e in accesses if p.indices_of(e.args[1])[0].stripped is var]
        tensors = self.tensors.named(e.args[0] for e in walked or accesses)
        return f"teams::most_rows({self.lists(tensors)})"


def _product(factors: list[str]) -> str:
    return reduce("jf::saturating_mul({}, {})".format, factors)
