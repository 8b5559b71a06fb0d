"""Writes the CPU's kernel for a step that computes on rows.

placement  what is computed ahead of a loop, as a number or as a table
lower      the loops
values     the numbers and vectors in them
prefetch   the rows that they will read next
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from ...dtypes import BY_NAME, INT32, INT64
from ...ir import primitives as p
from ...ir.expr import Expr, Kind, walk
from ...ir.graph import Op, Spec
from ...ir.sinks import Stores
from ...ir.step import Step
from ...ir.tensor import Tensor
from ..cpp import CppPrinter
from ..layout import lay_out
from ..rows import tree
from ..rows.scope import FreeVariables, Scope
from ..steps import StepCode
from .code import Statement
from .lower import BEGIN, END, Access, Lowering
from .prefetch import ahead_name

_FLOAT32, _FLOAT64 = BY_NAME["float32"], BY_NAME["float64"]
_TUNED = (_FLOAT32, BY_NAME["float16"], BY_NAME["bfloat16"])
_PASSES_OF_A_NEST = 16  # a guess at how often a loop within a loop goes through its rows


@dataclass(frozen=True)
class Kernel:
    """The lists of tensors are those that the C++ of cpu/simd/targets.h and worker.h asks for."""

    outer: Expr
    operands: tuple[Expr, ...]
    views: dict[Expr, str]  # the types of the operands that are tensors of floats
    lookaheads: dict[Expr, Expr]  # by their names, with their tensors
    before: list[Statement]  # run once by each thread
    body: list[Statement]  # for its outer iterations from `begin_` to `end_`
    tables: int
    # Which variant runs
    in_float: bool
    doubles: list[Expr]  # it computes in float64 if one of these holds that
    doubtful: list[Expr]  # and if all of these are absent, which leaves no row to ask for float32
    tuned: list[str]  # the element types that have a variant
    same: list[Expr]
    widened: list[Expr]
    # How much work it is
    walked: list[Expr]
    indices: list[Expr]
    gathered: list[Expr]
    passes: int


class _Tensors:
    """The step's tensors, by how it uses them."""

    def __init__(self, op: Op, root: Expr) -> None:
        nodes = list(walk(root))
        self.all = {
            e: op.tensors[e.name] for e in nodes if e.op is p.NAME and e.kind is Kind.TENSOR
        }
        self.accesses = [e for e in nodes if e.op in (p.LOAD, tree.STORE)]
        plain = (p.LOAD, tree.STORE, p.GIVEN)
        others = (e for e in nodes if not (e.op in plain or e.op.transparent))
        chosen = {operand.stripped for e in others for operand in e.operands}  # as by an `if`
        self.floats = [
            e for e, t in self.all.items() if t.element_kind is Kind.FLOAT and e not in chosen
        ]
        self.rows = self.accessed(e for e in self.accesses if e.args[1].column)
        real = (e for e in self.accesses if e.kind is Kind.REAL or e.args[1].column)
        names = dict.fromkeys(name for e in real for name in _sources(e.args[0]))
        self.precise = [op.tensors[name] for name in names if op.tensors[name].is_floating]
        sources = {self.all[e].dtype_source for e in self.rows if not _is_widened(self.all[e])}
        self.same = [e for e in self.floats if self.all[e].dtype_source in sources]
        self.widened = [e for e in self.floats if _is_widened(self.all[e]) and e not in self.same]
        self.indices = [e for e, t in self.all.items() if set(t.dtypes) <= {INT32, INT64}]

    def accessed(self, accesses: Iterable[Expr]) -> list[Expr]:
        found = {access.args[0].stripped for access in accesses}
        return [tensor for tensor in self.floats if tensor in found]

    def deciding(self) -> list[Tensor]:
        """Those that may be float64. One that is always there speaks for all that are like it."""
        found: dict[Tensor, Tensor] = {}
        for tensor in self.precise:
            if _FLOAT64 in tensor.dtypes:
                found.setdefault(tensor.dtype_source if tensor.always_there else tensor, tensor)
        return list(found.values())

    def doubtful(self) -> list[Tensor]:
        return [] if any(tensor.always_there for tensor in self.precise) else self.precise

    def elements(self) -> list[str]:
        """The last, for rows whose dtypes differ, is compiled only where they can."""
        same = [self.all[e] for e in self.same]
        shared = [d.cpp for d in _TUNED if all(d in tensor.dtypes for tensor in same)]
        mixed = len({tensor.dtype_source for tensor in same}) > 1
        return [*shared, *["jf::AnyFloat"] * mixed] if same else [_FLOAT32.cpp]

    def view(self, tensor: Expr) -> str:
        if tensor in self.same:
            return "simd::Floats<Element_>"
        if self.all[tensor].dtypes == (_FLOAT64,) and tensor not in self.rows:
            return "jf::Array<double>"
        return f"simd::Floats<jf::{'Widened<Element_>' if tensor in self.widened else 'AnyFloat'}>"


