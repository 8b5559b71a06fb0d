"""The statements of a kernel: the one form between the graph and C++, for every device.

A statement holds expressions of the graph's own type, but plain ones: they have no loop and cannot
fail. `out[b] = sum(x[i] for i in bag)`, with rows of width D, starts as

    Allocate(sum, SCRATCH, 0, D)
    Loop(i, start, stop, PARALLEL, total=sum)
      Loop(column, 0, D, ROW)
        Accumulate(sum[column], x[i, column])
    Loop(column, 0, D, ROW)
      Store(out, (b, column), sum[column])

That is a correct kernel for one thread. A device's passes then replace loops by their own kinds, or
by intrinsics: the functions of that device's header.

A name holds from its definition to the end of that block, nested blocks included. It is assigned
again only if it is `mutable`, a table or a loop's total, and nothing reads it until that is over.
So a pass may put a definition in the place of its name.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from enum import Enum

from ..ir import primitives as p
from ..ir.expr import Expr, Kind, Primitive, Span, Syntax, node, walk
from ..ir.slices import SLICE
from .names import member

# A name that a statement defines. Its operands are the counters of the loops that its value changes
# with, so `reads` and `column` of any expression tell what it varies with.
LOCAL = Primitive("local", python=p.NAME.python, variable=True)
ELEMENT = Primitive("element", cpp=Syntax("{0:9}[{1}]"))  # (table, index)
CALL = Primitive("call", cpp=Syntax("{0}({1})"), costly=True)  # (function, argument)
SATURATED = Primitive("saturated", cpp=Syntax("jf::saturated({0})"))  # an exact sum, as an int64
INTRINSIC = Primitive("intrinsic", cpp=lambda e: e.value)


def local(name: str, kind: Kind, *counters: Expr, span: Span | None = None) -> Expr:
    return node(LOCAL, kind, *counters, value=name, stated=span)


def element(table: Expr, index: Expr) -> Expr:
    return node(ELEMENT, table.kind, table, index)


def intrinsic(form: str | Syntax, *operands: Expr, kind: Kind = Kind.OPAQUE) -> Expr:
    """A value that a header gives, such as `intrinsic("simd::exp({0})", x)`."""
    return node(INTRINSIC, kind, *operands, value=Syntax(form) if isinstance(form, str) else form)


def field(key: str) -> Expr:
    """Where one of a step's functions leaves a value."""
    return intrinsic(f"result.{member(key)}")


def row_start(position: Expr, counter: Expr) -> Expr | None:
    """Where some neighbouring elements start, if the position is that plus the counter."""
    if position is counter:
        return p.ZERO
    if position.op is SLICE and position.args[1] is counter:
        return position.args[0]
    if position.op is p.AT:
        *leading, size, last = position.args
        position = p.add(
            p.mul(p.measure(p.AT, *leading) if leading[1:] else leading[0], size), last
        )
    if position.op not in (p.ADD, p.SUB, p.POSITION):
        return None
    varying, offset = position.args
    if position.op is p.ADD and counter.name in offset.reads:
        varying, offset = offset, varying
    if counter.name in offset.reads or not (start := row_start(varying, counter)):
        return None
    if position.op is not p.ADD:
        return p.sub(start, offset)
    return offset if start is p.ZERO else p.add(offset, start)


class Space(Enum):
    REGISTERS = "a few numbers that one thread holds at once"
    SCRATCH = "a table with an entry for each index of a range"
    SHARED = "what the threads of a CUDA block keep for each other"


class LoopKind(Enum):
    SERIAL = "its iterations run in order"
    PARALLEL = "its iterations are independent, or are the terms of its total"
    ROW = "parallel, along the columns of a row"
    PADDED = "parallel, over tables that have room for whole vectors"
    THREADS = "the outermost loop, over the iterations that one thread has taken"
    UNROLLED = "over registers"
    TEAM = "the threads of a CUDA team deal it out; its counter is the cursor that `start` makes"


@dataclass(frozen=True)
class Define:
    name: Expr
    value: Expr
    mutable: bool = False


@dataclass(frozen=True)
class Allocate:
    """`slot` tells the tables of a kernel apart, as each has memory of its own."""

    name: Expr
    space: Space
    start: Expr = p.ZERO
    stop: Expr = p.ZERO
    slot: int = 0


@dataclass(frozen=True)
class Assign:
    target: Expr
    value: Expr


@dataclass(frozen=True)
class Accumulate:
    """Gives a term to the total of a loop around it."""

    target: Expr
    reducer: p.Reducer
    term: Expr


@dataclass(frozen=True)
class Store:
    tensor: Expr
    position: Expr
    value: Expr


@dataclass(frozen=True)
class If:
    condition: Expr
    body: Block
    otherwise: Block = ()
    likely: bool = False


