"""Where an expression stands: the names that it sees, and what it may do there."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace

from .draft import Draft, words


@dataclass(frozen=True)
class Loop:
    name: str
    bound: str  # a size that the variable is below
    span: tuple[str, str] | None = None  # the ends of its range, if that is a segment
    keys: str = ""  # if it runs over distinct values: the size of their vector


@dataclass(frozen=True)
class Let:
    name: str
    kind: str
    needs: frozenset[str]  # the variables that must be in sight
    place: Place  # where it was drawn
    parameter: Loop | None = None


@dataclass(frozen=True)
class Place:
    op: Draft
    loops: tuple[Loop, ...] = ()
    values: tuple[tuple[str, str], ...] = ()  # further names, with their kinds
    states: tuple[tuple[str, str], ...] = ()  # likewise, of a scan; its floats are not exact
    known: frozenset[str] = frozenset()  # the conditions that hold here
    kernel: bool = True
    reduces: bool = False  # it may have generators
    exact: bool = True  # it may have no float that comes from rows or from a sum
    lets: list[Let] = field(default_factory=list)  # these two are shared by a whole step
    bodies: dict[str, str] = field(default_factory=dict)

    @property
    def variables(self) -> frozenset[str]:
        named = (name for name, _ in (*self.values, *self.states))
        return frozenset([*(loop.name for loop in self.loops), *named])

    def loop(self, bound: str, span: tuple[str, str] | None = None) -> Loop:
        """A new variable. Those that are not in sight of each other often have one name."""
        free = [name for name in "bijkh" if name not in self.variables][:2]
        reused = free and self.op.chance(0.85)
        return Loop(self.op.pick(free) if reused else self.op.name("i"), bound, span)

    def inside(self, *loops: Loop) -> Place:
        return replace(self, loops=(*self.loops, *loops))

    def knowing(self, condition: str) -> Place:
        return replace(self, known=self.known | {condition})

    def exactly(self) -> Place:
        return replace(self, exact=True)

    def named(self, kind: str, text: str, parameter: bool = True) -> str:
        """Makes it a `let`, often with its innermost variable as a parameter."""
        used = words(text)
        indirect = frozenset().union(*(let.needs for let in self.lets if let.name in used))
        free = [loop for loop in self.loops if loop.name in used - indirect and not loop.keys]
        passed = free[-1] if parameter and free and self.op.chance(0.6) else None
        needs = self.variables & (used | indirect) - {passed and passed.name}
        name = self.op.name("f")
        self.lets.append(Let(name, kind, needs, self, passed))
        key = f"{name}({passed.name})" if passed else name
        self.bodies[key] = text
        return key

    def uses(self, kind: str) -> list[str]:
        """Each way to use here a `let` that the step has already."""
        found = []
        for let in self.lets:
            loops = {loop for loop in let.place.loops if loop.name in let.needs}
            visible = let.needs <= self.variables and loops <= {*self.loops}
            allowed = let.place.known <= self.known and (let.place.exact or not self.exact)
            if let.kind == kind and visible and allowed:
                if let.parameter is None:
                    found.append(let.name)
                else:
                    fitting = (v for v in self.loops if v.bound == let.parameter.bound)
                    found += [f"{let.name}({loop.name})" for loop in fitting]
        return found


def bracketed(text: str) -> str:
    return text if re.fullmatch(r"\w+", text) else f"({text})"
