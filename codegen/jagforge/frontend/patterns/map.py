"""Reads `map`: any nest of loops, with values that are written or added at places."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ... import dtypes
from ...diagnostics import AlreadyReported, Mistake, suggestion
from ...ir import access
from ...ir import arithmetic as ar
from ...ir import primitives as p
from ...ir.access import View
from ...ir.algebra import all_same, same
from ...ir.analysis import extent_of, implied, is_dense, root_name, untested, variables
from ...ir.expr import INTEGERS, NUMBERS, SCALARS, Expr, Kind, walk
from ...ir.loops import independent, iteration_number
from ...ir.printer import shown
from ...ir.sinks import Elements, Require, Store, Stores
from ...ir.slices import IN_PART
from ...ir.step import Function, value_key
from ...ir.tensor import Role, Tensor
from ...nodes import Node, Scalar
from .. import declarations, ranges, slices
from ..expressions import expression
from ..reader import Source, indices_of
from ..scope import Scope
from ..step import Pattern, StepReader, storable, wrong_shape

MAX_LOOPS = 8


@dataclass
class _Target:
    """An entry under a key such as `write`. A temporary gets its tensor from its first value."""

    name: Scalar
    indices: list[Scalar] | None
    body: Node
    group: str
    in_part: bool = False  # as in `out[t][i]`, whose first index is that of the part
    tensor: Tensor | None = None
    in_order: bool = False  # iteration `i` writes element `i`

    @property
    def adds(self) -> bool:
        return self.group == "add"

    @property
    def updates(self) -> bool:
        return self.group == "update"


def _is_range(scope: Scope, text: str, depth: int = 0) -> bool:
    """Whether the text is a call that gives a range, or a `let` that stands for one."""
    name = re.split(r"\W", text.lstrip())[0]
    if name in scope.macros:
        return depth < 20 and _is_range(scope, scope.macros[name].body.text, depth + 1)
    return bool(re.match(r"\s*(segment|range|distinct|occurrences)\s*\(", text))


def read_loops(step: StepReader) -> bool:
    """Enters the step's loops. Returns whether the nest is rectangular."""
    rectangular = True
    for loop in step.loop_nodes(MAX_LOOPS):
        name, over = declarations.split_loop(loop)
        inner = not set(re.findall(r"\w+", over.text)).isdisjoint(step.scope.loops)
        if over.text.endswith("at a time") or not (inner or _is_range(step.scope, over.text)):
            var = step.loop(loop)
        else:
            span = ranges.as_range(expression(step.scope, over, Kind.RANGE, *INTEGERS), over.text)
            var = step.enter(p.index(step.scope.fresh(name), span.stop, span.start))
            named = {**step.scope.loops, var.name: ranges.item(step.op, span, var)}
            step.scope, rectangular = replace(step.scope, loops=named), False
        ranges.variables_of(step.op, var).append(var)
        step.scope = replace(step.scope, open_variables=tuple(step.levels))
    return rectangular


def _target(key: Scalar, body: Node, group: str) -> _Target:
    if "[" not in key.text:
        return _Target(key, None, body, group)
    source = Source(key)
    match source.tree:
        case ast.Subscript(ast.Name() as name) as place:
            indices, in_part = indices_of(place), False
        case ast.Subscript(ast.Subscript(ast.Name() as name, part)) as place:
            indices, in_part = [part, *indices_of(place)], True
        case _:
            raise Mistake(key.location, "expected a name, or a place such as out[i]")
    if any(isinstance(index, ast.Slice) for index in indices):
        raise Mistake(
            key.location, "a slice can only be read", "give the tensor 'parts', or a 'view'"
        )
    return _Target(source.part(name), [*map(source.part, indices)], body, group, in_part)


