"""Random steps that multiply rows by matrices, or by each other."""

from __future__ import annotations

from .draft import NO_HEAD, WIDTHS, Head, ProductDraft, Side


def _product(op: ProductDraft, row: str, sizes: tuple[str, str], owners: list[Head]) -> str:
    """The row times a matrix of these sizes, in either layout. One of `owners` picks the matrix."""
    owner, transposed = op.pick(owners), op.chance(0.4)
    matrix = op.floats("w", *owner.size, *(sizes[::-1] if transposed else sizes))
    indices = ", ".join(owner.index)
    if row.endswith("]") and not transposed and op.chance(0.4):
        return (
            f"sum({row[:-1]}, d] * {matrix}[{', '.join((*owner.index, 'd'))}] for d in {sizes[0]})"
        )
    return f"({row} @ {matrix}{f'[{indices}]' if indices else ''}{'.T' if transposed else ''})"


def _layer(
    op: ProductDraft, row: str, sizes: tuple[str, str], owners: list[Head], side: Side
) -> str:
    """With a bias, an activation, or a second product that it is added to or gated by."""
    value = (
        f"(0.5 * {_product(op, row, sizes, owners)})"
        if op.chance(0.5)
        else _product(op, row, sizes, owners)
    )
    if op.chance(0.4):
        owner = op.pick(owners)
        bias = op.floats("bias", *owner.size, sizes[1])
        value += f" + {bias}[{', '.join(owner.index)}]" if owner.index else f" + {bias}"
    if op.chance(0.3):
        width = op.pick(WIDTHS)
        other = row if width == sizes[0] else op.row("x", side, NO_HEAD, width)
        second = _product(op, other, (width, sizes[1]), owners)
        value = op.pick(["{} + {}", "{} - {}", "({}) * sigmoid({})"]).format(value, second)
    value, others = op.named("layer", value), [op.element("x", side, NO_HEAD, sizes[1])]
    return op.elementwise(value, others, op.pick([0, 0, 1, 1, 2]))


def layers(op: ProductDraft) -> None:
    in_bags = op.chance(0.75)
    side, head = op.outer_rows(in_bags), op.heads(0.25)
    owners = [NO_HEAD, head]
    if in_bags:
        picked = f"{op.integers('experts', 'B', 'index below G')}[b]"
        owners += [Head(("b", *head.index), ("B", *head.size))] * 3 + [Head((picked,), ("G",))]
    place, shape = (side.var, *head.index), ("N", *head.size)
    width, value = "D", op.row("x", side, head, "D")
    if op.chance(0.15):  # written out, for the layout whose rows are the columns of the result
        owner = op.pick(owners)
        column = f"{op.floats('w', *owner.size, 'E', 'D')}[{', '.join((*owner.index, 'e'))}]"
        op.loops.append("e in E")
        score = op.elementwise(
            f"dot({value}, {column})", [f"{op.floats('bias', 'E')}[e]"], op.pick([0, 1])
        )
        return op.write((*place, "e"), (*shape, "E"), score)
    for _ in range(op.pick([1, 1, 1, 2, 2, 3])):
        sizes = width, op.pick([w for w in WIDTHS if w != width] * 2 + [width])
        width, value = sizes[1], op.named("hidden", _layer(op, value, sizes, owners, side))
    if op.chance(0.15):
        value = f"({value} if {op.flags('N')}[i] else 0.0)"
        value = op.named("kept", f"{value} + {op.element('x', side, head, width)}")
    if op.chance(0.2):
        top = op.named("top", f"detach(max({value}))")
        forms = [
            f"max(max({value}), -9.0)",
            f"{top} + log(sum(exp({value} - {top})))",
            f"sum({value})",
        ]
        op.write(place, shape, op.pick(forms))
    if not op.writes or op.chance(0.3):
        op.write(place, (*shape, width), value)


def outer_products(op: ProductDraft) -> None:
    """A matrix for each bag, or one for all rows."""
    in_bags = op.chance(0.8)
    side = op.bags("i", "N") if in_bags else Side("i", "N", "0", "N", "N")
    bag = Head(("b",), ("B",)) if in_bags else NO_HEAD
    op.loops += ["b in B", "d in D"] if in_bags else ["d in D"]
    number = op.elementwise(
        f"{op.element('x', side, NO_HEAD, 'D')[:-1]}, d]", [], op.pick([0, 0, 1])
    )
    tests = [f" if {op.flags('N')}[i]", f" if {side.position} < {op.window()}", "", ""]
    total = (
        f"sum({number} * {op.row('y', side, NO_HEAD, 'E')} for i in {side.span}{op.pick(tests)})"
    )
    value = op.elementwise(op.named("total", total), [], op.pick([0, 0, 1]))
    op.write((*bag.index, "d"), (*bag.size, "D", "E"), value)
