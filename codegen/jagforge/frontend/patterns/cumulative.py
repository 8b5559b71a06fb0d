"""Reads `cumulative_sum`: running sums along the last size of a tensor."""

from __future__ import annotations

from ...diagnostics import Mistake
from ...ir import arithmetic as ar
from ...ir.algebra import all_same, gap
from ...ir.sinks import CumulativeSum
from ...ir.step import Move
from .. import fields
from ..step import Pattern, StepReader, wrong_shape

# Element j of the result sums the source's elements before, through, from or after j. Each choice
# is whether the sum runs backward, and how far the boundary lies past j.
REACHES = {"before": (False, 0), "through": (False, 1), "from": (True, 0), "after": (True, 1)}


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
        raise wrong_shape(target, entry["into"], hint)
    rows = step.op.passed(ar.volume(source.shape[:-1], f"the size of {source.name}"))
    step.add(CumulativeSum((Move(target, source),), rows, backward, shift))


PATTERNS = {"cumulative_sum": Pattern(_read, ("of", "sums", "into"))}
