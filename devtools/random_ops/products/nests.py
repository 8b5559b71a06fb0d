"""Random products in any nest of loops, whose tensors each have some of its variables.

They are seldom useful. They give each loop each place in a plan: query, key, head or group.
"""

from __future__ import annotations

from collections.abc import Mapping

from .draft import ProductDraft

Sizes = Mapping[str, str]  # of loop variables, in their order


def _loops(op: ProductDraft) -> Sizes:
    loops = {"b": ("B", "B")}
    if op.chance(0.8):
        bag = "b"
        if op.chance(0.2):  # bags of bags
            bag, loops["s"] = "s", ("G", f"segment({_offsets(op, 'B', 'G')}, b)")
        loops["i"] = "N", f"segment({_offsets(op, loops[bag][0], 'N')}, {bag})"
    loops |= {var: (size, size) for var, size in ("hH", "tG") if op.chance(0.6)}
    op.loops += [f"{var} in {span}" for var, (_, span) in loops.items()]
    return {var: size for var, (size, _) in loops.items()}


def _offsets(op: ProductDraft, bags: str, rows: str) -> str:
    return op.integers("offsets", f"{bags} + 1", f"offsets within {rows}")


def _some(op: ProductDraft, sizes: Sizes, share: float, more: Sizes | None = None) -> Sizes:
    chosen = [item for item in sizes.items() if op.chance(share)] + [*(more or {}).items()]
    return dict(op.random.sample(chosen, len(chosen)) if op.chance(0.3) else chosen)


def _read(op: ProductDraft, stem: str, indices: Sizes, *last: str) -> str:
    name = op.floats(stem, *indices.values(), *last)
    return f"{name}[{', '.join(indices)}]" if indices else name


def _over_keys(op: ProductDraft, sizes: Sizes) -> str:
    span, key = op.pick(["M", f"segment({_offsets(op, 'B', 'M')}, b)"]), {"j": "M"}
    query, row = (_read(op, "x", _some(op, sizes, *how), "D") for how in ((0.7,), (0.35, key)))
    if op.chance(0.2):
        row = f"({row} @ {_read(op, 'w', _some(op, sizes, 0.2), 'D', 'D')})"
    score = f"dot({query}, {row})"
    if bias := _some(op, {**sizes, **key}, 0.35):
        score += f" + {_read(op, 'bias', bias)}"
    test = op.pick(["", "", f" if j <= {op.pick([*sizes])} + 1"])
    values = _read(op, "v", _some(op, sizes, 0.35, key), "E")
    return f"sum(tanh({score}) * {values} for j in {span}{test})"


def _by_a_matrix(op: ProductDraft, sizes: Sizes) -> str:
    row, matrix = _read(op, "x", _some(op, sizes, 0.8), "D"), _some(op, sizes, 0.35)
    value = f"{row} @ {_read(op, 'w', matrix, 'D', 'E')}"
    return op.pick([value, f"tanh({value} + {_read(op, 'bias', _some(op, sizes, 0.35), 'E')})"])


def nests(op: ProductDraft) -> None:
    sizes = _loops(op)
    value = (_over_keys if op.chance(0.65) else _by_a_matrix)(op, sizes)
    last = max(sizes.keys() & {*"bsi"}, key="bsi".index)  # which tells the outer ones
    place: Sizes = {var: size for var, size in sizes.items() if var in (last, "h", "t")}
    if op.chance(0.35):
        op.sink, place = "add", _some(op, sizes, 0.5) or {"b": "B"}
    op.write([*place], (*place.values(), "E"), value)
