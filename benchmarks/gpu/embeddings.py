"""The workloads of embedding tables, at 65,536 bags: the lookup, and the update by itself."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from jagforge_tables import Optimizer, batches, kernels
from jagforge_tables.lookup import Lookup, Update, Uses

from ..embeddings import ONE_ID, ZIPF, Tables
from ..row_workloads import Function
from .goal import DEVICE, REHEARSAL, Arguments, Goal, Peer, compiled

_RATE, _EPS = 0.5, 1e-4  # a step as large as the weights, so that a wrong one shows
_OPTIMIZERS: dict[str, dict[str, float]] = {"sgd": {}, "rowwise_adagrad": {"eps": _EPS}}
_USUAL = [replace(ONE_ID, widths=(64,) * 32), replace(ZIPF, batch=8192)]
_TINY = [replace(own, widths=(8,) * 2, rows=9, batch=2) for own in _USUAL]


def _optimizer(name: str) -> Optimizer:
    (optimizer := Optimizer(name, None, _RATE, **_OPTIMIZERS[name])).load()
    return optimizer


def load() -> None:
    """Compiles all that these workloads need."""
    kernels.load_lookups()
    for name in _OPTIMIZERS:
        _optimizer(name)


def _lookup(tables: Tables) -> Lookup:
    kernels.load_lookups()
    count, widths = len(tables.widths), list(tables.widths)
    blocks = batches.side_by_side([*range(count)], widths, tables.batch)
    return Lookup([tables.rows] * count, widths, "sum", blocks, False, None)


def _weight(tables: Tables) -> Tensor:
    return torch.randn(len(tables.widths) * tables.rows, tables.widths[0], dtype=tables.dtype)


def _rows_of(tables: Tables, ids: Tensor) -> Tensor:
    """Among the rows of all tables, as `[features, batch, ids in a bag]`."""
    first = torch.arange(len(tables.widths), device=ids.device) * tables.rows
    return ids.view(len(first), tables.batch, -1) + first[:, None, None]


def _lookup_goal(tables: Tables) -> Goal:
    def ours() -> Function:
        run = _lookup(tables).run
        return lambda w, ids, offsets: run(w.view(-1), ids, offsets, None).view(tables.batch, -1)

    def plain(weight: Tensor, ids: Tensor, _offsets: Tensor) -> Tensor:
        return F.embedding(_rows_of(tables, ids), weight).float().sum(2).transpose(0, 1).flatten(1)

    def traffic(arguments: Arguments, pooled: Tensor) -> int:
        weight, ids, _ = arguments
        return int(len(_rows_of(tables, ids).unique()) * weight[0].nbytes + pooled.nbytes)

    return Goal(
        f"tables/{tables.name}, {str(tables.dtype).removeprefix('torch.')}, lookup",
        *(ours, "forward", lambda: (_weight(tables), *tables.draw(DEVICE)), plain),
        traffic=traffic,
        of_copy=0.7,
        peers=[Peer("compiled", lambda *_: compiled(plain), 1, compiles=True)],
    )


def _update_goal(tables: Tables, name: str) -> Goal:
    """The first call is compared. It changes `weight`, of which `first` is a copy."""
    width = tables.widths[0]

    def arguments() -> Arguments:
        weight, grad = _weight(tables), torch.randn(tables.batch, sum(tables.widths))
        return weight, weight.clone(), grad, *tables.draw(DEVICE)

    def ours() -> Function:
        lookup, optimizer = _lookup(tables), _optimizer(name)
        zeros = partial(torch.zeros, device=DEVICE)
        states = {state: zeros(sum(lookup.rows)) for state in optimizer.state_names}
        update, count = Update(optimizer, states, False), zeros(1, dtype=torch.int64)
        rate = zeros(1, dtype=torch.float64) + _RATE

        def step(weight: Tensor, _first: Tensor, grad: Tensor, *bags: Tensor) -> Tensor:
            Uses.of(lookup, grad, *bags).step(update, weight.view(-1), None, rate, count)
            return weight

        return step

    def added(into: Tensor, grad: Tensor, ids: Tensor, times: float) -> Tensor:
        rows = _rows_of(tables, ids)
        each = grad.view(tables.batch, -1, 1, width).transpose(0, 1).expand(*rows.shape, width)
        return into.index_add_(0, rows.flatten(), each.reshape(-1, width), alpha=times)

    def plain(
        _weight: Tensor, first: Tensor, grad: Tensor, ids: Tensor, _offsets: Tensor
    ) -> Tensor:
        total = added(torch.zeros_like(first), grad, ids, 1)
        size = 1 if name == "sgd" else total.square().mean(1, keepdim=True).sqrt() + _EPS
        return first - _RATE * total / size

    def with_atomics(_weight: Tensor, first: Tensor, *_: Any) -> Function:
        own, add = first.clone(), compiled(added)
        return lambda _weight, _first, grad, ids, _offsets: add(own, grad, ids, -_RATE)

    def traffic(given: Arguments, _: Tensor) -> int:
        weight, _first, grad, ids, _offsets = given
        return int(2 * len(_rows_of(tables, ids).unique()) * weight[0].nbytes + grad.nbytes)

    return Goal(
        *(f"tables/{tables.name}, {name} update", ours, "forward", arguments, plain),
        traffic=traffic,
        of_copy=0.7,
        peers=[Peer("compiled", with_atomics, 1, compiles=True)] if name == "sgd" else [],
    )


_SETS = _TINY if REHEARSAL else _USUAL
GOALS = [
    *(
        _lookup_goal(replace(own, dtype=t))
        for own in _SETS
        for t in (torch.float32, torch.bfloat16)
    ),
    *(_update_goal(own, name) for own in _SETS for name in _OPTIMIZERS),
]
