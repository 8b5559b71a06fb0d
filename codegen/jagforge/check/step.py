"""What the patterns share when they check a step: loops, cases, targets, moves."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from .. import dtypes
from .. import expr as ex
from ..diagnostics import AlreadyReported, Mistake, suggestion
from ..expr import Expr, Kind
from ..model import Allocate, Branch, Contents, Function, Loop, Move, Step, Tensor, Total, value_key
from ..nodes import Node, Scalar
from . import access, declarations, fields, lowering
from . import arithmetic as ar
from .access import View
from .expressions import condition, expression, integer, requirement
from .fields import Fields
from .results import Results
from .scope import Scope

COMMON_KEYS = ("for", "when", "let", "cases", "require")
TOTAL_KEYS = ("name", "given")
MAX_MOVES = 8  # kMaxMoves in include/tensor.h

Values = Callable[[Scope], Mapping[str, Expr]]

_TEMPORARY_DTYPES = {Kind.BOOL: "bool", Kind.FLOAT: "float64"}


class StepReader:
    def __init__(self, scope: Scope, results: Results, entry: Fields, title: str) -> None:
        self.op = scope.op
        self.results = results
        self.entry = entry
        self.title = title
        self.when = self.op.passed(condition(scope, entry.get("when")))
        self.host = scope.assuming(self.when).with_macros(fields.entries(entry.get("let")))
        self.scope = self.host.kernel()
        self.nest: list[Loop] = []
        self.counters: dict[str, Expr] = {}
        self.writes: list[Tensor] = []
        self._outputs: list[Tensor] = []

    # Loops

    def loop_nodes(self, most: int) -> tuple[Node, ...]:
        nodes = fields.one_or_more(self.entry["for"])
        if not 1 <= len(nodes) <= most:
            raise Mistake(self.entry["for"].location, f"this pattern takes 1 to {most} loops")
        return nodes

    def loop(self, node: Node, outer: Loop | None = None) -> Loop:
        """A loop whose count the host computes, once or for each turn of `outer`."""
        var, size = declarations.split_loop(node)
        if size.text.endswith("at a time"):
            raise Mistake(node.location, "this loop cannot be taken some 'at a time'")
        count = declarations.extent(self.host, size, outer, self.when)
        loop = Loop(ex.counter(self.scope.fresh(var), count), count)
        self.scope = self.scope.inside(loop)
        return loop

    def dense_loops(self) -> Loop:
        """The step's rectangular nest as one loop."""
        self.nest = [self.loop(node) for node in self.loop_nodes(4)]
        flat, self.counters = lowering.flatten(self.op, self.nest, self.when)
        return flat

    def total(self) -> tuple[Total, lowering.Limit | None]:
        """The step's `total`, which `name_total` then lets later expressions use."""
        if self.when is not ex.TRUE:
            raise Mistake(self.entry["when"].location, "a step that finds a size cannot be skipped")
        entry = Fields(self.entry["total"], TOTAL_KEYS, self.op.report)
        name = self.op.declare(entry["name"])
        if "given" not in entry:
            return Total(name), None
        text = entry.text("given")
        value = integer(replace(self.host, given=frozenset(self.op.optional)), entry["given"])
        needed = (self.op.values[name] for name in sorted(value.names & self.op.optional))
        present = ex.both(*map(access.is_given, needed))
        value = self.op.passed(value, when=present)
        words = (f"{text} is ", value, ", but must not be negative")
        self.op.passed(ar.check(ar.compare("ge", value, ex.ZERO), *words), when=present)
        return Total(name, value, present), lowering.Limit(value, text, exact=True, when=present)

    def name_total(self, total: Total) -> Expr:
        self.op.values[total.name] = ex.name(total.name, Kind.INT, ex.NON_NEGATIVE)
        return self.op.values[total.name]

    def ragged_loop(self, node: Node, outer: Loop) -> tuple[Loop, Tensor]:
        """A loop like `i in N, lengths[b] at a time`, and where each turn of `outer` starts."""
        var, rest = declarations.split_loop(node)
        match = re.fullmatch(r"([^,]+),\s*(.+?)\s+at a time", rest.text, re.DOTALL)
        if not match:
            raise Mistake(node.location, "expected a loop like 'i in N, lengths[b] at a time'")
        size, some = rest.part(*match.span(1)), rest.part(*match.span(2))
        lengths = integer(self.host.kernel().inside(outer), some)
        total, limit = self.total() if "total" in self.entry else (None, None)
        if total is None:
            count = declarations.extent(self.host, size, when=self.when)
            limit = lowering.Limit(count, size.text, exact=True)
        elif size.text != total.name:
            raise Mistake(size.location, f"expected the name of the total, '{total.name}'")
        else:
            count = self.name_total(total)
        loop = Loop(ex.counter(self.scope.fresh(var), count), count)
        starts = None if lengths.can_fail else self._known_starts(lengths.bare, outer, count)
        if starts is None:
            name = f"{loop.name}_starts{len(self.op.tensors)}_"
            self.op.passed(ar.exact("add", outer.count, ex.ONE, "count + 1"), when=self.when)
            starts = Tensor(name, (dtypes.INT64,), (lowering.one_more(outer.count),))
            lowering.prefix_sums(
                self.op,
                f"{self.title}: where {loop.name} starts for each {outer.name}",
                outer,
                lowering.Lengths(lengths, some.text),
                starts,
                limit,
                self.when,
                total,
            )
        self.scope = self.scope.inside(loop)
        return loop, starts

    def position(self, element: Loop) -> Expr:
        """What `position(i)` gives: the turn of a ragged loop within its segment."""
        position = ex.counter(f"{element.name}_position_", element.count)
        self.scope = replace(self.scope, loops={**self.scope.loops, position.value: position})
        return position

    def _known_starts(self, lengths: Expr, outer: Loop, count: Expr) -> Tensor | None:
        if lengths.op != "load" or lengths.args[0].op != "name" or lengths.args[1] is not outer.var:
            return None
        known = self.op.contents.get(lengths.args[0].value, Contents())
        if known.starts is None or known.total is None or not ex.same(known.total, count):
            return None
        return known.starts if ex.gap(known.starts.shape[0], outer.count) == 1 else None

    # Functions

    def function(self, params: Iterable[Expr], values: Values, *, checks: bool = True) -> Function:
        """Check the step's expressions once for each of its cases."""
        branches, scope = [], self.scope
        cases: tuple[Node | None, ...] = fields.items(self.entry.get("cases")) or (None,)
        failures = self.op.report.failures
        for case in cases:
            with self.op.report.attempt():
                defined = {key.text: (key, value) for key, value in fields.entries(case)}
                test = defined.pop("when", None)
                if case is not None and (test is None) != (case is cases[-1]):
                    raise Mistake(
                        case.location, "every case but the last needs 'when', and only they"
                    )
                when = condition(scope, test[1] if test else None)
                inner = scope.assuming(when).with_macros(tuple(defined.values()))
                scope = scope.assuming(when, False)
                requires = fields.entries(self.entry.get("require")) if checks else ()
                guards = tuple(self._flat(requirement(inner, *entry)) for entry in requires)
                found = {name: self._flat(value) for name, value in values(inner).items()}
                branches.append(Branch(ex.conjuncts(self._flat(when)), guards, found))
                if checks and self.op.report.failures == failures:
                    inner.report_unused(self.scope)
        if self.op.report.failures > failures:
            raise AlreadyReported
        return Function(tuple(params), _reachable(branches))

    def _flat(self, value: Expr) -> Expr:
        return ex.substitute(value, self.counters) if self.counters else value

    # Targets

    def result(self, node: Node) -> Tensor:
        name = fields.scalar(node, "the name of a result").text
        if name in self.op.broken:
            raise AlreadyReported
        if name not in self.results.entries:
            hint = suggestion(name, self.results.entries, listed=True)
            raise Mistake(node.location, f"'{name}' is not a result", hint)
        if name in self.results.written:
            raise Mistake(node.location, f"the result '{name}' is written twice")
        tensor = self.results.allocate(name)
        needed = set(ex.conjuncts(self.when))
        if not needed <= set(ex.conjuncts(self.results.conditions[name])):
            hint = "give the result the step's 'when'"
            raise Mistake(node.location, f"'{name}' is not written if the step is skipped", hint)
        self._outputs.append(tensor)
        return tensor

    def sized_result(self, node: Node, size: Expr, kind: Kind | None = None) -> Tensor:
        """A result of which the step writes exactly `size` elements."""
        tensor = self.result(node)
        if tensor.each or tensor.trailing or not ex.same(access.element_count(tensor), size):
            hint = "its shape must have exactly one element for each that the step writes"
            raise Mistake(node.location, f"'{tensor.name}' has the wrong shape", hint)
        if kind is not None and access.element_kind(tensor) is not kind:
            raise Mistake(node.location, f"'{tensor.name}' cannot store {kind.value}")
        return tensor

    def optional_result(self, key: str, size: Expr) -> Tensor | None:
        """Where the step puts integers of its own: a result, or else a temporary."""
        if key not in self.entry:
            return None
        name = fields.scalar(self.entry[key], "a name").text
        if name in self.results.entries or name in self.op.broken:
            return self.sized_result(self.entry[key], size, Kind.INT)
        return self._temporary(self.entry[key], Kind.INT, size)

    def written_values(self, count: Expr) -> Values:
        """The step's `write` entries. A name that is no result makes a temporary."""
        entries = fields.entries(self.entry.get("write"))
        targets = {
            key.text: self.sized_result(key, count)
            for key, _ in entries
            if key.text in self.results.entries or key.text in self.op.broken
        }
        self.writes += targets.values()

        def values(scope: Scope) -> dict[str, Expr]:
            found = {}
            for key, node in entries:
                value = expression(scope, node, Kind.INT, Kind.UINT, Kind.FLOAT, Kind.BOOL)
                if key.text not in targets:
                    targets[key.text] = self._temporary(key, value.kind, count)
                    self.writes.append(targets[key.text])
                found[value_key(targets[key.text])] = _storable(targets[key.text], value, node)
            return found

        return values

    def _temporary(self, key: Node, kind: Kind, count: Expr) -> Tensor:
        self.scope.fresh(key)
        name = self.op.declare(key)
        dtype = dtypes.BY_NAME[_TEMPORARY_DTYPES.get(kind, "int64")]
        # A skipped step leaves its temporary empty, so reads are checked against the real size.
        size = count if self.when is ex.TRUE else access.size_of("rows", ex.name(name, Kind.TENSOR))
        tensor = Tensor(name, (dtype,), (size,))
        self.op.program.append(Allocate(tensor, (count,), self.when, temporary=True))
        self._outputs.append(tensor)
        return tensor

    def move_entries(self, key: str) -> tuple[tuple[Scalar, Node], ...]:
        if len(entries := fields.entries(self.entry.get(key))) > MAX_MOVES:
            raise Mistake(self.entry[key].location, f"a step can move {MAX_MOVES} tensors at most")
        return entries

    def moves(self, key: str, rows: Expr) -> tuple[Move, ...]:
        """Entries `result: source` that move whole rows, `rows` of them into each result."""
        moves = []
        for name, node in self.move_entries(key):
            source = self.whole_tensor(node)
            target = self.result(name)
            self.check_rows(View.generic(target), View.generic(source), name)
            if target.each or not ex.same(target.shape[0], rows):
                hint = "its first size must be the number of rows that the step writes"
                raise Mistake(name.location, f"'{target.name}' has the wrong shape", hint)
            moves.append(Move(target, source))
        return tuple(moves)

    def whole_tensor(self, node: Node) -> Tensor:
        everything = replace(self.host, given=frozenset(self.op.optional))
        view = View.of(self.op, expression(everything, node, Kind.TENSOR))
        if view.index is not None:
            raise Mistake(node.location, "expected a whole tensor, not an item of a list")
        return view.tensor

    def check_rows(self, target: View, source: View, at: Node) -> None:
        a, b = target.tensor, source.tensor
        if a.like is not b:
            raise Mistake(at.location, f"'{a.name}' must be 'like: {b.name}' to take its rows")
        sizes = target.shape[1:], source.shape[1:]
        if (
            a.trailing != b.trailing
            or len(a.shape) != len(b.shape)
            or not all(map(ex.same, *sizes))
        ):
            raise Mistake(at.location, f"the rows of '{a.name}' and '{b.name}' differ in shape")

    def check_summable(self, tensor: Tensor, at: Node, allowed: str = "summable") -> None:
        if not set(tensor.dtypes) <= set(dtypes.SETS[allowed]):
            hint = f"use 'dtype: {allowed}', or a part of that set"
            raise Mistake(at.location, f"'{tensor.name}' has dtypes that cannot be summed", hint)

    def finish(self, pattern: str, functions: Mapping[str, Function], **operands: Any) -> Step:
        for tensor in self._outputs:
            self.op.add_tensor(tensor)
        writes = tuple(self.writes)
        return Step(pattern, self.title, functions, writes=writes, when=self.when, **operands)


def _storable(target: Tensor, value: Expr, node: Node) -> Expr:
    kind = access.element_kind(target)
    if kind is Kind.FLOAT and value.kind in ex.NUMBERS:
        return ar.convert(value, kind, "")
    if kind is not (Kind.INT if value.kind is Kind.UINT else value.kind):
        raise Mistake(node.location, f"'{target.name}' cannot store {value.kind.value}")
    # Whatever its kind, an integer travels to its store as the 64 bits that it has.
    value = access.stored(target, value)
    return ex.node("reinterpret", Kind.INT, value) if value.kind is Kind.UINT else value


def _reachable(branches: list[Branch]) -> tuple[Branch, ...]:
    """The branches up to the first that always applies."""
    last = next(index for index, branch in enumerate(branches) if not branch.when)
    return tuple(branches[: last + 1])
