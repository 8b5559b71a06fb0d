"""Reads what a step passes to another op, and finds what that op's sizes are in this one."""

from __future__ import annotations

import ast

from .. import dtypes
from ..diagnostics import Location, Mistake
from ..ir import arithmetic as ar
from ..ir import expr as ex
from ..ir import primitives as p
from ..ir.algebra import all_same, same
from ..ir.analysis import root_name
from ..ir.expr import Expr, Kind, walk
from ..ir.graph import Argument, Bind, Op
from ..ir.inlining import Binding, spread_out
from ..ir.printer import shown
from ..ir.tensor import Tensor
from ..ir.traverse import exprs_in
from ..nodes import Scalar
from .expressions import expression, integer
from .reader import Source
from .scope import Scope


def shape_text(sizes: tuple[Expr, ...], trailing: bool = False) -> str:
    words = [f"{shown(size)}..." if size.kind is Kind.INTS else shown(size) for size in sizes]
    return f"[{', '.join([*words, '...'] if trailing else words)}]"


def same_dtype(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors have one dtype in every call."""
    x, y = a.dtype_source, b.dtype_source
    if x.wide and y.wide and x.like and y.like:
        return same_dtype(x.like, y.like)
    return (x.item_of or x) is (y.item_of or y) or (len(x.dtypes) == 1 and x.dtypes == y.dtypes)


def same_rows(a: Tensor, b: Tensor) -> bool:
    return a.trailing == b.trailing and (not a.trailing or a.rows_source is b.rows_source)


class Fitting(Binding):
    """Fills a `Binding` from the text of a call, and refuses what does not fit the callee."""

    def __init__(self, scope: Scope, callee: Op, call: Scalar) -> None:
        super().__init__(scope.op, callee)
        self.scope, self.op, self.call = scope, scope.op, call
        self.stated: dict[str, tuple[Expr, ...]] = {}  # the sizes that a tensor's type speaks of
        self.locations: dict[str, Location] = {}
        self._open = {s.name for s in callee.program if isinstance(s, Bind) and s.free}

    def leave_out(self, param: Argument, passes_on: bool) -> None:
        if passes_on and (param.name in self.op.declared or param.name in self.scope.macros):
            self.read(param, Scalar(param.name, self.call.location))
        elif param.default is None:
            text = f"'{self.callee.name}' needs the argument '{param.name}'"
            raise Mistake(self.call.location, text)
        elif param.default == "None":
            self.absent.add(param.name)
        else:
            self.values[param.name] = p.const(ast.literal_eval(param.default))

    def read(self, param: Argument, text: Scalar) -> None:
        name, source, op = param.name, Source(text), self.op
        self.locations[name] = text.location
        if param.optional and text.text == "None":
            self.absent.add(name)
        elif param.kind is Kind.INTS and isinstance(source.tree, ast.List):
            items = (integer(self.scope, source.part(item)) for item in source.tree.elts)
            self.list_of(name, tuple(map(op.passed, items)))
        elif param.optional and text.text in op.optional:
            self.optional.add(name)
            self.values[name] = expression(self.scope.anywhere(), text, param.kind).stripped
        elif param.kind is Kind.INT:
            self.values[name] = op.passed(integer(self.scope, text))
        elif param.kind is Kind.FLOAT:
            number = expression(self.scope, text, *ex.NUMBERS)
            self.values[name] = op.passed(p.convert(number, Kind.FLOAT))
        elif isinstance(source.tree, ast.List):
            hint = "pass an argument of the type Tensor[]" if param.kind is Kind.TENSORS else ""
            raise Mistake(text.location, f"expected {param.kind.value} with a name", hint)
        else:
            self.values[name] = op.passed(expression(self.scope, text, param.kind))
        if name in self.values and param.kind in (Kind.TENSOR, Kind.TENSORS):
            value = self.values[name].stripped
            if value.op is not p.NAME or op.tensors[value.name].has_parts:
                raise Mistake(text.location, "expected a whole tensor, without 'parts'")
            self.tensors[name] = op.tensors[value.name]

    def misfit(self, name: str, has: str, wanted: str, hint: str = "") -> Mistake:
        text = f"'{self.tensors[name].name}' {has}, but '{name}' of '{self.callee.name}' {wanted}"
        return Mistake(self.locations[name], text, hint)

    def wrong_shape(self, name: str, wanted: tuple[Expr, ...]) -> Mistake:
        own, trailing = self.tensors[name], self.callee.tensors[name].trailing
        has = f"has the shape {shape_text(own.extents, own.trailing)}"
        return self.misfit(name, has, f"needs {shape_text(wanted, trailing)}")

    def match_types(self) -> None:
        """Finds the sizes that the callee takes from its tensors. A bare name counts first."""
        for name in self.tensors:
            self._match_dtype(name)
            self._match_rank(name)
        names = sorted(self.tensors, key=lambda name: self.callee.tensors[name].optional)
        for shifted in (False, True):
            for name in names:
                param = self.callee.tensors[name]
                for wanted, size in zip(param.extents, self.stated[name], strict=True):
                    self._name_size(name, wanted.stripped, size, shifted)
        for name in names:
            self._name_common_sizes(name)
            self._match_rows(name)

    def _match_dtype(self, name: str) -> None:
        param, own = self.callee.tensors[name], self.tensors[name]
        if others := tuple(dtype for dtype in own.dtypes if dtype not in param.dtypes):
            has = f"may have the dtype {others[0].name}"
            raise self.misfit(name, has, f"must be {dtypes.listing(param.dtypes)}")
        if param.like and not same_dtype(own, model := self.tensors[param.like.name]):
            has = f"may differ in dtype from '{model.name}'"
            raise self.misfit(name, has, "must not", f"declare it 'like: {model.name}'")

    def _match_rank(self, name: str) -> None:
        param, own = self.callee.tensors[name], self.tensors[name]
        sizes, count = own.extents, len(param.extents)
        if param.flat and len(sizes) > 1 and not self._is_moved(name):
            sizes = (own.numel,)
        if param.spread and not own.spread:
            place, listed = param.spread
            known = self.entries.get(listed.name)
            taken = len(sizes) - count + 1 if known is None else len(known)
            if taken < 0 or (known is None and listed.name not in self._open):
                raise self.wrong_shape(name, param.extents)
            found = sizes[place : place + taken]
            if known is None:
                self.list_of(listed.name, found)
            elif not all_same(known, found):
                raise self.wrong_shape(name, spread_out(param.extents, place, known))
            sizes = (*sizes[:place], self.values[listed.name], *sizes[place + taken :])
        self.stated[name], self.further[name] = sizes[:count], sizes[count:]
        kinds = [size.kind for size in param.extents] + [Kind.INT for _ in self.further[name]]
        is_longer = own.trailing or len(sizes) > count
        if [size.kind for size in sizes] != kinds or (is_longer and not param.trailing):
            raise self.wrong_shape(name, param.extents)
        if bool(param.stored) != bool(own.stored) and (own.stored or self._is_computed_on(name)):
            has, wanted = (f"has {'a' if t.stored else 'no'} 'view'" for t in (own, param))
            raise self.misfit(name, has, wanted, "give both the same")
        if len(param.shape) + len(sizes[count:]) != len(own.shape) and self._is_computed_on(name):
            raise self.wrong_shape(name, param.shape)

    def _is_moved(self, name: str) -> bool:
        return any(m.source.name == name for step in self.callee.steps for m in step.sink.moves)

    def _is_computed_on(self, name: str) -> bool:
        """A gradient is laid out as such a tensor is read, so both ops must index it alike."""
        loads = (e for e in walk(*exprs_in(self.callee.steps)) if e.op is p.LOAD)
        return any(e.kind in ex.FLOATS and root_name(e) == name for e in loads)

    def _is_open(self, size: Expr) -> bool:
        """Whether it is a size that the callee takes from its arguments, and has no value yet."""
        return size.op is p.NAME and size.name in self._open and size.name not in self.values

    def _name_size(self, name: str, wanted: Expr, size: Expr, shifted: bool) -> None:
        own = self.tensors[name]
        if own.each:
            entry = size.stripped
            per_item = wanted.op is entry.op is p.ENTRY and same(entry.args[1], own.each)
            if per_item and self._is_open(listed := wanted.args[0].stripped):
                self.values[listed.name] = entry.args[0].stripped
        elif self._is_open(wanted):
            self.values[wanted.name] = size
        elif shifted and wanted.op is p.ADD and self._is_open(named := wanted.args[0].stripped):
            if (more := wanted.args[1]).op is not p.CONST:
                return
            words = (f"{own.name} has ", size, f" {own.unit}, but must have at least {more.value}")
            exact = size.stripped.op is p.ADD and size.stripped.args[1] is more
            less = ar.non_negative(size.stripped.args[0] if exact else p.sub(size, more), *words)
            less = less.args[0] if less.args[0].low >= 0 else less
            less = self.op.passed(less, when=own.present)
            self.values[named.name] = less if exact else p.choice(own.present, less, p.ZERO)

    def _name_common_sizes(self, name: str) -> None:
        """Binds the sizes that all items of a list share, unless another tensor has bound them."""
        if (each := self.tensors[name].each) is None:
            return
        for wanted, size in zip(self.callee.tensors[name].extents, self.stated[name], strict=True):
            theirs, ours = wanted.stripped, size.stripped
            if theirs.op is ours.op is p.ADD and theirs.args[1] is ours.args[1]:
                wanted, size = theirs.args[0], ours.args[0]
            if self._is_open(wanted.stripped) and each.name not in size.names and size.low >= 0:
                self.values[wanted.stripped.name] = size

    def _match_rows(self, name: str) -> None:
        param, own = self.callee.tensors[name], self.tensors[name]
        if param.trailing and param.like and param.like.trailing:
            model = self.tensors[param.like.name]
            further = self.further[name], self.further[param.like.name]
            if not (all_same(*further) and same_rows(own, model)):
                has = f"may differ from '{model.name}' in the shape of its rows"
                raise self.misfit(name, has, "must not")
