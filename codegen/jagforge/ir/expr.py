"""Expressions: a graph of primitives, in which equal expressions are one object.

Compare them with `is`. What a primitive means is in `primitives.py`; this file knows only the
structure of the graph.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any
from weakref import WeakValueDictionary

INT_MIN, INT_MAX, UINT_MAX = -(1 << 63), (1 << 63) - 1, (1 << 64) - 1

Span = tuple[int, int]
NON_NEGATIVE: Span = (0, INT_MAX)


class Kind(Enum):
    BOOL = "a bool"
    INT = "an integer"
    UINT = "an unsigned integer"
    FLOAT = "a float"
    REAL = "a float computed from rows"  # float32, or float64 if the rows are
    INTS = "a list of integers"
    TENSOR = "a tensor"
    TENSORS = "a list of tensors"
    RANGE = "a range"
    MATRIX = "a matrix"  # only in the front end
    RUNS = "measured runs of rows"
    SUM = "an exact sum of integers"
    DIVIDER = "a prepared divisor"
    SEARCHER = "a prepared search"
    OPAQUE = "a value of a type that only a kernel's header knows"

    __hash__ = object.__hash__  # Enum's is written in Python, and each node's key has a kind

    @property
    def limits(self) -> Span:
        return (0, UINT_MAX) if self is Kind.UINT else (INT_MIN, INT_MAX)


INTEGERS = (Kind.INT, Kind.UINT)
FLOATS = (Kind.FLOAT, Kind.REAL)
NUMBERS = (*INTEGERS, *FLOATS)
SCALARS = (Kind.BOOL, *NUMBERS)


@dataclass(frozen=True)
class Syntax:
    """A format string. `{0}` is an operand, and `{0:9}` one that must bind at least so tightly.

    `{value}` is the node's value, `{T}` its type, and `{A}` the type of its first operand.
    """

    text: str
    precedence: int = 9


Form = Syntax | Callable[["Expr"], Syntax]
Bound = tuple["Expr", int]  # an expression plus a constant


@dataclass(frozen=True, eq=False, repr=False)
class Primitive:
    """One operation, with all that any stage needs to know of it."""

    name: str
    # `value` computes it on Python numbers. If that function depends on the node, such as on its
    # kind, `meaning` makes it from the node instead.
    value: Callable[..., Any] | None = None
    meaning: Callable[[Expr], Callable[..., Any]] | None = None
    cpp: Form | None = None
    vector: Syntax | None = None  # its C++ on the CPU's vectors; with none, `cpp` serves each lane
    tile: str = ""  # its C++ on the integers of a tile; with none, a step that has it stays scalar
    python: Form | None = None  # for fake functions; None if only a step can have it
    span: Callable[[Expr], Span] | None = None  # of an integer, or of a list's integers
    ceilings: Callable[[Expr], Iterable[Bound]] | None = None  # what its value is at most
    # `derivative` gives the gradients of the operands, from the node and its own gradient. `chosen`
    # gives the condition under which each operand gets one at all, as for the arms of an `if`.
    derivative: Callable[[Expr, Expr], tuple[Expr | None, ...]] | None = None
    chosen: Callable[[Expr], tuple[Expr | None, ...]] | None = None
    evaluated: int | None = None  # how many arguments are operands; the rest only state facts
    binds: int = 0  # how many of its last arguments are the variables of a loop of its own
    variable: bool = False  # its value is looked up by its name
    along_row: bool = False  # it is the variable that runs along a row
    reorders: bool = False  # a kernel may combine its terms in any order
    transparent: bool = False  # its value is that of its first argument
    lazy: bool = False  # its first operand decides which others are evaluated
    fails: bool = False
    anchored: bool = False  # safe only where the program has it, so it cannot be speculated
    costly: bool = False  # worth a name if it is needed twice, and worth hoisting by itself

    def __repr__(self) -> str:
        return self.name


class Expr:
    """A node. Make one with `node`. All that is listed here is worked out when it is made.

    args        all its children, with those that only state facts
    operands    the children that are evaluated; of a loop, the ends of its range come first
    low, high   the range of an integer, proven wherever it is evaluated
    reads       the variables that evaluating it needs
    names       those, and the ones in its facts and in the ranges of its loop variables
    can_fail    it has a guard
    anchored    it is safe only where the program has it, so it must not be speculated
    column      the free variable that runs along a row; an expression with one is a row
    inexact     one kernel may round it otherwise than another, or than the interpreter
    """

    __slots__ = (
        *("op", "kind", "args", "value", "stated", "operands", "low", "high", "names", "reads"),
        *("can_fail", "has_loop", "anchored", "depth", "weight", "column", "inexact"),
        *("_plain", "_is_plain", "__weakref__"),
    )

    def __init__(
        self, op: Primitive, kind: Kind, args: tuple[Expr, ...], value: Any, stated: Span | None
    ) -> None:
        self.op, self.kind, self.args, self.value, self.stated = op, kind, args, value, stated
        bound = args[len(args) - op.binds :]
        operands = args[: len(args) - op.binds][: op.evaluated]
        self.operands: tuple[Expr, ...] = (*(end for var in bound for end in var.args), *operands)
        self.names: frozenset[str] = frozenset((value,) if op.variable else ())
        self.reads: frozenset[str] = self.names
        self.can_fail: bool = op.fails
        self.has_loop: bool = bool(bound)
        self.anchored: bool = op.anchored
        self.depth: int = 1
        self.weight: int = 1  # with nothing shared
        self.column: Expr | None = self if op.along_row else None
        self.inexact: bool = kind is Kind.REAL or (op.reorders and kind is Kind.FLOAT)
        hidden = {var.value for var in bound}
        for arg in args:
            self.names |= arg.names
        for arg in self.operands:
            self.reads |= arg.reads
            self.can_fail |= arg.can_fail
            self.has_loop |= arg.has_loop
            self.anchored |= arg.anchored
            self.inexact |= arg.inexact
            self.depth = max(self.depth, 1 + arg.depth)
            self.weight += arg.weight
            if arg.column and not self.column and arg.column.value not in hidden:
                self.column = arg.column
        if hidden:
            self.names, self.reads = self.names - hidden, self.reads - hidden
        self._plain: Expr | None = None
        self._is_plain = False  # a reference to itself would keep it from being freed at once
        least, most = kind.limits
        numbered = kind in INTEGERS or kind is Kind.INTS
        low, high = stated or (op.span(self) if op.span and numbered else (least, most))
        self.low: int = min(max(low, least), most)
        self.high: int = max(min(high, most), self.low)

    @property
    def plain(self) -> Expr:
        """The same value without guards, facts or `let` names: for comparing, not for running."""
        if self._is_plain:
            return self
        if self._plain is None:
            if self.op.transparent:
                self._plain = self.args[0].plain
            else:
                args = (arg.plain for arg in self.args)
                plain = node(self.op, self.kind, *args, value=self.value)
                if plain is self:
                    self._is_plain = True
                    return self
                self._plain = plain
        return self._plain

    @property
    def stripped(self) -> Expr:
        """The operation under any guards, facts and `let` names."""
        return self.args[0].stripped if self.op.transparent else self

    @property
    def bound(self) -> tuple[Expr, ...]:
        """The variables of its own loop, if it is a reduction or a fold."""
        return self.args[len(self.args) - self.op.binds :]

    # Of a loop variable or a range:

    @property
    def name(self) -> str:
        return str(self.value)

    @property
    def start(self) -> Expr:
        return self.args[0]

    @property
    def stop(self) -> Expr:
        return self.args[1]

    def with_args(self, args: Iterable[Expr]) -> Expr:
        if (args := tuple(args)) == self.args:
            return self
        return node(self.op, self.kind, *args, value=self.value, stated=self.stated)

    def __repr__(self) -> str:
        if self.op.variable:
            return self.name
        shown = self.operands if self.value is None else (*self.operands, self.value)
        return f"{self.op}({', '.join(map(repr, shown))})"


_interned: WeakValueDictionary[tuple[object, ...], Expr] = WeakValueDictionary()


def node(
    op: Primitive, kind: Kind, *args: Expr, value: object = None, stated: Span | None = None
) -> Expr:
    """`stated` is the range of a leaf, or of a load: what its declaration says."""
    key = (op, kind, args, repr(value) if isinstance(value, float) else value, stated)
    return _interned.get(key) or _interned.setdefault(key, Expr(op, kind, args, value, stated))


def _walk(roots: Iterable[Expr], below: Callable[[Expr], tuple[Expr, ...]]) -> Iterator[Expr]:
    seen: set[Expr] = set()
    pending = [(root, False) for root in reversed(list(roots))]
    while pending:
        expr, finished = pending.pop()
        if finished:
            yield expr
        elif expr not in seen:
            seen.add(expr)
            pending.append((expr, True))
            for arg in reversed(below(expr)):
                if arg not in seen:
                    pending.append((arg, False))


def walk(*roots: Expr) -> Iterator[Expr]:
    """Each distinct node that is evaluated, once, and after its operands."""
    return _walk(roots, lambda expr: expr.operands)


def walk_with_facts(*roots: Expr) -> Iterator[Expr]:
    return _walk(roots, lambda expr: expr.args)


def walk_while(holds: Callable[[Expr], bool], *roots: Expr) -> Iterator[Expr]:
    """As `walk`, but it leaves out each node that fails the test, and does not look below it."""
    return filter(holds, _walk(roots, lambda expr: expr.operands if holds(expr) else ()))


Rule = Callable[[Expr], Expr]


def rewriter(rule: Rule) -> Rule:
    """Applies `rule` to every node, facts too, from the leaves up. It remembers its results."""
    done: dict[Expr, Expr] = {}

    def apply(root: Expr) -> Expr:
        if root in done:
            return done[root]
        for expr in _walk([root], lambda expr: () if expr in done else expr.args):
            if expr not in done:
                done[expr] = rule(expr.with_args([done[arg] for arg in expr.args]))
        return done[root]

    return apply


def rewrite(root: Expr, rule: Rule) -> Expr:
    return rewriter(rule)(root)


def substituter(values: Mapping[str, Expr]) -> Rule:
    """Replaces free variables. The caller sees to it that no inner loop captures a new one."""
    done: dict[Expr, Expr] = {}

    def touched(expr: Expr) -> bool:
        return not expr.names.isdisjoint(values)

    def shadows(expr: Expr) -> set[str]:
        return {var.name for var in expr.bound} & set(values)

    def below(expr: Expr) -> tuple[Expr, ...]:
        replaced = expr.op.variable and expr.value in values
        return expr.args if touched(expr) and not (replaced or shadows(expr)) else ()

    def apply(root: Expr) -> Expr:
        for expr in _walk([root], lambda expr: () if expr in done else below(expr)):
            if expr in done:
                continue
            if not touched(expr):
                done[expr] = expr
            elif expr.op.variable and expr.value in values:
                done[expr] = values[expr.value]
            elif hidden := shadows(expr):
                inner = substituter({k: v for k, v in values.items() if k not in hidden})
                done[expr] = expr.with_args(map(inner, expr.args))
            else:
                done[expr] = expr.with_args(done[arg] for arg in expr.args)
        return done[root]

    return apply


def substitute(root: Expr, values: Mapping[str, Expr]) -> Expr:
    return substituter(values)(root)
