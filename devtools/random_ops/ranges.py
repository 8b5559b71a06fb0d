"""Random ranges, for the loops of a `map` and for generators."""

from __future__ import annotations

from dataclasses import replace

from .place import Loop, Place

_HOLDS = ("offsets within", "offsets within", "lengths within", "lengths summing to")


def segment(place: Place, outer: Loop, number: str) -> tuple[Loop, str]:
    """Segment `number` of a table that has as many as `outer` counts."""
    op, shapes = place.op, ((outer.bound,), (f"{outer.bound} + 1",))
    tables = [d for d in op.data if d.shape in shapes and d.holds.startswith(_HOLDS) if not d.guard]
    if tables and op.chance(0.75):
        table = op.pick(tables)
    else:
        form = op.pick([*_HOLDS, *_HOLDS, "ascending within"])
        rows = op.size(outer.bound, *(loop.bound for loop in place.loops))
        shape = shapes[0] if form.startswith("lengths") else shapes[1]
        table = op.tensor("index", shape, f"{form} {rows}")
    ends = (
        f"start({table.name}, {{}})" if table.holds.startswith("lengths") else f"{table.name}[{{}}]"
    )
    span = ends.format(number), ends.format(f"{number} + 1")
    return place.loop(table.holds.split()[-1], span), f"segment({table.name}, {number})"


def distinct(place: Place) -> tuple[Loop, str]:
    op = place.op
    count = op.size()
    bound = op.size(count)
    ids = op.tensor("index", (count,), f"index below {bound}")
    return replace(place.loop(bound), keys=count), f"distinct({ids.name})"


def occurrences(place: Place, value: Loop) -> tuple[Loop, str]:
    return place.loop(value.keys), f"occurrences({value.name})"


def _number(place: Place, outer: Loop, count: str) -> str:
    ids = place.op.tensor("index", (outer.bound,), f"index below {count}")
    return place.op.pick([f"{ids.name}[{outer.name}]"] * 3 + [f"{outer.name} % {count}", "0"])


def draw(place: Place) -> tuple[Loop, str]:
    op, roll = place.op, place.op.random.random()
    if (values := [loop for loop in place.loops if loop.keys]) and op.chance(0.6):
        return occurrences(place, op.pick(values))
    if op.has_state and op.chance(0.15):
        return distinct(place)
    outers = [loop for loop in place.loops if op.can_declare((loop.bound,))]
    if roll < 0.2 or not outers:
        size = op.pick([op.extent(), op.extent(), op.width()])
        return place.loop(size), op.pick([size, size, size, f"range(1, {size})"])
    outer = op.pick(outers)
    if roll < 0.62:
        return segment(place, outers[0], outers[0].name)
    if roll < 0.7:
        other = Loop("", op.size(outer.bound))
        return segment(place, other, _number(place, outer, other.bound))
    i, n = outer.name, outer.bound
    first, end = outer.span or ("0", n)
    spans = [
        f"{first}, {i} + 1",
        f"{first}, {i}",
        f"{i}, {end}",
        f"{i} + 1, {end}",
        f"max({i} - 2, {first}), min({i} + 2, {end})",
        f"max({i} - 3, 0), {i} + 1",
        f"{first}, min({first} + 2, {end})",
    ]
    return place.loop(n, outer.span), f"range({op.pick(spans)})"
