"""The leaves of an expression: reads of tensors, lists and scalars, mostly within their bounds."""

from __future__ import annotations

import re
from collections.abc import Callable

from . import ranges
from .draft import Data
from .place import Loop, Place, bracketed

_OTHERWISE = {"int": "1", "index": "0", "float": "0.25", "bool": "false"}


def _loop(place: Place) -> Loop:
    """Inner variables are the likelier."""
    return place.op.pick([*place.loops, *place.loops[-1:] * 3])


def index(place: Place, size: str, depth: int = 2) -> str:
    op, n = place.op, bracketed(size)
    own = [loop.name for loop in place.loops if loop.bound == size]
    if own and (not depth or op.chance(0.85)):
        return op.pick([*own, own[-1]])
    if own:
        forms = ["{n} - 1 - {i}", "({i} + 1) % {n}", "min({i} + 1, {n} - 1)", "max({i} - 1, 0)"]
        return op.pick([*forms, "{i} // 2", "{i} + 0"]).format(i=op.pick(own), n=n)
    if not place.loops:
        return op.pick(["0", f"{n} - 1"])
    loop = _loop(place)
    if depth and op.can_declare((size, loop.bound)) and "[" not in size and op.chance(0.6):
        ids = op.tensor("index", (loop.bound,), f"index below {size}")
        return f"{ids.name}[{index(place, loop.bound, depth - 1)}]"
    forms = ["{i} % {n}", "({i} * 3 + 1) % {n}", "min({i}, {n} - 1)", "0", "{n} - 1"]
    return op.pick(forms).format(i=loop.name, n=n)


def guarded(place: Place, guard: str, read: Callable[[Place], str], otherwise: str) -> str:
    if not guard or guard in place.known:
        return read(place)
    forms = ["({0} if {1} else {2})", "({2} if not ({1}) else {0})"]
    return place.op.pick(forms).format(read(place.knowing(guard)), guard, otherwise)


def of_data(place: Place, data: Data, rank: int, otherwise: str) -> str:
    """With an index for each of its first `rank` sizes."""

    def read(place: Place) -> str:
        item = index(place, data.items) if data.items else ""
        sizes = (re.sub(r"\[g\]", f"[{item}]", size) for size in data.shape[:rank])
        indices = ", ".join(index(place, size) for size in sizes)
        tensor = f"{data.name}[{item}]" if item else data.name
        return f"{tensor}[{indices}]" if rank else tensor

    return guarded(place, data.guard, read, otherwise)


def _sizes(place: Place, most: int) -> tuple[str, ...]:
    op = place.op
    bounds = [_loop(place).bound if place.loops and op.chance(0.85) else "" for _ in range(most)]
    return tuple(size if size and op.can_declare((size,)) else op.size() for size in bounds)


def _chosen(place: Place, family: str, shape: tuple[str, ...], earlier: list[Data]) -> Data:
    op = place.op
    written = [data for data in earlier if data.name not in op.args]
    if written and op.chance(0.5):
        return op.pick(written)
    if earlier and op.chance(0.3):
        return op.pick(earlier)
    if op.chance(0.06):
        count = _sizes(place, 1)[0]
        if count.isalpha() and shape:
            first = op.pick([shape[0], f"{op.name('R')}[g]"])
            kind = "Tensor[]?" if first == shape[0] and op.chance(0.3) else "Tensor[]"
            return op.argument(family, (first, *shape[1:]), "", kind, count, each=f"g in {count}")
    if family == "float" and shape[1:] and op.chance(0.05):
        return op.viewed(shape)
    if len(shape) == 1 and family != "bool" and op.chance(0.03):
        count = op.size()
        sizes = (f"{op.integers(count)}[g]",)
        return op.argument(family, sizes, "", "Tensor", count, parts=f"g in {count}")
    holds = "at least 0" if family == "int" and op.chance(0.3) else ""
    return op.tensor(family, shape, holds, optional=0.12)


def _tested(place: Place, kind: str, loop: Loop) -> str:
    """A read behind a test of its index. Some tests are off by one, so a check must remain."""
    op, n = place.op, bracketed(loop.bound)
    k = op.pick([f"{loop.name} + 1", f"{loop.name} - 1", f"{loop.name} * 2", of_host(place, "int")])
    sound = ["0 <= {k} < {n}", "{k} > -1 and {n} - 1 >= {k}", "not ({k} < 0 or {k} >= {n})"]
    loose = ["0 <= {k} <= {n}", "-1 <= {k} < {n}", "{k} < {n}", "{k} >= 0 or {k} < {n}"]
    test = op.pick(sound if op.chance(0.8) else loose).format(k=k, n=n)
    return f"({op.tensor(kind, (loop.bound,)).name}[{k}] if {test} else {_OTHERWISE[kind]})"


def element(place: Place, kind: str) -> str:
    op, loop = place.op, _loop(place)
    if op.chance(0.1) and op.can_declare((loop.bound,)):
        return _tested(place, kind, loop)
    if kind == "int" and op.chance(0.15):
        return _of_table(place)
    families = ("int", "index") if kind == "int" else (kind,)
    earlier = [data for data in op.data if data.family in families and data.readable]
    data = _chosen(place, kind, _sizes(place, op.pick([1, 1, 1, 1, 2])), earlier)
    return of_data(place, data, len(data.shape), _OTHERWISE[kind])


def row(place: Place, width: str) -> str:
    op = place.op
    earlier = [d for d in op.data if d.family == "float" and d.readable and d.shape[-1] == width]
    data = _chosen(place, "float", (*_sizes(place, op.pick([1] * 7 + [2, 2, 0])), width), earlier)
    if data.items and data.shape[-1] != width:
        data = op.tensor("float", (width,))
    return of_data(place, data, len(data.shape) - 1, "0.25")


def plain_row(place: Place, width: str) -> str:
    """Of a required argument, so that it is a row in every call."""
    return of_data(place, place.op.tensor("float", (*_sizes(place, 1), width)), 1, "")


def _of_table(place: Place) -> str:
    op, (size,) = place.op, _sizes(place, 1)
    if op.chance(0.4):
        return f"start({op.tensor('index', (size,), 'lengths').name}, {index(place, size)})"
    table = op.tensor("index", (size,), op.pick(["offsets", "ascending"]), optional=0.2)
    return guarded(place, table.guard, lambda p: f"search({table.name}, {_loop(p).name} * 2)", "0")


def of_loops(place: Place) -> str:
    op, loop = place.op, _loop(place)
    if op.chance(0.15) and op.can_declare((loop.bound,)):
        return f"len({ranges.segment(place, loop, loop.name)[1]})"
    return f"position({loop.name})" if loop.span and op.chance(0.5) else loop.name


def of_host(place: Place, kind: str) -> str:
    op, roll = place.op, place.op.random.random()
    if kind == "bool" and roll < 0.4:
        names = [name for name, entry in op.args.items() if entry["type"].endswith("?")]
        return f"given({op.pick(names)})" if names else f"({op.size()} > 2)"
    if kind == "int" and roll < 0.4:
        return op.pick([op.size(), *op.totals])
    if kind == "int" and roll < 0.6:
        count, optional = op.size(), op.chance(0.3)
        name = op.integers(count, optional)
        entry = f"{name}[{index(place, count, 2 * place.kernel)}]"
        forms = [entry, entry, f"len({name})", f"sum({name})", f"product({name}[:2])"]
        return guarded(place, f"given({name})" if optional else "", lambda _: op.pick(forms), "2")
    name = op.scalar(kind, optional := op.chance(0.2))
    return guarded(place, f"given({name})" if optional else "", lambda _: name, _OTHERWISE[kind])
