"""Sums of whole tensors, for gradients that no expression can read. No YAML names this pattern."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..ir.expr import Expr
from ..ir.step import Call, Launch, Move, Operand, Sink, Step
from ..ir.tensor import Tensor

if TYPE_CHECKING:
    from ..derive.backward import Backward
    from ..reference.steps import StepRun


@dataclass(frozen=True)
class AddUp(Sink):
    """One or two terms, of which an absent one counts as zeros. Each has as many elements as the
    total, in its order, but it may be one vector where the total is a list, or the reverse."""

    total: Tensor
    terms: tuple[Tensor, ...]

    schedule, rounds = "add_up", True

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return (self.total,)

    @property
    def moves(self) -> tuple[Move, ...]:
        return tuple(Move(self.total, term) for term in self.terms)

    def interpret(self, run: StepRun) -> None:
        def items(tensor: Tensor) -> list[Any]:
            value = run.value(tensor.whole)
            return value if tensor.is_list else [value] * (value is not None)

        terms = [[x for item in items(term) for x in item.elements] for term in self.terms]
        sums = [*map(sum, zip(*filter(None, terms), strict=True))]
        for item in items(self.total) if sums else ():
            count = item.tensor.numel()
            item.tensor.copy_(item.precise.new_tensor(sums[:count]).view(item.tensor.shape))
            del sums[:count]

    def launch(self, step: Step) -> Launch:
        lists = [*map(_as_list, (self.total, *self.terms)), Call("jf::TensorList", ())]
        named = zip(("total", "first", "second"), lists, strict=False)
        return Launch("jf::add_up", tuple(Operand("jf::TensorList", *pair) for pair in named))

    def adjoint(self, step: Step, back: Backward) -> None:
        for move in back.reversed_moves(self.moves):
            sink = AddUp(move.target, (move.source,))
            back.add(Step("", step.location, sink, when=move.target.when))


def _as_list(tensor: Tensor) -> Expr | Call:
    return tensor.whole if tensor.is_list else Call("jf::as_list", (tensor.whole,))
