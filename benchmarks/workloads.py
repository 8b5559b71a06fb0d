"""The calls that the benchmarks time, each with its plain PyTorch form where one is natural."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Call:
    """`run` takes an op namespace, such as `torch.ops.jagforge` or `torch.ops.fbgemm`."""

    run: Callable[[Any], Any]
    plain: Callable[[], Any] | None = None


@dataclass(frozen=True)
class Workload:
    name: str
    make: Callable[[], Call]
    target: float | None = None
    alone: float = 1  # the target on one thread


def uniform(count: int, most: int) -> Tensor:
    return torch.randint(most + 1, (count,))


def log_normal(count: int, mean: float, sigma: float = 1.0) -> Tensor:
    sizes = torch.empty(count, dtype=torch.float64).log_normal_(0, sigma)
    return (sizes * (mean / sizes.mean())).long()


def permute(
    lengths: Tensor,
    *,
    weights: torch.dtype | None = None,
    ids: torch.dtype = torch.int64,
    sized: bool = False,
) -> Call:
    total = int(lengths.sum())
    order = torch.randperm(len(lengths)).int()
    lengths = lengths.to(ids)
    values = torch.randint(1 << 30, (total,), dtype=ids)
    scores = None if weights is None else torch.rand(total).to(weights)
    size, rows = total if sized else None, torch.arange(total)

    def plain() -> tuple[Tensor, Tensor, Tensor | None]:
        new_lengths = lengths[order]
        shift = (lengths.cumsum(0) - lengths)[order] - (new_lengths.cumsum(0) - new_lengths)
        source = shift.repeat_interleave(new_lengths, output_size=total) + rows
        return new_lengths, values[source], None if scores is None else scores[source]

    return Call(lambda ops: ops.permute_1D_sparse_data(order, lengths, values, scores, size), plain)


def permute_features(
    lengths: Tensor, features: int, weights: torch.dtype | None = None, *, flat: bool = False
) -> Call:
    total, order, rows = (
        int(lengths.sum()),
        torch.randperm(features).int(),
        lengths.view(features, -1),
    )
    values = torch.randint(1 << 30, (total,))
    rest = (None if weights is None else torch.rand(total).to(weights), total)
    if flat:
        call = (order, lengths, values, rows.size(1), *rest)
        return Call(lambda ops: ops.permute_2D_sparse_data_input1D(*call))
    return Call(lambda ops: ops.permute_2D_sparse_data(order, rows, values, *rest))


def invert(count: int) -> Call:
    order = torch.randperm(count).int()

    def plain() -> Tensor:
        places = torch.arange(count, dtype=order.dtype, device=order.device)
        return torch.empty_like(order).index_put_((order,), places)

    return Call(lambda ops: ops.invert_permute(order), plain)


def bucketize(
    features: int,
    lengths: Tensor,
    ranks: int,
    *,
    kind: str = "pooled",
    ids: torch.dtype = torch.int64,
    spread: int = 1,
) -> Call:
    """Ids are drawn from `spread` times as many rows as the blocks cover."""
    total, rows = int(lengths.sum()), 10_000_000
    pooled, sequence = kind == "pooled", kind in ("sequence", "inference")
    indices = torch.randint(rows * spread, (total,), dtype=ids)
    block_sizes = torch.full((features,), -(-rows // ranks), dtype=ids)
    arguments = (lengths.to(ids), indices, pooled, sequence, block_sizes, ranks)
    if kind == "inference":
        return Call(
            lambda ops: ops.block_bucketize_sparse_features_inference(
                *arguments, return_bucket_mapping=True
            )
        )
    weights = torch.rand(total) if pooled else None
    edges = None
    if kind == "uneven":
        ends = torch.tensor([0, rows])
        cuts = (torch.cat([ends, torch.randint(rows, (ranks - 1,))]) for _ in range(features))
        edges = [cut.sort().values.to(ids) for cut in cuts]
    return Call(
        lambda ops: ops.block_bucketize_sparse_features(
            *arguments, weights, block_bucketize_pos=edges
        )
    )


def _training(call: Call, leaves: Sequence[Tensor]) -> Call:
    """The same call followed by its backward pass; it returns outputs and gradients."""
    assert call.plain is not None
    plain = call.plain

    def listed(result: Any) -> list[Tensor]:
        return [result] if isinstance(result, Tensor) else list(result)

    upstream = [torch.rand_like(out) for out in listed(plain())]
    for leaf in leaves:
        leaf.requires_grad_()

    def step(result: Any) -> list[Tensor]:
        outputs = listed(result)
        return [*outputs, *torch.autograd.grad(outputs, leaves, upstream)]

    return Call(lambda ops: step(call.run(ops)), lambda: step(plain()))


def batch(
    widths: list[int],
    rows: int,
    picks: int,
    *,
    permuted: bool = False,
    train: bool = False,
    dtype: torch.dtype = torch.float32,
) -> Call:
    tables = len(widths)
    inputs = torch.rand(rows * sum(widths)).to(dtype)
    indices = torch.randint(rows, (tables * picks,))
    arguments = (inputs, indices, [picks] * tables, [rows] * tables, widths, permuted)

    def plain() -> Tensor:
        parts = zip(inputs.split([rows * w for w in widths]), indices.split(picks), strict=True)
        chosen = [table.view(rows, -1).index_select(0, index) for table, index in parts]
        return (
            torch.cat(chosen, 1).flatten() if permuted else torch.cat([*map(torch.ravel, chosen)])
        )

    call = Call(lambda ops: ops.batch_index_select_dim0(*arguments), plain)
    return _training(call, [inputs]) if train else call


def group(
    groups: int,
    shape: tuple[int, int],
    picks: int,
    *,
    train: bool = False,
    dtype: torch.dtype = torch.float32,
) -> Call:
    tables = [torch.rand(shape).to(dtype) for _ in range(groups)]
    indices = [torch.randint(shape[0], (picks,)) for _ in range(groups)]
    call = Call(
        lambda ops: ops.group_index_select_dim0(tables, indices),
        lambda: [t.index_select(0, index) for t, index in zip(tables, indices, strict=True)],
    )
    return _training(call, tables) if train else call
