"""Has each loop ask for the rows that it will read some iterations from now.

For a loop over `i` that reads `table[ids[i]]`, that is the row `ids[i + 16]`. Nothing has checked
what lies ahead, so this arithmetic is unsigned and wraps, and an index is read through a view that
tests its position.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache

from ...ir import primitives as p
from ...ir.expr import Expr, Kind, Primitive, Syntax, node, walk
from ...ir.loops import length_of_piece
from ..rows import Kernel
from ..statements import (
    LOCAL,
    Block,
    Define,
    Intrinsic,
    Loop,
    LoopKind,
    Statement,
    Store,
    call,
    defined_by,
    intrinsic,
    loops_in,
    nested,
    nodes_in,
    row_start,
    with_blocks,
)
from .tensors import Tensors
from .threads import BEGIN

# (tensor, position): an entry of a tensor of indices or of a list, or 0 if there is none.
LOOK_AHEAD = Primitive("look_ahead", cpp=Syntax("jf::look_ahead({0}, {1})"))
PREFETCH_LINE = intrinsic("simd::prefetch_line")  # (tensor, start of a row, column)
_PREFETCH_NUMBER = intrinsic("simd::prefetch_number")  # (tensor, position)
_ARITHMETIC = (p.AT, p.ADD, p.SUB, p.MUL, p.POSITION)
GATHER_AHEAD = "jf::kGatherAhead"


def later(counter: Expr, distance: str) -> Expr:
    return intrinsic(Syntax(f"{{0:6}} + {distance}", 6), counter, kind=Kind.UINT)


def prefetch(kernel: Kernel) -> Kernel:
    tensors = Tensors(kernel)
    # Loops over one piece all read the same rows, and only the last asks for the next piece's.
    last_readers = {
        (ask.tensor, ask.start): loop
        for loop in loops_in(kernel.body)
        if length_of_piece(loop.counter)
        for ask in LoopAhead(loop, tensors).asks(frozenset())
    }

    def visit(statement: Statement, around: frozenset[str]) -> Statement:
        if isinstance(statement, Loop) and statement.kind in (LoopKind.PARALLEL, LoopKind.THREADS):
            if statement.start is not BEGIN:
                around |= {statement.counter.name}
            found = {(a.tensor, a.start): a for a in LoopAhead(statement, tensors).asks(around)}
            own = [a for key, a in found.items() if last_readers.get(key, statement) is statement]
            statement = _asking(statement, own)
            if statement.start is BEGIN:
                numbers = LoopAhead(statement, tensors).updated_numbers()
                statement = replace(statement, body=(*numbers, *statement.body))
        return with_blocks(statement, lambda block: visit_all(block, around))

    def visit_all(block: Block, around: frozenset[str]) -> Block:
        return tuple(visit(statement, around) for statement in block)

    return replace(kernel, body=visit_all(kernel.body, frozenset()))


@dataclass(frozen=True)
class Ask:
    """For a later row of a tensor, on behalf of the loop along it that reads the present one."""

    tensor: Expr
    start: Expr
    width: Expr
    reader: Loop
    # In a piece, a loop that writes a row asks as it goes along. All at once would stall it.
    by_line: bool


def _asking(loop: Loop, asks: list[Ask]) -> Loop:
    def visit(statement: Statement) -> Statement:
        if not isinstance(statement, Loop) or statement.kind is not LoopKind.ROW:
            return with_blocks(statement, lambda block: tuple(map(visit, block)))
        own = (ask for ask in asks if ask.by_line and ask.reader is statement)
        lines = (
            Intrinsic(PREFETCH_LINE, (ask.tensor, ask.start, statement.counter)) for ask in own
        )
        return replace(statement, body=(*lines, *statement.body))

    rows = (call(ask.tensor, "prefetch", ask.start, ask.width) for ask in asks if not ask.by_line)
    body = map(visit, loop.body) if any(ask.by_line for ask in asks) else loop.body
    return replace(loop, body=(*rows, *body))


class LoopAhead:
    def __init__(self, loop: Loop, tensors: Tensors) -> None:
        self.counter, self.tensors, self.body = loop.counter, tensors, loop.body
        self.loops = loops_in(loop.body)
        inside = list(nested(loop.body))
        self.definitions = {
            s.name: s.value for s in inside if isinstance(s, Define) and not s.mutable
        }
        self.unknown = {*filter(None, map(defined_by, inside)), *(s.counter for s in self.loops)}
        self.expanded = cache(self._expanded)

    def asks(self, around: frozenset[str]) -> Iterator[Ask]:
        """`around` names the loops around the rows, but for the outermost. A row that does not
        change with all of them is read again and again, and so is in the cache."""
        rows = [loop for loop in self.loops if loop.kind is LoopKind.ROW]
        piece = length_of_piece(self.counter)
        for row in rows:
            for load in nodes_in(row.body):
                is_row = load.op is p.LOAD and self.tensors.has_vectors(load.args[0])
                start = row_start(self.expanded(load.args[1]), row.counter) if is_row else None
                if not start or self.counter.name not in start.reads:
                    continue
                gathered = any(e.op is p.LOAD and self.counter.name in e.reads for e in walk(start))
                if gathered or (len(rows) == len(self.loops) and around <= start.reads):
                    distance = GATHER_AHEAD if gathered else "jf::kAhead"
                    distance = str(piece or distance)
                    position, width = (
                        self.of(e, distance) for e in (start, self.expanded(row.stop))
                    )
                    if position and width:
                        writes = any(isinstance(statement, Store) for statement in row.body)
                        by_line = bool(piece) and writes and not gathered
                        yield Ask(load.args[0].stripped, position, width, row, by_line)

    def updated_numbers(self) -> Iterator[Statement]:
        """Asks for those that lie beside its gathered rows, such as an optimizer's `moment[r]`."""
        rows = [loop for loop in self.loops if loop.kind is LoopKind.ROW]
        for store in (s for s in self.body if isinstance(s, Store) and rows):
            place = self.expanded(store.position)
            is_gathered = any(e.op is p.LOAD and self.counter.name in e.reads for e in walk(place))
            if is_gathered and (position := self.of(place, GATHER_AHEAD)):
                yield Intrinsic(_PREFETCH_NUMBER, (store.tensor.stripped, position))

    def _expanded(self, expr: Expr) -> Expr:
        """In terms of what is known at the top of the loop, and with no guards."""
        if expr.op is LOCAL:
            return self.expanded(self.definitions[expr]) if expr in self.definitions else expr
        if expr.op is p.IF and expr.args[2].op is p.BLANK:
            return self.expanded(expr.args[1])
        operands = [self.expanded(operand) for operand in expr.operands]
        return expr.with_args((*operands, *expr.args[len(operands) :]))

    def knows(self, position: Expr) -> bool:
        """Whether it is only arithmetic on what has a value before the loop."""
        names = (e for e in walk(position) if e.op not in (*_ARITHMETIC, p.CONST))
        return all(e.op.variable and e not in (self.counter, *self.unknown) for e in names)

    def of(self, expr: Expr, distance: str) -> Expr | None:
        """Its value so many iterations later, if that can be told."""
        if expr is self.counter:
            return later(expr, distance)
        if expr.op.variable or expr.op in (p.CONST, p.UNWRAP):
            return None if expr in self.unknown else expr
        if expr.op is p.LOAD and (tensor := expr.args[0].stripped) in self.tensors.indices:
            position = self.of(expr.args[1], distance)
            return position and node(LOOK_AHEAD, Kind.UINT, tensor, position)
        if expr.op is p.ENTRY and expr.args[0].stripped.op is p.NAME:
            position = self.of(expr.args[1], distance)
            return position and node(LOOK_AHEAD, Kind.UINT, expr.args[0].stripped, position)
        is_prepared = expr.op in (p.DIV, p.MOD) and expr.args[1].kind is Kind.DIVIDER
        if expr.op not in _ARITHMETIC and not is_prepared:
            return None
        operands = [found for arg in expr.args if (found := self.of(arg, distance))]
        if len(operands) < len(expr.args):
            return None
        if all(operand.kind is not Kind.UINT for operand in operands[:2]):
            operands[0] = node(p.REINTERPRET, Kind.UINT, operands[0])
        return node(expr.op, Kind.UINT, *operands)
