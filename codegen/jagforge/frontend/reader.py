"""Parses and types the expression language, a subset of Python that is never run by `eval`."""

from __future__ import annotations

import ast
import inspect
import math
import re
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce

from ..diagnostics import AlreadyReported, Mistake, suggestion
from ..ir import access
from ..ir import arithmetic as ar
from ..ir import expr as ex
from ..ir import primitives as p
from ..ir.access import View
from ..ir.algebra import same
from ..ir.analysis import select
from ..ir.expr import SCALARS, Expr, Kind, Primitive
from ..ir.printer import shown
from ..ir.simplify import simplified
from ..ir.tensor import Contents
from ..nodes import Node, Scalar
from . import fields, hints, matrices, slices
from .scope import Draft, Macro, Scope

MAX_LENGTH = 2000
MAX_NESTING = 80
MAX_EXPANSION = 5000  # operations in one expression, with its `let`s written out
MAX_GRAPH_DEPTH = 120
MAX_INTEGERS = 8  # that a random number depends on

_MOST_MULTIPLIED = 8  # a power up to this is a product

EXACT: dict[type, Primitive] = {ast.Add: p.ADD, ast.Sub: p.SUB, ast.Mult: p.MUL}
_DIVISIONS: dict[type, Primitive] = {ast.FloorDiv: p.DIV, ast.Mod: p.MOD}
_BITWISE: dict[type, Primitive] = {
    ast.BitAnd: p.BIT_AND,
    ast.BitOr: p.BIT_OR,
    ast.BitXor: p.BIT_XOR,
    ast.RShift: p.SHIFT_RIGHT,
    ast.LShift: p.SHIFT_LEFT,
}
_COMPARISONS: dict[type, Primitive] = {
    ast.Lt: p.LT,
    ast.LtE: p.LE,
    ast.Gt: p.GT,
    ast.GtE: p.GE,
    ast.Eq: p.EQ,
    ast.NotEq: p.NE,
}


class Source:
    """The syntax tree of a scalar, with a way back to positions in the file."""

    def __init__(self, node: Node) -> None:
        self.scalar = fields.scalar(node, "an expression")
        text = self.scalar.text
        if len(text) > MAX_LENGTH:
            raise Mistake(node.location, f"an expression may have {MAX_LENGTH} characters at most")
        if bad := re.search(r"[^ -~\n\t]|[#;\\]", text):
            at = self.scalar.locate(bad.start(), 1)
            raise Mistake(at, f"{bad[0]!r} cannot be part of an expression")
        self._indent = len(text) - len(text.lstrip())
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                self.tree = ast.parse(text.strip().replace("\n", " "), mode="eval").body
        except SyntaxError as error:
            offset = min(self._indent + (error.offset or len(text)) - 1, len(text) - 1)
            at = self.scalar.locate(max(offset, 0), 1)
            hint = "inside {...} or [...], put quotes around text that has ','"
            unclosed = "never closed" in error.msg and not self.scalar.quoted
            problem = f"invalid expression: {error.msg}"
            raise Mistake(at, problem, hint if unclosed else "") from None
        except (RecursionError, MemoryError):
            raise Mistake(node.location, "the expression is nested too deeply") from None

    def part(self, tree: ast.expr | ast.keyword) -> Scalar:
        end = tree.end_col_offset or tree.col_offset
        return self.scalar.part(self._indent + tree.col_offset, self._indent + end)

    def mistake(self, tree: ast.expr | ast.keyword, text: str, hint: str = "") -> Mistake:
        return Mistake(self.part(tree).location, text, hint)


