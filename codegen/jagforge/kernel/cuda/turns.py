"""Runs several iterations of an innermost loop side by side, so that their loads are in flight
together. Those are the turns of a `Round`: see cuda/rows/team.cuh.

    for each i:  if keeps(i):  total += load(x, ids[i] * D)

    for each round:
      for each turn u:  if the round has u:  kept[u] = keeps(i), id[u] = fetch(ids, i)
      for each turn u:  if kept[u]:  row[u] = fetch(x, id[u] * D)
      for each turn u:  if kept[u]:  total += row[u]

Terms are still added in order. A condition that differs between turns becomes a mask, so all groups
of a team reach each loop along a row, and the shuffles after it.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ...ir import primitives as p
from ...ir.analysis import arms
from ...ir.expr import Expr, Kind, node, walk
from ...ir.traverse import mapped
from ..names import Labels, Names
from ..rows import Kernel
from ..statements import (
    CALL,
    Accumulate,
    Allocate,
    Assign,
    Block,
    Define,
    Function,
    If,
    Intrinsic,
    Loop,
    LoopKind,
    Return,
    Space,
    Statement,
    Store,
    defined_by,
    intrinsic,
    local,
    loops_in,
    names_read,
    nested,
    nodes_in,
    rewritten,
)
from .accessors import FETCH, KEPT, LOAD, WIDENED, number
from .memoize import MEMOIZED
from .schedule import TURNS, Item, U, array, is_turns, scheduled, with_arrays
from .teams import CURSOR


def take_turns(kernel: Kernel) -> Kernel:
    functions = {s.name: s for s in nested(kernel.body) if isinstance(s, Function)}
    twins: dict[Expr, Expr] = {}  # the name of each function's form for a round

    def in_rounds(statement: Statement) -> Iterator[Statement]:
        match statement:
            case Loop(counter, start, _, (Define(index), *body)) if counter is CURSOR:
                rounds = intrinsic("team.deal<turns>({0}, {1}, {2})", *start.args)
                fits = _can_take_turns(tuple(body), index, functions)
            case Loop(index, start, stop, inside, LoopKind.PARALLEL):
                # Other groups are elsewhere, so this loop can have no shuffle.
                rounds, body = intrinsic("teams::rounds<turns>({0}, {1})", start, stop), [*inside]
                fits = _can_take_turns(inside, index, {}) and not _loops_along_rows(inside)
            case _:
                fits = False
        if not (fits and any(map(_is_worth_turns, nested(body)))):
            yield statement
            return
        assert isinstance(statement, Loop)
        cursor = CURSOR if statement.counter is CURSOR else opaque("round")
        block = _Turns(kernel.names, cursor, index, twins).body(tuple(body))
        yield replace(statement, counter=cursor, start=rounds, body=block, kind=LoopKind.TEAM)

    def opaque(stem: str) -> Expr:
        return local(kernel.names.fresh(stem), Kind.OPAQUE)

    def with_twins(statement: Statement) -> Iterator[Statement]:
        if not isinstance(statement, Function) or statement.name not in twins:
            yield statement
            return
        if statement.name.name in read:
            yield statement
        turns = opaque("turns")
        block = _Turns(kernel.names, turns, statement.parameter, twins).body(statement.body)
        count = Intrinsic(intrinsic("JF_TURNS_OF"), (turns,))
        yield Function(twins[statement.name], turns, (count, *block))

    body = rewritten(kernel.body, in_rounds)
    read = names_read(body)
    return replace(kernel, body=rewritten(body, with_twins))


def rows_in_a_turn(block: Block) -> int:
    """The most that one turn fetches at once, or 1 if none does. 0 if no loop takes turns."""
    counts = (
        sum(e.op is FETCH and _is_row(e) for e in nodes_in(loop.body))
        for loop in filter(is_turns, loops_in(block))
    )
    return max((max(count, 1) for count in counts), default=0)


def _is_row(access: Expr) -> bool:
    return len(access.args) > 2


def _is_arithmetic(expr: Expr) -> bool:
    """Whether it can be computed from any values of its names."""
    return all(e.op.variable or e.op in (p.CONST, p.ADD, p.SUB, p.MUL, p.AT) for e in walk(expr))


def _wrapping(start: Expr) -> Expr:
    """Unsigned, as it may overflow in a turn that does not need it."""
    if start.op.variable:
        return intrinsic("u64({0})", start, kind=Kind.INT)
    return start.with_args(map(_wrapping, start.args))


def _is_collective(statement: Statement) -> bool:
    """Whether it keeps a sum accurate or merges lanes. Those take a total for each turn at once."""
    if isinstance(statement, Define):
        return statement.mutable and statement.name.kind is Kind.OPAQUE
    return isinstance(statement, Intrinsic) and bool(statement.function.args)


def _reads_row(statement: Statement) -> bool:
    is_opaque = isinstance(statement, Define) and statement.name.kind is Kind.OPAQUE
    return is_opaque and not _is_collective(statement)


def _recalls(statement: Statement) -> bool:
    return isinstance(statement, Define) and statement.value.op is MEMOIZED


def _is_worth_turns(statement: Statement) -> bool:
    return _reads_row(statement) or _recalls(statement)


def _loops_along_rows(block: Block) -> list[Loop]:
    return [loop for loop in loops_in(block) if loop.counter.op is p.COLUMN]


def _can_take_turns(block: Block, index: Expr, functions: dict[Expr, Function]) -> bool:
    """Whether its only loops run along rows, whose widths all turns share and can compute."""
    own = {name.name for name in (index, *map(defined_by, nested(block))) if name}
    recalls = {s.value for s in nested(block) if isinstance(s, Define) and _recalls(s)}

    def suits(statement: Statement) -> bool:
        match statement:
            case Loop(kind=LoopKind.UNROLLED):
                return not is_turns(statement)
            case Loop(counter, stop=stop):
                is_shared = _is_arithmetic(stop) and own.isdisjoint(stop.reads)
                return counter.op is p.COLUMN and is_shared
            case Allocate(space=space):
                return space is Space.REGISTERS
            case Return():
                return statement is block[-1]
        return isinstance(statement, Define | Assign | Accumulate | Store | If | Intrinsic)

    def can_call(name: Expr) -> bool:
        function = functions.get(name)
        return function is not None and _can_take_turns(function.body, function.parameter, {})

    calls = (e for e in nodes_in(block) if e.op in (CALL, MEMOIZED))
    return all(map(suits, nested(block))) and all(
        call in recalls and can_call(call.args[1]) for call in calls
    )


class _Turns:
    """Rewrites the body of one loop or function. `cursor` has the index of each turn."""

    def __init__(self, names: Names, cursor: Expr, index: Expr, twins: dict[Expr, Expr]) -> None:
        self.names, self.cursor, self.twins = names, cursor, twins
        self.index = Define(index, intrinsic("{0}.index({1})", cursor, U, kind=Kind.INT))
        self.taken = self._fresh("taken")
        self.varying = {index.name}  # the names whose values differ between turns
        self.arrays = {self.taken.name}  # those that already have an entry for each turn

    def body(self, block: Block) -> Block:
        taken = Define(self.taken, intrinsic("{0}.taken()", self.cursor))
        return (taken, *with_arrays(self._block(block, self.taken), self.arrays))

    def _fresh(self, stem: str, kind: Kind = Kind.OPAQUE) -> Expr:
        return local(self.names.fresh(stem), kind)

    def _varies(self, expr: Expr) -> bool:
        return not self.varying.isdisjoint(expr.reads)

    def _block(self, block: Block, mask: Expr) -> Block:
        items: list[Item] = []
        for statement in block:
            self._add(statement, mask, items)
        return scheduled(items, self.index)

    def _add(self, statement: Statement, mask: Expr, items: list[Item]) -> None:
        # Some group of the team takes a turn, so what all turns do alike is safe for any group.
        everywhere = mask is self.taken
        match statement:
            case Intrinsic(args=(total, p.ONE)) if _is_collective(statement):
                items.append(Item(replace(statement, args=(total, TURNS)), is_barrier=True))
            case _ if _is_collective(statement):
                items.append(Item(statement, is_barrier=True))
            case Define(name, value) if _recalls(statement):
                items.append(Item(self._recall(name, value, mask), is_barrier=True))
            case Define(name, value, False) if not self._varies(value) and (
                everywhere or value.op is KEPT
            ):
                items.append(Item(statement))
            case Define(name, value) if _reads_row(statement) and not self._varies(value):
                wanted = intrinsic("teams::any({0})", mask, kind=Kind.BOOL)
                items.append(Item(Define(name, array(value.kind, "size"), mutable=True)))
                items.append(Item(If(wanted, (Assign(name, value),))))
            case Loop(kind=LoopKind.TEAM, body=body):
                loop = replace(statement, body=self._block(body, mask))
                items.append(Item(loop, is_barrier=True))
            case If(test, body, otherwise) if self._has_waits(statement):
                if everywhere and not self._varies(test):
                    branch = If(test, self._block(body, mask), self._block(otherwise, mask))
                    items.append(Item(branch, is_barrier=True))
                    return
                test = self._fetched(test, mask, items)
                for arm, holds in ((body, test), (otherwise, p.negation(test))):
                    inner = self._mask(holds, mask, items) if arm else mask
                    for part in arm:
                        self._add(part, inner, items)
            case Return(Expr() as value):
                result = self._fresh("result", value.kind)
                self._add_to_turns(Define(result, value), mask, items)
                items.append(Item(Return(result), is_barrier=True))
            case _:
                self._add_to_turns(statement, mask, items)

    def _add_to_turns(self, statement: Statement, mask: Expr, items: list[Item]) -> None:
        if isinstance(statement, Define | Assign | Accumulate):
            statement = mapped(statement, lambda expr: self._fetched(expr, mask, items))
        if name := defined_by(statement):
            self.varying.add(name.name)
        items.append(Item(statement, mask))

    def _has_waits(self, statement: Statement) -> bool:
        """Whether it has something that must not be left to each turn by itself."""
        return any(
            _is_worth_turns(inner) or (isinstance(inner, Loop) and inner.kind is LoopKind.TEAM)
            for inner in nested([statement])
        )

    def _mask(self, holds: Expr, within: Expr, items: list[Item]) -> Expr:
        """The turns of `within` in which it holds."""
        mask = self._fresh("chosen")
        self.arrays.add(mask.name)
        items.append(Item(Define(mask, array(Kind.BOOL, "turns"), mutable=True)))
        items.append(Item(Assign(mask, holds), within))
        return mask

    def _recall(self, name: Expr, call: Expr, mask: Expr) -> Define:
        memo, function = call.args
        if function not in self.twins:
            self.twins[function] = self._fresh(f"{function.name}turns")
        self.varying.add(name.name)
        self.arrays.add(name.name)
        form = f"{{0}}.{call.value}(team, cursor, {{1}}, {{2}})"
        return Define(
            local(name.name, Kind.OPAQUE), intrinsic(form, memo, mask, self.twins[function])
        )

    def _loads(self, expr: Expr) -> bool:
        """Whether it is a load that differs between turns, and that can be made in two halves."""
        is_number = expr.op is p.LOAD and expr.kind in (Kind.INT, Kind.BOOL) and not expr.column
        if not (is_number or expr.op is LOAD):
            return False
        return self._varies(expr) and expr.args[0].stripped.op is p.NAME

    def _fetched(self, expr: Expr, mask: Expr, items: list[Item]) -> Expr:
        """The same value, from fetches that are added to `items`."""
        if not any(map(self._loads, walk(expr))):
            return expr
        if expr.op.lazy:
            test = self._fetched(expr.args[0], mask, items)
            found = [test]
            for arm, outcome in arms(expr):
                if any(map(self._loads, walk(arm))):
                    inner = self._mask(test if outcome else p.negation(test), mask, items)
                    arm = self._fetched(arm, inner, items)
                found.append(arm)
            return expr.with_args(found)
        operands = [self._fetched(operand, mask, items) for operand in expr.operands]
        if not self._loads(expr):
            return expr.with_args((*operands, *expr.args[len(operands) :]))
        accessor = (expr if expr.op is LOAD else number(expr.kind, *operands)).value
        bits = self._fresh(f"{Labels().subject(operands[0])}_bits")
        self.varying.add(bits.name)
        if _is_row(expr) and _is_arithmetic(operands[1]):  # so it needs no branch
            tensor, start, column = operands
            operands, mask = [tensor, _wrapping(start), column, mask], p.TRUE
        fetch = node(FETCH, Kind.OPAQUE, *operands, value=accessor)
        items.append(Item(Define(bits, fetch), mask, is_fetch=True))
        return node(WIDENED, expr.kind, operands[0], bits, value=accessor)
