"""Prints a step's function a second time, for a tile of iterations: see cpu/tile_lanes.h.

That form returns false wherever it is not sure, so it needs no messages and may lack a primitive.
"""

from __future__ import annotations

from collections import ChainMap, Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from ..ir import primitives as p
from ..ir.analysis import always_holds, stem
from ..ir.expr import INTEGERS, Expr, Kind, Primitive, node, walk
from ..ir.step import Case, Function, Step, value_key
from .cpp import CppPrinter, identifier, indented

_WHOLE = (*INTEGERS, Kind.BOOL)
_IN_COLUMNS = (*_WHOLE, Kind.DIVIDER)
_TRUE, _FALSE = "lane.of(true)", "lane.of(false)"
_SLOW = (p.DIV, p.MOD, p.SEARCH)  # in scalar code
_MAY_BE_NEGATIVE = (p.SUB, p.CONVERT, p.REINTERPRET, p.LOAD_BITS)
_LARGEST = 150  # nodes; a tile has room for few columns


class _NoTileForm(Exception):
    pass


@dataclass(frozen=True)
class TileCode:
    bodies: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # by function
    reads: frozenset[str] = frozenset()


def tile_code(step: Step, cpp: CppPrinter) -> TileCode:
    """Of each function that its kernel would run on tiles, or of none if that would not pay."""
    functions = {name: step.functions[name] for name in step.sink.tiled if name in step.functions}
    if not functions or not _is_worth_it(step, step.functions["compute"]):
        return TileCode()
    writers = {name: _Writer(step, function, cpp) for name, function in functions.items()}
    bodies = {name: writer.body() for name, writer in writers.items()}
    if not all(writer.answers for writer in writers.values()):
        return TileCode()
    return TileCode(bodies, frozenset().union(*(writer.reads for writer in writers.values())))


def _is_worth_it(step: Step, compute: Function) -> bool:
    """A scalar loop that only loads, adds and stores is as fast as the memory."""
    nodes, values = list(walk(*compute.exprs)), compute.cases[0].values.values()
    if len(nodes) > _LARGEST or any(value.kind not in _WHOLE for value in values):
        return False
    return not values or any(e.op in _SLOW for e in nodes)


