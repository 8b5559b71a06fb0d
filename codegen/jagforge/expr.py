"""The typed expression graph that C++, the fake functions and the interpreter all come from.

Every operation here is total. What can go wrong (an index out of range, a zero divisor, an
overflow) is spelled out by a `guard` node around it, so all back ends fail in the same places with
the same words. Equal expressions are one object: compare them with `is`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

INT_MIN, INT_MAX, UINT_MAX = -(1 << 63), (1 << 63) - 1, (1 << 64) - 1
MAX_MESSAGE_VALUES = 6


class Kind(Enum):
    BOOL = "a bool"
    INT = "an integer"
    UINT = "an unsigned integer"
    FLOAT = "a float"
    INTS = "a list of integers"
    TENSOR = "a tensor"
    TENSORS = "a list of tensors"
    DIVIDER = "a prepared divisor"
    SEARCHER = "a prepared search"

    @property
    def limits(self) -> tuple[int, int]:
        return (0, UINT_MAX) if self is Kind.UINT else (INT_MIN, INT_MAX)


INTEGERS = (Kind.INT, Kind.UINT)
NUMBERS = (*INTEGERS, Kind.FLOAT)


@dataclass(frozen=True, eq=False)
class Expr:
    """`low`, `high` and `below` are what is proven of an integer, or of a list's integers."""

    op: str
    kind: Kind
    args: tuple[Expr, ...]
    value: Any
    low: int
    high: int
    below: Expr | None

    @cached_property
    def names(self) -> frozenset[str]:
        if self.op == "fold":
            start, count, body, *bound = self.args
            return start.names | count.names | (body.names - {name.value for name in bound})
        own = {self.value} if self.op == "name" else set()
        return frozenset(own).union(*(arg.names for arg in self.args))

    @cached_property
    def can_fail(self) -> bool:
        """A fold counts too: like a guard, it needs statements of its own."""
        return self.op in ("guard", "fold") or any(arg.can_fail for arg in self.args)

    @cached_property
    def depth(self) -> int:
        return 1 + max((arg.depth for arg in self.args), default=0)

    @cached_property
    def weight(self) -> int:
        """The number of operations when nothing is shared."""
        return 1 + sum(arg.weight for arg in self.args)

    @cached_property
    def bare(self) -> Expr:
        """The same value without guards or `let` names, for use once the guards have passed."""
        if self.op in ("guard", "let"):
            return self.args[0].bare
        return self.with_args(arg.bare for arg in self.args)

    @property
    def core(self) -> Expr:
        """The operation under any `let` names and guards."""
        return self.args[0].core if self.op in ("guard", "let") else self

    def with_args(self, args: Iterable[Expr]) -> Expr:
        if (args := tuple(args)) == self.args:
            return self
        span = (self.low, self.high)
        return node(self.op, self.kind, *args, value=self.value, span=span, below=self.below)


_interned: WeakValueDictionary[tuple[object, ...], Expr] = WeakValueDictionary()


def node(
    op: str,
    kind: Kind,
    *args: Expr,
    value: object = None,
    span: tuple[int, int] | None = None,
    below: Expr | None = None,
) -> Expr:
    low, high = span or kind.limits
    key = (op, kind, args, repr(value), low, high, below)
    return _interned.get(key) or _interned.setdefault(
        key, Expr(op, kind, args, value, low, high, below)
    )


def const(value: float, kind: Kind | None = None) -> Expr:
    if isinstance(value, bool):
        return node("const", Kind.BOOL, value=value)
    if isinstance(value, float):
        return node("const", Kind.FLOAT, value=value)
    kind = kind or (Kind.UINT if value > INT_MAX else Kind.INT)
    return node("const", kind, value=value, span=(value, value))


TRUE, FALSE, ZERO, ONE = const(True), const(False), const(0), const(1)
NON_NEGATIVE = (0, INT_MAX)


def name(
    text: str, kind: Kind, span: tuple[int, int] | None = None, below: Expr | None = None
) -> Expr:
    return node("name", kind, value=text, span=span, below=below)


def counter(text: str, count: Expr) -> Expr:
    """A loop variable."""
    return name(text, Kind.INT, (0, max(count.high - 1, 0)), count.bare)


def alike(model: Expr, op: str, *args: Expr, value: object = None) -> Expr:
    """A node of which everything proven of `model` holds."""
    span = (model.low, model.high)
    return node(op, model.kind, *args, value=value, span=span, below=model.below)


def guard(body: Expr, condition: Expr, message: str, *values: Expr) -> Expr:
    """`body` if `condition` holds, else an error. `{0}`, `{1}`... in `message` are `values`."""
    if condition is TRUE:
        return body
    return alike(body, "guard", body, condition, *values, value=message)


