"""Mends a random call that a check refuses, by solving the check for one of its free values."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from random import Random

from ..ir import expr as ex
from ..ir import primitives as p
from ..ir.expr import Expr
from ..reference import Refusal
from ..reference.buffers import Buffer
from ..reference.values import Names, evaluate


@dataclass
class Repairs:
    """Changes `free`, a draw's sizes and scalars, and notes elements that tensors must have."""

    free: Names
    random: Random
    elements: dict[str, dict[int, int]] = field(default_factory=dict)

    def mend(self, refusal: Refusal) -> bool:
        if refusal.guard is None:
            return False
        condition, names = refusal.guard.args[1].plain, refusal.names
        options = list(_solutions(condition, names))
        self.random.shuffle(options)
        for place, value in options:
            if self._assign(place, value, names):
                self._sweep(condition, place, names)
                return True
        return False

    def _sweep(self, condition: Expr, place: Expr, names: Names) -> None:
        """A check in a loop likely fails in the later iterations too. Mend those likewise."""
        loops = [n for n in place.reads if n not in self.free and isinstance(names.get(n), int)]
        with suppress(IndexError):  # which is where the loop has ended
            while len(loops) == 1 and names[loops[0]] < 1 << 16:
                names[loops[0]] += 1
                if not evaluate(condition, names):
                    values = [v for at, v in _solutions(condition, names) if at is place]
                    if not values or not self._assign(place, values[0], names):
                        return

    def _assign(self, place: Expr, value: int, names: Names) -> bool:
        while place.op in (p.CONVERT, p.IF):
            first = place.op is not p.IF or evaluate(place.args[0], names)
            place = place.args[(place.op is p.IF) + (not first)]
        if place.op is p.NAME and type(self.free.get(place.value)) is int:
            self.free[place.value] = value
            return value >= 0
        if place.op is p.PRODUCT and isinstance(self.free.get(place.args[0].value), list):
            self.free[place.args[0].value][:] = [value]
            return True
        if place.op not in (p.LOAD, p.ENTRY) or place.args[0].value not in self.free:
            return False
        name, index = place.args[0].value, evaluate(place.args[1], names)
        if isinstance(names[name], Buffer):
            names[name].elements[index] = self.elements.setdefault(name, {})[index] = value
        else:
            names[name][index] = self.free[name][index] = value
        return True


def _solutions(condition: Expr, names: Names) -> Iterator[tuple[Expr, int]]:
    """Places, each with a value that would make a part of a false condition true."""
    if condition.op is p.IF:
        yield from _solutions(condition.args[1 if evaluate(condition.args[0], names) else 2], names)
    elif condition.op is p.OR:
        for part in condition.args:
            yield from _solutions(part, names)
    elif condition.op is p.AND:
        yield from _solutions(condition.args[bool(evaluate(condition.args[0], names))], names)
    elif condition.op in (p.BELOW, p.LT) and condition.args[0].op is p.LOAD:
        value, size = (evaluate(side, names) for side in condition.args)
        if condition.args[0].kind in ex.INTEGERS and size > 0:
            yield condition.args[0], value % size
    elif condition.op in (p.EQ, p.LE, p.GE, p.GT) and condition.args[0].kind in ex.INTEGERS:
        a, b = condition.args
        if a.op is p.MOD and condition.op is p.EQ:
            value, step = (evaluate(side, names) for side in a.args)
            yield a.args[0], (abs(value) % (1 << 12) // (step or 1) + 1) * step
        else:
            yield _solved(a, evaluate(b, names) + (condition.op is p.GT), names)
            yield _solved(b, evaluate(a, names) - (condition.op is p.GT), names)


def _solved(side: Expr, value: int, names: Names) -> tuple[Expr, int]:
    if side.op in (p.ADD, p.SUB):
        other = evaluate(side.args[1], names)
        return _solved(side.args[0], value + (other if side.op is p.SUB else -other), names)
    if side.op is p.MUL:
        for factor, other in (side.args[::-1], side.args):
            if (known := evaluate(other, names)) and value % known == 0:
                return _solved(factor, value // known, names)
    return side, value
