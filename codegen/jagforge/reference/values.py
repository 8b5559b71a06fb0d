"""Evaluates expressions on plain Python numbers: what each operation means."""

from __future__ import annotations

import bisect
import math
import operator
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import torch

from .. import expr as ex
from ..expr import Expr, Kind

Names = dict[str, Any]
Evaluator = Callable[[Names], Any]


class Refusal(RuntimeError):
    """A failed check, in the words of the kernels."""

    def __init__(self, text: str, guard: Expr | None = None, names: Names | None = None) -> None:
        super().__init__(text)
        self.guard = guard
        self.names = dict(names or {})


class Held:
    """A tensor, or a part of one that starts at element `origin`."""

    def __init__(self, tensor: torch.Tensor, origin: int = 0, flat: bool = False) -> None:
        self.original = tensor
        self.tensor = tensor.reshape(-1) if flat else tensor
        self.origin = origin

    def merged(self, dims: int) -> Held:
        """With its first `dims` dimensions as one."""
        shape = self.tensor.shape
        result = Held(self.tensor.view(math.prod(shape[:dims]), *shape[dims:]))
        result.original = self.original
        return result

    @cached_property
    def elements(self) -> list[Any]:
        return self.tensor.reshape(-1).tolist()

    @property
    def bits(self) -> int:
        return 8 * self.tensor.element_size()

    @property
    def rows(self) -> torch.Tensor:
        """Its rows as bytes, which torch can index whatever their dtype. Writes go through."""
        count, bytes_each = len(self.tensor), self.tensor.element_size()
        if self.tensor.numel() == 0:
            return torch.empty(count, math.prod(self.tensor.shape[1:]) * bytes_each).byte()
        return self.tensor.unsqueeze(-1).view(torch.uint8).view(count, -1)

    def assign(self, values: list[Any]) -> None:
        dtype = self.tensor.dtype
        wide = torch.tensor(values, dtype=torch.float64 if dtype.is_floating_point else torch.int64)
        self.tensor.copy_(wide.view(self.tensor.shape))


def wrapped(value: int, kind: Kind) -> int:
    low = kind.limits[0]
    return (value - low) % (1 << 64) + low


def _quotient(a: float, b: float) -> float:
    if b != 0:
        return a / b
    return math.nan if a == 0 or a != a else math.copysign(math.inf, a) * math.copysign(1, b)


def _in_torch(name: str) -> Callable[[float], float]:
    """Where `math` would raise, this gives NaN or an infinity, as C++ does."""
    return lambda value: float(getattr(torch, name)(torch.tensor(value, dtype=torch.float64)))


_BITWISE = {"&": operator.and_, "|": operator.or_, "^": operator.xor, ">>": operator.rshift}


def _fits(tensor: Held | None, value: int) -> bool:
    if tensor is None:
        return True
    limits = torch.iinfo(tensor.tensor.dtype)
    return bool(limits.min <= value <= limits.max)


_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in "lt le gt ge eq ne add sub mul".split()},
    "not": operator.not_,
    "min": min,
    "max": max,
    "quotient": _quotient,
    "truncate": int,
    **{name: _in_torch(name) for name in ("sqrt", "exp", "log")},
    "div": lambda a, b: a // b if b else 0,
    "mod": lambda a, b: a % b if b else a,
    "below": lambda index, size: 0 <= index < size,
    "muldiv": lambda a, b, divisor: a * b // divisor if divisor else 0,
    "mulhigh": lambda a, b: a * b >> 64,
    "sum": lambda values: min(sum(values), ex.INT_MAX),
    "product": lambda values, a, b: min(math.prod(values[max(a, 0) : max(b, 0)]), ex.INT_MAX),
    "largest": lambda values: max(values, default=0),
    "size": lambda held, dim: held.original.size(dim),
    "search": lambda table, key: bisect.bisect_right(table.elements, key) - 1,
    "load_unsigned": lambda tensor, index: tensor.elements[index] % (1 << tensor.bits),
    "item": operator.getitem,
    "origin": lambda parts, part, position: parts[part].origin + position,
    "dim": lambda held: held.original.dim(),
    "numel": lambda held: held.tensor.numel(),
    "count": lambda values: len(values or ()),
    "rows": lambda held: 0 if held is None else held.tensor.shape[0],
    "given": lambda value: value is not None and value != [],
    "fits": _fits,
}


def _operation(expr: Expr) -> Callable[..., Any]:
    kind, value = expr.kind, expr.value
    match expr.op:
        case "load" if expr.args[0].kind is Kind.INTS:
            return operator.getitem
        case "load":
            return lambda tensor, index: tensor.elements[index]
        case "convert":
            return float if kind is Kind.FLOAT else int
        case "reinterpret":
            return lambda number: wrapped(number, kind)
        case "bitwise":
            return lambda a, b: wrapped(_BITWISE[value](a, b), kind)
        case "wrapping":
            return lambda a, b: wrapped(_OPERATIONS[value](a, b), kind)
        case "overflows":
            low, high = expr.args[0].kind.limits
            return lambda a, b: not low <= _OPERATIONS[value](a, b) <= high
    return _OPERATIONS[expr.op]


def _guarded(expr: Expr, body: Evaluator, holds: Evaluator, *shown: Evaluator) -> Evaluator:
    def run(names: Names) -> Any:
        if not holds(names):
            raise Refusal(expr.value.format(*(int(value(names)) for value in shown)), expr, names)
        return body(names)

    return run


def _folded(start: Evaluator, count: Evaluator, body: Evaluator, *bound: str) -> Evaluator:
    def run(names: Names) -> Any:
        value, inner = start(names), dict(names)
        for index in range(count(names)):
            inner.update(zip(bound, (value, index), strict=True))
            value = body(inner)
        return value

    return run


def _build(expr: Expr) -> Evaluator:
    value, args = expr.value, [evaluator(arg) for arg in expr.args]
    match expr.op, args:
        case "const", _:
            return lambda _: value
        case "name", _:
            return operator.itemgetter(value)
        case "let" | "unwrap" | "wrap", [only]:
            return only
        case "guard", _:
            return _guarded(expr, *args)
        case "fold", [start, count, body, *_]:
            return _folded(start, count, body, *(name.value for name in expr.args[3:]))
        case "if", [test, a, b]:
            return lambda names: a(names) if test(names) else b(names)
        case "and", [a, b]:
            return lambda names: a(names) and b(names)
        case "or", [a, b]:
            return lambda names: a(names) or b(names)
    operation = _operation(expr)
    match args:  # the common counts are spelled out, as the general form is much slower
        case [a]:
            return lambda names: operation(a(names))
        case [a, b] if expr.args[1].op == "const":
            constant = expr.args[1].value
            return lambda names: operation(a(names), constant)
        case [a, b]:
            return lambda names: operation(a(names), b(names))
    return lambda names: operation(*[arg(names) for arg in args])


_built: WeakKeyDictionary[Expr, Evaluator] = WeakKeyDictionary()


def evaluator(expr: Expr) -> Evaluator:
    if expr not in _built:
        _built[expr] = _build(expr)
    return _built[expr]


def evaluate(expr: Expr, names: Names) -> Any:
    return evaluator(expr)(names)


def evaluate_shape(extents: Iterable[Expr], names: Names) -> list[int]:
    values = (evaluate(extent, names) for extent in extents)
    return [size for value in values for size in (value if isinstance(value, list) else [value])]
