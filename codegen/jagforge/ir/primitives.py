"""The primitives: for each, its value, range, derivative, C++ and Python.

No operation checks its operands. What can go wrong (an index out of range, a zero divisor, an
overflow) is spelled out by a GUARD, so all back ends fail in the same places with the same words.
"""

from __future__ import annotations

import bisect
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from .expr import (
    FLOATS,
    INT_MAX,
    INT_MIN,
    NON_NEGATIVE,
    Bound,
    Expr,
    Form,
    Kind,
    Primitive,
    Span,
    Syntax,
    node,
)

MAX_MESSAGE_VALUES = 6


def _size(_: Expr) -> Span:
    return NON_NEGATIVE


def _first(e: Expr) -> Span:
    return e.args[0].low, e.args[0].high


def _at_most_first(e: Expr) -> list[Bound]:
    return [(e.args[0], 0)]


def _infix(symbol: str, precedence: int) -> Syntax:
    left = precedence + 1 if precedence == 5 else precedence  # comparisons do not chain
    return Syntax(f"{{0:{left}}} {symbol} {{1:{precedence + 1}}}", precedence)


def _on_tiles(name: str) -> str:
    return f"tile.{name}({{0}}, {{1}})"


# Leaves


def _cpp_constant(e: Expr) -> Syntax:
    if e.kind is Kind.BOOL:
        return Syntax(str(e.value).lower())
    if e.kind is Kind.UINT:
        return Syntax(f"{e.value}UL")
    named = {INT_MIN: "INT64_MIN", INT_MAX: "INT64_MAX"} if e.kind is Kind.INT else {}
    text = named.get(e.value) or repr(e.value).replace("inf", "HUGE_VAL")
    if e.kind is Kind.REAL:
        return Syntax(f"{{T}}({text})")
    return Syntax(f"({text})" if text[0] == "-" else text)


CONST = Primitive(
    "const",
    cpp=_cpp_constant,
    python=lambda e: Syntax(repr(e.value).replace("inf", "_torch.inf"), 8),
    span=lambda e: (e.value, e.value),
)
NAME = Primitive("name", python=Syntax("{value}"), variable=True)
# Stands where a value is never used.
BLANK = Primitive(
    "blank",
    meaning=lambda e: lambda: False if e.kind is Kind.BOOL else 0,
    cpp=Syntax("{T}{{}}"),
    python=lambda e: Syntax("False" if e.kind is Kind.BOOL else "0"),
    span=lambda e: (0, 0),
    evaluated=0,
)


def _loop_variable(name: str, along_row: bool = False) -> Primitive:
    """Its arguments are the start and the stop of its range."""
    return Primitive(
        name,
        python=NAME.python,
        span=lambda e: (e.start.low, e.stop.high - 1),
        ceilings=lambda e: [(e.stop, -1)],
        evaluated=0,
        variable=True,
        along_row=along_row,
    )


INDEX = _loop_variable("index")
COLUMN = _loop_variable("column", along_row=True)
LOOP_VARIABLES = (INDEX, COLUMN)
RANGE = Primitive("range")  # only the front end has these


def const(value: float, kind: Kind | None = None) -> Expr:
    if isinstance(value, bool):
        return node(CONST, Kind.BOOL, value=value)
    if isinstance(value, float) or kind in FLOATS:
        return node(CONST, kind or Kind.FLOAT, value=float(value))
    return node(CONST, kind or (Kind.UINT if value > INT_MAX else Kind.INT), value=value)


TRUE, FALSE, ZERO, ONE = const(True), const(False), const(0), const(1)


# Whether this device runs checks inside a later launch (passes/carry.py). The interpreter does.
CARRIES = node(Primitive("carries", lambda: True, cpp=Syntax("device.kCarriesChecks")), Kind.BOOL)
# The interpreter takes the CPU's steps.
IS_CPU = node(Primitive("is_cpu", lambda: True, cpp=Syntax("JF_ON_CPU")), Kind.BOOL)


def name(text: str, kind: Kind, stated: Span | None = None) -> Expr:
    return node(NAME, kind, value=text, stated=stated)


def size_named(text: str) -> Expr:
    return name(text, Kind.INT, NON_NEGATIVE)


def index(text: str, stop: Expr, start: Expr = ZERO) -> Expr:
    return node(INDEX, Kind.INT, start, stop, value=text)


def blank(like: Expr) -> Expr:
    if like.kind is Kind.TENSOR:  # whose C++ type is that of the tensor that it stands for
        return node(BLANK, like.kind, like)
    return node(BLANK, like.kind)


# Guards and facts


def _stated_of(body: Expr, condition: Expr) -> Iterator[tuple[Primitive, Expr]]:
    """What the condition compares the body with."""
    subjects = (body, body.args[0]) if body.op is CONVERT else (body,)
    for test in conjuncts(condition):
        if test.op in (BELOW, LT, LE, GE) and test.args[0] in subjects:
            yield test.op, test.args[1]


