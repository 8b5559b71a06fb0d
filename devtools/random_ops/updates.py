"""Random steps that update a mutable argument."""

from __future__ import annotations

from dataclasses import replace

from . import ranges, reads
from .draft import Data, Draft
from .expressions import expression
from .place import Loop
from .steps import StepDraft


def update(op: Draft) -> None:
    step = StepDraft(op)
    step.place = replace(step.place, reduces=True, exact=False)
    sizes, indices = zip(*op.pick(_PLACES)(step), strict=True)
    step.cases_and_checks()
    kinds = [op.pick(["float", "int", "bool", *[f"row {op.width()}"] * 4]) for _ in range(2)]
    tables = {_table(op, sizes, kind): kind for kind in kinds[: op.pick([1, 1, 2])]}
    step.entry["update"] = {}
    for table, kind in tables.items():
        old = f"{table.name}[{', '.join(indices)}]"
        step.entry["update"][old] = _value(step, table, kind, old)
    step.finish("map")


def _table(op: Draft, sizes: tuple[str, ...], kind: str) -> Data:
    family, _, width = kind.replace("row", "float").partition(" ")
    shape = (*sizes, width) if width else sizes
    mutables = (data for data in op.data if op.args.get(data.name, {}).get("mutable"))
    earlier = [data for data in mutables if (data.family, data.shape) == (family, shape)]
    return earlier[0] if earlier else op.argument(family, shape, "", "Tensor", mutable=True)


def _value(step: StepDraft, table: Data, kind: str, old: str) -> str:
    op = step.op
    place = step.place.exactly() if kind in ("int", "bool") else step.place
    new = expression(place, kind, op.pick([1, 2, 2]))
    if kind == "bool":
        return op.pick([new, f"{old} != {new}"])
    if place.loops[-1].keys and op.chance(0.7):
        loop, over = ranges.occurrences(place, place.loops[-1])
        term = expression(place.inside(loop), kind, 1) + " % 9" * (kind == "int")
        new = f"{new} * sum({term} for {loop.name} in {over})"
    elsewhere = reads.of_data(place, table, len(table.shape) - kind.startswith("row"), "0")
    value = op.pick([new, *[f"{old} - {new}"] * 2, f"max({old}, {new})", f"{elsewhere} + {new}"])
    return f"({value}) % 100" if kind == "int" else value


# Each enters some loops, and gives the size and the index for each dimension of a place.
Places = list[tuple[str, str]]


def _dense_loop(step: StepDraft) -> Loop:
    return step.loop(step.op.size(*(loop.bound for loop in step.place.loops)))


def _own_places(step: StepDraft) -> Places:
    loops = [_dense_loop(step) for _ in range(step.op.pick([1, 1, 2]))]
    forms = ["{i}", "{i}", "{n} - 1 - {i}", "({i} + 1) % {n}"]
    return [(v.bound, step.op.pick(forms).format(i=v.name, n=v.bound)) for v in loops]


def _looked_up(step: StepDraft) -> Places:
    """Some calls have one place twice."""
    loop = _dense_loop(step)
    size = step.op.size(loop.bound)
    ids = step.op.tensor("index", (loop.bound,), f"index below {size}")
    return [(size, f"{ids.name}[{loop.name}]")]


def _each_once(step: StepDraft) -> Places:
    loop = step.enter(*ranges.distinct(step.place))
    return [(loop.bound, loop.name)]


def _appended(step: StepDraft) -> Places:
    op, bag = step.op, _dense_loop(step)
    row = step.enter(*ranges.segment(step.place, bag, bag.name))
    start = op.tensor("index", (bag.bound,), "index below 3")
    slot = f"{row.bound} + 2", f"{start.name}[{bag.name}] + position({row.name})"
    return [(bag.bound, bag.name), slot] if op.chance(0.7) else [(row.bound, row.name)]


_PLACES = (_own_places, _looked_up, _each_once, _each_once, _appended)
