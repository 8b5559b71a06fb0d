"""The workloads of the ops that permute, bucketize, select, join and split.

Their floats are float32, in which the sums of their gradients are exact.
"""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..move_workloads import MOVES
from ..row_workloads import LONGEST, Batch, Function, eager, fbgemm
from ..workloads import log_normal, uniform
from .goal import REHEARSAL, Arguments, Goal, Mode, Peer, bytes_in

_HAS_FBGEMM = not REHEARSAL and importlib.util.find_spec("fbgemm_gpu") is not None
_BLOCKS = 64  # of columns, in a regrouping


def _n(size: int) -> int:
    return max(size // 8000, 2) if REHEARSAL else size


def _sources(lengths: Tensor, picks: Tensor) -> Tensor:
    """Where each row of the picked segments comes from."""
    new_lengths = lengths[picks]
    shifts = (lengths.cumsum(0)[picks] - new_lengths.cumsum(0)).repeat_interleave(new_lengths)
    return shifts + torch.arange(len(shifts))


def _segments(lengths: Tensor, *, weighted: bool = False) -> Arguments:
    total = int(lengths.sum())
    order, ids = torch.randperm(len(lengths)).int(), torch.randint(1 << 30, (total,))
    return order, lengths, ids, torch.rand(total) if weighted else None, total


def _permuted(order: Tensor, lengths: Tensor, ids: Tensor, weights: Tensor | None, _: int) -> Any:
    sources = _sources(lengths.view(len(lengths), -1).sum(1), order)
    return lengths[order], ids[sources], None if weights is None else weights[sources]


def _ids() -> Arguments:
    lengths, block_sizes = uniform(32 * _n(76_500), 40), torch.full((32,), 1_250_000)
    return lengths, torch.randint(10_000_000, (int(lengths.sum()),)), False, False, block_sizes, 8


def _bucketized(lengths: Tensor, ids: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    """All blocks have one size, and no id is past them."""
    *_, block_sizes, ranks = options
    bags = ids // block_sizes[0] * len(lengths) + torch.repeat_interleave(lengths)
    new_ids = (ids % block_sizes[0])[bags.argsort(stable=True)]
    return bags.bincount(minlength=ranks * len(lengths)), new_ids


def _groups() -> Arguments:
    rows = _n(4096)
    tables = [torch.rand(rows, 512) for _ in range(_n(32))]
    return tables, [torch.randint(rows, (rows,)) for _ in tables]


def _from_groups(tables: Sequence[Tensor], picks: Sequence[Tensor]) -> list[Tensor]:
    return [table.index_select(0, own) for table, own in zip(tables, picks, strict=True)]


def _tables(count: int, rows: int) -> Arguments:
    """It picks as many rows from each table as that has."""
    inputs, picks = torch.rand(count * rows * 128), torch.randint(rows, (count * rows,))
    return inputs, picks, [rows] * count, [rows] * count, [128] * count, False


def _from_tables(inputs: Tensor, picks: Tensor, counts: list[int], *_: Any) -> Tensor:
    tables = inputs.view(len(counts), counts[0], -1).unbind()
    return torch.cat(_from_groups(tables, picks.split(counts))).flatten()


def _picked_bags() -> Arguments:
    lengths = uniform(_n(20_000), LONGEST)
    picks = torch.randint(len(lengths), lengths.shape)
    return Batch().rows(lengths.sum()), lengths, picks, int(lengths[picks].sum())


def _from_bags(values: Tensor, lengths: Tensor, picks: Tensor, _: int) -> tuple[Tensor, Tensor]:
    return values.index_select(0, _sources(lengths, picks)), lengths[picks]


_JOIN, _SPLIT = (
    next(one for one in MOVES if one.op == f"jagged_{op}") for op in ("concat", "split")
)
_PARTS = Batch(_n(20_000))


def _joined() -> Arguments:
    values, offsets = _SPLIT.arguments(_PARTS)
    return values, offsets, [int(own[-1]) for own in offsets]


def _split(values: Tensor, offsets: list[Tensor], _: list[int]) -> Any:
    return _SPLIT.peers["index_select"].function(values, offsets)


def _regrouping() -> Arguments:
    """Blocks of 64 columns go from two tensors to two others, in a random order."""
    half, places = _BLOCKS // 2, torch.arange(_BLOCKS)
    taken, widths = torch.randperm(_BLOCKS), [half * 64] * 2
    columns = (taken // half, places // half, taken % half * 64, places % half * 64)
    permutes = torch.stack([*columns, torch.full_like(places, 64), torch.zeros_like(places)], 1)
    shapes = torch.tensor(widths).int()
    return [torch.randn(_n(16_384), n) for n in widths], permutes.int(), shapes, shapes, widths


def _regrouped(pooled: list[Tensor], permutes: Tensor, *rest: Any) -> Any:
    return eager("permute_multi_embedding", "ops/regrouping.py")(pooled, permutes, rest[-1])


def _goal(
    name: str, op: str, arguments: Callable[[], Arguments], plain: Function, microseconds: float = 0
) -> Goal:
    """With no time to reach, its target is a share of a copy's speed."""
    in_fbgemm = _HAS_FBGEMM and op not in (_JOIN.op, _SPLIT.op)
    return Goal(
        *(name, op, "forward", arguments, plain),
        exact=True,
        traffic=lambda _, results: 2 * bytes_in(results),
        microseconds=microseconds,
        of_copy=0 if microseconds else 0.8,
        peers=[Peer("FBGEMM", lambda *_: fbgemm(op))] if in_fbgemm else [],
    )


def _permute(name: str, lengths: Callable[[], Tensor], microseconds: float = 0) -> Goal:
    op = "permute_1D_sparse_data"
    return _goal(f"permute/{name}", op, lambda: _segments(lengths()), _permuted, microseconds)


def _in_modes(goal: Goal, second: Mode = "backward") -> list[Goal]:
    return [replace(goal, name=f"{goal.name}, {mode}", mode=mode) for mode in (goal.mode, second)]


def _many_tables() -> Goal:
    arguments = partial(_tables, _n(1024), 100)
    goal = _goal("batch/1,024 tables", "batch_index_select_dim0", arguments, _from_tables)
    peers = [Peer("PyTorch", lambda *_: _from_tables, 3), *goal.peers]
    return replace(goal, of_copy=0.7, peers=peers)


_OF_256_MB: dict[str, tuple[str, Callable[[], Arguments], Function]] = {
    "permuted weights": (
        "permute_1D_sparse_data",
        lambda: _segments(uniform(_n(64_000), 2000), weighted=True),
        _permuted,
    ),
    "group": ("group_index_select_dim0", _groups, _from_groups),
    "batch": ("batch_index_select_dim0", partial(_tables, _n(64), _n(8192)), _from_tables),
    "select": ("jagged_index_select", _picked_bags, _from_bags),
    "join": (_JOIN.op, partial(_JOIN.arguments, _PARTS), _JOIN.peers["index_copy_"].function),
    "split": (_SPLIT.op, _joined, _split),
    "regroup": ("permute_multi_embedding", _regrouping, _regrouped),
}

GOALS = [
    _permute("103,000 of 2", lambda: uniform(_n(103_000), 4), 40),
    _permute("612,864 of 2", lambda: uniform(_n(612_864), 4), 60),
    _goal(
        "permute_2D/448 of 512",
        "permute_2D_sparse_data",
        lambda: _segments(uniform(_n(448) * _n(512), 64).view(_n(448), -1)),
        _permuted,
        80,
    ),
    _goal("bucketize/49 million", "block_bucketize_sparse_features", _ids, _bucketized, 1500),
    _permute("320 MB, even", lambda: uniform(_n(40_000), 2000)),
    _permute("320 MB, aligned", lambda: 2 * uniform(_n(40_000), 1000)),
    _permute("320 MB, of 32", lambda: uniform(_n(1_250_000), 64)),
    _permute("320 MB, skewed", lambda: log_normal(_n(4000), 10_000, 6)),
    *(one for name, how in _OF_256_MB.items() for one in _in_modes(_goal(f"{name}/256 MB", *how))),
    *_in_modes(_many_tables(), "train"),
]
