"""Writes the pieces of a tiled kernel that the op's expressions decide.

Each is ordinary code on numbers and rows, which reads what the tile holds as tables. So `Lowering`
writes it, and the CPU's passes put it in vectors.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from ....ir import primitives as p
from ....ir.analysis import root_name
from ....ir.expr import Expr, Kind, Primitive, node, rewriter, substitute, walk
from ....ir.speculation import speculable
from ....ir.tensor import Tensor
from ....products import values as v
from ....products.values import KEY, WIDTH
from ... import tree
from ...lower import Lowering, Out
from ...scope import Scope
from ...statements import ELEMENT, Define, If, Intrinsic, LoopKind, Statement, intrinsic, local
from ..threads import WORKER

TILE, BLOCK = intrinsic("tile"), intrinsic("block")
FROM, TO = (intrinsic(name, kind=Kind.INT) for name in ("from", "to"))  # some neighbouring keys
BLOCK_PARAMETER = ("const tiles::KeyBlock&", BLOCK)

Write = Callable[[Expr, "Code"], Statement]  # takes a value, where its loops have been entered


def member(owner: Expr, name: str, *args: Expr, kind: Kind = Kind.OPAQUE) -> Expr:
    """`owner.name(args)`."""
    listed = ", ".join(f"{{{at}}}" for at in range(1, len(args) + 1))
    return intrinsic(f"{{0:9}}.{name}({listed})", owner, *args, kind=kind)


def braced(*values: Expr) -> Expr:
    listed = ", ".join(f"{{{at}}}" for at in range(len(values)))
    return intrinsic(f"{{{{{listed}}}}}", *values)


def number_at(table: Expr, index: Expr) -> Expr:
    return node(ELEMENT, Kind.REAL, table, index)


def entry(panel: Expr, row: Expr, column: Expr, kind: Kind = Kind.REAL) -> Expr:
    return node(ELEMENT, kind, member(panel, "row", row), column)


@dataclass
class Code:
    """One point of the kernel. `variables` has what stands for the plan's, and `handles` what
    stands for the nodes that have been made."""

    lowering: Lowering
    tensors: Mapping[str, Tensor]
    variables: dict[str, Expr] = field(default_factory=dict)
    handles: dict[v.Node, Expr] = field(default_factory=dict)
    scope: Scope = field(default_factory=Scope)
    out: Out = field(default_factory=Out)

    def inner(self) -> Code:
        """For a nested block."""
        own = dict(self.variables), dict(self.handles), self.scope.inner(), Out()
        return Code(self.lowering, self.tensors, *own)

    def name(self, stem: str, kind: Kind = Kind.OPAQUE) -> Expr:
        return local(self.lowering.names.fresh(stem), kind)

    def define(self, stem: str, value: Expr) -> Expr:
        self.out.append(Define(name := self.name(stem, value.kind), value))
        return name

    def slots(self, count: int = 1) -> Expr:
        """The first of so many new slots of a worker."""
        self.lowering.tables += count
        return p.const(self.lowering.tables - count)

    # Expressions of the plan

    def here(self, expr: Expr, is_safe: bool = False) -> Expr:
        """In terms of what this point has. Unless it `is_safe` here, it is made so."""

        def rule(e: Expr) -> Expr:
            if e.op is v.HELD:
                return self._read(e)
            return self.lowering.labels.taken_from(e) if e.op is p.LET else tree.cheaper(e)

        safe = expr if is_safe else speculable(expr, self.tensors)
        return substitute(rewriter(rule)(safe), self.variables)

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
    def when(self, test: Expr) -> Iterator[Code]:
        inner = self.inner()
        yield inner
        self.out += inner.out if test is p.TRUE else [If(self.value(test), tuple(inner.out))]

    @contextmanager
    def calling(self, function: Expr, *args: Expr, **parameters: str) -> Iterator[Code]:
        """For the body of a lambda, whose parameters are given with their types."""
        inner = self.inner()
        yield inner
        own = tuple((kind, intrinsic(name)) for name, kind in parameters.items())
        self.out.append(Intrinsic(function, args, own, tuple(inner.out)))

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

    def enter(self, name: str) -> Expr:
        """Gives the variable a value, which the caller passes as the counter that this returns."""
        self.scope = self.lowering.entering(self.variables[name], self.scope)
        return self.counter(name)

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
        """The matrix of a load whose place follows the two variables by fixed strides."""
        load = value.args[0] if value.op is p.CONVERT else value
        if load.op is not p.LOAD or self.tensors[root_name(load)].element_kind is not Kind.FLOAT:
            return None
        axes = {row.name, *([column.name] if column else [])}
        last = p.indices_of(load.args[1])[-1].stripped
        if not _is_linear(load.args[1], axes) or len(last.reads & axes) > 1:
            return None
        if any(v.nodes_in(load)):
            return None
        return self.matrix(self.tensors[root_name(load)], load.args[1], row, column)

    def matrix(self, tensor: Tensor, place: Expr, row: Expr, column: Expr | None) -> Expr:
        names = [row.name, column.name if column else ""]
        corners = ((p.ZERO, p.ZERO), (p.ONE, p.ZERO), (p.ZERO, p.ONE))
        positions = (_position(place, dict(zip(names, at, strict=True))) for at in corners)
        whole = intrinsic("operands.{0}", tensor.ref)
        return intrinsic("tiles::matrix({0}, {1}, {2}, {3})", whole, *map(self.value, positions))


def key_variable() -> Expr:
    return p.index(KEY, TO, FROM)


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


def _position(index: Expr, values: Mapping[str, Expr]) -> Expr:
    """For values of the axes that no iteration need have, so its arithmetic wraps."""
    if index.reads.isdisjoint(values) and index.op is not p.AT:
        return index
    index = index.stripped
    if index.op.variable:
        return values[index.name]
    first, *rest = (_position(arg, values) for arg in index.args)
    if index.op is not p.AT:
        return _wrapping(p.SUB if index.op is p.POSITION else index.op, first, *rest)
    for size, at in zip(rest[::2], rest[1::2], strict=True):
        first = _wrapping(p.ADD, _wrapping(p.MUL, first, size), at)
    return first


def _wrapping(op: Primitive, a: Expr, b: Expr) -> Expr:
    if op is p.MUL and {a, b} & {p.ZERO, p.ONE}:
        return p.ZERO if p.ZERO in (a, b) else b if a is p.ONE else a
    if op is not p.MUL and b is p.ZERO:
        return a
    return b if op is p.ADD and a is p.ZERO else node(p.WRAPPING, Kind.INT, a, b, value=op)
