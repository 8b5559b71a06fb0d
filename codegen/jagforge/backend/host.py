"""An op's host program as C++: it checks, allocates and launches, the same on every device."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from .. import dtypes
from ..ir import primitives as p
from ..ir.expr import Expr
from ..ir.graph import KEY, Allocate, Argument, Bind, Check, CheckDType, Op, Split, Statement, Total
from ..ir.precision import precision_of
from ..ir.sinks import UserSink
from ..ir.step import Step, device_of
from ..ir.tensor import Role, Tensor
from ..kernel.functions import lower_check
from ..kernel.names import names_of
from ..kernel.targets import TYPES
from .autograd import MISSING_KEY, draws_own_key
from .cpp import CppPrinter, comment, dtype_constant, indented, string
from .launches import launch_of
from .steps import StepCode
from .structs import Struct


class HostProgram:
    """What op/op.h.j2 and each device's file lay out, for a lowered op."""

    def __init__(self, op: Op, steps: Mapping[tuple[str, int], StepCode]) -> None:
        self.op = op
        self._steps = {number: code for (name, number), code in steps.items() if name == op.name}
        self.defined = [code for code in self._steps.values() if code.is_defined_here]
        elsewhere = (
            c for c in self._steps.values() if c.step.sink.generated or not c.is_defined_here
        )
        self.declared = {code.name: code for code in elsewhere}
        self._cpp = cpp = CppPrinter(op, names_of(op))
        # The host's own failures come first among the messages, so its checks are printed first.
        checks = (s.value for s in op.program if isinstance(s, Check))
        self._checks = {check: cpp.lines(lower_check(check, cpp.names)) for check in checks}
        self.failures = list(cpp.messages.names.values())
        self._messages = list(cpp.messages.names)
        numbered = [*enumerate(op.args)]
        self.arguments = [self._argument(at, arg) for at, arg in numbered if arg.name != KEY]
        for at, key in ((at, arg) for at, arg in numbered if arg.name == KEY):
            self.arguments += (self._for_missing_key(at), self._argument(at, key))
        self.body = [line for statement in op.program for line in self._statement(statement)]
        names = [cpp.names[result.name] for result in op.results]
        as_list = [f"call.give_as_list({{{', '.join(names)}}});"]
        self.results = as_list if op.returns_list else [f"call.give({name});" for name in names]

    @property
    def messages(self) -> list[str]:
        return [string(f"{self.op.label}: {message}") for message in self._messages]

    def schedules(self, device: str) -> list[str]:
        """The built-in kernels that it launches there."""
        sinks = (step.sink for step in self.op.steps if step.device in (None, device))
        tuned = (sink for sink in sinks if not (sink.generated or isinstance(sink, UserSink)))
        return list(dict.fromkeys(sink.schedule for sink in tuned))

    @property
    def user_patterns(self) -> list[str]:
        sinks = (step.sink for step in self.op.steps)
        return list(dict.fromkeys(s.pattern.name for s in sinks if isinstance(s, UserSink)))

    @property
    def prepares_search(self) -> bool:
        structs = (code.body for code in self.defined if isinstance(code.body, Struct))
        return any("jf::Searcher " in member for struct in structs for member in struct.hoisted)

    def _argument(self, number: int, arg: Argument) -> str:
        getter = arg.kind.name.lower()
        if arg.kind in TYPES:
            getter = f"{'maybe' if arg.optional else 'scalar'}<{TYPES[arg.kind]}>"
        value = f"call.{getter}({number})"
        if arg.hollow:
            value = f"call.hollow({value})"
        if arg.name in self.op.tensors and self.op.tensors[arg.name].flat:
            value += ".flattened()"
        return f"const auto {self._cpp.names[arg.name]} = {value};"

    def _for_missing_key(self, number: int) -> str:
        draw, refuse = f"call.draw_key({number});", f"call.refuse({string(MISSING_KEY)});"
        missing = f"if (!call.tensor({number}).present) "
        return self._where(self.op.draws, missing + (draw if draws_own_key(self.op) else refuse))

    def _where(self, condition: Expr, line: str) -> str:
        return line if condition is p.TRUE else f"if ({self._cpp(condition)}) {line}"

    def _statement(self, statement: Statement) -> Iterator[str]:
        cpp = self._cpp
        match statement:
            case CheckDType(tensor, when) if tensor.like or tensor.dtypes != dtypes.ALL:
                like = [f"{cpp(tensor.like.whole)}.dtype"] if tensor.like else []
                allowed = ", ".join(like or map(dtype_constant, tensor.dtypes))
                check = f'call.require_dtype("{tensor.name}", {cpp(tensor.whole)}, {{{allowed}}});'
                yield self._where(when, check)
            case Check(value, each):
                lines = self._checks[value]
                if each:
                    i, count = cpp(each), cpp.operand(each.stop, 6)
                    lines = [f"for (i64 {i} = 0; {i} < {count}; ++{i}) {{", *indented(lines), "}"]
                yield from lines if each or len(lines) < 2 else ["{", *indented(lines), "}"]
            case Bind(name, value, None):
                yield f"const {cpp.host_type(value)} {cpp.names[name]} = {cpp(value)};"
            case Bind(name, value, Expr() as each):
                make = f"[&](i64 {cpp(each)}) {{ return {cpp(value)}; }}"
                listed = f"call.list_of_ints({cpp(each.stop)}, {make})"
                yield f"const jf::Ints {cpp.names[name]} = {listed};"
            case Total(name, source, given, is_given, count):
                kind, wait = ("jf::Ints", "wait_for_totals") if count else ("i64", "wait_for_total")
                size = {
                    p.TRUE: cpp(given),
                    p.FALSE: (waited := f"jf::{wait}(device, {cpp(source)})"),
                }
                either = f"{cpp.operand(is_given, 2)} ? {cpp.operand(given, 2)} : {waited}"
                named, device = f"const {kind} {cpp.names[name]}", device_of(p.negation(is_given))
                yield from _only_on(
                    device, f"{named} = {size.get(is_given, either)};", f"{named}{{}};"
                )
            case Allocate(Tensor(overwrites=Tensor() as old) as tensor):
                yield f"const jf::Tensor {cpp(tensor.whole)} = {cpp(old.whole)};"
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
            if tensor.wide and (widened := precision_of(self.op).widened(tensor)) is not p.FALSE:
                dtype = f"{cpp.operand(widened, 2)} ? jf::DType::Float64 : {dtype}"
        sizes = [*map(cpp, tensor.extents)]
        if tensor.like and tensor.trailing:
            sizes.append(f"{like}.sizes_from({cpp(tensor.like.rank)})")
        made = f"call.allocate({dtype}, {{{', '.join(sizes)}}})"
        if tensor.flat:
            made += ".flattened()"
        if tensor.role is Role.TEMPORARY and not (sizes[1:] or tensor.spread or tensor.each):
            made = f"jf::temporary(device, {dtype}, {sizes[0]})"
        if tensor.each and tensor.is_list:
            make = f"[&](i64 {cpp(tensor.each)}) {{ return {made}; }}"
            made = f"call.list_of_tensors({cpp(tensor.each.stop)}, {make})"
        return self._if_present(tensor, made, cpp.host_type(tensor.whole))

    def _step(self, step: Step) -> Iterator[str]:
        cpp, sink = self._cpp, step.sink
        if code := self._steps.get(self.op.steps.index(step) + 1):
            function, arguments = (
                f"steps::{code.name}",
                [*map(cpp.argument, code.parameters.values())],
            )
            if code.messages:
                arguments.insert(0, f"/* first message */ {len(self._messages)}")
                self._messages += code.messages
        else:
            launch = launch_of(step)
            function, arguments = launch.kernel, [cpp.argument(o.value) for o in launch.operands]
        call = f"{function}({', '.join(['device', *arguments])});"
        yield from ("", f"// {comment(step.title)}")
        if sink.defines:
            yield f"{cpp.host_type(sink.defines)} {cpp(sink.defines)}{{}};"
            call = f"{cpp(sink.defines)} = {call}"
        yield from _only_on(step.device, self._where(step.when, call))


def _only_on(device: str | None, line: str, otherwise: str = "") -> list[str]:
    """The other device does not have the function that the line calls."""
    if device is None:
        return [line]
    test = "#if JF_ON_CPU" if device == "cpu" else "#if !JF_ON_CPU"
    return [test, line, *(["#else", otherwise] if otherwise else []), "#endif"]
