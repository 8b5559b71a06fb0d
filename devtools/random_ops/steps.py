"""What the steps of all patterns share: `when`, loops, `cases`, `require` and `write`."""

from __future__ import annotations

from dataclasses import replace

from .draft import Draft, Entry, Shape
from .expressions import expression
from .place import Let, Loop, Place, bracketed


class StepDraft:
    def __init__(self, op: Draft, may_skip: bool = True) -> None:
        self.op = op
        self.place = Place(op)
        self.entry: Entry = {"when": "", "for": []}
        self.when = ""
        if may_skip and op.chance(0.15):
            totals, op.totals = op.totals, []  # no tracer could tell whether a result is there
            self.when = self.entry["when"] = self.host("bool")
            op.totals = totals
            self.place = self.place.knowing(self.when)

    @property
    def has_known_size(self) -> bool:
        """Whether a temporary can take a value from each iteration."""
        unknown = ("range", "distinct", "occurrences")
        return not any(word in loop for loop in self.entry["for"] for word in unknown)

    def host(self, kind: str) -> str:
        return expression(Place(self.op, kernel=False), kind, self.op.pick([0, 0, 1]))

    def enter(self, loop: Loop, over: str) -> Loop:
        self.entry["for"].append(f"{loop.name} in {over}")
        self.place = self.place.inside(loop)
        return loop

    def loop(self, size: str = "") -> Loop:
        op = self.op
        size = size or op.extent(*(loop.bound for loop in self.place.loops))
        return self.enter(self.place.loop(size), size)

    def first_loop(self) -> Loop:
        """Often over what an earlier step has written."""
        op, written = self.op, [d for d in self.op.data if d.name not in self.op.args]
        sizes = [d.shape[0] for d in written if d.readable and not d.items]
        return self.loop(op.pick(sizes) if sizes and op.chance(0.6) else "")

    def dense_loops(self) -> Shape:
        first, more = self.first_loop(), self.op.pick([0] * 6 + [1, 1, 2])
        return first.bound, *(self.loop().bound for _ in range(more))

    def ragged_loop(self, outer: Loop, may_find: bool = False) -> Loop:
        """With `may_find`, the number of its iterations can be the step's `total`."""
        op = self.op
        if may_find and not self.when and op.chance(0.4):
            lengths, size = self.small(), self.total()
        else:
            size = op.size(*(loop.bound for loop in self.place.loops))
            table = op.tensor("index", (outer.bound,), f"lengths summing to {size}")
            lengths = f"{table.name}[{outer.name}]"
        loop = self.place.loop(size, ("", ""))
        return self.enter(loop, f"{size}, {lengths} at a time")

    def total(self) -> str:
        op, name = self.op, f"M{len(self.op.totals)}"
        self.entry["total"] = {"name": name}
        if op.chance(0.4):
            given = op.name("n")
            op.args[given] = {"type": "SymInt?"}
            self.entry["total"]["given"] = given
        op.totals.append(name)
        return name

    def small(self) -> str:
        """An integer from 0 to 3."""
        return f"{expression(self.place, 'int', self.op.pick([0, 1]))} % 4"

    def cases_and_checks(self) -> None:
        op, place = self.op, self.place.exactly()
        if op.chance(0.2):
            name, kind = op.name("c"), op.pick(["int", "float"])
            cases = [
                {"when": expression(place, "bool", 1), name: expression(place, kind, 1)}
                for _ in range(op.pick([1, 1, 2, 3]))
            ]
            self.entry["cases"] = [*cases, {name: expression(place, kind, 1)}]
            place.lets.extend([Let(name, kind, place.variables, place)] * 3)
        if op.chance(0.15):
            value = expression(replace(place, reduces=False), "int", 1)
            self.entry["require"] = {f"{value} % 23 != 7": f"it is {{{value}}}, {{{{alas}}}}"}

    def write(self, shape: Shape, place: Place | None = None) -> None:
        """Each iteration writes an element."""
        op, written = self.op, {}
        for _ in range(op.pick([1, 1, 1, 2, 3])):
            kind = op.pick(["int", "int", "bool"] + ["float"] * (6 if op.derived else 2))
            value = expression(place or self.place, kind, op.pick([1, 2, 3]))
            if kind == "int" and op.chance(0.3):
                value = op.pick(["wrap({})", "unsigned({}) % 100"]).format(value)
            if kind == "float" and op.chance(0.1):
                value = f"detach({value})"
            written[op.target(kind, shape, self.when, flat=True)] = value
        self.entry["write"] = written

    def finish(self, pattern: str, **keys: object) -> None:
        self.op.add_step(pattern, {**self.entry, "let": self.place.bodies, **keys})


def product(shape: Shape) -> str:
    return " * ".join(map(bracketed, shape)) if shape[1:] else shape[0]
