"""An op of one `map` step that is being drawn, and the parts that all products have."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..draft import PROBABILITY, Chooser, Entry, Shape, words
from ..expressions import FLOAT_FORMS

ROWS, WIDTHS = ("N", "M"), ("D", "E", "F")
_ACTIVATIONS = "relu({S}); silu({S}); gelu({S}); softplus({S}); sin({S}); (relu({S}) ** 2)"
_DTYPES = ["float32", ["float32", "float64"], ["float32", "float64"], "floating", "floating"]


@dataclass(frozen=True)
class Side:
    """A variable that runs over some rows, from `first` to `end`, of the `size` that there are."""

    var: str
    size: str
    first: str
    end: str
    span: str  # the range, as a loop has it

    @property
    def position(self) -> str:
        return self.var if self.first == "0" else f"({self.var} - {self.first})"


@dataclass(frozen=True)
class Head:
    """An index that comes between the row and the column. It may be missing."""

    index: tuple[str, ...] = ()
    size: Shape = ()


NO_HEAD = Head()


class ProductDraft(Chooser):
    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self.args: dict[str, Entry] = {}
        self.returns: dict[str, Entry] = {}
        self.loops: list[str] = []
        self.lets: dict[str, str] = {}
        self.writes: dict[str, str] = {}
        self.sink = "write"
        self.has_state = seed % 8 == 4
        self._dtype = self.pick(_DTYPES)

    def argument(self, stem: str, entry: Entry, reuse: float = 0) -> str:
        """By the chance `reuse`, it is an earlier one of the same type."""
        alike = [name for name, other in self.args.items() if other == entry]
        if alike and self.chance(reuse):
            return self.pick(alike)
        name = f"{stem}{len(self.args)}"
        self.args[name] = entry
        return name

    def floats(self, stem: str, *shape: str) -> str:
        return self.argument(stem, {"type": "Tensor", "dtype": "floating", "shape": [*shape]}, 0.15)

    def integers(self, stem: str, size: str, holds: str) -> str:
        dtype = self.pick(["int64", "int64", "int32"])
        entry = {"type": "Tensor", "dtype": dtype, "shape": [size], "holds": holds}
        return self.argument(stem, entry, 0.5)

    def flags(self, *shape: str) -> str:
        return self.argument("keep", {"type": "Tensor", "dtype": "bool", "shape": [*shape]})

    def window(self) -> str:
        self.args["W"] = {"type": "int", "holds": "at least 0"}
        return "W"

    def dropped(self, value: str, *integers: str) -> str:
        if not self.has_state:
            return value
        self.args["rate"] = dict(PROBABILITY)
        return f"dropout({', '.join([value, 'rate', *integers])})"

    def named(self, stem: str, text: str, parameter: str = "") -> str:
        name = f"{stem}{len(self.lets)}" + (f"({parameter})" if parameter else "")
        self.lets[name] = text
        return name

    def bags(self, var: str, size: str) -> Side:
        """The rows of bag `b`."""
        if self.chance(0.75):
            table = self.integers("offsets", "B + 1", f"offsets within {size}")
            ends = f"{table}[b]", f"{table}[b + 1]"
        else:
            table = self.integers("lengths", "B", f"lengths within {size}")
            ends = f"start({table}, b)", f"start({table}, b + 1)"
        return Side(var, size, *ends, f"segment({table}, b)")

    def outer_rows(self, in_bags: bool) -> Side:
        """Enters the loops over the rows `i`."""
        side = self.bags("i", "N") if in_bags else Side("i", "N", "0", "N", "N")
        self.loops += ["b in B", f"i in {side.span}"] if in_bags else ["i in N"]
        return side

    def heads(self, share: float) -> Head:
        if not self.chance(share):
            return NO_HEAD
        self.loops.append("h in H")
        return Head(("h",), ("H",))

    def element(self, stem: str, side: Side, head: Head, *last: str) -> str:
        """Of a tensor with a row for each of the side's, or of a table that they look up."""
        size, index = side.size, side.var
        if self.chance(0.15):
            size, index = "R", f"{self.integers('ids', size, 'index below R')}[{index}]"
        return f"{self.floats(stem, size, *head.size, *last)}[{', '.join((index, *head.index))}]"

    def row(self, stem: str, side: Side, head: Head, width: str) -> str:
        """An operand of a product, which may be computed."""
        row = self.element(stem, side, head, width)
        forms: list[Callable[[], str]] = [
            lambda: self.elementwise(row, [self.floats("gain", width)], 1),
            lambda: f"({row} * {self.element('weight', side, NO_HEAD)})",
            lambda: f"({row} / sqrt(0.5 + dot({row}, {row})))",
            lambda: f"({row} + {self.floats('places', 'P', width)}[{side.position} % P])",
            lambda: f"({self.element(stem, side, head, 'F')} @ {self.floats('w', 'F', width)})",
        ]
        return self.pick(forms)() if self.chance(0.25) else row

    def elementwise(
        self, value: str, others: Sequence[str], depth: int, tests: Sequence[str] = ()
    ) -> str:
        """Random code around the value. It may read the `others`, and choose by `tests`."""
        if depth <= 0:
            return value
        forms = [form.strip() for form in f"{FLOAT_FORMS};{_ACTIVATIONS}".split(";")]
        usable = [form for form in forms if "{I}" not in form and (tests or "{B}" not in form)]
        holes: list[str] = []

        def fill(match: re.Match[str]) -> str:
            if match[1] == "1":
                return holes[0]
            if match[1] == "B":
                return self.pick(tests)
            own = value if match[1] == "S" else self.pick([*others, *others, "0.5", "(-0.75)"])
            holes.append(self.elementwise(own, others, depth - 1 if own is value else 0, tests))
            return holes[-1]

        return re.sub(r"\{(\w)\}", fill, self.pick(usable))

    def write(self, indices: Sequence[str], shape: Shape, value: str) -> None:
        name = f"out{len(self.returns)}"
        self.returns[name] = {"shape": [*shape]}
        self.writes[f"{name}[{', '.join(indices)}]"] = value

    def entry(self) -> Entry:
        """Without the arguments and the `let`s that were drawn, but came to no use."""
        used = words([self.loops, self.writes])
        for key in reversed(self.lets):
            used |= words(self.lets[key]) if key.partition("(")[0] in used else set()
        lets = {key: text for key, text in self.lets.items() if key.partition("(")[0] in used}
        args = {name: {**entry} for name, entry in self.args.items() if name in used}
        model, *others = (name for name in args if args[name].get("dtype") == "floating")
        args[model]["dtype"] = self._dtype
        for name in others:
            args[name] = {"type": "Tensor", "like": model, "shape": args[name]["shape"]}
        shapes = (size for entry in args.values() for size in entry.get("shape", ()))
        known = {size.removesuffix(" + 1") for size in shapes}
        for size in sorted(words([args, self.returns]) | used):
            if len(size) == 1 and size.isupper() and size not in (*known, *args):
                args[size] = {"type": "SymInt", "holds": "at least 0"}
        step = {"for": self.loops, **({"let": lets} if lets else {}), self.sink: self.writes}
        returns = {name: {"like": model, **entry} for name, entry in self.returns.items()}
        return {"args": args, "returns": returns, "steps": [{"map": step}], "backward": "derived"}
