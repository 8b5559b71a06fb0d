"""Prints types, text, expressions and statements as C++, for every device."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping

from ..dtypes import DType
from ..ir import primitives as p
from ..ir.analysis import root_name
from ..ir.expr import Expr, Kind, node
from ..ir.graph import Op
from ..ir.syntax import Printed, Printer, atom
from ..ir.tensor import Tensor
from ..kernel import statements as s
from ..kernel.names import Names
from ..kernel.statements import LoopKind
from ..kernel.targets import NUMBERS, TYPES, Target, combiner
from .launches import Call

_HOST_TYPES = {
    Kind.TENSOR: "jf::Tensor",
    Kind.TENSORS: "jf::TensorList",
    Kind.INTS: "jf::Ints",
    Kind.RUNS: "jf::Segments",
    Kind.DIVIDER: "jf::Divider",
    Kind.SEARCHER: "jf::Searcher",
}
_UNROLLING = {1: "JF_ROLLED ", None: ""}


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


def indented(lines: Iterable[str], by: int = 2) -> Iterator[str]:
    return (" " * by + line if line else line for line in lines)


class Messages:
    """The failures of a step, or those of an op's host code, each with a name of its own."""

    def __init__(self) -> None:
        self.names: dict[str, str] = {}  # by message

    def name(self, failure: s.Fail) -> str:
        """C++ receives every value as 64 bits, so the text marks those that are unsigned."""

        def mark(match: re.Match[str]) -> str:
            unsigned = match[1] and failure.values[int(match[1])].kind is Kind.UINT
            return f"{{{match[1]}u}}" if unsigned else match[0]

        text = re.sub(r"\{\{|\}\}|\{(\d)\}", mark, failure.message)
        if text not in self.names:
            self.names[text] = Names(self.names.values()).fresh(failure.name)
        return self.names[text]


