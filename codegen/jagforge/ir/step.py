"""The one statement that runs on the device: loops, functions, and a sink.

A tuned kernel owns the loops, and calls the step's functions for what differs between ops. In a
prefix sum of lengths, the sink is `Scan`, the function `compute` gives one `length`, and
`check_total` judges their sum. The sink `Stores` has its expressions in itself and no functions, as
its kernels are generated.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar

from ..diagnostics import Location
from . import primitives as p
from .expr import Expr, Kind
from .tensor import Tensor

# The host's name for `IS_CPU`. A step that has it, or its negation, in its `when` is one device's.
ON_CPU = p.name("on_cpu_", Kind.BOOL)


@dataclass(frozen=True)
class Case:
    """If all of `when` hold, the `checks` run, and then the `values` are computed."""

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

    @property
    def checks(self) -> Expr:
        """All of its checks, with the cases as a chain of conditions."""
        cases = (Case(case.when, (), {"checks": p.both(*case.checks)}) for case in self.cases)
        return Function(self.params, tuple(cases)).value("checks")

    def with_values(self, change: Callable[[Mapping[str, Expr]], Mapping[str, Expr]]) -> Function:
        cases = (replace(case, values=change(case.values)) for case in self.cases)
        return Function(self.params, tuple(cases))

    def without(self, keys: Collection[str]) -> Function:
        return self.with_values(lambda values: {k: v for k, v in values.items() if k not in keys})


@dataclass(frozen=True)
class Move:
    target: Tensor
    source: Tensor


@dataclass(frozen=True)
class Reduction:
    """A sum or an extreme that a kernel takes, of the terms that `compute` gives as `key`."""

    name: str
    operation: str  # sum, min or max
    kind: Kind

    @property
    def key(self) -> str:
        return f"{self.name}_term_"

    @property
    def reducer(self) -> p.Reducer:
        return {"sum": p.SUM, "min": p.LEAST, "max": p.GREATEST}[self.operation]


class Sink:
    """What a step does with its values. Each is a frozen dataclass in `sinks.py`."""

    flat: ClassVar[bool] = False  # its kernels take one loop, so a nest is flattened
    grouped: ClassVar[bool] = False  # its first loop variable stays fixed over long runs
    positioned: ClassVar[bool] = False  # its kernels pass `position` of the last loop variable
    lists_writes: ClassVar[bool] = False  # its kernels ask which tensors the step writes
    carries: ClassVar[bool] = False  # its CUDA kernels also run the function `validate`, if any
    generated: ClassVar[bool] = False  # it has no tuned kernel: each back end writes its loops
    fills: ClassVar[tuple[str, ...]] = ()  # its fields with tensors that its kernels fill

    @property
    def schedule(self) -> str:
        """Its kernels are in templates/cpu/<schedule>.h and cuda/<schedule>.cuh."""
        raise NotImplementedError

    @property
    def passes(self) -> str:
        """How often it goes over the data, in the words that `explain` shows."""
        return "one"

    @property
    def tiled(self) -> tuple[str, ...]:
        """The functions that its CPU kernels run on tiles."""
        return ()

    @property
    def rounds(self) -> bool:
        """Whether its floating results depend on the order of a sum."""
        return False

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        """What it writes, besides the step's `writes`."""
        filled = filter(None, (getattr(self, name) for name in self.fills))
        return tuple(dict.fromkeys([*filled, *(move.target for move in self.moves)]))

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
        """Without its moves and stores into these tensors, where its kernels can skip them."""
        return self


@dataclass(frozen=True)
class Step:
    """`levels` are the variables of its nested loops. Most sinks call the function `compute`."""

    title: str
    location: Location
    sink: Sink
    levels: tuple[Expr, ...] = ()
    functions: Mapping[str, Function] = field(default_factory=dict)
    writes: tuple[Tensor, ...] = ()  # a function gives the element of each, as its `value_key`
    when: Expr = p.TRUE
    proves: tuple[str, ...] = ()  # the tensors whose HOLDS may be used after it
    trusts: bool = False  # it relies on the checks of earlier steps, so those must have finished

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return (*self.writes, *self.sink.outputs)

    @property
    def device(self) -> str | None:
        """The only one that runs it, if there is one."""
        return device_of(self.when)

    @property
    def body(self) -> list[Expr]:
        return [expr for function in self.functions.values() for expr in function.exprs]

    @property
    def values(self) -> list[tuple[str, Expr]]:
        """What each case of each function answers, with its key."""
        cases = (case for function in self.functions.values() for case in function.cases)
        return [item for case in cases for item in case.values.items()]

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

    def with_functions(self, **functions: Function) -> Step:
        return replace(self, functions={**self.functions, **functions})

    def without(self, targets: Collection[Tensor]) -> Step:
        """With nothing computed for these outputs. Its sink may still have to write some."""
        keys = {value_key(tensor) for tensor in targets}
        functions = {name: function.without(keys) for name, function in self.functions.items()}
        writes = tuple(tensor for tensor in self.writes if tensor not in targets)
        return replace(self, sink=self.sink.without(targets), functions=functions, writes=writes)


def device_of(when: Expr) -> str | None:
    tests = p.conjuncts(when)
    return "cpu" if ON_CPU in tests else "cuda" if p.negation(ON_CPU) in tests else None


def value_key(tensor: Tensor) -> str:
    """The name, among a function's values, of the one that is written to `tensor`."""
    return f"{tensor.name}_value_"
