"""Spreads the columns of each row over the lanes of a group: see cuda/rows/formats.cuh.

A loop along a row becomes one over its chunks. Of each chunk a thread holds `size` columns in
registers, so each statement that varies along the row becomes an unrolled loop over those:

    for each column:  total += x[i, column] * y[i, column]

    for each chunk:
      x_row = load(x, i * D), y_row = load(y, i * D)
      for each k:  if the row has column k:  total += x_row[k] * y_row[k]
    total = the sum of all lanes' totals
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from ...ir import primitives as p
from ...ir.analysis import arms
from ...ir.expr import FLOATS, Expr, Kind, Syntax, node, rewriter
from ...ir.traverse import mapped
from ..names import Labels
from ..rows import Kernel
from ..statements import (
    ELEMENT,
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
    Space,
    Statement,
    Store,
    call,
    element,
    intrinsic,
    local,
    unrolled,
    with_blocks,
)
from ..targets import CUDA
from .accessors import KEPT, load, number
from .teams import TEAM
from .tensors import Tensors, whole_row

SIZE = intrinsic("size", kind=Kind.INT)
_IN_FIRST_LANE = intrinsic(Syntax("team.lane() == 0", 5), kind=Kind.BOOL)


def vectorize(kernel: Kernel) -> Kernel:
    vectorizer = _Vectorizer(kernel)
    body = vectorizer.block(kernel.body, _Chunk())
    return replace(kernel, body=mapped(body, rewriter(vectorizer.typed_load)))


@dataclass(frozen=True)
class _Chunk:
    """A block's view of the loops along rows that are around it."""

    widths: dict[Expr, Expr] = field(default_factory=dict)  # by their counters
    totals: dict[Expr, Expr] = field(default_factory=dict)  # of those that reduce, with the counter
    fetched: dict[Expr, Expr] = field(default_factory=dict)  # rows in registers, with their names

    def inner(self) -> _Chunk:
        return replace(self, fetched={**self.fetched})


def _chunk_number(column: Expr) -> Expr:
    return intrinsic("{0}.chunk", column)


def _within(column: Expr, statement: Statement) -> Loop:
    """For each of a thread's columns that the row has."""
    return unrolled(SIZE, If(intrinsic("{0}.has(k)", column, kind=Kind.BOOL), (statement,)))