def _narrowed(e: Expr) -> Span:
    low, high = _first(e)
    for test, other in _stated_of(*e.args[:2]):
        if test in (BELOW, GE):
            low = max(low, 0 if test is BELOW else other.low)
        if test is not GE:
            high = min(high, other.high if test is LE else other.high - 1)
    return low, high


def _narrowed_ceilings(e: Expr) -> list[Bound]:
    stated = _stated_of(*e.args[:2])
    ceilings = [(other, 0 if test is LE else -1) for test, other in stated if test is not GE]
    return [*ceilings, (e.args[0], 0)]


def _transparent(name: str, **more: Any) -> Primitive:
    same: Form = Syntax("{0}", -1)  # with the precedence of its operand
    fields: dict[str, Any] = {"span": _first, "ceilings": _at_most_first, "evaluated": 1}
    fields |= {"cpp": same, "python": same, "derivative": lambda e, g: (g,)}
    return Primitive(name, transparent=True, **(fields | more))


_NARROWS: dict[str, Any] = {"span": _narrowed, "ceilings": _narrowed_ceilings}

# (body, condition, *shown): the body if the condition holds, or else an error. The node's value is
# the message, in which {0}, {1}... are `shown`.
GUARD = _transparent("guard", evaluated=None, fails=True, anchored=True, **_NARROWS)
# (body, condition): the condition holds anywhere after this point of the program.
ASSUME = _transparent("assume", **_NARROWS)
# (body, condition): the condition holds here, as an earlier step or an enclosing test has seen to
# it. It may be false elsewhere, so the body must not be speculated.
CHECKED = _transparent("checked", anchored=True, **_NARROWS)
# (body,): it must be evaluated where the program has it. This proves nothing.
PINNED = _transparent("pinned", anchored=True)
# (tensor, limit?): what an earlier step has proven of a tensor's entries. Its value is a `Fact`.
HOLDS = _transparent("holds")
# (value, optional): only where `given(optional)`.
UNWRAP = _transparent(
    "unwrap",
    cpp=lambda e: Syntax("{0:9}.value") if e.value else Syntax("{0}", -1),  # if it is a scalar
)
LET = _transparent("let")  # its value is the name that the YAML has for it
WRAP = _transparent("wrap")  # may be stored with no check that it fits
DETACH = _transparent("detach", derivative=lambda e, g: (None,))
# What it is used in need not be as precise as the tensors that it comes from: see precision.py.
APPROXIMATE: Primitive = _transparent(
    "approximate", derivative=lambda e, g: (node(APPROXIMATE, g.kind, g),)
)


@dataclass(frozen=True)
class Fact:
    """Of every entry of a tensor."""

    low: int = INT_MIN
    ascending: bool = False
    from_zero: bool = False  # the first of the ascending entries is 0


def guard(body: Expr, condition: Expr, message: str, *shown: Expr) -> Expr:
    if condition is TRUE:
        return body
    return node(GUARD, body.kind, body, condition, *shown, value=message)


def assume(body: Expr, condition: Expr) -> Expr:
    return node(ASSUME, body.kind, body, condition)


def checked(body: Expr, condition: Expr) -> Expr:
    return node(CHECKED, body.kind, body, condition)


def checked_below(index: Expr, size: Expr) -> Expr:
    return checked(index, test(BELOW, index, size))


def pinned(body: Expr) -> Expr:
    return body if body.op is PINNED else node(PINNED, body.kind, body)


def narrows(body: Expr, condition: Expr) -> bool:
    """Whether the condition tells anything about the body's range."""
    return any(_stated_of(body, condition))


def let(text: str, value: Expr) -> Expr:
    return node(LET, value.kind, value, value=text)


def holds_of(tensor: Expr) -> Expr | None:
    while tensor.op.transparent and tensor.op is not HOLDS:
        tensor = tensor.args[0]
    return tensor if tensor.op is HOLDS else None


# Logic


def _comparison(name: str, symbol: str) -> Primitive:
    form = _infix(symbol, 5)
    return Primitive(name, getattr(operator, name), cpp=form, tile=_on_tiles(name), python=form)


LT, LE, GT, GE = (_comparison(*c) for c in (("lt", "<"), ("le", "<="), ("gt", ">"), ("ge", ">=")))
EQ, NE = _comparison("eq", "=="), _comparison("ne", "!=")
COMPARISONS = (LT, LE, GT, GE, EQ, NE)
NOT = Primitive(
    "not",
    operator.not_,
    cpp=Syntax("!{0:9}", 8),
    tile="tile.negation({0})",
    python=Syntax("not {0:8}", 4),
)
AND = Primitive("and", cpp=_infix("&&", 3), python=_infix("and", 3), lazy=True)
OR = Primitive("or", cpp=_infix("||", 2), python=_infix("or", 2), lazy=True)
BELOW = Primitive(  # 0 <= index < size
    "below",
    lambda at, size: 0 <= at < size,
    cpp=Syntax("jf::below({0}, {1})"),
    tile=_on_tiles("below"),
    python=Syntax("_support.below({0}, {1})"),
)


