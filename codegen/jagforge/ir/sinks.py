"""The sinks: what a step does with the values that its iterations compute.

A sink is only data. Each stage has one place where it tells them apart by their types:

    frontend/patterns/    makes them from the YAML
    reference/sinks.py    defines their results and their errors
    derive/adjoints.py    carries gradients back through them
    backend/launches.py   calls their kernels
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from enum import Enum
from itertools import groupby, takewhile
from pathlib import Path

from . import primitives as p
from .analysis import all_once, checks_of, for_all, is_dense, jointly, select
from .expr import Expr, Kind, Rule, walk
from .step import Move, Reduction, Sink, Step
from .tensor import Tensor
from .traverse import mapped

# Computed values


@dataclass(frozen=True)
class Elements(Sink):
    """Iteration `i` writes element `i`. With nothing to write, the step only checks."""

    schedule = "map"
    flat = carries = True
    tiled = ("compute",)


@dataclass(frozen=True)
class Scatter(Sink):
    """Each iteration writes the element `at`, and no two name the same."""

    schedule, passes = "scatter", "claim the places, write, verify"
    flat = lists_writes = True
    tiled = ("compute",)


@dataclass(frozen=True)
class SegmentMap(Sink):
    """The levels are segments and their elements. Each element writes its own place."""

    starts: Tensor
    elements: Expr

    schedule, positioned = "segment_map", True


@dataclass(frozen=True)
class SegmentReduce(Sink):
    """`compute` gives an element's terms, and `finish` a segment's values from their reductions."""

    starts: Tensor
    elements: Expr
    own_reductions: tuple[Reduction, ...]

    schedule = "segment_reduce"
    positioned = rounds = True

    @property
    def reductions(self) -> tuple[Reduction, ...]:
        return self.own_reductions


@dataclass(frozen=True)
class Store:
    """Writes `value` in each iteration of `levels`, and in each column if `place` is a row.

    Without `adds`, no two iterations have one place. With it, only the iterations in which
    `condition` holds evaluate the place and the value. What nothing reaches is zero.
    """

    target: Tensor
    levels: tuple[Expr, ...]
    place: Expr
    value: Expr
    adds: bool = False
    condition: Expr = p.TRUE

    @property
    def when(self) -> Expr:
        """A store into an absent tensor is skipped."""
        return self.target.when

    @property
    def indices(self) -> list[Expr]:
        """Those of its place, without their guards and facts."""
        return [index.stripped for index in p.indices_of(self.place)]

    def in_loops(self, levels: Iterable[Expr], rule: Rule) -> Store:
        """In other loops. `rule` puts its expressions in terms of their variables."""
        return replace(mapped(replace(self, levels=()), rule), levels=tuple(levels))

    @property
    def checks(self) -> Expr:
        own = p.both(checks_of(self.place), checks_of(self.value))
        return checks_of(select(p.both(self.when, self.condition), own, p.TRUE))


@dataclass(frozen=True)
class Require:
    """A check in each iteration of `levels`, among the stores of a step."""

    levels: tuple[Expr, ...]
    check: Expr

    when = p.TRUE

    @property
    def checks(self) -> Expr:
        return checks_of(self.check)


def when_any(step: Step, items: Iterable[Require | Store]) -> Expr:
    """When a step that has only these of the step's items must run."""
    return jointly(step.when, p.any_of(item.when for item in items))


def checks_in(
    levels: tuple[Expr, ...], items: list[Require | Store]
) -> tuple[tuple[Expr, ...], Expr]:
    """The leading dense loops, and all that one of their iterations checks, in its order."""
    check = p.both(*dict.fromkeys(item.checks for item in items))
    dense = tuple(takewhile(is_dense, levels))
    for level in reversed(levels[len(dense) :]):
        check = for_all(level, check)
    return dense, check


