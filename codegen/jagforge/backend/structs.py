"""The C++ of a step that has a tuned kernel: a struct with its functions, and a launch."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from ..ir import primitives as p
from ..ir.expr import Expr, Kind, substitute, walk
from ..ir.graph import Op
from ..ir.step import Reduction, Step, value_key
from ..kernel.functions import UNHOISTED, Functions, lower_functions
from ..kernel.names import member, names_in
from ..kernel.statements import Block, Fail, names_read, nested
from ..kernel.targets import TYPES
from .cpp import CppPrinter
from .launches import Call, launch_of
from .uploads import with_fewer_lists
from .variants import Axis, axes


@dataclass(frozen=True)
class Method:
    name: str
    parameters: tuple[str, ...]
    body: list[str]


@dataclass(frozen=True)
class Struct:
    """What op/step.j2 lays out. Declarations are whole, as in `i64 count_`."""

    template_parameters: list[str]
    members: list[str]
    failures: list[str]
    mode_bits: tuple[str, ...]
    modes: tuple[int, ...]
    traits: dict[str, bool]
    values: dict[str, str]  # with their types
    hoisted: list[str]
    hoist: Method
    methods: list[Method]
    tile_methods: list[Method]
    reductions: list[tuple[str, str, str]]  # type, name, and the value that is its term
    written: list[tuple[str, str, bool]]  # tensor, value, and whether it may be absent
    lists_writes: bool
    axes: dict[str, str]  # the choices of a variant, each with its template argument
    initializers: list[str]
    launch: str


class StructWriter:
    def __init__(self, op: Op, step: Step) -> None:
        self.axes, self.launch = axes(op, step), launch_of(step)
        self.step, self._passed = with_fewer_lists(op, step)
        self._read = _host_values(self.step) | {t.ref.name: t.ref for t in step.writes}
        self.names = names_in(self.step, *(axis.argument for axis in self.axes))
        self._types = {
            a.argument: self.names.fresh(f"{a.argument}_t") for a in self.axes if a.dtypes
        }
        fail = "return context.fail(first_message + Failure::{});"
        self.cpp = CppPrinter(op, self.names, fixed=self._types, fail=fail)
        self.functions: Functions = lower_functions(self.step, self.names)

    def written(self) -> tuple[Struct, dict[str, Expr | Call]]:
        """With the parameters that its launch takes after the device, and their values."""
        # Printing the methods names their failures, which the rest refers to.
        methods = [self._method(name) for name in self.functions.bodies]
        read = names_read(self.functions.statements) | {t.ref.name for t in self.step.writes}
        inputs = {name: value for name, value in self._read.items() if name in read}
        members = [value for name, value in inputs.items() if Axis(name) not in self.axes]
        fixed = {"int first_message": "first_message"} if self.cpp.messages.names else {}
        arguments: dict[str, Expr | Call] = {}
        if validate := self.step.functions.get("validate"):
            fixed["i64 riders"] = "riders"
            arguments["i64 riders"] = substitute(validate.params[0].stop, self._passed)
        arguments |= self._parameters(inputs)
        operands = {self.names.fresh(operand.name): operand for operand in self.launch.operands}
        arguments |= {f"{operand.type} {name}": operand.value for name, operand in operands.items()}
        return self._struct(methods, fixed, members, self._launch_text(operands)), arguments

    def _parameters(self, inputs: dict[str, Expr]) -> dict[str, Expr]:
        """For the host's values that the functions read, and those that choose a variant."""
        choices = {
            a.argument: p.name(a.argument, Kind.TENSOR if a.dtypes else Kind.BOOL)
            for a in self.axes
        }
        values = (inputs | choices).values()
        return {self.cpp.parameter(value): substitute(value, self._passed) for value in values}

    def _launch_text(self, operands: Iterable[str]) -> str:
        bodies = self.functions.bodies
        failures = (self._failure(bodies[name].statements) for name in self.launch.failures)
        return f"{self.launch.kernel}({', '.join(['device', 'step', *operands, *failures])})"

    def _struct(
        self, methods: list[Method], fixed: dict[str, str], members: list[Expr], launch: str
    ) -> Struct:
        """`fixed` has the members that are no values of the op, with their initializers."""
        step, cpp, functions = self.step, self.cpp, self.functions
        group = (f"i64 {cpp(step.group)}",) if step.group else ()
        of_a_tile = ("const Hoisted& hoisted", *group, "Columns& result")
        hoisted = [f"{cpp.type(value)} {name}" for name, value in functions.hoisted.items()]
        values = {k: v.kind for f in step.functions.values() for k, v in f.cases[0].values.items()}
        return Struct(
            template_parameters=[*map(self._template_parameter, self.axes)],
            members=[*fixed, *(f"{cpp.type(value)} {cpp(value)}" for value in members)],
            failures=list(cpp.messages.names.values()),
            mode_bits=functions.mode_bits,
            modes=functions.modes,
            traits=dict(self.launch.traits),
            values={member(key): TYPES[kind] for key, kind in values.items()},
            hoisted=[*hoisted, "int mode"] if functions.mode_bits else hoisted,
            hoist=Method("hoist", group or ("i64",), cpp.lines(functions.hoist)),
            methods=methods,
            tile_methods=[
                Method(f"{name}_tile", of_a_tile, cpp.lines(body))
                for name, body in functions.tiles.items()
            ],
            reductions=[self._reduction(reduction) for reduction in step.sink.reductions],
            written=[(cpp(t.ref), value_key(t), t.optional) for t in step.writes],
            lists_writes=step.sink.lists_writes,
            axes=dict(map(self._choice, self.axes, range(1, len(self.axes) + 1))),
            initializers=[*fixed.values(), *map(cpp.initializer, members)],
            launch=launch,
        )

    def _template_parameter(self, axis: Axis) -> str:
        name = axis.argument
        return f"class {self._types[name]}" if axis.dtypes else f"bool {self.names[name]}"

    def _method(self, name: str) -> Method:
        body = self.functions.bodies[name]
        own = tuple(f"{TYPES[value.kind]} {self.cpp(value)}" for value in body.parameters)
        parameters = (
            own if name in UNHOISTED else ("const Hoisted& hoisted", *own, "Values& result")
        )
        return Method(name, parameters, self.cpp.lines(body.statements))

    def _failure(self, block: Block) -> str:
        """The number of a function's only failure."""
        failure = next(statement for statement in nested(block) if isinstance(statement, Fail))
        return f"first_message + decltype(step)::Failure::{self.cpp.messages.name(failure)}"

    def _reduction(self, reduction: Reduction) -> tuple[str, str, str]:
        kind = f"jf::{reduction.operation.capitalize()}Of<{TYPES[reduction.kind]}>"
        return kind, self.names[reduction.name], reduction.key

    def _choice(self, axis: Axis, number: int) -> tuple[str, str]:
        argument = self.names[axis.argument]
        if not axis.dtypes:
            return f"jf::flag({argument})", f"decltype(axis{number})::value"
        among = ", ".join(dtype.cpp for dtype in axis.dtypes)
        return f"jf::among<{among}>({argument})", f"decltype(axis{number})"


def _host_values(step: Step) -> dict[str, Expr]:
    names = frozenset().union(*(e.reads for e in step.body)) - {var.name for var in step.variables}
    return {e.name: e for e in walk(*step.body) if e.op is p.NAME and e.name in names}
