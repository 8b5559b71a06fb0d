"""Writes zeros to the places that a store does not reach."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce

from ..ir import primitives as p
from ..ir.algebra import at_most, same, sizes_at
from ..ir.analysis import extent_of, is_dense, jointly, segment_of, variables
from ..ir.builder import Builder
from ..ir.expr import Expr, Kind
from ..ir.graph import Bind, Op, Statement
from ..ir.loops import rows_of_segments, size_before_cut
from ..ir.sinks import Clear, Store, Stores, stores_of
from ..ir.slices import IN_PART
from ..ir.step import Function, Step


def _covered(var: Expr) -> tuple[Expr, Expr] | None:
    """The range that a variable runs through over all iterations, if it is one range."""
    if is_dense(var):
        return var.start, var.stop
    if size := size_before_cut(var):
        return p.ZERO, size
    if extent_of(var) and not variables(*var.args) and at_most(*var.args):
        return var.start, var.stop
    segment = segment_of(var)
    if not segment or segment.number.op is not p.INDEX:
        return None
    if var.stop.anchored or variables(segment.starts):
        return None
    if (numbers := _covered(segment.number)) is None or numbers[1].low < 0:
        return None
    return rows_of_segments(var, segment.number, *numbers)


def clearing(op: Op, step: Step, store: Store) -> Iterator[Step]:
    """Zeros for what the store does not reach: nothing, the rows outside all segments, or all."""
    if store.place.op is IN_PART:  # the front end allows only loops that reach every place
        return
    target, kept = store.target.while_written(step.when), (p.ZERO, p.ZERO)
    first, *others = indices = store.indices
    sizes = p.later_sizes(store.place)
    are_variables = all(index.op in p.LOOP_VARIABLES for index in indices)
    distinct = are_variables and len(set(indices)) == len(indices)
    whole_rows = distinct and all(
        is_dense(i) and same(i.stop, n) and i.name not in first.names
        for i, n in zip(others, sizes, strict=True)
    )
    if whole_rows and (rows := _covered(first)):
        start, stop = rows[0], _known_end(op, rows[1])
        count = sizes_at(store.place, target.shape)[0]
        if _known_end(op, start) is p.ZERO and same(stop, count):
            return
        if not at_most(stop, count):  # an empty segment passes every guard, wherever it lies
            start, stop = (p.measure(p.MIN, end, count) for end in (start, stop))
        kept = (start, stop)
        if sizes:
            width = reduce(p.mul, sizes)
            kept = (p.mul(start, width), p.mul(stop, width))
    functions = {"compute": Function.of((), first=kept[0], last=kept[1])}
    title, when = f"{step.title}: zeros of {target.name}", jointly(step.when, store.when)
    yield Step(title, step.location, Clear(store.target), (), functions, when=when)


def carry_clears(op: Op) -> Op:
    """Has a `Clear` ride in the last CUDA launch of the stores that follow it, if it writes none
    of their places. It stays in the program for the CPU."""
    builder, program = Builder.of(op), list[Statement]()
    for statement in op.program:
        clear = program[-1] if program else None
        if isinstance(clear, Step) and isinstance(statement, Step) and _rides(clear, statement):
            flag = p.name(builder.unused("rides_"), Kind.BOOL)
            alone = replace(clear, when=p.both(p.negation(flag), clear.when))
            program[-1:] = Bind(flag.name, p.CARRIES, of_device=True), alone
            sink = Stores(tuple(stores_of(statement)), *clear.outputs)
            margins = Function((), clear.functions["compute"].cases)
            statement = replace(statement, sink=sink).with_functions(margins=margins)
        program.append(statement)
    return replace(op, program=tuple(program))


def _rides(clear: Step, step: Step) -> bool:
    if not isinstance(clear.sink, Clear) or clear.when is not step.when or step.device == "cpu":
        return False
    own = [store for store in stores_of(step) if store.target == clear.sink.target]
    is_plain = not any(end.has_loop for end in clear.body)
    return is_plain and len(own) == 1 and clear.functions["compute"].value("last") is not p.ZERO


def _known_end(op: Op, end: Expr) -> Expr:
    """`end`, or its value on the host if it reads the first or the last entry of some starts."""
    if end.op is p.MIN and _known_end(op, end.args[0]) is p.ZERO and end.low == 0:
        return p.ZERO
    if end.stripped.op is not p.LOAD or end.stripped.args[0].stripped.op is not p.NAME:
        return end
    name, at = end.stripped.args[0].stripped.name, _known_end(op, end.stripped.args[1])
    known = op.contents[name]
    if at is p.ZERO and known.from_zero:
        return p.ZERO
    return known.total if known.total and same(p.add(at, 1), op.tensors[name].shape[0]) else end
