"""A whole op from a seed, and the YAML file that holds such ops."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import yaml

from . import computing, moving, reads, scans, updates
from .draft import SIZES, WIDTHS, Draft, Entry, words
from .expressions import expression
from .place import Place
from .products import FIRST_SEED, draw_product
from .products.draft import ProductDraft
from .steps import StepDraft

_STEPS: dict[Callable[[Draft], None], int] = {
    computing.rows: 14,
    computing.elements: 3,
    computing.scatter: 1,
    computing.segment_map: 2,
    computing.segment_reduce: 2,
    moving.segment_copy: 2,
    moving.filtered: 1,
    moving.segment_scatter_add: 1,
    moving.segment_sum: 1,
    moving.cumulative_sum: 1,
    moving.partition: 2,
    moving.picks: 2,
    moving.segment_sort: 2,
    moving.multi_copy: 2,
}


def op_name(seed: int) -> str:
    return f"random_{seed}"


def has_state(seed: int) -> bool:
    """Whether its op may have random numbers, scans, distinct values or updates."""
    return (ProductDraft if seed >= FIRST_SEED else Draft)(seed).has_state


def file_text(seed: int) -> str:
    file = {"format": 1, "namespace": op_name(seed), "ops": draw_ops(seed)}
    return yaml.safe_dump(file, sort_keys=False, default_flow_style=None, width=1 << 20)


def draw_ops(seed: int) -> dict[str, Entry]:
    """The op, after those that it calls."""
    if seed >= FIRST_SEED:
        return {op_name(seed): draw_product(seed)}
    op = Draft(seed)
    updating = op.has_state and op.chance(0.35)
    op.derived &= not updating
    for _ in range(op.pick([1, 1, 1, 1, 2, 2, 2, 3]) - updating):
        (_call if op.chance(0.07) else _add_step)(op)
    if updating:
        updates.update(op)
        if op.chance(0.3):  # which may read the new values
            op.pick([updates.update, computing.rows])(op)
    entry = _entry(op)
    floating = {data.name for data in op.data if data.family not in ("int", "index", "bool")}
    if op.derived and floating & {*op.args} and floating & {*op.returns}:
        entry["backward"] = "derived"
    plain = (not {"when", "each", "like"} & {*result} for result in op.returns.values())
    entry |= {"returns_list": True} if op.returns and all(plain) and op.chance(0.2) else {}
    return op.callees | {op_name(seed): entry}


def _add_step(op: Draft) -> None:
    steps = _STEPS | ({scans.scan: 40} if op.has_state else {})
    op.random.choices([*steps], [*steps.values()])[0](op)


def _call(op: Draft) -> None:
    """Of an op that is drawn for it, and may read the floats that earlier steps have written."""
    callee, name = op.callee(), f"_{op_name(op.seed)}_part{len(op.callees)}"
    for data in (d for d in op.data if d.family == "float" and d.name not in op.args):
        if data.readable and not (data.guard or data.items) and op.can_declare(data.shape):
            callee.args[data.name] = {"type": "Tensor", "dtype": "floating", "shape": [*data.shape]}
            callee.data.append(replace(data, temporary=False, model=False))
    passed = {*callee.args}
    _add_step(callee)
    op.callees[name] = _entry(callee)
    op.args |= {k: {**v} for k, v in callee.args.items() if k not in (*passed, *SIZES, *WIDTHS)}
    op.returns |= {key: {**entry} for key, entry in callee.returns.items()}
    op.data += [data for data in callee.data if data.name not in passed and not data.temporary]
    op.totals += callee.totals[len(op.totals) :]
    values = ", ".join(f"{key}={key}" for key in callee.args)
    op.add_step("call", {"op": f"{name}({values})", "into": [*callee.returns]})


def _entry(op: Draft) -> Entry:
    _return_temporaries(op)
    if not any(e["type"] == "Tensor" and "on_host" not in e for e in op.args.values()):
        op.argument("int", (op.size(),), "", "Tensor")
    totals, op.totals = op.totals, []  # which have no values when `require` is checked
    checked = [expression(Place(op, kernel=False), "int", 2) for _ in range(op.chance(0.15))]
    require = {f"{value} % 11 != 5": f"the value is {{{value}}}" for value in checked}
    op.totals = totals
    _declare_sizes(op, words([op.args, op.returns, op.steps, require]))
    args = dict(sorted(op.args.items(), key=lambda item: "default" in item[1]))
    entry: Entry = {"args": args, "returns": op.returns, "steps": op.steps}
    return {key: value for key, value in (entry | {"require": require}).items() if value}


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
