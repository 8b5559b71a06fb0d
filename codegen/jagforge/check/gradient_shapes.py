"""Follows shapes through a backward formula, to find one that cannot match its forward."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from .. import expr as ex
from ..expr import Expr, Kind
from ..model import Formula, Op, OpCall, Tensor, Upstream

_UNKNOWN = ex.name("unknown_", Kind.INT)


class Misfit(Exception):
    """Says what does not fit."""


def _declared(op: Op, name: str) -> Tensor | None:
    return next((t for t in op.tensors.values() if t.name == name and not t.each), None)


def tensor_of(formula: Formula, op: Op, ops: Mapping[str, Op | None]) -> Tensor | None:
    """What a formula gives, with sizes in the terms of `op`. None where that cannot be told."""
    if isinstance(formula, Upstream):
        return _declared(op, formula.result)
    if isinstance(formula, Expr):
        return _declared(op, formula.value) if formula.op == "name" else None
    if not isinstance(formula, OpCall) or (callee := ops[formula.op]) is None:
        return None
    sizes: dict[str, Expr] = {}
    passed: dict[str, Tensor] = {}
    for param, value in zip(callee.args, formula.args, strict=True):
        if isinstance(value, Expr) and value.kind is Kind.INT:
            sizes[param.name] = value
        wanted, found = _declared(callee, param.name), tensor_of(value, op, ops)
        if wanted and found:
            check_kind(found, wanted, f"the argument '{param.name}' of {callee.name}")
            passed[param.name] = found
            if _comparable(found, wanted):
                pairs = zip(wanted.shape, found.shape, strict=True)
                sizes = {a.value: b for a, b in pairs if a.op == "name"} | sizes
    if (result := callee.results[formula.result or 0].tensor).each:
        return None
    known = (ex.substitute(s, sizes) if s.names <= set(sizes) else _UNKNOWN for s in result.shape)
    source = passed.get(result.dtype_source.name)
    return replace(result, shape=tuple(known), dtypes=source.dtypes if source else result.dtypes)


def _comparable(a: Tensor, b: Tensor) -> bool:
    return len(a.shape) == len(b.shape) and a.flat == b.flat and not a.spread and not b.spread


def check_kind(found: Tensor, wanted: Tensor, what: str) -> None:
    if set(found.dtypes).isdisjoint(wanted.dtypes):
        raise Misfit(f"'{found.name}' can never have a dtype of {what}")
    if any(tensor.flat or tensor.spread for tensor in (found, wanted)):
        return
    fewer = min(found, wanted, key=lambda tensor: len(tensor.shape))
    if len(found.shape) != len(wanted.shape) and not fewer.trailing:
        ranks = len(found.shape), len(wanted.shape)
        raise Misfit(f"'{found.name}' has {ranks[0]} dimension(s), but {what} needs {ranks[1]}")


def check_gradient(found: Tensor, argument: Tensor) -> None:
    """Two different names count as two sizes. Of other expressions, only a constant gap tells."""
    check_kind(found, argument, f"'{argument.name}'")
    for a, b in (
        zip(found.shape, argument.shape, strict=False) if _comparable(found, argument) else ()
    ):
        if _UNKNOWN.value in a.names:
            continue
        if a.op == b.op == "name" and a.value != b.value:
            raise Misfit(
                f"the gradient has the size {a.value} where '{argument.name}' has {b.value}"
            )
        if gap := ex.gap(a, b):
            raise Misfit(f"a size of the gradient differs by {gap} from that of '{argument.name}'")