def _sources(tensor: Expr) -> list[str]:
    """The tensors and lists that it may be, or be an item of."""
    if tensor.op is p.NAME:
        return [tensor.name]
    arms = tensor.args[1:] if tensor.op is p.IF else tensor.operands[:1]
    return [name for arm in arms for name in _sources(arm)]


def _is_widened(tensor: Tensor) -> bool:
    return tensor.dtype_source.wide or tensor.dtypes == (_FLOAT32,)


def _has_pairs(body: Expr, free: FreeVariables) -> bool:
    """Whether a loop within the outer one has another within it that cannot be hoisted."""
    loops = [e for e in walk(body) if e.op.binds and e.args[-1].op is p.INDEX]
    return any(outer.args[-1] in free(inner) for outer in loops for inner in loops)


def kernel_of(op: Op, step: Step) -> Kernel:
    assert isinstance(step.sink, Stores)
    simplify, free = tree.Simplifier(), FreeVariables()
    outer = simplify.apply(step.levels[0])
    inside = tree.nest([tree.write_of(store, step, simplify) for store in step.sink.stores])
    root = tree.each(outer, inside)
    nodes = list(walk(root))
    accumulators = {e.args[-2] for e in nodes if e.op is p.FOLD}
    operands = {e.name: e for e in nodes if e.op is p.NAME and e not in accumulators}
    tensors = _Tensors(op, root)
    has_reals = any(e.kind is Kind.REAL for e in nodes)

    loadable = (*tensors.same, *tensors.widened) if has_reals else ()
    flags = frozenset(name for name, t in op.tensors.items() if t.element_kind is Kind.BOOL)
    rows, ahead = (frozenset(e.name for e in found) for found in (loadable, tensors.indices))
    access = Access(rows, ahead, flags)
    lowering = Lowering(simplify.labels, access, operands)
    scope = Scope(free, outer=outer)
    before = lowering.prepare(root, scope, untabled=outer)
    inside = scope.unshadowed(inside, outer)
    scope = replace(scope.inner(), share=(BEGIN, END), shares=False)
    # Where a row is used again to make a store, tables would only take it out of the cache.
    flat = not any(e.op is tree.EACH for e in walk(inside))
    body = lowering.prepare(tree.each(outer, inside), scope) if flat else []
    body += lowering.loop(outer, inside, lowering.statements, shares=True)(BEGIN, END, scope)

    def is_gather(load: Expr) -> bool:
        return any(e.op is p.LOAD for e in walk(load.args[1]))

    indices = [e for e in tensors.all if e.name in lowering.read_ahead]
    gathered = tensors.accessed(
        e for e in tensors.accesses if indices and e.args[1].column and is_gather(e)
    )
    return Kernel(
        outer=outer,
        operands=tuple(operands.values()),
        views={tensor: tensors.view(tensor) for tensor in tensors.floats if has_reals},
        lookaheads={p.name(ahead_name(e.name), Kind.TENSOR): e for e in indices},
        before=before,
        body=body,
        tables=lowering.tables,
        in_float=has_reals and all(t.optional or t.dtypes != (_FLOAT64,) for t in tensors.precise),
        doubles=[operands[t.name] for t in tensors.deciding()],
        doubtful=[operands[t.name] for t in tensors.doubtful()],
        tuned=tensors.elements(),
        same=tensors.same,
        widened=tensors.widened,
        walked=[e for e in tensors.all if e not in (*indices, *gathered)],
        indices=indices,
        gathered=gathered,
        passes=_PASSES_OF_A_NEST if _has_pairs(inside, free) else 1,
    )


def files(spec: Spec, code: StepCode) -> dict[str, str]:
    kernel, header = kernel_of(code.op, code.step), f"{code.name}_cpu"
    context = {"code": code, "kernel": kernel, "cpp": CppPrinter(code.op), "header": header}
    return {
        f"csrc/cpu/{code.name}.cpp": lay_out("cpu/simd/step.cpp.j2", spec, code.name, **context),
        f"csrc/ops/{header}.h": lay_out("cpu/simd/kernel.h.j2", spec, header, **context),
    }
