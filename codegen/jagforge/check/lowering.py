"""Steps that the YAML implies without writing them: checks of contents, and prefix sums."""

from __future__ import annotations

from dataclasses import dataclass

from .. import expr as ex
from ..expr import Expr, Kind
from ..model import Allocate, Branch, Contents, Function, Loop, Step, Tensor, Total
from . import access
from . import arithmetic as ar
from .scope import Draft

TOTAL = ex.name("total_", Kind.INT, ex.NON_NEGATIVE)


@dataclass(frozen=True)
class Lengths:
    value: Expr
    text: str


@dataclass(frozen=True)
class Limit:
    """What lengths must add up to, or at most. It binds only if `when`."""

    value: Expr
    text: str
    exact: bool
    when: Expr = ex.TRUE


def one_more(count: Expr) -> Expr:
    return ex.node("add", Kind.INT, count, ex.ONE, span=(1, ex.INT_MAX))


def non_negative(op: Draft, lengths: Lengths) -> Expr:
    value = lengths.value
    if value.low >= 0:
        return value
    words = (*access.label(op, value, lengths.text), " is ", value, ", but must not be negative")
    return ar.demand(ar.narrowed(value, *ex.NON_NEGATIVE), ar.compare("ge", value, ex.ZERO), *words)


def check_total(subject: str, limit: Limit | None) -> Function:
    """The function that judges a sum of lengths. Kernels saturate the sum at the largest int64."""
    fits = ar.compare("lt", TOTAL, ex.const(ex.INT_MAX))
    checks = [ar.check(fits, f"the sum of {subject} overflows 64 bits")]
    if limit is not None:
        holds = ar.compare("eq" if limit.exact else "le", TOTAL, limit.value)
        but = f", but {limit.text} is " + "only " * (not limit.exact)
        words = (f"the sum of {subject} is ", TOTAL, but, limit.value)
        checks.append(ar.check(ex.either(ex.negation(limit.when), holds), *words))
    return Function((TOTAL,), (Branch((), tuple(checks), {}),))


def prefix_sums(
    op: Draft,
    title: str,
    loop: Loop,
    lengths: Lengths,
    starts: Tensor,
    limit: Limit | None,
    when: Expr,
    total: Total | None = None,
) -> None:
    """Fill `starts` with where each of the lengths begins, and then their sum."""
    compute = Function((loop.var,), (Branch((), (), {"length": non_negative(op, lengths)}),))
    op.program.append(Allocate(starts, starts.shape, when, temporary=True))
    functions = {"compute": compute, "check_total": check_total(lengths.text, limit)}
    sizes = {"count": loop.count}
    tensors = {"starts": starts}
    op.program.append(Step("scan", title, functions, sizes, tensors, total=total, when=when))
    op.tensors[starts.name] = starts
    op.contents[starts.name] = Contents(low=0)


def check_each(op: Draft, title: str, loop: Loop, checks: list[Expr], when: Expr) -> None:
    compute = Function((loop.var,), (Branch((), tuple(checks), {}),))
    op.program.append(Step("map", title, {"compute": compute}, {"count": loop.count}, when=when))


def flatten(op: Draft, loops: list[Loop], when: Expr) -> tuple[Loop, dict[str, Expr]]:
    """One loop in place of a rectangular nest, and each old variable in terms of the new one."""
    if len(loops) == 1:
        return loops[0], {}
    count = loops[0].count
    for loop in loops[1:]:
        count = ar.exact("mul", count, loop.count, "the number of iterations")
    count = op.passed(count, when=when)
    flat = Loop(ex.counter("iteration_", count), count)
    counters, rest = {}, flat.var
    for loop in reversed(loops):  # no count is 0 while the body runs, so the divisions are safe
        value = rest if loop is loops[0] else access.size_of("mod", rest, loop.count)
        counters[loop.name] = ex.alike(loop.var, "let", value, value=loop.name.rstrip("_"))
        rest = access.size_of("div", rest, loop.count)
    return flat, counters