def _cpp_choice(e: Expr) -> Syntax:
    literals = e.kind is Kind.INT and e.args[1].op is e.args[2].op is CONST
    return Syntax("{0:2} ? " + ("i64{{{1}}}" if literals else "{1:2}") + " : {2:2}", 1)


_CHOICE: dict[str, Any] = {
    "cpp": _cpp_choice,
    "span": lambda e: (min(a.low for a in e.args[1:]), max(a.high for a in e.args[1:])),
    "derivative": lambda e, g: (None, g, g),
    "chosen": lambda e: (None, e.args[0], negation(e.args[0])),
    "costly": True,
}
IF = Primitive("if", python=Syntax("{1:2} if {0:2} else {2:2}", 1), lazy=True, **_CHOICE)
# Evaluates both arms: for a condition along a row, or on floats that a kernel may round otherwise.
SELECT = Primitive("select", lambda test, a, b: a if test else b, **_CHOICE)

_OPPOSITES = {LT: GE, GE: LT, GT: LE, LE: GT, EQ: NE, NE: EQ}


def test(op: Primitive, *operands: Expr) -> Expr:
    return node(op, Kind.BOOL, *operands)


def negation(operand: Expr) -> Expr:
    if operand.op is CONST:
        return const(not operand.value)
    if operand.op in _OPPOSITES and operand.args[0].kind not in FLOATS:  # NaN has no opposite
        return test(_OPPOSITES[operand.op], *operand.args)
    return operand.args[0] if operand.op is NOT else test(NOT, operand)


def _connect(op: Primitive, neutral: Expr, operands: Iterable[Expr]) -> Expr:
    result = neutral
    for operand in operands:
        if result is neutral:
            result = operand
        elif operand is not neutral and operand is not result and result.op is not CONST:
            result = test(op, result, operand)
    return result


def both(*operands: Expr) -> Expr:
    return _connect(AND, TRUE, operands)


def either(*operands: Expr) -> Expr:
    return _connect(OR, FALSE, operands)


def any_of(conditions: Iterable[Expr]) -> Expr:
    """`either`, with each condition only in its first place."""
    return either(*dict.fromkeys(conditions))


def conjuncts(condition: Expr) -> tuple[Expr, ...]:
    if condition.op is AND:
        return conjuncts(condition.args[0]) + conjuncts(condition.args[1])
    return () if condition is TRUE else (condition,)


def choice(condition: Expr, a: Expr, b: Expr) -> Expr:
    if condition.op is CONST:
        return a if condition.value else b
    return node(IF, a.kind, condition, a, b)


# Arithmetic


def wrapped(value: int, kind: Kind) -> int:
    low = kind.limits[0]
    return (value - low) % (1 << 64) + low


def exact_span(op: Primitive, a: Expr, b: Expr) -> Span:
    """The range of a sum, difference or product, before it is cut to 64 bits."""
    assert op.value is not None
    corners = [op.value(x, y) for x in (a.low, a.high) for y in (b.low, b.high)]
    return min(corners), max(corners)


def _arithmetic(name: str, symbol: str, precedence: int, **more: Any) -> Primitive:
    form = _infix(symbol, precedence)
    return Primitive(
        name,
        getattr(operator, name),
        cpp=form,
        tile=_on_tiles(name),
        python=form,
        span=lambda e: exact_span(e.op, *e.args),
        **more,
    )


ADD = _arithmetic(
    "add",
    "+",
    6,
    ceilings=lambda e: [(e.args[0], e.args[1].high), (e.args[1], e.args[0].high)],
    derivative=lambda e, g: (g, g),
)
SUB = _arithmetic(
    "sub",
    "-",
    6,
    ceilings=lambda e: [(e.args[0], -e.args[1].low)],
    derivative=lambda e, g: (g, minus(g)),
)
MUL = _arithmetic("mul", "*", 7, derivative=lambda e, g: (mul(g, e.args[1]), mul(g, e.args[0])))


def _quotient(a: float, b: float) -> float:
    if b != 0:
        return a / b
    return math.nan if a == 0 or a != a else math.copysign(math.inf, a) * math.copysign(1, b)


QUOTIENT = Primitive(
    "quotient",
    _quotient,
    cpp=_infix("/", 7),
    python=Syntax("_support.quotient({0}, {1})"),
    derivative=lambda e, g: (over(g, e.args[1]), minus(mul(over(g, e.args[1]), e))),
)


_Binary = Callable[[Expr, Expr | float], Expr]


def _binary(op: Primitive) -> _Binary:
    """For operands of one kind. On integers, the caller answers for overflow."""
    return lambda a, b: node(op, a.kind, a, b if isinstance(b, Expr) else const(b, a.kind))


add: _Binary = _binary(ADD)
sub: _Binary = _binary(SUB)
mul: _Binary = _binary(MUL)
over: _Binary = _binary(QUOTIENT)


