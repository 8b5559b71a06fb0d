"""Checks an op's arguments, and writes the part of its program that checks a call's."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from .. import expr as ex
from ..diagnostics import Mistake, suggestion
from ..expr import Expr, Kind
from ..model import KINDS, Argument, Bind, CheckDType, Loop, Tensor
from ..nodes import Node, Scalar
from . import arithmetic as ar
from . import declarations, fields, holds
from .access import View, is_given, size_of
from .declarations import extent
from .expressions import expression, requirement
from .fields import NAME, Fields
from .scope import Scope

_SPECIFIC_KEYS = {
    Kind.TENSOR: ("dtype", "shape", "holds", "flat", "parts", "side_by_side", "size"),
    Kind.TENSORS: ("dtype", "shape", "holds", "each"),
    Kind.INT: ("holds",),
    Kind.INTS: ("shape", "holds"),
    Kind.FLOAT: (),
    Kind.BOOL: ("variant",),
}
_SPECIFIC = tuple(dict.fromkeys(key for keys in _SPECIFIC_KEYS.values() for key in keys))
KEYS = ("type", "doc", "default", "on_host", *_SPECIFIC)


@dataclass
class _Entry:
    argument: Argument
    fields: Fields
    value: Expr
    each: Loop | None = None
    spread: tuple[int, Expr] | None = None

    @property
    def layout(self) -> Tensor:
        """Knows at which dimension each size stands."""
        return Tensor(self.name, (), (), spread=self.spread)

    @property
    def name(self) -> str:
        return self.argument.name

    @property
    def present(self) -> Expr:
        return is_given(self.value) if self.argument.optional else ex.TRUE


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

    @contextmanager
    def _attempt(self, name: str) -> Iterator[None]:
        failures = self.op.report.failures
        with self.op.report.attempt(f"argument {name} of {self.op.name}"):
            yield
        if self.op.report.failures > failures:
            self.op.broken.add(name)

    def _for_each(self, action: Callable[[_Entry], None]) -> None:
        for entry in sorted(self.entries, key=lambda entry: entry.argument.optional):
            if entry.name not in self.op.broken:
                with self._attempt(entry.name):
                    action(entry)

    def check(self, requires: Node | None) -> tuple[Argument, ...]:
        self._for_each(self._name_sizes)
        self._for_each(self._check_sizes)
        scope = self.scope
        for key, message in fields.entries(requires):
            with self.op.report.attempt():
                self.op.passed(requirement(scope, key, message))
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
        if on_host := fields.flag(entry.get("on_host")):
            if written.text != "Tensor":
                raise Mistake(written.location, "only the type Tensor can be 'on_host'")
            kind = Kind.INTS
            self.op.on_host.add(name)
        others = (key for key in _SPECIFIC if key not in _SPECIFIC_KEYS[kind])
        entry.refuse(others, f"does not apply to the type {written.text}{' on the host' * on_host}")
        optional = written.text.endswith("?")
        if optional:
            self.op.optional.add(name)
            entry.refuse(["variant"], "does not apply to an optional argument")
        default = _default(entry.get("default"), kind, optional)
        if default is None and any(e.argument.default is not None for e in self.entries):
            raise Mistake(key.location, f"'{name}' needs a default, as it follows one that has")
        value, tensor = ex.name(name, kind), None
        if kind in (Kind.TENSOR, Kind.TENSORS):
            choices = declarations.read_dtypes(entry["dtype"], self.op.dtype_sets)
            tensor = Tensor(name, choices, (), optional=optional)
            self.op.program.append(CheckDType(tensor))
        else:
            self.op.values[name] = holds.check_host_integers(self.scope, value, entry.get("holds"))
        if kind is Kind.INTS:
            self.op.list_lengths[name] = size_of("count", value)
        summary = declarations.summary(entry, tensor)
        variant = fields.flag(entry.get("variant"))
        doc = entry.text("doc")
        argument = Argument(name, written.text, default, doc, summary, variant, on_host)
        return _Entry(argument, entry, value)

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
            self.op.list_lengths[name] = each.count
        elif entry.each:  # the size is common to all items, so the first one tells it
            first = ex.substitute(actual, {entry.each.name: ex.ZERO})
            actual = ar.choose(
                ar.compare("gt", size_of("count", entry.value), ex.ZERO), first, ex.ZERO
            )
        self.op.values[name] = ex.name(name, Kind.INTS if each else Kind.INT, ex.NON_NEGATIVE)
        self.op.program.append(Bind(name, ar.choose(entry.present, actual, ex.ZERO), each))

    def _actual_sizes(self, entry: _Entry) -> list[tuple[Scalar, Expr, str]]:
        """Each declared dimension, how to measure it, and what to call its units."""
        dims, trailing = declarations.dimensions(entry.fields["shape"])
        flat = fields.flag(entry.fields.get("flat"))
        if (flat or entry.value.kind is Kind.INTS) and (trailing or len(dims) > 1):
            raise Mistake(entry.fields["shape"].location, "expected one size, such as [N]")
        if flat or entry.value.kind is Kind.INTS:
            return [(dims[0], size_of("numel" if flat else "count", entry.value), "entries")]
        units = [declarations.unit_of(dims, trailing)]
        units += [f"entries in dimension {d}" for d in range(1, len(dims))]
        subject = self._subject(entry)[0]
        return [
            (dim, size_of("size", subject, entry.layout.dims_before(place)), units[place])
            for place, dim in enumerate(dims)
            if not declarations.spread_of(dim)
        ]

    def _subject(self, entry: _Entry) -> tuple[Expr, tuple[ar.Piece, ...]]:
        if entry.each is None:
            return entry.value, (entry.name,)
        var = entry.each.var
        return ex.node("item", Kind.TENSOR, entry.value, var), (f"{entry.name}[", var, "]")

    def _require(self, entry: _Entry, holds: Expr, *pieces: ar.Piece) -> None:
        self.op.passed(ar.check(holds, *pieces), entry.each, entry.present)

    def _require_rank(self, entry: _Entry, rank: Expr, or_more: bool = False) -> None:
        subject, label = self._subject(entry)
        actual = size_of("dim", subject)
        holds = ar.compare("ge" if or_more else "eq", actual, rank)
        wanted = str(rank.value) if rank.op == "const" else rank
        words = (" dimensions, but must have " + "at least " * or_more, wanted)
        self._require(entry, holds, *label, " has ", actual, *words)

    def _name_spread(self, entry: _Entry, dims: tuple[Scalar, ...], trailing: bool) -> bool:
        """Find the list in a shape. If it is new, let it take the dimensions that are left over."""
        names = [(at, name) for at, d in enumerate(dims) if (name := declarations.spread_of(d))]
        if not names:
            return False
        place, name = names[0]
        if entry.each or entry.argument.optional or fields.flag(entry.fields.get("flat")):
            raise Mistake(name.location, "only a required tensor that is not flat can have this")
        if name.text in self.op.declared:
            entry.spread = (place, expression(self.scope, name, Kind.INTS))
            return False
        if trailing:
            raise Mistake(name.location, f"'{name.text}' must be known already, as '...' follows")
        self.op.declare(name)
        sizes = self.op.values[name.text] = ex.name(name.text, Kind.INTS, ex.NON_NEGATIVE)
        self.op.list_lengths[name.text], entry.spread = size_of("count", sizes), (place, sizes)
        others = ex.const(len(dims) - 1)
        self._require_rank(entry, others, or_more=True)
        count = size_of("sub", size_of("dim", entry.value), others)
        each = Loop(ex.counter("entry_", count), count)
        self.op.program.append(Bind(name.text, _spread_size(entry, each), each))
        return True

    def _check_spread(self, entry: _Entry) -> None:
        assert entry.spread is not None
        sizes = entry.spread[1]
        each = Loop(ex.counter("entry_", size_of("count", sizes)), size_of("count", sizes))
        actual, wanted = _spread_size(entry, each), size_of("load", sizes, each.var)
        words = (f"{entry.name} has ", actual, " entries in dimension ", actual.args[1])
        reason = (f", but {sizes.value}[", each.var, "] is ", wanted)
        self.op.passed(ar.check(ar.compare("eq", actual, wanted), *words, *reason), each)

    def _require_size(self, entry: _Entry, size: Scalar, actual: Expr, unit: str) -> Expr:
        wanted = extent(self.scope, size, entry.each, entry.present)
        origin = self._origins.get(size.text.partition("[")[0])
        if (
            origin is None
            or origin[0] is not size
            or origin[1] is not entry
            or (entry.each and "[" not in size.text)
        ):
            source = f"as {origin[1].name} has" if origin else f"which is {size.text}"
            words = (" has ", actual, f" {unit}, but must have ", wanted, f", {source}")
            self._require(entry, ar.compare("eq", actual, wanted), *self._subject(entry)[1], *words)
        return wanted

    def _name_sizes(self, entry: _Entry) -> None:
        if "parts" in entry.fields:
            entry.fields.refuse(["flat"], "does not apply to a tensor with parts")
            self._require_rank(entry, ex.ONE)
            if "size" in entry.fields:
                size = fields.scalar(entry.fields["size"])
                self._bind(entry, size, size_of("size", entry.value, ex.ZERO))
                self._require_size(entry, size, size_of("size", entry.value, ex.ZERO), "elements")
            return
        entry.fields.refuse(["side_by_side", "size"], "needs 'parts'")
        if entry.value.kind is Kind.TENSORS:
            var, size = declarations.split_loop(entry.fields["each"])
            actual = size_of("count", entry.value)
            self._bind(entry, size, actual)
            if re.fullmatch(NAME, size.text):
                count = self._require_size(entry, size, actual, "tensors")
            else:
                raise Mistake(size.location, "expected the name of the list's length")
            entry.each = Loop(ex.counter(self.scope.fresh(var), count), count)
        if entry.value.kind in (Kind.TENSOR, Kind.TENSORS):
            dims, trailing = declarations.dimensions(entry.fields["shape"])
            fitted = self._name_spread(entry, dims, trailing)
            if not fitted and not fields.flag(entry.fields.get("flat")):
                self._require_rank(entry, entry.layout.dims_before(len(dims)), trailing)
            if not fitted and entry.spread:
                self._check_spread(entry)
        if "shape" in entry.fields:
            for size, actual, _ in self._actual_sizes(entry):
                self._bind(entry, size, actual)
        if entry.value.kind is Kind.INTS and "shape" in entry.fields:
            size, actual, unit = self._actual_sizes(entry)[0]
            if not re.fullmatch(NAME, size.text):
                raise Mistake(size.location, "expected the name of the list's length")
            self.op.list_lengths[entry.name] = self._require_size(entry, size, actual, unit)

    def _check_sizes(self, entry: _Entry) -> None:
        if entry.value.kind not in (Kind.TENSOR, Kind.TENSORS):
            return
        dims, trailing = declarations.dimensions(entry.fields["shape"])
        tensor = Tensor(
            entry.name,
            declarations.read_dtypes(entry.fields["dtype"], self.op.dtype_sets),
            (),
            trailing,
            fields.flag(entry.fields.get("flat")),
            entry.each,
            optional=entry.argument.optional,
            unit=declarations.unit_of(dims, trailing),
        )
        if entry.fields.text("holds").startswith("lengths"):
            tensor = replace(tensor, unit="segments")
        if "parts" not in entry.fields:
            for size in self._actual_sizes(entry):
                self._require_size(entry, *size)
            shape, spread = declarations.read_shape(self.scope, dims, entry.each, entry.present)
            self.op.add_tensor(replace(tensor, shape=shape, spread=spread))
            return
        each = declarations.read_loop(self.scope, entry.fields["parts"])
        shape = tuple(extent(self.scope, dim, each) for dim in dims)
        tensor = replace(tensor, shape=shape, each=each, packed=True)
        wanted, split = declarations.lay_out_parts(self.scope, tensor, entry.fields)
        actual = size_of("size", entry.value, ex.ZERO)
        parts = f"[{', '.join(dim.text for dim in dims)}]"
        words = (f"{entry.name} has ", actual, f" elements, but its parts {parts} have ", wanted)
        self._require(entry, ar.compare("eq", actual, wanted), *words)
        self.op.program.append(split)
        self.op.add_tensor(tensor)

    def _check_contents(self, entry: _Entry) -> None:
        if "holds" in entry.fields and entry.value.kind in (Kind.TENSOR, Kind.TENSORS):
            tensor = self.op.tensors[self.op.values[entry.name].value]
            holds.check_tensor(self.scope, View.generic(tensor), entry.fields["holds"])


def _spread_size(entry: _Entry, each: Loop) -> Expr:
    assert entry.spread is not None
    place = entry.spread[0]
    return size_of(
        "size", entry.value, size_of("add", each.var, ex.const(place)) if place else each.var
    )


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
        if kind is Kind.FLOAT and math.isfinite(float(text)):
            return repr(float(text))
    except ValueError:
        pass
    hint = "only an optional type, with '?', can default to null" * fields.is_null(node)
    raise Mistake(node.location, f"'{text}' cannot be the default of {kind.value}", hint)
