"""The passes that turn the front end's graph into one that the back end only has to print."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from weakref import WeakKeyDictionary

from ..ir.bufferize import bufferize
from ..ir.graph import Op
from .accumulate import accumulate
from .carry import carry_checks, distrust
from .checks import split_checks
from .clearing import carry_clears
from .column_sums import join_column_sums
from .expand import insert_checks, insert_scans
from .filters import mark_filters
from .inline import inline
from .layers import keep_layers
from .precompute import precompute
from .products import tile_products
from .projections import project_keys
from .prove import prove
from .recurrences import check_states, hoist_products, prepare_recurrences
from .rounding import round_for_results
from .schedule import schedule
from .segments import share_starts
from .shortcuts import take_shortcuts
from .updates import check_places, separate_updates, updates_last

# These come first, and once for each op: all other stages know only the steps that they leave.
EXPANSIONS: tuple[Callable[[Op], Op], ...] = (
    insert_scans,
    insert_checks,
    check_places,
    hoist_products,
    check_states,
    project_keys,
    keep_layers,
    round_for_results,
)

PASSES: tuple[Callable[[Op], Op], ...] = (
    distrust,
    prove,
    share_starts,
    inline,
    mark_filters,
    split_checks,
    separate_updates,
    prepare_recurrences,
    tile_products,
    precompute,
    accumulate,
    split_checks,  # of the sums of integers that `accumulate` has made
    join_column_sums,
    take_shortcuts,
    schedule,
    updates_last,
    carry_checks,
    carry_clears,
    bufferize,
)

_lowered: WeakKeyDictionary[Op, Op] = WeakKeyDictionary()


def expanded(op: Op) -> Op:
    for run in EXPANSIONS:
        op = run(op)
    return op


def stages(op: Op) -> Iterator[tuple[str, Op]]:
    """The graph as `read_spec` gives it, and after each of `PASSES`."""
    yield "front end", op
    for run in PASSES:
        op = run(op)
        yield run.__name__, op


def lowered(op: Op) -> Op:
    if op not in _lowered:
        *_, (_, _lowered[op]) = stages(op)
    return _lowered[op]
