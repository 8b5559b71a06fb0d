"""What the templates in cpu/simd/ lay out, for a step that computes on rows."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from ..dtypes import BY_NAME
from ..ir import primitives as p
from ..ir import slices
from ..ir.expr import Expr, walk
from ..ir.graph import Op
from ..ir.step import Step
from ..kernel import cpu
from ..kernel.cpu import tiled
from ..kernel.cpu.prefetch import LOOK_AHEAD
from ..kernel.cpu.tensors import Tensors
from ..kernel.rows import FLOAT32, FLOAT64, Kernel, accesses_in, inputs_of
from ..kernel.scope import FreeVariables
from ..kernel.statements import intrinsic, nodes_in
from ..kernel.tile_code import plan_for
from .cpp import CppPrinter

_TUNED = (FLOAT32, BY_NAME["float16"], BY_NAME["bfloat16"])
_SUMS = "jf::products::ScatteredSums*"
_PASSES_OF_A_NEST = 16  # a guess at how often a loop within a loop goes through its rows


@dataclass(frozen=True)
class CpuRows:
    """The lists of tensors are those that cpu/simd/targets.h and worker.h ask for."""

    operands: list[tuple[str, str, str]]  # the host's type, the kernel's, and the name
    initializers: str
    body: list[str]
    # Which variant runs
    tuned: list[str]  # the element types that have one
    same: str
    wide: str
    # How much work it is
    count: str
    tables: int
    walked: str
    indices: str
    gathered: str
    passes: int
    sliced: str = ""  # about how wide its slices are
    # Of a tiled step: the sums that all threads add to, each with its tensor
    scattered: list[tuple[str, str]] | None = None
    multiplies: bool = False  # it is a recurrence with a matrix

    @property
    def header(self) -> str:
        if self.scattered is not None:
            return "products/kernel"
        return "products/factor" if self.multiplies else "simd/worker"


def cpu_rows(op: Op, step: Step) -> CpuRows:
    *_, (_, kernel) = cpu.stages(op, step)
    inside, outer = kernel.root.args
    return laid_out(kernel, outer.stop, _PASSES_OF_A_NEST if _has_pairs(inside) else 1)


def laid_out(kernel: Kernel, count: Expr, passes: int) -> CpuRows:
    cpp, tensors = CppPrinter(kernel.op, kernel.names, kernel.target), Tensors(kernel)
    inputs = inputs_of(kernel.root)
    read_ahead = {e.args[0] for e in nodes_in(kernel.body) if e.op is LOOK_AHEAD}
    indices = [tensor for tensor in tensors.all if tensor in read_ahead]
    gathered = tensors.floats_of(e for e in accesses_in(kernel.root) if indices and _is_gather(e))

    columns = (e.args[1] for e in walk(kernel.root) if e.op is slices.SLICE)
    widest = next(filter(None, map(slices.widest, columns)), None)

    def braced(values: Iterable[Expr]) -> str:
        return f"{{{cpp.listed(values)}}}"

    operands = (*inputs, *kernel.dividers.values())
    return CpuRows(
        operands=[(cpp.host_type(e), _view(e, tensors) or cpp.type(e), cpp(e)) for e in operands],
        initializers=braced([*inputs, *kernel.dividers]),
        body=cpp.lines(kernel.body),
        tuned=_elements(tensors),
        same=braced(tensors.same),
        wide=braced(tensors.wide),
        count=cpp(_on_the_host(count)),
        tables=kernel.tables,
        walked=braced(e for e in tensors.all if e not in (*indices, *gathered)),
        indices=braced(indices),
        gathered=braced(gathered),
        passes=passes,
        sliced=cpp(widest) if widest and widest.reads <= {e.name for e in inputs} else "",
    )


def cpu_tiles(op: Op, step: Step) -> CpuRows:
    """The products take the time, so one variant serves all dtypes."""
    *_, (_, kernel) = tiled.stages(op, step)
    cpp, tensors = CppPrinter(op, kernel.names, kernel.target), Tensors(kernel)
    inputs, sums = inputs_of(kernel.root), kernel.dividers
    operands = [(cpp.host_type(e), _view(e, tensors) or cpp.type(e), cpp(e)) for e in inputs]
    values = [*map(cpp, inputs), *(f"&{cpp(name)}" for name in sums.values())]
    return CpuRows(
        operands=[*operands, *((_SUMS, "auto", cpp(name)) for name in sums.values())],
        initializers=f"{{{', '.join(values)}}}",
        body=cpp.lines(kernel.body),
        tuned=["jf::AnyFloat"],
        same=f"{{{cpp.listed(tensors.same)}}}",
        wide=f"{{{cpp.listed(tensors.wide)}}}",
        count=cpp(tiled.groups_in(plan_for(step))),
        tables=kernel.tables,
        walked=f"{{{cpp.listed(tensors.all)}}}",
        indices="{}",
        gathered="{}",
        passes=_PASSES_OF_A_NEST,
        scattered=[(cpp(name), cpp(tensor)) for tensor, name in sums.items()],
    )


def _on_the_host(count: Expr) -> Expr:
    """The number of distinct values is an element of a tensor."""
    if count.op is not p.LOAD:
        return count
    return intrinsic("{0}.as<i64>()[0]", count.args[0].stripped, kind=count.kind)


def _view(operand: Expr, tensors: Tensors) -> str | None:
    """The type through which a kernel reaches a tensor of floats."""
    if operand not in tensors.floats:
        return None
    if operand in tensors.same:
        return "simd::Floats<Element>"
    if operand in tensors.wide:
        return "simd::Floats<jf::Widened<Element>>"
    is_numbers = tensors.all[operand].dtypes == (FLOAT64,) and operand not in tensors.rows
    return None if is_numbers else "simd::Floats<jf::AnyFloat>"


def _elements(tensors: Tensors) -> list[str]:
    same = [tensors.all[e] for e in tensors.same]
    if not same:
        return [FLOAT32.cpp]
    shared = [dtype.cpp for dtype in _TUNED if all(dtype in tensor.dtypes for tensor in same)]
    may_differ = len({tensor.dtype_source for tensor in same}) > 1
    return [*shared, "jf::AnyFloat"] if may_differ else shared


def _is_gather(access: Expr) -> bool:
    position = access.args[1]
    return bool(position.column) and any(e.op is p.LOAD for e in walk(position))


def _has_pairs(body: Expr) -> bool:
    """Whether a loop within the outer one has another within it that cannot be hoisted."""
    loops, free = (
        [e for e in walk(body) if e.op.binds and e.args[-1].op is p.INDEX],
        FreeVariables(),
    )
    return any(outer.args[-1] in free(inner) for outer in loops for inner in loops)