# Of a float. Unlike a difference from zero, it changes the sign of a zero too.
NEGATE: Primitive = Primitive(
    "negate",
    operator.neg,
    cpp=Syntax("-{0:9}", 8),
    vector=Syntax("-{0:9}", 8),
    python=Syntax("-{0:9}", 8),
    derivative=lambda e, g: (minus(g),),
)
SIGN = Primitive(  # of a float: 0 for a zero, and for NaN
    "sign",
    lambda x: float((x > 0) - (x < 0)),
    cpp=Syntax("jf::sign<{T}>({0})"),
    vector=Syntax("simd::sign({0})"),
    derivative=lambda e, g: (None,),
)
ABS = Primitive(  # of a float
    "abs",
    math.fabs,
    cpp=Syntax("::fabs({0})"),
    vector=Syntax("simd::abs({0})"),
    python=Syntax("_support.abs_of({0})"),
    derivative=lambda e, g: (mul(g, node(SIGN, e.kind, e.args[0])),),
)


def minus(value: Expr) -> Expr:
    if value.kind not in FLOATS:
        return sub(ZERO, value)
    return const(-value.value, value.kind) if value.op is CONST else node(NEGATE, value.kind, value)


def _division(name: str, symbol: str, value: Callable[[int, int], int], **more: Any) -> Primitive:
    """Python's: the quotient rounds down, and the remainder has the divisor's sign."""

    def cpp(e: Expr) -> Syntax:
        prepared = e.args[1].kind is Kind.DIVIDER
        return Syntax(f"{{1:9}}.{name}({{0}})" if prepared else f"jf::{name}<{{T}}>({{0}}, {{1}})")

    return Primitive(name, value, cpp=cpp, python=_infix(symbol, 7), costly=True, **more)


def _positive(e: Expr) -> bool:
    return e.args[1].kind is Kind.DIVIDER or e.args[1].low >= 0


def _divisor(e: Expr) -> Expr:
    return e.args[1].stripped.args[0] if e.args[1].stripped.op is DIVIDER else e.args[1]


DIV = _division(
    "div",
    "//",
    lambda a, b: a // b if b else 0,
    tile=_on_tiles("div"),
    span=lambda e: (0, e.args[0].high) if e.args[0].low >= 0 and _positive(e) else e.kind.limits,
    ceilings=lambda e: _at_most_first(e) if e.args[0].low >= 0 and _positive(e) else [],
)
MOD = _division(
    "mod",
    "%",
    lambda a, b: a % b if b else a,
    span=lambda e: (0, _divisor(e).high - 1) if _positive(e) else e.kind.limits,
    ceilings=lambda e: [(_divisor(e), -1)] if _positive(e) else [],
)
MULDIV = Primitive(
    "muldiv",
    lambda a, b, divisor: a * b // divisor if divisor else 0,
    cpp=Syntax("jf::muldiv({0}, {1}, {2})"),
    python=Syntax("_support.muldiv({0}, {1}, {2})"),
    costly=True,
)
MULHIGH = Primitive(
    "mulhigh",
    lambda a, b: a * b >> 64,
    cpp=Syntax("jf::mulhigh({0}, {1})"),
    python=Syntax("_support.mulhigh({0}, {1})"),
)
DIVIDER = Primitive("divider", lambda by: by, cpp=Syntax("jf::Divider({0})"))


def _extreme(pick: Callable[..., Any], beats: Primitive, **more: Any) -> Primitive:
    """A NaN beats any number. Of equal operands, or of two NaNs, the first is taken."""

    def chosen(e: Expr) -> tuple[Expr, Expr]:
        a, b = e.args
        if b.op is CONST:
            first = negation(test(beats, b, a))
        elif a.op is CONST:
            first = test(_OPPOSITES[beats], b, a)
        else:
            first = node(SELECT, Kind.BOOL, test(NE, a, a), TRUE, test(_OPPOSITES[beats], b, a))
        return first, negation(first)

    return Primitive(
        pick.__name__,
        lambda a, b: b if b != b else pick(a, b),
        cpp=Syntax(f"jf::{pick.__name__}<{{T}}>({{0}}, {{1}})"),
        vector=Syntax(f"simd::{pick.__name__}({{0}}, {{1}})"),
        tile=_on_tiles(pick.__name__),
        python=Syntax(f"_support.{pick.__name__}_of({{0}}, {{1}})"),
        span=lambda e: (pick(a.low for a in e.args), pick(a.high for a in e.args)),
        derivative=lambda e, g: (g, g),
        chosen=chosen,
        **more,
    )


MIN = _extreme(min, LT, ceilings=lambda e: [(arg, 0) for arg in e.args])
MAX = _extreme(max, GT)

# The node's value says which operation these two are about: ADD, SUB or MUL.
OVERFLOWS = Primitive(
    "overflows",
    meaning=lambda e: lambda a, b: (r := e.value.value(a, b)) != wrapped(r, e.args[0].kind),
    cpp=Syntax("jf::{value}_overflows<{A}>({0}, {1})"),
    python=lambda e: Syntax(
        f"_support.overflows({e.value.python.text}, unsigned={e.args[0].kind is Kind.UINT})"
    ),
)
WRAPPING = Primitive(
    "wrapping",
    meaning=lambda e: lambda a, b: wrapped(e.value.value(a, b), e.kind),
    cpp=Syntax("jf::wrapping_{value}<{T}>({0}, {1})"),
    python=lambda e: Syntax(
        f"_support.wrapped({e.value.python.text}, unsigned={e.kind is Kind.UINT})"
    ),
)


