"""Checks an op's arguments, and writes the part of its program that checks a call's."""

from __future__ import annotations

import math
import re
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from itertools import product

from ..diagnostics import AlreadyReported, Mistake, suggestion
from ..ir import arithmetic as ar
from ..ir import expr as ex
from ..ir import primitives as p
from ..ir.access import View
from ..ir.expr import Expr, Kind
from ..ir.graph import KINDS, Argument, Bind, CheckDType, Split
from ..ir.tensor import Tensor
from ..nodes import Node, Scalar, Sequence
from . import declarations, fields, holds, slices
from .declarations import extent
from .expressions import expression, requirement
from .fields import NAME, Fields
from .scope import Scope

_SPECIFIC_KEYS = {
    Kind.TENSOR: tuple("dtype like shape view holds flat parts side_by_side size mutable".split()),
    Kind.TENSORS: ("dtype", "like", "shape", "holds", "each"),
    Kind.INT: ("holds",),
    Kind.INTS: ("shape", "holds"),
    Kind.FLOAT: ("holds",),
    Kind.BOOL: ("variant",),
}
_SPECIFIC = tuple(dict.fromkeys(key for keys in _SPECIFIC_KEYS.values() for key in keys))
KEYS = ("type", "doc", "default", "on_host", *_SPECIFIC)
_SMALLEST = sys.float_info.min  # torch's parser of schemas aborts the process on a subnormal float


@dataclass
class _Entry:
    argument: Argument
    fields: Fields
    value: Expr
    type: Tensor | None  # its dtypes, and what it is like
    each: Expr | None = None
    spread: tuple[int, Expr] | None = None

    def dims_before(self, place: int) -> Expr:
        """The dimension at which a size of its shape stands. A spread list takes several."""
        return Tensor(self.name, (), (), spread=self.spread).dims_before(place)

    @property
    def name(self) -> str:
        return self.argument.name

    @property
    def counts_sizes(self) -> bool:
        """Whether its shape has `sizes[:count]...`, for which others must first name the count."""
        shape = self.fields.get("shape")
        dims = shape.items if isinstance(shape, Sequence) else ()
        return any(isinstance(dim, Scalar) and declarations.spread_count(dim) for dim in dims)

    @property
    def present(self) -> Expr:
        return p.test(p.GIVEN, self.value) if self.argument.optional else p.TRUE


