"""The one node that runs on the device: loops, a body, and a sink for what the body computes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar

from ..diagnostics import Location
from . import primitives as p
from .expr import Expr, Kind
from .tensor import Tensor

if TYPE_CHECKING:
    from ..derive.backward import Backward
    from ..frontend.scope import Draft
    from ..reference.steps import StepRun


UNHOISTED = ("check_total", "validate")  # the functions that run outside a step's own loop


@dataclass(frozen=True)
class Case:
    when: tuple[Expr, ...]
    checks: tuple[Expr, ...]
    values: Mapping[str, Expr]


@dataclass(frozen=True)
class Function:
    """What a kernel asks of a step in one iteration. The first case that applies answers."""

    params: tuple[Expr, ...]
    cases: tuple[Case, ...]

    @classmethod
    def of(cls, params: tuple[Expr, ...], *checks: Expr, **values: Expr) -> Function:
        return cls(params, (Case((), checks, values),))

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return tuple(e for c in self.cases for e in (*c.when, *c.checks, *c.values.values()))

    def value(self, key: str) -> Expr:
        """One of its values, with the cases as a chain of conditions."""
        result = self.cases[-1].values[key]
        for case in reversed(self.cases[:-1]):
            if (value := case.values[key]) is not result:
                result = p.choice(p.both(*case.when), value, result)
        return result


@dataclass(frozen=True)
class Move:
    target: Tensor
    source: Tensor


@dataclass(frozen=True)
class Reduction:
    """Of the terms that a step's `compute` gives, by its kernels."""

    name: str
    operation: str  # sum, min or max
    kind: Kind

    @property
    def key(self) -> str:
        return f"{self.name}_term_"


@dataclass(frozen=True)
class Call:
    """C++ that calls a function or, with no name, lists its arguments in braces."""

    function: str
    args: tuple[Expr | Call, ...]


def braces(*items: Expr | Call) -> Call:
    return Call("", items)


@dataclass(frozen=True)
class Operand:
    type: str  # in C++
    name: str
    value: Expr | Call


def size_operand(name: str, value: Expr) -> Operand:
    return Operand("i64", name, value)


def tensor_operand(name: str, tensor: Tensor) -> Operand:
    return Operand("const jf::Tensor&", name, tensor.rows())


@dataclass(frozen=True)
class Launch:
    """The call of a tuned kernel: `kernel(device, step, operands..., failures...)`.

    A step with no functions is not passed.
    """

    kernel: str
    operands: tuple[Operand, ...]
    failures: tuple[str, ...] = ()  # functions that only fail, which the kernel takes by number
    traits: Mapping[str, bool] = field(default_factory=dict)  # what the kernel may rely on


class Sink(ABC):
    """What a step does with its values. Each pattern has one, as a frozen dataclass."""

    schedule: ClassVar[str]  # its kernels are in templates/cpu/<schedule>.h and cuda/<schedule>.cuh
    passes: ClassVar[str] = "one"  # over the data, for `explain`
    flat: ClassVar[bool] = False  # its kernels take one loop, so a nest is flattened
    grouped: ClassVar[bool] = False  # its first loop variable stays fixed over long runs
    positioned: ClassVar[bool] = False  # its kernels pass `position` of the last loop variable
    lists_writes: ClassVar[bool] = False  # its kernels ask which tensors the step writes
    carries: ClassVar[bool] = (
        False  # its CUDA kernels also run a function `validate`, if it has one
    )
    tiled: ClassVar[tuple[str, ...]] = ()  # the functions that its CPU kernels can run on tiles
    generated: ClassVar[bool] = False  # it has no tuned kernel: each back end writes its loops
    rounds: ClassVar[bool] = False  # its floating results depend on the order of a sum

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        """What it fills, besides the step's `writes`."""
        return ()

    @property
    def moves(self) -> tuple[Move, ...]:
        """The data that flows through it without an expression reading it."""
        return ()

    @property
    def computed(self) -> tuple[tuple[Tensor, Expr], ...]:
        """The values that it writes itself, each with its tensor."""
        return ()

    @property
    def defines(self) -> Expr | None:
        """The name of what its kernel returns."""
        return None

    @property
    def levels(self) -> tuple[Expr, ...]:
        """The variables of loops of its own."""
        return ()

    @property
    def reductions(self) -> tuple[Reduction, ...]:
        return ()

    @property
    def has_cuda(self) -> bool:
        return True

    def without(self, targets: Collection[Tensor]) -> Sink:
        """With as few moves into these tensors as it can do with."""
        return self

    def keeping(self, step: Step, op: Draft) -> list[Step]:
        """The step as a derived gradient needs it, which may have it write more."""
        return [step]

    def adjoint(self, step: Step, back: Backward) -> None:
        """Adds the steps that carry gradients from what it writes to what it reads."""
        if back.passes_through(step):
            raise back.refuse("jagforge cannot see into this step's kernels")

    @abstractmethod
    def interpret(self, run: StepRun) -> None:
        """Its definition, written for plainness. Kernels must give these results and errors."""

    @abstractmethod
    def launch(self, step: Step) -> Launch: ...


@dataclass(frozen=True)
class Hoisted:
    """`values` are computed once, or once for each group.

    A loop is compiled for each of `modes`, which is an outcome of `tests` with a bit for each.
    """

    values: Mapping[str, Expr] = field(default_factory=dict)
    tests: tuple[str, ...] = ()
    modes: tuple[int, ...] = (0,)


@dataclass(frozen=True)
class Step:
    """`levels` are the variables of its nested loops. Most sinks call the function `compute`."""

    title: str
    location: Location
    sink: Sink
    levels: tuple[Expr, ...] = ()
    functions: Mapping[str, Function] = field(default_factory=dict)
    writes: tuple[Tensor, ...] = ()  # each has its entry among the values of a function
    when: Expr = p.TRUE
    proves: tuple[str, ...] = ()  # the tensors whose HOLDS may be used after it
    trusts: bool = False  # it lacks guards that earlier steps have passed, so those must be done
    hoisted: Hoisted = field(default_factory=Hoisted)

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return (*self.writes, *self.sink.outputs)

    @property
    def body(self) -> list[Expr]:
        return [expr for function in self.functions.values() for expr in function.exprs]

    @property
    def group(self) -> Expr | None:
        return self.levels[0] if self.sink.grouped else None

    @property
    def all_levels(self) -> tuple[Expr, ...]:
        return (*self.levels, *self.sink.levels)

    @property
    def variables(self) -> tuple[Expr, ...]:
        """What has a value only within the step."""
        return (*self.all_levels, *(v for f in self.functions.values() for v in f.params))


def value_key(tensor: Tensor) -> str:
    """The name, among a function's values, of the one that is written to `tensor`."""
    return f"{tensor.name}_value_"
