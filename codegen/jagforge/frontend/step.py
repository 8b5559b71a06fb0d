"""What the patterns share when they read a step: loops, cases, targets, moves."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

from .. import dtypes
from ..diagnostics import AlreadyReported, Location, Mistake, suggestion
from ..ir import access
from ..ir import arithmetic as ar
from ..ir import primitives as p
from ..ir.access import View
from ..ir.algebra import all_same, same
from ..ir.analysis import extent_of
from ..ir.builder import dtype_for
from ..ir.common_steps import new_starts
from ..ir.expr import NUMBERS, SCALARS, Expr, Kind, node
from ..ir.graph import Lengths, Limit, Total
from ..ir.simplify import simplified
from ..ir.step import Case, Function, Move, Sink, Step, value_key
from ..ir.tensor import Role, Tensor
from ..nodes import Node, Scalar
from . import declarations, fields
from .expressions import condition, expression, integer, requirement, view_of
from .fields import Fields
from .results import Results
from .scope import Current, Scope

TOTAL_KEYS = ("name", "given")
MAX_MOVES = 8  # kMaxMoves in include/tensor.h

Values = Callable[[Scope], Mapping[str, Expr]]

COMMON_KEYS = ("for", "when", "let", "cases", "require")


@dataclass(frozen=True)
class Pattern:
    """A keyword under `steps`."""

    read: Callable[[StepReader], None]
    own_keys: tuple[str, ...]

    @property
    def keys(self) -> tuple[str, ...]:
        return (*COMMON_KEYS, *self.own_keys)


Patterns = dict[str, Pattern | None]  # None stands for one whose mistake is in the report


class StepReader:
    def __init__(
        self, scope: Scope, results: Results, entry: Fields, title: str, location: Location
    ) -> None:
        self.op = scope.op
        self.results = results
        self.entry = entry
        self.title = title
        self.location = location
        self.when = self.op.passed(simplified(condition(scope, entry.get("when"))))
        self.op.step = Current(title, location, self.when)
        self.host = scope.assuming(self.when).with_macros(entry.entries("let"))
        self.scope = self.host.kernel()
        self.op.ranges.clear()
        self.levels: list[Expr] = []
        self.writes: list[Tensor] = []
        self.outputs: list[Tensor] = []

    # Values that the host computes, unless the step is skipped

    def passed(self, value: Expr) -> Expr:
        return self.op.passed(value, when=self.when)

    def extent(self, size: Node, outer: Expr | None = None) -> Expr:
        return declarations.extent(self.host, size, outer, self.when)

    # Loops

    def loop_nodes(self, most: int) -> tuple[Node, ...]:
        nodes = fields.one_or_more(self.entry["for"])
        if not 1 <= len(nodes) <= most:
            raise Mistake(self.entry["for"].location, f"this pattern takes 1 to {most} loops")
        return nodes

    def enter(self, var: Expr) -> Expr:
        self.levels.append(var)
        self.scope = self.scope.inside(var)
        return var

    def loop(self, loop: Node, outer: Expr | None = None) -> Expr:
        """A loop whose count the host computes, once or for each value of `outer`."""
        var, size = declarations.split_loop(loop)
        if size.text.endswith("at a time"):
            raise Mistake(loop.location, "this loop cannot be taken some 'at a time'")
        count = self.extent(size, outer)
        return self.enter(p.index(self.scope.fresh(var), count))

    def dense_loops(self) -> Expr:
        """Reads a rectangular nest. Returns the number of its iterations."""
        for loop in self.loop_nodes(4):
            self.loop(loop)
        return self.op.iterations(self.levels, self.when)

    @property
    def iteration(self) -> Expr:
        """The number of the current iteration of a rectangular nest, counted row by row."""
        return p.at(self.levels, [level.stop for level in self.levels])

    def total_entry(self) -> Fields:
        if self.when is not p.TRUE:
            raise Mistake(self.entry["when"].location, "a step that finds a size cannot be skipped")
        return Fields(self.entry["total"], TOTAL_KEYS, self.op.report)

    def total(self, source: Expr) -> tuple[Total, Limit | None]:
        """The step's `total`. Later expressions can use it once `name_total` has named it."""
        entry = self.total_entry()
        name = self.op.declare(entry["name"])
        if "given" not in entry:
            return Total(name, source), None
        text, value = entry.text("given"), integer(self.host.anywhere(), entry["given"])
        needed = (self.op.values[name] for name in sorted(value.names & self.op.optional))
        present = p.both(*(p.test(p.GIVEN, optional) for optional in needed))
        value = self.op.passed(value, when=present)
        words = (f"{text} is ", value, ", but must not be negative")
        self.op.passed(ar.non_negative(value, *words), when=present)
        return Total(name, source, value, present), Limit(value, text, True, present)

    def name_total(self, total: Total) -> Expr:
        self.op.program.append(total)
        self.op.values[total.name] = p.size_named(total.name)
        return self.op.values[total.name]

    def ragged_loop(self, loop: Node, outer: Expr) -> tuple[Expr, Tensor]:
        """Reads `i in N, lengths[b] at a time`. Returns `N`, and where each `b` starts."""
        op, (var, rest) = self.op, declarations.split_loop(loop)
        if not (match := re.fullmatch(r"([^,]+),\s*(.+?)\s+at a time", rest.text, re.DOTALL)):
            raise Mistake(loop.location, "expected a loop like 'i in N, lengths[b] at a time'")
        size, some = rest.part(*match.span(1)), rest.part(*match.span(2))
        segment = p.index(outer.name, extent_of(outer) or outer.stop)
        lengths = integer(self.host.kernel().inside(segment), some)
        name = op.unused(f"{var.text}_starts_")
        source = p.name(name, Kind.TENSOR)
        total, limit = self.total(source) if "total" in self.entry else (None, None)
        if total is None:
            count = self.extent(size)
            limit = Limit(count, size.text, exact=True)
        elif size.text != total.name:
            raise Mistake(size.location, f"expected the name of the total, '{total.name}'")
        else:
            count = p.size_named(total.name)
        element = self.scope.fresh(var)
        self.passed(ar.exact(p.ADD, segment.stop, p.ONE, "count + 1"))
        starts = new_starts(op, name, segment.stop, self.when, count)
        title = f"{self.title}: where {element} starts for each {outer.name}"
        op.program.append(Lengths(title, self.location, starts, segment, lengths, some.text, limit))
        if total is not None:
            self.name_total(total)
        span = access.segment(op, View(starts.ref, starts), outer)
        self.enter(p.index(element, span.stop, span.start))
        return count, starts

    # Functions

    def function(self, values: Values, *, checks: bool = True) -> Function:
        """Reads the step's expressions once for each of its cases."""
        found, scope = [], self.scope
        cases: tuple[Node | None, ...] = fields.items(self.entry.get("cases")) or (None,)
        failures = self.op.report.failures
        for case in cases:
            with self.op.report.attempt():
                defined = {key.text: (key, value) for key, value in fields.entries(case)}
                test = defined.pop("when", None)
                if case is not None and (test is None) != (case is cases[-1]):
                    text = "every case but the last needs 'when', and only they"
                    raise Mistake(case.location, text)
                when = condition(scope, test[1] if test else None)
                if test and when.inexact:
                    hint = "write 'a if condition else b' instead"
                    raise Mistake(test[1].location, "a case cannot depend on rows or sums", hint)
                inner = scope.assuming(when).with_macros(tuple(defined.values()))
                scope = scope.assuming(when, False)
                requires = self.entry.entries("require") if checks else ()
                guards = tuple(requirement(inner, *entry) for entry in requires)
                found.append(Case(p.conjuncts(when), guards, values(inner)))
                if checks and self.op.report.failures == failures:
                    inner.note_uses(self.scope)
        if self.op.report.failures > failures:
            raise AlreadyReported
        return Function(tuple(self.levels), tuple(found))

    # Targets

    def result(self, at: Node, *, viewed: bool = False) -> Tensor:
        name = fields.scalar(at, "the name of a result").text
        if name in self.op.broken:
            raise AlreadyReported
        if name not in self.results.entries:
            hint = suggestion(name, self.results.entries, listed=True)
            raise Mistake(at.location, f"'{name}' is not a result", hint)
        if name in self.results.written:
            raise Mistake(at.location, f"the result '{name}' is written twice")
        tensor = self.results.declare(name)
        if not set(p.conjuncts(self.when)) <= set(p.conjuncts(tensor.when)):
            hint = "give the result the step's 'when'"
            raise Mistake(at.location, f"'{name}' is not written if the step is skipped", hint)
        self.outputs.append(tensor)
        return tensor if viewed else _unviewed(tensor, at)

    def is_result(self, name: str) -> bool:
        return name in self.results.entries or name in self.op.broken

    def sized_result(self, at: Node, size: Expr, kind: Kind | None = None) -> Tensor:
        """A result of which the step writes exactly `size` elements."""
        tensor = self.result(at, viewed=True)
        if tensor.each or tensor.trailing or not same(tensor.numel, size):
            hint = "its shape must have exactly one element for each that the step writes"
            raise wrong_shape(tensor, at, hint)
        if kind is not None and tensor.element_kind is not kind:
            raise Mistake(at.location, f"'{tensor.name}' cannot store {kind.value}")
        return tensor

    def optional_result(self, key: str, size: Expr) -> Tensor | None:
        """Where the step puts integers of its own: a result, or else a temporary."""
        if key not in self.entry:
            return None
        if self.is_result(fields.scalar(self.entry[key], "a name").text):
            return self.sized_result(self.entry[key], size, Kind.INT)
        return self.temporary(self.entry[key], Kind.INT, size)

    def written_values(self, count: Expr) -> Values:
        """The step's `write` entries. A name that is no result makes a temporary."""
        entries = self.entry.entries("write")
        targets = {
            k.text: self.sized_result(k, count) for k, _ in entries if self.is_result(k.text)
        }
        self.writes += targets.values()

        def values(scope: Scope) -> dict[str, Expr]:
            found = {}
            for key, body in entries:
                value = expression(scope, body, *SCALARS)
                if key.text not in targets:
                    targets[key.text] = self.temporary(key, value.kind, count)
                    self.writes.append(targets[key.text])
                found[value_key(targets[key.text])] = storable(targets[key.text], value, body)
            return found

        return values

    def temporary(self, key: Node, kind: Kind, *shape: Expr) -> Tensor:
        """A skipped step leaves its temporary empty, so no read of it passes its check."""
        self.scope.fresh(key)
        # No `p.choice`: that would fold a `when` of false, and the step itself needs the sizes.
        skips = self.when is not p.TRUE
        sizes = [node(p.IF, Kind.INT, self.when, size, p.ZERO) if skips else size for size in shape]
        always = (t.shape[-1] for t in self.op.tensors.values() if not (t.optional or t.each))
        if len(shape) > 1 and any(same(shape[-1], width) for width in always):
            sizes[-1] = shape[-1]  # so that its rows go with those of other tensors
        tensor = Tensor(self.op.declare(key), (dtype_for(kind),), tuple(sizes), Role.TEMPORARY)
        self.outputs.append(replace(tensor, unit=declarations.unit_of(shape, False)))
        return self.outputs[-1]

    def temporary_like(self, key: Node, source: Tensor, *shape: Expr) -> Tensor:
        if source.optional or source.spread:
            hint = "it may be absent, or has a list in its shape; write a result instead"
            raise Mistake(key.location, f"no temporary can be like '{source.name}'", hint)
        plain = self.temporary(key, Kind.INT, *shape)
        like = replace(plain, dtypes=source.dtypes, like=source, trailing=source.trailing)
        self.outputs[-1] = like
        return like

    def move_entries(self, key: str) -> tuple[tuple[Scalar, Node], ...]:
        if len(entries := self.entry.entries(key)) > MAX_MOVES:
            raise Mistake(self.entry[key].location, f"a step can move {MAX_MOVES} tensors at most")
        return entries

    def moves(self, key: str, rows: Expr) -> tuple[Move, ...]:
        """Entries `result: source` that move whole rows, `rows` of them into each result."""
        moves = []
        for name, at in self.move_entries(key):
            source, target = self.whole_tensor(at), self.result(name)
            self.check_rows(View.generic(target), View.generic(source), name)
            check_row_count(View.generic(target), rows, name)
            moves.append(Move(target, source))
        return tuple(moves)

    def rows_result(self, name: Node, source: View) -> tuple[Tensor, int]:
        """A result that takes rows of `source`, and how many of its first sizes count them."""
        target = self.result(name)
        leading = max(len(target.shape) - len(source.shape) + 1, 1)
        self.check_rows(View.generic(target).merged(leading), source, name)
        return target, leading

    def whole_tensor(self, at: Node) -> Tensor:
        view = view_of(self.host.anywhere(), at)
        if view.index is not None:
            raise Mistake(at.location, "expected a whole tensor, not an item of a list")
        return _unviewed(view.tensor, at)

    def check_rows(self, target: View, source: View, at: Node) -> None:
        a, b = target.tensor, _unviewed(source.tensor, at)
        items = a.like and a.like.stands_for_all and a.like.item_of
        if not a.like or b.name not in (a.like.name, items and items.name):
            raise Mistake(at.location, f"'{a.name}' must be 'like: {b.name}' to take its rows")
        if a.trailing != b.trailing or not all_same(target.shape[1:], source.shape[1:]):
            raise Mistake(at.location, f"the rows of '{a.name}' and '{b.name}' differ in shape")

    def check_summable(self, tensor: Tensor, at: Node, allowed: str = "summable") -> None:
        if not set(tensor.dtypes) <= set(dtypes.SETS[allowed]):
            hint = f"use 'dtype: {allowed}', or a part of that set"
            raise Mistake(at.location, f"'{tensor.name}' has dtypes that cannot be summed", hint)

    def add(self, sink: Sink, needs: Iterable[Tensor] = (), **functions: Function) -> None:
        """Append the step. It is skipped if a tensor that it `needs` is absent."""
        for tensor in self.outputs:
            self.op.add_tensor(tensor)
        when = p.both(self.when, *(tensor.present for tensor in needs))
        levels, writes = (tuple(self.levels), tuple(self.writes)) if functions else ((), ())
        step = Step(self.title, self.location, sink, levels, functions, writes, when)
        self.op.program.append(step)