class Targets:
    """The entries under some keys of a step, which are stored in each iteration of `levels`."""

    def __init__(
        self, step: StepReader, levels: Sequence[Expr], is_rectangular: bool, *groups: str
    ) -> None:
        self.step, self.op, self.levels = step, step.op, tuple(levels)
        self.sources: list[Expr] = []  # what the values may come from, without reading it
        self.count = step.op.iterations(levels, step.when) if is_rectangular else None
        self.targets = [
            _target(key, body, group) for group in groups for key, body in step.entry.entries(group)
        ]
        for target in self.targets:
            if target.adds and target.indices is None:
                text = "expected a place, such as counts[ids[i]] or total[0]"
                raise Mistake(target.name.location, text)
            if target.updates:
                self._declare_update(target)
            elif target.name.text in self.op.mutable:
                text = f"'{target.name.text}' is an argument"
                raise Mistake(target.name.location, text, "change it under 'update', in a 'map'")
            elif step.is_result(target.name.text):
                self._declare_result(target)
            self._check_parts(target)

    def _check_parts(self, target: _Target) -> None:
        name, at = target.name.text, target.name.location
        if name not in self.op.parts and target.in_part:
            raise Mistake(at, f"'{name}' has no parts", f"write {name}[i] or {name}[i, j]")
        if name in self.op.parts and not target.in_part:
            raise Mistake(at, f"'{name}' has parts", f"state a place, such as {name}[t][i]")
        if name in self.op.parts and target.adds:
            raise Mistake(at, f"'{name}' has parts, so nothing can be added to it", "use 'write'")

    def _declare_update(self, target: _Target) -> None:
        name, at = target.name.text, target.name.location
        if name in self.op.broken:
            raise AlreadyReported
        if name not in self.op.mutable:
            is_tensor = name in self.op.tensors and self.op.tensors[name].role is Role.ARGUMENT
            hint = "give it 'mutable: true'" if is_tensor else suggestion(name, self.op.mutable)
            raise Mistake(at, f"'{name}' is not a mutable argument", hint)
        old = self.op.tensor(name)
        if old.trailing or old.element_kind is None:
            hint = "its shape cannot end in '...', and its dtypes must be all of one kind"
            raise Mistake(at, f"'{name}' cannot be updated", hint)
        if any(other.tensor and other.tensor.overwrites is old for other in self.targets):
            raise Mistake(at, f"'{name}' is updated twice", "use a step for each")
        self.op.used.add(name)
        new = replace(old, name=self.op.unused(f"new_{name}_"), role=Role.TEMPORARY, like=old)
        target.tensor = replace(new, overwrites=old, is_shown=False)

    def _declare_result(self, target: _Target) -> None:
        tensor = target.tensor = self.step.result(target.name, viewed=True)
        if tensor.each or tensor.trailing:
            hint = "'map' writes single tensors whose shape has no '...'"
            raise wrong_shape(tensor, target.name, hint)
        if target.indices is None and self.count is not None and same(tensor.numel, self.count):
            counts = tuple(level.stop for level in self.levels)
            if len(tensor.shape) == len(counts) and not all_same(tensor.shape, counts):
                text = f"the loops are not in the order of the sizes of '{tensor.name}'"
                hint = "iterations fill a result row by row; or state the place, as in out[j, i]"
                raise Mistake(self.step.entry["for"].location, text, hint)
            target.in_order = True

    def _ranks(self) -> dict[str, Expr]:
        """With `position(r)` as its place, a tensor has a row for each distinct value."""
        loops = self.step.scope.loops
        ranked = (v for v in self.levels if v.start is p.ZERO and loops[v.name] is not v)
        return {f"position({var.name})": var for var in ranked}

    def _variables(self, target: _Target) -> list[Expr]:
        """What the names of the loops that make the place of a `write` stand for."""
        levels = self.levels
        loops = {var.name: self.step.scope.loops[var.name] for var in levels}
        if target.indices is None or (not levels and [i.text for i in target.indices] == ["0"]):
            return [loops[var.name] for var in independent(levels)]
        loops |= self._ranks()
        for index in target.indices:
            if index.text not in loops:
                hint = "a place under 'write' has only loop variables; under 'add' it can have any"
                raise Mistake(index.location, f"'{index.text}' is not a loop variable", hint)
        stated = [loops[index.text] for index in target.indices]
        counters = [var for var in levels if loops[var.name] in stated or var in stated]
        if missing := [v for v in levels if v not in implied(levels, counters)]:
            text = f"every '{missing[0].name}' would write the same place of '{target.name.text}'"
            hint = "put it among the indices, reduce over it, or use 'add'"
            raise Mistake(target.name.location, text, hint)
        return stated

    def _declare_temporary(self, scope: Scope, target: _Target, value: Expr) -> Tensor:
        step = self.step
        if target.indices is None and self.count is not None and not value.column:
            target.in_order = True
            return step.temporary(target.name, value.kind, self.count)
        if target.adds and target.indices:
            found = [_size_around(expression(scope, i, *INTEGERS)) for i in target.indices]
            found = [size and step.passed(size) for size in found]
            hint = "give its indices 'holds: index below <size>', or make it a result"
        else:
            found = [*map(_size_around, self._variables(target))]
            hint = "loop over sizes, and over segments of a tensor that holds '... within N'"
        if len(sizes := list(filter(None, found))) < len(found):
            raise Mistake(target.name.location, f"'{target.name.text}' has no known size", hint)
        if value.column and variables(value.column.stop):
            text = f"the rows of '{target.name.text}' would differ in width"
            raise Mistake(target.name.location, text, "make it a result with 'parts'")
        if value.column:
            sizes.append(value.column.stop)
        tensor = step.temporary(target.name, value.kind, *sizes or [p.ONE])
        rows = (
            e for e in walk(value, *self.sources) if e.op is p.LOAD and e.column and value.column
        )
        sources = (self.op.tensors[root_name(row.args[0])].dtype_source for row in rows)
        if like := next((t for t in sources if t.is_floating and t.always_there), None):
            tensor = step.outputs[-1] = replace(tensor, dtypes=dtypes.WIDE, like=like, wide=True)
        return tensor

    def _place(self, scope: Scope, target: _Target, tensor: Tensor) -> Expr:
        if target.in_order:
            return iteration_number(self.levels) if self.levels else p.ZERO
        is_free = target.adds or target.updates
        if is_free and target.indices:
            indices = [(expression(scope, i, *INTEGERS), i.text) for i in target.indices]
        else:
            loops = {**self._ranks(), **self.step.scope.loops}
            names = {value: name for name, value in loops.items()}
            indices = [(var, names[var]) for var in self._variables(target)]
            if not indices and tensor.shape == (p.ONE,):
                return p.ZERO
        if target.in_part:
            name, at = target.name.text, target.name.location
            place = slices.in_part(self.op, name, indices, at)
            if not is_free:
                slices.require_all_places(self.op, name, place, at)
            return place
        tensor = tensor.while_written(self.step.when)
        if target.updates:
            tensor = self.op.tensors[target.name.text]  # which messages then name
        rank = len(tensor.shape)
        is_row = tensor.element_kind is Kind.FLOAT and len(indices) == rank - 1
        if len(indices) != rank and not is_row:
            hint = f"it has {rank} size(s), and its place has {len(indices)} index(es)"
            raise wrong_shape(tensor, target.name, hint)
        for (var, _), size in zip(indices, tensor.shape, strict=False):
            if not is_free and var.op is p.INDEX and is_dense(var) and not same(var.stop, size):
                hint = f"'{var.name}' runs to {shown(var.stop)}, where the size is {shown(size)}"
                raise wrong_shape(tensor, target.name, hint)
        return access.position(self.op, View(tensor.ref, tensor), indices)

    def values(self, scope: Scope) -> dict[str, Expr]:
        found: dict[str, Expr] = {}
        outer = scope
        for target in self.targets:
            old = target.tensor and target.tensor.overwrites
            scope = outer.assuming(old.present) if old else outer
            value = expression(scope, target.body, *SCALARS)
            value = ar.counted(value) if target.adds else value
            tensor = target.tensor = target.tensor or self._declare_temporary(scope, target, value)
            place = self._place(scope, target, tensor)
            if value.column and value.column is not place.column:
                room = f"rows of width {shown(place.column.stop)}" if place.column else "a number"
                width = shown(value.column.stop)
                text = f"this is a row of width {width}, but its place has {room}"
                raise Mistake(target.body.location, text)
            if not target.adds:
                value = storable(
                    self.op.tensors[target.name.text] if old else tensor, value, target.body
                )
            elif value.kind not in (NUMBERS if tensor.element_kind is Kind.FLOAT else (Kind.INT,)):
                text = f"'{tensor.name}' cannot add {value.kind.value}"
                raise Mistake(target.body.location, text)
            if tensor.element_kind is None or (target.adds and tensor.element_kind is Kind.BOOL):
                raise Mistake(target.body.location, f"'{tensor.name}' cannot hold sums")
            if tensor.element_kind is Kind.FLOAT:
                value = p.convert(value, Kind.REAL if place.column else Kind.FLOAT)
            found |= {f"{tensor.name}[{n}]": operand for n, operand in enumerate(_operands(place))}
            found[value_key(tensor)] = value
        return found

    def stores(self, compute: Function) -> Iterator[Store]:
        """Given the function that has its `values`."""
        for target in self.targets:
            tensor = target.tensor
            assert tensor is not None
            keys = [key for key in compute.cases[0].values if key.startswith(f"{tensor.name}[")]
            operands = [compute.value(key) for key in keys]
            form = IN_PART if target.in_part else p.AT
            place = p.measure(form, *operands) if len(operands) > 1 else operands[0]
            yield Store(tensor, self.levels, place, compute.value(value_key(tensor)), target.adds)


