"""One run of a step, as a pattern's definition sees it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from .. import expr as ex
from ..expr import Expr
from ..model import Step, Tensor, value_key
from .values import Held, Names, evaluate, evaluator

Values = dict[str, Any]


class StepRun:
    def __init__(self, step: Step, names: Names, found_total: Callable[[int], None]) -> None:
        self.step = step
        self.names = names
        self.found_total = found_total

    def size(self, key: str) -> int:
        return int(evaluate(self.step.sizes[key], self.names))

    def value(self, expr: Expr) -> Any:
        return evaluate(expr, self.names)

    def held(self, tensor: Tensor | None) -> Any:
        """A `Held`, a list of them, or None if it is absent."""
        held = None if tensor is None else self.names[tensor.ref.value]
        if held and tensor and tensor.merges_rows:
            return held.merged(self.value(tensor.dims_before(1)))
        return held

    def operand(self, key: str) -> Any:
        return self.held(self.step.tensors[key])

    @property
    def moves(self) -> list[tuple[Any, Any]]:
        """The target and the source of each move that takes place."""
        pairs = ((self.held(move.target), self.held(move.source)) for move in self.step.moves)
        return [(target, source) for target, source in pairs if target is not None]

    def function(self, name: str) -> Callable[..., Values]:
        """One of the step's functions. It raises `Refusal` if a check fails."""
        function, names = self.step.functions[name], dict(self.names)
        params = [param.value for param in function.params]
        branches = [
            (
                evaluator(ex.both(*branch.when)),
                [evaluator(check) for check in branch.checks],
                {key: evaluator(value) for key, value in branch.values.items()},
            )
            for branch in function.branches
        ]

        def call(*args: float) -> Values:
            names.update(zip(params, args, strict=True))
            _, checks, values = next(branch for branch in branches if branch[0](names))
            for check in checks:
                check(names)
            return {key: value(names) for key, value in values.items()}

        return call

    def compute_all(self) -> list[Values]:
        compute = self.function("compute")
        return [compute(index) for index in range(self.size("count"))]

    def total(self, lengths: Sequence[int]) -> int:
        total = min(sum(lengths), ex.INT_MAX)
        self.function("check_total")(total)
        return total

    def store(self, computed: Sequence[Values]) -> None:
        """Write the step's values, which are in the order of their places."""
        for tensor in self.step.writes:
            assign(self.held(tensor), [values[value_key(tensor)] for values in computed])


def assign(target: Held | None, values: list[Any]) -> None:
    if target is not None:
        target.assign(values)
