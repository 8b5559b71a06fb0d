"""A step that computes on rows, on its way through a device's passes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from ..dtypes import BY_NAME
from ..ir import primitives as p
from ..ir.analysis import stem
from ..ir.expr import Expr, Kind, substituter, walk
from ..ir.graph import Op
from ..ir.tensor import Tensor
from ..ir.traverse import mapped
from . import tree
from .names import Names
from .scope import Scope, preparation
from .statements import Block, Define, Loop, Statement, Total, local, rewritten, without_unused
from .targets import Target

FLOAT32, FLOAT64 = BY_NAME["float32"], BY_NAME["float64"]


@dataclass(frozen=True)
class Kernel:
    op: Op
    root: Expr  # the tree of the whole step
    target: Target
    names: Names
    body: Block
    dividers: dict[Expr, Expr]  # what the host prepares, each with its name; for tiles, sums
    tables: int  # its slots of scratch
    stages: int = 0  # on CUDA, the reductions that a team shares out


Pass = Callable[[Kernel], Kernel]


def drop_unused(kernel: Kernel) -> Kernel:
    return replace(kernel, body=without_unused(kernel.body))


def widen_sums(kernel: Kernel) -> Kernel:
    """A sum that takes one term at a time runs in a double."""

    def rule(loop: Statement) -> Iterator[Statement]:
        match loop:
            case Loop(total=Total(name, p.SUM)) if name.kind is Kind.REAL:
                wide = local(kernel.names.fresh(f"{name.name}wide"), Kind.FLOAT)
                yield mapped(loop, substituter({name.name: wide}))
                yield Define(name, p.convert(wide, Kind.REAL))
            case _:
                yield loop

    return replace(kernel, body=rewritten(kernel.body, rule))


def through(kernel: Kernel, passes: Sequence[Pass]) -> Iterator[tuple[str, Kernel]]:
    """The kernel as the lowering gives it, and after each pass."""
    yield "lower", kernel
    for run in passes:
        kernel = run(kernel)
        yield run.__name__, kernel


def inputs_of(root: Expr) -> list[Expr]:
    """The host's values that a tree reads."""
    return [e for e in walk(root) if e.op is p.NAME and e.name in root.reads]


def prepare_divisors(
    root: Expr, scope: Scope, names: Names, more: Iterable[Expr] = ()
) -> dict[Expr, Expr]:
    """Has the host prepare the divisors that are arguments or sizes, and some `more` dividers."""
    divisions = (e for e in walk(root) if e.op in (p.DIV, p.MOD) and e.args[0].op is not p.NAME)
    of_host = {e for e in inputs_of(root) if e.kind is Kind.INT}
    found = (
        prepared[1] for e in divisions if e.args[1] in of_host and (prepared := preparation(e))
    )
    dividers = {
        d: local(names.fresh(f"by_{stem(d)}"), d.kind) for d in dict.fromkeys((*more, *found))
    }
    scope.placed |= dividers
    return dividers


def accesses_in(root: Expr) -> list[Expr]:
    """Its loads and stores. The operands of each start with a tensor and a position."""
    return [e for e in walk(root) if e.op in (p.LOAD, tree.STORE)]


def is_wide(tensor: Tensor) -> bool:
    """Whether it holds float32 even in a call whose other rows have 16 bits."""
    return tensor.dtype_source.wide or tensor.dtypes == (FLOAT32,)
