"""Ops that compute some expressions, and calls of them on the numbers where meanings part."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

import torch

from . import expressions
from .plain import Names

SPECIAL = (0.0, -0.0, 1.0, -1.0, 0.5, 2.0, -2.0, 3.0, math.inf, -math.inf, math.nan)
FORMS = ("numbers", "rows", "bags of numbers", "bags of rows", "segment_reduce")
STATE_FORMS = ("scan of numbers", "scan of rows", "scan of rows, reversed", "update of rows")


@dataclass(frozen=True)
class Case:
    """One op. Its argument `which` picks an expression, so that one kernel serves them all."""

    name: str
    form: str
    expressions: tuple[str, ...]
    temporary: str | None = None  # what an earlier step writes to `t`
    dtypes: tuple[str, ...] = ("float64",)

    @property
    def has_rows(self) -> bool:
        return "rows" in self.form

    @property
    def updates(self) -> bool:
        return self.form.startswith("update")

    def spelled(self, expression: str) -> str:
        index = "i" if self.has_rows else "i, 0" if self.form == "segment_reduce" else "i, d"
        return expression.format(**{name: f"{name}[{index}]" for name in "xyzmt"})

    @property
    def entry(self) -> dict[str, Any]:
        """As it stands under `ops`."""

        def tensor(dtype: object, *shape: str, **more: object) -> dict[str, object]:
            return {"type": "Tensor", "dtype": dtype, "shape": [*shape], **more}

        lets = {"bag": "segment(offsets, b)", "halved(h, n)": self.spelled("h / 2 + {y} * n")}
        lets |= {f"case{at}": self.spelled(text) for at, text in enumerate(self.expressions)}
        chosen = _chosen(0, len(self.expressions))
        elements = ["i in N", *(() if self.has_rows else ["d in D"])]
        place = "" if self.has_rows else ", d"
        steps: list[dict[str, Any]]
        more: dict[str, Any] = {}
        if self.form.startswith("scan"):
            shape, steps = ["N", "D"], [{"scan": self._scan(chosen, elements[1:], place)}]
            more["final"] = {"like": "x", "shape": ["B", "D"]}
            more["tally"] = {"like": "x", "shape": ["B"] if self.has_rows else ["B", "D"]}
        elif self.updates:
            shape = []
            steps = [{"map": {"for": ["i in distinct(picks)"], "update": {"x[i]": chosen}}}]
        elif self.form == "segment_reduce":
            shape, keys = ["B"], {how: {f"{how}med": chosen} for how in ("sum", "min", "max")}
            result = "summed if b % 3 == 0 else minmed if b % 3 == 1 else maxmed"
            loops = ["b in B", "i in N, lengths[b] at a time"]
            steps = [{"segment_reduce": {"for": loops, **keys, "write": {"out": result}}}]
        elif self.form.startswith("bags"):
            shape, loops = ["B", "D"], ["b in B", *elements[1:]]
            steps = [{"map": {"for": loops, "write": {f"out[b{place}]": chosen}}}]
        else:
            shape = ["N", "D"]
            steps = [{"map": {"for": elements, "write": {f"out[i{place}]": chosen}}}]
        if self.temporary:
            write = {f"t[i{place}]": self.spelled(self.temporary)}
            steps.insert(0, {"map": {"for": elements, "write": write}})
        gives = {"returns": {"out": {"like": "x", "shape": shape}, **more}, "backward": "derived"}
        return {
            "args": {
                "x": tensor([*self.dtypes], "N", "D", mutable=self.updates),
                "y": {"type": "Tensor", "like": "x"},
                "z": tensor(["float16", "bfloat16", "float32"], "N", "D"),
                "square": {"type": "Tensor", "like": "x", "shape": ["D", "D"]},
                "m": tensor("bool", "N", "D"),
                "ids": tensor(["int32", "int64"], "N"),
                "picks": tensor("int64", "N", holds="index into x"),
                "offsets": tensor("int64", "B + 1", holds="offsets within N"),
                "lengths": tensor("int64", "B", holds="lengths summing to N"),
                "sizes": {"type": "int[]", "holds": "at least 0"},
                "absent": {"type": "int?"},
                "scale": {"type": "float"},
                "which": {"type": "int"},
            },
            "let": lets,
            "steps": steps,
            **({} if self.updates else gives),
        }

    def _scan(self, chosen: str, columns: list[str], place: str) -> dict[str, Any]:
        """Every value of a state reaches a result, so each has a place in autograd's graph."""
        return {
            "for": ["b in B", *columns, "i in bag"],
            "state": {"h": f"y[b % N{place}]", "g": 1.0},
            "next": {"h": chosen, "g": f"g / 2 + {'h' if columns else 'mean(h)'} * position(i)"},
            "write": {f"out[i{place}]": "next.h - h / 2 + next.g / 4"},
            "last": {f"final[b{place}]": "h", f"tally[b{place}]": "g"},
            "reverse": self.form.endswith("reversed"),
        }


