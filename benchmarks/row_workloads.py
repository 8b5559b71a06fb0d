"""The calls of the ops that compute on rows, their peers, and their targets."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

import jagforge
from devtools import ROOT
from jagforge.reference.user_code import function_in

from .cpu import peer
from .workloads import uniform

Function = Callable[..., Any]
LONGEST = 100
SAMPLES = 128  # ids for each query


@dataclass(frozen=True)
class Batch:
    bags: int = 4096
    width: int = 64
    dtype: torch.dtype = torch.float32
    one_giant: bool = False  # all rows are in one of the bags
    shrink: int = 1  # divides the rows of its tables

    def offsets(self) -> Tensor:
        lengths = uniform(self.bags, LONGEST)
        if self.one_giant:
            lengths = torch.tensor([0, int(lengths.sum()), 0])
        return F.pad(lengths.cumsum(0), (1, 0))

    def rows(self, *sizes: int | Tensor) -> Tensor:
        return torch.randn(*map(int, sizes), self.width).to(self.dtype)


@dataclass(frozen=True)
class Peer:
    """It takes the op's arguments. A target is how many times its speed the op should reach."""

    function: Function
    forward: float | None = None
    train: float | None = None


@dataclass(frozen=True)
class RowWorkload:
    op: str
    arguments: Callable[[Batch], tuple[Any, ...]]
    peers: Mapping[str, Peer]
    batch: Batch = field(default_factory=Batch)
    variant: str = ""
    example: str = ""  # the file in examples/ that has the op, unless it is shipped
    trains: bool = True

    @property
    def name(self) -> str:
        return f"{self.op}/{self.variant}" if self.variant else self.op

    def ours(self) -> Function:
        ops = (
            jagforge.load(ROOT / "examples" / self.example) if self.example else torch.ops.jagforge
        )
        function: Function = getattr(ops, self.op)
        return function


def eager(op: str, file: str = "ops/rows.py") -> Function:
    return function_in(ROOT / file, op)


def compiled(op: str, file: str = "ops/rows.py") -> Function:
    """Inductor writes its code for the number of threads, and compiles again when that changes."""

    @cache
    def made() -> Function:
        return torch.compile(eager(op, file), fullgraph=True, dynamic=False)

    return lambda *arguments: made()(*arguments)


def fbgemm(op: str) -> Function:
    return lambda *arguments: getattr(peer(), op)(*arguments)


def _bags(batch: Batch) -> tuple[Tensor, Tensor]:
    offsets = batch.offsets()
    return batch.rows(offsets[-1]), offsets


def _distinct_bags(batch: Batch) -> tuple[Tensor, Tensor]:
    """Of equal maxima, the peer gives each a share of the gradient."""
    values, offsets = _bags(batch)
    return torch.randperm(values.numel()).view_as(values).add(1).to(values.dtype), offsets


def _segment_reduce(how: str, values: Tensor, offsets: Tensor) -> Tensor:
    return torch.segment_reduce(values, how, offsets=offsets, unsafe=True, initial=0)


def _softmax(batch: Batch) -> tuple[Any, ...]:
    values, offsets = _bags(batch)
    return values, offsets, int(offsets.diff().max())


