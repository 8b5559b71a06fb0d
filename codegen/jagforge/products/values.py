"""What a tile computes and holds: the nodes of a plan.

Expressions refer to a node through `held`, so a node's inputs are the ones in its expressions, and
equal nodes are computed once. In all of them a key is the variable `key__`, and the variable along
a row is `width_`.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from ..ir import primitives as p
from ..ir.analysis import variables
from ..ir.expr import Expr, Kind, Primitive, node, walk
from ..ir.tensor import Tensor
from ..ir.traverse import exprs_in

KEY, WIDTH = "key__", "width_"  # `key_` is the argument for random numbers

# Its value is a node. Its operands are the indices that it is read at, and then the other loop
# variables that the node depends on.
HELD = Primitive("held", costly=True)


class Node:
    """Each is a frozen dataclass below."""

    @property
    def exprs(self) -> list[Expr]:
        """What it evaluates. Of a loop variable, that is the ends of its range."""
        return [end for e in exprs_in(self) for end in (e.args if _is_own_variable(e) else (e,))]

    @property
    def inputs(self) -> list[Node]:
        return list(nodes_in(*self.exprs))

    @property
    def reads(self) -> frozenset[str]:
        return frozenset().union(*(expr.reads for expr in self.exprs))


def _is_own_variable(expr: Expr) -> bool:
    return expr.op in p.LOOP_VARIABLES


def nodes_in(*roots: Expr) -> Iterator[Node]:
    return iter(dict.fromkeys(e.value for e in walk(*roots) if e.op is HELD))


def held(value: Node, *indices: Expr, kind: Kind = Kind.REAL) -> Expr:
    hidden = {KEY, WIDTH, *([value.var.name] if isinstance(value, Repeated) else [])}
    others = (v for v in variables(*value.exprs) if v.name in value.reads - hidden)
    return node(HELD, kind, *indices, *(v for v in others if v not in indices), value=value)


# For the tile


@dataclass(frozen=True)
class Keys(Node):
    """The live pairs: a query, if it `has_keys`, with each key in range that passes the test."""

    key: Expr
    has_keys: Expr
    test: Expr


@dataclass(frozen=True)
class Operand:
    """A matrix, with a row for each query or for each key. With no `width`, it has one column."""

    value: Expr
    width: Expr | None
    has_gaps: bool = False


@dataclass(frozen=True)
class Rows(Node):
    """The queries' rows, as the operand of a product."""

    operand: Operand


@dataclass(frozen=True)
class Numbers(Node):
    """One for each query."""

    value: Expr


@dataclass(frozen=True)
class Repeated(Node):
    """A sum of rows over a plain loop, each of whose iterations has products of its own."""

    var: Expr  # over a range that holds those of all queries
    ends: tuple[Expr, ...]  # of one query's
    width: Expr
    term: Expr


# For each block of keys


@dataclass(frozen=True)
class OfKeys(Node):
    of_keys: Expr

    @property
    def keys(self) -> Keys:
        assert isinstance(self.of_keys.value, Keys)
        return self.of_keys.value


@dataclass(frozen=True)
class OfPairs(OfKeys):
    """A number for each live pair. A kernel may keep it from one sweep to the next."""


@dataclass(frozen=True)
class Dots(OfPairs):
    rows: Expr
    columns: Operand


@dataclass(frozen=True)
class Scalars(OfPairs):
    """Computed for one pair at a time, or read from a matrix."""

    value: Expr


@dataclass(frozen=True)
class Vectors(OfPairs):
    """Arithmetic on other nodes, which is safe also for the pairs that are not live."""

    value: Expr


@dataclass(frozen=True)
class KeyNumbers(OfKeys):
    """One for each live key."""

    value: Expr


@dataclass(frozen=True)
class Across(OfKeys):
    """For each key, the sum over the tile's queries of a weight times the query's row."""

    weight: Operand
    rows: Expr

    @property
    def width(self) -> Expr | None:
        own: Rows = self.rows.value
        return own.operand.width


@dataclass(frozen=True)
class LooseAcross(OfKeys):
    """The same for terms that are no product."""

    width: Expr | None
    term: Expr


# What a sweep through all blocks of its keys gives


@dataclass(frozen=True)
class Swept(OfKeys):
    @property
    def tiles(self) -> list[Expr]:
        """What it needs for each pair, as the `value` of a `Vectors`."""
        return []


@dataclass(frozen=True)
class Reduced(Swept):
    """A number for each query."""

    reducer: p.Reducer
    term: Expr

    @property
    def tiles(self) -> list[Expr]:
        return [self.term]


@dataclass(frozen=True)
class RowSum(Swept):
    """For each query, the sum over its keys of weights times the keys' rows."""

    width: Expr
    products: tuple[tuple[Operand, Operand], ...]

    @property
    def tiles(self) -> list[Expr]:
        return [weight.value for weight, _ in self.products]


@dataclass(frozen=True)
class LooseSum(Swept):
    """The same for terms that are no product."""

    width: Expr
    term: Expr


# Outputs


@dataclass(frozen=True)
class Output(Node):
    target: Tensor
    place: Expr
    value: Expr
    when: Expr

    @property
    def exprs(self) -> list[Expr]:
        return [*super().exprs, self.place]


@dataclass(frozen=True)
class QueryOutput(Output):
    """Writes a number or a row for each query, or `adds` it at any place if the test holds."""

    width: Expr | None
    adds: bool = False
    test: Expr = p.TRUE


@dataclass(frozen=True)
class PairWrite(Output, Swept):
    @property
    def tiles(self) -> list[Expr]:
        return [self.value]


@dataclass(frozen=True)
class KeySum(Output, Swept):
    """Adds a number or a row for each live key. Its value reads `Across` nodes."""

    width: Expr | None

    @property
    def tiles(self) -> list[Expr]:
        return [part.weight.value for part in self.inputs if isinstance(part, Across)]


@dataclass(frozen=True)
class PairScatter(Output, Swept):
    """Adds a number or a row for each live pair, at any place."""

    width: Expr | None
