"""The C++ of a step: a struct with its functions, and a function that launches its kernel.

Nothing in either names the op, so steps that differ only in names and messages are compiled once.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from itertools import starmap

from ..ir import primitives as p
from ..ir.analysis import unused_name
from ..ir.expr import Expr, Kind, substitute, walk
from ..ir.graph import Op
from ..ir.sinks import Stores
from ..ir.step import UNHOISTED, Case, Function, Reduction, Step, value_key
from . import linear
from .cpp import SCALAR_TYPES, CppPrinter, identifier, template_parameter
from .launches import launch_of
from .tiles import tile_code
from .uploads import with_fewer_lists
from .variants import Axis, axes


@dataclass(frozen=True)
class Method:
    name: str
    parameters: str
    body: tuple[str, ...]


@dataclass(frozen=True)
class Struct:
    """What op/step.j2 lays out. Declarations are whole, as in `i64 count`."""

    template_parameters: tuple[str, ...]
    members: tuple[str, ...]
    failures: tuple[str, ...]
    mode_tests: tuple[str, ...]
    modes: tuple[int, ...]
    traits: tuple[str, ...]
    values: tuple[str, ...]
    hoisted: tuple[str, ...]
    hoist: Method
    methods: tuple[Method, ...]
    tile_methods: tuple[Method, ...]
    reductions: tuple[tuple[str, str, str], ...]  # type, name, and the value that is its term
    stores: tuple[str, ...]
    written: tuple[str, ...] | None  # for a kernel that asks
    choices: tuple[str, ...]  # of the variant
    variant: tuple[str, ...]
    initializers: tuple[str, ...]
    launch: str


@dataclass(frozen=True)
class StepCode:
    """A function that runs a step."""

    returns: str
    parameters: tuple[str, ...]
    messages: tuple[str, ...]
    body: Struct | tuple[object, ...]  # for a `Stores`, all that decides its generated kernels
    arguments: tuple[str, ...] = field(compare=False)
    op: Op = field(compare=False)
    step: Step = field(compare=False)
    inputs: tuple[Expr, ...] = field(compare=False, default=())  # its parameters after the device
    name: str = field(compare=False, default="")

    @property
    def prototype(self) -> str:
        return f"{self.returns} {self.name}({', '.join(('jf::Device& device', *self.parameters))})"


def step_code(op: Op, step: Step) -> StepCode:
    return (
        _row_step(op, step, step.sink)
        if isinstance(step.sink, Stores)
        else _Writer(op, step).code()
    )


def _free(step: Step, exprs: list[Expr]) -> dict[str, Expr]:
    """The host's values that the expressions read."""
    names = frozenset().union(*(e.reads for e in exprs)) - {var.name for var in step.variables}
    return {e.name: e for e in walk(*exprs) if e.op is p.NAME and e.name in names}


def _parameter(cpp: CppPrinter, value: Expr) -> str:
    kind = cpp.host_type(value)
    return f"{kind if kind in SCALAR_TYPES.values() else f'const {kind}&'} {cpp(value)}"


def _row_step(op: Op, step: Step, sink: Stores) -> StepCode:
    """Each device's back end defines this function, in files of its own."""
    cpp, stores = CppPrinter(op), sink.stores
    exprs = [e for s in stores for e in (s.target.ref, s.when, s.place, s.value)]
    inputs = tuple(_free(step, [*exprs, *(end for v in sink.levels for end in v.args)]).values())
    tensors = (op.tensors[value.name] for value in inputs if value.name in op.tensors)
    types = tuple((t.dtypes, t.dtype_source.name, t.wide) for t in tensors)
    parameters = tuple(_parameter(cpp, value) for value in inputs)
    body = (*exprs, *(store.levels for store in stores), types)
    return StepCode("void", parameters, (), body, tuple(map(cpp, inputs)), op, step, inputs)


