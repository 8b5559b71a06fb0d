"""An optimizer: an op that extends `table_step`, with values for its settings."""

from __future__ import annotations

import ast
import os
from pathlib import Path
from typing import Any

import torch

from jagforge import UserError
from jagforge.diagnostics import suggestion
from jagforge.ir.expr import Kind
from jagforge.ir.graph import KEY, Argument, Op, reads
from jagforge.reference import Refusal, interpret
from jagforge.reference.values import evaluate_shape

from . import kernels

_KINDS_OF_SETTINGS = {Kind.FLOAT: float, Kind.INT: int, Kind.BOOL: bool}


class Optimizer:
    """The op `name` of `file`, which by default has the eight optimizers that come with jagforge.

    Its mutable arguments are its states, and its other arguments are its `settings`.
    """

    def __init__(
        self,
        name: str,
        file: str | os.PathLike[str] | None = None,
        lr: float = 0.01,
        **settings: float,
    ) -> None:
        self.name, self.lr = name, checked_rate(lr)
        self.file = kernels.OPTIMIZERS if file is None else Path(file).resolve()
        op = self._op()
        own = _own_arguments(op)
        numbers = {arg.name: arg for arg in own if not arg.mutable}
        if unknown := sorted(settings.keys() - numbers.keys()):
            hint = suggestion(unknown[0], numbers, listed=True) if numbers else "it has none"
            raise ValueError(f"{name} has no setting '{unknown[0]}'; {hint}")
        self.settings = {key: _value(name, arg, settings) for key, arg in numbers.items()}
        self.state_names = [arg.name for arg in own if arg.mutable]
        self.reads_step = any("earlier_steps" in reads(step) for step in op.steps)
        for state in self.state_names:
            if any(self.state_type(state, rows, 3)[0][0] != rows for rows in (2, 5)):
                raise ValueError(f"the state '{state}' of {name} must have rows[t] rows")
        self._try_settings(op)
        self._namespace: str | None = None

    def _op(self) -> Op:
        try:
            return kernels.op_of(self.file, self.name)
        except UserError as error:
            if type(error) is UserError:  # and not a mistake in the file
                raise ValueError(str(error)) from None
            raise

    def _try_settings(self, op: Op) -> None:
        """On a call with no tables, so that a wrong one need not wait for a backward."""
        empty = {
            t.name: torch.zeros(0, dtype=getattr(torch, t.dtypes[0].name), device="cpu")
            for t in op.tensor_args
        }
        ones = {name: empty[name].new_ones(1) for name in ("rate", "earlier_steps")}
        sizes = {"rows": [], "widths": [], "span": 1, "unit": 1, "stochastic": False, KEY: None}
        try:
            interpret(op, empty | ones | sizes | self.settings)
        except Refusal as refusal:
            raise ValueError(str(refusal)) from None

    def with_settings(self, **settings: float) -> Optimizer:
        return Optimizer(self.name, self.file, **({"lr": self.lr} | self.settings | settings))

    def state_type(self, state: str, rows: int, width: int) -> tuple[list[int], torch.dtype]:
        """The shape and the dtype that the op declares, for one table."""
        declared = self._op().tensors[state].in_parts
        if declared is None or declared.each is None:
            raise ValueError(f"the state '{state}' of {self.name} must have 'parts: t in T'")
        names = {"rows": [rows], "widths": [width], declared.each.name: 0, **self.settings}
        return evaluate_shape(declared.shape, names), getattr(torch, declared.dtypes[0].name)

    def load(self) -> str:
        """Compiles it, or finds it in the cache. Returns its namespace in `torch.ops`."""
        self._namespace = kernels.load_alone(self.file, self.name)
        return self._namespace

    def __call__(self, *arguments: Any, **named: Any) -> None:
        """Takes the arguments of `table_step`, and the states."""
        op = getattr(getattr(torch.ops, self._namespace or self.load()), self.name).default
        op(*arguments, **named, **self.settings)

    def __getstate__(self) -> dict[str, Any]:
        """The shipped file may be elsewhere when this is loaded."""
        file = None if self.file == kernels.OPTIMIZERS else self.file
        return vars(self) | {"file": file, "_namespace": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, file=state["file"] or kernels.OPTIMIZERS)

    def __eq__(self, other: object) -> bool:
        """TorchRec copies an optimizer for each table, and batches the tables whose are equal."""
        return isinstance(other, Optimizer) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def _identity(self) -> tuple[object, ...]:
        return (self.name, self.file, self.lr, *self.settings.items())

    def __repr__(self) -> str:
        settings = "".join(f", {key}={value}" for key, value in self.settings.items())
        return f"Optimizer({self.name!r}, lr={self.lr}{settings})"


def checked_rate(lr: float) -> float:
    if not 0 <= float(lr) < float("inf"):
        raise ValueError(f"the learning rate is {lr}, but must be finite and at least 0")
    return float(lr)


def _own_arguments(op: Op) -> tuple[Argument, ...]:
    inherited = kernels.op_of(kernels.OPTIMIZERS, "table_step").stated_args
    if [(a.name, a.type) for a in op.stated_args[: len(inherited)]] != [
        (a.name, a.type) for a in inherited
    ]:
        raise ValueError(f"{op.name} is no optimizer: it must have 'extends: table_step'")
    return op.stated_args[len(inherited) :]


def _value(name: str, arg: Argument, given: dict[str, float]) -> float:
    if arg.kind not in _KINDS_OF_SETTINGS or arg.optional:
        kinds = "a mutable tensor, a float, an int or a bool"
        raise ValueError(f"the argument '{arg.name}' of {name} must be {kinds}")
    if arg.name not in given and arg.default is None:
        raise ValueError(f"{name} needs the setting '{arg.name}'")
    value = given[arg.name] if arg.name in given else ast.literal_eval(str(arg.default))
    converted: float = _KINDS_OF_SETTINGS[arg.kind](value)
    if converted != value:
        raise ValueError(f"{arg.name} is {value!r}, but {name} needs {arg.kind.value}")
    return converted