@dataclass(frozen=True)
class Nests(Sink):
    """Numbers or rows that go to stated places from any nest of loops."""

    items: tuple[Require | Store, ...]

    rounds = generated = True

    @property
    def stores(self) -> list[Store]:
        return [item for item in self.items if isinstance(item, Store)]

    @property
    def loops(self) -> list[tuple[tuple[Expr, ...], list[Require | Store]]]:
        return [(levels, list(items)) for levels, items in groupby(self.items, lambda i: i.levels)]

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return tuple(dict.fromkeys(store.target for store in self.stores))

    @property
    def computed(self) -> tuple[tuple[Tensor, Expr], ...]:
        return tuple((store.target, store.value) for store in self.stores)

    @property
    def levels(self) -> tuple[Expr, ...]:
        columns = (store.place.column for store in self.stores if store.place.column)
        return tuple(dict.fromkeys([*(v for item in self.items for v in item.levels), *columns]))


@dataclass(frozen=True)
class Stores(Nests):
    """The most general sink.

    Neighbours with the same levels run in one loop, which decides the order of their checks. By
    the time that it is launched it has no guards and nothing adds, a `Clear` has written the
    zeros, and the step's one level is the first of every store.

    On CUDA it does the work of the `Clear` of `cleared` too, by the step's function `margins`.
    """

    cleared: Tensor | None = None

    schedule = "rows"

    def without(self, targets: Collection[Tensor]) -> Sink:
        kept = (i for i in self.items if isinstance(i, Require) or i.target not in targets)
        return Stores(tuple(kept))


@dataclass(frozen=True)
class Products(Nests):
    """Stores that run in tiles of `query`, inside the loops of `groups`: see products/.

    It has no guards, and one store for each target. That may add, and may have a loop over its
    keys and one along its rows, whose variables are its `axes`.
    """

    query: Expr
    groups: tuple[Expr, ...]
    axes: tuple[tuple[Expr | None, Expr | None], ...]

    schedule = "tiles"


@dataclass(frozen=True)
class State:
    """A number or, with a `column`, a row. `first` and `next` have its kind."""

    name: str
    first: Expr
    next: Expr
    column: Expr | None


@dataclass(frozen=True)
class Record(Store):
    """Keeps a state or a product for later steps: see passes/history.py."""


@dataclass(frozen=True)
class Recurrence(Nests):
    """The last of the loops that it runs `over` goes in order, and carries `states` from each of
    its iterations to the next. An item is in all of those loops, or comes after the last.

    By the time that it is launched it has no guards, and no transposed matrix. If an outer loop is
    jagged, `listing` then has a tensor that flags the numbers of real iterations, and one with
    each outer variable's value for those numbers.
    """

    over: tuple[Expr, ...]
    states: tuple[State, ...]
    reverse: bool = False
    listing: tuple[Tensor, ...] = ()

    schedule, passes = "recurrence", "one, in order"

    @property
    def outer(self) -> tuple[Expr, ...]:
        return self.over[:-1]

    @property
    def levels(self) -> tuple[Expr, ...]:
        columns = (state.column for state in self.states if state.column)
        return tuple(dict.fromkeys([*self.over, *super().levels, *columns]))

    def sources_of(self, value: Expr) -> list[Expr]:
        """The value, and all that the states which it reads are computed from."""
        by_name, found = {state.name: state for state in self.states}, [value]
        for expr in found:
            for state in (by_name[e.value] for e in walk(expr) if e.op is p.STATE):
                found += (part for part in (state.first, state.next) if part not in found)
        return found

    @property
    def computed(self) -> tuple[tuple[Tensor, Expr], ...]:
        return tuple((s.target, part) for s in self.stores for part in self.sources_of(s.value))

    @property
    def checks(self) -> Require:
        """All that it checks. That is done first, and from the first iteration to the last."""
        inside = [item.checks for item in self.items if item.levels == self.over]
        inside += (checks_of(state.next) for state in self.states)
        firsts = (checks_of(state.first) for state in self.states)
        lasts = (item.checks for item in self.items if item.levels != self.over)
        each = for_all(self.over[-1], all_once(*inside))
        return Require(self.outer, all_once(*firsts, each, *lasts))

    def without(self, targets: Collection[Tensor]) -> Sink:
        kept = (i for i in self.items if isinstance(i, Require) or i.target not in targets)
        return replace(self, items=tuple(kept))


