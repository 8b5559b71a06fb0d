"""Random steps of the patterns that move or sum whole rows."""

from __future__ import annotations

from . import ranges, reads
from .draft import Data, Draft, Shape
from .expressions import expression
from .place import Loop
from .steps import StepDraft, product

_SUMMABLE = ("float", "float", "summable")


def _source(
    op: Draft, rows: Shape, families: tuple[str, ...] = ("any", "float", "int"), optional: float = 0
) -> Data:
    """A tensor whose shape starts with `rows`."""
    earlier = [
        data
        for data in op.data
        if data.shape[: len(rows)] == rows and data.family in families and not data.items
        if data.movable
        if not data.guard or (optional and data.guard == f"given({data.name})")
    ]
    if earlier and op.chance(0.6):
        return op.pick(earlier)
    rest = op.pick([(), ("...",), ("...",), (op.width(),), (op.width(), "...")])
    return op.tensor(op.pick(families), (*rows, *rest), optional=optional)


def _size(op: Draft, *unlike: str) -> str:
    """Often one that an earlier step has written rows of."""
    sizes = [d.shape[0] for d in op.data if d.name not in op.args and d.shape[0].isalpha()]
    sizes = [size for size in sizes if size not in unlike]
    return op.pick(sizes) if sizes and op.chance(0.6) else op.size(*unlike)


def _run(step: StepDraft, rows: str, disjoint: bool) -> dict[str, str]:
    op, first = step.op, step.place.loops[0]
    count = first.bound if disjoint or op.chance(0.5) else op.size(rows)
    s, form = first.name if disjoint else reads.index(step.place, count), op.random.random()
    if form < 0.4:
        lengths = op.tensor("index", (count,), f"lengths within {rows}").name
        start, length = f"start({lengths}, {s})", f"{lengths}[{s}]"
    elif form < 0.8 or disjoint:
        offsets = op.tensor("index", (f"{count} + 1",), f"offsets within {rows}").name
        start, length = f"{offsets}[{s}]", f"{offsets}[{s} + 1] - {offsets}[{s}]"
    else:
        start = reads.index(step.place, rows)
        length = f"{rows} - ({start})"
    step.entry["in_order"] = (
        s == first.name and form < 0.8 and not step.place.loops[1:] and op.chance(0.3)
    )
    return {"from": start, "length": f"min({length}, {step.small()})" if op.chance(0.3) else length}


def segment_copy(op: Draft) -> None:
    pads = op.chance(0.3)
    step = StepDraft(op, may_skip=False)
    shape = (step.loop().bound, *(step.loop().bound for _ in range(op.chance(0.25))))
    rows = (_size(op, *shape), *(op.size() for _ in range(op.chance(0.1))))
    step.cases_and_checks()
    keys: dict[str, object] = {**_run(step, product(rows), False), "merge": len(rows[1:]) * 2}
    if op.chance(0.4):
        keys["lengths_into"] = op.target("int", shape, flat=True)
    if pads:
        keys |= {"pad_to": op.size(), "fill": op.pick(["", "1", op.scalar("float"), "-2.5"])}
    sources = [_source(op, rows, optional=0.4 if n else 0) for n in range(op.pick([1, 1, 2, 3]))]
    front = (*shape, str(keys["pad_to"])) if pads and op.chance(0.7) else (step.total(),)
    copies = {op.result_like(s, (*front, *s.shape[len(rows) :])): s.name for s in sources}
    step.finish("segment_copy", **keys, copy=copies)


def filtered(op: Draft) -> None:
    """A copy of some single rows, often beside a count of them in each segment."""
    step = StepDraft(op, may_skip=False)
    row = step.loop(_size(op))
    test = expression(step.place.exactly(), "bool", op.pick([0, 1, 2]))
    counts = op.pick(["", "before", "after"])

    def count() -> None:
        other = StepDraft(op, may_skip=False)
        size = op.size(row.bound)
        outer = other.enter(Loop(op.name("i"), size, None), size)
        lengths = op.tensor("index", (outer.bound,), f"lengths summing to {row.bound}").name
        target, lets = op.target("int", (size,), flat=True), step.place.bodies
        if not lets and op.chance(0.5):
            total = f"sum(({test}) for {row.name} in segment({lengths}, {outer.name}))"
            return other.finish("map", write={target: total})
        other.enter(row, f"{row.bound}, {lengths}[{outer.name}] at a time")
        return other.finish("segment_reduce", let=lets, sum={"kept": test}, write={target: "kept"})

    if counts == "before":
        count()
    rows = (row.bound if op.chance(0.8) else _size(op),)
    sources = [_source(op, rows, optional=0.4 if n else 0) for n in range(op.pick([1, 1, 2]))]
    total = step.total()
    copies = {op.result_like(s, (total, *s.shape[1:])): s.name for s in sources}
    step.finish("segment_copy", **{"from": row.name}, length=f"1 if ({test}) else 0", copy=copies)
    if counts == "after":
        count()