class Arguments:
    """Sizes are named first, since any declaration may use a size that a later one gives."""

    def __init__(self, scope: Scope, node: Node) -> None:
        self.scope = scope
        self.op = scope.op
        self.entries: list[_Entry] = []
        self._origins: dict[str, tuple[Scalar, _Entry]] = {}
        for key, value in fields.entries(node):
            with self._attempt(key.text):
                self.entries.append(self._declare(key, value))

    def _attempt(self, name: str) -> AbstractContextManager[None]:
        context = f"argument {name} of {self.op.name}"
        return self.op.report.attempt(context, on_failure=lambda: self.op.broken.add(name))

    def _for_each(self, *actions: Callable[[_Entry], None]) -> None:
        """Required arguments go through all of the actions first, so that they name the sizes."""
        entries = sorted(self.entries, key=lambda entry: entry.counts_sizes)
        for optional, action, entry in product((False, True), actions, entries):
            if entry.argument.optional == optional and entry.name not in self.op.broken:
                with self._attempt(entry.name):
                    action(entry)

    def check(self, requires: Node | None) -> tuple[Argument, ...]:
        self._for_each(self._name_sizes, self._name_shifted_sizes)
        self._for_each(self._check_sizes)
        for key, message in fields.entries(requires):
            with self.op.report.attempt():
                self.op.passed(requirement(self.scope, key, message))
        self._for_each(self._check_contents)
        return tuple(entry.argument for entry in self.entries)

    def _declare(self, key: Scalar, node: Node) -> _Entry:
        name = self.op.declare(key)
        entry = Fields(node, KEYS, self.op.report)
        written = fields.scalar(entry["type"], "a type")
        kind = KINDS.get(written.text.removesuffix("?"))
        if kind is None:
            hint = suggestion(written.text, KINDS, listed=True)
            raise Mistake(written.location, f"unknown type '{written.text}'", hint)
        if on_host := entry.flag("on_host"):
            if written.text != "Tensor":
                raise Mistake(written.location, "only the type Tensor can be 'on_host'")
            kind = Kind.INTS
            self.op.on_host.add(name)
        others = (key for key in _SPECIFIC if key not in _SPECIFIC_KEYS[kind])
        subject = f"{written.text} on the host" if on_host else written.text
        entry.refuse(others, f"does not apply to the type {subject}")
        optional = written.text.endswith("?")
        if optional:
            self.op.optional.add(name)
            entry.refuse(["variant"], "does not apply to an optional argument")
        default = _default(entry.get("default"), kind, optional)
        if default is None and any(e.argument.default is not None for e in self.entries):
            raise Mistake(key.location, f"'{name}' needs a default, as it follows one that has")
        value, tensor = p.name(name, kind), None
        if kind in (Kind.TENSOR, Kind.TENSORS):
            when = p.test(p.GIVEN, value) if optional else p.TRUE
            if like := self._model(entry):
                tensor = Tensor(name, like.dtypes, (), when=when, like=like)
            else:
                choices = declarations.read_dtypes(entry["dtype"], self.op.dtype_sets)
                tensor = Tensor(name, choices, (), when=when)
            self.op.program.append(CheckDType(tensor))
        else:
            self.op.values[name] = holds.check_host_numbers(self.scope, value, entry.get("holds"))
        if kind is Kind.INTS:
            self.op.list_lengths[name] = p.measure(p.COUNT, value)
        summary = declarations.summary(entry, tensor)
        variant, doc = entry.flag("variant"), entry.text("doc")
        argument = Argument(name, written.text, default, doc, summary, variant, on_host)
        if entry.flag("mutable"):
            if self.op.moves_parts:
                entry.refuse(
                    ["parts"], "does not apply to a mutable argument of an op that moves rows"
                )
            argument = replace(argument, mutable=True)
            self.op.mutable.add(name)
        if tensor and tensor.like and "shape" not in entry:
            model = next(e for e in self.entries if e.name == tensor.like.name)
            entry.inherit(model.fields, ("shape", "flat", "view"))
        return _Entry(argument, entry, value, tensor)

    def _model(self, entry: Fields) -> Tensor | None:
        """The argument that `like` names."""
        if "like" not in entry:
            return None
        entry.refuse(["dtype"], "does not go with 'like'")
        name = entry.text("like")
        if name in self.op.broken:
            raise AlreadyReported
        choices = {e.name: e for e in self.entries if e.type and e.argument.type == "Tensor"}
        if name not in choices:
            hint = suggestion(name, choices, listed=True)
            raise Mistake(entry["like"].location, "expected a required Tensor above this one", hint)
        if "parts" in choices[name].fields and "shape" not in entry:
            raise Mistake(entry.location, "the key 'shape' is missing")
        return choices[name].type

    def _name_shifted_sizes(self, entry: _Entry) -> None:
        """`B + 1` defines `B`, if no shape has it by itself."""
        if entry.type is None or "parts" in entry.fields:
            return
        for size, actual, _ in self._actual_sizes(entry):
            match = re.fullmatch(rf"(({NAME})(?:\[\w+\])?) *\+ *(\d{{1,9}})", size.text)
            if match and match[2] not in self.op.declared:
                less = ar.extreme(p.MAX, p.sub(actual, int(match[3])), p.ZERO, "")
                self._bind(entry, size.part(*match.span(1)), less)

    def _bind(self, entry: _Entry, size: Scalar, actual: Expr) -> None:
        """If `size` is a new name, or `Name[g]` in a list, let it mean `actual`."""
        index = rf"(?:\[{entry.each.name}\])?" if entry.each else ""
        match = re.fullmatch(rf"({NAME}){index}", size.text)
        if not match or match[1] in self.scope.macros:
            return
        name, each = match[1], entry.each if match[1] != size.text else None
        if name in self.op.declared:
            if name in self._origins and self._origins[name][1].argument.optional:
                raise Mistake(size.location, f"only optional arguments have the size '{name}'")
            return
        self.op.declare(size.part(0, len(name)))
        self._origins[name] = (size, entry)
        if each:
            self.op.list_lengths[name] = each.stop
        elif entry.each:  # the size is common to all items, so the first one tells it
            first = ex.substitute(actual, {entry.each.name: p.ZERO})
            has_items = ar.compare(p.GT, p.measure(p.COUNT, entry.value), p.ZERO)
            actual = ar.choose(has_items, first, p.ZERO)
        self.op.values[name] = p.name(name, Kind.INTS if each else Kind.INT, ex.NON_NEGATIVE)
        self.op.program.append(Bind(name, p.choice(entry.present, actual, p.ZERO), each, free=True))

    def _actual_sizes(self, entry: _Entry) -> list[tuple[Scalar, Expr, str]]:
        """Each declared dimension, how to measure it, and what to call its units."""
        dims, trailing = declarations.dimensions(entry.fields["shape"])
        if (flat := entry.fields.flag("flat")) or entry.value.kind is Kind.INTS:
            if trailing or len(dims) > 1:
                raise Mistake(entry.fields["shape"].location, "expected one size, such as [N]")
            return [(dims[0], p.measure(p.NUMEL if flat else p.COUNT, entry.value), "entries")]
        units = [declarations.unit_of(dims, trailing)]
        units += [f"entries in dimension {d}" for d in range(1, len(dims))]
        subject = self._subject(entry)[0]
        return [
            (dim, p.measure(p.SIZE, subject, entry.dims_before(place)), units[place])
            for place, dim in enumerate(dims)
            if not declarations.spread_of(dim)
        ]

    def _subject(self, entry: _Entry) -> tuple[Expr, tuple[ar.Piece, ...]]:
        """The tensor, or the current item of the list, and what messages call it."""
        if entry.each is None:
            return entry.value, (entry.name,)
        var = entry.each
        return ex.node(p.ITEM, Kind.TENSOR, entry.value, var), (f"{entry.name}[", var, "]")

    def _require(self, entry: _Entry, holds: Expr, *pieces: ar.Piece) -> None:
        self.op.passed(ar.check(holds, *pieces), entry.each, entry.present)

    def _require_rank(self, entry: _Entry, rank: Expr, or_more: bool = False) -> None:
        subject, label = self._subject(entry)
        actual = p.measure(p.DIM, subject)
        holds = ar.compare(p.GE if or_more else p.EQ, actual, rank)
        wanted = str(rank.value) if rank.op is p.CONST else rank
        words = (" dimensions, but must have ", "at least " if or_more else "", wanted)
        self._require(entry, holds, *label, " has ", actual, *words)

    def _name_spread(self, entry: _Entry, dims: tuple[Scalar, ...], trailing: bool) -> bool:
        """Finds `sizes...` in a shape. A new name takes the dimensions that are left over, and then
        the rank is checked here. Returns whether that was so."""
        names = [(at, name) for at, d in enumerate(dims) if (name := declarations.spread_of(d))]
        if not names:
            return False
        place, name = names[0]
        if entry.each or entry.argument.optional or entry.fields.flag("flat"):
            raise Mistake(name.location, "only a required tensor that is not flat can have this")
        if name.text in self.op.declared:
            entry.spread = (place, expression(self.scope, name, Kind.INTS).stripped)
            return False
        stated = declarations.spread_count(dims[place])
        if trailing and not stated:
            hint = f"or state its length, as in {name.text}[:D]..."
            text = f"'{name.text}' must be known already, as '...' follows"
            raise Mistake(name.location, text, hint)
        self.op.declare(name)
        sizes = self.op.values[name.text] = p.name(name.text, Kind.INTS, ex.NON_NEGATIVE)
        self.op.list_lengths[name.text], entry.spread = p.measure(p.COUNT, sizes), (place, sizes)
        others = p.const(len(dims) - 1)
        if stated:
            count = self.op.list_lengths[name.text] = extent(self.scope, stated)
            self._require_rank(entry, self.op.passed(ar.exact(p.ADD, count, others, "")), trailing)
        else:
            self._require_rank(entry, others, or_more=True)
            count = p.measure(p.SUB, p.measure(p.DIM, entry.value), others)
        each = p.index("entry_", count)
        self.op.program.append(Bind(name.text, _spread_size(entry, each), each, free=True))
        return True

    def _check_spread(self, entry: _Entry) -> None:
        assert entry.spread is not None
        sizes = entry.spread[1]
        each = p.index("entry_", p.measure(p.COUNT, sizes))
        actual, wanted = _spread_size(entry, each), p.measure(p.ENTRY, sizes, each)
        words = (f"{entry.name} has ", actual, " entries in dimension ", actual.args[1])
        reason = (f", but {sizes.value}[", each, "] is ", wanted)
        self.op.passed(ar.check(ar.compare(p.EQ, actual, wanted), *words, *reason), each)

    def _require_size(self, entry: _Entry, size: Scalar, actual: Expr, unit: str) -> Expr:
        wanted = extent(self.scope, size, entry.each, entry.present)
        origin = self._origins.get(size.text.partition("[")[0])
        names_it = origin is not None and origin[0] is size and origin[1] is entry
        common_to_items = entry.each and "[" not in size.text  # so only the first has named it
        if not names_it or common_to_items:
            formula = "" if size.text.isdigit() else f", which is {size.text}"
            source = f", as {origin[1].name} has" if origin else formula
            words = (" has ", actual, f" {unit}, but must have ", wanted, source)
            self._require(entry, ar.compare(p.EQ, actual, wanted), *self._subject(entry)[1], *words)
        return wanted

    def _name_sizes(self, entry: _Entry) -> None:
        if "parts" in entry.fields:
            entry.fields.refuse(["flat", "view"], "does not apply to a tensor with parts")
            self._require_rank(entry, p.ONE)
            if "size" in entry.fields:
                size = fields.scalar(entry.fields["size"])
                actual = p.measure(p.SIZE, entry.value, p.ZERO)
                self._bind(entry, size, actual)
                self._require_size(entry, size, actual, "elements")
            return
        entry.fields.refuse(["side_by_side", "size"], "needs 'parts'")
        if entry.value.kind is Kind.TENSORS:
            var, size = declarations.split_loop(entry.fields["each"])
            count = self._list_length(entry, size, p.measure(p.COUNT, entry.value), "tensors")
            entry.each = p.index(self.scope.fresh(var), count)
        if entry.type:
            dims, trailing = declarations.dimensions(entry.fields["shape"])
            fitted = self._name_spread(entry, dims, trailing)
            if not fitted and not entry.fields.flag("flat"):
                self._require_rank(entry, entry.dims_before(len(dims)), trailing)
            if not fitted and entry.spread:
                self._check_spread(entry)
        if "shape" in entry.fields:
            for size, actual, unit in self._actual_sizes(entry):
                if entry.type:
                    self._bind(entry, size, actual)
                else:
                    self.op.list_lengths[entry.name] = self._list_length(entry, size, actual, unit)

    def _list_length(self, entry: _Entry, size: Scalar, actual: Expr, unit: str) -> Expr:
        self._bind(entry, size, actual)
        fields.matching(size, NAME, "the name of the list's length")
        return self._require_size(entry, size, actual, unit)

    def _check_sizes(self, entry: _Entry) -> None:
        if entry.type is None:
            return
        if entry.type.like and entry.type.like.name in self.op.broken:
            raise AlreadyReported
        dims, trailing = declarations.dimensions(entry.fields["shape"])
        has_lengths = entry.fields.text("holds").startswith("lengths")
        tensor = replace(
            entry.type,
            trailing=trailing,
            flat=entry.fields.flag("flat"),
            each=entry.each,
            like=entry.type.like and self.op.tensor(entry.type.like.name),
            unit="segments" if has_lengths else declarations.unit_of(dims, trailing),
        )
        if "parts" in entry.fields:
            return self._check_parts(entry, tensor, dims)
        for size in self._actual_sizes(entry):
            self._require_size(entry, *size)
        shape, spread = declarations.read_shape(self.scope, dims, entry.each, entry.present)
        tensor = replace(tensor, shape=shape, spread=spread)
        if trailing and tensor.like and tensor.like.trailing:
            declarations.require_same_rows(self.scope, View.generic(tensor), tensor.like)
        self.op.add_tensor(declarations.viewed(self.scope, tensor, entry.fields))

    def _check_parts(self, entry: _Entry, tensor: Tensor, dims: tuple[Scalar, ...]) -> None:
        each = declarations.read_loop(self.scope, entry.fields["parts"])
        tensor = replace(tensor, shape=tuple(extent(self.scope, d, each) for d in dims), each=each)
        layout = declarations.lay_out_parts(self.scope, tensor, entry.fields)
        actual, parts = p.measure(p.SIZE, entry.value, p.ZERO), ", ".join(d.text for d in dims)
        words = (f"{entry.name} has ", actual, f" elements, but its parts [{parts}] have ")
        self._require(entry, ar.compare(p.EQ, actual, layout.size), *words, layout.size)
        tensor = replace(tensor, layout=layout)
        is_computed_on = entry.argument.mutable or (dims[1:] and "holds" not in entry.fields)
        if is_computed_on and not self.op.moves_parts:
            entry.fields.refuse(["holds"], "does not apply to a mutable argument with parts")
            tensor = slices.joined(self.op, tensor)
        else:
            self.op.program.append(Split(tensor))
        self.op.add_tensor(tensor)

    def _check_contents(self, entry: _Entry) -> None:
        if "holds" in entry.fields and entry.type:
            holds.check_tensor(self.scope, self.op.tensor(entry.name), entry.fields["holds"])


def _spread_size(entry: _Entry, each: Expr) -> Expr:
    assert entry.spread is not None
    place = entry.spread[0]
    return p.measure(p.SIZE, entry.value, p.measure(p.ADD, each, p.const(place)) if place else each)


def _default(node: Node | None, kind: Kind, optional: bool) -> str | None:
    if node is None:
        return None
    if optional and fields.is_null(node):
        return "None"
    if kind is Kind.BOOL:
        return str(fields.flag(node))
    text = fields.scalar(node, "a default").text
    try:
        if kind is Kind.INT and ex.INT_MIN < int(text) <= ex.INT_MAX:
            return str(int(text))
        if kind is Kind.FLOAT and (not float(text) or _SMALLEST <= abs(float(text)) < math.inf):
            return repr(float(text))
    except ValueError:
        pass
    hint = ""
    if fields.is_null(node):
        hint = "only an optional type, with '?', can default to null"
    elif kind is Kind.FLOAT:
        hint = f"a float must be finite, and 0 or at least {_SMALLEST}"
    raise Mistake(node.location, f"'{text}' cannot be the default of {kind.value}", hint)