def stores_of(statement: object) -> list[Store]:
    """Empty, unless it is a step with the sink `Stores`."""
    sink = statement.sink if isinstance(statement, Step) else None
    return sink.stores if isinstance(sink, Stores) else []


@dataclass(frozen=True)
class Clear(Sink):
    """Writes zeros to the elements before `first` and from `last` on. `compute` gives both."""

    target: Tensor

    schedule, flat = "clear", True
    fills = ("target",)


# Index arrays that tell later steps where rows lie


@dataclass(frozen=True)
class Scan(Sink):
    """Fills `starts` with where each iteration's `length` begins, and then their sum."""

    starts: Tensor
    has_writes: bool = False  # its step also has `writes`, and then tiles are no faster

    schedule, passes = "scan", "sums of shares, then starts"
    flat = carries = True
    fills = ("starts",)

    @property
    def tiled(self) -> tuple[str, ...]:
        return () if self.has_writes else ("compute",)


@dataclass(frozen=True, kw_only=True)
class CopyOrScan(Scan):
    """The scan of a `MultiCopy`. Its kernel may make that copy instead, and then sets `copied`.

    For that it calls `locate` with the two loops' variables, the inner one first. That has the
    checks and the `length` of `compute`, and the run's `from`, `copied` rows and likely place `at`.
    """

    move: Move
    inner: Expr  # the runs of one iteration of the outer loop
    copied: Expr

    passes = "copy at the given places; or else sums of shares, then starts"

    @property
    def defines(self) -> Expr:
        return self.copied


@dataclass(frozen=True)
class Measure(Sink):
    """Notes each iteration's run: `from`, `length` and, if it pads, how much is `copied`."""

    runs: Expr
    reach: Expr  # a bound on every start and every length
    pads: bool = False
    # The rows of the tensor that the runs lie in, if none may start before an earlier one ends.
    in_order_within: Expr | None = None

    passes = "measure"
    flat = carries = True
    tiled = ("compute",)

    @property
    def schedule(self) -> str:
        return "segment_return" if self.in_order_within else "segments"

    @property
    def defines(self) -> Expr:
        return self.runs


@dataclass(frozen=True)
class Mark(Sink):
    """Sets the bit of each iteration whose `length` is 1. `marks` has room for one bit more, so
    that the marks before the end can be counted like those before any row."""

    marks: Tensor

    schedule = "mark"
    flat = carries = True
    tiled = ("compute",)
    fills = ("marks",)


WORD = 64  # marks in each element of their tensor, from its lowest bit


@dataclass(frozen=True)
class Sort(Sink):
    """Sorts each segment of `keys`. A segment gets `limit` slots in the outputs or, if that is -1,
    as many as it has elements."""

    keys: Tensor
    starts: Tensor | None  # with none, all keys are one segment
    segments: Expr
    descending: Expr
    limit: Expr
    order: Tensor | None
    positions: Tensor | None

    schedule = "segment_sort"
    fills = ("order", "positions")


@dataclass(frozen=True)
class Distinct(Sink):
    """Groups the positions of `keys` by their values. All outputs are int64.

    `count[0]` values are distinct, and `values` starts with them, ascending. Value `u` is at the
    positions `order[starts[u]]` to `order[starts[u + 1] - 1]`, which ascend too. Past the count,
    `values` has zeros and `starts` the number of keys.
    """

    keys: Tensor
    bound: Expr  # all keys are from 0 to below it, or it is -1
    count: Tensor
    values: Tensor
    starts: Tensor
    order: Tensor

    schedule, passes = "distinct", "sort, find the runs"
    fills = ("count", "values", "starts", "order")


# Whole rows


@dataclass(frozen=True)
class Copies(Sink):
    """Takes rows from the source of each move to its target, with no expression reading them."""

    copies: tuple[Move, ...]

    @property
    def moves(self) -> tuple[Move, ...]:
        return self.copies

    def without(self, targets: Collection[Tensor]) -> Sink:
        return replace(self, copies=tuple(m for m in self.copies if m.target not in targets))


