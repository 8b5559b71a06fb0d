"""Prints the parts of an op's `autograd.Function`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from .. import dtypes
from ..expr import Expr
from ..model import (
    Bind,
    Constant,
    Formula,
    Gradient,
    Item,
    Op,
    OpCall,
    Upstream,
    parts,
    result_of_size,
)
from .python import PythonPrinter


@dataclass(frozen=True)
class Backward:
    """What an op's `autograd.Function` computes and saves, so that its formulas can run later."""

    op: Op

    @property
    def needed(self) -> list[str]:
        found = (p for g in self.op.gradients for p in parts(g.formula) if isinstance(p, Expr))
        return sorted({name for expr in found for name in expr.names})

    def _is_tensor(self, name: str) -> bool:
        return any(arg.name == name and arg.type.startswith("Tensor") for arg in self.op.args)

    @property
    def saved_tensors(self) -> list[str]:
        return [name for name in self.needed if self._is_tensor(name)]

    @property
    def saved_values(self) -> list[str]:
        return [name for name in self.needed if not self._is_tensor(name)]

    @property
    def binds(self) -> list[Bind]:
        """The sizes that the formulas use, and those that these need in turn."""
        wanted, found = set(self.needed), []
        for statement in reversed(self.op.program):
            if isinstance(statement, Bind) and statement.name in wanted:
                found.append(statement)
                wanted |= statement.value.names
                wanted |= statement.each.count.names if statement.each else set()
        return found[::-1]

    @property
    def totals(self) -> Iterator[tuple[str, str]]:
        """Each data-dependent size that is needed, with a result that has so many rows."""
        for step in self.op.steps:
            if step.total and step.total.name in self.needed:
                yield step.total.name, result_of_size(self.op, step.total.name) or ""

    @property
    def class_name(self) -> str:
        return f"_{self.op.name}_"

    @property
    def has_floating_result(self) -> bool:
        return any(set(result.tensor.dtypes) & set(dtypes.SUMMABLE) for result in self.op.results)

    @property
    def tracked(self) -> str:
        """The arguments that can have a gradient, with lists spread out."""
        return ", ".join("*" * bool(g.per_item) + g.argument for g in self.op.gradients)

    @property
    def returned(self) -> str:
        """The op's results, from the flat tuple that the function returns."""
        if self.op.returns_list:
            return "_support.present(_flat)"
        if len(self.op.results) > 1:
            return "_flat"
        return "[*_flat]" if self.op.results[0].tensor.is_list else "_flat[0]"

    def formula(self, gradient: Gradient, formula: Formula | None = None) -> str:
        formula = gradient.formula if formula is None else formula
        match formula:
            case Expr():
                text = PythonPrinter(self.op, symbolic=True)(formula)
                return f"_pick({text})" if text in gradient.per_item else text
            case Upstream():
                return (
                    f"_pick(_grad_{formula.result})"
                    if gradient.per_item
                    else f"_grad_{formula.result}"
                )
            case Constant():
                return formula.text
            case Item():
                return f"{self.formula(gradient, formula.of)}[{formula.index}]"
            case OpCall():
                args = ", ".join(self.formula(gradient, arg) for arg in formula.args)
                chosen = "" if formula.result is None else f"[{formula.result}]"
                return f"_ops.{formula.op}.default({args}){chosen}"
        return f"[{', '.join(self.formula(gradient, item) for item in formula)}]"