@dataclass(frozen=True)
class Fail:
    name: str  # what generated code calls it
    message: str
    values: tuple[Expr, ...]


@dataclass(frozen=True)
class Return:
    value: Expr | None = None


@dataclass(frozen=True)
class Total:
    """What a loop reduces to. The loop defines a number. With a `width`, it fills a table."""

    name: Expr
    reducer: p.Reducer
    width: Expr | None = None


@dataclass(frozen=True)
class Loop:
    counter: Expr
    start: Expr
    stop: Expr
    body: Block
    kind: LoopKind
    total: Total | None = None
    unroll: int | None = None  # with none, the compiler chooses


@dataclass(frozen=True)
class Function:
    """Statements that are written once, and called in several places by `CALL`."""

    name: Expr
    parameter: Expr
    body: Block


@dataclass(frozen=True)
class Intrinsic:
    """Calls a function of a header. A `body` is its last argument, as a lambda.

    That is inlined, unless `threads` other than the caller may run it.
    """

    function: Expr
    args: tuple[Expr, ...] = ()
    parameters: tuple[tuple[str, Expr], ...] = ()  # of the lambda, each after its type
    body: Block = ()
    result: Expr | None = None
    threads: bool = False


Statement = (
    Define
    | Allocate
    | Assign
    | Accumulate
    | Store
    | If
    | Fail
    | Return
    | Loop
    | Function
    | Intrinsic
)
Block = tuple[Statement, ...]


def call(receiver: Expr, method: str, *args: Expr) -> Intrinsic:
    return Intrinsic(intrinsic(f"{{0:9}}.{method}", receiver), args)


K = intrinsic("k", kind=Kind.INT)


def unrolled(count: Expr, *body: Statement) -> Loop:
    """Its counter is `K`."""
    return Loop(K, p.ZERO, count, body, LoopKind.UNROLLED)


def blocks_of(statement: Statement) -> tuple[Block, ...]:
    if isinstance(statement, If):
        return statement.body, statement.otherwise
    return (statement.body,) if isinstance(statement, Loop | Function | Intrinsic) else ()


def with_blocks(statement: Statement, change: Callable[[Block], Block]) -> Statement:
    if isinstance(statement, If):
        return replace(
            statement, body=change(statement.body), otherwise=change(statement.otherwise)
        )
    if isinstance(statement, Loop | Function | Intrinsic):
        return replace(statement, body=change(statement.body))
    return statement


def nested(block: Iterable[Statement]) -> Iterator[Statement]:
    """Each statement, before those inside it."""
    for statement in block:
        yield statement
        for inner in blocks_of(statement):
            yield from nested(inner)


def loops_in(block: Iterable[Statement]) -> list[Loop]:
    return [statement for statement in nested(block) if isinstance(statement, Loop)]


def rewritten(block: Block, rule: Callable[[Statement], Iterable[Statement]]) -> Block:
    """Applies `rule` to each statement, after those inside it."""
    inside = (with_blocks(statement, lambda inner: rewritten(inner, rule)) for statement in block)
    return tuple(new for statement in inside for new in rule(statement))


def defined_by(statement: Statement) -> Expr | None:
    """The name that it gives to the statements after it."""
    match statement:
        case Define(name) | Allocate(name) | Function(name) | Loop(total=Total(name, width=None)):
            return name
        case Intrinsic(result=result):
            return result
    return None


def operands_of(statement: Statement) -> tuple[Expr, ...]:
    """The expressions that it evaluates itself, and the places that it writes."""
    match statement:
        case Define(value=value) | If(value) | Return(Expr() as value):
            return (value,)
        case Loop(start=start, stop=stop, total=Total(name, width=Expr() as width)):
            return start, stop, name, width
        case Allocate(start=start, stop=stop) | Loop(start=start, stop=stop):
            return start, stop
        case Assign(target, value) | Accumulate(target, _, value):
            return target, value
        case Store(tensor, position, value):
            return tensor, position, value
        case Fail(values=values):
            return values
        case Intrinsic(function, args):
            return function, *args
    return ()


def nodes_in(block: Iterable[Statement]) -> Iterator[Expr]:
    return walk(*(operand for statement in nested(block) for operand in operands_of(statement)))


def names_read(block: Iterable[Statement]) -> frozenset[str]:
    operands = (operand for statement in nested(block) for operand in operands_of(statement))
    return frozenset().union(*(operand.reads for operand in operands))


def without_unused(block: Block) -> Block:
    """Drops the definitions that nothing reads, such as those that a pass has put in place."""
    kept: list[Statement] = []
    read: set[str] = set()
    for statement in reversed(block):
        if not isinstance(statement, Define) or statement.name.name in read:
            kept.append(with_blocks(statement, without_unused))
            read |= names_read(kept[-1:])
    return tuple(reversed(kept))