def _size_around(index: Expr) -> Expr | None:
    """A size that the host can compute, and that the index is below wherever it is evaluated."""
    if index.stripped.op is p.INDEX:
        return extent_of(index.stripped)
    pending = [(index, 0)]
    while pending:
        # A loop's range is the last resort, so that `min(i, U - 1)` gives U.
        pending.sort(key=lambda bound: bound[0].op is p.INDEX)
        value, more = pending.pop(0)  # the index is at most `value + more`
        if value.op is p.CONST:
            return p.const(max(value.value + more + 1, 0))
        on_host = all(e.op.python and e.op is not p.INDEX for e in walk(value))
        if on_host and more == -1 and value.low >= 0 and not untested(value):
            return value
        ceilings = value.op.ceilings(value) if value.op.ceilings else ()
        if value.op is p.MAX and p.ZERO in value.args:  # 0 is below any size that has a place
            ceilings = [(arg, 0) for arg in value.args if arg is not p.ZERO]
        pending += ((ceiling, more + gap) for ceiling, gap in ceilings if abs(gap) < 1 << 32)
    return None


def _operands(place: Expr) -> tuple[Expr, ...]:
    return place.args if place.op in (p.AT, IN_PART) else (place,)


def _read(step: StepReader) -> None:
    step.scope = replace(step.scope, has_rows=True)
    is_rectangular = read_loops(step)
    nest = Targets(step, step.levels, is_rectangular, "write", "add", "update")
    compute = step.function(nest.values)
    tensors = [target.tensor for target in nest.targets if target.tensor]
    updated = {tensor.name for tensor in step.op.tensors.values() if tensor.overwrites}
    simple = not any(  # the checks of a `Stores` step can move in front of an update
        e.op is p.REDUCE or e.kind is Kind.REAL or (e.op is p.NAME and e.name in updated)
        for e in walk(*compute.exprs)
    )
    if simple and nest.count is not None and all(target.in_order for target in nest.targets):
        step.writes += tensors
        keys = [value_key(tensor) for tensor in tensors]
        written = compute.with_values(lambda values: {key: values[key] for key in keys})
        return step.add(Elements(), compute=written)

    step.add(Stores((Require(nest.levels, compute.checks), *nest.stores(compute))))
    for tensor in (tensor for tensor in tensors if tensor.overwrites):
        step.op.note_update(tensor)


PATTERNS = {"map": Pattern(_read, ("write", "add", "update"))}