def _bitwise(name: str, symbol: str, span: Callable[[Expr], Span] | None = None) -> Primitive:
    """On 64 bits."""
    cpp = f"({{T}}({{0}}) {symbol} {{T}}({{1}}))" if symbol != "<<" else "{T}(u64({0}) << {1:7})"
    return Primitive(
        name.rstrip("_"),
        meaning=lambda e: lambda a, b: wrapped(getattr(operator, name)(a, b), e.kind),
        cpp=Syntax(cpp),
        span=span,
    )


def _masked(e: Expr) -> Span:
    masks = [side.high for side in e.args if side.low >= 0]
    return (0, min(masks)) if masks else e.kind.limits


BIT_AND = _bitwise("and_", "&", _masked)
BIT_OR = _bitwise("or_", "|")
BIT_XOR = _bitwise("xor", "^")
SHIFT_RIGHT = _bitwise("rshift", ">>", lambda e: (min(e.args[0].low, 0), max(e.args[0].high, 0)))
SHIFT_LEFT = _bitwise("lshift", "<<")
ONES = Primitive(  # (word, count): how many of the lowest `count` bits are set
    "ones",
    lambda word, count: (word % (1 << count)).bit_count(),
    cpp=Syntax("jf::ones({0}, {1})"),
    span=lambda e: (0, e.args[1].high),
)

CONVERT = Primitive(  # the same number
    "convert",
    meaning=lambda e: float if e.kind in FLOATS else int,
    cpp=Syntax("{T}({0})"),
    tile="{0}",
    python=lambda e: Syntax("_torch.sym_float({0})") if e.kind in FLOATS else Syntax("{0}", -1),
    span=_first,
    ceilings=_at_most_first,
    derivative=lambda e, g: (convert(g, e.args[0].kind) if e.args[0].kind in FLOATS else None,),
)
REINTERPRET = Primitive(  # the same bits
    "reinterpret",
    meaning=lambda e: lambda number: wrapped(number, e.kind),
    cpp=Syntax("{T}({0})"),
    tile="{0}",
    python=lambda e: Syntax(f"_support.wrapped({{0}}, unsigned={e.kind is Kind.UINT})"),
)


def is_root_of_natural(value: Expr) -> bool:
    """Whether a float is the square root of an integer that is not negative, and so no NaN."""
    square = value.stripped.args[0].stripped if value.stripped.op is SQRT else ZERO
    return square.op is CONVERT and square.args[0].kind is Kind.INT and square.args[0].low >= 0


LARGEST_ROOT = 1 << 32
TRUNCATE = Primitive(
    "truncate",
    int,
    cpp=Syntax("i64({0})"),
    span=lambda e: (0, LARGEST_ROOT) if is_root_of_natural(e.args[0]) else e.kind.limits,
)


def convert(value: Expr, kind: Kind) -> Expr:
    if value.kind is kind:
        return value
    if value.op is CONST and (kind in FLOATS or kind.limits[0] <= value.value <= kind.limits[1]):
        return const(value.value, kind)
    return node(CONVERT, kind, value)


# Functions of floats. Each but `normal_cdf` is a function of the language, by its name.

FUNCTIONS: dict[str, Primitive] = {}


def _function(
    value: Callable[[float], float],
    slope: Callable[[Expr, Expr], Expr],
    cpp: str = "",
    vector: bool = False,
) -> Primitive:
    """`slope` gives the derivative from the operand and the result. With `vector`, the function is
    also in templates/cpu/simd/functions.h."""
    name = value.__name__.lstrip("_")
    FUNCTIONS[name] = Primitive(
        name,
        value,
        cpp=Syntax(cpp or f"::{name}({{0}})"),
        vector=Syntax(f"simd::{name}({{0}})") if vector else None,
        derivative=lambda e, g: (mul(g, slope(e.args[0], e)),),
        costly=True,
    )
    return FUNCTIONS[name]


def apply(function: Primitive, *operands: Expr) -> Expr:
    return node(function, operands[0].kind, *operands)


def _like(model: Expr, value: float) -> Expr:
    return const(value, model.kind)


def _sqrt(x: float) -> float:
    return math.nan if x < 0 else math.sqrt(x)


def _exp(x: float) -> float:
    return math.inf if x > 709.782712893384 else math.exp(x)


def _log(x: float) -> float:
    return math.nan if x < 0 else -math.inf if x == 0 else math.log(x)


def _log1p(x: float) -> float:
    return math.nan if x < -1 else -math.inf if x == -1 else math.log1p(x)


def _expm1(x: float) -> float:
    return math.inf if _exp(x) == math.inf else math.expm1(x)


