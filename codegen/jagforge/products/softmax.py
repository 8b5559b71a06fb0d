"""Finds the maxima that can run along with their sums, so that a softmax takes one sweep."""

from __future__ import annotations

from dataclasses import dataclass

from ..ir import primitives as p
from ..ir.draws import MASKED
from ..ir.expr import Expr
from . import values as v
from .outputs import reachable
from .plan import Plan
from .values import HELD


@dataclass(frozen=True)
class Running:
    """Each term of the `scaled` sums has the factor `exp(maximum.term - maximum)`."""

    maximum: v.Reduced
    scaled: tuple[v.Reduced | v.RowSum, ...]


@dataclass(frozen=True)
class Sweep:
    members: tuple[v.Swept, ...]
    running: tuple[Running, ...] = ()

    @property
    def made(self) -> list[v.Swept]:
        return [*(own.maximum for own in self.running), *self.members]


def merged_sweeps(plan: Plan) -> list[Sweep]:
    """The plan's, with each such maximum moved into the first sweep that it can run in."""
    sweeps = [Sweep(tuple(members)) for members in plan.sweeps]
    if any(isinstance(node, v.Repeated) for node in plan.nodes):
        return sweeps
    for top in (n for n in plan.nodes if isinstance(n, v.Reduced) and n.reducer is p.GREATEST):
        (home,) = (at for at, own in enumerate(sweeps) if top in own.made)
        for at, own in reversed(list(enumerate(sweeps))):
            if at != home and (scaled := _scaled_by(top, own)):
                sweeps[at] = Sweep(own.members, (*own.running, Running(top, scaled)))
                others = tuple(node for node in sweeps[home].members if node != top)
                sweeps[home] = Sweep(others, sweeps[home].running)
                break
    return [own for own in sweeps if own.members]


def _scaled_by(top: v.Reduced, sweep: Sweep) -> tuple[v.Reduced | v.RowSum, ...]:
    """Empty unless all members that need the maximum have it only in that factor."""
    users = [node for node in sweep.made if top in reachable([node])]
    sums = [
        node
        for node in users
        if isinstance(node, v.RowSum) or (isinstance(node, v.Reduced) and node.reducer is p.SUM)
    ]
    is_alike = all(node.keys == top.keys for node in sums)
    fits = is_alike and all(_has_factor(tile, top) for node in sums for tile in node.tiles)
    return tuple(sums) if fits and sums == users else ()


def _needs(expr: Expr, top: v.Reduced) -> bool:
    return top in reachable(v.nodes_in(expr))


def _has_factor(tile: Expr, top: v.Reduced) -> bool:
    if tile.op is HELD:
        return isinstance(tile.value, v.Vectors) and _has_factor(tile.value.value, top)
    if tile.op is p.EXP and (difference := tile.args[0]).op is p.SUB:
        term, shift = difference.args
        return term is top.term and shift.op is HELD and shift.value == top
    needing = [at for at, operand in enumerate(tile.operands) if _needs(operand, top)]
    is_linear = (
        needing == [0] if tile.op in (p.QUOTIENT, MASKED) else tile.op is p.MUL and not needing[1:]
    )
    return bool(needing) and is_linear and _has_factor(tile.operands[needing[0]], top)