class CppPrinter(Printer):
    """`fixed` has the template parameters that stand for the dtypes of some arguments.

    `fail` is how a failed check leaves the function, with `{}` for its name and values.
    """

    def __init__(
        self,
        op: Op,
        names: Names,
        target: Target = NUMBERS,
        fixed: Mapping[str, str] | None = None,
        fail: str = "call.fail(Failure::{});",
    ) -> None:
        self.op, self.names, self.target, self.fixed, self.fail = (
            op,
            names,
            target,
            fixed or {},
            fail,
        )
        self.messages = Messages()

    def _elements(self, tensor: Tensor) -> str:
        if parameter := self.fixed.get(tensor.dtype_source.name):
            return parameter
        readable = tensor.element_kind is not None
        return ", ".join(dtype.cpp for dtype in tensor.dtypes) if readable else ""

    def type(self, value: Expr) -> str:
        """As a kernel has it."""
        if value.kind in (Kind.TENSOR, Kind.TENSORS):
            view = "Array" if value.kind is Kind.TENSOR else "List"
            return f"jf::{view}<{self._elements(self.op.tensors[root_name(value)])}>"
        return self.host_type(value)

    def host_type(self, value: Expr) -> str:
        optional = (arg.name for arg in self.op.args if arg.optional)
        if value.kind in TYPES and value.op is p.NAME and value.name in optional:
            return f"jf::Maybe<{TYPES[value.kind]}>"
        return TYPES.get(value.kind) or _HOST_TYPES[value.kind]

    def parameter(self, value: Expr) -> str:
        kind = self.host_type(value)
        return f"{kind} {self(value)}" if kind in TYPES.values() else f"const {kind}& {self(value)}"

    def initializer(self, value: Expr) -> str:
        """Of a kernel's member, from the host's value."""
        is_list = value.kind in (Kind.INTS, Kind.TENSORS)
        return f"device.share({self(value)})" if is_list else self(value)

    def printed(self, expr: Expr) -> Printed:
        if expr.op.variable:
            return atom(self.names[expr.name])
        assert expr.op.cpp is not None, expr
        own = self.type(expr) if expr.op is p.BLANK else TYPES.get(expr.kind, "")
        first = TYPES.get(expr.args[0].kind, "") if expr.args else ""
        return self.formatted(expr.op.cpp, expr, T=own, A=first)

    def listed(self, values: Iterable[Expr | Call]) -> str:
        return ", ".join(map(self.argument, values))

    def argument(self, code: Expr | Call) -> str:
        if isinstance(code, Expr):
            return self(code)
        args = self.listed(code.args)
        return f"{code.function}({args})" if code.function else f"{{{args}}}"

    def lines(self, block: Iterable[s.Statement]) -> list[str]:
        return [line for statement in block for line in self._statement(statement)]

    def _statement(self, statement: s.Statement) -> Iterator[str]:
        match statement:
            case s.Define(name, value, mutable):
                yield f"{self._declared(name, mutable)} = {self(value)};"
            case s.Allocate(name, space, start, stop, slot):
                yield self.target.declarations[space].format(
                    name=self(name),
                    type=TYPES[name.kind],
                    start=self(start),
                    stop=self(stop),
                    slot=slot,
                )
            case s.Assign(target, value):
                yield f"{self(target)} = {self(value)};"
            case s.Accumulate(target, p.SUM, term):
                yield f"{self(target)} += {self(term)};"
            case s.Accumulate(target, reducer, term):
                combined = node(combiner(reducer), target.kind, target, term)
                yield f"{self(target)} = {self(combined)};"
            case s.Store(tensor, position, value):
                yield f"{self.operand(tensor)}.store({self(position)}, {self(value)});"
            case s.Fail(values=values):
                yield self.fail.format(
                    ", ".join([self.messages.name(statement), *map(self, values)])
                )
            case s.Return(value):
                yield f"return {self(value)};" if value else "return;"
            case s.If(condition, body, otherwise, likely):
                test = f"JF_LIKELY({self(condition)})" if likely else self(condition)
                if otherwise:
                    yield from (f"if ({test}) {{", *indented(self.lines(body)))
                    yield from self._braced("} else", otherwise)
                else:
                    yield from self._controlled(f"if ({test})", body)
            case s.Loop():
                yield from self._loop(statement)
            case s.Function(name, parameter, body):
                kind = TYPES.get(parameter.kind, "const auto&")
                head = f"const auto {self(name)} = [&]({kind} {self(parameter)}) JF_LAMBDA"
                yield from self._braced(head, body, ";")
            case s.Intrinsic():
                yield from self._intrinsic(statement)

    def _declared(self, name: Expr, mutable: bool = False) -> str:
        declared = f"{TYPES.get(name.kind, 'auto')} {self(name)}"
        return declared if mutable else f"const {declared}"

    def _braced(self, head: str, body: s.Block, end: str = "") -> list[str]:
        return [f"{head} {{", *indented(self.lines(body)), f"}}{end}"]

    def _controlled(self, head: str, body: s.Block) -> list[str]:
        """A body of one simple statement stays on the line of its head."""
        lines = self.lines(body)
        if len(lines) == 1 and not isinstance(body[0], s.Define):
            return [f"{head} {lines[0]}"]
        return [f"{head} {{", *indented(lines), "}"]

    def _loop(self, loop: s.Loop) -> Iterator[str]:
        counter, start, total = self(loop.counter), self(loop.start), loop.total
        if total:
            identity = total.reducer.identity(total.name.kind)
            if total.width:
                yield f"{self(total.name)}.fill({self(total.width)}, {self(identity)});"
            else:
                yield from self._statement(s.Define(total.name, identity, mutable=True))
        if loop.kind is LoopKind.UNROLLED:
            yield from self._controlled(f"JF_EACH({counter}, {self(loop.stop)})", loop.body)
            return
        if loop.kind is LoopKind.TEAM:
            head = f"auto {counter} = {start}; {counter}.remains(); {counter}.advance()"
        else:
            head = f"i64 {counter} = {start}; {counter} < {self.operand(loop.stop, 6)}; ++{counter}"
        yield from self._braced(f"{_UNROLLING[loop.unroll]}for ({head})", loop.body)

    def _intrinsic(self, call: s.Intrinsic) -> list[str]:
        result = f"{self._declared(call.result)} = " if call.result else ""
        head = f"{result}{self(call.function)}({self.listed(call.args)}"
        if not call.parameters:
            return [f"{head});"]
        parameters = ", ".join(f"{kind} {self(name)}" for kind, name in call.parameters)
        capture, attribute = ("=", "JF_CHUNK") if call.threads else ("&", "JF_LAMBDA")
        return self._braced(
            f"{head}{', ' * bool(call.args)}[{capture}]({parameters}) {attribute}", call.body, ");"
        )
