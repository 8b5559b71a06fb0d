"""Checks an op's results. Each is allocated just before the step that writes it."""

from __future__ import annotations

from dataclasses import replace

from .. import expr as ex
from ..diagnostics import Mistake
from ..expr import Expr, Kind
from ..model import Allocate, Result, Tensor
from ..nodes import Node
from . import access, declarations, fields
from . import arithmetic as ar
from .access import View
from .declarations import extent
from .expressions import condition, expression
from .fields import Fields
from .scope import Scope

KEYS = ("doc", "like", "dtype", "shape", "when", "each", "parts", "side_by_side", "size")
MAX_RESULTS = 64  # kMaxResults in binding/call.cpp


class Results:
    def __init__(self, scope: Scope, node: Node) -> None:
        self.scope = scope
        self.op = scope.op
        self.entries: dict[str, Fields] = {}
        self.written: dict[str, Result] = {}
        self.conditions: dict[str, Expr] = {}
        if not 1 <= len(fields.entries(node)) <= MAX_RESULTS:
            raise Mistake(node.location, f"an op must have 1 to {MAX_RESULTS} results")
        for key, value in fields.entries(node):
            with self.op.report.attempt():
                name = self.op.declare(key)
                self.op.broken.add(name)
                self.entries[name] = Fields(value, KEYS, self.op.report)
                self.op.broken.remove(name)

    def allocate(self, name: str) -> Tensor:
        entry, scope, op = self.entries[name], self.scope, self.op
        if "parts" in entry:
            entry.refuse(["each"], "does not go with 'parts'")
        else:
            entry.refuse(["side_by_side", "size"], "needs 'parts'")
        loop = entry.get("each") or entry.get("parts")
        each = None if loop is None else declarations.read_loop(scope, loop)
        when, like = op.passed(condition(scope, entry.get("when"))), None
        if "like" in entry:
            entry.refuse(["dtype"], "does not go with 'like'")
            like = self._like(scope.inside(each), entry, "parts" in entry)
            when = ex.both(when, access.presence(like.tensor))
            choices = like.tensor.dtypes
        else:
            choices = declarations.read_dtypes(entry["dtype"], op.dtype_sets)
            if len(choices) > 1:
                raise Mistake(entry["dtype"].location, "a result has one dtype, or is 'like' one")
        if like is not None and "shape" not in entry:
            shape, trailing, spread = like.shape, like.tensor.trailing, like.tensor.spread
        else:
            dims, trailing = declarations.dimensions(entry["shape"])
            shape, spread = declarations.read_shape(scope.assuming(when), dims, each, when)
            if trailing and not (like and like.tensor.trailing):
                raise Mistake(entry["shape"].location, "'...' needs 'like' a tensor that has one")
        if each and when is not ex.TRUE:
            raise Mistake(entry.location, "a result with 'each' or 'parts' cannot be absent")
        tensor = Tensor(name, choices, shape, trailing, False, each, "parts" in entry)
        tensor = replace(
            tensor,
            optional=when is not ex.TRUE,
            like=like.tensor if like else None,
            unit=declarations.unit_of(shape, trailing),
            spread=spread,
        )
        if tensor.packed:
            size, split = declarations.lay_out_parts(scope, tensor, entry)
            if "size" in entry:
                stated = extent(scope, entry["size"])
                words = (f"{entry.text('size')} is ", stated, f", but the parts of {name} have ")
                op.passed(ar.check(ar.compare("eq", stated, size), *words, size))
                size = stated
            op.program += [Allocate(tensor, (size,)), split]
        else:
            op.program.append(Allocate(tensor, tensor.extents, when))
        self.conditions[name] = when
        self.written[name] = Result(tensor, entry.text("doc"), declarations.summary(entry, tensor))
        return tensor

    def _like(self, scope: Scope, entry: Fields, packed: bool) -> View:
        everything = replace(scope, given=frozenset(self.op.optional))
        value = expression(everything, entry["like"], Kind.TENSOR, Kind.TENSORS)
        view = View.of(self.op, value)
        if view.tensor.is_list:
            own = next(iter(scope.loops.values()), None)
            if packed or view.index is None or view.index is not own:
                hint = "a result with 'each: g in G' can be 'like: tensors[g]'"
                raise Mistake(entry["like"].location, "expected one tensor, not a list", hint)
        elif view.tensor.packed and "shape" not in entry:
            raise Mistake(entry.location, "the key 'shape' is missing")
        return view

    def finish(self, steps_are_sound: bool) -> tuple[Result, ...]:
        for name in self.entries:
            if name not in self.written and steps_are_sound:
                at = self.op.declared[name]
                self.op.report.add(Mistake(at, f"no step writes the result '{name}'"))
        return tuple(self.written[name] for name in self.entries if name in self.written)
