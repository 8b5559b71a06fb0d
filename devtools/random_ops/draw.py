"""A whole op from a seed, and the YAML file that holds such ops."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import yaml

from . import computing, moving, reads
from .draft import SIZES, WIDTHS, Draft, Entry, words
from .expressions import expression
from .place import Place
from .steps import StepDraft

_STEPS: dict[Callable[[Draft], None], int] = {
    computing.rows: 14,
    computing.elements: 3,
    computing.scatter: 1,
    computing.segment_map: 2,
    computing.segment_reduce: 2,
    moving.segment_copy: 2,
    moving.segment_scatter_add: 1,
    moving.segment_sum: 1,
    moving.cumulative_sum: 1,
    moving.partition: 2,
    moving.picks: 2,
}


def op_name(seed: int) -> str:
    return f"random_{seed}"


def file_text(seeds: Iterable[int], namespace: str) -> str:
    ops = {op_name(seed): draw_op(seed) for seed in seeds}
    file = {"format": 1, "namespace": namespace, "ops": ops}
    return yaml.safe_dump(file, sort_keys=False, default_flow_style=None, width=1 << 20)


def draw_op(seed: int) -> Entry:
    op = Draft(seed)
    count = op.pick([1, 1, 1, 1, 2, 2, 2, 3])
    for add_step in op.random.choices([*_STEPS], [*_STEPS.values()], k=count):
        add_step(op)
    _return_temporaries(op)
    if not any(e["type"] == "Tensor" and "on_host" not in e for e in op.args.values()):
        op.argument("int", (op.size(),), "", "Tensor")
    host, op.totals = Place(op, kernel=False), []
    checked = [expression(host, "int", 2) for _ in range(op.chance(0.15))]
    require = {f"{value} % 11 != 5": f"the value is {{{value}}}" for value in checked}
    _declare_sizes(op, words([op.args, op.returns, op.steps, require]))
    args = dict(sorted(op.args.items(), key=lambda item: "default" in item[1]))
    entry: Entry = {"args": args, "returns": op.returns, "steps": op.steps}
    entry |= {"require": require} if require else {}
    floating = {data.name for data in op.data if data.family not in ("int", "index", "bool")}
    if op.derived and floating & {*op.args} and floating & {*op.returns}:
        entry["backward"] = "derived"
    plain = (not {"when", "each", "like"} & {*result} for result in op.returns.values())
    return entry | ({"returns_list": True} if all(plain) and op.chance(0.2) else {})


def _return_temporaries(op: Draft) -> None:
    """Some later step must read each. A case may never be used, so one does not count."""
    keys = [[v for k, v in entry.items() if k != "cases"] for s in op.steps for entry in s.values()]
    for data in [data for data in op.data if data.temporary]:
        if sum(data.name in words(step) for step in keys) == 1:
            step = StepDraft(op, may_skip=False)
            for size in data.shape:
                step.loop(size)
            otherwise = "false" if data.family == "bool" else "0"
            value = reads.of_data(step.place, data, len(data.shape), otherwise)
            step.finish("map", write={op.result(data.family, data.shape): value})


def _declare_sizes(op: Draft, used: set[str]) -> None:
    """A size that no required argument's shape defines is an argument itself."""
    required = [e for e in op.args.values() if e["type"][-1] != "?" and "parts" not in e]
    defined = {size.removesuffix(" + 1") for e in required for size in e.get("shape", ())}
    defined |= {entry["each"].split()[-1] for entry in required if "each" in entry}
    for size in (size for size in (*SIZES, *WIDTHS) if size in used - defined):
        op.args[size] = {"type": "SymInt", "holds": "at least 0"}