def _sin(x: float) -> float:
    return math.nan if math.isinf(x) else math.sin(x)


def _cos(x: float) -> float:
    return math.nan if math.isinf(x) else math.cos(x)


def _normal_cdf(x: float) -> float:
    return math.erfc(-x * math.sqrt(0.5)) / 2


def _normal_density(x: Expr) -> Expr:
    """The vector form of `normal_cdf` has the same exponential, so a kernel computes it once."""
    return mul(apply(EXP, mul(mul(x, x), -0.5)), 1 / math.sqrt(2 * math.pi))


def _sigmoid(x: float) -> float:
    return 1 / (1 + _exp(-x))


def _pow(x: float, y: float) -> float:
    """As in C, where Python would raise."""
    try:
        return math.pow(x, y)
    except (OverflowError, ValueError):
        if x < 0 and y % 1:
            return math.nan
        return math.copysign(math.inf, x) if y % 2 == 1 else math.inf


def _power_form(power: Expr) -> tuple[Callable[[float, float], float], str]:
    """Its value and its C++. As in torch, a literal 0.5 or -0.5 takes a square root, which differs
    from C's power at -0.0 and -inf."""
    exponent = power.args[1].value if power.args[1].op is CONST else None
    if exponent == 0.5:
        return lambda x, _: _sqrt(x), "::sqrt({0})"
    if exponent == -0.5:
        return lambda x, _: _quotient(1, _sqrt(x)), "(1 / ::sqrt({0}))"
    return _pow, "::pow({0}, {1})"


def _one_less(exponent: Expr) -> Expr:
    return _like(exponent, exponent.value - 1) if exponent.op is CONST else sub(exponent, 1)


def _operands_with_slope(power: Expr) -> tuple[Expr, Expr]:
    """As in torch, x ** 0 is flat in x, and 0 ** y in any y from 0 on. The formulas give NaN."""
    (base, exponent), zero = power.args, _like(power, 0)
    flat = node(SELECT, Kind.BOOL, test(EQ, base, zero), test(GE, exponent, zero), FALSE)
    return test(NE, exponent, zero), negation(flat)


SQRT = _function(_sqrt, lambda x, y: over(_like(x, 0.5), y), vector=True)
EXP = _function(_exp, lambda x, y: y, vector=True)
LOG = _function(_log, lambda x, y: over(_like(x, 1), x), vector=True)
TANH = _function(math.tanh, lambda x, y: sub(_like(x, 1), mul(y, y)), vector=True)
SIGMOID = _function(
    _sigmoid, lambda x, y: mul(y, sub(_like(x, 1), y)), "jf::sigmoid({0})", vector=True
)
ERF = _function(
    math.erf, lambda x, y: mul(apply(EXP, minus(mul(x, x))), 2 / math.sqrt(math.pi)), vector=True
)
LOG1P = _function(_log1p, lambda x, y: over(_like(x, 1), add(x, 1)), vector=True)
EXPM1 = _function(_expm1, lambda x, y: add(y, 1), vector=True)
SIN: Primitive = _function(_sin, lambda x, y: apply(COS, x), vector=True)
COS: Primitive = _function(_cos, lambda x, y: minus(apply(SIN, x)), vector=True)
NORMAL_CDF = _function(
    _normal_cdf,
    lambda x, y: _normal_density(x),
    "(::erfc({0:7} * {T}(-0.7071067811865476)) / 2)",
    vector=True,
)
POW: Primitive = Primitive(
    "pow",
    meaning=lambda e: _power_form(e)[0],
    cpp=lambda e: Syntax(_power_form(e)[1]),
    vector=Syntax("simd::pow({0}, {1})"),
    derivative=lambda e, g: (
        mul(g, mul(e.args[1], apply(POW, e.args[0], _one_less(e.args[1])))),
        mul(g, mul(e, apply(LOG, e.args[0]))),
    ),
    chosen=_operands_with_slope,
    costly=True,
)

# Activations. Each costs one operation, so none is among the `FUNCTIONS`.

RELU = Primitive(  # unlike `max(x, 0.0)`, it has no slope at 0
    "relu",
    lambda x: 0.0 if x < 0 else x,
    cpp=Syntax("jf::max<{T}>({0}, 0)"),
    vector=Syntax("simd::relu({0})"),
    derivative=lambda e, g: (
        node(SELECT, g.kind, test(LE, e.args[0], _like(e, 0)), _like(g, 0), g),
    ),
)
SILU = Primitive(  # (x, sigmoid(x)): their product, whose slope takes one multiplication
    "silu",
    operator.mul,
    cpp=MUL.cpp,
    vector=_infix("*", 7),
    derivative=lambda e, g: (mul(g, add(e.args[1], mul(e, sub(_like(e, 1), e.args[1])))), None),
)

# Tensors and lists


def _measure(name: str, value: Callable[..., int], cpp: str, python: str, **more: Any) -> Primitive:
    return Primitive(name, value, cpp=Syntax(cpp), python=Syntax(python), span=_size, **more)


