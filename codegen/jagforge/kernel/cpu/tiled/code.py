"""The op's own expressions in a tiled kernel, as loops that the CPU's passes put in vectors."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from ....ir import primitives as p
from ....ir.analysis import root_name
from ....ir.expr import Expr, Kind, node, walk
from ....ir.tensor import Tensor
from ....products import values as v
from ....products.values import KEY, WIDTH
from ... import tree
from ...lower import Out
from ...scope import Scope
from ...statements import ELEMENT, Intrinsic, LoopKind, Statement, intrinsic
from ...tile_code import BLOCK, TileCode, member, number_at, position_at
from ..threads import WORKER

FROM, TO = (intrinsic(name, kind=Kind.INT) for name in ("from", "to"))  # some neighbouring keys
BLOCK_PARAMETER = ("const tiles::KeyBlock&", BLOCK)

Write = Callable[[Expr, "Code"], Statement]  # takes a value, where its loops have been entered


def entry(panel: Expr, row: Expr, column: Expr, kind: Kind = Kind.REAL) -> Expr:
    return node(ELEMENT, kind, member(panel, "row", row), column)


class Code(TileCode):
    def slots(self, count: int = 1) -> Expr:
        """The first of so many new slots of a worker."""
        self.lowering.tables += count
        return p.const(self.lowering.tables - count)

    def _read(self, value: Expr) -> Expr:
        own, indices = value.value, value.args
        handle = self.handles[own]
        match own:
            case v.Keys():
                return member(handle, "has_any", indices[0], kind=Kind.BOOL)
            case v.Numbers() | v.KeyNumbers():
                return number_at(handle, indices[0])
            case v.Reduced():
                return p.convert(node(ELEMENT, Kind.FLOAT, handle, indices[0]), Kind.REAL)
            case v.Across() | v.LooseAcross() if WIDTH not in value.reads:
                return entry(handle, indices[0], p.ZERO)
        return entry(handle, indices[0], indices[1], value.kind)

    # Blocks of statements

    @contextmanager
    def function(
        self, name: Expr, *parameters: tuple[str, Expr], apart: bool = False
    ) -> Iterator[Code]:
        """Names a lambda. One that is compiled `apart` takes the worker first."""
        inner = self.inner()
        yield inner
        own = (("jf::Worker&", WORKER), *parameters) if apart else parameters
        self.out.append(
            Intrinsic(intrinsic("tiles::named"), (), own, tuple(inner.out), name, apart)
        )

    @contextmanager
    def live_queries(self, query: Expr) -> Iterator[Code]:
        inner = self.inner()
        counter = inner.enter(query.name)
        yield inner
        function = intrinsic("block.for_queries")
        self.out.append(Intrinsic(function, (), (("i64", counter),), tuple(inner.out)))

    @contextmanager
    def runs(self, bits: Expr) -> Iterator[Code]:
        """For each run of the block's keys whose bits are set."""
        first = intrinsic("block.first")
        with self.calling(
            intrinsic("tiles::for_runs"), bits, first, **{"from": "i64", "to": "i64"}
        ) as inner:
            yield inner

    @contextmanager
    def live_pairs(self, query: Expr) -> Iterator[Code]:
        """For each run of each query's live keys."""
        with self.live_queries(query) as row:
            bits = member(BLOCK, "live", row.counter(query.name))
            with row.runs(bits) as run:
                yield run

    def loops(
        self, variables: list[Expr | None], value: Expr, write: Write, kind: LoopKind | None = None
    ) -> None:
        """Computes the value in a nest of the plan's variables, the outermost of this `kind`."""
        inner = self.inner()
        inner.out, own = self.out, [var for var in variables if var]
        if own and own[-1].name == WIDTH:
            op = p.COLUMN if self._is_a_row(value) else own[-1].op
            inner.variables[WIDTH] = node(
                op, Kind.INT, p.ZERO, self.here(own[-1].stop), value=WIDTH
            )
        inner._nest([inner.variables[var.name] for var in own], inner.here(value), write, kind)

    def _is_a_row(self, value: Expr) -> bool:
        """Whether it is arithmetic on the elements of rows, though it may name single ones."""

        def is_element(load: Expr) -> bool:
            *others, last = (index.stripped for index in p.indices_of(load.args[1]))
            is_last = last.op.variable and all(WIDTH not in index.reads for index in others)
            return is_last and self.tensors[root_name(load)].element_kind is Kind.FLOAT

        loads = [e for e in walk(value) if e.op is p.LOAD and WIDTH in e.reads]
        is_plain = value.kind is Kind.REAL and not (value.has_loop or value.anchored)
        return is_plain and all(map(is_element, loads))

    def _nest(
        self, variables: list[Expr], value: Expr, write: Write, kind: LoopKind | None
    ) -> None:
        root = value
        for var in reversed(variables):
            root = tree.each(var, root)
        self.scope = self.scope.counting(root)
        self.lowering.prepare(root, self.scope, self.out, variables[0] if variables else None)
        if not variables:
            self.out.append(write(self.lowering.value(value, self.scope, self.out), self))
            return

        def iteration(inside: Expr, scope: Scope, body: Out) -> None:
            for _ in variables[1:]:
                inside = inside.args[0]
            replace(self, scope=scope, out=body)._nest(variables[1:], inside, write, None)

        loop = self.lowering.loop(variables[0], root.args[0], self.scope, self.out, iteration)
        self.out.append(replace(loop, kind=kind or loop.kind))

    # Matrices that a tensor has

    def view(self, value: Expr, row: Expr, column: Expr | None) -> Expr | None:
        load = self.strided(value, row, column)
        return load and self.matrix(self.tensors[root_name(load)], load.args[1], row, column)

    def matrix(self, tensor: Tensor, place: Expr, row: Expr, column: Expr | None) -> Expr:
        names = [row.name, column.name if column else ""]
        corners = ((p.ZERO, p.ZERO), (p.ONE, p.ZERO), (p.ZERO, p.ONE))
        positions = (position_at(place, dict(zip(names, at, strict=True))) for at in corners)
        whole = intrinsic("operands.{0}", tensor.ref)
        return intrinsic("tiles::matrix({0}, {1}, {2}, {3})", whole, *map(self.value, positions))


def key_variable() -> Expr:
    return p.index(KEY, TO, FROM)
