"""Reads an op's declarations in the terms of an earlier version of it, so that they compare."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from functools import reduce

from .ir import primitives as p
from .ir.algebra import all_same, same
from .ir.expr import Expr, Kind, rewrite, substitute, walk
from .ir.graph import Bind, Op
from .ir.simplify import simplified
from .ir.tensor import Role, Tensor

Sizes = tuple[Expr, ...]  # a list of integers among them stands for any number of dimensions

_ITEM = p.name("item_", Kind.INT)  # stands for whatever variable counts the items of a list


class Signature:
    """What the sizes and conditions of `op` come to, on any call that `base` accepts.

    The sizes that `op` names are replaced by those of `base` that stand in the same places, and
    the arguments that it has added by their defaults.
    """

    def __init__(self, op: Op, base: Signature | None = None) -> None:
        self.op = op
        self._base = base or self
        self._binds = {s.name: s for s in op.program if isinstance(s, Bind)}
        self._meanings: dict[str, Sizes] = {}
        sizes = walk(*(size for result in op.results for size in result.tensor.extents))
        totals = {total.name for total in op.totals}
        for number, total in enumerate(e for e in sizes if e.op is p.NAME and e.name in totals):
            self._meanings[total.name] = (p.name(f"total{number}_", Kind.INT),)
        for arg in sorted(op.args, key=lambda arg: arg.optional):
            own = ((size, (size,)) for size in self._declared(arg.name))
            for size, meaning in [*self._paired(arg.name)] if base else [*own]:
                self._define(size, meaning)

    def _declared(self, name: str) -> Sizes:
        tensor = self.op.tensor(name)
        return (*self._count(name), *(self._dimensions(tensor) if tensor else ()))

    def _count(self, name: str) -> Sizes:
        """The length of a list, or the number of parts, if it has either."""
        if tensor := self.op.tensor(name):
            return (tensor.each.stop,) if tensor.each else ()
        return (self.op.lengths[name],) if name in self.op.lengths else ()

    def _dimensions(self, tensor: Tensor) -> Sizes:
        sizes = tensor.shape if tensor.packed else tensor.extents
        return (*sizes, p.name(f"{tensor.name}_rest_", Kind.INTS)) if tensor.trailing else sizes

    def _paired(self, name: str) -> Iterator[tuple[Expr, Sizes]]:
        """Each size that an argument declares, with what the base has in its place."""
        for ours, theirs in zip(self._count(name), self._base.count(name), strict=False):
            yield ours, (theirs,)
        if (tensor := self.op.tensor(name)) and (model := self._base.op.tensor(name)):
            yield from _aligned(self._dimensions(tensor), self._seen_as(tensor, model))

    def _seen_as(self, tensor: Tensor, model: Tensor) -> Sizes:
        sizes = self._base.shape(model)
        if not tensor.flat:
            return sizes
        known = all(size.kind is Kind.INT for size in sizes)
        return (reduce(p.mul, sizes) if known else p.measure(p.NUMEL, model.whole),)

    def _define(self, size: Expr, meaning: Sizes) -> None:
        size = size.plain
        if size.op is p.ADD and size.args[1].op is p.CONST:  # as in `B + 1`
            whole, more = meaning[0].plain, size.args[1]
            is_shifted = whole.op is p.ADD and whole.args[1] is more
            size, meaning = size.args[0], (whole.args[0] if is_shifted else p.sub(whole, more),)
        name = size.args[0] if size.op is p.ENTRY else size
        if name.op is p.NAME and self._is_free(name.name):
            own = self._base is self
            self._meanings.setdefault(name.name, (name,) if own else meaning)

    def _is_free(self, name: str) -> bool:
        return self._binds[name].free if name in self._binds else name.endswith("_rest_")

    def term(self, expr: Expr) -> Expr:
        return simplified(rewrite(expr.plain, self._rule))

    def _rule(self, expr: Expr) -> Expr:
        if expr.op is p.INDEX:
            return _ITEM
        if expr.op is p.NAME and expr.kind is not Kind.INTS:
            return self._value(expr)
        if not expr.args or (subject := expr.args[0]).op is not p.NAME:
            return expr
        if expr.op is p.GIVEN:
            return self._given(expr, subject.name)
        if subject.kind is not Kind.INTS:
            return expr
        bind, meaning = self._binds.get(subject.name), self._meanings.get(subject.name)
        if meaning and len(meaning) == 1 and meaning[0].kind is Kind.INTS:
            return expr.with_args((meaning[0], *expr.args[1:]))
        if expr.op is p.ENTRY and bind:
            entry = meaning[0] if meaning else self.term(bind.value)
            return substitute(entry, {_ITEM.name: expr.args[1]})
        return expr

    def _value(self, name: Expr) -> Expr:
        if name.name in self._meanings:
            return self._meanings[name.name][0]
        if name.name in self._binds:
            return self.term(self._binds[name.name].value)
        default = next((arg.default for arg in self.op.args if arg.name == name.name), None)
        if default in (None, "None") or any(a.name == name.name for a in self._base.op.args):
            return name
        return p.const(ast.literal_eval(default or ""))

    def _given(self, test: Expr, name: str) -> Expr:
        before = next((arg for arg in self._base.op.args if arg.name == name), None)
        if before is None:
            return p.FALSE if any(arg.name == name for arg in self.op.args) else test
        return test if before.optional or before.type.endswith("[]") else p.TRUE

    def count(self, name: str) -> Sizes:
        return tuple(map(self.term, self._count(name)))

    def shape(self, tensor: Tensor) -> Sizes:
        """Of the tensor, or of one of its items or parts."""
        sizes = self._dimensions(tensor)
        if tensor.trailing and tensor.like and tensor.like.trailing:
            sizes = (*sizes[:-1], self._dimensions(tensor.rows_source)[-1])
        spread = (self._meanings.get(s.plain.name) if s.kind is Kind.INTS else None for s in sizes)
        return tuple(
            part
            for size, known in zip(sizes, spread, strict=True)
            for part in ((self.term(size),) if known is None else known)
        )

    def takes_shape(self, tensor: Tensor, model: Tensor) -> bool:
        """Whether an argument can have every shape that the base's can."""
        if model.flat and not tensor.flat:
            return False
        if tensor.stored and not same(self._unviewed(tensor), self._base._unviewed(model)):
            return False
        return all_same(self.shape(tensor), self._seen_as(tensor, model))

    def _unviewed(self, tensor: Tensor) -> Expr:
        """The elements that a `view` lacks, which must be none."""
        return self.term(p.sub(reduce(p.mul, tensor.stored or tensor.shape), tensor.numel))

    def side_by_side(self, tensor: Tensor) -> Sizes:
        return (self.term(tensor.layout.side_by_side),) if tensor.layout else ()

    def dtype(self, tensor: Tensor) -> str:
        source = tensor.dtype_source.item_of or tensor.dtype_source
        if source.role is Role.ARGUMENT:
            source = (self._base.op.tensor(source.name) or source).dtype_source
        return f"that of {source.name}" if source.dtypes[1:] else source.dtypes[0].name


def _aligned(declared: Sizes, actual: Sizes) -> Iterator[tuple[Expr, Sizes]]:
    """The last list among `declared` takes the dimensions that the others leave over."""
    lists = [place for place, size in enumerate(declared) if size.kind is Kind.INTS]
    spare, at = len(actual) - len(declared), 0
    for place, size in enumerate(declared):
        count = max(1 + spare, 0) if [place] == lists[-1:] else 1
        taken, at = actual[at : at + count], at + count
        if size.kind is Kind.INTS or (taken and taken[0].kind is Kind.INT):
            yield size, taken
