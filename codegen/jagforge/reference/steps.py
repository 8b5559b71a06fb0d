"""One run of a step, as a sink's definition sees it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ..ir.analysis import is_dense
from ..ir.expr import INT_MAX, Expr
from ..ir.sinks import Stores
from ..ir.step import Step, value_key
from ..ir.tensor import Tensor
from .values import LOOPS, SPEND, Evaluators, Memo, Names

Values = dict[str, Any]


class StepRun:
    def __init__(
        self, step: Step, names: Names, evaluators: Evaluators, afford: Callable[[int], None]
    ) -> None:
        self.step = step
        self.names = {**names, LOOPS: {}, SPEND: self._spend}
        self.afford = afford
        self.evaluator = evaluators
        self.spent = 0  # the iterations of all its loops

    def _spend(self, iterations: int) -> None:
        """An iteration of an inner loop is cheap, so 16 of them count as one against the limit."""
        self.spent += max(iterations, 0)
        self.afford(self.spent // 16)

    def value(self, expr: Expr) -> Any:
        return self.evaluator(expr)(self.names, {})

    def buffer(self, tensor: Tensor | None) -> Any:
        """A `Buffer`, a list of them, or None if it is absent."""
        return None if tensor is None else self.value(tensor.rows())

    def items(self, tensor: Tensor) -> list[Any]:
        """A `Buffer` for each item or part, or for the one tensor."""
        buffer = self.buffer(tensor)
        return list(buffer or ()) if tensor.each else [buffer]

    def assign(self, tensor: Tensor | None, values: list[Any]) -> None:
        if (buffer := self.buffer(tensor)) is not None:
            buffer.assign(values)

    @property
    def moves(self) -> list[tuple[Any, Any]]:
        """The target and the source of each move that takes place."""
        pairs = ((self.buffer(m.target), self.buffer(m.source)) for m in self.step.sink.moves)
        return [(target, source) for target, source in pairs if target is not None]

    def iterations(self, levels: Sequence[Expr] | None = None) -> Iterator[tuple[int, ...]]:
        """The values of the loop variables, which `value` sees meanwhile."""
        levels = self.step.levels if levels is None else levels
        if not levels:
            yield ()
            return
        span = range(self.value(levels[0].start), self.value(levels[0].stop))
        if levels[1:] and all(map(is_dense, levels)):  # refuse it before the work, not after
            count = math.prod(max(self.value(level.stop), 0) for level in levels)
            self.afford(count if self.step.sink.flat else count // 16)
        self.afford(span.stop - span.start)
        self._spend(span.stop - span.start)
        names, name, inner = self.names, levels[0].name, levels[1:]
        for at in span:
            names[name] = at
            if inner:
                for rest in self.iterations(inner):
                    yield (at, *rest)
            else:
                yield (at,)

    def function(self, name: str) -> Callable[..., Values]:
        """One of the step's functions. It raises `Refusal` if a check fails."""
        function, names, built = self.step.functions[name], self.names, self.evaluator
        params = [param.name for param in function.params]
        cases = [
            (
                [built(test) for test in case.when],
                [built(check) for check in case.checks],
                {key: built(value) for key, value in case.values.items()},
            )
            for case in function.cases
        ]

        def call(*args: float) -> Values:
            names.update(zip(params, args, strict=True))
            memo: Memo = {}
            for when, checks, values in cases:
                if not when or all(test(names, memo) for test in when):
                    for check in checks:
                        check(names, memo)
                    return {key: value(names, memo) for key, value in values.items()}
            raise AssertionError("the last case always applies")

        return call

    def clear(self, target: Tensor, kept: Values) -> None:
        elements = self.buffer(target).tensor.view(-1)
        elements[: kept["first"]] = elements[kept["last"] :] = 0

    def run_riders(self) -> None:
        """The checks and the clearing that ride with the step."""
        if isinstance(sink := self.step.sink, Stores) and sink.cleared:
            self.clear(sink.cleared, self.function("margins")())
        if riders := self.step.functions.get("validate"):
            check = self.function("validate")
            for iteration in self.iterations(riders.params):
                check(*iteration)

    def compute_all(self) -> list[Values]:
        compute = self.function("compute")
        return [compute(*iteration) for iteration in self.iterations()]

    def measure(self) -> list[Values]:
        """Computes and stores the values of each run, and has the sum of their lengths judged."""
        runs = self.compute_all()
        self.function("check_total")(min(sum(one["length"] for one in runs), INT_MAX))
        self.store(runs)
        return runs

    def store(self, computed: Sequence[Values]) -> None:
        """Write the step's values, which are in the order of their places."""
        for tensor in self.step.writes:
            self.assign(tensor, [values[value_key(tensor)] for values in computed])
