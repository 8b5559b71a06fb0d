"""One call of the tables, and its backward."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from .batches import Blocks
from .optimizer import Optimizer

_STALE = (
    "the gradient of weights needs rows that the backward of another call has updated; "
    "pass all features in one call"
)


@dataclass(frozen=True)
class Lookup:
    """All of a call but its tensors. Unpooled, each block has one bag: all ids of its feature."""

    rows: list[int]
    widths: list[int]
    pooling: str | None
    blocks: Blocks
    is_variable: bool
    max_gradient: float | None

    def run(self, weight: Tensor, ids: Tensor, offsets: Tensor, weights: Tensor | None) -> Tensor:
        ops, blocks, averages = torch.ops.jagforge_tables, self.blocks, self.pooling == "mean"
        common = (weight, ids, offsets, weights, self.rows, self.widths)
        if self.pooling is None:
            sizes = (self.rows, self.widths[0], blocks.tables)
            found = ops.look_up.default(weight, ids, offsets, *sizes)
        elif self.is_variable:
            listed = (blocks.tables, blocks.batches, blocks.first_bags())
            tables, batches, first_bags = (blocks.as_in_the_result(own) for own in listed)
            found = ops.pool_blocks.default(*common, tables, averages, batches, first_bags)
        else:
            found = ops.pool.default(*common, blocks.tables, averages, blocks.batches[0])
        return cast(Tensor, found)


@dataclass(frozen=True)
class Uses:
    """A call's gradient, by the uses of rows, as `table_step` takes it."""

    grads: Tensor
    keys: Tensor
    places: Tensor
    shares: Tensor | None
    sizes: tuple[list[int], list[int], int, int]  # the rows, the widths, the span and the unit

    @staticmethod
    def of(lookup: Lookup, grad: Tensor, ids: Tensor, offsets: Tensor) -> Uses:
        # Places count in a unit that divides all widths, which tells CUDA that rows are aligned.
        blocks, span, unit = lookup.blocks, max(*lookup.rows, 1), math.gcd(*lookup.widths)
        origins, strides = ([at // unit for at in own] for own in (blocks.origins, blocks.strides))
        keys, places, shares = torch.ops.jagforge_tables.uses.default(
            ids, offsets, span, blocks.tables, blocks.batches, origins, strides,
            lookup.pooling == "mean",
        )  # fmt: skip
        if lookup.pooling is None:
            places = torch.arange(ids.size(0), device=ids.device)
        if lookup.max_gradient is not None:
            grad = grad.clamp(-lookup.max_gradient, lookup.max_gradient)
        return Uses(
            grad.reshape(-1), keys, places, shares, (lookup.rows, lookup.widths, span, unit)
        )

    def times_shares(self, values: Tensor | None) -> Tensor | None:
        if values is None or self.shares is None:
            return self.shares if values is None else values
        return values * self.shares

    def gradient_of_weights(self, weight: Tensor) -> Tensor | None:
        score = torch.ops.jagforge_tables.score_uses.default
        return self.times_shares(score(weight, self.grads, self.keys, self.places, *self.sizes))

    def step(
        self, update: Update, weight: Tensor, weights: Tensor | None, rate: Tensor, count: Tensor
    ) -> None:
        scales, states = self.times_shares(weights), update.states
        tensors = (weight, self.grads, self.keys, self.places, scales, rate, count)
        update.optimizer(*tensors, *self.sizes, update.is_stochastic, **states)


@dataclass(frozen=True)
class Update:
    optimizer: Optimizer
    states: dict[str, Tensor]
    is_stochastic: bool


class Fused(Function):
    """Its backward updates the tables, unless they are frozen and so have no `update`."""

    @staticmethod
    def forward(
        ctx: Any,
        lookup: Lookup,
        update: Update | None,
        weight: Tensor,
        ids: Tensor,
        offsets: Tensor,
        weights: Tensor | None,
        rate: Tensor,
        count: Tensor,
        _anchor: Tensor,
    ) -> Tensor:
        # The rows themselves are needed only for the gradient of `weights`.
        ctx.save_for_backward(ids, offsets, weights, weight if ctx.needs_input_grad[5] else None)
        ctx.lookup, ctx.update, ctx.weight, ctx.count = lookup, update, weight, count
        ctx.rate, ctx.first_count = rate.clone(), count.clone() if ctx.needs_input_grad[5] else None
        return lookup.run(weight, ids, offsets, weights)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.needs_input_grad[5]:  # within a compiled graph, no version counter would tell
            torch._assert_async(ctx.count == ctx.first_count, _STALE)
        ids, offsets, weights, unchanged = ctx.saved_tensors
        uses = Uses.of(ctx.lookup, grad, ids, offsets)
        of_weights = None if unchanged is None else uses.gradient_of_weights(unchanged)
        if ctx.update is not None:
            uses.step(ctx.update, ctx.weight, weights, ctx.rate, ctx.count)
            ctx.count.add_(1)
        return None, None, None, None, None, of_weights, None, None, grad.new_zeros(0)


class Dense(Function):
    """The gradient of the tables is a step of SGD from zeros, at the rate -1."""

    @staticmethod
    def forward(
        ctx: Any,
        lookup: Lookup,
        sgd: Update | None,
        weight: Tensor,
        ids: Tensor,
        offsets: Tensor,
        weights: Tensor | None,
    ) -> Tensor:
        ctx.save_for_backward(ids, offsets, weights, weight if ctx.needs_input_grad[5] else None)
        ctx.lookup, ctx.sgd, ctx.size, ctx.dtype = lookup, sgd, weight.size(0), weight.dtype
        return lookup.run(weight, ids, offsets, weights)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        ids, offsets, weights, unchanged = ctx.saved_tensors
        uses = Uses.of(ctx.lookup, grad, ids, offsets)
        of_weights = None if unchanged is None else uses.gradient_of_weights(unchanged)
        if not ctx.needs_input_grad[2]:
            return None, None, None, None, None, of_weights
        total = grad.new_zeros(ctx.size, dtype=ctx.dtype)
        rate = grad.new_full((1,), -1.0, dtype=torch.float64)
        uses.step(ctx.sgd, total, weights, rate, grad.new_zeros(1, dtype=torch.int64))
        return None, None, total, None, None, of_weights
