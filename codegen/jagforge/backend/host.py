"""An op's host program as C++: it checks, allocates and launches, the same on every device."""

from __future__ import annotations

from collections.abc import Iterator

from .. import dtypes
from ..ir import primitives as p
from ..ir.expr import Expr, Kind
from ..ir.graph import Allocate, Argument, Bind, Check, CheckDType, Op, Split, Statement, Total
from ..ir.sinks import UserSink
from ..ir.step import Step
from ..ir.tensor import Role, Tensor
from .cpp import SCALAR_TYPES, CppPrinter, comment, dtype_constant, identifier, indented, string
from .launches import launch_of
from .linear import failures, lines_of_check
from .steps import StepCode, StepTable


class HostProgram:
    """What op/op.h.j2 and each device's file lay out, for a lowered op."""

    def __init__(self, op: Op, table: StepTable) -> None:
        self.op = op
        self.defined: list[StepCode] = []
        self.declared: dict[str, StepCode] = {}
        self._table = table
        self._cpp = CppPrinter(op)
        checks = (s.value for s in op.program if isinstance(s, Check))
        for failure in (f for check in checks for f in failures(lines_of_check(check))):
            self._cpp.messages.name(failure)
        self.failures = list(self._cpp.messages.names.values())
        self._messages = list(self._cpp.messages.names)
        self.arguments = [self._argument(number, arg) for number, arg in enumerate(op.args)]
        self.body = [line for statement in op.program for line in self._statement(statement)]
        names = [identifier(result.name) for result in op.results]
        as_list = [f"call.give_as_list({{{', '.join(names)}}});"]
        self.results = as_list if op.returns_list else [f"call.give({name});" for name in names]

    @property
    def messages(self) -> list[str]:
        return [string(f"{self.op.label}: {message}") for message in self._messages]

    @property
    def schedules(self) -> list[str]:
        """The built-in kernels that it launches."""
        tuned = (
            s.sink for s in self.op.steps if not (s.sink.generated or isinstance(s.sink, UserSink))
        )
        return list(dict.fromkeys(sink.schedule for sink in tuned))

    @property
    def user_patterns(self) -> list[str]:
        sinks = (step.sink for step in self.op.steps)
        return list(dict.fromkeys(s.pattern.name for s in sinks if isinstance(s, UserSink)))

    @property
    def prepares_search(self) -> bool:
        return any(
            v.kind is Kind.SEARCHER for s in self.op.steps for v in s.hoisted.values.values()
        )

    def _argument(self, number: int, arg: Argument) -> str:
        getter = arg.kind.name.lower()
        if arg.kind in SCALAR_TYPES:
            getter = f"{'maybe' if arg.optional else 'scalar'}<{SCALAR_TYPES[arg.kind]}>"
        flat = arg.name in self.op.tensors and self.op.tensors[arg.name].flat
        value = (
            f"call.hollow(call.{getter}({number}))" if arg.hollow else f"call.{getter}({number})"
        )
        return f"const auto {identifier(arg.name)} = {value}{'.flattened()' * flat};"

    def _statement(self, statement: Statement) -> Iterator[str]:
        cpp = self._cpp
        match statement:
            case CheckDType(tensor, when) if tensor.like or tensor.dtypes != dtypes.ALL:
                like = [f"{cpp(tensor.like.whole)}.dtype"] if tensor.like else []
                allowed = ", ".join(like or map(dtype_constant, tensor.dtypes))
                test = f"if ({cpp(when)}) " * (when is not p.TRUE)
                yield (
                    test
                    + f'call.require_dtype("{tensor.name}", {cpp(tensor.whole)}, {{{allowed}}});'
                )
            case Check(value, each):
                lines = list(cpp.lines(lines_of_check(value)))
                if each:
                    i, count = cpp(each), cpp.operand(each.stop, 6)
                    lines = [f"for (i64 {i} = 0; {i} < {count}; ++{i}) {{", *indented(lines), "}"]
                yield from lines if each or len(lines) < 2 else ["{", *indented(lines), "}"]
            case Bind(name, value, None):
                yield f"const {cpp.host_type(value)} {identifier(name)} = {cpp(value)};"
            case Bind(name, value, Expr() as each):
                make = f"[&](i64 {cpp(each)}) {{ return {cpp(value)}; }}"
                listed = f"call.list_of_ints({cpp(each.stop)}, {make})"
                yield f"const jf::Ints {identifier(name)} = {listed};"
            case Total(name, source, given, is_given, count):
                kind, wait = ("jf::Ints", "wait_for_totals") if count else ("i64", "wait_for_total")
                size = {
                    p.TRUE: cpp(given),
                    p.FALSE: (waited := f"jf::{wait}(device, {cpp(source)})"),
                }
                either = f"{cpp.operand(is_given, 2)} ? {cpp.operand(given, 2)} : {waited}"
                yield f"const {kind} {identifier(name)} = {size.get(is_given, either)};"
            case Allocate(tensor):
                whole = tensor.whole
                yield f"const {cpp.host_type(whole)} {cpp(whole)} = {self._made(tensor)};"
            case Split(Tensor(layout=layout) as tensor) if layout:
                parts = ", ".join(
                    map(cpp, (tensor.whole, layout.rows, layout.widths, layout.side_by_side))
                )
                split = self._if_present(tensor, f"call.split({parts})", "jf::TensorList")
                yield f"const jf::TensorList {cpp(tensor.ref)} = {split};"
            case Step():
                yield from self._step(statement)

    def _if_present(self, tensor: Tensor, value: str, kind: str) -> str:
        return (
            f"{self._cpp.operand(tensor.when, 2)} ? {value} : {kind}{{}}"
            if tensor.optional
            else value
        )

    def _made(self, tensor: Tensor) -> str:
        cpp, like, dtype = self._cpp, "", dtype_constant(tensor.dtypes[0])
        if tensor.like:
            item = f"[{cpp(tensor.each)}]" if tensor.each and tensor.like.is_list else ""
            like = cpp(tensor.like.whole) + item
            dtype = f"jf::wide({like}.dtype)" if tensor.wide else f"{like}.dtype"
        sizes = [*map(cpp, tensor.extents)]
        sizes += (
            [f"{like}.sizes_from({cpp(tensor.like.rank)})"]
            if tensor.like and tensor.trailing
            else []
        )
        made = f"call.allocate({dtype}, {{{', '.join(sizes)}}}){'.flattened()' * tensor.flat}"
        if tensor.role is Role.TEMPORARY and not (sizes[1:] or tensor.spread or tensor.each):
            made = f"jf::temporary(device, {dtype}, {sizes[0]})"
        if tensor.each and tensor.is_list:
            make = f"[&](i64 {cpp(tensor.each)}) {{ return {made}; }}"
            made = f"call.list_of_tensors({cpp(tensor.each.stop)}, {make})"
        return self._if_present(tensor, made, cpp.host_type(tensor.whole))

    def _step(self, step: Step) -> Iterator[str]:
        cpp, sink = self._cpp, step.sink
        if step.functions or sink.generated:
            code, is_own = self._table.function_for(self.op, step, self.op.steps.index(step) + 1)
            self.defined += [code] * is_own
            if sink.generated or not is_own:
                self.declared[code.name] = code
            first = [f"/* first message */ {len(self._messages)}"] * bool(code.messages)
            self._messages += code.messages
            call = f"steps::{code.name}({', '.join(['device', *first, *code.arguments])});"
        else:
            launch = launch_of(step)
            operands = (cpp.operand_code(operand.value) for operand in launch.operands)
            call = f"{launch.kernel}({', '.join(['device', *operands])});"
        yield from ("", f"// {comment(step.title)}")
        if sink.defines:
            yield f"{cpp.host_type(sink.defines)} {cpp(sink.defines)}{{}};"
            call = f"{cpp(sink.defines)} = {call}"
        yield call if step.when is p.TRUE else f"if ({cpp(step.when)}) {call}"
