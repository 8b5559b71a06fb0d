"""The calls of dropout and of recurrences, their peers, and their targets."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import PackedSequence, pack_sequence

from .product_peers import padded
from .product_workloads import Batch, Product, ProductWorkload
from .row_workloads import Function, eager


def _gated(batch: Batch) -> tuple[Any, ...]:
    x = batch.rows(batch.offsets()[-1])
    return x, torch.randn_like(x), batch.rows(), batch.rows(), 0.1, torch.tensor([2026])


def _gated_norm(x: Tensor, u: Tensor, weight: Tensor, bias: Tensor, p: float, _: Tensor) -> Tensor:
    return F.dropout(u * F.layer_norm(x, x.shape[1:], weight, bias), p)


@cache
def _compiled_norm() -> Function:
    return torch.compile(_gated_norm, fullgraph=True, dynamic=False)


def _decaying(batch: Batch) -> tuple[Any, ...]:
    offsets = batch.offsets()
    return batch.rows(offsets[-1]).sigmoid(), batch.rows(offsets[-1]), offsets


def _loop_over_time(a: Tensor, x: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """For bags that are not empty."""
    places, factors, terms = padded(offsets, a, x)
    h, states = torch.zeros_like(terms[:, 0]), []
    for factor, term in zip(factors.unbind(1), terms.unbind(1), strict=True):
        states.append(h := torch.addcmul(term, factor, h))
    out = torch.stack(states, 1).flatten(0, 1).index_select(0, places)
    return out, out.index_select(0, offsets[1:] - 1)


def _with_weights(batch: Batch) -> tuple[Any, ...]:
    offsets, layer = batch.offsets(), torch.nn.GRU(batch.width, batch.width).to(batch.dtype)
    return batch.rows(offsets[-1]), offsets, *(weight.detach() for weight in layer.parameters())


@lru_cache(maxsize=1)
def _packing(offsets: Tensor) -> PackedSequence:
    """Its data says which row goes to each place."""
    bags = torch.arange(int(offsets[-1])).split(offsets.diff().tolist())
    return pack_sequence([*bags], enforce_sorted=False)


def _packed_gru(x: Tensor, offsets: Tensor, *weights: Tensor) -> Sequence[Tensor]:
    """What `nn.GRU` calls. It takes `x` as packed already, so no time goes on reordering rows."""
    first = x.new_zeros(1, len(offsets) - 1, weights[1].size(1))
    sizes = _packing(offsets).batch_sizes
    return torch.gru(x, sizes, first, [*weights], True, 1, 0.0, x.requires_grad, False)


def _gru_of_bags(x: Tensor, offsets: Tensor, *weights: Tensor) -> tuple[Tensor, Tensor]:
    packing = _packing(offsets)
    out, final = _packed_gru(x[packing.data], offsets, *weights)
    return out[packing.data.argsort()], final[0, packing.unsorted_indices]


NORM = Product(
    "gated_norm",
    _gated,
    {"eager": _gated_norm, "compiled": lambda *given: _compiled_norm()(*given)},
    "examples/gated_norm.yaml",
    eager("gated_norm", "examples/references.py"),
)
LINEAR = Product("jagged_linear_recurrence", _decaying, {"a loop over time": _loop_over_time})
GRU = Product("gru", _with_weights, {"nn.GRU": _packed_gru}, "examples/gru.yaml", _gru_of_bags)

STATE = [
    ProductWorkload("gated norm", NORM, Batch(1024, 0, 100), 2, 1.5),
    ProductWorkload("linear recurrence", LINEAR, Batch(32, 1, 512), 5, 5),
    ProductWorkload("gru", GRU, Batch(256, 1, 100), 1.2, 1.5),
]


def _variations(workload: ProductWorkload) -> list[ProductWorkload]:
    batch = workload.batch
    batches = {
        "width 40": replace(batch, width=40),
        "width 96": replace(batch, width=96),
        "bfloat16": replace(batch, dtype=torch.bfloat16),
        "ten times": replace(batch, bags=10 * batch.bags),
    }
    if workload.product is not NORM:
        batches["one giant bag"] = replace(batch, bags=1, shortest=3000, longest=3000)
        batches["skewed"] = replace(batch, longest=8 * batch.longest, skewed=True)
    named = ((f"{workload.name}/{how}", one) for how, one in batches.items())
    return [replace(workload, name=name, batch=one) for name, one in named]


STATE_SHAPES = [variation for workload in STATE for variation in _variations(workload)]