SIZE = _measure("size", lambda t, dim: t.original.size(dim), "{0:9}.sizes[{1}]", "{0:9}.size({1})")
DIM = _measure("dim", lambda t: t.original.dim(), "{0:9}.dim", "{0:9}.dim()")
NUMEL = _measure("numel", lambda t: t.tensor.numel(), "{0:9}.numel()", "{0:9}.numel()")
# Its first size, which is the only one that a kernel can read.
ROWS = _measure("rows", lambda t: len(t.tensor), "{0:9}.rows", "{0:9}.size(0)")
COUNT = _measure("count", lambda items: len(items or ()), "{0:9}.size", "_support.count({0})")
# These three take a list that holds `at least 0`. The first two saturate.
LIST_SUM = _measure(
    "sum", lambda xs: min(sum(xs), INT_MAX), "jf::sum({0})", "_support.sum_of({0})", costly=True
)
PRODUCT = _measure(  # of the entries in [first, last) that exist
    "product",
    lambda xs, first, last: min(math.prod(xs[max(first, 0) : max(last, 0)]), INT_MAX),
    "jf::product({0}, {1}, {2})",
    "_support.product({0}, {1}, {2})",
    costly=True,
)
LARGEST = _measure(
    "largest",
    lambda xs: max(xs, default=0),
    "jf::largest({0})",
    "_support.largest({0})",
    costly=True,
)
GIVEN = Primitive(
    "given",
    lambda value: value is not None and value != [],
    cpp=Syntax("{0:9}.present"),
    python=Syntax("_support.given({0})"),
)
# (tensor, integer): whether its dtype holds the integer. The node's value is the range that all of
# the tensor's declared dtypes hold.
FITS = Primitive(
    "fits",
    lambda t, value: t is None or t.limits[0] <= value <= t.limits[1],
    cpp=Syntax("{0:9}.fits({1})"),
    python=Syntax("_support.fits({0}, {1})"),
)
# (tensor, model). If the node's value is true, the tensor must have the dtype in which rows of the
# model are computed.
SAME_DTYPE = Primitive(
    "same_dtype",
    meaning=lambda e: lambda t, model: t.dtype == (model.wide_dtype if e.value else model.dtype),
    cpp=lambda e: Syntax(
        "{0:9}.dtype == " + ("jf::wide({1:9}.dtype)" if e.value else "{1:9}.dtype"), 5
    ),
    python=lambda e: Syntax(
        "{0:9}.dtype == " + ("_support.wide({1})" if e.value else "{1:9}.dtype"), 5
    ),
)
HOLDS_DOUBLE = Primitive(  # a tensor that is present, or some item of a list
    "holds_double",
    lambda t: any(item and item.is_double for item in (t if isinstance(t, list) else [t])),
    cpp=Syntax("jf::holds_double({0})"),
)
ORIGIN = Primitive(  # (parts, part, position): where an element of a part is in the whole
    "origin",
    lambda parts, part, position: parts[part].origin + position,
    cpp=Syntax("{0:9}.origin({1}, {2})"),
    span=_size,
)


def _entry(items: list[Any], at: int) -> Any:
    if at < 0:  # Python would count from the end, and hide a missing guard
        raise IndexError(at)
    return items[at]


def _horner(*operands: int) -> int:
    position = operands[0]
    for size, at in zip(operands[1::2], operands[2::2], strict=True):
        position = position * size + at
    return position


def _horner_syntax(e: Expr) -> Syntax:
    text = "{0:7}"
    for at in range(1, len(e.args), 2):
        text = f"{f'({text})' if at > 1 else text} * {{{at}:8}} + {{{at + 1}:7}}"
    return Syntax(text, 6)


# (i, size, j, size, k...): the position of an element, from its indices and the later sizes.
AT = Primitive("at", _horner, cpp=_horner_syntax, span=_size)
_SUBSCRIPT = Syntax("{0:9}[{1}]")
ITEM = Primitive("item", _entry, cpp=_SUBSCRIPT, python=_SUBSCRIPT)
ENTRY = Primitive(
    "entry",
    _entry,
    cpp=_SUBSCRIPT,
    python=_SUBSCRIPT,
    span=_first,
    ceilings=lambda e: [(measure(LARGEST, e.args[0]), 0)] if e.low >= 0 else [],
    costly=True,
)


def _loaded(e: Expr) -> Span:
    fact = holds_of(e.args[0])
    return max(e.value[0], fact.value.low if fact else INT_MIN), e.value[1]


