"""The CPU's kernel for a step that computes on rows. Its header is templates/cpu/simd/."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ...ir.expr import walk
from ...ir.graph import Op
from ...ir.step import Step
from .. import recurrence, tree
from ..lower import Lowering, Out
from ..names import Labels, Names
from ..rows import Kernel, Pass, drop_unused, prepare_divisors, through, widen_sums
from ..scope import Scope
from ..statements import Intrinsic, LoopKind, intrinsic
from ..targets import CPU
from .old_rows import leave_old_rows
from .pieces import adding_to, in_pieces, with_running_sums
from .prefetch import prefetch
from .short_bags import split_short_bags
from .sums import sum_in_pieces
from .threads import BEGIN, END, WORKER, share_loops
from .vectorize import use_vector_functions, vectorize
from .windows import open_windows

PASSES: tuple[Pass, ...] = (
    prefetch,
    leave_old_rows,
    split_short_bags,
    share_loops,
    open_windows,
    sum_in_pieces,
    vectorize,
    widen_sums,
    use_vector_functions,
    drop_unused,
)


def recurrence_stages(op: Op, step: Step) -> Iterator[tuple[str, Kernel]]:
    """One thread runs all of an iteration, and asks for the next one's rows itself."""
    kernel = recurrence.lowered(op, recurrence.plan_of(op, step), CPU)
    left_out = (prefetch, split_short_bags, share_loops, open_windows)
    return through(kernel, [run for run in PASSES if run not in left_out])


def stages(op: Op, step: Step) -> Iterator[tuple[str, Kernel]]:
    """A thread computes what all iterations have in common, and then claims some at a time."""
    labels = Labels()
    outer, writes = in_pieces(*tree.writes_of(step, labels), labels)
    writes, totals = with_running_sums(op, writes)
    root = tree.each(outer, inside := tree.nest(writes))
    names, scope = Names(sorted(root.reads)), Scope(outer=outer)
    dividers = prepare_divisors(root, scope, names)
    lowering, body, claimed = Lowering(CPU, names, labels), Out(), Out()
    lowering.prepare(root, scope, body, untabled=outer)
    inside, scope = scope.unshadowed(inside, outer), replace(scope.inner(), claim=(BEGIN, END))
    # Where a row is used again to make a store, tables would only take it out of the cache.
    if not any(e.op is tree.EACH for e in walk(inside)):
        lowering.prepare(tree.each(outer, inside), scope, claimed)
    loop = lowering.loop(outer, inside, scope, claimed, lowering.stores)
    claimed.append(replace(loop, kind=LoopKind.THREADS))
    ends = (("i64", BEGIN), ("i64", END))
    body.append(
        Intrinsic(intrinsic("simd::for_claims"), (WORKER,), ends, adding_to(totals, tuple(claimed)))
    )
    return through(Kernel(op, root, CPU, names, tuple(body), dividers, lowering.tables), PASSES)
