"""Reads `scan`: a nest of loops whose last runs in order, and carries states."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ...diagnostics import Mistake, suggestion
from ...ir import arithmetic as ar
from ...ir import primitives as p
from ...ir import slices
from ...ir.analysis import is_dense, is_on_host
from ...ir.expr import FLOATS, SCALARS, Expr, Kind
from ...ir.printer import shown
from ...ir.recurrences import reading
from ...ir.sinks import Recurrence, Require, State
from ...ir.step import Function
from ...nodes import Node, Scalar
from .. import fields
from ..expressions import expression
from ..scope import Macro, Scope
from ..step import Pattern, StepReader
from .map import Targets, read_loops

_MOST_TRIALS = 200


@dataclass(frozen=True)
class _Type:
    kind: Kind
    column: Expr | None = None

    def holding(self, value: Expr, name: str, at: Node) -> _Type:
        """The least type for its own values and this one."""
        if (self.kind is Kind.BOOL) != (value.kind is Kind.BOOL):
            text = f"'{name}' starts as {self.kind.value}, but this is {value.kind.value}"
            raise Mistake(at.location, text)
        if self.column and value.column and self.column is not value.column:
            widths = (shown(column.stop) for column in (self.column, value.column))
            text = "'{}' is a row of width {}, but this has width {}".format(name, *widths)
            raise Mistake(at.location, text)
        if value.column and value.kind is Kind.BOOL:
            raise Mistake(at.location, "a state cannot be a row of bools", "write float(...)")
        if value.column and not is_dense(value.column):
            raise Mistake(at.location, "the width of a state must be one size for the whole step")
        kinds = (Kind.REAL, Kind.FLOAT, Kind.UINT, self.kind)
        return _Type(
            next(k for k in kinds if k in (self.kind, value.kind)), self.column or value.column
        )


_Types = tuple[_Type, ...]


class _Scan:
    def __init__(self, step: StepReader) -> None:
        self.step, self.op, entry = step, step.op, step.entry
        entry.refuse(["cases"], "does not apply to a scan; write 'a if condition else b'")
        step.scope = replace(step.scope, has_rows=True)
        self.is_rectangular = read_loops(step)
        self.over = tuple(step.levels)
        loops = {k: v for k, v in step.scope.loops.items() if k != self.over[-1].name}
        self.outside = replace(step.scope, loops=loops)
        self.names = [step.scope.fresh(key) for key, _ in fields.entries(entry["state"])]
        if not self.names:
            raise Mistake(entry["state"].location, "a scan needs a state, such as {h: 0.0}")
        self.firsts = [expression(self.outside, at, *SCALARS) for _, at in entry.entries("state")]
        given = {key.text: (key, body) for key, body in fields.entries(entry["next"])}
        for key, _ in (given[name] for name in given if name not in self.names):
            hint = suggestion(key.text, self.names, listed=True)
            raise Mistake(key.location, f"'{key.text}' is not a state", hint)
        for name in (name for name in self.names if name not in given):
            raise Mistake(entry["next"].location, f"the state '{name}' has no next value")
        self.nexts: list[tuple[Scalar, Node]] = [given[name] for name in self.names]

    def scope(self, types: _Types, is_inside: bool) -> Scope:
        scope, loops = (self.step.scope, self.over) if is_inside else (self.outside, self.over[:-1])
        named = dict(zip(self.names, types, strict=True))
        states = {name: reading(name, t.kind, loops, t.column) for name, t in named.items()}
        scope = replace(scope, loops={**scope.loops, **states})
        if not is_inside:
            return scope
        macros = {
            f"next.{key.text}": Macro(key, (), fields.scalar(body, "an expression"))
            for key, body in self.nexts
        }
        kinds = {name: own.kind for name, own in named.items()}
        return replace(scope, macros={**scope.macros, **macros}, nexts=kinds)

    def types(self) -> _Types:
        """A state that starts as 0.0 may be a row. Where `h @ u` fails for a number, each width is
        tried, with as few rows as can be. If none will do, the mistake is that of the trial which
        has read furthest."""
        pending = [
            tuple(
                _Type(first.kind).holding(first, key.text, key)
                for first, (key, _) in zip(self.firsts, self.nexts, strict=True)
            )
        ]
        failures: list[tuple[tuple[int, int], Mistake]] = []
        tried = set[_Types]()
        while pending and len(tried) < _MOST_TRIALS:
            types = min(pending, key=lambda each: sum(bool(own.column) for own in each))
            tried.add(types)
            found, scope = list[_Type](), self.scope(types, True)
            try:
                for own, (key, body) in zip(types, self.nexts, strict=True):
                    found.append(own.holding(expression(scope, body, *SCALARS), key.text, body))
            except Mistake as mistake:
                failures.append(((len(found), "expected a row" not in mistake.text), mistake))
                more = self._with_a_further_row((*found, *types[len(found) :]))
            else:
                if tuple(found) == types:
                    return types
                more = [tuple(found)]
            pending = [own for own in (*pending, *more) if own not in tried]
        raise max(failures, key=lambda failure: failure[0])[1]

    def _with_a_further_row(self, types: _Types) -> list[_Types]:
        floats = (t for t in self.op.tensors.values() if t.element_kind is Kind.FLOAT)
        sizes = (size for t in floats for size in t.shape[len(t.shape) > 1 :][-2:])
        rows = [_Type(Kind.REAL, self.op.column(size)) for size in sizes if is_on_host(size)]
        numbers = (at for at, t in enumerate(types) if not t.column and t.kind is not Kind.BOOL)
        others = ((*types[:at], row, *types[at + 1 :]) for at in numbers for row in rows)
        return list(dict.fromkeys([types, *others]))


def _read(step: StepReader) -> None:
    scan = _Scan(step)
    types, over = scan.types(), scan.over
    inside, after = scan.scope(types, True), scan.scope(types, False)

    def typed(value: Expr, own: _Type, name: str) -> Expr:
        return (
            p.convert(value, own.kind) if own.kind in FLOATS else ar.convert(value, own.kind, name)
        )

    states = tuple(
        State(
            key.text,
            typed(first, own, key.text),
            typed(expression(inside, body, *SCALARS), own, key.text),
            own.column,
        )
        for own, first, (key, body) in zip(types, scan.firsts, scan.nexts, strict=True)
    )
    writes = Targets(step, over, scan.is_rectangular, "write")
    lasts = Targets(step, over[:-1], all(map(is_dense, over[:-1])), "last")
    if not (writes.targets or lasts.targets):
        raise Mistake(step.entry.location, "the step writes nothing", "give it 'write' or 'last'")
    writes.sources = lasts.sources = [part for s in states for part in (s.next, s.first)]
    step.scope, outer = inside, step.scope
    compute = step.function(writes.values)
    final = Function.of((), **lasts.values(after))
    step.scope = outer
    stores = (*writes.stores(compute), *lasts.stores(final))
    if slices.any_in(*writes.sources, *(e for s in stores for e in (s.place, s.value))):
        text = "a scan cannot use a slice, or a row of a part"
        raise Mistake(step.entry.location, text, "copy those to a temporary, in a 'map' before it")
    step.add(
        Recurrence(
            (Require(over, compute.checks), *stores), over, states, step.entry.flag("reverse")
        )
    )


PATTERNS = {"scan": Pattern(_read, ("state", "next", "write", "last", "reverse"))}
