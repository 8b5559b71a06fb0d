"""The patterns that a step can use, by name."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ...diagnostics import AlreadyReported
from ...model import Step, UserPattern
from ..step import COMMON_KEYS, StepReader
from . import cumulative, elementwise, partition, ragged, rows, segments, user


@dataclass(frozen=True)
class Pattern:
    read: Callable[[StepReader], Step]
    own_keys: tuple[str, ...]

    @property
    def keys(self) -> tuple[str, ...]:
        return (*COMMON_KEYS, *self.own_keys)


PATTERNS = {
    "map": Pattern(elementwise.read_map, ("write",)),
    "scatter": Pattern(elementwise.read_scatter, ("at", "write")),
    "segment_copy": Pattern(
        segments.read_copy,
        ("from", "length", "pad_to", "fill", "merge", "lengths_into", "total", "copy"),
    ),
    "segment_sum": Pattern(segments.read_sum, ("from", "length", "add")),
    "segment_map": Pattern(ragged.read_map, ("total", "write")),
    "segment_reduce": Pattern(ragged.read_reduce, (*ragged.OPERATIONS, "write")),
    "cumulative_sum": Pattern(cumulative.read, ("of", "sums", "into")),
    "segment_scatter_add": Pattern(segments.read_scatter_add, ("segment", "of", "add")),
    "partition": Pattern(
        partition.read,
        ("bucket", "buckets", "counts_into", "write", "copy", "destination_into", "bucket_into"),
    ),
    "row_gather": Pattern(rows.read_gather, ("from", "into")),
    "row_scatter_add": Pattern(rows.read_scatter_add, ("from", "into")),
}


def user_pattern(declared: UserPattern | None) -> Pattern:
    if declared is None:
        raise AlreadyReported
    keys = (*declared.values, *declared.sizes, *declared.reads, *declared.writes)
    return Pattern(partial(user.read_step, declared), keys)
