"""Checks an op's results. Each gets its type just before the step that writes it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ..diagnostics import Mistake, suggestion
from ..ir import arithmetic as ar
from ..ir import expr as ex
from ..ir import primitives as p
from ..ir.access import View
from ..ir.expr import Expr, Kind
from ..ir.graph import Argument, Bind, CheckDType, Result
from ..ir.simplify import simplified
from ..ir.tensor import Role, Tensor
from ..nodes import Node
from . import declarations, fields, slices
from .declarations import extent
from .expressions import condition, view_of
from .fields import Fields
from .scope import Scope

KEYS = (
    *("doc", "like", "dtype", "shape", "view", "when", "each", "parts", "side_by_side", "size"),
    "hands_back",
)
MAX_RESULTS = 64


class Results:
    def __init__(self, scope: Scope, node: Node | None) -> None:
        self.scope = scope
        self.op = scope.op
        self.entries: dict[str, Fields] = {}
        self.written: dict[str, Result] = {}
        if node is not None and not 1 <= len(fields.entries(node)) <= MAX_RESULTS:
            raise Mistake(node.location, f"an op must have 1 to {MAX_RESULTS} results")
        for key, value in fields.entries(node):
            with self.op.report.attempt():
                name = self.op.declare(key)
                self.op.broken.add(name)
                self.entries[name] = Fields(value, KEYS, self.op.report)
                self.op.broken.remove(name)

    def declare(self, name: str) -> Tensor:
        entry, scope, op = self.entries[name], self.scope, self.op
        if "parts" in entry:
            entry.refuse(["each"], "does not go with 'parts'")
        else:
            entry.refuse(["side_by_side", "size"], "needs 'parts'")
        loop = entry.get("each") or entry.get("parts")
        each = None if loop is None else declarations.read_loop(scope, loop)
        when, like = op.passed(simplified(condition(scope, entry.get("when")))), None
        if "like" in entry:
            entry.refuse(["dtype"], "does not go with 'like'")
            like = self._like(scope.inside(each), entry, each if "each" in entry else None)
            when = p.both(when, like.tensor.present)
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
        if each and when is not p.TRUE:
            raise Mistake(entry.location, "a result with 'each' or 'parts' cannot be absent")
        tensor = Tensor(name, choices, shape, Role.RESULT, when, trailing, each=each, spread=spread)
        unit = declarations.unit_of(shape, trailing)
        tensor = replace(tensor, like=like.tensor if like else None, unit=unit)
        if like is not None and "shape" not in entry and like.tensor.stored:
            entry.refuse(["view"], "needs 'shape'")
            tensor = replace(tensor, stored=like.tensor.stored)
        tensor = declarations.viewed(scope.assuming(when), tensor, entry)
        if "parts" in entry:
            layout = declarations.lay_out_parts(scope, tensor, entry)
            if "size" in entry:
                stated = extent(scope, entry["size"])
                words = (f"{entry.text('size')} is ", stated, f", but the parts of {name} have ")
                op.passed(ar.check(ar.compare(p.EQ, stated, layout.size), *words, layout.size))
                layout = replace(layout, size=stated)
            tensor = replace(tensor, layout=layout)
            tensor = tensor if op.moves_parts else slices.joined(op, tensor)
        self.written[name] = Result(tensor, entry.text("doc"), declarations.summary(entry, tensor))
        return tensor

    def _like(self, scope: Scope, entry: Fields, own_item: Expr | None) -> View:
        view = view_of(scope.anywhere(), entry["like"], or_list=True)
        if view.tensor.is_list and view.index is not None and view.index.stripped is own_item:
            return view
        is_first = view.index is not None and view.index.stripped is p.ZERO
        if view.tensor.is_list and is_first and not view.tensor.optional:
            return View.generic(self._first_item(view.tensor, stands_for_all=False))
        if view.tensor.is_list and (view.index is not None or view.tensor.optional):
            hint = "write 'like: tensors[g]' with 'each: g in G', or name a required list"
            hint += " or its [0]"
            raise Mistake(entry["like"].location, "expected one tensor, or a whole list", hint)
        if (view.tensor.each or view.tensor.name in self.op.parts) and "shape" not in entry:
            raise Mistake(entry.location, "the key 'shape' is missing")
        return View.generic(self._first_item(view.tensor, True)) if view.tensor.is_list else view

    def _first_item(self, items: Tensor, stands_for_all: bool) -> Tensor:
        """If it `stands_for_all`, the other items are checked to have its dtype and its rows."""
        op, name = self.op, f"{items.name}_{'first' if stands_for_all else 'item0'}_"
        if name not in op.tensors:
            assert items.each is not None
            start = ar.as_index(p.ZERO, items.each.stop, f"{items.name} is empty, so has no dtype")
            op.program.append(Bind(name, op.passed(ex.node(p.ITEM, Kind.TENSOR, items.ref, start))))
            shape = items.shape_of_item(op.passed(start))
            first = replace(items, name=name, shape=shape, each=None, like=None, item_of=items)
            first = op.tensors[name] = replace(first, stands_for_all=stands_for_all)
            if stands_for_all:
                op.program.append(CheckDType(replace(items, like=first)))
            if stands_for_all and items.trailing:
                declarations.require_same_rows(self.scope, View.generic(items), first)
        return op.tensors[name]

    def finish(self, args: Sequence[Argument], steps_are_sound: bool) -> tuple[Result, ...]:
        for name in self.entries:
            if name not in self.written and steps_are_sound:
                at = self.op.declared[name]
                self.op.report.add(Mistake(at, f"no step writes the result '{name}'"))
        written = [self.written[name] for name in self.entries if name in self.written]
        return tuple(self._handing_back(result, args) for result in written)

    def _handing_back(self, result: Result, args: Sequence[Argument]) -> Result:
        entry = self.entries[result.name]
        if "hands_back" not in entry:
            return result
        name, choices = entry.text("hands_back"), [a.name for a in args if a.type == result.type]
        if len(self.entries) == 1:
            self.op.report.add(Mistake(entry["hands_back"].location, "the op has no other result"))
        elif name not in choices:
            text, hint = f"expected an argument of type {result.type}", suggestion(name, choices)
            self.op.report.add(Mistake(entry["hands_back"].location, text, hint))
        return replace(result, hands_back=name)
