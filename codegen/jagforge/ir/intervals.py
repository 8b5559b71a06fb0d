"""Bounds an expression over intervals of some loop variables, with code that runs in the kernel.

For `j` from `a` to `b`, the test `i - j <= window` must hold if `i - a <= window`, and may hold if
`i - b <= window`. That lets a kernel skip a tile of pairs, and a check skip a loop. The answers are
expressions that cannot fail and are safe anywhere. They err on the side of "may".
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import reduce
from itertools import product

from . import primitives as p
from .algebra import at_most
from .analysis import arms, can_speculate, root_name, unused_name
from .expr import Expr, Kind, Primitive, Syntax, node, walk
from .paths import ORDERS, orders
from .speculation import read_at, truncated
from .tensor import Tensor

Bounds = tuple[Expr, Expr]  # the least and the most; of a bool, whether it must and may hold

_UNKNOWN: Bounds = (p.FALSE, p.TRUE)
_RISING = (p.SQRT, p.LOG, p.EXP)
_PARTIAL = (p.ADD, p.SUB, p.MUL, p.DIV, p.SHIFT_LEFT, p.TRUNCATE, p.CONVERT)
_SLACK = 2.0**-40  # a library's function may not rise in its last bits


def _saturated(op: Primitive) -> Callable[[int, int], int]:
    low, high = Kind.INT.limits
    return lambda a, b: min(max(op.value(a, b), low), high) if op.value else 0


# Its value is the operation: ADD, SUB or MUL.
CLAMPED = Primitive(
    "clamped",
    meaning=lambda e: _saturated(e.value),
    cpp=Syntax("jf::clamped_{value}({0}, {1})"),
    span=lambda e: p.exact_span(e.value, *e.args),
)


def _exact(op: Primitive, a: Expr, b: Expr) -> Expr:
    low, high = p.exact_span(op, a, b)
    fits = a.kind is Kind.FLOAT or (Kind.INT.limits[0] <= low and high <= Kind.INT.limits[1])
    return node(op, a.kind, a, b) if fits else node(CLAMPED, a.kind, a, b, value=op)


def _extreme(op: Primitive, *values: Expr) -> Expr:
    return reduce(lambda a, b: p.apply(op, a, b), dict.fromkeys(values))


def _finite(low: Expr, high: Expr) -> Bounds:
    """NaN unless both are finite: between infinite ends, a product or a difference may be NaN."""
    taint = p.mul(p.sub(high, low), 0.0)
    return p.add(low, taint), p.add(high, taint)


def only_overflows(check: Expr) -> bool:
    """Whether it has no other guards. Those hold far beyond the pairs that are evaluated."""
    tests = (e.args[1] for e in walk(check) if e.op is p.GUARD)
    return all(test.op is p.NOT and test.args[0].op is p.OVERFLOWS for test in tests)


class Intervals:
    """`ranges` has the bounds of the variables. With `scans`, a loop may find those of a vector."""

    def __init__(
        self, tensors: Mapping[str, Tensor], ranges: Mapping[str, Bounds], scans: bool
    ) -> None:
        self._tensors, self._ranges, self._scans = tensors, ranges, scans
        self._known: tuple[tuple[Expr, Expr, int], ...] = ()
        self._found: dict[Expr, Bounds | None] = {}

    def of_test(self, test: Expr) -> Bounds:
        return self._bounds(test) or _UNKNOWN

    def passes(self, expr: Expr) -> Expr:
        """Holds only if none of its guards fails, for any values of the variables."""
        return _all(*self._conditions(expr, set()))

    def _conditions(self, expr: Expr, seen: set[Expr]) -> Iterator[Expr]:
        if not expr.can_fail or expr in seen:
            return
        seen.add(expr)
        if expr.op is p.FOLD:
            yield p.FALSE
        elif expr.op is p.REDUCE:
            term, var = expr.args
            yield from (test for end in var.args for test in self._conditions(end, seen))
            yield self._entering(var).passes(term)
        elif expr.op.lazy:
            yield from self._conditions(expr.args[0], seen)
            must, may = self.of_test(expr.args[0])
            for arm, outcome in arms(expr):
                if (outcome and must is p.TRUE) or only_overflows(arm):
                    yield from self._conditions(arm, seen)
                else:
                    skipped = p.negation(may) if outcome else must
                    yield _any(skipped, self._assuming(expr.args[0], outcome).passes(arm))
        else:
            evaluated = expr.args[1::-1] if expr.op is p.GUARD else expr.operands
            yield from (test for operand in evaluated for test in self._conditions(operand, seen))
            if expr.op is p.GUARD:
                yield self.of_test(expr.args[1])[0]

    def _entering(self, var: Expr) -> Intervals:
        own = (self._integer(var.start)[0], _exact(p.SUB, self._integer(var.stop)[1], p.ONE))
        inner = Intervals(self._tensors, {**self._ranges, var.name: own}, self._scans)
        inner._known = tuple(o for o in self._known if var.name not in o[0].names | o[1].names)
        return inner

    def _assuming(self, test: Expr, holds: bool) -> Intervals:
        if not (more := tuple(o for o in orders(test, holds) if o[0].kind is Kind.INT)):
            return self
        inner = Intervals(self._tensors, self._ranges, self._scans)
        inner._known = self._known + more
        return inner

    def _integer(self, expr: Expr) -> Bounds:
        return self._bounds(expr) or (p.const(expr.low), p.const(expr.high))

    def _bounds(self, expr: Expr) -> Bounds | None:
        """None if nothing is known. Floats that may be NaN have no bounds, or NaN for both."""
        if expr not in self._found:
            self._found[expr] = None  # for a condition that relates two values to each other
            found = self._derived(expr)
            if found and expr.kind is Kind.INT:
                found = self._narrowed(expr, *found)
            self._found[expr] = found
        return self._found[expr]

    def _narrowed(self, expr: Expr, low: Expr, high: Expr) -> Bounds:
        if expr.op is p.SUB and low is not high and at_most(*expr.args[::-1]):  # as `i - j` may be
            low = _extreme(p.MAX, low, p.ZERO)
        for a, b, margin in self._known if low is not high else ():
            if a.plain is expr.plain:
                high = _extreme(p.MIN, high, _exact(p.SUB, self._integer(b)[1], p.const(margin)))
            if b.plain is expr.plain:
                low = _extreme(p.MAX, low, _exact(p.ADD, self._integer(a)[0], p.const(margin)))
        return low, high

    def _derived(self, expr: Expr) -> Bounds | None:
        if expr.kind not in (Kind.INT, Kind.FLOAT, Kind.BOOL) or expr.inexact:
            return None
        is_partial = expr.kind is Kind.INT and expr.op in _PARTIAL  # its guard has been passed over
        is_fixed = expr.reads.isdisjoint(self._ranges) and not expr.has_loop
        if is_fixed and can_speculate(expr) and not is_partial:
            return expr, expr
        if expr.op.variable:
            return self._ranges.get(expr.name)
        if expr.op is p.UNWRAP:  # its facts hold only if it is given
            bounds = self._bounds(expr.args[0]) if not expr.value else (expr, expr)
            return bounds and self._where(p.test(p.GIVEN, expr.args[1]), bounds, expr)
        if expr.op.transparent:
            return self._bounds(expr.args[0])
        if expr.op is p.LOAD:
            return self._loaded(expr)
        if expr.op in (p.IF, p.SELECT):
            return self._chosen(expr)
        if expr.kind is Kind.BOOL:
            return self._tested(expr)
        operands = [self._operand(operand) for operand in expr.operands]
        known = [bounds for bounds in operands if bounds]
        return _computed(expr, *known) if known and len(known) == len(operands) else None

    def _operand(self, expr: Expr) -> Bounds | None:
        return self._integer(expr) if expr.kind is Kind.INT else self._bounds(expr)

    def _where(self, test: Expr, bounds: Bounds, expr: Expr) -> Bounds:
        """For a value that is evaluated only if the test holds."""
        otherwise = p.const(0, expr.kind) if expr.kind is not Kind.BOOL else p.FALSE
        low, high = (p.choice(test, end, otherwise) for end in bounds)
        return low, high

    def _chosen(self, expr: Expr) -> Bounds | None:
        must, may = self.of_test(expr.args[0])
        a, b = (self._operand(arm) for arm in expr.args[1:])
        if expr.kind is Kind.BOOL:
            a, b = a or _UNKNOWN, b or _UNKNOWN
        if not (a and b):
            return None
        if must is may:
            return _choice(must, a[0], b[0]), _choice(must, a[1], b[1])
        if expr.kind is Kind.BOOL:
            both = _all(a[0], b[0]), _any(a[1], b[1])
        else:
            both = _extreme(p.MIN, a[0], b[0]), _extreme(p.MAX, a[1], b[1])
        low, high = (_choice(must, a[at], _choice(may, both[at], b[at])) for at in (0, 1))
        return low, high

    def _tested(self, test: Expr) -> Bounds | None:
        if test.op is p.NOT:
            must, may = self.of_test(test.args[0])
            return p.negation(may), p.negation(must)
        if test.op in (p.AND, p.OR):
            join = _all if test.op is p.AND else _any
            (a, b), (c, d) = map(self.of_test, test.args)
            return join(a, c), join(b, d)
        if test.op not in (*p.COMPARISONS, p.BELOW, p.OVERFLOWS) or test.args[0].kind is Kind.BOOL:
            return None
        left, right = map(self._operand, test.args)
        return _compared(test, left, right) if left and right else None

    def _loaded(self, load: Expr) -> Bounds | None:
        """Of one element, or of a vector whose index is a variable."""
        if load.args[0].stripped.op is not p.NAME or load.kind is Kind.BOOL:
            return None
        tensor, (*leading, last) = self._tensors[root_name(load)], p.indices_of(load.args[1])
        indices, (low, high) = [self._integer(index) for index in leading], self._integer(last)
        if any(least is not most for least, most in indices):
            return None

        def at(index: Expr) -> tuple[Expr, Expr]:
            return read_at(load, tensor, [*(least for least, _ in indices), index])

        (first, has_first), (final, has_final) = at(low), at(high)
        fact = p.holds_of(load.args[0])
        if low is high:
            return self._where(has_first, (first, first), load)
        if fact and fact.value.ascending and not leading:
            bounds = first, final
        elif self._scans and last.stripped.op is p.INDEX:
            name = unused_name("scanned_", low.names | high.names | load.names)
            var = p.index(name, _exact(p.ADD, high, p.ONE), low)
            bounds = p.reduce(p.LEAST, at(var)[0], var), p.reduce(p.GREATEST, at(var)[0], var)
        else:
            return None
        is_inside = _all(has_first, has_final)
        ends = (load.low, load.high) if load.kind is Kind.INT else (float("nan"),) * 2
        least, most = (p.choice(is_inside, bounds[at], _constant(ends[at])) for at in (0, 1))
        return least, most


def _choice(test: Expr, a: Expr, b: Expr) -> Expr:
    """Bounds share many parts, which get names only where they are always evaluated."""
    if a is b or test.op is p.CONST:
        return p.choice(p.const(a is b or test.value), a, b)
    return test if (a, b) == (p.TRUE, p.FALSE) else node(p.SELECT, a.kind, test, a, b)


def _all(*tests: Expr) -> Expr:
    return reduce(lambda a, b: _choice(a, b, p.FALSE), dict.fromkeys(tests), p.TRUE)


def _any(*tests: Expr) -> Expr:
    return reduce(lambda a, b: _choice(a, p.TRUE, b), dict.fromkeys(tests), p.FALSE)


def _constant(value: float) -> Expr:
    return p.const(value) if value == value else p.over(p.const(0.0), 0.0)


def _compared(test: Expr, a: Bounds, b: Bounds) -> Bounds:
    if a[0] is a[1] and b[0] is b[1]:
        exact = test.with_args((a[0], b[0]))
        return exact, exact
    if test.op is p.OVERFLOWS:
        return p.FALSE, _any(*map(test.with_args, product(a, b)))
    if test.op is p.BELOW:
        return _all(p.test(p.GE, a[0], p.ZERO), p.test(p.LT, a[1], b[0])), p.TRUE
    if test.op in ORDERS:
        lesser, greater = (a, b) if test.op in (p.LT, p.LE) else (b, a)
        holds, fails = (p.LT, p.GE) if ORDERS[test.op][2] else (p.LE, p.GT)
        return p.test(holds, lesser[1], greater[0]), p.negation(
            p.test(fails, lesser[0], greater[1])
        )
    equal = _all(p.test(p.EQ, a[0], b[1]), p.test(p.EQ, a[1], b[0]))
    apart = _any(p.test(p.LT, a[1], b[0]), p.test(p.LT, b[1], a[0]))
    return (equal, p.negation(apart)) if test.op is p.EQ else (apart, p.negation(equal))


def _computed(expr: Expr, a: Bounds, b: Bounds | None = None, *_: Bounds) -> Bounds | None:
    op, is_float = p.SUB if expr.op is p.POSITION else expr.op, expr.kind is Kind.FLOAT
    if b is None:
        return _of_one(expr, *a)
    if op in (p.MIN, p.MAX):
        return p.apply(op, a[0], b[0]), p.apply(op, a[1], b[1])
    is_fixed = b[0] is b[1]
    if op in (p.ADD, p.SUB):
        first, second = b if op is p.ADD else b[::-1]
        found = _exact(op, a[0], first), _exact(op, a[1], second)
    elif op is p.MUL or (op is p.QUOTIENT and is_fixed):
        corners = [_exact(op, *ab) if op is p.MUL else p.over(*ab) for ab in product(a, b)]
        found = _extreme(p.MIN, *corners), _extreme(p.MAX, *corners)
    elif op is p.DIV and is_fixed and b[0].low >= 0:
        found = p.measure(p.DIV, a[0], b[0]), p.measure(p.DIV, a[1], b[0])
    elif op is p.MOD and is_fixed and a[0] is a[1]:
        found = (p.measure(p.MOD, a[0], b[0]),) * 2
    else:
        return None
    return _finite(*found) if is_float and found[0] is not found[1] else found


def _of_one(expr: Expr, low: Expr, high: Expr) -> Bounds | None:
    if expr.op is p.CONVERT:
        return p.convert(low, expr.kind), p.convert(high, expr.kind)
    if expr.op is p.NEGATE:
        return p.minus(high), p.minus(low)
    if expr.op is p.ABS:
        far = _extreme(p.MAX, high, p.minus(low))
        return _extreme(p.MAX, low, p.minus(high), p.const(0.0)), far
    if expr.op is p.TRUNCATE:
        fits = _all(truncated(low).args[0], truncated(high).args[0])
        least, most = map(p.const, Kind.INT.limits)
        return _choice(fits, truncated(low), least), _choice(fits, truncated(high), most)
    if expr.op not in _RISING:
        return None
    low, high = p.apply(expr.op, low), p.apply(expr.op, high)
    slack = [p.mul(p.apply(p.ABS, end), _SLACK) for end in (low, high)]
    return _finite(p.sub(low, slack[0]), p.add(high, slack[1]))
