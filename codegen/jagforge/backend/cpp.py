"""Prints names, types, text, expressions and statements as C++."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping

from ..dtypes import DType
from ..ir import primitives as p
from ..ir.analysis import root_name, unused_name
from ..ir.expr import Expr, Kind
from ..ir.graph import Op
from ..ir.syntax import Printed, Printer
from ..ir.tensor import Tensor
from .launches import Call
from .linear import Answer, Assign, Define, Fail, If, Line, Repeat
from .variants import Axis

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
    accumulate merge complete for_written Use steps real validate simd Vec Lanes Columns
    compute_tile classify_tile""".split()
)
SCALAR_TYPES = {
    Kind.BOOL: "bool",
    Kind.INT: "i64",
    Kind.UINT: "u64",
    Kind.FLOAT: "double",
    Kind.REAL: "real",
}
_OTHER_TYPES = {
    Kind.INTS: "jf::Ints",
    Kind.RUNS: "jf::Segments",
    Kind.DIVIDER: "jf::Divider",
    Kind.SEARCHER: "jf::Searcher",
}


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


def indented(lines: Iterable[str], by: int = 2) -> Iterator[str]:
    return (" " * by + line if line else line for line in lines)


class Messages:
    """The failures of a step, or those of an op's host code, each with a name of its own."""

    def __init__(self) -> None:
        self.names: dict[str, str] = {}  # by message

    def name(self, failure: Fail) -> str:
        """C++ receives every value as 64 bits, so the text marks those that are unsigned."""

        def mark(match: re.Match[str]) -> str:
            unsigned = match[1] and failure.values[int(match[1])].kind is Kind.UINT
            return f"{{{match[1]}u}}" if unsigned else match[0]

        text = re.sub(r"\{\{|\}\}|\{(\d)\}", mark, failure.message)
        if text not in self.names:
            self.names[text] = unused_name(failure.name, self.names.values())
        return self.names[text]


class CppPrinter(Printer):
    """`fail` is how a failed check leaves the function, with `{}` for its name and values."""

    def __init__(self, op: Op, axes: Iterable[Axis] = (), fail: str = "call.fail({});") -> None:
        self.op = op
        self.fixed: Mapping[str, Axis] = {axis.argument: axis for axis in axes if axis.dtypes}
        self.fail = fail
        self.messages = Messages()

    def elements(self, tensor: Tensor) -> str:
        if axis := self.fixed.get(tensor.dtype_source.name):
            return template_parameter(axis)
        readable = tensor.element_kind is not None
        return ", ".join(dtype.cpp for dtype in tensor.dtypes) if readable else ""

    def type(self, value: Expr) -> str:
        """As a kernel has it."""
        if value.kind in (Kind.TENSOR, Kind.TENSORS):
            view = "Array" if value.kind is Kind.TENSOR else "List"
            return f"jf::{view}<{self.elements(self.op.tensors[root_name(value)])}>"
        return self.host_type(value)

    def host_type(self, value: Expr) -> str:
        if value.kind in (Kind.TENSOR, Kind.TENSORS):
            return "jf::Tensor" if value.kind is Kind.TENSOR else "jf::TensorList"
        optional = (arg.name for arg in self.op.args if arg.optional)
        if value.kind in SCALAR_TYPES and value.op is p.NAME and value.name in optional:
            return f"jf::Maybe<{SCALAR_TYPES[value.kind]}>"
        return SCALAR_TYPES.get(value.kind) or _OTHER_TYPES[value.kind]

    def printed(self, expr: Expr) -> Printed:
        assert expr.op.cpp is not None, expr
        own = self.type(expr) if expr.op is p.BLANK else SCALAR_TYPES.get(expr.kind, "")
        first = SCALAR_TYPES.get(expr.args[0].kind, "") if expr.args else ""
        name = identifier(expr.value) if isinstance(expr.value, str) else ""
        return self.formatted(expr.op.cpp, expr, T=own, A=first, name=name)

    def operand_code(self, code: Expr | Call) -> str:
        if isinstance(code, Expr):
            return self(code)
        args = ", ".join(map(self.operand_code, code.args))
        return f"{code.function}({args})" if code.function else f"{{{args}}}"

    def lines(self, lines: Iterable[Line], answer: str = "return true;") -> Iterator[str]:
        for line in lines:
            match line:
                case Define(name, value, mutable):
                    declared = "const " * (not mutable) + SCALAR_TYPES.get(value.kind, "auto")
                    yield f"{declared} {identifier(name)} = {self(value)};"
                case Assign(name, value):
                    yield f"{identifier(name)} = {self(value)};"
                case Fail(values=values):
                    yield self.fail.format(
                        ", ".join([self.messages.name(line), *map(self, values)])
                    )
                case Answer(values):
                    yield from (f"result.{identifier(k)} = {self(v)};" for k, v in values.items())
                    yield answer
                case Repeat(counter, start, stop, body):
                    i = identifier(counter)
                    yield f"for (i64 {i} = {self(start)}; {i} < {self.operand(stop, 6)}; ++{i}) {{"
                    yield from (*indented(self.lines(body, answer)), "}")
                case If(condition, [Fail() as failure], ()):
                    yield f"if ({self(condition)}) {next(self.lines([failure]))}"
                case If(condition, then, otherwise, likely):
                    yield "if ({}) {{".format(
                        f"JF_LIKELY({self(condition)})" if likely else self(condition)
                    )
                    yield from indented(self.lines(then, answer))
                    yield from ("} else {", *indented(self.lines(otherwise, answer))) * bool(
                        otherwise
                    )
                    yield "}"