class _Vectorizer:
    def __init__(self, kernel: Kernel) -> None:
        self.names, self.tensors = kernel.names, Tensors(kernel)

    def block(self, block: Block, chunk: _Chunk) -> Block:
        out: list[Statement] = []
        chunk = chunk.inner()
        for statement in block:
            if isinstance(statement, Loop):
                out += self._loop(statement, chunk)
            else:
                self._statement(statement, chunk, out)
        return tuple(out)

    def _statement(self, statement: Statement, chunk: _Chunk, out: list[Statement]) -> None:
        def each(expr: Expr) -> Expr:
            return self._element(expr, chunk, out)

        def row(name: Expr, value: Expr) -> Expr:
            out.append(Allocate(name, Space.REGISTERS))
            out.append(unrolled(SIZE, Assign(element(name, K), value)))
            return name

        def part(value: Expr, stem: str) -> Expr:
            """A whole chunk, as a header's function takes it."""
            found = each(value)
            if found.op is ELEMENT and found.args[1] is K:
                return found.args[0]
            return row(local(self.names.fresh(stem), value.kind), found)

        match statement:
            case Define(name, value, mutable) if name.column:
                if not mutable and (fetch := self._fetch(value, chunk)):
                    out.append(Define(local(name.name, Kind.OPAQUE), fetch))
                else:
                    row(name, each(value))
            case Assign(place) if place.op is ELEMENT and not place.column:  # a number of a slot
                out.append(If(_IN_FIRST_LANE, (statement,)))
            case Assign(place, value) if place.op is ELEMENT:
                table, column = place.args
                out.append(call(table, "put", TEAM, _chunk_number(column), part(value, "part")))
            case Assign(name, value) if name.column:
                out.append(unrolled(SIZE, Assign(each(name), each(value))))
            case Accumulate(total, reducer, term) if total.column:
                out.append(unrolled(SIZE, Accumulate(each(total), reducer, each(term))))
            case Accumulate(total, reducer, term) if total in chunk.totals:
                out.append(_within(chunk.totals[total], Accumulate(total, reducer, each(term))))
            case Store(tensor, position, value) if position.column:
                column = position.column
                start = whole_row(position, column, chunk.widths[column])
                if start and (accessor := self.tensors.row_accessor(tensor)):
                    stored = part(p.convert(value, Kind.REAL), f"{Labels().subject(tensor)}_row")
                    store = intrinsic(f"{accessor}::store")
                    out.append(Intrinsic(store, (tensor, start, column, stored)))
                else:
                    out.append(_within(column, Store(tensor, each(position), each(value))))
            case Store():
                out.append(If(_IN_FIRST_LANE, (statement,)))
            case _:
                out.append(with_blocks(statement, lambda block: self.block(block, chunk)))

    def _loop(self, loop: Loop, chunk: _Chunk) -> Iterator[Statement]:
        total, column = loop.total, loop.counter
        if is_row := loop.kind is LoopKind.ROW:
            totals = {total.name: column} if total else {}
            chunk = _Chunk(chunk.widths | {column: loop.stop}, totals, chunk.fetched)
            chunks = intrinsic("team.columns<Format>({0})", loop.stop)
            loop = replace(loop, start=chunks, kind=LoopKind.TEAM, unroll=1)
        elif loop.kind is not LoopKind.SERIAL:
            loop = replace(loop, unroll=1)
        loop = replace(loop, body=self.block(loop.body, chunk), total=None)
        if total is None:
            yield loop
            return
        identity = total.reducer.identity(total.name.kind)
        yield from self.block((Define(total.name, identity, mutable=True),), chunk)
        if total.reducer is p.SUM and total.name.kind is Kind.REAL:
            aside = local(self.names.fresh(f"{total.name.name}aside"), Kind.OPAQUE)
            yield Define(aside, intrinsic("teams::long_sum({0})", total.name), mutable=True)
            note = call(aside, "note", total.name, SIZE if is_row else p.ONE)
            yield from (replace(loop, body=(*loop.body, note)), call(aside, "finish", total.name))
        else:
            yield loop
        if is_row:
            yield call(TEAM, f"merge_lanes<{CUDA.reducer(total.reducer)}>", total.name)

    def _fetch(self, expr: Expr, chunk: _Chunk) -> Expr | None:
        """What gives a thread all of its columns of a row at once, if the row is in memory."""
        if expr.op is ELEMENT and expr.column:
            return node(KEPT, expr.kind, *expr.args)
        if expr.op is not p.LOAD or not expr.column or expr.kind is not Kind.REAL:
            return None
        tensor, position = expr.args
        start = whole_row(position, expr.column, chunk.widths[expr.column])
        if not (start and (accessor := self.tensors.row_accessor(tensor))):
            return None
        return load(accessor, expr.kind, tensor, start, expr.column)

    def _element(self, expr: Expr, chunk: _Chunk, out: list[Statement]) -> Expr:
        """Column `k` of a value."""
        if not expr.column:
            return expr
        if expr.op.variable:
            return element(expr, K)
        if fetch := self._fetch(expr, chunk):
            if fetch not in chunk.fetched:
                name = self.names.fresh(f"{Labels().subject(expr.args[0])}_row")
                chunk.fetched[fetch] = local(name, expr.kind)
                out.append(Define(local(name, Kind.OPAQUE), fetch))
            return element(chunk.fetched[fetch], K)
        if (expr.op.lazy or expr.op is p.SELECT) and not expr.args[0].column:
            return self._choice(expr, chunk, out)
        operands = [self._element(operand, chunk, out) for operand in expr.operands]
        return expr.with_args((*operands, *expr.args[len(operands) :]))

    def _choice(self, expr: Expr, chunk: _Chunk, out: list[Statement]) -> Expr:
        """Between whole rows. Each arm fetches its own, as the other's may not exist."""
        values = {True: p.TRUE, False: p.FALSE}
        blocks: dict[bool, list[Statement]] = {True: [], False: []}
        for arm, way in arms(expr):
            values[way] = self._element(arm, chunk.inner(), blocks[way])
        if not any(blocks.values()):
            return p.choice(expr.args[0], values[True], values[False])
        name = local(self.names.fresh(f"{Labels().subject(expr)}_chosen"), expr.kind)
        body, otherwise = (
            (*blocks[way], unrolled(SIZE, Assign(element(name, K), values[way])))
            for way in (True, False)
        )
        out += (Allocate(name, Space.REGISTERS), If(expr.args[0], body, otherwise))
        return element(name, K)

    def typed_load(self, expr: Expr) -> Expr:
        """A single float, which need not go through a double. The format may know its dtype."""
        if expr.op is p.LOAD and not expr.column and self.tensors.has_own_dtype(expr.args[0]):
            return p.convert(load("Format::Own", Kind.REAL, *expr.args), expr.kind)
        loaded = expr.args[0] if expr.op is p.CONVERT else expr
        if expr.kind is Kind.REAL and loaded.op is p.LOAD and loaded.kind in FLOATS:
            return expr if loaded.column else number(expr.kind, *loaded.args)
        return expr
