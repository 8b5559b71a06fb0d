"""CUDA's kernels for a step that computes on rows. cuda/rows/plan.cuh says how they run."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ...ir import primitives as p
from ...ir.analysis import is_dense
from ...ir.expr import Expr, Kind, node
from ...ir.graph import Op
from ...ir.step import Step
from ...ir.tensor import Tensor
from .. import recurrence
from ..lower import Lowering, Out
from ..names import Names
from ..rows import Kernel, Pass, drop_unused, prepare_divisors, through
from ..scope import Scope
from ..statements import Define, If, Return, local
from ..targets import CUDA, CUDA_RECURRENCE
from .common import split
from .memoize import memoize
from .nest import Nest, nest_of
from .reciprocals import with_reciprocals
from .teams import ITERATION, share_loops
from .turns import take_turns
from .vectorize import vectorize

PASSES: tuple[Pass, ...] = (share_loops, memoize, vectorize, take_turns, drop_unused)


@dataclass(frozen=True)
class Launches:
    op: Op
    whole: Nest
    nests: list[Nest]  # one for each launch
    temporaries: list[Tensor]  # what the first leaves for the second
    names: Names

    def stages(self, nest: Nest) -> Iterator[tuple[str, Kernel]]:
        """A team of threads runs the statements for one iteration of the outer loops."""
        names, scope, body = self.names.copy(), Scope(outer=nest.outer[0]), Out()
        counts = {var: node(p.DIVIDER, Kind.DIVIDER, var.stop) for var in nest.outer[1:]}
        dividers = prepare_divisors(nest.root, scope, names, counts.values())
        inside, rest = nest.body, ITERATION
        for var in reversed(nest.outer):
            index: Expr = rest
            if var in counts:
                index, rest = (p.measure(op, rest, dividers[counts[var]]) for op in (p.MOD, p.DIV))
            scope.placed[var] = local(names.fresh(var.name), Kind.INT)
            body.append(Define(scope.placed[var], index))
            inside = scope.unshadowed(inside, var)
        lowering = Lowering(CUDA, names, nest.labels)
        if not is_dense(first := nest.outer[0]):  # the host knows only what its count is at most
            beyond = p.test(p.GE, scope.placed[first], lowering.value(first.stop, scope, None))
            body.append(If(beyond, (Return(),)))
        lowering.stores(inside, scope, body)
        kernel = Kernel(
            self.op, self.whole.root, CUDA, names, tuple(body), dividers, lowering.tables
        )
        return through(kernel, PASSES)


def recurrence_stages(op: Op, step: Step) -> Iterator[tuple[str, Kernel]]:
    """One group of lanes runs all of an iteration."""
    kernel = recurrence.lowered(op, recurrence.plan_of(op, step), CUDA_RECURRENCE)
    return through(kernel, (vectorize, drop_unused))


def launches(op: Op, step: Step) -> Launches:
    whole = nest_of(step)
    nests, temporaries = split(op, whole)
    names = Names([*sorted(whole.root.reads), *(tensor.name for tensor in temporaries)])
    op = replace(op, tensors={**op.tensors, **{tensor.name: tensor for tensor in temporaries}})
    return Launches(op, whole, [*map(with_reciprocals, nests)], temporaries, names)