class Direction(Enum):
    GATHER = "packed[k] = loose[map(k)]"
    SCATTER = "loose[map(k)] = packed[k]"  # no two have one place
    ADD = "loose[map(k)] += packed[k]"


@dataclass(frozen=True, kw_only=True)
class MoveRows(Copies):
    """Moves rows under an index map, which each subclass states in its own way.

    Row `k` of the *packed* tensor stands for row `map(k)` of the *loose* one. What a target does
    not get is zeros. The adjoint keeps the map, and reverses the direction.
    """

    direction: Direction = Direction.GATHER
    merged: int = 1  # how many leading sizes of the loose tensor count its rows

    @property
    def gathers(self) -> bool:
        return self.direction is Direction.GATHER

    @property
    def rounds(self) -> bool:
        return self.direction is Direction.ADD

    def sides(self, move: Move) -> tuple[Tensor, Tensor]:
        """The packed tensor and the loose one."""
        return (move.target, move.source) if self.gathers else (move.source, move.target)


@dataclass(frozen=True)
class PickRows(MoveRows):
    """The levels are the items of a list and their packed rows. Each iteration names a `row`."""

    grouped = True

    @property
    def schedule(self) -> str:
        return "row_gather" if self.gathers else "row_scatter_add"


@dataclass(frozen=True)
class FollowOrder(MoveRows):
    """The map is the tensor `order`, in which -1 stands for no row."""

    order: Tensor

    schedule = "segment_sort"

    @property
    def rows(self) -> Expr:
        return p.measure(p.NUMEL, self.order.whole)


@dataclass(frozen=True)
class CopyMarked(MoveRows):
    """Gathers the `rows` marked rows. `starts` counts those before each word of `marks`."""

    marks: Tensor
    starts: Tensor
    rows: Expr

    schedule, passes = "copy_marked", "copy"


@dataclass(frozen=True)
class MoveRuns(MoveRows):
    """The packed tensor has the measured `runs` end to end, as `rows` rows.

    Only a gather has several moves. A scatter needs runs that were measured in order.
    """

    runs: Expr
    rows: Expr
    fill: Expr | None = None  # for the padding of a gather
    in_order: bool = False  # the YAML says that the runs follow each other in the loose tensor
    repeats: bool = False  # the packed tensor has one row for all of each run
    # If each run is `count` of the segments that begin at `starts`. Its `from` then numbers the
    # first of those, and is a multiple of `count`.
    starts: Tensor | None = None
    count: Expr = p.ONE

    @property
    def schedule(self) -> str:
        if self.direction is Direction.ADD:
            return "segment_scatter_add" if self.starts else "run_scatter_add"
        return "segment_copy" if self.gathers else "segment_return"

    @property
    def passes(self) -> str:
        return "copy" if self.gathers else "one"


@dataclass(frozen=True)
class SumRuns(Copies):
    """Each iteration's run of the source is summed into one row."""

    in_order: bool = False

    schedule, passes = "segment_sum", "measure, add"
    flat = rounds = carries = True


@dataclass(frozen=True)
class RowTerms:
    """Term `t` adds `weights[t] * source[picks[t]]` to row `keys[t] - 1` of the target. Both are
    taken as rows of `width`, and a term that names no row of either adds nothing."""

    target: Tensor
    source: Tensor
    width: Expr
    keys: Tensor
    picks: Tensor
    weights: Tensor | None


@dataclass(frozen=True)
class AddRows(Sink):
    """Fills each target that is present with the sums of its terms."""

    sums: tuple[RowTerms, ...]

    schedule, passes, rounds = "add_rows", "sort the terms by block of rows, add", True

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return tuple(terms.target for terms in self.sums)


Side = tuple[Tensor, ...]  # one list, or single tensors


@dataclass(frozen=True)
class RunArrays:
    """Vectors with an entry for each run. The packed tensors each take `each` runs, in order."""

    starts: Tensor
    items: Tensor | None  # which loose tensor it lies in, if there are several
    froms: Tensor
    lengths: Tensor | None  # if runs are repeated or cut
    each: Expr
    axis: int


