"""What can be proven of the runs that a step names, which decides the kernel of its adjoint.

The adjoint of a gather of runs must in general add, as runs may overlap. If they
`follow_each_other`, it is a plain copy. If they are `whole_segments`, any two are the same or
disjoint, so it can add segment by segment.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from ..ir import primitives as p
from ..ir.algebra import gap, same
from ..ir.analysis import is_on_host, passed, root_name
from ..ir.builder import Builder
from ..ir.expr import Expr, Kind, node, rewrite, substitute
from ..ir.step import Function, Step
from ..ir.tensor import Role, Tensor

_MOST_CHOICES = 8  # a proof tries the arms of each


def follow_each_other(builder: Builder, step: Step) -> bool:
    """Whether each run provably ends before that of the next iteration starts."""
    compute, levels = step.functions["compute"], step.levels
    taken = "copied" if "copied" in compute.cases[0].values else "length"
    start, count = (_by_starts(builder, compute.value(key)) for key in ("from", taken))
    for at, level in enumerate(levels):
        last = {inner.name: p.sub(inner.stop, 1) for inner in levels[at + 1 :]}
        following = dict.fromkeys(last, p.ZERO) | {level.name: p.add(level, 1)}
        end = substitute(p.add(start, count), last)
        if not _is_at_least(substitute(start, following).plain, end.plain, _MOST_CHOICES):
            return False
    return True


def _by_starts(builder: Builder, value: Expr) -> Expr:
    """With each length that has been scanned as the difference of two starts."""

    def rule(e: Expr) -> Expr:
        known = builder.contents.get(root_name(e)) if e.op is p.LOAD else None
        if not known or not known.starts:
            return e
        ends = (p.add(e.args[1], 1), e.args[1])
        starts, limits = known.starts.ref, Kind.INT.limits
        return p.sub(*(node(p.LOAD, Kind.INT, starts, at, value=limits) for at in ends))

    return rewrite(value.plain, rule)


def _is_at_least(a: Expr, b: Expr, choices: int) -> bool:
    """Whether `a >= b`, by trying the arms of up to so many `if`s, minima and maxima."""
    if (distance := gap(a, b)) is not None:
        return distance >= 0
    choice = next(filter(None, map(_outermost_choice, (b, a))), None)
    if choice is None or choices == 0:
        return False

    def sides(value: Expr) -> list[Expr]:
        return [rewrite(side, lambda e: value if e is choice else e) for side in (a, b)]

    # If `a - b` falls as a minimum rises, either arm gives a lower bound of it, so one proof is
    # enough. The same goes for a maximum with which it rises.
    slope = gap(p.sub(*sides(p.ONE)), p.sub(*sides(p.ZERO))) or 0
    one_is_enough = (choice.op is p.MIN and slope < 0) or (choice.op is p.MAX and slope > 0)
    arms = (_is_at_least(x, y, choices - 1) for x, y in map(sides, choice.args[-2:]))
    return any(arms) if one_is_enough else all(arms)


def _outermost_choice(value: Expr) -> Expr | None:
    if value.op in (p.ADD, p.SUB, p.MUL):
        return next(filter(None, map(_outermost_choice, value.args)), None)
    return value if value.op in (p.MIN, p.MAX, p.IF) else None


@dataclass(frozen=True)
class WholeSegments:
    """Each run is `count` neighbouring segments. `compute` numbers the first as its `from`."""

    starts: Tensor
    count: Expr
    compute: Function


def whole_segments(builder: Builder, step: Step, rows: Expr) -> WholeSegments | None:
    """If the runs are segments of some lengths, which lie within so many `rows`."""
    compute, cases, forms = step.functions["compute"], [], set()
    for case in compute.cases:
        start, length = (case.values[key].stripped for key in ("from", "length"))
        if "copied" in case.values or length.op is not p.SUB:
            return None
        last, first = (end.stripped for end in length.args)
        if not start.op is first.op is last.op is p.LOAD or not same(start, first):
            return None
        count = _distance(last.args[1], first.args[1])
        if count is None or root_name(first) != root_name(last):
            return None
        forms.add((root_name(first), count))
        values = {"from": first.args[1], "length": case.values["length"]}
        cases.append(replace(case, values=values))
    (name, count), *others = forms
    starts, known = builder.tensors[name], builder.contents.get(name)
    scanned = starts.role is Role.TEMPORARY and known and known.from_zero and known.ascending
    if others or not (scanned and known and known.limit and same(known.limit, rows)):
        return None
    return WholeSegments(starts, count, replace(compute, cases=tuple(cases)))


def _distance(last: Expr, first: Expr) -> Expr | None:
    """1, or a size of which `first` is a multiple."""
    if gap(last, first) == 1:
        return p.ONE
    factors = first.stripped.args if first.stripped.op is p.MUL else ()
    for size in (passed(factor) for factor in factors if not factor.can_fail):
        if is_on_host(size) and size.low >= 0 and same(p.add(first, size), last):
            return size
    return None