def segment_scatter_add(op: Draft) -> None:
    step = StepDraft(op, may_skip=False)
    loop = step.loop()
    count = op.size()
    rows = op.size(loop.bound, count)
    source = _source(op, (op.size(loop.bound, count, rows),), _SUMMABLE)
    lengths = op.tensor("index", (count,), f"lengths within {rows}")
    step.cases_and_checks()
    sums = {op.result_like(source, (rows, *source.shape[1:])): source.name}
    segment = reads.index(step.place, count)
    step.finish("segment_scatter_add", segment=segment, of=lengths.name, add=sums)


def segment_sum(op: Draft) -> None:
    step = StepDraft(op, may_skip=False)
    loop = step.loop()
    source = _source(op, (_size(op, loop.bound),), ("float", "float", "numeric"))
    step.cases_and_checks()
    run = _run(step, source.shape[0], True)
    sums = {op.result_like(source, (loop.bound, *source.shape[1:])): source.name}
    step.finish("segment_sum", **run, add=sums)


def cumulative_sum(op: Draft) -> None:
    whole = (d for d in op.data if d.movable and not (d.guard or d.items))
    earlier = [d for d in whole if d.family == "float" and d.readable]
    front = op.pick([(), (op.size(),), (f"{op.name('rows')}...",)])
    if earlier and op.chance(0.6):
        source = op.pick(earlier)
    else:
        source = op.tensor(op.pick(["float", "numeric"]), (*front, op.size()))
    sums = op.pick(["before", "through", "from", "after"])
    last = source.shape[-1] + op.pick(["", " + 1" if sums in ("before", "from") else " - 1"])
    into = op.result_like(source, (*source.shape[:-1], last))
    op.add_step("cumulative_sum", {"of": source.name, "sums": sums, "into": into})


def partition(op: Draft) -> None:
    step = StepDraft(op)
    loops = [step.loop()]
    for _ in range(op.pick([0, 1, 1, 2])):
        loops.append(step.ragged_loop(loops[-1]))
    count, buckets = (
        loops[-1].bound,
        op.pick(["3", "1", "40", op.scalar("int", holds="at least 1")]),
    )
    step.cases_and_checks()
    keys = {"bucket": f"{expression(step.place, 'int', 1)} % {buckets}", "buckets": buckets}
    cells = product((buckets, *(loop.bound for loop in loops[-2:-1])))
    for key, size in (("counts_into", cells), ("destination_into", count), ("bucket_into", count)):
        if op.chance(0.4):
            keys[key] = op.target("int", (size,), step.when)
    sources = [_source(op, (count,), optional=0.3) for _ in range(op.pick([0, 1, 1, 2]))]
    if not sources or op.chance(0.6):
        step.write((count,))
    copies = {op.result_like(s, s.shape, step.when): s.name for s in sources}
    step.finish("partition", **keys, copy=copies)


def segment_sort(op: Draft) -> None:
    step, roll = StepDraft(op), op.random.random()
    outer = loop = step.loop(_size(op))
    if roll < 0.3 and op.can_declare((outer.bound,)):
        loop = step.ragged_loop(outer)
    elif roll < 0.8 and op.can_declare((outer.bound,)):
        loop = step.enter(*ranges.segment(step.place, outer, outer.name))
    keys = {"descending": step.host("bool"), "limit": op.pick(["", "", "2", op.size()])}
    if op.chance(0.3) and op.can_declare((loop.bound,)):
        keys["key"] = op.tensor(op.pick(["numeric", "float"]), (loop.bound,)).name
    else:
        step.cases_and_checks()
        keys["key"] = expression(step.place, op.pick(["int", "float", "float", "bool"]), 1)
    slots: Shape = (loop.bound,)
    if keys["limit"]:
        slots = (keys["limit"],) if loop is outer else (outer.bound, keys["limit"])
    sources = [_source(op, (loop.bound,), optional=0.3) for _ in range(op.pick([0, 1, 1, 2]))]
    for key in ("order_into", "positions_into"):
        if op.chance(0.4) or not (sources or key == "positions_into"):
            keys[key] = op.result("int", slots, step.when, dtype="int64")
    copies = {op.result_like(s, (*slots, *s.shape[1:]), step.when): s.name for s in sources}
    step.finish("segment_sort", **keys, copy=copies)