@dataclass(frozen=True)
class MultiCopy(Sink):
    """Runs that lie anywhere in the `loose` tensors, and end to end in the `packed` ones.

    It gathers them, with zeros after the last. If it `adds`, a loose row is instead the sum of the
    packed rows that stand for it, and any tensor may be absent.
    """

    runs: RunArrays
    packed: Side
    loose: Side
    adds: bool = False

    schedule = "multi_copy"

    @property
    def rounds(self) -> bool:
        return self.adds

    @property
    def moves(self) -> tuple[Move, ...]:
        targets, sources = (self.loose, self.packed) if self.adds else (self.packed, self.loose)
        return tuple(Move(target, source) for target in targets for source in sources)


@dataclass(frozen=True)
class Partition(Copies):
    """A stable sort into buckets. The levels are groups, segments and elements, and `classify`
    gives only the `bucket`. A level that the YAML leaves out has one iteration, and no starts."""

    segments: Expr
    elements: Expr
    buckets: Expr
    segment_starts: Tensor | None = None
    element_starts: Tensor | None = None
    counts: Tensor | None = None
    destinations: Tensor | None = None
    chosen: Tensor | None = None
    spare: Tensor | None = None  # takes the destinations for the adjoint, if nothing else does

    schedule, passes = "partition", "count, place"
    grouped = positioned = lists_writes = True
    tiled = ("classify", "compute")
    fills = ("counts", "destinations", "spare", "chosen")

    def from_destinations(self, read: Callable[[Tensor], Expr]) -> Expr | None:
        """Reads whichever tensor has them."""
        if self.destinations and self.spare:
            return p.choice(self.destinations.present, read(self.destinations), read(self.spare))
        return read(tensor) if (tensor := self.destinations or self.spare) else None


@dataclass(frozen=True, kw_only=True)
class PartitionAndCompare(Partition):
    """If its counts are the `expected` ones, its kernel may set `agree` and not write them."""

    expected: Tensor
    agree: Expr

    @property
    def defines(self) -> Expr:
        return self.agree


# Whole tensors


@dataclass(frozen=True)
class CumulativeSum(Copies):
    """Running sums along the last size, in the tensor's own dtype. Element `j` of the target sums
    the source up to the boundary `j + shift`, or from there on if it runs `backward`."""

    rows: Expr
    backward: bool
    shift: int

    schedule, passes, rounds = "cumulative_sum", "sums of blocks, then running sums", True


@dataclass(frozen=True)
class AddUp(Sink):
    """Sums one or two gradients that no expression can read. An absent one counts as zeros.

    Each has as many elements as the total, in its order, but it may be one vector where the total
    is a list, or the reverse.
    """

    total: Tensor
    terms: tuple[Tensor, ...]

    schedule, rounds = "add_up", True

    @property
    def moves(self) -> tuple[Move, ...]:
        return tuple(Move(self.total, term) for term in self.terms)


@dataclass(frozen=True)
class UserPattern:
    """A pattern that a file brings along. `sources` has the text of each device's header."""

    name: str
    folder: Path
    sources: Mapping[str, str]
    values: Mapping[str, Kind]
    sizes: tuple[str, ...]
    reads: tuple[str, ...]
    writes: tuple[str, ...]


@dataclass(frozen=True)
class UserSink(Sink):
    pattern: UserPattern
    sizes: Mapping[str, Expr]
    tensors: Mapping[str, Tensor]

    schedule, passes = "user", "its own"
    flat = rounds = True

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return tuple(self.tensors[key] for key in self.pattern.writes)

    @property
    def moves(self) -> tuple[Move, ...]:
        """For all that is known, anything that it reads can reach anything that it writes."""
        return tuple(Move(t, self.tensors[key]) for t in self.outputs for key in self.pattern.reads)

    @property
    def has_cuda(self) -> bool:
        return "cuda" in self.pattern.sources