class _Writer:
    def __init__(self, op: Op, step: Step) -> None:
        self.op, self.axes = op, axes(op, step)
        self.step, self.passed = with_fewer_lists(op, step)
        self.cpp = CppPrinter(op, self.axes, "return lane.fail(first_message_ + {});")
        self.launch = launch_of(step)

    def position(self, function: Function) -> dict[Expr, Expr]:
        """Some kernels pass the place of an element in its segment, as one more parameter."""
        var = function.params[-1] if function.params else None
        if not self.step.sink.positioned or var is not self.step.levels[-1]:
            return {}
        return {p.measure(p.POSITION, var, var.start): p.name(f"{var.name}_position_", Kind.INT)}

    def method(self, name: str, function: Function, lines: tuple[linear.Line, ...]) -> Method:
        params = (*function.params, *self.position(function).values())
        own = [f"{SCALAR_TYPES[param.kind]} {self.cpp(param)}" for param in params]
        if name not in UNHOISTED:
            own = ["const Lifted& lifted", *own, "Values& result"]
        return Method(name, ", ".join(["Lane& lane", *own]), tuple(self.cpp.lines(lines)))

    def tile_method(self, name: str, body: tuple[str, ...]) -> Method:
        group = [f"i64 {self.cpp(self.step.group)}"] if self.step.group else []
        parameters = ["Lanes& lane", "const Lifted& lifted", *group, "Columns& result"]
        return Method(f"{name}_tile", ", ".join(parameters), body)

    def code(self) -> StepCode:
        step, cpp, hoisted = self.step, self.cpp, self.step.hoisted
        lines = {
            n: linear.lines_of_cases(f.cases, self.position(f)) for n, f in step.functions.items()
        }
        methods = tuple(self.method(n, f, lines[n]) for n, f in step.functions.items())
        hoist_lines = linear.lines_of_cases((Case((), (), hoisted.values),))
        group = f"i64 {cpp(step.group)}" if step.group and hoisted.values else "i64"
        used = [*linear.exprs_of([*hoist_lines, *(line for own in lines.values() for line in own)])]
        wanted = _free(step, [*step.body, *hoisted.values.values()])
        tiles = tile_code(step, cpp)
        read = tiles.reads.union(*(expr.reads for expr in used))
        members = {name: value for name, value in wanted.items() if name in read}
        members |= {tensor.name: tensor.ref for tensor in step.writes}
        inputs = members | {a.argument: self.axis_value(a) for a in self.axes}
        members = {n: v for n, v in members.items() if Axis(n) not in self.axes}

        operands = {
            unused_name(f"{operand.name}_", map(identifier, inputs)): operand
            for operand in self.launch.operands
        }
        failures = (linear.failures(lines[name])[0] for name in self.launch.failures)
        numbers = (f"first_message_ + step.{cpp.messages.name(failure)}" for failure in failures)
        space, _, kernel = self.launch.kernel.rpartition("::")
        kernel = identifier(kernel) if space == "::patterns" else kernel
        call = ", ".join(["device", "step", *operands, *numbers])
        first = ["first_message_"] * bool(cpp.messages.names)
        validate = step.functions.get("validate")
        riders = {"riders_": validate.params[0].stop} if validate else {}
        values = {k: v.kind for f in step.functions.values() for k, v in f.cases[0].values.items()}
        guarded = [f"if ({cpp(t.ref)}.present) " * t.optional for t in step.writes]
        struct = Struct(
            template_parameters=tuple(
                f"{'class' if axis.dtypes else 'bool'} {template_parameter(axis)}"
                for axis in self.axes
            ),
            members=(
                *(f"int {n}" for n in first),
                *(f"i64 {n}" for n in riders),
                *(f"{cpp.type(v)} {cpp(v)}" for v in members.values()),
            ),
            failures=tuple(cpp.messages.names.values()),
            mode_tests=tuple(map(identifier, hoisted.tests)),
            modes=hoisted.modes,
            traits=tuple(
                f"{name} = {str(holds).lower()}" for name, holds in self.launch.traits.items()
            ),
            values=tuple(f"{SCALAR_TYPES[kind]} {identifier(key)}" for key, kind in values.items()),
            hoisted=tuple(
                f"{self.hoisted_type(v)} {identifier(n)}" for n, v in hoisted.values.items()
            ),
            hoist=Method("lift", group, tuple(cpp.lines(hoist_lines, "return result;"))),
            methods=methods,
            tile_methods=tuple(starmap(self.tile_method, tiles.bodies.items())),
            reductions=tuple(map(_reduction, step.sink.reductions)),
            stores=tuple(
                f"{test}{cpp(t.ref)}.store(at_, result.{value_key(t)});"
                for test, t in zip(guarded, step.writes, strict=True)
            ),
            written=tuple(
                f"{test}use_({cpp(t.ref)});" for test, t in zip(guarded, step.writes, strict=True)
            )
            if step.sink.lists_writes
            else None,
            choices=tuple(map(_choice, self.axes)),
            variant=tuple(
                f"decltype(axis{number}_){'::value' * (not axis.dtypes)}"
                for number, axis in enumerate(self.axes, 1)
            ),
            initializers=(*first, *riders, *map(self.initializer, members.values())),
            launch=f"{space}::{kernel}({call})",
        )
        parameters = (
            *(f"int {name}" for name in first),
            *(f"i64 {name}" for name in riders),
            *(_parameter(cpp, value) for value in inputs.values()),
            *(f"{operand.type} {name}" for name, operand in operands.items()),
        )
        arguments = (
            *(cpp(substitute(v, self.passed)) for v in (*riders.values(), *inputs.values())),
            *(cpp.operand_code(o.value) for o in operands.values()),
        )
        returns = cpp.host_type(step.sink.defines) if step.sink.defines else "void"
        return StepCode(
            returns, parameters, tuple(cpp.messages.names), struct, arguments, self.op, step
        )

    def hoisted_type(self, value: Expr) -> str:
        return SCALAR_TYPES.get(value.kind) or self.cpp.type(value)

    def axis_value(self, axis: Axis) -> Expr:
        return p.name(axis.argument, Kind.TENSOR if axis.dtypes else Kind.BOOL)

    def initializer(self, member: Expr) -> str:
        on_device = member.kind in (Kind.INTS, Kind.TENSORS)
        return f"device.share({self.cpp(member)})" if on_device else self.cpp(member)


