"""An op that is being drawn. Its arguments are declared as its steps ask for them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from random import Random
from typing import Any, TypeVar

T = TypeVar("T")
Entry = dict[str, Any]
Shape = tuple[str, ...]

SIZES, WIDTHS = ("B", "N", "K", "T"), ("D", "E")

_DTYPES: dict[str, list[Any]] = {
    "index": ["int64"] * 6 + ["int32"] * 3 + [["int32", "int64"]] * 2 + ["int16", "uint8"],
    "int": ["int64"] * 4 + ["int32", "int16", "int8", "uint8", "uint32", ["int8", "int64"]],
    "bool": ["bool"],
    "float": ["float32"] * 5 + ["float64", "float16", "bfloat16", ["half", "double"], "floating"],
    "differentiable": ["float64"] * 5 + [["float32", "float64"]] * 2 + ["floating"],
    "any": ["any"],
    "summable": ["summable"],
    "numeric": ["numeric"],
}
_SCALAR_TYPES = {"int": ("SymInt", "int"), "float": ("float",), "bool": ("bool",)}
PROBABILITY: Entry = {"type": "float", "doc": "A probability."}
_DEFAULTS: dict[str, Any] = {"int": 2, "float": 0.5, "bool": True}

# C++, Python or the generated code may have a use for these.
_AWKWARD = """acc at begin block call chunk column count data device double end first grid int64_t
    item lane last new NULL other real result row rows self size start step stop task template
    thread tile torch total type value values vector warp width V x y list tuple ctx""".split()


def words(text: object) -> set[str]:
    return set(re.findall(r"[A-Za-z]\w*", str(text)))


@dataclass(frozen=True)
class Data:
    """A tensor: an argument, or what an earlier step has written."""

    name: str
    family: str  # a key of `_DTYPES`
    shape: Shape
    holds: str = ""
    guard: str = ""  # it may be read only where this condition holds
    items: str = ""  # the size that counts its items or parts, whose index in `shape` is `g`
    temporary: bool = False
    movable: bool = True
    model: bool = True  # other arguments can be `like` it
    opaque: bool = False  # it can only be moved, though its dtype and shape do not say so

    @property
    def readable(self) -> bool:
        plain = self.family in ("int", "index", "float", "bool") and "..." not in str(self.shape)
        return plain and not self.opaque


class Chooser:
    def __init__(self, seed: int) -> None:
        self.seed, self.random = seed, Random(seed)

    def chance(self, share: float) -> bool:
        return self.random.random() < share

    def pick(self, choices: Sequence[T]) -> T:
        return self.random.choice(choices)


class Draft(Chooser):
    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self.has_state = seed % 4 == 3
        self.derived = self.chance(0.5)
        self.args: dict[str, Entry] = {}
        self.returns: dict[str, Entry] = {}
        self.steps: list[Entry] = []
        self.data: list[Data] = []
        self.pending: list[Data] = []  # what the current step writes
        self.totals: list[str] = []  # the sizes that only the data tells
        self.callees: dict[str, Entry] = {}
        self._names: set[str] = set()

    def callee(self) -> Draft:
        """An empty op, whose names are none of this one's."""
        other = copy(self)
        other.args, other.returns, other.steps, other.data, other.pending = {}, {}, [], [], []
        other.totals = ["0"] * len(self.totals)  # which keeps the numbers in their names apart
        return other

    def name(self, stem: str) -> str:
        name = self.pick(_AWKWARD)
        if name in self._names or self.chance(0.88):
            name = f"{stem}{len(self._names)}"
        self._names.add(name)
        return name

    def size(self, *unlike: str) -> str:
        return self.pick([size for size in SIZES if size not in unlike] or SIZES)

    def extent(self, *unlike: str) -> str:
        """A size that the host may have to compute."""
        if self.chance(0.9):
            return self.size(*unlike)
        forms = ["({0} + 1)", "(2 * {0})", "({0} // 2)", "min({0}, {1})", "max({0} - 1, 0)", "3"]
        return self.pick([*forms, "({0} if {1} > 2 else 2)"]).format(self.size(), self.size())

    def width(self) -> str:
        return self.pick([*WIDTHS, "D", "D", "D", self.pick(["1", "4", "16", "2 * D"])])

    def can_declare(self, shape: Shape) -> bool:
        return words(shape).isdisjoint(self.totals)

    def tensor(self, family: str, shape: Shape, holds: str = "", optional: float = 0) -> Data:
        """One that is there already, or a new argument. That is `optional` by this chance."""
        alike = [
            data
            for data in self.data
            if (data.family, data.shape, data.holds) == (family, shape, holds)
            if data.movable and not data.items and (optional or not data.guard)
        ]
        if alike and self.chance(0.65):
            return self.pick(alike)
        data = self.argument(family, shape, holds, "Tensor?" if self.chance(optional) else "Tensor")
        if len(shape) == 1 and family != "float" and "." not in shape[0] and self.chance(0.1):
            self.args[data.name]["flat"] = True
        return data

    def viewed(self, shape: Shape) -> Data:
        """Floats whose last two sizes the caller sees as one."""
        stored = (*shape[:-2], f"({shape[-2]}) * ({shape[-1]})")
        data = self.argument("float", stored, "", "Tensor", view=list(shape))
        self.data[-1] = replace(data, shape=shape, movable=False)
        return self.data[-1]

    def argument(
        self, family: str, shape: Shape, holds: str, kind: str, items: str = "", **more: Any
    ) -> Data:
        name = self.name(family[0] * 2)
        entry = {"type": kind, **({} if "like" in more else self._dtype(family))}
        entry |= {"shape": list(shape), **more} | ({"holds": holds} if holds else {})
        self.args[name] = entry
        guard = f"given({name})" if kind.endswith("?") else ""
        opaque = "parts" in more and len(shape) > 1
        self.data.append(Data(name, family, shape, holds, guard, items, opaque=opaque))
        return self.data[-1]

    def _dtype(self, family: str) -> Entry:
        if (models := self.models(family)) and self.chance(0.8 if family == "float" else 0.3):
            return {"like": self.pick(models)}
        key = "differentiable" if family == "float" and self.derived else family
        return {"dtype": self.pick(_DTYPES[key])}

    def models(self, family: str) -> list[str]:
        """The arguments whose dtype another tensor can take."""
        plain = (d for d in self.data if d.family == family and d.readable and d.model)
        return [d.name for d in plain if self.args.get(d.name, {}).get("type") == "Tensor"]

    def scalar(self, kind: str, optional: bool = False, **more: Any) -> str:
        declared = self.pick(_SCALAR_TYPES[kind])
        entry = {"type": f"{declared}?" if optional else declared, **more}
        if kind == "bool" and not optional and self.chance(0.2):
            entry["variant"] = True
        if self.chance(0.3):
            entry["default"] = None if optional else _DEFAULTS[kind]
        return self.shared(entry, {"int": "n", "float": "scale", "bool": "flag"}[kind])

    def probability(self) -> str:
        if self.chance(0.3):
            return self.pick(["0.25", "0.5", "0.0"])
        return self.shared(dict(PROBABILITY), "rate")

    def integers(self, count: str, optional: bool = False, on_host: bool = False) -> str:
        kind = "Tensor" if on_host else self.pick(["SymInt[]", "int[]"])
        if optional and not on_host:
            kind += "?"
        entry = {"type": kind, "shape": [count], "holds": "at least 0"}
        return self.shared(entry | ({"on_host": True} if on_host else {}), "sizes")

    def shared(self, entry: Entry, stem: str) -> str:
        alike = [name for name, other in self.args.items() if other == entry]
        name = alike[0] if alike and self.chance(0.7) else self.name(stem)
        self.args[name] = entry
        return name

    def result(self, family: str, shape: Shape, when: str = "", **more: Any) -> str:
        """Its step runs only `when`. It may be absent for a reason of its own too."""
        typed = "like" in more or "dtype" in more
        if not typed and (models := self.models(family)) and self.chance(0.7):
            more["like"] = self.pick(models)
        elif not typed:
            floats = ["float64"] if self.derived else ["float64", "float32", "float32", "bfloat16"]
            choices = {"bool": ["bool"], "float": floats}
            more["dtype"] = self.pick(choices.get(family, ["int64"] * 5 + ["int32", "int16"]))
        name = self.name("out")
        self.returns[name] = {"shape": list(shape), **more} | ({"when": when} if when else {})
        return self.written(Data(name, family, shape, guard=f"given({name})" if when else ""))

    def result_like(self, source: Data, shape: Shape, when: str = "", **more: Any) -> str:
        more = {"like": source.name, **more}
        name = self.result(source.family, shape, when, **more)
        guard = f"given({name})" if when or source.guard.startswith("given") else ""
        items = source.items if "each" in more or "parts" in more else ""
        self.pending[-1] = replace(
            self.pending[-1], guard=guard, items=items, opaque="parts" in more
        )
        return name

    def target(self, family: str, shape: Shape, when: str = "", flat: bool = False) -> str:
        """A result or a temporary. With `flat`, a temporary has one dimension."""
        if self.chance(0.25):
            sizes = (" * ".join(f"({size})" for size in shape),) if flat and shape[1:] else shape
            return self.written(Data(self.name("tmp"), family, sizes, guard=when, temporary=True))
        if self.chance(0.1):
            when = " and ".join(filter(None, [when and f"({when})", self.scalar("bool")]))
        return self.result(family, shape, when)

    def written(self, data: Data) -> str:
        self.pending.append(data)
        return data.name

    def add_step(self, pattern: str, entry: Entry) -> None:
        self.steps.append({pattern: {key: value for key, value in entry.items() if value}})
        self.data += self.pending
        self.pending = []
