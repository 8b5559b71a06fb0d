"""The parts that arguments and results have in common: dtypes, loops over items, shapes."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace

from .. import dtypes
from ..diagnostics import Mistake, suggestion
from ..dtypes import DType
from ..ir import arithmetic as ar
from ..ir import expr as ex
from ..ir import primitives as p
from ..ir.access import View
from ..ir.algebra import same
from ..ir.expr import Expr, Kind
from ..ir.graph import Bind, Check
from ..ir.tensor import Layout, Tensor
from ..nodes import Node, Scalar
from . import fields
from .expressions import condition, expression, integer
from .fields import Fields
from .scope import Scope

_SUMMARIES = {
    "each": "for each",
    "parts": "in one flat tensor, with a part for each",
    "holds": "holds",
    "when": "present if",
}


def read_dtypes(node: Node, sets: Mapping[str, tuple[DType, ...]]) -> tuple[DType, ...]:
    chosen: set[DType] = set()
    for item in fields.one_or_more(node):
        text = fields.scalar(item, "a dtype").text
        name = text.removeprefix("torch.")
        name = dtypes.ALIASES.get(name, name)
        if text not in sets and name not in dtypes.BY_NAME:
            hint = suggestion(text, (*sets, *dtypes.BY_NAME), listed=True)
            if text == "index":  # as the starter file and the docs call their set
                hint = "name that set at the top of the file: 'dtypes: {index: [int32, int64]}'"
            raise Mistake(item.location, f"unknown dtype '{text}'", hint)
        chosen.update(sets[text] if text in sets else (dtypes.BY_NAME[name],))
    if not chosen:
        raise Mistake(node.location, "expected at least one dtype")
    return tuple(dtype for dtype in dtypes.ALL if dtype in chosen)


def split_loop(node: Node) -> tuple[Scalar, Scalar]:
    """The two sides of `i in N`."""
    expected = "a loop, such as 'i in N'"
    text = fields.scalar(node, expected)
    var, over = fields.matching(text, r"\s*(\S+)\s+in\s+(.+?)\s*", expected)
    return var, over


def extent(scope: Scope, node: Node, each: Expr | None = None, when: Expr = p.TRUE) -> Expr:
    """A size that the host computes, checked not to be negative."""
    value = integer(scope.inside(each), node)
    value = ar.non_negative(value, f"the size '{fields.scalar(node).text}' is ", value)
    return scope.op.passed(value, each if each and each.name in value.names else None, when)


def read_loop(scope: Scope, node: Node, when: Expr = p.TRUE) -> Expr:
    var, count_node = split_loop(node)
    count = extent(scope, count_node, when=when)
    return p.index(scope.fresh(var), count)


def spread_of(dim: Scalar) -> Scalar | None:
    """The name in `sizes...` or in `sizes[:count]...`."""
    match = re.fullmatch(r"(\w+)(\[:.+\])?\.\.\.", dim.text)
    return dim.part(*match.span(1)) if match else None


def spread_count(dim: Scalar) -> Scalar | None:
    """The count in `sizes[:count]...`."""
    match = re.fullmatch(r"\w+\[:(.+)\]\.\.\.", dim.text)
    return dim.part(*match.span(1)) if match else None


def read_shape(
    scope: Scope, dims: tuple[Scalar, ...], each: Expr | None = None, when: Expr = p.TRUE
) -> tuple[tuple[Expr, ...], tuple[int, Expr] | None]:
    """The `shape` and the `spread` of a tensor."""
    shape, spread = [], None
    for place, dim in enumerate(dims):
        if (name := spread_of(dim)) is None:
            shape.append(extent(scope, dim, each, when))
            continue
        sizes = expression(scope, name, Kind.INTS)
        listed, count = sizes.stripped, spread_count(dim)
        if count and not same(integer(scope, count), scope.op.list_lengths[listed.name]):
            raise Mistake(count.location, f"this is not the length of '{name.text}'")
        if sizes.low < 0 or listed.op is not p.NAME or listed.name in scope.op.on_host:
            hint = "it needs a list argument with 'holds: at least 0', or another tensor's sizes"
            raise Mistake(dim.location, f"'{name.text}' cannot be spread in a shape", hint)
        if each or spread:
            raise Mistake(dim.location, "only one list can be spread, and only in a single tensor")
        volume = ar.product(sizes, p.ZERO, p.const(ex.INT_MAX), f"the product of {name.text}")
        shape.append(scope.op.passed(volume, when=when))
        spread = (place, listed)
    return tuple(shape), spread


def dimensions(node: Node) -> tuple[tuple[Scalar, ...], bool]:
    """A shape's leading dimensions, and whether `...` follows them."""
    dims = tuple(fields.scalar(item, "a size") for item in fields.items(node))
    trailing = bool(dims) and dims[-1].text == "..."
    dims = dims[:-1] if trailing else dims
    if not dims:
        raise Mistake(node.location, "a shape needs at least one size, such as [N] or [N, ...]")
    if stray := next((dim for dim in dims if dim.text == "..."), None):
        raise Mistake(stray.location, "'...' can only end a shape")
    return dims, trailing