class _Writer:
    def __init__(self, step: Step, function: Function, cpp: CppPrinter) -> None:
        self.step, self.function, self.cpp = step, function, cpp
        *outer, last = (var for var in function.params if var is not step.group)
        self.varying = {var.name for var in (*outer, last)}
        self.leaves = {var.name: "lane.segments()" for var in outer} | {last.name: "lane.counter()"}
        self.position = step.sink.positioned and p.measure(p.POSITION, last, last.start)
        self.known = ChainMap[Expr, str]()
        self.lines: list[str] = []
        self.names = Counter[str]()
        self.reads: set[str] = set()
        self.answers = 0

    def body(self) -> tuple[str, ...]:
        for case in self.function.cases:
            self.case(case, case.when)
        return (*self.lines, *["return false;"] * bool(self.function.cases[-1].when))

    @contextmanager
    def where(self, test: Expr, holds: bool = True) -> Iterator[None]:
        """A block that runs if the test has that outcome in any iteration."""
        known = {}
        if self.is_uniform(test):
            condition = self.handle(test if holds else p.negation(test))
            known[test] = _TRUE if holds else _FALSE
        else:
            condition = ("{}.high" if holds else "!{}.low").format(self.column(test))
        outer, self.lines, self.known = self.lines, [], self.known.new_child(known)
        try:
            yield
        finally:
            outer += (f"if ({condition}) {{", *indented(self.lines), "}") * bool(self.lines)
            self.lines, self.known = outer, self.known.parents

    def case(self, case: Case, when: tuple[Expr, ...]) -> None:
        """All iterations of a tile must take the same case."""
        before = len(self.lines)
        try:
            if when:
                with self.where(when[0]):
                    self.require(when[0])
                    self.case(case, when[1:])
            else:
                self.answer(case)
        except _NoTileForm:
            self.lines[before:] = ["return false;"]
            self.known.clear()

    def answer(self, case: Case) -> None:
        for check in case.checks:
            self.check(check)
        optional = {value_key(t): t for t in self.step.writes if t.optional}
        for key, value in case.values.items():
            if key in optional:
                value = p.choice(p.test(p.GIVEN, optional[key].ref), value, p.const(0))
            self.lines.append(f"result.{identifier(key)} = lane.data({self.column(value)});")
        self.lines.append("return lane.passed();")
        self.answers += 1

    def check(self, expr: Expr) -> None:
        """Evaluates it for the guards alone."""
        if not expr.can_fail or expr in self.known:
            return
        if expr.op is p.GUARD:
            self.require(expr.args[1])
            self.check(expr.args[0])
        elif expr.op.lazy and not (expr.op is p.AND and always_holds(expr.args[0])):
            self.check(expr.args[0])
            for arm, holds in zip(_arms(expr), (True, False), strict=True):
                with self.where(expr.args[0], holds):
                    self.check(arm)
        elif expr.op.binds:
            raise _NoTileForm
        else:
            for operand in expr.operands:
                self.check(operand)

    def require(self, condition: Expr) -> None:
        if self.known.get(condition) == _TRUE:
            return
        if self.is_uniform(condition):
            self.lines.append(f"if ({self.handle(p.negation(condition))}) return false;")
        elif (test := self.column(condition)) != _TRUE:
            self.lines.append(f"if (!{test}.low) return false;")
        self.known[condition] = _TRUE

    def is_uniform(self, expr: Expr) -> bool:
        """Whether scalar code can evaluate it once, whatever the tile's iterations do."""
        if expr.anchored or expr.has_loop or not expr.reads.isdisjoint(self.varying):
            return False
        return not any(e.op in p.READS for e in walk(expr))

    def handle(self, expr: Expr) -> str:
        if not self.is_uniform(expr):
            raise _NoTileForm
        self.reads |= expr.reads
        return self.cpp(expr) + ".table" * (expr.kind is Kind.SEARCHER)

    def column(self, expr: Expr) -> str:
        if expr not in self.known:
            self.known[expr] = self.lower(expr)
        return self.known[expr]

    def named(self, expr: Expr, code: str, kind: str = "const auto") -> str:
        name = f"{stem(expr).rstrip('_')}_{expr.op}"
        self.names[name] += 1
        name += f"_lanes{self.names[name]}_"
        self.lines.append(f"{kind} {name} = {code};")
        return name

    def lower(self, expr: Expr) -> str:
        if expr.kind not in _IN_COLUMNS:
            raise _NoTileForm
        if self.is_uniform(expr):
            return f"lane.of({self.handle(expr)})"
        if expr.op is p.GUARD:
            self.require(expr.args[1])
        if expr.op.transparent:
            return self.column(expr.args[0])
        if expr is self.position:
            return "lane.positions()"
        if expr.op.variable:
            return self.leaves[expr.name]
        if special := _SPECIAL.get(expr.op):
            return special(self, expr)
        if not expr.op.tile:
            raise _NoTileForm
        operands = [
            self.column(e) if e.kind in _IN_COLUMNS else self.handle(e) for e in expr.operands
        ]
        if expr.op is p.NOT and operands == [_FALSE]:
            return _TRUE
        code = expr.op.tile.format(*operands)
        if expr.kind is Kind.UINT and expr.op in _MAY_BE_NEGATIVE:
            code = f"lane.natural({code})"
        return code if code in operands else self.named(expr, code)

    def choice(self, expr: Expr, test: Expr, *arms: Callable[[], str]) -> str:
        """An arm is evaluated, for all iterations, if any takes it."""
        if (tested := self.column(test)) in (_TRUE, _FALSE):
            return arms[tested == _FALSE]()
        names = [self.named(expr, "lane.of(0)", "auto") for _ in arms[self.is_uniform(test) :]]
        for name, arm, holds in zip((names[0], names[-1]), arms, (True, False), strict=True):
            with self.where(test, holds):
                if (value := arm()) != "lane.of(0)":
                    self.lines.append(f"{name} = {value};")
        if len(names) == 1:
            return names[0]
        return self.named(expr, f"lane.choose({tested}, {', '.join(names)})")

    def conditional(self, expr: Expr) -> str:
        return self.choice(expr, expr.args[0], *(partial(self.column, arm) for arm in _arms(expr)))

    def fits(self, expr: Expr) -> str:
        """If it does not, the tile does not pass."""
        tensor, value = expr.args
        with self.where(p.test(p.GIVEN, tensor)):
            column = self.column(value)
            self.lines.append(f"lane.require_fit({self.handle(tensor)}, {column});")
        return _TRUE

    def remainder(self, expr: Expr) -> str:
        operands = (*expr.args, node(p.DIV, expr.kind, *expr.args))
        return self.named(expr, f"lane.mod({', '.join(map(self.column, operands))})")

    def wrapping(self, expr: Expr) -> str:
        """A result that fits a lane has not wrapped."""
        exact = self.column(node(expr.value, expr.args[0].kind, *expr.args))
        return exact if expr.op is p.WRAPPING else _FALSE


def _arms(choice: Expr) -> tuple[Expr, ...]:
    rest = choice.args[1:]
    return {p.AND: (*rest, p.FALSE), p.OR: (p.TRUE, *rest)}.get(choice.op, rest)


_SPECIAL: Mapping[Primitive, Callable[[_Writer, Expr], str]] = {
    **dict.fromkeys((p.IF, p.AND, p.OR), _Writer.conditional),
    **dict.fromkeys((p.WRAPPING, p.OVERFLOWS), _Writer.wrapping),
    p.FITS: _Writer.fits,
    p.MOD: _Writer.remainder,
}
