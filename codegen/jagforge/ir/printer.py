"""Prints the graph for people, in the notation of the op language."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from enum import Enum

from . import primitives as p
from . import slices
from .expr import Expr, Syntax, walk
from .graph import Allocate, Bind, Check, CheckDType, Op, Split, Statement, Total
from .sinks import Nests, Recurrence, Store
from .step import Function, Move, Step
from .syntax import Printed, Printer, atom
from .tensor import Tensor
from .traverse import exprs_in

_AS_IN_PYTHON = (*p.COMPARISONS, p.NOT, p.AND, p.OR, p.IF)
_ARITHMETIC = (p.ADD, p.SUB, p.MUL, p.DIV, p.MOD, p.ITEM, p.ENTRY)


def _range(printer: Printer, var: Expr) -> str:
    if var.start is p.ZERO:
        return f"{var.name} in {printer(var.stop)}"
    stop = printer(var.stop)  # first, as that decides the order of the `let` lines
    return f"{var.name} in range({printer(var.start)}, {stop})"


class _Notation(Printer):
    """A value that the YAML has named is shown by that name, and defined once, in `lets`."""

    def __init__(self) -> None:
        self.lets: dict[Expr, str] = {}
        self.shown: set[Expr] = set()
        self.pending: list[str] = []
        self.loops: tuple[Expr, ...] = ()  # of a recurrence

    def printed(self, expr: Expr) -> Printed:
        op, args = expr.op, expr.args
        if op is p.LET or (expr.weight > 12 and op is p.REDUCE and expr not in self.shown):
            return atom(self._named(expr))
        if op.variable or op is p.CONST:
            return atom(str(expr.value))
        if op is p.CONVERT or (op.transparent and op not in (p.DETACH, p.APPROXIMATE)):
            return self.printed(args[0])
        if op is p.LOAD:
            tensor, indices = self(args[0]), self.indices(args[1])
            return atom(f"{tensor}[{indices}]" if indices else tensor)
        if op is p.REDUCE:
            loop = "" if args[1].op is p.COLUMN else f" for {_range(self, args[1])}"
            return atom(f"{expr.value}({self(args[0])}{loop})")
        if op in (*_AS_IN_PYTHON, *_ARITHMETIC, p.SELECT, p.QUOTIENT, p.NEGATE):
            form = op.cpp if op is p.QUOTIENT else (p.IF if op is p.SELECT else op).python
            assert isinstance(form, Syntax)
            return self.formatted(form, expr)
        if op is p.STATE:
            entry = [arg for arg in args[-1:] if arg.op is p.INDEX and arg not in self.loops]
            return atom(f"{expr.value}[{self(entry[0])}]" if entry else expr.value)
        if op is p.SILU:
            return atom(f"silu({self(args[0])})")
        detail = f"_{expr.value}" if op in (p.OVERFLOWS, p.WRAPPING) else ""
        return atom(f"{op}{detail}({', '.join(map(self, expr.operands))})")

    def indices(self, place: Expr) -> str:
        if place.op is slices.SLICE:
            start, column = self(place.args[0]), place.args[1]
            return f"{start} : {start} + {self(column.stop)}"
        if place.op is slices.IN_PART:
            part, row, column = slices.indices_in_part(place)
            is_single = not column.column and column is not p.ZERO
            return f"{self(part)}][{self(row)}" + (f", {self(column)}" if is_single else "")
        *leading, last = (":" if at.op is p.COLUMN else self(at) for at in p.indices_of(place))
        return ", ".join(leading if last == ":" else [*leading, last])

    def _named(self, expr: Expr) -> str:
        if expr not in self.lets:
            self.shown.add(expr)
            stem = expr.name if expr.op is p.LET else str(expr.value)
            value = self(expr.args[0] if expr.op is p.LET else expr)
            self.shown.remove(expr)
            taken = sum(re.sub(r"'+$", "", name) == stem for name in self.lets.values())
            self.lets[expr] = stem + "'" * taken
            self.pending.append(f"let {self.lets[expr]} = {value}")
        return self.lets[expr]

    def line(self, text: str) -> Iterator[str]:
        yield from self.pending
        self.pending = []
        yield text


def shown(expr: Expr) -> str:
    return _Notation()(expr.plain)


def type_of(tensor: Tensor) -> str:
    dtype = f"like {tensor.like.name} " if tensor.like else tensor.dtypes[0].name
    sizes = [*map(shown, tensor.shape), *(["..."] if tensor.trailing else [])]
    each = f" for each {_range(_Notation(), tensor.each)}" if tensor.each else ""
    return f"{'wide, ' if tensor.wide else ''}{dtype}[{', '.join(sizes)}]{each}{_if(tensor.when)}"


def _if(condition: Expr) -> str:
    return "" if condition is p.TRUE else f" if {shown(condition)}"


def messages(*exprs: Expr) -> list[str]:
    found = (re.sub(r"\{\d\}", "_", e.value) for e in walk(*exprs) if e.op is p.GUARD)
    return list(dict.fromkeys(found))


def _function(name: str, function: Function, notation: _Notation) -> Iterator[str]:
    if not any(case.values for case in function.cases):
        return
    for case in function.cases:
        lines = [
            line
            for key, value in case.values.items()
            for line in notation.line(f"{key.removesuffix('_value_')} = {notation(value)}")
        ]
        if len(function.cases) > 1 or name != "compute":
            test = f" if {notation(p.both(*case.when))}" if case.when else ""
            lines = [*notation.line(f"{name}{test}:"), *(f"  {line}" for line in lines)]
        yield from lines


def _operand(value: object, notation: _Notation) -> str:
    if isinstance(value, Enum):
        return str(value.value)
    if isinstance(value, Move):
        return f"{value.target.name} from {value.source.name}"
    if isinstance(value, tuple):
        return ", ".join(_operand(item, notation) for item in value)
    if isinstance(value, Expr):
        return notation(value)
    if is_dataclass(value) and not hasattr(value, "name"):
        return f"({_operand(vars(value), notation)})"
    if isinstance(value, dict):
        return ", ".join(f"{key}: {_operand(item, notation)}" for key, item in value.items())
    return str(getattr(value, "name", value))


def _store(store: Store, step: Step, notation: _Notation) -> str:
    place = f"{store.target.name}[{notation.indices(store.place)}]"
    own = (var for var in store.levels if var not in (*step.levels, *notation.loops))
    inner = "".join(f" for {_range(notation, var)}" for var in own)
    test = "" if store.condition is p.TRUE else f" if {notation(store.condition)}"
    return f"{place} {'+=' if store.adds else '='} {notation(store.value)}{inner}{test}"


def _step(step: Step, checks: bool) -> Iterator[str]:
    notation, sink = _Notation(), step.sink
    notation.loops = sink.over if isinstance(sink, Recurrence) else ()
    loops = "".join(f", for {_range(notation, level)}" for level in notation.loops or step.levels)
    loops += " in reverse" if isinstance(sink, Recurrence) and sink.reverse else ""
    yield f"{sink.schedule}{loops}{_if(step.when)}:  # line {step.location.line}, {step.title}"
    lines = []
    if "validate" in step.functions:
        lines += ["also runs the checks above that ride"]
    if "margins" in step.functions:
        lines += ["on CUDA, also runs the clear above"]
    for name, function in step.functions.items():
        lines += _function(name, function, notation)
    assert is_dataclass(sink)
    if isinstance(sink, Nests):
        for state in sink.states if isinstance(sink, Recurrence) else ():
            lines += notation.line(f"first {state.name} = {notation(state.first)}")
            lines += notation.line(f"next {state.name} = {notation(state.next)}")
        for store in sink.stores:
            last = "last " if notation.loops and store.levels != notation.loops else ""
            lines += notation.line(last + _store(store, step, notation))
    else:
        for field in fields(sink):
            if (value := getattr(sink, field.name)) not in (None, (), field.default):
                lines += notation.line(f"{field.name}: {_operand(value, notation)}")
    if checks:
        lines += (f"fails with: {message}" for message in messages(*exprs_in(step)))
    yield from (f"  {line}" for line in lines)


def _statement(statement: Statement, checks: bool) -> Iterator[str]:
    match statement:
        case CheckDType(tensor) if checks:
            yield f"check the dtype of {tensor.name}"
        case Check(value) if checks:
            yield from (f"fail with: {message}" for message in messages(value))
        case Bind(name, value, each):
            yield f"{name} = {shown(value)}" + (f" for {_range(_Notation(), each)}" if each else "")
        case Total(name, source, given, is_given):
            waited = f"wait for the total of {shown(source)}"
            either = f"{shown(given)}{_if(is_given)}, else {waited}"
            yield f"{name} = " + {p.TRUE: shown(given), p.FALSE: waited}.get(is_given, either)
        case Allocate(Tensor(overwrites=Tensor() as old) as tensor):
            yield f"{tensor.name} takes the place of {old.name}"
        case Allocate(tensor):
            yield f"allocate the {tensor.role.value} {tensor.name}: {type_of(tensor)}"
        case Split(tensor):
            yield f"split {tensor.name} into its parts"
        case Step():
            yield from _step(statement, checks)


def program(op: Op, *, checks: bool = False) -> list[str]:
    return [line for statement in op.program for line in _statement(statement, checks)]
