"""Writes a step's function a second time, for a tile of iterations: see cpu/integer_tile.h.

A tile computes one operation at a time for all its iterations, and knows the range of each result.
This form returns false wherever it is not sure, and the ordinary one then takes the tile. So it
needs no messages, and may lack a primitive.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from ..ir import primitives as p
from ..ir.analysis import always_holds
from ..ir.expr import INTEGERS, Expr, Kind, Primitive, node
from ..ir.step import Case, Function, Step, value_key
from .lower import Lowering, Out
from .names import Labels, Names
from .scope import Scope
from .statements import Assign, Block, Define, If, Return, call, field, intrinsic, local
from .targets import NUMBERS

_WHOLE = (*INTEGERS, Kind.BOOL)
_IN_COLUMNS = (*_WHOLE, Kind.DIVIDER)
_SLOW = (p.DIV, p.MOD, p.SEARCH)  # in scalar code
_MAY_BE_NEGATIVE = (p.SUB, p.CONVERT, p.REINTERPRET, p.LOAD_BITS)
_LARGEST = 150  # nodes; a tile has room for few columns
_GIVE_UP = Return(p.FALSE)


def _same_in_all(value: Expr) -> Expr:
    return intrinsic("tile.of({0})", value)


_TRUE, _FALSE, _ZERO = map(_same_in_all, (p.TRUE, p.FALSE, p.ZERO))


class _NoTileForm(Exception):
    pass


def tile_functions(step: Step, scope: Scope, names: Names, labels: Labels) -> dict[str, Block]:
    """Each function that its kernel would run on tiles, or none if that would not pay."""
    functions = {name: step.functions[name] for name in step.sink.tiled if name in step.functions}
    if not functions or not _is_worth_it(step.functions["compute"], scope):
        return {}
    writers = {
        name: _Writer(step, function, Lowering(NUMBERS, names.copy(), labels), scope.inner())
        for name, function in functions.items()
    }
    bodies = {name: writer.body() for name, writer in writers.items()}
    return bodies if all(writer.answers for writer in writers.values()) else {}


def _is_worth_it(compute: Function, scope: Scope) -> bool:
    """A scalar loop that only loads, adds and stores is as fast as the memory."""
    nodes = {part for expr in compute.exprs for part in scope.remaining(expr)}
    values = compute.cases[0].values.values()
    if len(nodes) > _LARGEST or any(value.kind not in _WHOLE for value in values):
        return False
    return not values or any(e.op in _SLOW for e in nodes)


class _Writer:
    def __init__(self, step: Step, function: Function, lowering: Lowering, scope: Scope) -> None:
        self.step, self.function, self.lowering, self.scope = step, function, lowering, scope
        *outer, last = (var for var in function.params if var is not step.group)
        self.leaves = {var.name: intrinsic("tile.segments()") for var in outer}
        self.leaves[last.name] = intrinsic("tile.counter()")
        self.position = step.sink.positioned and p.measure(p.POSITION, last, last.start)
        self.known = ChainMap[Expr, Expr]()
        self.out = Out()
        self.answers = 0

    def body(self) -> Block:
        cases = self.function.cases
        for at, case in enumerate(cases):
            self.case(case, case.when, cases[at + 1 :])
        return (*self.out, _GIVE_UP) if cases[-1].when else tuple(self.out)

    @contextmanager
    def where(self, test: Expr, holds: bool = True) -> Iterator[None]:
        """A block that runs if the test has that outcome in any iteration."""
        known = {}
        if self.is_uniform(test):
            condition = self.uniform(test) if holds else p.negation(self.uniform(test))
            known[test] = _TRUE if holds else _FALSE
        else:
            condition = _in_any(self.column(test), holds)
        outer, self.out, self.known = self.out, [], self.known.new_child(known)
        try:
            yield
        finally:
            if self.out:
                outer.append(If(condition, tuple(self.out)))
            self.out, self.known = outer, self.known.parents

    @contextmanager
    def or_give_up(self) -> Iterator[None]:
        before = len(self.out)
        try:
            yield
        except _NoTileForm:
            self.out[before:] = [_GIVE_UP]
            self.known.clear()

    def case(self, case: Case, when: tuple[Expr, ...], later: tuple[Case, ...]) -> None:
        """`when` has those of its conditions that are not yet known to hold in all iterations."""
        with self.or_give_up():
            if not when:
                return self.answer(case)
            with self.where(when[0]):
                if not self.is_uniform(when[0]):
                    with self.where(when[0], holds=False), self.or_give_up():
                        self.answer(_as_one_case((replace(case, when=when), *later)))
                    self.known[when[0]] = _TRUE
                self.case(case, when[1:], later)

    def answer(self, case: Case) -> None:
        for check in case.checks:
            self.check(check)
        optional = {value_key(t): t for t in self.step.writes if t.optional}
        for key, value in case.values.items():
            if key in optional:
                value = p.choice(p.test(p.GIVEN, optional[key].ref), value, p.const(0))
            data = intrinsic("tile.data({0})", self.column(value))
            self.out.append(Assign(field(key), data))
        self.out.append(Return(intrinsic("tile.passed()")))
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
        if self.known.get(condition) is _TRUE:
            return
        if self.is_uniform(condition):
            self.out.append(If(p.negation(self.uniform(condition)), (_GIVE_UP,)))
        elif (test := self.column(condition)) is not _TRUE:
            self.out.append(If(_in_any(test, False), (_GIVE_UP,)))
        self.known[condition] = _TRUE

    def is_uniform(self, expr: Expr) -> bool:
        """Whether scalar code can evaluate it once, whatever the tile's iterations do."""
        if expr.anchored or expr.has_loop or not expr.reads.isdisjoint(self.leaves):
            return False
        return not any(e.op in p.READS for e in self.scope.remaining(expr))

    def uniform(self, expr: Expr) -> Expr:
        if not self.is_uniform(expr):
            raise _NoTileForm
        value = self.lowering.value(expr, self.scope, None)
        return intrinsic("{0}.table", value) if expr.kind is Kind.SEARCHER else value

    def column(self, expr: Expr) -> Expr:
        if expr not in self.known:
            self.known[expr] = self.lower(expr)
        return self.known[expr]

    def named(self, expr: Expr, value: Expr, mutable: bool = False) -> Expr:
        stem = self.lowering.labels.description(expr)
        name = local(self.lowering.names.fresh(stem), Kind.OPAQUE)
        self.out.append(Define(name, value, mutable))
        return name

    def lower(self, expr: Expr) -> Expr:
        if expr.kind not in _IN_COLUMNS:
            raise _NoTileForm
        if self.is_uniform(expr):
            return _same_in_all(self.uniform(expr))
        if expr.op is p.GUARD:
            self.require(expr.args[1])
        if expr.op.transparent:
            return self.column(expr.args[0])
        if expr is self.position:
            return intrinsic("tile.positions()")
        if expr.op.variable:
            return self.leaves[expr.name]
        if special := _SPECIAL.get(expr.op):
            return special(self, expr)
        if not expr.op.tile:
            raise _NoTileForm
        operands = [
            self.column(e) if e.kind in _IN_COLUMNS else self.uniform(e)
            for e in self.scope.operands(expr)
        ]
        if expr.op is p.NOT and operands == [_FALSE]:
            return _TRUE
        value = operands[0] if expr.op.tile == "{0}" else intrinsic(expr.op.tile, *operands)
        if expr.kind is Kind.UINT and expr.op in _MAY_BE_NEGATIVE:
            value = intrinsic("tile.natural({0})", value)
        return value if value in operands else self.named(expr, value)

    def choice(self, expr: Expr, test: Expr, *arms: Callable[[], Expr]) -> Expr:
        """An arm is evaluated, for all iterations, if any takes it."""
        if (tested := self.column(test)) in (_TRUE, _FALSE):
            return arms[0]() if tested is _TRUE else arms[1]()
        # With a uniform test only one arm runs, so both can assign one name.
        count = 1 if self.is_uniform(test) else 2
        names = [self.named(expr, _ZERO, mutable=True) for _ in range(count)]
        for name, arm, holds in zip((names[0], names[-1]), arms, (True, False), strict=True):
            with self.where(test, holds):
                if (value := arm()) is not _ZERO:
                    self.out.append(Assign(name, value))
        if len(names) == 1:
            return names[0]
        return self.named(expr, intrinsic("tile.choose({0}, {1}, {2})", tested, *names))

    def conditional(self, expr: Expr) -> Expr:
        return self.choice(expr, expr.args[0], *(partial(self.column, arm) for arm in _arms(expr)))

    def fits(self, expr: Expr) -> Expr:
        """If it does not, the tile does not pass."""
        tensor, value = expr.args
        with self.where(p.test(p.GIVEN, tensor)):
            column = self.column(value)
            self.out.append(call(intrinsic("tile"), "require_fit", self.uniform(tensor), column))
        return _TRUE

    def remainder(self, expr: Expr) -> Expr:
        operands = (*self.scope.operands(expr), node(p.DIV, expr.kind, *expr.args))
        return self.named(expr, intrinsic("tile.mod({0}, {1}, {2})", *map(self.column, operands)))

    def wrapping(self, expr: Expr) -> Expr:
        """A result that fits 32 bits has not wrapped."""
        exact = self.column(node(expr.value, expr.args[0].kind, *expr.args))
        return exact if expr.op is p.WRAPPING else _FALSE


def _as_one_case(cases: tuple[Case, ...]) -> Case:
    """For a tile whose iterations take different ones."""
    if cases[-1].when:
        raise _NoTileForm
    chain = Function((), cases)
    return Case((), (chain.checks,), {key: chain.value(key) for key in cases[0].values})


def _in_any(column: Expr, outcome: bool) -> Expr:
    """Whether some iteration has that outcome, by the range of a column of bools."""
    return intrinsic("{0}.high" if outcome else "!{0}.low", column, kind=Kind.BOOL)


def _arms(choice: Expr) -> tuple[Expr, ...]:
    rest = choice.args[1:]
    return {p.AND: (*rest, p.FALSE), p.OR: (p.TRUE, *rest)}.get(choice.op, rest)


_SPECIAL: Mapping[Primitive, Callable[[_Writer, Expr], Expr]] = {
    **dict.fromkeys((p.IF, p.AND, p.OR), _Writer.conditional),
    **dict.fromkeys((p.WRAPPING, p.OVERFLOWS), _Writer.wrapping),
    p.FITS: _Writer.fits,
    p.MOD: _Writer.remainder,
}
