"""Follows shapes through a backward formula, to find one that cannot match its forward."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from ..ir import primitives as p
from ..ir.algebra import gap
from ..ir.expr import Expr, Kind, substitute
from ..ir.formula import Formula, Item, OpCall, Saved, Upstream
from ..ir.graph import Op
from ..ir.tensor import Tensor

_UNKNOWN = p.name("unknown_", Kind.INT)


class Misfit(Exception):
    """Says what does not fit."""


def _declared(op: Op, name: str) -> Tensor | None:
    tensor = op.tensor(name)
    return tensor if tensor and not (tensor.each or tensor.stored) else None


def tensor_of(formula: Formula, op: Op, ops: Mapping[str, Op | None]) -> Tensor | None:
    """What a formula gives, with sizes in the terms of `op`. None where that cannot be told."""
    if isinstance(formula, Upstream | Saved):
        return _declared(op, formula.result)
    if isinstance(formula, Expr):
        return _declared(op, formula.value) if formula.op is p.NAME else None
    formula, index = (formula.of, formula.index) if isinstance(formula, Item) else (formula, 0)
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
                sizes = {a.value: b for a, b in pairs if a.op is p.NAME} | sizes
    if callee.results[0].tensor.is_list or (result := callee.results[index].tensor).each:
        return None
    known = (substitute(s, sizes) if s.reads <= set(sizes) else _UNKNOWN for s in result.shape)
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
    if not _comparable(found, argument):
        return
    name = argument.name
    for a, b in zip(found.shape, argument.shape, strict=True):
        if _UNKNOWN.value in a.names:
            continue
        if a.op is b.op is p.NAME and a.value != b.value:
            raise Misfit(f"the gradient has the size {a.value} where '{name}' has {b.value}")
        if distance := gap(a, b):
            raise Misfit(f"a size of the gradient differs by {distance} from that of '{name}'")
