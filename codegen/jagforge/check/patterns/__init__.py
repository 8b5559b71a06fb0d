"""The patterns that a step can use, by name."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ...model import Step
from ..step import COMMON_KEYS, StepReader
from . import elementwise, partition, rows, segments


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
        segments.read_copy, ("from", "length", "lengths_into", "total", "copy")
    ),
    "segment_scatter_add": Pattern(segments.read_scatter_add, ("segment", "of", "add")),
    "partition": Pattern(
        partition.read,
        ("bucket", "buckets", "counts_into", "write", "copy", "destination_into", "bucket_into"),
    ),
    "row_gather": Pattern(rows.read_gather, ("from", "into")),
    "row_scatter_add": Pattern(rows.read_scatter_add, ("from", "into")),
}