def _chosen(first: int, last: int) -> str:
    middle = (first + last) // 2
    if middle == first:
        return f"case{first}"
    return f"({_chosen(first, middle)} if which < {middle} else {_chosen(middle, last)})"


def listed_cases() -> list[Case]:
    """Each operator and function. Rows have other vector code in float32, so that is tried too."""
    both = ("float32", "float64")
    halves = (expressions.ON_FLOATS[::2], expressions.ON_FLOATS[1::2])
    return [
        Case("on_numbers", "numbers", expressions.ON_FLOATS),
        Case("on_integers", "numbers", expressions.ON_INTEGERS),
        *(Case(f"on_rows{at}", "rows", half, dtypes=both) for at, half in enumerate(halves)),
        Case("along_rows", "rows", expressions.ON_ROWS, dtypes=both),
        Case("bags_of_numbers", "bags of numbers", expressions.OVER_BAGS),
        Case("bags_of_rows", "bags of rows", expressions.OVER_BAGS, dtypes=both),
        Case("segments", "segment_reduce", ("{x}", "log({x}) * {y}")),
        Case("scans", "scan of rows, reversed", expressions.ON_STATES, dtypes=both),
        Case("updates", "update of rows", expressions.ON_TABLES, dtypes=both),
    ]


def random_case(seed: int) -> Case:
    random = Random(seed)
    has_state = seed % 5 == 4
    form = random.choice(STATE_FORMS if has_state else [*FORMS, "numbers", "rows", "rows"])
    rows, temporary = "rows" in form, None
    if form != "segment_reduce" and not has_state and random.random() < 0.4:
        temporary = expressions.random_expression(random, ("{x}", "{y}"), rows, 2)

    def expression() -> str:
        inputs = ("{x}", "{y}", "{z}")
        leaves: tuple[str, ...] = ("{t}", "{t}", *inputs) if temporary else inputs
        if has_state:
            leaves = (*_of_state(form), "dropout({y}, 0.5, i)", "({x} * uniform(i))", *leaves)
        term = expressions.random_expression(random, leaves, rows)
        if not form.startswith("bags"):
            return term
        test = random.choice(["", " if {m}", " if {y} > 0", " if ids[i] > 0"])
        return f"{random.choice(['sum', 'min', 'max'])}({term} for i in bag{test})"

    return Case(f"random_{seed}", form, (expression(), expression()), temporary)


def _of_state(form: str) -> tuple[str, ...]:
    if form.startswith("update"):
        return expressions.GROUP_SUM, "x[N - 1 - i]"
    return "h", "h", "(h * g)", *(["(h @ square)"] if "rows" in form else [])


def calls(case: Case, which: int) -> Iterator[tuple[Names, dict[str, int]]]:
    """Each with its sizes. The first has every pair of special numbers, the others fewer."""
    random = Random(f"{case.name} {which}")
    for dtype in (getattr(torch, name) for name in case.dtypes):
        for share, (rows, width) in ((None, (len(SPECIAL),) * 2), (0.7, (9, 2)), (0.1, (3, 17))):
            floats = [_drawn(random, rows, width, share or 1.0) for _ in "xyz"]
            if share is None:
                floats[:2] = torch.meshgrid([torch.tensor(SPECIAL)] * 2, indexing="xy")
            ends = sorted(random.randint(0, rows) for _ in range(5))
            offsets = torch.tensor([0, *ends, rows])
            narrow = random.choice([torch.float16, torch.bfloat16, torch.float32])
            ids = [random.randint(-3, 3) for _ in range(rows)]
            arguments = {
                "x": floats[0].to(dtype).contiguous(),
                "y": floats[1].to(dtype).contiguous(),
                "z": floats[2].to(narrow),
                "m": _drawn(random, rows, width, 0.0) > 0,
                "ids": torch.tensor(ids, dtype=random.choice([torch.int32, torch.int64])),
                "offsets": offsets,
                "lengths": offsets.diff(),
                "sizes": [2, 3, 4],
                "absent": None,
                "scale": random.choice(SPECIAL),
                "which": which,
                "square": _drawn(random, width, width, 0.02).to(dtype),
            }
            picker = torch.Generator().manual_seed(rows + which)
            arguments["picks"] = torch.randint(rows, (rows,), generator=picker)
            yield arguments, {"N": rows, "D": width, "B": len(offsets) - 1}


def _drawn(random: Random, rows: int, width: int, special: float) -> torch.Tensor:
    """The other numbers are quarters, so that every dtype holds them, and they often tie."""

    def one() -> float:
        return random.choice(SPECIAL) if random.random() < special else random.randint(-9, 9) / 4

    return torch.tensor([[one() for _ in range(width)] for _ in range(rows)])


def file_of(cases: Sequence[Case], namespace: str) -> dict[str, Any]:
    return {"format": 1, "namespace": namespace, "ops": {case.name: case.entry for case in cases}}