def _unviewed(tensor: Tensor, at: Node) -> Tensor:
    if tensor.stored:
        raise Mistake(at.location, f"'{tensor.name}' has a 'view', so its rows cannot be moved")
    return tensor


def wrong_shape(tensor: Tensor, at: Node, hint: str) -> Mistake:
    return Mistake(at.location, f"'{tensor.name}' has the wrong shape", hint)


def check_row_count(target: View, rows: Expr, at: Node, hint: str = "") -> None:
    if target.tensor.each or not same(target.shape[0], rows):
        hint = hint or "its first size must be the number of rows that the step writes"
        raise wrong_shape(target.tensor, at, hint)


def storable(target: Tensor, value: Expr, at: Node) -> Expr:
    kind = target.element_kind
    if kind is Kind.FLOAT and value.kind in NUMBERS:
        return value if value.kind is Kind.REAL else p.convert(value, kind)
    if kind is not (Kind.INT if value.kind is Kind.UINT else value.kind):
        hint = "rows are stored as floats: write float(...)" if value.column else ""
        raise Mistake(at.location, f"'{target.name}' cannot store {value.kind.value}", hint)
    # Whatever its kind, an integer travels to its store as the 64 bits that it has.
    value = access.stored(target, value)
    return node(p.REINTERPRET, Kind.INT, value) if value.kind is Kind.UINT else value
