"""The two halves of a filter. No YAML names them: the pass `mark_filters` finds them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..ir import primitives as p
from ..ir.expr import Expr, Kind
from ..ir.step import Call, Launch, Move, Operand, Sink, Step, braces, size_operand, tensor_operand
from ..ir.tensor import Tensor

if TYPE_CHECKING:
    from ..reference.steps import StepRun

WORD = 64  # marks in each element of their tensor, from its lowest bit


@dataclass(frozen=True)
class Mark(Sink):
    """Sets the bit of each iteration whose `length` is 1. There is room for at least one more."""

    marks: Tensor

    schedule = "mark"
    flat = carries = True
    tiled = ("compute",)

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return (self.marks,)

    def interpret(self, run: StepRun) -> None:
        computed = run.compute_all()
        words = [0] * (len(computed) // WORD + 1)
        for at, values in enumerate(computed):
            words[at // WORD] |= values["length"] << at % WORD
        run.assign(self.marks, [p.wrapped(word, Kind.INT) for word in words])
        run.store(computed)

    def launch(self, step: Step) -> Launch:
        count = size_operand("count", step.levels[0].stop)
        return Launch("jf::mark", (count, tensor_operand("marks", self.marks)))


@dataclass(frozen=True)
class CopyMarked(Sink):
    """Lays the marked rows end to end, as `rows` rows. `starts` counts those before each word."""

    copies: tuple[Move, ...]
    marks: Tensor
    starts: Tensor
    rows: Expr
    merged: int

    schedule, passes = "copy_marked", "copy"

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return tuple(move.target for move in self.copies)

    @property
    def moves(self) -> tuple[Move, ...]:
        return self.copies

    def interpret(self, run: StepRun) -> None:
        words = run.buffer(self.marks).elements
        kept = [at for at in range(WORD * len(words)) if words[at // WORD] >> at % WORD & 1]
        for move in (move for move in self.copies if run.buffer(move.target)):
            source = run.value(move.source.rows(self.merged))
            run.buffer(move.target).as_rows(run.value(self.rows), source).gather(source, kept)

    def launch(self, step: Step) -> Launch:
        moves = (
            Call("jf::move_rows", (move.target.whole, self.rows, move.source.rows(self.merged)))
            for move in self.copies
        )
        operands = (
            tensor_operand("marks", self.marks),
            tensor_operand("starts", self.starts),
            Operand("std::initializer_list<jf::Move>", "moves", braces(*moves)),
        )
        return Launch("jf::copy_marked", operands)
