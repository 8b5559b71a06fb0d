"""The calls of attention and of matmuls by bag, their peers, and their targets."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from . import plain_products as plain
from . import product_peers as peers
from .row_workloads import Function, eager, fbgemm
from .workloads import log_normal


@dataclass(frozen=True)
class Batch:
    bags: int
    shortest: int
    longest: int
    width: int = 64
    heads: int = 4
    key_heads: int = 4
    dtype: torch.dtype = torch.float32
    skewed: bool = False  # log-normal lengths, whose mean is a sixteenth of the longest

    def offsets(self) -> Tensor:
        if self.skewed:
            lengths = log_normal(self.bags, self.longest / 16, 1.5)
        else:
            lengths = torch.randint(self.shortest, self.longest + 1, (self.bags,))
        return F.pad(lengths.clamp(self.shortest, self.longest).cumsum(0), (1, 0))

    def rows(self, *sizes: int | Tensor) -> Tensor:
        return torch.randn(*map(int, sizes), self.width).to(self.dtype)


@dataclass(frozen=True)
class Product:
    """An op, with its peers. They all take the same arguments.

    Results are compared with each peer's, unless there is a `judge`. That is for peers that draw
    random numbers of their own, or take their rows in another order.
    """

    op: str
    arguments: Callable[[Batch], tuple[Any, ...]]
    peers: Mapping[str, Function]
    file: str = "ops.yaml"
    judge: Function | None = None


@dataclass(frozen=True)
class ProductWorkload:
    """A target is how many times the speed of the best peer the op should reach."""

    name: str
    product: Product
    batch: Batch
    forward: float | None = None
    train: float | None = None


def _sequences(batch: Batch) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    offsets = batch.offsets()
    k, v = (batch.rows(offsets[-1], batch.key_heads) for _ in "kv")
    return batch.rows(offsets[-1], batch.heads), k, v, offsets


def _with_scale(batch: Batch) -> tuple[Any, ...]:
    return *_sequences(batch), batch.width**-0.5


def _causal(batch: Batch) -> tuple[Any, ...]:
    return *_sequences(batch), None, True


def _with_dropout(batch: Batch) -> tuple[Any, ...]:
    return *_causal(batch), None, None, None, 0.1, torch.tensor([2026])


def _dropping(peer: Function, *given: Any) -> Any:
    """Calls it with those of `_with_dropout`'s arguments that it takes."""
    return peer(*given[:6], dropout_p=given[9])


def _against_a_cache(queries: int, batch: Batch) -> tuple[Any, ...]:
    _, k, v, key_offsets = _sequences(batch)
    q = batch.rows(batch.bags * queries, batch.heads)
    return q, k, v, torch.arange(batch.bags + 1) * queries, key_offsets, True


def _with_window(batch: Batch) -> tuple[Any, ...]:
    targets = torch.randint(1, 17, (batch.bags,))
    return *_sequences(batch), batch.longest, batch.width**-0.5, targets, 256


def _with_times(batch: Batch) -> tuple[Any, ...]:
    """In whole minutes, no gap is so near the edge of a bucket that float32 would misplace it."""
    q, *others = _with_scale(batch)
    times = 1_700_000_000 + 60 * torch.randint(30, (len(q),)).cumsum(0)
    return q, *others, times, *(torch.randn(size).to(q.dtype) for size in (batch.longest, 128))


