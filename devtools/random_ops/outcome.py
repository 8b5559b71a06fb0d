"""What became of a random op on one back end, and the sum of many."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

INTERPRETER = "interpreter"  # the back end that needs no compiler
MARK = "random op:"  # starts the lines that a batch prints


@dataclass
class Outcome:
    seed: int
    refusal: str = ""  # what `check` says, if it does not accept the op
    failure: str = ""
    valid: int = 0  # calls
    broken: int = 0
    busy: bool = False  # some valid call had elements in all of its tensors
    derived: bool = False
    slopes: int = 0  # compared with finite differences
    counts: int = 0  # of the work of its backward, each at two sizes

    @property
    def passed(self) -> bool:
        return not (self.refusal or self.failure)


def summary(outcomes: Sequence[Outcome]) -> str:
    def total(field: str) -> str:
        return f"{sum(getattr(outcome, field) for outcome in outcomes):,}"

    refused, failed = (sum(bool(getattr(o, f)) for o in outcomes) for f in ("refusal", "failure"))
    return (
        f"{len(outcomes):,} ops: {failed} failed, {refused} refused, {total('passed')} passed, "
        f"of which {total('busy')} had calls with no empty tensor; "
        f"{total('valid')} valid and {total('broken')} broken calls; "
        f"{total('slopes')} slopes and {total('counts')} counts of work "
        f"of {total('derived')} derived gradients"
    )