@dataclass
class Reader:
    """Has a method `read_<type>` for each type of Python's syntax tree that the language has."""

    scope: Scope
    source: Source
    functions: Mapping[str, Callable[..., Expr]]
    spent: list[int] = field(default_factory=lambda: [0])  # shared by a whole expression
    nesting: int = 0

    @property
    def op(self) -> Draft:
        return self.scope.op

    def under(self, scope: Scope, source: Source | None = None) -> Reader:
        return Reader(scope, source or self.source, self.functions, self.spent, self.nesting + 1)

    def text(self, tree: ast.expr) -> str:
        return " ".join(self.source.part(tree).text.split())

    def read(self, tree: ast.expr, *kinds: Kind) -> Expr:
        self.spent[0] += 1
        if self.nesting > MAX_NESTING or self.spent[0] > MAX_EXPANSION:
            raise self.source.mistake(tree, "the expression is too large", "split the step")
        rule = getattr(self.under(self.scope), f"read_{type(tree).__name__}", None)
        if rule is None:
            raise self.unsupported(tree)
        value: Expr = rule(tree)
        if value.kind is Kind.TENSOR and Kind.REAL in kinds and self.scope.has_rows:
            value = self.element(tree, tree, value, [])
        if _is_too_large(value):
            raise self.source.mistake(tree, "the expression is too large", "split the step")
        if len(columns := sorted(value.reads & self.op.columns.keys())) > 1:
            a, b = (shown(self.op.columns[name].stop) for name in columns[:2])
            raise self.source.mistake(tree, f"this mixes rows of width {a} with rows of width {b}")
        if kinds and value.kind not in kinds:
            wanted = "a number" if set(kinds) >= set(ex.NUMBERS) else kinds[0].value
            wanted = "a number or a bool" if kinds == SCALARS else wanted
            found = f"'{self.text(tree)}' is {_described(value)}"
            hint = hints.FOR_A_MATRIX if value.kind is Kind.MATRIX else ""
            raise self.source.mistake(tree, f"expected {wanted}, but {found}", hint)
        return value

    def integer(self, tree: ast.expr, text: str) -> Expr:
        """As an int64. If it does not fit, the message names `text`."""
        return ar.convert(self.read(tree, *ex.INTEGERS), Kind.INT, text)

    def require_kernel(self, tree: ast.expr, what: str) -> None:
        if not self.scope.in_kernel:
            raise self.source.mistake(tree, f"{what} needs a step, but this runs on the host")

    def unsupported(self, tree: ast.expr) -> Mistake:
        hint = hints.for_unsupported(tree, self.text, self.functions.__contains__)
        return self.source.mistake(tree, f"'{self.text(tree)}' is not part of the language", hint)

    def read_Constant(self, tree: ast.Constant) -> Expr:
        if not isinstance(tree.value, int | float):
            raise self.unsupported(tree)
        limit = ex.UINT_MAX if isinstance(tree.value, int) else math.nextafter(math.inf, 0)
        if tree.value > limit:
            raise self.source.mistake(tree, "the number does not fit 64 bits")
        return p.const(tree.value)

    def read_Name(self, tree: ast.Name) -> Expr:
        name = tree.id
        if name in ("true", "false") and name not in self.op.broken:
            return p.const(name == "true")
        for local in (self.scope.params, self.scope.loops):
            if name in local:
                return local[name]
        if name in self.scope.macros:
            return self.expand(tree, name, self.scope.macros[name], [])
        if name == "inf" and name not in self.op.declared:
            return p.const(math.inf)
        value = self.symbol(tree)
        if name in self.op.optional and self.scope.given.isdisjoint((name, *value.reads)):
            raise self.source.mistake(tree, f"'{name}' may be absent", f"test given({name}) first")
        return access.unwrapped(value, value) if name in self.op.optional else value

    def symbol(self, tree: ast.Name) -> Expr:
        if tree.id in self.op.broken:
            raise AlreadyReported
        if tree.id in self.op.values:
            self.op.used.add(tree.id)
            return self.op.values[tree.id]
        if tree.id in self.op.declared:
            raise self.source.mistake(tree, f"'{tree.id}' has no value yet")
        known = (*self.op.values, *self.scope.macros, *self.scope.loops, *self.scope.params)
        raise self.source.mistake(tree, f"unknown name '{tree.id}'", suggestion(tree.id, known))

    def expand(self, tree: ast.expr, name: str, macro: Macro, args: list[Expr]) -> Expr:
        self.op.used.add(macro.key)
        if len(args) != len(macro.params):
            raise self.source.mistake(tree, f"'{name}' takes {len(macro.params)} argument(s)")
        if name in self.scope.expanding:
            raise self.source.mistake(tree, f"'{name}' is defined in terms of itself")
        params = dict(zip(macro.params, args, strict=True))
        scope = replace(self.scope, params=params, expanding=(*self.scope.expanding, name))
        source = Source(macro.body)
        value = self.under(scope, source).read(source.tree)
        return p.let(name.replace(".", "_"), value) if value.operands else value

    def read_UnaryOp(self, tree: ast.UnaryOp) -> Expr:
        if isinstance(tree.op, ast.Not):
            return p.negation(self.read(tree.operand, Kind.BOOL))
        if not isinstance(tree.op, ast.USub):
            raise self.unsupported(tree)
        value = self.read(tree.operand, *ex.NUMBERS)
        if value.kind in ex.FLOATS:
            return p.minus(value)
        if value.op is p.CONST and -value.value >= ex.INT_MIN:
            return p.const(-value.value)
        return ar.exact(p.SUB, p.ZERO, value, self.text(tree))

    def read_BinOp(self, tree: ast.BinOp) -> Expr:
        op, text = type(tree.op), self.text(tree)
        if op in _DIVISIONS:
            return ar.divide(_DIVISIONS[op], *self.operands(tree, ex.INTEGERS), text)
        if op in EXACT:
            return ar.exact(EXACT[op], *self.operands(tree, ex.NUMBERS), text)
        if op in _BITWISE:
            a, b = self.read(tree.left, *SCALARS), self.read(tree.right, *SCALARS)
            if wrong := next((v.kind for v in (a, b) if v.kind not in ex.INTEGERS), None):
                hint = hints.for_bits(tree, [a.kind, b.kind].count(Kind.BOOL), self.text)
                problem = f"an operation on bits needs integers, not {wrong.value}"
                raise self.source.mistake(tree, problem, hint)
            self.require_kernel(tree, "an operation on bits")
            bits = ar.bitwise(_BITWISE[op], a, b, text)
            return ar.exact_shift(bits, text) if op is ast.LShift else bits
        if op is ast.Pow:
            return self.power(tree)
        if op is ast.MatMult:
            return self.product(tree)
        if op is not ast.Div:
            raise self.unsupported(tree)
        a, b = self.operands(tree, ex.NUMBERS)
        if a.kind not in ex.FLOATS:
            raise self.source.mistake(tree, "'/' needs a float", "use // or float(...)")
        return p.over(a, b)

    def power(self, tree: ast.BinOp) -> Expr:
        base, exponent = self.read(tree.left, *ex.NUMBERS), self.read(tree.right, *ex.NUMBERS)
        text, whole = self.text(tree), exponent.op is p.CONST and exponent.kind is Kind.INT
        if whole and 1 <= exponent.value <= _MOST_MULTIPLIED:
            return reduce(lambda a, b: ar.exact(p.MUL, a, b, text), [base] * exponent.value)
        if base.kind not in ex.FLOATS and exponent.kind not in ex.FLOATS:
            hint = f"use float(...), '<<', or an exponent from 1 to {_MOST_MULTIPLIED}"
            raise self.source.mistake(tree, "this '**' needs a float", hint)
        self.require_kernel(tree, "'**'")
        return p.apply(p.POW, *ar.unify(base, exponent, text))

    def product(self, tree: ast.BinOp) -> Expr:
        if not self.scope.has_rows:
            raise self.source.mistake(tree, "only 'map' can multiply by a matrix", hints.FOR_NO_MAP)
        left, right = self.row_or_matrix(tree.left), self.row_or_matrix(tree.right)
        if left.column is None:
            hint = hints.for_left_factor(
                tree, left.kind is Kind.MATRIX, bool(right.column), self.text
            )
            problem = (
                f"expected a row before '@', but '{self.text(tree.left)}' is {left.kind.value}"
            )
            raise self.source.mistake(tree.left, problem, hint)
        if right.kind is not Kind.MATRIX:
            hint = hints.for_right_factor(tree, bool(right.column), self.text)
            found = f"'{self.text(tree.right)}' is {_described(right)}"
            raise self.source.mistake(tree.right, f"expected a matrix after '@', but {found}", hint)
        width, (rows, columns) = left.column.stop, matrices.sizes(self.op, right)
        if not same(width, rows):
            hint = hints.for_widths(tree, same(width, columns), self.text)
            found = f"'{self.text(tree.right)}' is [{shown(rows)}, {shown(columns)}]"
            raise self.source.mistake(tree, f"the row has width {shown(width)}, but {found}", hint)
        return matrices.product(self.op, ar.counted(left), right)

    def row_or_matrix(self, tree: ast.expr) -> Expr:
        """Any value, where a bare tensor stands for the row or the matrix that it is."""
        value = self.read(tree)
        if value.kind is not Kind.TENSOR:
            return value
        view = self.readable(tree, value)
        if view.tensor.element_kind is Kind.INT:
            problem = f"'{self.text(tree)}' holds integers"
            raise self.source.mistake(tree, problem, hints.FOR_INTEGERS)
        if len(view.shape) == 2:
            return matrices.matrix(self.op, view, [])
        return self.element(tree, tree, value, []) if len(view.shape) == 1 else value

    def read_Attribute(self, tree: ast.Attribute) -> Expr:
        is_of_next = isinstance(tree.value, ast.Name) and tree.value.id == "next"
        if is_of_next and tree.attr in self.scope.nexts:
            name = f"next.{tree.attr}"
            value = self.expand(tree, name, self.scope.macros[name], [])
            is_float = self.scope.nexts[tree.attr] in ex.FLOATS and value.kind in ex.NUMBERS
            return ar.as_float(value) if is_float else value
        if is_of_next and tree.attr != "T":
            text = f"'{self.text(tree)}' is no state's next value here"
            hint = suggestion(tree.attr, self.scope.nexts) or hints.FOR_NEXT
            raise self.source.mistake(tree, text, hint)
        if tree.attr != "T" or self.text(tree.value) == "grad":
            raise self.unsupported(tree)
        if not self.scope.has_rows:
            raise self.source.mistake(tree, "only 'map' can transpose a matrix", hints.FOR_NO_MAP)
        if (value := self.row_or_matrix(tree.value)).kind is not Kind.MATRIX:
            problem = (
                f"only a matrix has '.T', but '{self.text(tree.value)}' is {_described(value)}"
            )
            raise self.source.mistake(tree, problem, hints.WHAT_A_MATRIX_IS)
        return matrices.transposed(value)

    def operands(self, tree: ast.BinOp, kinds: tuple[Kind, ...]) -> tuple[Expr, Expr]:
        """Beside a number, a bool counts as 0 or 1."""
        a, b = (self.read(side, *kinds, Kind.BOOL) for side in (tree.left, tree.right))
        if a.kind is b.kind is Kind.BOOL:  # Python would give a number, and torch a bool
            hint = "join them with 'and' or 'or', or count them with int(...)"
            raise self.source.mistake(tree, "both operands are bools", hint)
        return ar.unify(ar.counted(a), ar.counted(b), self.text(tree))

    def read_BoolOp(self, tree: ast.BoolOp) -> Expr:
        is_and, scope, operands = isinstance(tree.op, ast.And), self.scope, []
        for value in tree.values:
            operands.append(self.under(scope).read(value, Kind.BOOL))
            scope = scope.assuming(operands[-1], is_and)
        return reduce(_both if is_and else _either, operands)

    def read_Compare(self, tree: ast.Compare) -> Expr:
        left, tests = self.read(tree.left, *SCALARS), []
        for op, other in zip(tree.ops, tree.comparators, strict=True):
            if type(op) not in _COMPARISONS:
                raise self.unsupported(tree)
            right = self.read(other, *_comparable(left))
            tests.append(ar.compare(_COMPARISONS[type(op)], left, right, self.text(tree)))
            left = right
        return reduce(_both, tests)

    def read_IfExp(self, tree: ast.IfExp) -> Expr:
        test = self.read(tree.test, Kind.BOOL)
        a = self.under(self.scope.assuming(test)).read(tree.body, *SCALARS)
        b = self.under(self.scope.assuming(test, False)).read(tree.orelse, *_comparable(a))
        return ar.choose(test, a, b, self.text(tree))

    def read_Subscript(self, tree: ast.Subscript) -> Expr:
        if isinstance(tree.value, ast.Subscript) and self.parts_named(tree.value.value):
            return self.in_part(tree, tree.value)
        base = self.read(tree.value, Kind.TENSOR, Kind.TENSORS, Kind.INTS)
        parts = indices_of(tree)
        if self.is_slice(tree, base):
            return self.sliced(tree, base)
        if any(isinstance(part, ast.Slice) or self.text(part) in ("...", "None") for part in parts):
            hint = hints.for_slices(tree, parts, self.text)
            raise self.source.mistake(tree, "an index cannot be a slice", hint)
        indices = [(self.read(part, *ex.INTEGERS, Kind.RANGE), self.text(part)) for part in parts]
        for at in (at for at, (index, _) in enumerate(indices) if index.kind is Kind.RANGE):
            hint = hints.for_range_as_index(tree, parts, at, self.text)
            raise self.source.mistake(parts[at], "an index cannot be a range", hint)
        if base.kind is Kind.TENSOR:
            return self.element(tree, tree.value, base, indices)
        if len(indices) != 1:
            raise self.source.mistake(tree, f"'{self.text(tree.value)}' takes 1 index(es)")
        if base.kind is Kind.INTS:
            return access.list_entry(self.op, base, *indices[0])
        return access.item(self.op, base, *indices[0])

    def parts_named(self, tree: ast.expr) -> str | None:
        """The name of a tensor whose parts are rows of one vector, if that is what it reads."""
        if not isinstance(tree, ast.Name):
            return None
        value = self.scope.params.get(tree.id) or self.op.values.get(tree.id)
        if value is None or value.kind is not Kind.TENSOR or value.stripped.op is not p.NAME:
            return None
        name = self.op.tensors[value.stripped.name].original.name
        return name if name in self.op.parts else None

    def part(self, tree: ast.expr) -> View | None:
        """For `x[t]` of such a tensor."""
        if not isinstance(tree, ast.Subscript) or not (name := self.parts_named(tree.value)):
            return None
        return slices.part(self.op, name, self.index(tree.slice))

    def index(self, tree: ast.expr) -> tuple[Expr, str]:
        return self.read(tree, *ex.INTEGERS), self.text(tree)

    def in_part(self, tree: ast.Subscript, part: ast.Subscript) -> Expr:
        view = self.readable(part.value, self.read(part.value, Kind.TENSOR))
        indices = [self.index(index) for index in (part.slice, *indices_of(tree))]
        name, at = view.tensor.original.name, self.source.part(tree).location
        place = slices.in_part(self.op, name, indices, at)
        if place.column and not self.scope.has_rows:
            raise self.source.mistake(tree, "only 'map' computes on rows", hints.FOR_NO_MAP)
        return access.load(self.op, view, place)

    def is_slice(self, tree: ast.Subscript, base: Expr) -> bool:
        """Whether it cuts a row out of a whole vector of floats."""
        cut, is_whole = tree.slice, base.kind is Kind.TENSOR and base.stripped.op is p.NAME
        if not (is_whole and self.scope.has_rows and isinstance(cut, ast.Slice) and cut.upper):
            return False
        tensor = View.of(self.op, base).tensor
        is_vector = tensor.element_kind is Kind.FLOAT and len(tensor.shape) == 1
        return is_vector and not (cut.step or tensor.has_parts)

    def sliced(self, tree: ast.Subscript, base: Expr) -> Expr:
        view, cut = self.readable(tree.value, base), tree.slice
        assert isinstance(cut, ast.Slice) and cut.upper
        text = self.text(cut.lower) if cut.lower else "0"
        start = self.integer(cut.lower, text) if cut.lower else p.ZERO
        width = slices.width_between(start, self.integer(cut.upper, self.text(cut.upper)))
        if width is None:
            hint = (
                f"write {self.text(tree.value)}[{text} : {text} + width], with a size, or an entry "
                "of a list that holds 'at least 0'"
            )
            raise self.source.mistake(tree, "the host cannot tell how wide this slice is", hint)
        return access.load(self.op, view, slices.sliced(self.op, view, (start, text), width))

    def element(
        self, tree: ast.expr, named: ast.expr, tensor: Expr, indices: list[tuple[Expr, str]]
    ) -> Expr:
        """An element. With one index less it is a row, and with two a matrix."""
        view = self.readable(named, tensor)
        if (name := view.tensor.original.name) in self.op.parts:
            hint = f"name a part and its row, as in {name}[t][i]; a whole part is no matrix"
            raise self.source.mistake(tree, f"'{name}' has parts", hint)
        rank, hint = len(view.shape), ""
        left_out = rank - len(indices)
        if left_out in (1, 2) and view.tensor.element_kind is Kind.INT:
            hint = hints.FOR_INTEGERS
        elif left_out in (1, 2) and not self.scope.has_rows:
            hint = "only 'map' computes on rows"
        elif left_out == 2 and not indices:  # a bare name, where a number or a row belongs
            hint = hints.FOR_A_MATRIX
        if hint or left_out not in (0, 1, 2):
            raise self.source.mistake(tree, f"'{self.text(named)}' takes {rank} index(es)", hint)
        if left_out == 2:
            return matrices.matrix(self.op, view, indices)
        return access.load(self.op, view, access.position(self.op, view, indices))

    def readable(self, tree: ast.expr, value: Expr) -> View:
        view = View.of(self.op, value)
        problem = ""
        if not self.scope.in_kernel:
            problem = "this expression runs on the host, before any kernel"
        elif view.tensor.trailing:
            problem = "its shape ends in '...', so its rows can only be moved"
        elif view.tensor.packed and len(view.shape) > 1:
            problem = "its parts have several dimensions, in an op that moves rows or with 'holds'"
        elif view.tensor.element_kind is None:
            problem = "its dtypes must be all integer, all floating or bool"
        if problem:
            raise self.source.mistake(tree, f"cannot read '{view.tensor.name}': {problem}")
        return view

    def table(self, tree: ast.expr) -> tuple[View, Contents]:
        """A tensor that a function looks something up in, and what is known of its values."""
        view = self.readable(tree, self.read(tree, Kind.TENSOR))
        return view, self.op.contents.get(view.tensor.name, Contents())

    def read_Call(self, tree: ast.Call) -> Expr:
        if not isinstance(tree.func, ast.Name) or tree.keywords:
            raise self.unsupported(tree)
        name = tree.func.id
        # A `let` with no parameters hides no call, so that `mean: mean(x[i])` can be written.
        macro = self.scope.macros.get(name)
        if macro and (macro.params or not tree.args or name not in self.functions):
            return self.expand(tree, name, macro, [self.read(arg) for arg in tree.args])
        if name not in self.functions and name in self.op.broken:
            raise AlreadyReported
        if name not in self.functions:
            hint = hints.for_function(name, tree.args, self.text)
            hint = hint or suggestion(name, (*self.functions, *self.scope.macros), listed=True)
            raise self.source.mistake(tree.func, f"unknown function '{name}'", hint)
        code = self.functions[name].__code__
        least = code.co_argcount - 2 - len(self.functions[name].__defaults__ or ())
        most = code.co_argcount - 2 + (MAX_INTEGERS if code.co_flags & inspect.CO_VARARGS else 0)
        if not least <= len(tree.args) <= most:
            arity = (
                most if least == most else f"{least} {'to' if most > least + 1 else 'or'} {most}"
            )
            raise self.source.mistake(tree, f"'{name}' takes {arity} argument(s)")
        return self.functions[name](self, self.text(tree), *tree.args)


def indices_of(tree: ast.Subscript) -> list[ast.expr]:
    return tree.slice.elts if isinstance(tree.slice, ast.Tuple) else [tree.slice]


def _described(value: Expr) -> str:
    return "a row" if value.column else value.kind.value


def _is_too_large(value: Expr) -> bool:
    deep = value.depth > MAX_GRAPH_DEPTH and simplified(value).depth > MAX_GRAPH_DEPTH
    return deep or (value.weight > MAX_EXPANSION and value.plain.weight > MAX_EXPANSION)


def _both(a: Expr, b: Expr) -> Expr:
    return select(a, b, p.FALSE) if a.inexact else p.both(a, b)


def _either(a: Expr, b: Expr) -> Expr:
    return select(a, p.TRUE, b) if a.inexact else p.either(a, b)


def _comparable(value: Expr) -> tuple[Kind, ...]:
    return (Kind.BOOL,) if value.kind is Kind.BOOL else ex.NUMBERS
