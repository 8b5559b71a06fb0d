"""Counts the work of a call, with all that its kernels repeat.

The interpreter remembers a loop's value by its free variables. A kernel keeps only what
`kernel/placement.py` hoists or puts in a table. So a step with a generated kernel is run here from
its statements for the CPU, before any pass on them. A tiled step counts each of its sums once, as
the compiler tiles no step that would repeat a long one.

The work is the number of iterations of the busiest loop, or of elements in the largest tensor that
is written. That is the number of operations up to a constant, which is the size of the code.
"""

from __future__ import annotations

import math
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

from ..ir import primitives as p
from ..ir.expr import INT_MAX, INT_MIN, Expr, Primitive, node, rewriter, walk
from ..ir.graph import Op
from ..ir.recurrences import outer_index
from ..ir.sinks import Recurrence, Stores
from ..ir.traverse import exprs_in, mapped
from ..kernel import cpu
from ..kernel import statements as s
from ..kernel.cpu.threads import BEGIN, END
from . import TooLarge
from .sinks import run_sink
from .steps import StepRun
from .values import LOOPS, PLAIN, Names

# Keys of `Names` that no name can have.
_COUNT = "count these iterations"
_WRITTEN = "the elements of each target"

_IN_PYTHON = {
    s.ELEMENT: Primitive("element", operator.getitem),
    s.SATURATED: Primitive("saturated", lambda total: min(max(total, INT_MIN), INT_MAX)),
}

Action = Callable[[Names], None]


class Meter:
    """Runs the steps of lowered ops. Raises `TooLarge` as soon as the work is above `limit`."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.work = 0
        self.busiest = ""  # the title of the step that did that work
        self.with_skipped = 0  # the work, if no condition had skipped a loop over a size

    def __call__(self, op: Op, run: StepRun) -> None:
        step, counts, planned = run.step, Counter[object](), Counter[object]()

        def count(loop: object, iterations: int, is_skipped: bool = False) -> None:
            planned[loop] += iterations
            counts[loop] += 0 if is_skipped else iterations
            self.with_skipped = max(self.with_skipped, planned[loop])
            if counts[loop] > self.work:
                self.work, self.busiest = counts[loop], step.title
                if self.work > self.limit:
                    raise TooLarge(f"{op.name}: {step.title} has over {self.limit} iterations")

        for tensor in step.outputs:
            count(tensor, sum(item.tensor.numel() for item in run.items(tensor) if item))
        if isinstance(step.sink, Stores):
            targets = {b: b.tensor.view(-1).tolist() for b in map(run.buffer, step.outputs) if b}
            kernel = _kernel(op, op.steps.index(step))
            updates = (t for t in step.outputs if t.overwrites and run.buffer(t))
            in_place = {run.buffer(t.overwrites): targets[run.buffer(t)] for t in updates}
            kernel({**run.names, _COUNT: count, _WRITTEN: targets | in_place})
            for buffer, values in targets.items():
                buffer.assign(values)
            return
        if step.functions:  # which compute each loop where it stands
            del run.names[LOOPS]
        run_sink(step.sink, run)
        count(step.title, run.spent)
        if isinstance(step.sink, Recurrence):  # a condition may have skipped its products
            iterations = sum(1 for _ in run.iterations(step.sink.over))
            for total in walk(*exprs_in(step.sink)):
                if index := outer_index(total):
                    sizes = (run.value(var.stop) for var in (index, total.args[1]))
                    count(total, iterations * math.prod(sizes), is_skipped=True)


@lru_cache(maxsize=256)
def _kernel(op: Op, number: int) -> Action:
    _, kernel = next(cpu.stages(op, op.steps[number]))
    known = {BEGIN: p.ZERO, END: kernel.root.args[1].stop}
    known |= {name: divider for divider, name in kernel.dividers.items()}

    def in_python(expr: Expr) -> Expr:
        own = _IN_PYTHON.get(expr.op)
        return node(own, expr.kind, *expr.args) if own else known.get(expr, expr)

    return _block(mapped(kernel.body, rewriter(in_python)))


def _block(block: s.Block) -> Action:
    actions = [*map(_statement, block)]

    def run(names: Names) -> None:
        for action in actions:
            action(names)

    return actions[0] if len(actions) == 1 else run


def _statement(statement: s.Statement) -> Action:
    match statement:
        case s.Define(target, value) | s.Assign(target, value):
            return _update(target, value, None)
        case s.Accumulate(target, reducer, term):
            return _update(target, term, reducer.combine)
        case s.Allocate(table):  # an entry that is never needed may be read, and hold anything
            return lambda names: names.__setitem__(table.name, defaultdict(int))
        case s.Store():
            return _store(statement)
        case s.If():
            return _branch(statement)
        case s.Loop():
            return _loop(statement)
        case s.Intrinsic(body=body):  # the loop over what one thread claims, which is everything
            return _block(body)
    raise AssertionError(f"the lowering of rows for the CPU has no {statement}")


def _update(target: Expr, value: Expr, combine: Callable[[Any, Any], Any] | None) -> Action:
    computed = PLAIN(value)
    name, index = (
        (target.name, None) if target.op.variable else (target.args[0].name, PLAIN(target.args[1]))
    )

    def run(names: Names) -> None:
        holder, key = (names[name], index(names, {})) if index else (names, name)
        holder[key] = combine(holder[key], computed(names, {})) if combine else computed(names, {})

    return run


def _store(store: s.Store) -> Action:
    tensor, position, value = map(PLAIN, (store.tensor, store.position, store.value))

    def run(names: Names) -> None:
        names[_WRITTEN][tensor(names, {})][position(names, {})] = value(names, {})

    return run


def _branch(branch: s.If) -> Action:
    test, blocks = PLAIN(branch.condition), (branch.otherwise, branch.body)
    arms, nests = [*map(_block, blocks)], [[*_nests(block)] for block in blocks]

    def run(names: Names) -> None:
        holds = bool(test(names, {}))
        arms[holds](names)
        for loop, sizes in nests[not holds]:
            names[_COUNT](id(loop), math.prod(names[size] for size in sizes), is_skipped=True)

    return run


def _nests(
    block: s.Block, around: tuple[str, ...] = ()
) -> Iterator[tuple[s.Loop, tuple[str, ...]]]:
    """Each loop in the block, with the named sizes that it and the loops around it go over."""
    for statement in block:
        sizes = around
        if isinstance(statement, s.Loop):
            sizes += (statement.stop.name,) if statement.stop.op is p.NAME else ()
            yield statement, sizes
        for inner in s.blocks_of(statement):
            yield from _nests(inner, sizes)


def _loop(loop: s.Loop) -> Action:
    start, stop, body = PLAIN(loop.start), PLAIN(loop.stop), _block(loop.body)
    counter, total = loop.counter.name, loop.total
    first = total and total.reducer.identity(total.name.kind).value

    def run(names: Names) -> None:
        span = range(start(names, {}), stop(names, {}))
        names[_COUNT](id(loop), max(span.stop - span.start, 0))
        if total:
            names[total.name.name] = defaultdict(lambda: first) if total.width else first
        for names[counter] in span:
            body(names)

    return run