_OPPOSITES = {"lt": "ge", "ge": "lt", "gt": "le", "le": "gt", "eq": "ne", "ne": "eq"}


def negation(operand: Expr) -> Expr:
    if operand.op == "const":
        return const(not operand.value)
    if operand.op in _OPPOSITES and operand.args[0].kind is not Kind.FLOAT:  # NaN has no opposite
        return node(_OPPOSITES[operand.op], Kind.BOOL, *operand.args)
    return operand.args[0] if operand.op == "not" else node("not", Kind.BOOL, operand)


def _connect(op: str, neutral: Expr, operands: Iterable[Expr]) -> Expr:
    result = neutral
    for operand in operands:
        if result is neutral:
            result = operand
        elif operand is not neutral and result.op != "const":
            result = node(op, Kind.BOOL, result, operand)
    return result


def both(*operands: Expr) -> Expr:
    return _connect("and", TRUE, operands)


def either(*operands: Expr) -> Expr:
    return _connect("or", FALSE, operands)


def conjuncts(condition: Expr) -> tuple[Expr, ...]:
    if condition.op == "and":
        return conjuncts(condition.args[0]) + conjuncts(condition.args[1])
    return () if condition is TRUE else (condition,)


def known_given(condition: Expr, holds: bool = True) -> frozenset[str]:
    """The optional values that must be present if `condition` is `holds`."""
    condition = condition.core
    if condition.op == "given" and holds:
        return condition.args[0].names
    if condition.op == "not":
        return known_given(condition.args[0], not holds)
    if condition.op == ("and" if holds else "or"):
        return known_given(condition.args[0], holds) | known_given(condition.args[1], holds)
    return frozenset()


def walk(*roots: Expr) -> Iterator[Expr]:
    """Each distinct node once, operands before the operations on them."""
    seen: dict[Expr, None] = {}

    def visit(expr: Expr) -> None:
        for arg in expr.args:
            if arg not in seen:
                visit(arg)
        seen[expr] = None

    for root in roots:
        visit(root)
    return iter(seen)


def bound_names(*roots: Expr) -> set[str]:
    """The variables of folds."""
    return {name.value for expr in walk(*roots) if expr.op == "fold" for name in expr.args[3:]}


def rewrite(root: Expr, rule: Callable[[Expr], Expr]) -> Expr:
    """Apply `rule` to every node, from the leaves up."""
    done: dict[Expr, Expr] = {}
    for expr in walk(root):
        done[expr] = rule(expr.with_args(done[arg] for arg in expr.args))
    return done[root]


def substitute(root: Expr, values: Mapping[str, Expr]) -> Expr:
    def rule(expr: Expr) -> Expr:
        if expr.op == "name" and expr.value in values:
            return values[expr.value]
        if expr.below is None or expr.below.names.isdisjoint(values):
            return expr
        span, below = (expr.low, expr.high), substitute(expr.below, values).bare
        return node(expr.op, expr.kind, *expr.args, value=expr.value, span=span, below=below)

    return rewrite(root, rule)


def _form(expr: Expr) -> object:
    """A sum of products, so that `B * n` and `n * B` compare equal."""
    return frozenset((term, times) for term, times in _terms(expr).items() if times)


def _terms(expr: Expr) -> Counter[frozenset[tuple[object, int]]]:
    if expr.op == "const" and expr.kind in INTEGERS:
        return Counter({frozenset(): expr.value})
    if expr.op == "convert" and expr.kind in INTEGERS:
        return _terms(expr.args[0])
    if expr.op in ("add", "sub", "mul") and expr.depth < 8:
        left, right = map(_terms, expr.args)
        if expr.op != "mul":
            (left.update if expr.op == "add" else left.subtract)(right)
            return left
        product: Counter[frozenset[tuple[object, int]]] = Counter()
        for a, m in left.items():
            for b, n in right.items():
                product[frozenset((Counter(dict(a)) + Counter(dict(b))).items())] += m * n
        return product
    atom = expr if expr.depth >= 8 else (expr.op, expr.value, tuple(map(_form, expr.args)))
    return Counter({frozenset({(atom, 1)}): 1})


def gap(a: Expr, b: Expr) -> int | None:
    """`a - b`, if that is provably a constant."""
    terms = _terms(a.bare)
    terms.subtract(_terms(b.bare))
    constant = terms.pop(frozenset(), 0)
    return None if any(terms.values()) else constant


def same(a: Expr, b: Expr) -> bool:
    """Whether two expressions provably have one value."""
    return a.bare is b.bare or gap(a, b) == 0