def _reduction(reduction: Reduction) -> tuple[str, str, str]:
    kind = f"jf::{reduction.operation.capitalize()}Of<{SCALAR_TYPES[reduction.kind]}>"
    return kind, identifier(reduction.name), reduction.key


def _choice(axis: Axis) -> str:
    among = f"jf::among<{', '.join(dtype.cpp for dtype in axis.dtypes)}>"
    return f"{among if axis.dtypes else 'jf::flag'}({identifier(axis.argument)})"


_LOCAL = re.compile(r"\b(?:bool|i64|u64|double|real|auto) (\w+) =")
_OF_ANOTHER_TYPE = re.compile(r"(?:(?<!lifted)(?<!step)\.|::)(\w+)")


def _without_names(code: StepCode, struct: Struct) -> str:
    """Its C++, with the names that it chooses numbered in their order. Each op has its messages."""
    text = repr((code.returns, code.parameters, struct))
    parameters = (
        part for method in (struct.hoist, *struct.methods) for part in method.parameters.split(", ")
    )
    declared = (*code.parameters, *parameters, *struct.template_parameters, *struct.hoisted)
    own = {declaration.split()[-1] for declaration in declared if " " in declaration}
    own |= {*struct.failures, *_LOCAL.findall(text)}
    own -= {*_OF_ANOTHER_TYPE.findall(text)}
    own |= {value_key(tensor) for tensor in code.step.writes}
    numbers: dict[str, int] = {}

    def numbered(word: re.Match[str]) -> str:
        return f"#{numbers.setdefault(word[0], len(numbers))}" if word[0] in own else word[0]

    return re.sub(r"\w+", numbered, text)


class StepTable:
    """The functions of a package. The first op that needs one defines it."""

    def __init__(self) -> None:
        self._defined: dict[object, StepCode] = {}

    def function_for(self, op: Op, step: Step, number: int) -> tuple[StepCode, bool]:
        """With whether this op is to define it."""
        code = step_code(op, step)
        key = _without_names(code, code.body) if isinstance(code.body, Struct) else code
        if earlier := self._defined.get(key):
            return replace(code, name=earlier.name), False
        code = replace(code, name=f"op_{op.name}_{number}_{step.sink.schedule}")
        if op.has_cuda:  # or else its CUDA file defines nothing
            self._defined[key] = code
        return code, True