LOAD = Primitive(  # (tensor, position). Of an integer, its value is the range of the dtypes.
    "load",
    lambda t, at: _entry(t.elements, at),
    cpp=lambda e: Syntax("{T}({0:9}[{1}])") if e.kind is Kind.REAL else _SUBSCRIPT,
    tile=_on_tiles("load"),
    span=_loaded,
    ceilings=lambda e: [(limit, 0) for limit in (holds_of(e.args[0]) or ZERO).args[1:]],
    costly=True,
)
LOAD_BITS = Primitive(
    "bits",
    lambda t, at: _entry(t.elements, at) % (1 << t.bits),
    cpp=Syntax("{0:9}.bits({1})"),
    tile=_on_tiles("load"),
    costly=True,
)
SEARCH = Primitive(  # (table, key, size): the key is at least the first entry, if any
    "search",
    lambda table, key: (
        max(bisect.bisect_right(table.elements, key), min(len(table.elements), 1)) - 1
    ),
    cpp=lambda e: Syntax(
        "context.search({0}, {1})" if e.args[0].kind is Kind.SEARCHER else "jf::search({0}, {1})"
    ),
    tile=_on_tiles("search"),
    span=lambda e: (0 if e.args[2].low > 0 else -1, e.args[2].high - 1),
    ceilings=lambda e: [(e.args[2], -1)],
    evaluated=2,
    costly=True,
)
FIRST = Primitive(  # the first entry of a tensor, or 0 if it is empty
    "first",
    lambda t: t.elements[0] if t.elements else 0,
    cpp=Syntax("{0:9}.rows ? {0:9}[0] : 0", 1),
    span=_size,
    costly=True,
)
SEARCHER = Primitive("searcher", lambda table: table, cpp=Syntax("jf::Searcher({0})"))
MERGED = Primitive(  # (tensor, count): with its first `count` dimensions as one
    "merged", lambda t, dims: t and t.merged(dims), cpp=Syntax("{0:9}.merged({1})")
)
INDEXED = (LOAD, LOAD_BITS, ENTRY, ITEM)  # (base, index): the index must be in bounds
READS = (*INDEXED, FIRST, SEARCH, SEARCHER)


def measure(op: Primitive, *operands: Expr) -> Expr:
    """A node whose value is a signed integer."""
    return node(op, Kind.INT, *operands)


def at(indices: Iterable[Expr], shape: Iterable[Expr]) -> Expr:
    """The position of an element, in a tensor that is laid out row by row."""
    operands = [e for pair in zip(shape, indices, strict=True) for e in pair][1:]
    return measure(AT, *operands) if operands[1:] else operands[0]


def indices_of(position: Expr) -> tuple[Expr, ...]:
    return position.args[::2] if position.op is AT else (position,)


def is_transposed(position: Expr) -> bool:
    """Whether it has a column that is not its last index. Only a load can have such a position."""
    return bool(position.column) and not indices_of(position)[-1].column


def later_sizes(position: Expr) -> tuple[Expr, ...]:
    """The size that goes with each of its indices but the first."""
    return position.args[1::2] if position.op is AT else ()


# Loops


def _position_ceilings(e: Expr) -> list[Bound]:
    var, start = e.args
    if var.stripped.op is BLANK:
        return []
    return [(var, -start.low), (sub(var.stripped.stop, start), -1)]


POSITION = Primitive(  # (variable, start): its place within its range
    "position",
    operator.sub,
    cpp=SUB.cpp,
    tile=SUB.tile,
    span=lambda e: (0, e.args[0].high - e.args[1].low),
    ceilings=_position_ceilings,
)
# (first, body, accumulator, variable): the body, applied to its own result in each iteration.
FOLD = Primitive("fold", binds=2)
# (*loop variables, column?): a state of the step, which its value names. See recurrences.py.
STATE = Primitive("state", reorders=True)


@dataclass(frozen=True)
class Reducer:
    """The value of a REDUCE. Sums of integers saturate, and `max` and `min` keep a NaN."""

    name: str
    of_floats: float  # with no terms
    of_integers: int
    combine: Callable[[Any, Any], Any]

    def identity(self, kind: Kind) -> Expr:
        if kind is Kind.BOOL:
            return const(bool(self.of_integers))
        return const(self.of_floats if kind in FLOATS else self.of_integers, kind)

    def __repr__(self) -> str:
        return self.name


SUM = Reducer("sum", 0.0, 0, operator.add)
GREATEST = Reducer("max", -math.inf, INT_MIN, lambda a, b: b if b != b or b > a else a)
LEAST = Reducer("min", math.inf, INT_MAX, lambda a, b: b if b != b or b < a else a)
ALL = Reducer("all", 1.0, 1, operator.and_)  # of bools; it evaluates every term
ANY = Reducer("any", 0.0, 0, operator.or_)


def _reduced(e: Expr) -> Span:
    term, var = e.args
    if e.value is not SUM:
        return min(term.low, e.value.of_integers), max(term.high, e.value.of_integers)
    terms = min(max(var.stop.high - var.start.low, 0), 1 << 62)  # a longer loop would never end
    return min(term.low, 0) * terms, max(term.high, 0) * terms


REDUCE = Primitive("reduce", span=_reduced, binds=1, reorders=True, costly=True)  # (term, variable)


def reduce(reducer: Reducer, term: Expr, var: Expr) -> Expr:
    return node(REDUCE, term.kind, term, var, value=reducer)


def position(var: Expr) -> Expr:
    return var if var.start is ZERO else measure(POSITION, var, var.start)
