"""The one rule for the precision of rows, which is that of every value of kind REAL.

Nothing is rounded below the precision of a float64 tensor that it comes from or goes to. So a step
computes in float64 if one of the call's tensors that meet its rows holds that, and else in float32:

    out[i] = ts[i] + sum(x[i])      # in float64 if `out`, `ts` or `x` is

A temporary does not count among the call's tensors. It only passes values on, so all the steps that
write or read it have one precision, and a temporary of rows is stored in that precision. No
result's dtype follows it: see passes/rounding.py. `approximate` lets the YAML cut a connection.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache

from ..dtypes import BY_NAME
from . import primitives as p
from .expr import FLOATS, Expr, Kind, node, rewriter, walk, walk_while
from .graph import Op
from .sinks import Nests, Recurrence, Store
from .step import Step
from .tensor import Role, Tensor
from .traverse import exprs_in, mapped, tensors_in

_FLOAT64 = BY_NAME["float64"]


def root_names(handle: Expr) -> list[str]:
    """The tensors and lists that a tensor expression may be, or may be an item of."""
    if handle.op is p.NAME:
        return [handle.name]
    arms = handle.args[1:] if handle.op is p.IF else handle.operands[:1]
    return [name for arm in arms for name in root_names(arm)]


def _floats_in(*roots: Expr) -> set[Expr]:
    """The floats whose precision some floats inherit. A comparison passes on none."""
    return set(walk_while(lambda e: e.kind in FLOATS and e.op is not p.APPROXIMATE, *roots))


def _is_intermediate(tensor: Tensor) -> bool:
    """A temporary, or a residual that was one in the forward. It has no precision of its own."""
    return tensor.role is Role.TEMPORARY or tensor.origins is not None


def _reachable(names: Iterable[str], links: Mapping[str, set[str]]) -> set[str]:
    found = set(names)
    for name in (pending := list(found)):
        new = links.get(name, set()) - found
        pending += new
        found |= new
    return found


def _with_settled_dtypes(op: Op) -> set[str]:
    """The tensors that cannot be widened: any but a `wide` temporary, and those tied to one.

    A result ties what it is `like`, and a step that moves data ties its source to its target.
    """
    ties: dict[str, set[str]] = defaultdict(set)
    for name, tensor in op.tensors.items():
        if tensor.like and (tensor.wide or tensor.role is Role.RESULT):
            ties[name].add(tensor.like.dtype_source.ref.name)
    for move in (move for step in op.steps for move in step.sink.moves):
        if move.source.is_floating and move.target.is_floating:
            a, b = move.source.dtype_source.ref.name, move.target.dtype_source.ref.name
            ties[a].add(b)
            ties[b].add(a)
    fixed = (name for name, t in op.tensors.items() if not (t.wide and t.role is Role.TEMPORARY))
    return _reachable(fixed, ties)


def _holds_double(tensor: Tensor) -> Expr:
    """Whether the call has the tensor, and in float64."""
    if _FLOAT64 not in tensor.dtypes:
        return p.FALSE
    if tensor.role is not Role.ARGUMENT or (tensor.always_there and len(tensor.dtypes) == 1):
        return p.TRUE
    return p.test(p.HOLDS_DOUBLE, tensor.whole)


class Precision:
    """Its answers are conditions that the host can evaluate as soon as it has the arguments."""

    def __init__(self, op: Op) -> None:
        self._tensors = op.tensors
        self._meets: dict[str, set[str]] = defaultdict(set)  # by an intermediate tensor's name
        self._settled = _with_settled_dtypes(op)
        for tensor in op.tensors.values():
            if tensor.like and tensor.wide:
                self._connect([tensor, tensor.like])
            self._connect([tensor, *(op.tensors[name] for name in tensor.origins or ())])
        for step in op.steps:
            self._connect(self._met_by(step))
            for target, value in step.sink.computed:
                self._connect([target, *self._loaded(_floats_in(value))])

    def _source(self, tensor: Tensor) -> Tensor:
        """The tensor whose dtype it has. An argument that is `like` an optional one is its own
        source, as that other may be absent."""
        tensor = tensor.item_of or tensor
        like = tensor.like
        is_own = tensor.wide and (tensor.role is Role.ARGUMENT or _is_intermediate(tensor))
        if not like or is_own or (tensor.role is Role.ARGUMENT and not like.always_there):
            return self._tensors.get(tensor.ref.name, tensor)
        return self._source(like)

    def _connect(self, tensors: list[Tensor]) -> None:
        """Notes that each intermediate tensor among these meets all the others."""
        sources = {self._source(tensor) for tensor in tensors if tensor.is_floating}
        for source in filter(_is_intermediate, sources):
            self._meets[source.ref.name].update(other.ref.name for other in sources)

    def _loaded(self, exprs: set[Expr]) -> list[Tensor]:
        names = (name for e in exprs if e.op is p.LOAD for name in root_names(e.args[0]))
        return [self._tensors[name] for name in names]

    def _met_by(self, step: Step) -> list[Tensor]:
        """The tensors that its rows come from and go to. Without rows: all that it touches."""
        if not (reals := [e for e in walk(*exprs_in(step)) if e.kind is Kind.REAL]):
            values = (value for _, value in step.values)
            return [*tensors_in(step), *self._loaded(_floats_in(*values))]
        targets = [t for t, value in step.sink.computed if not _floats_in(value).isdisjoint(reals)]
        if isinstance(sink := step.sink, Recurrence):
            states = [e for e in _floats_in(*reals) if e.op is p.STATE]
            reals += [part for state in states for part in sink.sources_of(state)]
        return [*targets, *self._loaded(_floats_in(*reals))]

    def deciding(self, *tensors: Tensor) -> list[Tensor]:
        """The call's tensors that may be float64 among these, and among those that they meet."""
        sources = (self._source(tensor).ref.name for tensor in tensors if tensor.is_floating)
        found = _reachable(sources, self._meets)
        own = (t for name, t in self._tensors.items() if name in found and not _is_intermediate(t))
        return [tensor for tensor in own if _FLOAT64 in tensor.dtypes]

    def widening(self, tensor: Tensor) -> list[Tensor]:
        """Those that ask for float64 in a `wide` temporary, other than the one that it is like."""
        model = tensor.like and self._source(tensor.like)
        return [other for other in self.deciding(tensor) if other is not model]

    def widened(self, tensor: Tensor) -> Expr:
        """Whether a `wide` temporary is float64 even though the tensor that it is like is not."""
        if tensor.ref.name in self._settled:
            return p.FALSE
        return p.either(*map(_holds_double, self.widening(tensor)))

    def in_double(self, step: Step) -> Expr:
        """Whether a step with generated kernels computes in float64."""
        nodes = list(walk(*exprs_in(step)))
        if not any(e.kind is Kind.REAL for e in nodes):
            return p.TRUE
        rows = [t for t in self._rows(step, nodes) if t.is_floating]
        if any(tensor.dtypes == (_FLOAT64,) and tensor.always_there for tensor in rows):
            return p.TRUE
        fixed = (
            t.present for t in rows if t.dtypes == (_FLOAT64,) and _is_intermediate(self._source(t))
        )
        tests = [*map(_holds_double, self.deciding(*self._met_by(step))), *fixed]
        if rows and not any(tensor.always_there for tensor in rows):  # then none asks for float32
            tests.append(p.both(*map(_is_absent, rows)))
        return p.TRUE if p.TRUE in tests else p.any_of(tests)

    def _rows(self, step: Step, nodes: list[Expr]) -> Iterator[Tensor]:
        assert isinstance(step.sink, Nests)
        loaded = self._loaded({e for e in nodes if e.kind is Kind.REAL})
        stored = (store.target for store in step.sink.stores if store.place.column)
        yield from sorted({*loaded, *stored}, key=lambda tensor: tensor.name)


def _is_absent(tensor: Tensor) -> Expr:
    if tensor.is_list:
        return p.test(p.EQ, p.measure(p.COUNT, tensor.whole), p.ZERO)
    return p.negation(tensor.present)


@lru_cache(maxsize=64)
def precision_of(op: Op) -> Precision:
    return Precision(op)


def in_doubles_without_rows(stores: list[Store]) -> list[Store]:
    """The stores of one kernel. If none of them has a row, their REAL values become doubles."""
    if any(e.column for e in walk(*(e for store in stores for e in (store.place, store.value)))):
        return stores

    def widened(e: Expr) -> Expr:
        if e.op is p.CONVERT and e.kind in FLOATS:
            return p.convert(e.args[0], Kind.FLOAT)
        return node(e.op, Kind.FLOAT, *e.args, value=e.value) if e.kind is Kind.REAL else e

    return list(mapped(tuple(stores), rewriter(widened)))