def unit_of(dims: tuple[object, ...], trailing: bool) -> str:
    return "rows" if trailing or len(dims) > 1 else "entries"


def lay_out_parts(scope: Scope, tensor: Tensor, entry: Fields) -> Layout:
    """Has the host list the rows and the width of each part, and add up their sizes."""
    op, each, name = scope.op, tensor.each, tensor.name
    assert each is not None
    if tensor.trailing or tensor.optional:
        raise Mistake(entry.location, "a tensor with 'parts' cannot be optional or end in '...'")

    def product(sizes: tuple[Expr, ...]) -> Expr:
        return ar.volume(sizes, f"the size of a part of {name}")

    def listed(role: str, value: Expr) -> Expr:
        if value.op is p.ENTRY and value.args[1].plain is each.plain:
            known = op.list_lengths[value.args[0].stripped.name]
            if same(known, each.stop):
                return value.args[0]
        op.program.append(Bind(f"{name}_{role}_", op.passed(value, each), each))
        return p.name(f"{name}_{role}_", Kind.INTS, ex.NON_NEGATIVE)

    rows, widths = listed("rows", tensor.shape[0]), listed("widths", product(tensor.shape[1:]))
    side_by_side = p.FALSE
    if "side_by_side" in entry:
        if len(tensor.shape) < 2:
            raise Mistake(entry["side_by_side"].location, "only parts with columns can lie so")
        side_by_side = op.passed(condition(scope, entry["side_by_side"]))
        own, first = (p.measure(p.ENTRY, rows, index) for index in (each, p.ZERO))
        level = p.either(p.negation(side_by_side), ar.compare(p.EQ, own, first))
        cause = f"with {entry.text('side_by_side')}, "
        listing = rows.stripped.name
        source = f"{listing}[" if listing in op.declared else f"rows of {name}["
        words = (cause, source, each, "] must equal ", source, "0], which is ", first)
        op.program.append(Check(ar.check(level, *words, ", but it is ", own), each))
    count = ar.total(listed("sizes", product(tensor.shape)), f"the size of {name}")
    return Layout(op.passed(count), rows, widths, side_by_side)


def viewed(scope: Scope, tensor: Tensor, entry: Fields) -> Tensor:
    """With the shape under `view`, in which steps index it."""
    if "view" not in entry:
        return tensor
    dims, trailing = dimensions(entry["view"])
    if trailing or tensor.trailing or tensor.each or tensor.spread or tensor.flat:
        hint = "it needs a single tensor, and plain sizes in both shapes"
        raise Mistake(entry["view"].location, "this tensor cannot have a 'view'", hint)
    entry.refuse(["holds"], "does not go with 'view'")
    shape = tuple(extent(scope, dim, when=tensor.when) for dim in dims)
    own, seen = (ar.volume(s, f"the size of {tensor.name}") for s in (tensor.shape, shape))
    view = f"[{', '.join(dim.text for dim in dims)}]"
    words = (f"{tensor.name} has ", own, f" elements, but {view} has ", seen)
    scope.op.passed(ar.check(p.test(p.EQ, own, seen), *words), when=tensor.when)
    return replace(tensor, shape=shape, stored=tensor.shape, unit=unit_of(shape, False))


def require_same_rows(scope: Scope, view: View, model: Tensor) -> None:
    """Check that the dimensions under `...` are those of `model`."""
    tensor, op = view.tensor, scope.op
    own, wanted = p.measure(p.DIM, view.expr), p.measure(p.DIM, model.whole)
    further = p.sub(wanted, model.rank)
    rank = p.add(tensor.rank, further)
    words: tuple[ar.Piece, ...]
    words = (" has ", own, " dimensions, but must have ", rank, f", to be like {model.label}")
    op.passed(ar.check(p.test(p.EQ, own, rank), *view.label, *words), tensor.each, tensor.present)
    dim = p.index("dimension_", further)
    own = p.measure(p.SIZE, view.expr, p.add(tensor.rank, dim))
    wanted = p.measure(p.SIZE, model.whole, p.add(model.rank, dim))
    words = (" has ", own, " entries in dimension ", own.args[1], f", but {model.label} has ")
    agree = ar.check(p.test(p.EQ, own, wanted), *view.label, *words, wanted)
    op.passed(p.reduce(p.ALL, agree, dim), tensor.each, tensor.present)


def summary(entry: Fields, tensor: Tensor | None = None) -> str:
    """The declaration in words, for docstrings."""
    notes = []
    if "like" in entry:
        notes.append(f"like {entry.text('like')}")
    if tensor is not None and "dtype" in entry:
        every = tensor.dtypes == dtypes.ALL
        notes.append("any dtype" if every else f"dtype {dtypes.listing(tensor.dtypes)}")
    if "shape" in entry:
        shape = ", ".join(fields.scalar(dim).text for dim in fields.items(entry["shape"]))
        flat = " when read flat" if entry.flag("flat") else ""
        notes.append(f"shape [{shape}]{flat}")
    if entry.flag("mutable"):
        notes.append("changed in place")
    if entry.flag("on_host"):
        notes.append("int32 or int64, read by the host")
    notes += (f"{words} {entry.text(key)}" for key, words in _SUMMARIES.items() if key in entry)
    return ", ".join(notes)
