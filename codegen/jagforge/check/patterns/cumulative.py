"""`cumulative_sum`: running sums along the last size of a tensor, in the tensor's own dtype."""

from __future__ import annotations

from ... import expr as ex
from ...diagnostics import Mistake
from ...model import Move, Step
from .. import arithmetic as ar
from .. import fields
from ..step import StepReader

# Element j of the result sums the source's elements before, through, from or after j. Each choice
# is whether the sum runs backward, and how far the boundary lies past j.
REACHES = {"before": (0, 0), "through": (0, 1), "from": (1, 0), "after": (1, 1)}


def read(step: StepReader) -> Step:
    entry = step.entry
    entry.refuse(["for", "cases", "require"], "does not apply to this pattern")
    backward, shift = REACHES[fields.choice(entry["sums"], REACHES)]
    source, target = step.whole_tensor(entry["of"]), step.result(entry["into"])
    step.check_summable(source, entry["of"], "numeric")
    if source.trailing or target.each or target.like is not source or target.optional:
        hint = "it must be 'like' the source, always present, and have no '...'"
        raise Mistake(entry["into"].location, f"'{target.name}' cannot take these sums", hint)
    growth = ex.gap(target.shape[-1], source.shape[-1])
    alike = len(target.shape) == len(source.shape) and all(
        map(ex.same, target.shape[:-1], source.shape[:-1])
    )
    if not alike or growth is None or growth + shift not in (0, 1):
        other = "less" if shift else "more"
        hint = f"its last size must be the source's or one {other}, and the others the same"
        raise Mistake(entry["into"].location, f"'{target.name}' has the wrong shape", hint)
    rows = step.op.passed(ar.volume(source.shape[:-1], f"the size of {source.name}"))
    sizes = {"rows": rows, "backward": ex.const(backward), "shift": ex.const(shift)}
    return step.finish(
        "cumulative_sum", {}, sizes=sizes, moves=(Move(target, source),), rounds=True
    )