def multi_copy(op: Draft) -> None:
    step, axis = StepDraft(op, may_skip=False), op.chance(0.25)
    several = step.loop(op.size()) if op.chance(0.3) else None
    step.loop()
    outer = op.size()
    front, rest = (outer,) if axis else (), op.pick([(), ("...",), (op.width(),)])
    family, count = op.pick(["any", "float", "float"]), op.size()
    if op.chance(0.5):
        rows = op.name("R")
        shape = (*front, f"{rows}[g]", *rest)
        model = op.argument(family, shape, "", "Tensor[]", count, each=f"g in {count}")
        item = reads.index(step.place, count)
        sources, rows = [model.name], f"{rows}[{item}]"
    else:
        sizes, item = (op.size(), op.size()), f"{step.small()} % 2"
        model = op.argument(family, (*front, sizes[0], *rest), "", "Tensor")
        other = op.argument(family, (*front, sizes[1], *rest), "", "Tensor", like=model.name)
        sources, rows = [model.name, other.name], f"({sizes[1]} if {item} > 0 else {sizes[0]})"
    start = f"min({step.small()}, {rows})"
    keys = {"from": start, "length": f"min({step.small()}, {rows} - {start})", "item": item}
    keys["repeat_to"] = step.small() if op.chance(0.3) else ""
    room = step.total()
    if several:
        room += "[g]"
        step.entry["total"].pop("given", None)
    each = {"each": f"g in {several.bound}"} if several else {}
    into = op.result(family, (*front, room, *rest), like=model.name, **each)
    if several:  # its total is a list, which no later step takes for a size
        op.pending.clear()
        op.totals[-1] = "0"
    source = sources if sources[1:] else sources[0]
    step.finish("multi_copy", source=source, **keys, axis=int(axis), into=into)


def picks(op: Draft) -> None:
    gathers = op.chance(0.6)
    families = ("any", "float", "float") if gathers else _SUMMABLE
    step, sides = (_from_items if op.chance(0.45) else _from_one)(op, gathers, families)
    step.finish("row_gather" if gathers else "row_scatter_add", **sides)


def _sides(gathers: bool, source: str, target: str, chosen: str, k: str) -> dict[str, str]:
    first, second = (chosen, k) if gathers else (k, chosen)
    return {"from": f"{source}[{first}]", "into": f"{target}[{second}]"}


def _from_one(
    op: Draft, gathers: bool, families: tuple[str, ...]
) -> tuple[StepDraft, dict[str, str]]:
    step = StepDraft(op)
    loop = step.loop(_size(op))
    table = _size(op, loop.bound)
    own, other = (table, loop.bound) if gathers else (loop.bound, table)
    source = _source(op, (own,), families)
    step.cases_and_checks()
    chosen = op.pick([reads.index(step.place, table), f"{step.small()} % {table}"])
    target = op.result_like(source, (other, *source.shape[1:]), step.when)
    return step, _sides(gathers, source.name, target, chosen, loop.name)


def _from_items(
    op: Draft, gathers: bool, families: tuple[str, ...]
) -> tuple[StepDraft, dict[str, str]]:
    step, packed = StepDraft(op, may_skip=False), op.chance(0.4)
    g = step.loop(op.size())
    count, on_host = g.bound, packed and op.chance(0.3)
    table, picked, width = (f"{op.integers(count, on_host=on_host)}[g]" for _ in range(3))
    k = step.loop(picked.replace("[g]", f"[{g.name}]"))
    layout = {"parts" if packed else "each": f"g in {count}"}
    kind, rest = ("Tensor", (width,)) if packed else ("Tensor[]", op.pick([("...",), (width,), ()]))
    own, other = (table, picked) if gathers else (picked, table)
    source = op.argument(op.pick(families), (own, *rest), "", kind, count, **layout)
    ids = op.argument("index", (picked,), f"index below {table}", kind, count, **layout)
    like = source.name if packed else f"{source.name}[g]"
    if packed and gathers and op.chance(0.3):
        layout["side_by_side"] = op.scalar("bool")
    target = op.result_like(source, (other, *rest), like=like, **layout)
    chosen = f"{ids.name}[{g.name}][{k.name}]"
    return step, _sides(gathers, f"{source.name}[{g.name}]", f"{target}[{g.name}]", chosen, k.name)
