"""Prints names, types, text and expressions as C++."""

from __future__ import annotations

import re

from .. import expr as ex
from ..dtypes import DType
from ..expr import Expr, Kind
from ..model import Argument, Op, Tensor
from ..plan import OpPlan, StepPlan
from ..plan.lift import root_name
from ..plan.linear import Fail, failures
from ..plan.variants import Axis
from .precedence import Printed, Printer, atom

_RESERVED = frozenset(
    """alignas alignof and_eq asm auto bitand bitor bool case catch char char8_t char16_t char32_t
    compl concept const consteval constexpr constinit const_cast co_await co_return co_yield
    decltype default delete do double dynamic_cast enum explicit export extern float friend goto
    inline int long mutable namespace new noexcept not_eq nullptr operator or_eq private protected
    public register reinterpret_cast requires short signed sizeof static static_assert static_cast
    struct switch template this thread_local throw typedef typeid typename typeof union unsigned
    using virtual void volatile wchar_t xor xor_eq errno linux unix stdin stdout stderr offsetof
    math_errhandling threadIdx blockIdx blockDim gridDim warpSize i64 u64 jf std run call device
    lane lifted result step lift store compute classify check_total report_repeat messages Lane
    Lifted Values Modes classify_needs_segment may_overrun report_overflow Sums finish patterns
    accumulate merge complete for_written Use""".split()
)
_SCALAR_TYPES = {Kind.BOOL: "bool", Kind.INT: "i64", Kind.UINT: "u64", Kind.FLOAT: "double"}
_INFIX = {
    **{"or": ("||", 2), "and": ("&&", 3), "eq": ("==", 5), "ne": ("!=", 5)},
    **{"lt": ("<", 5), "le": ("<=", 5), "gt": (">", 5), "ge": (">=", 5)},
    **{"add": ("+", 6), "sub": ("-", 6), "mul": ("*", 7), "quotient": ("/", 7)},
}
_MEMBERS = {
    "given": "present",
    "unwrap": "value",
    "dim": "dim",
    "numel": "numel()",
    "count": "size",
    "rows": "rows",
}
_METHODS = {"load_unsigned": "bits", "fits": "fits", "origin": "origin"}


def identifier(name: str) -> str:
    """The name itself, unless C++, a likely macro or the generated code has a use for it."""
    macro_like = re.fullmatch(r"[A-Z][A-Z0-9_]{2,}|u?int\d+_t|cuda[A-Z]\w*|Step\d.*", name)
    return f"{name}_" if name in _RESERVED or (macro_like and not name.endswith("_")) else name


def string(text: str) -> str:
    printable = range(32, 127)
    escaped = (
        chr(b) if b in printable and b not in b'"\\?' else f"\\{b:03o}" for b in text.encode()
    )
    return f'"{"".join(escaped)}"'


def comment(text: str) -> str:
    """Text for a `//` line: it must neither end the line nor continue it."""
    return " ".join(text.split()).replace("\\", "/").replace("??", "? ?")


def dtype_constant(dtype: DType) -> str:
    return f"jf::DType::{dtype.name.capitalize()}"


def template_parameter(axis: Axis) -> str:
    return f"{axis.argument}_t_" if axis.dtypes else identifier(axis.argument)


