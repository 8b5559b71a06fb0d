"""Gives a loop that gathers rows its ids and weights in the types that it computes in.

Their dtypes are told at run time, and an id that is read ahead must be tested against the end.
Done in each iteration, that takes as many instructions as the row, and so halves the number of
misses that the processor waits for at once. A window is a table with the entries of the whole loop,
which is the tensor itself where that will do.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import count

from ...ir import primitives as p
from ...ir.expr import Expr, Kind, node, rewriter
from ...ir.traverse import mapped
from ..rows import Kernel
from ..statements import (
    ELEMENT,
    Define,
    Loop,
    Statement,
    intrinsic,
    local,
    nodes_in,
    rewritten,
    row_start,
)
from .prefetch import GATHER_AHEAD, LOOK_AHEAD, LoopAhead, later
from .tensors import Tensors
from .threads import BEGIN, FIRST, WORKER


def open_windows(kernel: Kernel) -> Kernel:
    tensors, slots = Tensors(kernel), count(kernel.tables)

    def kind_of(use: Expr) -> Kind | None:
        """Of the window that can stand in for a load of an id, or of a number that meets rows."""
        load = use.args[0] if use.op is p.CONVERT and use.kind is Kind.REAL else use
        if load.op is not p.LOAD:
            return None
        tensor = load.args[0].stripped
        if use is load:
            return Kind.INT if tensor in tensors.indices else None
        is_number = tensor in tensors.floats and not tensors.has_vectors(tensor)
        return Kind.REAL if is_number and tensors.all[tensor].dtypes[1:] else None

    def rule(loop: Statement) -> Iterator[Statement]:
        if not isinstance(loop, Loop) or loop.start not in (BEGIN, FIRST):
            yield loop
            return
        nodes, ahead, found = list(nodes_in(loop.body)), LoopAhead(loop, tensors), {}
        gathers = any(e.op is LOOK_AHEAD and loop.counter.name in e.reads for e in nodes)
        for use in nodes if gathers else ():
            if not (kind := kind_of(use)):
                continue
            load = use if kind is Kind.INT else use.args[0]
            tensor, start = load.args[0].stripped, row_start(load.args[1], loop.counter)
            early = ahead.of(load, GATHER_AHEAD) if kind is Kind.INT else None
            if not start or not ahead.knows(start) or (kind is Kind.INT and early not in nodes):
                continue
            window = local(kernel.names.fresh(f"{tensor.name}_window"), Kind.OPAQUE)
            operands = (WORKER, p.const(next(slots)), tensor, start, loop.start, loop.stop)
            function = f"simd::window<i64, {GATHER_AHEAD}>" if early else "simd::window<real>"
            yield Define(window, intrinsic(function + "({0}, {1}, {2}, {3}, {4}, {5})", *operands))
            found[use] = node(ELEMENT, kind, window, loop.counter)
            if early:
                entry = node(ELEMENT, kind, window, later(loop.counter, GATHER_AHEAD))
                found[early] = node(p.REINTERPRET, Kind.UINT, entry)
        yield replace(loop, body=mapped(loop.body, rewriter(lambda e: found.get(e, e))))

    body = rewritten(kernel.body, rule)
    return replace(kernel, body=body, tables=next(slots))
