"""`cumulative_sum`: running sums along the last size of a tensor, in the tensor's own dtype."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ..diagnostics import Mistake
from ..frontend import arithmetic as ar
from ..frontend import fields
from ..ir import primitives as p
from ..ir.algebra import all_same, gap
from ..ir.expr import Expr
from ..ir.step import Launch, Move, Operand, Sink, Step, braces
from ..ir.tensor import Tensor
from . import Pattern

if TYPE_CHECKING:
    from ..derive.backward import Backward
    from ..frontend.step import StepReader
    from ..reference.steps import StepRun

# Element j of the result sums the source's elements before, through, from or after j. Each choice
# is whether the sum runs backward, and how far the boundary lies past j.
REACHES = {"before": (False, 0), "through": (False, 1), "from": (True, 0), "after": (True, 1)}


@dataclass(frozen=True)
class CumulativeSum(Sink):
    move: Move
    rows: Expr
    backward: bool
    shift: int

    schedule, passes, rounds = "cumulative_sum", "sums of blocks, then running sums", True

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return (self.move.target,)

    @property
    def moves(self) -> tuple[Move, ...]:
        return (self.move,)

    def interpret(self, run: StepRun) -> None:
        target, source = (run.buffer(t).tensor for t in (self.move.target, self.move.source))
        if target.numel() == 0:
            return
        rows = source.view(run.value(self.rows), -1 if source.numel() else 0)
        rows = rows.double() if rows.is_floating_point() else rows.long()
        sums = rows.new_zeros(len(rows), rows.size(1) + 1)
        sums[:, 1:] = (rows.flip(1) if self.backward else rows).cumsum(1)
        sums = (sums.flip(1) if self.backward else sums)[:, self.shift :]
        target.copy_(sums[:, : target.numel() // len(rows)].reshape(target.shape))

    def launch(self, step: Step) -> Launch:
        sides = (self.move.target.whole, self.move.source.whole)
        sums = braces(*sides, self.rows, p.const(self.backward), p.const(self.shift))
        return Launch("jf::cumulative_sum", (Operand("const jf::CumulativeSum&", "sums", sums),))

    def adjoint(self, step: Step, back: Backward) -> None:
        for move in back.reversed_moves(self.moves):
            sink = replace(self, move=move, backward=not self.backward, shift=1 - self.shift)
            back.add(Step("", step.location, sink, when=move.target.when))


def _read(step: StepReader) -> None:
    entry = step.entry
    entry.refuse(["for", "cases", "require"], "does not apply to this pattern")
    backward, shift = REACHES[fields.choice(entry["sums"], REACHES)]
    source = step.whole_tensor(entry["of"])
    if step.is_result(entry.text("into")):
        target = step.result(entry["into"])
    else:
        target = step.temporary_like(entry["into"], source, *source.shape)
    step.check_summable(source, entry["of"], "numeric")
    if source.trailing or target.each or target.like is not source or target.optional:
        hint = "it must be 'like' the source, always present, and have no '...'"
        raise Mistake(entry["into"].location, f"'{target.name}' cannot take these sums", hint)
    shape = target.while_written(step.when).shape
    growth, alike = gap(shape[-1], source.shape[-1]), all_same(shape[:-1], source.shape[:-1])
    if not alike or growth is None or growth + shift not in (0, 1):
        other = "less" if shift else "more"
        hint = f"its last size must be the source's or one {other}, and the others the same"
        raise Mistake(entry["into"].location, f"'{target.name}' has the wrong shape", hint)
    rows = step.op.passed(ar.volume(source.shape[:-1], f"the size of {source.name}"))
    step.add(CumulativeSum(Move(target, source), rows, backward, shift))


PATTERNS = {"cumulative_sum": Pattern(_read, ("of", "sums", "into"))}
