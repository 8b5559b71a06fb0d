"""One point of a tiled kernel on either device, where the op's own expressions become code.

That is ordinary code on numbers, which reads what the tile holds as tables. `Lowering` writes it.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TypeVar

from ..ir import primitives as p
from ..ir.analysis import root_name
from ..ir.expr import Expr, Kind, Primitive, node, rewriter, substitute, walk
from ..ir.graph import Op
from ..ir.intervals import Bounds
from ..ir.sinks import Products
from ..ir.speculation import speculable
from ..ir.step import Step
from ..ir.tensor import Tensor
from ..ir.traverse import exprs_in
from ..products import values as v
from ..products.plan import Plan, plan_of
from . import tree
from .lower import Lowering, Out
from .scope import Scope
from .statements import ELEMENT, Define, If, Intrinsic, intrinsic, local

TILE, BLOCK = intrinsic("tile"), intrinsic("block")

Own = TypeVar("Own", bound="TileCode")


def plan_for(step: Step) -> Plan:
    assert isinstance(step.sink, Products)
    return plan_of(step.sink)


def root_of(op: Op, step: Step) -> Expr:
    """A tree with all that the kernel may read: also the sizes, by which it tests indices."""
    assert isinstance(step.sink, Products)
    parts = []
    for store in step.sink.stores:
        own = tree.block(
            store.when, store.condition, tree.store(store.target.ref, store.place, store.value)
        )
        for var in reversed([*store.levels, *filter(None, [store.place.column])]):
            own = tree.each(var, own)
        parts.append(own)
    names = (e for e in walk(*parts) if e.op is p.NAME and e.kind is Kind.TENSOR)
    sizes = (size for name in names for size in op.tensors[name.name].shape)
    return tree.block(*parts, *sizes, *exprs_in(tuple(plan_for(step).when.values())))


def member(owner: Expr, name: str, *args: Expr, kind: Kind = Kind.OPAQUE) -> Expr:
    """`owner.name(args)`."""
    listed = ", ".join(f"{{{at}}}" for at in range(1, len(args) + 1))
    return intrinsic(f"{{0:9}}.{name}({listed})", owner, *args, kind=kind)


def braced(*values: Expr) -> Expr:
    listed = ", ".join(f"{{{at}}}" for at in range(len(values)))
    return intrinsic(f"{{{{{listed}}}}}", *values)


def number_at(table: Expr, index: Expr) -> Expr:
    return node(ELEMENT, Kind.REAL, table, index)


def within(var: Expr, ends: Bounds) -> Bounds:
    """The ends of an interval, with the range that the variable is known to have."""

    def known(end: Expr) -> Expr:
        tests = p.test(p.GE, end, p.const(var.low)), p.test(p.LE, end, p.const(var.high))
        return p.assume(end, p.both(*tests))

    return known(ends[0]), known(ends[1])


@dataclass
class TileCode(ABC):
    """One point of the kernel. `variables` has what stands for the plan's, and `handles` what
    stands for the nodes that have been made."""

    lowering: Lowering
    tensors: Mapping[str, Tensor]
    variables: dict[str, Expr] = field(default_factory=dict)
    handles: dict[v.Node, Expr] = field(default_factory=dict)
    scope: Scope = field(default_factory=Scope)
    out: Out = field(default_factory=Out)

    def inner(self: Own) -> Own:
        """For a nested block."""
        variables, handles, scope = dict(self.variables), dict(self.handles), self.scope.inner()
        return replace(self, variables=variables, handles=handles, scope=scope, out=Out())

    def name(self, stem: str, kind: Kind = Kind.OPAQUE) -> Expr:
        return local(self.lowering.names.fresh(stem), kind)

    def define(self, stem: str, value: Expr) -> Expr:
        self.out.append(Define(name := self.name(stem, value.kind), value))
        return name

    # Expressions of the plan

    def here(self, expr: Expr, is_safe: bool = False) -> Expr:
        """In terms of what this point has. Unless it `is_safe` here, it is made so."""

        def rule(e: Expr) -> Expr:
            if e.op is v.HELD:
                return self._read(e)
            return self.lowering.labels.taken_from(e) if e.op is p.LET else tree.cheaper(e)

        safe = expr if is_safe else speculable(expr, self.tensors)
        return substitute(rewriter(rule)(safe), self.variables)

    @abstractmethod
    def _read(self, value: Expr) -> Expr:
        """What gives the `held` value of a node."""

    def value(self, expr: Expr, is_safe: bool = False) -> Expr:
        """What can be evaluated after the statements so far."""
        own = self.here(expr, is_safe)
        return self.lowering.prepared(own, self.scope.counting(own), self.out)

    def counter(self, name: str) -> Expr:
        """Of a loop that has been entered."""
        return self.scope.placed[self.variables[name]]

    def width(self, var: Expr | None) -> Expr:
        return self.value(var.stop) if var else p.ONE

    # Blocks of statements

    @contextmanager
    def when(self: Own, test: Expr) -> Iterator[Own]:
        inner = self.inner()
        yield inner
        self.out += inner.out if test is p.TRUE else [If(self.value(test), tuple(inner.out))]

    @contextmanager
    def calling(self: Own, function: Expr, *args: Expr, **parameters: str) -> Iterator[Own]:
        """For the body of a lambda, whose parameters are given with their types."""
        inner = self.inner()
        yield inner
        own = tuple((kind, intrinsic(name)) for name, kind in parameters.items())
        self.out.append(Intrinsic(function, args, own, tuple(inner.out)))

    def enter(self, name: str) -> Expr:
        """Gives the variable a value, which the caller passes as the counter that this returns."""
        self.scope = self.lowering.entering(self.variables[name], self.scope)
        return self.counter(name)

    def strided(self, value: Expr, row: Expr, column: Expr | None) -> Expr | None:
        """The value's load, if it is one whose place follows the two variables by fixed strides."""
        load = value.args[0] if value.op is p.CONVERT else value
        if load.op is not p.LOAD or self.tensors[root_name(load)].element_kind is not Kind.FLOAT:
            return None
        axes = {row.name, *([column.name] if column else [])}
        last = p.indices_of(load.args[1])[-1].stripped
        if not _is_linear(load.args[1], axes) or len(last.reads & axes) > 1:
            return None
        return None if any(v.nodes_in(load)) else load


