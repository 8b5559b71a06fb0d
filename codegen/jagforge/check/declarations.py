"""The parts that arguments and results have in common: dtypes, loops over items, shapes."""

from __future__ import annotations

import re
from collections.abc import Mapping

from .. import dtypes
from .. import expr as ex
from ..diagnostics import Mistake, suggestion
from ..dtypes import DType
from ..expr import Expr, Kind
from ..model import Bind, Check, Loop, Split, Tensor
from ..nodes import Node, Scalar
from . import arithmetic as ar
from . import fields
from .access import size_of
from .expressions import condition, expression, integer
from .fields import Fields
from .scope import Scope


def read_dtypes(node: Node, sets: Mapping[str, tuple[DType, ...]]) -> tuple[DType, ...]:
    chosen: set[DType] = set()
    for item in fields.one_or_more(node):
        text = fields.scalar(item, "a dtype").text
        name = text.removeprefix("torch.")
        name = dtypes.ALIASES.get(name, name)
        if text not in sets and name not in dtypes.BY_NAME:
            hint = suggestion(text, (*sets, *dtypes.BY_NAME), listed=True)
            raise Mistake(item.location, f"unknown dtype '{text}'", hint)
        chosen.update(sets[text] if text in sets else (dtypes.BY_NAME[name],))
    if not chosen:
        raise Mistake(node.location, "expected at least one dtype")
    return tuple(dtype for dtype in dtypes.ALL if dtype in chosen)


def split_loop(node: Node) -> tuple[Scalar, Scalar]:
    """The two sides of `i in N`."""
    text = fields.scalar(node, "a loop, such as 'i in N'")
    match = re.fullmatch(r"\s*(\S+)\s+in\s+(.+?)\s*", text.text, re.DOTALL)
    if not match:
        raise Mistake(node.location, "expected a loop, such as 'i in N'")
    return text.part(*match.span(1)), text.part(*match.span(2))


def extent(scope: Scope, node: Node, each: Loop | None = None, when: Expr = ex.TRUE) -> Expr:
    """A size that the host computes, checked not to be negative."""
    value = integer(scope.inside(each), node)
    if value.low < 0:
        text = f"the size '{fields.scalar(node).text}' is "
        positive = ar.narrowed(value, *ex.NON_NEGATIVE)
        value = ar.demand(positive, ar.compare("ge", value, ex.ZERO), text, value)
    return scope.op.passed(value, each if each and each.name in value.names else None, when)


def read_loop(scope: Scope, node: Node, when: Expr = ex.TRUE) -> Loop:
    var, count_node = split_loop(node)
    count = extent(scope, count_node, when=when)
    return Loop(ex.counter(scope.fresh(var), count), count)


def spread_of(dim: Scalar) -> Scalar | None:
    """The name in `sizes...`."""
    return dim.part(0, len(dim.text) - 3) if re.fullmatch(r"\w+\.\.\.", dim.text) else None


def read_shape(
    scope: Scope, dims: tuple[Scalar, ...], each: Loop | None = None, when: Expr = ex.TRUE
) -> tuple[tuple[Expr, ...], tuple[int, Expr] | None]:
    """The `shape` and the `spread` of a tensor."""
    shape, spread = [], None
    for place, dim in enumerate(dims):
        if (name := spread_of(dim)) is None:
            shape.append(extent(scope, dim, each, when))
            continue
        sizes = expression(scope, name, Kind.INTS)
        if sizes.low < 0 or sizes.op != "name" or sizes.value in scope.op.on_host:
            hint = "it needs a list argument with 'holds: at least 0', or another tensor's sizes"
            raise Mistake(dim.location, f"'{name.text}' cannot be spread in a shape", hint)
        if each or spread:
            raise Mistake(dim.location, "only one list can be spread, and only in a single tensor")
        volume = ar.product(sizes, ex.ZERO, ex.const(ex.INT_MAX), f"the product of {name.text}")
        shape.append(scope.op.passed(volume, when=when))
        spread = (place, sizes)
    return tuple(shape), spread


def dimensions(node: Node) -> tuple[tuple[Scalar, ...], bool]:
    """A shape's leading dimensions, and whether `...` follows them."""
    dims = tuple(fields.scalar(item, "a size") for item in fields.items(node))
    trailing = bool(dims) and dims[-1].text == "..."
    dims = dims[: len(dims) - trailing]
    if not dims:
        raise Mistake(node.location, "a shape needs at least one size, such as [N] or [N, ...]")
    if stray := next((dim for dim in dims if dim.text == "..."), None):
        raise Mistake(stray.location, "'...' can only end a shape")
    return dims, trailing


def unit_of(dims: tuple[object, ...], trailing: bool) -> str:
    return "rows" if trailing or len(dims) > 1 else "entries"


def lay_out_parts(scope: Scope, tensor: Tensor, entry: Fields) -> tuple[Expr, Split]:
    """The number of elements in all parts together, and the statement that finds each part."""
    op, each, name = scope.op, tensor.each, tensor.name
    assert each is not None
    if tensor.trailing or tensor.optional:
        raise Mistake(entry.location, "a tensor with 'parts' cannot be optional or end in '...'")

    def product(sizes: tuple[Expr, ...]) -> Expr:
        return ar.volume(sizes, f"the size of a part of {name}")

    def listed(role: str, value: Expr) -> Expr:
        if value.op == "load" and value.args[1] is each.var:
            known = op.list_lengths[value.args[0].value]
            if ex.same(known, each.count):
                return value.args[0]
        op.program.append(Bind(f"{name}_{role}_", op.passed(value, each), each))
        return ex.name(f"{name}_{role}_", Kind.INTS, ex.NON_NEGATIVE)

    rows, widths = listed("rows", tensor.shape[0]), listed("widths", product(tensor.shape[1:]))
    side_by_side = ex.FALSE
    if "side_by_side" in entry:
        if len(tensor.shape) < 2:
            raise Mistake(entry["side_by_side"].location, "only parts with columns can lie so")
        side_by_side = op.passed(condition(scope, entry["side_by_side"]))
        own, first = (size_of("load", rows, index) for index in (each.var, ex.ZERO))
        level = ex.either(ex.negation(side_by_side), ar.compare("eq", own, first))
        cause = f"with {entry.text('side_by_side')}, "
        source = f"{rows.value}[" if not rows.value.endswith("_") else f"rows of {name}["
        words = (cause, source, each.var, "] must equal ", source, "0], which is ", first)
        op.program.append(Check(ar.check(level, *words, ", but it is ", own), each))
    count = ar.total(listed("sizes", product(tensor.shape)), f"the size of {name}")
    return op.passed(count), Split(tensor, rows, widths, side_by_side)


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
        notes.append(f"shape [{shape}]" + " when read flat" * fields.flag(entry.get("flat")))
    notes += ["int32 or int64, read by the host"] * fields.flag(entry.get("on_host"))
    for key, words in (
        ("each", "for each"),
        ("parts", "in one flat tensor, with a part for each"),
        ("holds", "holds"),
        ("when", "present if"),
    ):
        if key in entry:
            notes.append(f"{words} {entry.text(key)}")
    return ", ".join(notes)
