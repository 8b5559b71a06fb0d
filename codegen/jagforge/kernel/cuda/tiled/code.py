"""The op's own expressions in a tiled kernel, as code on single numbers for one thread."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache

from ....ir import primitives as p
from ....ir.analysis import is_on_host, root_name
from ....ir.expr import SCALARS, Expr, Kind, node, rewriter, walk
from ....ir.tensor import Tensor
from ....products import values as v
from ....products.terms import ZERO
from ... import tree
from ...placement import is_trivial
from ...statements import INTRINSIC, Intrinsic, Return, intrinsic, local
from ...tile_code import TILE, TileCode, member, number_at, position_at, stride_of
from ..reciprocals import with_reciprocals_along

LIVE, COLUMNS = intrinsic("live"), intrinsic("columns")


@dataclass(frozen=True)
class Need:
    """Some memory of a block: see cuda/products/layout.cuh. The host evaluates its width."""

    use: str
    phase: int
    width: Expr


@dataclass
class Room:
    """What all code of one launch has in common."""

    host_names: frozenset[str]
    typed: frozenset[str]  # the tensors that have the format's dtype, if that has tensor cores
    prepared: dict[Expr, Expr] = field(default_factory=dict)  # by the host, each with its name
    needs: list[Need] = field(default_factory=list)
    phases: int = 0

    def slot(self, use: str, width: Expr = p.ONE, phase: int = 0) -> Expr:
        self.needs.append(Need(use, phase, width))
        return p.const(len(self.needs) - 1)

    def next_phase(self) -> int:
        self.phases += 1
        return self.phases


def _without_columns(expr: Expr) -> Expr:
    return node(p.INDEX, expr.kind, *expr.args, value=expr.value) if expr.op is p.COLUMN else expr


def _can_be_prepared(expr: Expr) -> bool:
    is_plain = expr.kind in SCALARS and not (expr.inexact or expr.has_loop) and is_on_host(expr)
    return is_plain and not any(part.op is INTRINSIC for part in walk(expr))


def flag(value: bool) -> str:
    return str(value).lower()


@dataclass
class Code(TileCode):
    room: Room = field(kw_only=True)

    def here(self, expr: Expr, is_safe: bool = False) -> Expr:
        own = super().here(rewriter(_without_columns)(self._inlined(expr)), is_safe)
        return rewriter(self._typed)(self._with_host_values(own))

    def _inlined(self, expr: Expr) -> Expr:
        """Only floats of rows are kept for each pair. The rest is computed where it is read."""

        def rule(e: Expr) -> Expr:
            is_other = e.op is v.HELD and isinstance(e.value, v.Scalars) and e.kind is not Kind.REAL
            return self._inlined(e.value.value) if is_other else e

        return rewriter(rule)(expr)

    def _read(self, value: Expr) -> Expr:
        own, indices, handle = value.value, value.args, self.handles[value.value]
        if isinstance(own, v.Keys):
            return p.test(p.NE, number_at(handle, indices[0]), ZERO)
        if isinstance(own, v.Numbers | v.KeyNumbers | v.Reduced):
            return number_at(handle, indices[0])
        return intrinsic("real({0:9}.at({1}, {2}))", handle, *indices[:2], kind=Kind.REAL)

    def _with_host_values(self, root: Expr) -> Expr:
        """What the host can compute takes no register, and no division in each tile."""
        room = self.room

        @cache
        def visit(expr: Expr) -> Expr:
            if expr.op.variable or is_trivial(expr) or expr.op is p.GIVEN:
                return expr
            if expr.reads and expr.reads <= room.host_names and _can_be_prepared(expr):
                if expr not in room.prepared:
                    name = self.lowering.names.fresh(self.lowering.labels.description(expr))
                    span = (expr.low, expr.high) if expr.kind is Kind.INT else None
                    room.prepared[expr] = local(name, expr.kind, span=span)
                return room.prepared[expr]
            operands = set(expr.operands) - {end for var in expr.bound for end in var.args}
            return expr.with_args(visit(arg) if arg in operands else arg for arg in expr.args)

        return visit(root)

    def _typed(self, expr: Expr) -> Expr:
        """A float of rows is read with no double on its way."""
        if expr.op is p.CONVERT and expr.kind is Kind.REAL and expr.args[0].kind is Kind.FLOAT:
            inner = expr.args[0]
            if inner.op is p.LOAD:
                return self._load(inner)
            if inner.op is p.IF and (inner.args[1].op, inner.args[2].op) == (p.LOAD, p.BLANK):
                return p.choice(inner.args[0], self._load(inner.args[1]), ZERO)
        return self._load(expr) if expr.op is p.LOAD and expr.kind is Kind.REAL else expr

    def _load(self, load: Expr) -> Expr:
        is_typed = root_name(load) in self.room.typed
        form = "Format::read({0}, {1})" if is_typed else "tiles::read<real>({0}, {1})"
        return intrinsic(form, *load.args, kind=Kind.REAL)

    # Lambdas

    @contextmanager
    def over(
        self,
        function: Expr,
        *args: Expr,
        variables: tuple[Expr, ...],
        more: tuple[Expr, ...] = (),
        result: Expr | None = None,
    ) -> Iterator[Code]:
        """For the body of a lambda that takes some of the plan's variables, and `more`."""
        inner = self.inner()
        counters = [("i64", inner.enter(var.name)) for var in variables]
        yield inner
        parameters = (*counters, *(("auto&&", own) for own in more))
        self.out.append(Intrinsic(function, args, parameters, tuple(inner.out), result))

    @contextmanager
    def function(self, stem: str, *parameters: tuple[str, Expr]) -> Iterator[tuple[Expr, Code]]:
        """Names a lambda."""
        inner, name = self.inner(), self.name(stem)
        yield name, inner
        named = intrinsic("tiles::named")
        self.out.append(Intrinsic(named, (), parameters, tuple(inner.out), name))

    def along(self, var: Expr) -> None:
        """Makes it the variable that the name of a width stands for."""
        self.variables[var.name] = p.index(var.name, self.here(var.stop))

    def hoist(self, var: Expr, *values: Expr) -> None:
        """Computes what a loop over the variable would repeat of them."""
        root = tree.each(self.variables[var.name], tree.block(*map(self.here, values)))
        self.scope = self.scope.counting(root)
        self.lowering.prepare(root, self.scope, self.out)

    def gives(self, value: Expr) -> None:
        self.out.append(Return(self.value(value)))

    def write_line(
        self, to: Expr, ends: tuple[Expr, Expr], width: Expr | None, value: Expr
    ) -> None:
        """Within a lambda that has a `line`."""
        var = width or p.index(v.WIDTH, p.ONE)
        self.along(var)
        if value.op is p.IF and value.args[2] is ZERO and var.name not in value.args[0].reads:
            test, value, _ = value.args  # one branch for the line, and none for each element
            for passes, own in ((test, value), (p.negation(test), ZERO)):
                with self.when(passes) as branch:
                    branch.write_line(to, ends, width, own)
            return
        value = with_reciprocals_along(value, var.name)
        self.hoist(var, value)
        with self.over(intrinsic("line.write"), to, *ends, variables=(var,)) as column:
            column.gives(p.convert(value, Kind.REAL))

    # Matrices that a tensor has

    def matrix(self, tensor: Tensor, place: Expr, row: Expr, column: Expr | None) -> Expr:
        axes = [row.name, column.name if column else ""]
        origin = position_at(place, dict.fromkeys(axes, p.ZERO))
        parts = map(self.value, (origin, *(stride_of(place, axis) for axis in axes)))
        return intrinsic("tiles::matrix({0}, {1}, {2}, {3})", tensor.ref, *parts)

    def source(self, load: Expr, row: Expr, column: Expr | None, *ranges: Expr) -> Expr:
        """Names the part of a load's matrix that has these ranges of rows and of columns."""
        matrix = self.matrix(self.tensors[root_name(load)], load.args[1], row, column)
        form = f"tiles::source<Format, {flag(is_across(load, row))}>({{0}}, {{1}}, {{2}})"
        return self.define(f"{root_name(load)}_source", intrinsic(form, matrix, *ranges))

    def panel(self, method: str, across: bool, *args: Expr) -> Expr:
        return member(TILE, f"template {method}<{flag(across)}>", *args)


def is_across(load: Expr | None, row: Expr) -> bool:
    """Whether the rows of a matrix, and not its columns, run along its tensor's last size."""
    return load is not None and row.name in p.indices_of(load.args[1])[-1].reads


def if_needed(when: Expr, width: Expr | None) -> Expr:
    """Memory and loops that a call does not need have no columns."""
    return p.choice(when, width.stop if width else p.ONE, p.ZERO)