def _with_matrices(batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
    offsets = batch.offsets()
    return batch.rows(offsets[-1]), offsets, batch.rows(batch.bags, batch.width)


def _two_jagged(batch: Batch) -> tuple[Any, ...]:
    offsets = batch.offsets()
    return batch.rows(offsets[-1]), batch.rows(offsets[-1]), offsets, batch.longest


def _whole_and_in_blocks(attention: Function) -> dict[str, Function]:
    return {"matmuls for each bag": attention, "blocks": partial(attention, block=peers.BLOCK)}


_SDPA: dict[str, Function] = {"SDPA for each bag": peers.causal_sdpa}

SILU = Product(
    "causal_attention",
    _with_scale,
    _whole_and_in_blocks(peers.silu_attention),
    "examples/causal_attention.yaml",
)
SOFTMAX = Product("jagged_attention", _causal, _SDPA | _whole_and_in_blocks(peers.causal_softmax))
GROUPED = replace(SOFTMAX, peers=_SDPA)
DROPOUT = Product(
    "jagged_attention",
    _with_dropout,
    {who: partial(_dropping, peer) for who, peer in SOFTMAX.peers.items()},
    judge=eager("jagged_attention", "ops/products.py"),
)
HSTU = Product("hstu_attention", _with_window, {"blocks": peers.hstu_blocks})
BIASED = Product(
    "biased_attention",
    _with_times,
    _whole_and_in_blocks(peers.biased_attention),
    "benchmarks/biased_attention.yaml",
)
BMM = Product(
    "jagged_bmm",
    lambda batch: (*_with_matrices(batch), batch.rows(batch.bags)),
    {"addmm for each bag": peers.addmm_by_bag, "padded baddbmm": peers.padded_baddbmm},
)
DENSE_BMM = Product(
    "jagged_dense_bmm",
    lambda batch: (*_with_matrices(batch), batch.longest),
    {
        "mm for each bag": peers.mm_by_bag,
        "padded bmm": peers.padded_bmm,
        "FBGEMM": fbgemm("jagged_dense_bmm"),
    },
)
JAGGED_BMM = Product(
    "jagged_jagged_bmm",
    _two_jagged,
    {
        "mm for each bag": peers.transposed_mm_by_bag,
        "padded bmm": peers.padded_transposed_bmm,
        "FBGEMM": fbgemm("jagged_jagged_bmm"),
    },
)


def _cached(queries: int) -> Product:
    forms = _SDPA | {"matmuls for each bag": peers.causal_softmax}
    return Product("jagged_attention", partial(_against_a_cache, queries), forms)


_SHORT, _LONG, _WIDE = Batch(128, 1, 200), Batch(16, 1, 1024), Batch(12, 1, 1024, width=128)
_CACHE = Batch(32, 32, 1024)
_MATRICES, _SMALL_MATRICES = Batch(256, 0, 200, width=128), Batch(2048, 0, 16)

PRODUCTS = [
    ProductWorkload("silu/short", SILU, _SHORT, 2.6, 2.3),
    ProductWorkload("silu/long", SILU, _LONG, 3, 2.6),
    ProductWorkload("silu/wide", SILU, _WIDE, 2, 1.8),
    ProductWorkload("softmax/short", SOFTMAX, _SHORT, 1.7, 1.7),
    ProductWorkload("softmax/long", SOFTMAX, _LONG, 1.3, 1.3),
    ProductWorkload("softmax/wide", SOFTMAX, _WIDE, 1.3, 1.3),
    ProductWorkload("dropout/short", DROPOUT, _SHORT, 3, 2),
    ProductWorkload("dropout/long", DROPOUT, _LONG, 3, 2),
    ProductWorkload("hstu/window", HSTU, Batch(4, 2048, 2048), 2, 2),
    ProductWorkload("bias/distance and time", BIASED, Batch(32, 1, 512), 2, 2),
    ProductWorkload("cache/1 query", _cached(1), _CACHE, 2.4),
    ProductWorkload("cache/32 queries", _cached(32), _CACHE, 1.5),
    ProductWorkload("bmm/128 wide", BMM, _MATRICES, 1.4, 1.4),
    ProductWorkload("bmm/256 wide", BMM, Batch(64, 0, 400, width=256), 1.2, 1.2),
    ProductWorkload("bmm/short", BMM, _SMALL_MATRICES, 2.7, 2),
    ProductWorkload("fbgemm/jagged_dense_bmm", DENSE_BMM, Batch(512, 0, 50), 1, 1),
    ProductWorkload("fbgemm/jagged_jagged_bmm", JAGGED_BMM, Batch(512, 0, 50), 1, 1),
]


def _variations(name: str, giant: int, skewed: Batch) -> list[ProductWorkload]:
    """Of the workload with that name, whose targets they keep."""
    workload = next(one for one in PRODUCTS if one.name == name)
    batches = {
        "width 40": replace(workload.batch, width=40),
        "width 96": replace(workload.batch, width=96),
        "bfloat16": replace(workload.batch, dtype=torch.bfloat16),
        "one giant bag": replace(workload.batch, bags=1, shortest=giant, longest=giant),
        "skewed": replace(skewed, skewed=True),
    }
    kind = name.partition("/")[0]
    return [replace(workload, name=f"{kind}/{how}", batch=one) for how, one in batches.items()]


SHAPES = [
    *_variations("silu/long", 3000, Batch(64, 1, 2048)),
    *_variations("softmax/long", 3000, Batch(64, 1, 2048)),
    ProductWorkload(
        "softmax/grouped heads", GROUPED, replace(_LONG, heads=8, key_heads=2), 1.3, 1.3
    ),
    *_variations("bmm/128 wide", 25_000, replace(_MATRICES, longest=1600)),
]


def _plain(op: Function, batch: Batch) -> ProductWorkload:
    def arguments(batch: Batch) -> tuple[Any, ...]:
        return plain.arguments(op, batch.offsets().diff(), batch.width)

    product = Product(op.__name__, arguments, {"matmuls": op}, "benchmarks/plain_products.yaml")
    return ProductWorkload(f"plain/{op.__name__}", product, batch, 1, 1)


PLAIN = [
    _plain(plain.feed_forward, Batch(128, 0, 200, width=128)),
    _plain(plain.late_interaction, Batch(256, 1, 200, width=128)),
    _plain(plain.table_loss, Batch(64, 1, 200)),
    _plain(plain.convolution, Batch(256, 0, 200)),
    _plain(plain.cosine_attention, Batch(64, 1, 512)),
    _plain(plain.projected_attention, Batch(64, 1, 512)),
]