def _lookups(batch: Batch) -> tuple[Any, ...]:
    offsets = batch.offsets()
    count = int(offsets[-1])
    weights = torch.rand(count).to(batch.dtype)
    table = batch.rows(100_000 // batch.shrink)
    return table, torch.randint(len(table), (count,)), offsets, weights


def _few_lookups(batch: Batch) -> tuple[Any, ...]:
    """Nearly all of the table's gradient is zeros."""
    table, offsets = batch.rows(10_000_000 // batch.shrink), torch.arange(0, 1001, 10)
    return table, torch.randint(len(table), (1000,)), offsets, torch.rand(1000).to(batch.dtype)


def _embedding_bag(table: Tensor, ids: Tensor, offsets: Tensor, weights: Tensor) -> Tensor:
    return F.embedding_bag(
        ids, table, offsets, mode="sum", per_sample_weights=weights, include_last_offset=True
    )


def _attention(batch: Batch) -> tuple[Any, ...]:
    keys, offsets = _bags(batch)
    return batch.rows(len(offsets) - 1), keys, batch.rows(len(keys)), offsets, batch.width**-0.5


def _samples(batch: Batch) -> tuple[Any, ...]:
    queries, table = batch.rows(batch.bags), batch.rows(20_000 // batch.shrink)
    return queries, table, torch.randint(len(table), (batch.bags, SAMPLES))


def _with_dense(batch: Batch) -> tuple[Any, ...]:
    values, offsets = _bags(batch)
    return values, [offsets], batch.rows(len(offsets) - 1, LONGEST)


def _positions(batch: Batch) -> tuple[Any, ...]:
    return *_bags(batch), batch.rows(LONGEST)


def _norms(batch: Batch) -> tuple[Any, ...]:
    return _bags(batch)[0], batch.rows(), batch.rows()


def _histories(batch: Batch) -> tuple[Any, ...]:
    """Events are up to 8 hours apart, so that most rows of the second table are used."""
    values, offsets = _bags(batch)
    seconds = torch.randint(8 * 3600, (len(values),)).cumsum(0)
    return values, offsets.diff(), seconds, batch.rows(LONGEST), batch.rows(128)


def _heads(batch: Batch) -> tuple[Any, ...]:
    values, offsets = _bags(batch)
    return torch.randn(2 * batch.bags, LONGEST).to(batch.dtype), values, offsets


def _pooling(how: str) -> RowWorkload:
    peers = {"segment_reduce": Peer(partial(_segment_reduce, how), 3, 2)}
    return RowWorkload(f"jagged_{how}", _distinct_bags if how == "max" else _bags, peers)


def _beside_fbgemm(op: str, arguments: Callable[[Batch], Any], *targets: float) -> RowWorkload:
    return RowWorkload(op, arguments, {"FBGEMM": Peer(fbgemm(op), *targets)})


_EXAMPLES = "examples/references.py"

ROWS = [
    *map(_pooling, ("sum", "mean", "max")),
    _beside_fbgemm("jagged_softmax", _softmax, 8, 5),
    RowWorkload("gather_pool", _lookups, {"embedding_bag": Peer(_embedding_bag, 1, 2.3)}),
    RowWorkload(
        "target_attention",
        _attention,
        {
            "eager": Peer(eager("target_attention"), 4, 3.3),
            "compiled": Peer(compiled("target_attention"), 1.2, 1.2),
        },
    ),
    RowWorkload(
        "gather_dot",
        _samples,
        {
            "eager": Peer(eager("gather_dot"), 6, 6),
            "compiled": Peer(compiled("gather_dot"), 1.1, 2),
        },
    ),
    *(
        _beside_fbgemm(f"jagged_dense_elementwise_{what}", _with_dense, 1.5, 1.5)
        for what in ("add_jagged_output", "mul", "add")
    ),
    _beside_fbgemm("batched_dense_vec_jagged_2d_mul", _heads, 1, 1),
    RowWorkload(
        "add_position_embeddings",
        _positions,
        {"eager": Peer(eager("add_position_embeddings"), 1, 1)},
    ),
    RowWorkload(
        "gather_pool",
        _few_lookups,
        {"embedding_bag": Peer(_embedding_bag, train=1)},
        Batch(width=8),
        variant="1,000 ids into 10 million rows",
    ),
    RowWorkload(
        "layer_norm",
        _norms,
        {"F.layer_norm": Peer(eager("layer_norm", _EXAMPLES), 1, 1)},
        example="layer_norm.yaml",
    ),
    RowWorkload(
        "swish_layer_norm",
        _norms,
        {"compiled": Peer(compiled("swish_layer_norm", _EXAMPLES), 1.4, 1.2)},
        example="layer_norm.yaml",
    ),
    RowWorkload(
        "add_timed_embeddings",
        _histories,
        {"compiled": Peer(compiled("add_timed_embeddings", _EXAMPLES), 1.4, 1.2)},
        example="add_timed_embeddings.yaml",
    ),
]

# All have about as many elements, so that a cliff shows in their times.
_SHAPES = {
    "width 64": Batch(1024),
    "width 4": Batch(16384, 4),
    "width 50": Batch(1310, 50),
    "width 512": Batch(128, 512),
    "bfloat16": Batch(1024, dtype=torch.bfloat16),
    "one giant bag": Batch(1024, one_giant=True),
}


def _reshaped(workload: RowWorkload, variant: str) -> RowWorkload:
    """Beside its first peer alone."""
    who, first = next(iter(workload.peers.items()))
    peers = {who: Peer(first.function)}
    return replace(workload, peers=peers, batch=_SHAPES[variant], variant=variant)


SHAPES = [
    _reshaped(workload, variant)
    for workload in ROWS
    if workload.op in ("jagged_sum", "jagged_softmax", "gather_pool", "target_attention")
    and not workload.variant
    for variant in _SHAPES
]
