"""Random `scan` steps.

Each state forgets: its next value depends on the earlier ones by a slope below 1. Otherwise a long
scan would blow a rounding up until no result could be told from a wrong one.
"""

from __future__ import annotations

from dataclasses import replace

from . import ranges, reads
from .draft import Draft, Shape
from .expressions import expression
from .place import Loop, Place
from .steps import StepDraft

States = dict[str, str]  # the kind of each


def scan(op: Draft) -> None:
    step = StepDraft(op)
    step.place = replace(step.place, reduces=op.chance(0.3), exact=False)
    outer = [step.first_loop(), *(step.loop() for _ in range(op.chance(0.15)))]
    outer = outer if op.chance(0.9) else _without_loops(step)
    outside, widths = step.place, [op.width(), op.width()]
    kinds = ["float"] * 3 + [f"row {widths[0]}"] * 5 + [f"row {widths[1]}", "int"]
    states = {op.name("h"): op.pick(kinds) for _ in range(op.pick([1, 1, 2, 2, 3]))}
    step.entry["state"] = {name: _first(outside, kind) for name, kind in states.items()}
    places = _ordered_loop(step, outer)
    step.entry["next"] = {name: _next(step.place, name, states) for name in states}
    step.entry["reverse"] = op.chance(0.3)

    seen = [*states.items(), *((f"next.{name}", kind) for name, kind in states.items())]
    step.place = replace(step.place, states=tuple(seen))
    groups = op.pick([["write"], ["write"], ["write", "last"], ["last"]]) if outer else ["write"]
    for name in states:  # so that each has a use
        if (group := op.pick(groups)) == "write":
            _store(step, group, step.place, places, op.pick([f"next.{name}"] * 3 + [name]))
        else:
            _store(step, group, replace(outside, states=(*states.items(),), lets=[]), outer, name)
    step.finish("scan")


def _without_loops(step: StepDraft) -> list[Loop]:
    step.entry["for"], step.place = [], replace(step.place, loops=())
    return []


def _ordered_loop(step: StepDraft, outer: list[Loop]) -> list[Loop]:
    """Returns the loops that tell its iterations apart."""
    op = step.op
    if outer and op.can_declare((outer[0].bound,)) and op.chance(0.7):
        return [step.enter(*ranges.segment(step.place, outer[0], outer[0].name)), *outer[1:]]
    return [*outer, step.enter(*ranges.draw(step.place)) if op.chance(0.3) else step.loop()]


def _first(place: Place, kind: str) -> str:
    if kind == "int":
        return f"{expression(place.exactly(), kind, 0)} % 50"
    return expression(place, kind, 1) if place.op.chance(0.5) else place.op.pick(["0.0", "1.0"])


def _next(place: Place, name: str, states: States) -> str:
    op, kind = place.op, states[name]
    if kind == "int":
        return f"({name} * 3 + {expression(place.exactly(), kind, 1)} % 7) % 50"
    given, gate = expression(place, kind, 1), expression(place, op.pick([kind, "float"]), 0)
    if kind != "float":  # the other may be a number, where an argument is absent
        given = f"({given} + {reads.plain_row(place, kind.removeprefix('row '))})"
    if op.chance(0.3) and op.can_declare(((loop := place.loops[-1]).bound,)):
        given = f"({given} + {_neighbour(op, loop, kind)})"
    other = _as_kind(place, op.pick([name, *states]), states, kind)
    free = expression(replace(place, states=(*states.items(),)), kind, 2)
    return op.pick(
        [
            f"0.9 * sigmoid({gate}) * {name} + {given}",
            f"{name} + tanh({given}) * 0.1",
            f"max({name} * 0.5, {given})",
            f"(0.5 * {name} if {expression(place.exactly(), 'bool', 1)} else 0.0) + {given}",
            *[f"tanh({given} + 0.4 * {other})"] * 2,
            *[f"(0.6 - 0.3 * sigmoid({gate} + {other})) * {name} + 0.3 * tanh({given})"] * 2,
            f"0.5 * {name} + 0.1 * tanh({free}) + {given}",
        ]
    )


def _neighbour(op: Draft, loop: Loop, kind: str) -> str:
    """A read whose gradient goes to the place of another iteration."""
    name, i = op.tensor("float", (loop.bound, *kind.split(maxsplit=1)[1:])).name, loop.name
    before = f"({name}[{i} - 1] if {i} > 0 else 0.0)"
    return op.pick([before, f"({name}[{i} + 1] if {i} + 1 < {loop.bound} else 0.0)"])


def _as_kind(place: Place, name: str, states: States, kind: str) -> str:
    """A state, as a term for one of this kind."""
    op, own = place.op, states[name]
    if own == "int":
        return f"float({name} % 3)"
    if own == "float" or (own == kind and op.chance(0.3)):
        return name
    if kind == "float":
        return op.pick(["mean({})", "mean(tanh({}))"]).format(name)
    sizes, is_transposed = (own.removeprefix("row "), kind.removeprefix("row ")), op.chance(0.3)
    shape: Shape = sizes[::-1] if is_transposed else sizes
    each = [loop for loop in place.loops[:1] if op.chance(0.15) and op.can_declare((loop.bound,))]
    matrix = op.tensor("float", (*(loop.bound for loop in each), *shape)).name
    matrix += "".join(f"[{loop.name}]" for loop in each) + ".T" * is_transposed
    return f"({name} @ {matrix}) / (1 + {sizes[0]})"


def _store(step: StepDraft, group: str, place: Place, loops: list[Loop], name: str) -> None:
    op, kind = step.op, dict(place.states)[name]
    value = name
    if kind != "int" and op.chance(0.4):
        value = f"{name} * {expression(place, op.pick([kind, 'float']), 1)}"
    width = (kind.removeprefix("row "),) if kind.startswith("row") else ()
    shape = (*(loop.bound for loop in loops), *width)
    make = op.target if step.has_known_size else op.result
    target = make("int" if kind == "int" else "float", shape, step.when)
    step.entry.setdefault(group, {})[f"{target}[{', '.join(v.name for v in loops)}]"] = value
