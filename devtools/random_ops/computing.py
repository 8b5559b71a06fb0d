"""Random steps of the patterns that compute their results."""

from __future__ import annotations

from dataclasses import replace

from . import ranges, reads
from .draft import Draft
from .expressions import expression
from .place import Loop, bracketed
from .steps import StepDraft, product


def elements(op: Draft) -> None:
    step = StepDraft(op)
    shape = step.dense_loops()
    step.cases_and_checks()
    step.write(shape)
    step.finish("map")


def scatter(op: Draft) -> None:
    step = StepDraft(op)
    shape, loops = step.dense_loops(), step.place.loops
    count, at = product(shape), loops[-1].name
    for loop in reversed(loops[:-1]):
        at = f"({at}) * {bracketed(loop.bound)} + {loop.name}"
    forms = [f"{count} - 1 - ({at})", f"({at} + 3) % ({count})"]
    if op.can_declare(shape) and op.chance(0.5):
        forms = [f"{op.tensor('index', (count,), f'index below {count}').name}[{at}]"]
    step.cases_and_checks()
    step.write((count,))
    step.finish("scatter", at=op.pick(forms))


def segment_map(op: Draft) -> None:
    step = StepDraft(op)
    loop = step.ragged_loop(step.loop(), may_find=True)
    step.cases_and_checks()
    step.write((loop.bound,))
    step.finish("segment_map")


def segment_reduce(op: Draft) -> None:
    step = StepDraft(op)
    outer, outside = step.loop(), step.place
    step.ragged_loop(outer)
    step.cases_and_checks()
    reduced = []
    for _ in range(op.pick([1, 1, 2, 3])):
        how, name = op.pick(["sum", "sum", "min", "max"]), op.name("r")
        kind = op.pick(["int", "bool", "float", "float"] + ["float"] * 3 * op.derived)
        step.entry.setdefault(how, {})[name] = expression(step.place, kind, op.pick([0, 1, 2]))
        bounded = f"min(max({name}, -9), 9)"
        reduced.append((bounded if how != "sum" else name, "float" if kind == "float" else "int"))
    step.write((outer.bound,), replace(outside, values=tuple(reduced), lets=[]))
    step.finish("segment_reduce")


def rows(op: Draft) -> None:
    """A `map` with all of its language: any nest, rows, reductions and places."""
    step = StepDraft(op)
    step.place = replace(step.place, reduces=True, exact=False)
    stated = [step.first_loop()]
    for _ in range(op.pick([0, 0, 0, 1, 1, 1, 2, 3])):
        roll, outer = op.random.random(), op.pick(stated)
        if roll < 0.55 and op.can_declare((outer.bound,)):
            stated[stated.index(outer)] = step.enter(*ranges.segment(step.place, outer, outer.name))
        elif roll < 0.85:
            stated.append(step.loop())
        else:
            stated.append(step.enter(*ranges.draw(step.place)))
    step.cases_and_checks()
    for _ in range(op.pick([1, 1, 1, 2, 2, 3])):
        (_add if op.chance(0.2) else _write)(step, stated)
    step.finish("map")


def _value(step: StepDraft, kinds: list[str]) -> tuple[str, tuple[str, ...], str]:
    """With its family, and the width of its row if it is one."""
    op = step.op
    if op.chance(0.6):
        width = op.width()
        return "float", (width,), expression(step.place, f"row {width}", op.pick([1, 2, 2, 3]))
    kind = op.pick(kinds)
    place = step.place if kind == "float" else step.place.exactly()
    return kind, (), expression(place, kind, op.pick([1, 2, 3]))


def _write(step: StepDraft, stated: list[Loop]) -> None:
    op = step.op
    family, width, value = _value(step, ["float"] * 5 + ["int", "bool"])
    order = op.random.sample(stated, len(stated)) if op.chance(0.15) else stated
    shape = tuple(loop.bound for loop in order)
    if not step.has_known_size:
        name = op.result(family, shape + width, step.when)
    elif family == "float" and not width and op.chance(0.1):
        name = op.result(family, (*shape, op.width()), step.when)
    else:
        name = op.target(family, shape + width, step.when)
    place = f"[{', '.join(loop.name for loop in order)}]"
    implicit = len(step.place.loops) == 1 and width == ("D",) and op.chance(0.3)
    step.entry.setdefault("write", {})[name if implicit else name + place] = value


def _add(step: StepDraft, stated: list[Loop]) -> None:
    op = step.op
    family, width, value = _value(step, ["float", "float", "int"])
    sizes = [loop.bound for loop in step.place.loops] + [op.size(), op.size()]
    shape = tuple(op.pick(sizes) for _ in range(op.pick([1, 1, 1, 2])))
    indices = ", ".join(reads.index(step.place, size) for size in shape)
    name = op.result(family, shape + width, step.when)
    step.entry.setdefault("add", {})[f"{name}[{indices}]"] = value