class CppPrinter(Printer):
    """The C++ of one op. Templates call its methods."""

    def __init__(self, plan: OpPlan) -> None:
        self.op: Op = plan.op
        self.messages = list(dict.fromkeys(map(self._message, plan.failures)))

    def _message(self, failure: Fail) -> str:
        """C++ receives every value as 64 bits, so the text marks those that are unsigned."""

        def mark(match: re.Match[str]) -> str:
            unsigned = match[1] and failure.values[int(match[1])].kind is Kind.UINT
            return f"{{{match[1]}u}}" if unsigned else match[0]

        return f"{self.op.name}: " + re.sub(r"\{\{|\}\}|\{(\d)\}", mark, failure.message)

    def failure(self, failure: Fail) -> str:
        site = self.messages.index(self._message(failure))
        return ", ".join([str(site), *map(self, failure.values)])

    def site(self, step: StepPlan, name: str) -> int:
        """The message of a function that does nothing but fail."""
        function = next(function for function in step.functions if function.name == name)
        return self.messages.index(self._message(failures(function.lines)[0]))

    def elements(self, tensor: Tensor, step: StepPlan | None = None) -> str:
        source = tensor.dtype_source.name
        fixed = [a for a in (step.axes if step else ()) if a.argument == source and a.dtypes]
        if fixed:
            return template_parameter(fixed[0])
        readable = len({d.family for d in tensor.dtypes}) == 1 and tensor.dtypes[0].cpp
        return ", ".join(dtype.cpp for dtype in tensor.dtypes) if readable else ""

    def type(self, value: Expr, step: StepPlan | None = None) -> str:
        if value.kind in _SCALAR_TYPES:
            maybe = value.op == "name" and any(
                a.optional and a.name == value.value for a in self.op.args
            )
            scalar = _SCALAR_TYPES[value.kind]
            return f"jf::Maybe<{scalar}>" if maybe else scalar
        if value.kind in (Kind.TENSOR, Kind.TENSORS):
            tensor = self.op.tensors[root_name(value.args[1] if value.op == "if" else value)]
            view = "Array" if value.kind is Kind.TENSOR else "List"
            return f"jf::{view}<{self.elements(tensor, step)}>"
        return {Kind.INTS: "jf::Ints", Kind.DIVIDER: "jf::Divider"}.get(value.kind, "jf::Searcher")

    def scalar_type(self, kind: Kind) -> str:
        return _SCALAR_TYPES.get(kind, "")

    def getter(self, argument: Argument) -> str:
        """The method of `jf::Call` that gives the argument."""
        kind = argument.kind
        if kind in _SCALAR_TYPES:
            return f"{'maybe' if argument.optional else 'scalar'}<{_SCALAR_TYPES[kind]}>"
        return kind.name.lower()

    def printed(self, expr: Expr) -> Printed:
        op, args = expr.op, expr.args
        if op in _INFIX:
            return self.infix(*_INFIX[op], *args)
        if op in _MEMBERS:
            return atom(f"{self.operand(args[0])}.{_MEMBERS[op]}")
        if op in _METHODS:
            return self.call(f"{self.operand(args[0])}.{_METHODS[op]}", *args[1:])
        if op in ("div", "mod") and args[1].kind is Kind.DIVIDER:
            return self.call(f"{self(args[1])}.{op}", args[0])
        if op in ("div", "mod", "min", "max"):
            return self.call(f"jf::{op}<{_SCALAR_TYPES[expr.kind]}>", *args)
        if op in ("below", "muldiv", "mulhigh", "sum", "product", "largest"):
            return self.call(f"jf::{op}", *args)
        return self._special(expr)

    def _special(self, expr: Expr) -> Printed:
        args = expr.args
        match expr.op:
            case "name":
                return atom(identifier(expr.value))
            case "const":
                return atom(_constant(expr))
            case "lifted":
                return atom(f"lifted.{identifier(expr.value)}")
            case "mode":
                return atom(f"lane.in_mode(lifted, {expr.value})")
            case "blank" if expr.kind is Kind.TENSOR:
                return atom(f"jf::Array<{self.elements(self.op.tensors[expr.value])}>{{}}")
            case "blank":
                return atom(f"{self.type(expr)}{{}}")
            case "not":
                return Printed(f"!{self.operand(args[0])}", 8)
            case "if":
                test, a, b = (self.operand(arg, 2) for arg in args)
                if expr.kind is Kind.INT and args[1].op == args[2].op == "const":
                    a = f"i64{{{a}}}"
                return Printed(f"{test} ? {a} : {b}", 1)
            case "load" | "item":
                return atom(f"{self.operand(args[0])}[{self(args[1])}]")
            case "size":
                return atom(f"{self.operand(args[0])}.sizes[{self(args[1])}]")
            case "convert" | "reinterpret" | "wrap" if args[0].kind is expr.kind:
                return self.printed(args[0])
            case "convert" | "reinterpret":
                return self.call(_SCALAR_TYPES[expr.kind], *args)
            case "truncate":
                return self.call("i64", *args)
            case "sqrt" | "exp" | "log":
                return self.call(f"::{expr.op}", *args)
            case "bitwise":
                a, b = (self.call(_SCALAR_TYPES[expr.kind], arg).text for arg in args)
                return atom(f"({a} {expr.value} {b})")
            case "overflows":
                return self.call(
                    f"jf::{expr.value}_overflows<{_SCALAR_TYPES[args[0].kind]}>", *args
                )
            case "wrapping":
                return self.call(f"jf::wrapping_{expr.value}<{_SCALAR_TYPES[expr.kind]}>", *args)
            case "divider" | "searcher":
                return self.call(self.type(expr), *args)
            case "search":
                prepared = args[0].kind is Kind.SEARCHER
                return self.call("lane.search" if prepared else "jf::search", *args)
        raise NotImplementedError(expr.op)


def _constant(expr: Expr) -> str:
    if expr.kind is Kind.BOOL:
        return str(expr.value).lower()
    if expr.kind is Kind.UINT:
        return f"{expr.value}UL"
    named = {ex.INT_MIN: "INT64_MIN", ex.INT_MAX: "INT64_MAX"} if expr.kind is Kind.INT else {}
    return named.get(expr.value) or (f"({expr.value!r})" if expr.value < 0 else repr(expr.value))
