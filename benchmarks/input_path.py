"""The other ops of TorchRec's input path, and TorchRec's own calls with and without take_over()."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import jagforge_ops
from jagforge.diagnostics import UserError
from jagforge.tables import table
from jagforge.timing import compare, copy_of, race, wall_clock

from .workloads import Call, Workload, permute_features, uniform


def _offsets(lengths: Tensor) -> Tensor:
    return torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).to(lengths.dtype)


def _row(name: str, op: str, arguments: Callable[[], tuple[Any, ...]]) -> Workload:
    def make() -> Call:
        call = arguments()
        return Call(lambda ops: getattr(ops, op)(*call))

    return Workload(name, make, 1)


def _with_total(lengths: Tensor, width: int | None = None) -> tuple[Tensor, Tensor]:
    return torch.rand(int(lengths.sum()), *filter(None, [width])), _offsets(lengths)


def _range(lengths: Tensor) -> tuple[Any, ...]:
    return _offsets(lengths)[:-1], int(lengths.sum())


def _sums(lengths: Tensor, dtype: torch.dtype) -> tuple[Any, ...]:
    return 1, _offsets(lengths).int(), torch.randint(20, (int(lengths.sum()),)).to(dtype)


def _expansion(lengths: Tensor) -> tuple[Any, ...]:
    order = torch.randperm(len(lengths)).int()
    return order, _offsets(lengths.int()), _offsets(lengths[order].int()), int(lengths.sum())


def _sharding() -> tuple[Any, ...]:
    lengths = uniform(26 * 4096, 20)
    ids = torch.randint(8_000_000, (int(lengths.sum()),))
    return lengths, ids, False, True, torch.full((26,), 1_000_000), 8


def _mapping() -> tuple[Any, ...]:
    call = _sharding()
    found = torch.ops.jagforge.block_bucketize_sparse_features_inference(
        *call, return_bucket_mapping=True
    )
    return call[0], found[0], found[5]


def _rows_of_weights() -> tuple[Any, ...]:
    call = _sharding()
    return *call, torch.rand(len(call[1]), 4), 4


def _padding(width: int | None, levels: int = 1) -> tuple[Any, ...]:
    outer = uniform(1024, 32)
    values, offsets = _with_total(uniform(int(outer.sum()) * (1 if width else 8), 24), width)
    return (
        (values, [offsets], [20]) if levels == 1 else (values, [_offsets(outer), offsets], [20, 20])
    )


def _columns(widths: list[int]) -> tuple[Any, ...]:
    sizes, order = torch.tensor(widths), torch.randperm(len(widths))
    pooled = torch.rand(2048, sum(widths))
    return pooled, _offsets(sizes), order, _offsets(sizes[order]), order.argsort()


def _tables() -> tuple[Any, ...]:
    lists = torch.tensor([[2048] * 64, [1024] * 64, [4, 16, 32, 64] * 16])
    return torch.rand(1024 * int(lists[2].sum())), torch.randint(1024, (64 * 2048,)), *lists


FLOAT = torch.float32
ROWS = [
    Workload("permute_2D/bags", lambda: permute_features(uniform(200_000, 20), 100, FLOAT), 2.5),
    Workload("permute_2D/one-hot", lambda: permute_features(uniform(1_000_000, 2), 100), 2.5),
    Workload("permute_2D/flat", lambda: permute_features(uniform(200_000, 20), 100, flat=True), 1),
    *(
        _row(f"{kind} cumsum", f"asynchronous_{kind}_cumsum", lambda: (uniform(1_000_000, 20),))
        for kind in ("complete", "inclusive", "exclusive")
    ),
    _row(
        "complete cumsum/int32 rows",
        "asynchronous_complete_cumsum",
        lambda: (uniform(1 << 19, 20).int().view(128, -1),),
    ),
    _row("offsets_range/bags", "offsets_range", lambda: _range(uniform(200_000, 20))),
    _row("offsets_range/long", "offsets_range", lambda: _range(uniform(2000, 2000))),
    _row("lengths_range", "lengths_range", lambda: (uniform(200_000, 20),)),
    _row("segment_sum/bags", "segment_sum_csr", lambda: _sums(uniform(200_000, 20), FLOAT)),
    _row("segment_sum/keys", "segment_sum_csr", lambda: _sums(uniform(128, 8192), torch.int64)),
    _row("expand/bags", "expand_into_jagged_permute", lambda: _expansion(uniform(200_000, 20))),
    _row("expand/keys", "expand_into_jagged_permute", lambda: _expansion(uniform(1024, 4096))),
    _row("populate", "populate_bucketized_permute", _mapping),
    _row("bucketize/2-D weights", "block_bucketize_sparse_features_2d_weights", _rows_of_weights),
    _row("pad/scalars", "jagged_to_padded_dense", lambda: _padding(None)),
    _row("pad/rows of 16", "jagged_to_padded_dense", lambda: _padding(16)),
    _row("pad/nested", "jagged_to_padded_dense", lambda: _padding(16, levels=2)),
    _row("pad/2d", "jagged_2d_to_dense", lambda: (*_with_total(uniform(4096, 24), 64), 20)),
    _row("columns/narrow", "permute_pooled_embs_auto_grad", lambda: _columns([4, 8, 16] * 40)),
    _row("columns/wide", "permute_pooled_embs_auto_grad", lambda: _columns([64, 128] * 12)),
    _row("batch/tensors", "batch_index_select_dim0_tensor", _tables),
]


def torchrec_table(seconds: float) -> str:
    """128 features of 4,096 bags of about 20 ids."""
    try:
        sharding = importlib.import_module("torchrec.distributed.embedding_sharding")
    except ImportError:
        raise UserError(
            "this table needs TorchRec; docs/fbgemm.md says how to install it"
        ) from None
    torch.manual_seed(0)
    lengths, keys = uniform(128 * 4096, 40), [f"feature{k}" for k in range(128)]
    ids, order = torch.randint(8_000_000, (int(lengths.sum()),)), torch.randperm(128).tolist()
    batch, sizes = sharding.KeyedJaggedTensor(keys, ids, lengths=lengths), torch.full((128,), 10**6)
    calls = {
        "KeyedJaggedTensor.permute": lambda: batch.permute(order),
        "bucketize_kjt_before_all2all": lambda: sharding.bucketize_kjt_before_all2all(
            batch, 8, sizes
        )[0],
    }
    rows = []
    for name, call in calls.items():

        def stock(call: Any = call) -> list[Tensor]:
            result = call()
            return [result.lengths(), result.values()]

        def ours() -> list[Tensor]:
            return stock()

        def clock(contender: Callable[[], Any], repeats: int) -> float:
            if contender is not ours:
                return wall_clock(contender, repeats)
            with jagforge_ops.take_over():
                contender()
                return wall_clock(contender, repeats)

        with jagforge_ops.take_over():
            result = ours()
        compare(name, {"jagforge": result, "FBGEMM": stock()}, sums=False)
        times = race({"jagforge": ours, "FBGEMM": stock, "copy": copy_of(result)}, seconds, clock)
        ratio = times["FBGEMM"] / times["jagforge"]
        cells = (f"{took * 1e3:.1f}" for took in times.values())
        rows.append([name, *cells, f"{ratio:.2f}", "2" + " missed" * (ratio < 2)])
    return table(["Call", "take_over() ms", "Stock ms", "copy ms", "Times stock", "Target"], rows)
