"""Replaces what the front end has only stated about tensors with the steps that establish it.

For `lengths: {holds: lengths within N}` the front end declares the facts and the tensor
`lengths_starts_`, and leaves a `Lengths` statement. `insert_scans` puts a scan in its place, which
fills the starts and checks the facts. A step stands exactly where its statement stood, since the
order of the program decides which error a bad call gets.
"""

from __future__ import annotations

from dataclasses import replace

from ..ir import access
from ..ir import arithmetic as ar
from ..ir import primitives as p
from ..ir.access import View
from ..ir.builder import Builder
from ..ir.common_steps import at_least, check_each, scan_lengths
from ..ir.expr import Expr
from ..ir.graph import Holds, Lengths, Op
from ..ir.step import Step


def insert_scans(op: Op) -> Op:
    builder = Builder(tensors={**op.tensors}, contents={**op.contents})
    builder.program = [_scan(builder, s) if isinstance(s, Lengths) else s for s in op.program]
    return builder.finish(op)


def _scan(builder: Builder, s: Lengths) -> Step:
    step = scan_lengths(
        builder, s.title, s.location, s.starts, s.segment, s.length, s.text, s.limit
    )
    return replace(step, proves=(*s.proves, *step.proves))


def insert_checks(op: Op) -> Op:
    return replace(op, program=tuple(_check(s) if isinstance(s, Holds) else s for s in op.program))


def _check(holds: Holds) -> Step:
    tensor, facts, entry = holds.tensor, holds.facts, holds.levels[-1]
    # The items of a list may differ in length, and the loop is as long as the longest.
    is_ragged = entry.stop is not tensor.numel
    at = p.checked(entry, p.test(p.LT, entry, tensor.numel)) if is_ragged else entry
    if facts.ascending:
        checks = _ascending(holds, at)
    else:
        label = View.generic(tensor).element_label(entry)
        checks = [at_least(_element(holds, at), facts, *label, dtypes=tensor.dtypes)]
    if is_ragged:
        checks = [p.either(p.test(p.GE, entry, tensor.numel), check) for check in checks]
    step = check_each(holds.title, holds.location, holds.levels, tensor.present, *checks)
    return replace(step, proves=(tensor.name,))


def _element(holds: Holds, at: Expr) -> Expr:
    """An empty builder knows no facts, so the read does not assume what is being checked."""
    return access.element(Builder(), holds.tensor, at)


def _ascending(holds: Holds, at: Expr) -> list[Expr]:
    value, back = _element(holds, at), p.sub(at, 1)
    before = _element(holds, p.checked(back, p.test(p.GE, back, p.ZERO)))
    is_first = ar.compare(p.EQ, at, p.ZERO)
    test, least = (p.EQ, "0") if holds.facts.from_zero else (p.GE, "at least 0")
    starts = p.either(p.negation(is_first), ar.compare(test, value, p.ZERO))
    rises = p.either(is_first, ar.compare(p.GE, value, before))
    found = (*View.generic(holds.tensor).element_label(at), " is ", value)
    checks = [
        ar.check(starts, *found, f", but must be {least}"),
        ar.check(rises, *found, ", below the ", before, " before it"),
    ]
    if limit := holds.facts.limit:
        words = (", but must be at most ", limit, f", {holds.limit_text}")
        checks.append(ar.check(ar.compare(p.LE, value, limit), *found, *words))
    return checks
