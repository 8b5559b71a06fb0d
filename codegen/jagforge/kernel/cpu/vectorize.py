"""Replaces each loop whose iterations fit the lanes of a vector by a loop of cpu/simd/loops.h.

    for each column:  out[b, column] = 2 * x[i, column]

becomes

    simd::for_columns(D, [&](auto lanes) { out.store(b * D, lanes, 2 * x.load(i * D, lanes)); });

This file knows the shapes of loops, and vectors.py the values in them.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ...ir import primitives as p
from ...ir.expr import Expr, Kind, Syntax, node, rewriter, substituter, walk
from ...ir.traverse import mapped
from ..rows import Kernel
from ..statements import (
    ELEMENT,
    LOCAL,
    Accumulate,
    Allocate,
    Assign,
    Block,
    Define,
    If,
    Intrinsic,
    K,
    Loop,
    LoopKind,
    Return,
    Space,
    Statement,
    Store,
    Total,
    call,
    element,
    intrinsic,
    local,
    loops_in,
    nested,
    nodes_in,
    operands_of,
    rewritten,
    row_start,
    unrolled,
    with_blocks,
)
from ..targets import CPU, is_function
from .prefetch import PREFETCH_LINE
from .tensors import Tensors
from .threads import SHARE
from .vectors import Vectors, splat

_LANES, BLOCK, TOTALS = map(intrinsic, ("lanes", "block", "totals"))
BLOCK_SIZE = intrinsic("block.kSize")
_TOTAL = intrinsic("total", kind=Kind.REAL)
_GROUP, _GROUP_SIZE = (intrinsic(name, kind=Kind.INT) for name in ("group", "simd::kGroup"))
_STORE_IN_ROW = Syntax("{0:9}.store_in_row")
_MOST_NODES_IN_A_LARGE_BLOCK = 12
_UNITS = {LoopKind.ROW: "columns", LoopKind.PARALLEL: "parts", LoopKind.PADDED: "vectors"}


def vectorize(kernel: Kernel) -> Kernel:
    return replace(kernel, body=rewritten(Vectorizer(kernel).block(kernel.body), _with_copies))


def _with_copies(shared: Statement) -> Iterator[Statement]:
    """For all that the compiler knows, a streamed store may change what a chunk has captured. So
    its loop gets copies of the tensors and sizes, which can stay in registers."""
    if isinstance(shared, Intrinsic) and shared.function is SHARE:
        calls = (s for s in nested(shared.body) if isinstance(s, Intrinsic))
        streaming = (loop for loop in calls if any(map(_is_streamed, loop.body)))
        if names := [*{e.name: e for e in nodes_in(streaming) if e.op is p.NAME}.values()]:
            places = ", ".join(f"{{{number}}}" for number in range(len(names)))
            copies = intrinsic(f"simd::with_copies({places})", *names)
            parameters = tuple(("auto", name) for name in names)
            shared = replace(shared, body=(Intrinsic(copies, (), parameters, shared.body),))
    yield shared


def _is_streamed(store: Statement) -> bool:
    return isinstance(store, Intrinsic) and store.function.value == _STORE_IN_ROW


def use_vector_functions(kernel: Kernel) -> Kernel:
    """A number goes through the same code as a vector, so a value has the same bits in both."""

    def rule(expr: Expr) -> Expr:
        if (
            not (is_function(expr) and expr.kind is Kind.REAL and expr.op.vector)
            or expr.op is p.SQRT
        ):
            return expr
        return intrinsic(
            "{0}[0]", intrinsic(expr.op.vector, *map(splat, expr.args)), kind=expr.kind
        )

    return replace(kernel, body=mapped(kernel.body, rewriter(rule)))


class Vectorizer:
    def __init__(self, kernel: Kernel) -> None:
        self.names, self.tensors = kernel.names, Tensors(kernel)
        nodes = (*walk(kernel.root), *nodes_in(kernel.body))
        self.loaded = {e.args[0].stripped for e in nodes if e.op is p.LOAD}
        self.flags = {n for n, t in kernel.op.tensors.items() if t.element_kind is Kind.BOOL}

    def block(self, block: Block) -> Block:
        return tuple(new for statement in block for new in self._statement(statement))

    def _statement(self, statement: Statement) -> Iterator[Statement]:
        match statement:
            case Loop(total=Total(width=Expr() as width) as total):
                yield from self._sum_of_rows(statement, total, width)
            case Loop() if self.fits_lanes(statement):
                yield self._in_lanes(statement)
            case Loop(body=(*setup, Loop() as row, Assign(place, value))) if self._fits_groups(
                statement, setup, row, value
            ):
                yield self._in_groups(statement, tuple(setup), row, place.args[0])
            case _:
                yield with_blocks(statement, self.block)

    def fits_lanes(self, loop: Loop) -> bool:
        def fits(statement: Statement) -> bool:
            match statement:
                case Define(mutable=False):
                    return True
                case Intrinsic(function):
                    return function is PREFETCH_LINE
                case Assign(target) | Accumulate(target):
                    return target.kind is Kind.REAL
                case Store(tensor, position, value) if loop.kind is LoopKind.ROW:
                    is_vector = value.kind is Kind.REAL or not value.column
                    has_start = row_start(position, loop.counter) is not None
                    return is_vector and has_start and self.tensors.has_vectors(tensor)
            return False

        return loop.kind in _UNITS and all(map(fits, loop.body))

    def lanes(self, loop: Loop, lanes: Expr = _LANES, total: Expr | None = None) -> Block:
        """The body of a loop that fits lanes. With `total`, that register takes its terms."""
        vectors = Vectors(loop.counter, lanes, self.tensors, self.flags)

        def stored(table: Expr, value: Expr) -> Statement:
            return Intrinsic(intrinsic("simd::store"), (table, lanes, value))

        def convert(statement: Statement) -> Iterator[Statement]:
            match statement:
                case Define():
                    yield from vectors.define(statement)
                case Intrinsic(args=(tensor, row, _)):  # a prefetch
                    yield replace(statement, args=(tensor, row, intrinsic("{0}.at", lanes)))
                case Store(tensor, position, value):
                    start = row_start(position, loop.counter)
                    assert start
                    vector = vectors(p.convert(value, Kind.REAL))
                    # What is loaded must stay in the cache. For a block, to ask whether its row
                    # can be streamed would cost more than that saves.
                    if tensor.stripped in self.loaded or lanes is not _LANES:
                        yield call(tensor, "store", start, lanes, vector)
                    else:
                        yield Intrinsic(
                            intrinsic(_STORE_IN_ROW, tensor), (start, loop.stop, lanes, vector)
                        )
                case Assign(place, value):
                    yield stored(place.args[0], vectors(value))
                case Accumulate(_, reducer, term) if total:
                    yield Assign(total, vectors.combined(reducer, total, term))
                case Accumulate(place, reducer, term) if place.op is ELEMENT:
                    yield stored(place.args[0], vectors.combined(reducer, vectors(place), term))
                case Accumulate(_, reducer, term):
                    yield Return(vectors.combined(reducer, _TOTAL, term))

        return tuple(new for statement in loop.body for new in convert(statement))

    def _in_lanes(self, loop: Loop) -> Intrinsic:
        is_row, body = loop.kind is LoopKind.ROW, self.lanes(loop)
        unit, ends = _UNITS[loop.kind], (loop.stop,) if is_row else (loop.start, loop.stop)
        if loop.total is None:
            return Intrinsic(intrinsic(f"simd::for_{unit}"), ends, (("auto", _LANES),), body)
        function = intrinsic(f"simd::reduce_{unit}<{CPU.reducer(loop.total.reducer)}>")
        return Intrinsic(function, ends, (("Vec", _TOTAL), ("auto", _LANES)), body, loop.total.name)

    def _fits_groups(self, loop: Loop, setup: list[Statement], row: Loop, value: Expr) -> bool:
        """Whether it fills a table with reductions of cheap rows that all have one width."""
        if not (
            loop.kind is LoopKind.PARALLEL and row.kind is LoopKind.ROW and self.fits_lanes(row)
        ):
            return False
        return (
            row.total is not None
            and value is row.total.name
            and all(isinstance(s, Define | Intrinsic) for s in setup)
            and row.stop.reads.isdisjoint(name.name for name in _defined(loop))
            and not any(map(is_function, nodes_in(loop.body)))
        )

    def _in_groups(self, loop: Loop, setup: Block, row: Loop, table: Expr) -> Intrinsic:
        """Reduces the rows of several iterations at once, so that they share loads and overlap."""
        assert row.total
        read = {o for e in nodes_in(row.body) if e.op is not LOCAL for o in e.operands}
        read.update(operand for statement in row.body for operand in operands_of(statement))
        arrays = {
            name: local(self.names.fresh(f"{name.name}of"), name.kind)
            for name in _defined(loop)
            if name in read
        }
        # A group that passes the end repeats the last iteration, into the table's padding.
        index = node(p.MIN, Kind.INT, p.add(_GROUP, K), p.sub(loop.stop, p.ONE))
        kept = (Assign(element(array, K), name) for name, array in arrays.items())
        each = {name.name: element(array, K) for name, array in arrays.items()}
        reduction = Intrinsic(
            intrinsic(f"simd::reduce_group<{CPU.reducer(row.total.reducer)}>"),
            (intrinsic("&{0}", element(table, _GROUP)), row.stop),
            (("Vec", _TOTAL), ("auto", _LANES), ("int", K)),
            mapped(self.lanes(row), substituter(each)),
        )
        body: Block = (
            *(Allocate(array, Space.REGISTERS) for array in arrays.values()),
            unrolled(_GROUP_SIZE, Define(loop.counter, index), *setup, *kept),
            reduction,
        )
        return Intrinsic(
            intrinsic("simd::for_groups"), (loop.start, loop.stop), (("i64", _GROUP),), body
        )

    def _sum_of_rows(self, loop: Loop, total: Total, width: Expr) -> Iterator[Statement]:
        """If a term has loops of its own, the range is gone through once, and the totals are in
        memory. Otherwise once for each block of columns, whose totals are in registers."""
        *inner, row = loops_in(loop.body)
        if inner or any(isinstance(s, Allocate) for s in nested(loop.body)):
            identity = Assign(element(total.name, row.counter), total.reducer.identity(Kind.REAL))
            yield self._in_lanes(Loop(row.counter, p.ZERO, width, (identity,), LoopKind.ROW))
            yield replace(loop, body=self.block(loop.body), total=None)
            return

        yield Intrinsic(
            intrinsic(f"simd::reduce_blocks<{CPU.reducer(total.reducer)}, {most_vectors(loop)}>"),
            (total.name, loop.start, loop.stop, width),
            (("auto", BLOCK), ("Vec*", TOTALS), ("i64", loop.counter)),
            tuple(map(self.in_block, loop.body)),
        )

    def in_block(self, statement: Statement) -> Statement:
        """A statement of a sum of rows, for one block of columns."""
        match statement:
            case Loop():
                body = self.lanes(statement, element(BLOCK, K), element(TOTALS, K))
                return unrolled(BLOCK_SIZE, *body)
            case Intrinsic(args=(start, _)):  # a prefetch, which now needs only these columns
                return replace(statement, args=(start, BLOCK))
            case If(body=body):
                return replace(statement, body=tuple(map(self.in_block, body)))
        return statement


def most_vectors(loop: Loop) -> int:
    """Of a block of a sum of rows. More would not leave its terms enough registers."""
    *_, row = loops_in(loop.body)
    nodes = [e for e in nodes_in(row.body) if e.column and e.op not in (LOCAL, ELEMENT)]
    is_large = len(nodes) > _MOST_NODES_IN_A_LARGE_BLOCK
    return 2 if is_large or any(map(is_function, nodes_in(loop.body))) else 8


def _defined(loop: Loop) -> list[Expr]:
    return [loop.counter, *(s.name for s in loop.body if isinstance(s, Define))]
