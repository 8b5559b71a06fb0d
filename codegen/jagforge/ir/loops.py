"""What the front end, `derive` and the passes ask of a nest of loops."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import takewhile

from . import primitives as p
from .algebra import all_same
from .analysis import extent_of, implied, is_dense, variables
from .expr import Expr, substitute

LONGEST_PIECE = 64  # one thread runs a loop that is no longer, in its order


def loop_variables(*roots: Expr) -> list[Expr]:
    """The free variables, without those that run along a row."""
    return [var for var in variables(*roots) if var.op is p.INDEX]


def independent(levels: Sequence[Expr]) -> list[Expr]:
    """The fewest variables that identify an iteration: a row makes that of its segment needless."""
    return [var for var in levels if var not in implied(levels, set(levels) - {var})]


def dropped_loops(levels: Sequence[Expr], place: Expr) -> list[Expr]:
    """Those whose variables the place neither reads nor determines."""
    known = implied(levels, (var for var in levels if var.name in place.reads))
    return [var for var in levels if var not in known]


def extents_of(levels: Sequence[Expr]) -> dict[Expr, Expr] | None:
    """The variables that identify an iteration, each with its size in a tensor that has an element
    for each, if the host knows one. There is none where it would be far too large: for two jagged
    loops, or for a segment that another of the variables picks."""
    stated = independent(levels)
    sizes = {var: size for var in stated if (size := extent_of(var))}
    jagged = [var for var in stated if not is_dense(var)]
    is_picked = any(
        other.name in var.names for var in jagged for other in stated if other is not var
    )
    return sizes if len(sizes) == len(stated) and not (jagged[1:] or is_picked) else None


def iteration_number(levels: Sequence[Expr]) -> Expr:
    """Counts the iterations of a rectangular nest, in the order in which they run."""
    return p.at(levels, [level.stop for level in levels])


def covers(indices: Sequence[Expr], shape: tuple[Expr, ...]) -> bool:
    """Whether the indices are loop variables that name each element of the shape once."""
    return (
        all(index.op in p.LOOP_VARIABLES and is_dense(index) for index in indices)
        and len(set(indices)) == len(indices)
        and all_same(tuple(index.stop for index in indices), shape)
    )


def common_prefix(each: Sequence[tuple[Expr, ...]]) -> tuple[Expr, ...]:
    alike = takewhile(lambda exprs: len(set(exprs)) == 1, zip(*each, strict=False))
    return tuple(exprs[0] for exprs in alike)


def rows_of_segments(row: Expr, segment: Expr, start: Expr, stop: Expr) -> tuple[Expr, Expr]:
    """The range of `row` over all segments from `start` to `stop`."""
    # The minimum is always `start`. Written so, it is provably a valid index wherever `stop` is.
    ends = (p.measure(p.MIN, start, stop), stop)
    first, last = (substitute(row.start, {segment.name: end}) for end in ends)
    return first, last


def cut(var: Expr, length: int, piece_name: str, name: str) -> tuple[Expr, Expr]:
    """Two loops for a dense one: over pieces, of which the last may be empty, and within each."""
    piece = p.index(piece_name, p.add(p.measure(p.DIV, var.stop, p.const(length)), 1))
    first = p.mul(piece, length)
    return piece, p.index(name, p.measure(p.MIN, var.stop, p.add(first, length)), first)


def length_of_piece(var: Expr) -> int | None:
    """For the inner variable of a `cut`, or a counter that has its range."""
    if var.op is not p.INDEX or var.start.op is not p.MUL or var.stop.op is not p.MIN:
        return None
    length = var.start.args[1]
    is_cut = length.op is p.CONST and var.stop.args[1] is p.add(var.start, length)
    return int(length.value) if is_cut and 0 < length.value <= LONGEST_PIECE else None


def size_before_cut(var: Expr) -> Expr | None:
    """For the inner variable of a `cut`: the size that its pieces cover."""
    if not (length := length_of_piece(var)):
        return None
    piece, size = var.start.args[0], var.stop.args[0]
    if piece.op is not p.INDEX or variables(size):
        return None
    return size if cut(p.index(var.name, size), length, piece.name, var.name)[0] is piece else None
