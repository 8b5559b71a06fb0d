"""Builds the steps, and parts of steps, that more than one stage needs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import reduce

from .. import dtypes
from ..diagnostics import Location
from . import access
from . import arithmetic as ar
from . import primitives as p
from .access import View
from .builder import Builder
from .expr import INT_MAX, Expr
from .graph import Limit
from .sinks import Elements, RunArrays, Scan, Side, Store
from .step import Function, Step, value_key
from .tensor import Contents, Role, Tensor

TOTAL = p.size_named("total_")  # the parameter of `check_total`
UNBOUNDED = p.const(INT_MAX)
CHOSEN = "the chosen lengths"  # what messages call the lengths of a step's runs
ROOM_CHECK = "the room for its runs"


def check_each(
    title: str, at: Location, levels: tuple[Expr, ...], when: Expr, *checks: Expr
) -> Step:
    return Step(title, at, Elements(), levels, {"compute": Function.of(levels, *checks)}, when=when)


def write_each(
    title: str, at: Location, var: Expr, when: Expr, target: Tensor, value: Expr
) -> Step:
    compute = Function.of((var,), **{value_key(target): value})
    return Step(title, at, Elements(), (var,), {"compute": compute}, (target,), when)


def sum_of_tensors(builder: Builder, total: Tensor, parts: Sequence[Tensor]) -> Store:
    """Adds tensors of one shape. One that is absent counts as zeros."""
    entry = p.index("entry_", total.numel)
    terms = (p.choice(t.present, access.element(builder, t, entry), p.const(0.0)) for t in parts)
    return Store(total, (entry,), entry, reduce(p.add, terms))


def at_least(
    value: Expr, facts: Contents, *label: ar.Piece, dtypes: Iterable[dtypes.DType] = ()
) -> Expr:
    """Checks a lower bound. A float that is the bound, as one of `dtypes` rounds it, passes too."""
    if facts.least is None:
        words = (" is ", value, f", but must be at least {facts.low}")
        return ar.check(ar.compare(p.GE, value, p.const(facts.low)), *label, *words)
    below = sorted({r for dtype in dtypes if (r := dtype.rounded(facts.least)) < facts.least})
    is_rounded = (p.test(p.EQ, value, p.const(rounded)) for rounded in below)
    holds = p.either(p.test(p.GE, value, p.const(facts.least)), *is_rounded)
    return ar.check(holds, *label, f" must be at least {facts.least}")


def failure(levels: tuple[Expr, ...], before: str, after: str = "") -> Function:
    """A function that only fails, with the number of the iteration between two texts."""
    iteration = p.at(levels, [level.stop for level in levels])
    return Function.of(levels, ar.check(p.FALSE, before, iteration, after))


def sum_overflow(levels: tuple[Expr, ...], target: Tensor) -> Function:
    return failure(levels, f"the dtype of {target.name} is too narrow for the sum of segment ")


# Scans


def check_total(subject: str, limit: Limit | None) -> Function:
    """The function that judges a sum of lengths. Kernels saturate the sum at the largest int64."""
    fits = p.test(p.LT, TOTAL, p.const(INT_MAX))
    checks = [ar.check(fits, f"the sum of {subject} overflows 64 bits")]
    if limit is not None:
        holds = p.test(p.EQ if limit.exact else p.LE, TOTAL, limit.value)
        but = f", but {limit.text} is " if limit.exact else f", but {limit.text} is only "
        words = (f"the sum of {subject} is ", TOTAL, but, limit.value)
        checks.append(ar.check(p.either(p.negation(limit.when), holds), *words))
    return Function.of((TOTAL,), *checks)


def new_starts(builder: Builder, name: str, count: Expr, when: Expr, limit: Expr | None) -> Tensor:
    """For a scan to fill with where `count` segments start, and where the last one ends."""
    builder.tensors[name] = Tensor(name, (dtypes.INT64,), (p.add(count, 1),), Role.TEMPORARY, when)
    builder.contents[name] = Contents(low=0, ascending=True, from_zero=True, limit=limit)
    return builder.tensors[name]


def scan(title: str, at: Location, starts: Tensor, compute: Function, total: Function) -> Step:
    """`compute` gives each `length`, and `total` judges their sum."""
    functions = {"compute": compute, "check_total": total}
    step = Step(title, at, Scan(starts), compute.params, functions)
    return replace(step, when=starts.when, proves=(starts.name,))


def summing_within(step: Step, limit: Expr) -> Step:
    """A scan with the fact that its sum is at most `limit`, where no call can make it more."""
    fact = p.assume(p.TRUE, p.test(p.LE, TOTAL, limit))
    total = Function.of((TOTAL,), *step.functions["check_total"].exprs, fact)
    return replace(step, functions={**step.functions, "check_total": total})


def scan_lengths(
    builder: Builder,
    title: str,
    at: Location,
    starts: Tensor,
    segment: Expr,
    length: Expr,
    text: str,
    limit: Limit | None = None,
) -> Step:
    """Scans the `length` of each `segment`, which messages call `text`."""
    if limit and limit.exact and limit.when is p.TRUE:
        builder.contents[starts.name] = replace(builder.contents[starts.name], total=limit.value)
    compute = Function.of((segment,), length=access.non_negative(builder, length, text))
    return scan(title, at, starts, compute, check_total(text, limit))


# The sides of a `MultiCopy`


def count_of(side: Side) -> Expr:
    return side[0].each.stop if side[0].each else p.const(len(side))


def rows_of(side: Side, item: Expr, axis: int) -> Expr:
    if side[0].is_list:
        return side[0].shape_of_item(item)[axis]
    rows = side[-1].shape[axis]
    for number, tensor in reversed([*enumerate(side[:-1])]):
        rows = p.choice(p.test(p.EQ, item, p.const(number)), tensor.shape[axis], rows)
    return rows


def label_of(side: Side, item: Expr) -> tuple[ar.Piece, ...]:
    if side[0].is_list:
        return (f"{side[0].name}[", item, "]")
    names = ", ".join(tensor.name for tensor in side)
    return (f"[{names}][", item, "]") if len(side) > 1 else (names,)


def filled_rows(builder: Builder, runs: RunArrays, item: Expr) -> Expr:
    """The rows of the runs of one packed tensor."""
    starts = View(runs.starts.ref, runs.starts)
    ends = (p.mul(at, runs.each) for at in (item, p.add(item, 1)))
    first, last = (p.checked_below(end, runs.starts.shape[0]) for end in ends)
    return access.length_of(access.segment(builder, starts, first, last))


def room_check(builder: Builder, step: Step, runs: RunArrays, packed: Side, exact: bool) -> Step:
    """Checks that each packed tensor has room for its runs or, if `exact`, for no more."""
    item = p.index("item_", count_of(packed))
    filled, rows = filled_rows(builder, runs, item), rows_of(packed, item, runs.axis)
    words = ("the runs of ", *label_of(packed, item), " add up to ", filled, ", but its size is ")
    check = ar.check(p.test(p.EQ if exact else p.LE, filled, rows), *words, rows)
    return check_each(f"{step.title}: {ROOM_CHECK}", step.location, (item,), step.when, check)