def _is_linear(index: Expr, axes: set[str]) -> bool:
    index = index.stripped
    if index.reads.isdisjoint(axes) or index.op.variable:
        return True
    varying = [arg for arg in index.args if not arg.reads.isdisjoint(axes)]
    if index.op is p.AT:
        return all(size.reads.isdisjoint(axes) for size in p.later_sizes(index)) and all(
            _is_linear(arg, axes) for arg in varying
        )
    is_sum = index.op in (p.ADD, p.SUB, p.POSITION) or (index.op is p.MUL and not varying[1:])
    return is_sum and all(_is_linear(arg, axes) for arg in varying)


def position_at(index: Expr, values: Mapping[str, Expr]) -> Expr:
    """For values of the axes that no iteration need have, so its arithmetic wraps."""
    if index.reads.isdisjoint(values) and index.op is not p.AT:
        return index
    index = index.stripped
    if index.op.variable:
        return values[index.name]
    first, *rest = (position_at(arg, values) for arg in index.args)
    if index.op is not p.AT:
        return wrapping_by(p.SUB if index.op is p.POSITION else index.op, first, *rest)
    for size, at in zip(rest[::2], rest[1::2], strict=True):
        first = wrapping_by(p.ADD, wrapping_by(p.MUL, first, size), at)
    return first


def wrapping_by(op: Primitive, a: Expr, b: Expr) -> Expr:
    if op is p.MUL and {a, b} & {p.ZERO, p.ONE}:
        return p.ZERO if p.ZERO in (a, b) else b if a is p.ONE else a
    if op is not p.MUL and b is p.ZERO:
        return a
    return b if op is p.ADD and a is p.ZERO else node(p.WRAPPING, Kind.INT, a, b, value=op)


def stride_of(index: Expr, axis: str) -> Expr:
    """By how much a place that is linear in the axis grows with it."""
    if axis not in index.reads:
        return p.ZERO
    index = index.stripped
    if index.op.variable:
        return p.ONE
    first, *rest = index.args
    if index.op is p.MUL:
        varying, factor = index.args if axis in first.reads else index.args[::-1]
        return wrapping_by(p.MUL, stride_of(varying, axis), factor)
    stride = stride_of(first, axis)
    if index.op is not p.AT:
        return wrapping_by(p.ADD if index.op is p.ADD else p.SUB, stride, stride_of(rest[0], axis))
    for size, at in zip(rest[::2], rest[1::2], strict=True):
        stride = wrapping_by(p.ADD, wrapping_by(p.MUL, stride, size), stride_of(at, axis))
    return stride
