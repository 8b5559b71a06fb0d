"""Causal softmax attention and matmuls by bag, as PyTorch offers them on a GPU.

Each takes an op's arguments, and gives the function to time. What follows from the offsets alone,
such as a block mask, is found before that, as a model would find it once for all its layers.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..row_workloads import Function
from .goal import compiled

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

_BLOCK = 128  # FlexAttention's own default


class _Padding:
    def __init__(self, offsets: Tensor) -> None:
        lengths = offsets.diff()
        present = torch.arange(int(lengths.max())) < lengths[:, None]
        self.shape, self.places = present.shape, present.flatten().nonzero()[:, 0]

    def add(self, rows: Tensor) -> Tensor:
        zeros = rows.new_zeros(self.shape.numel(), *rows.shape[1:])
        return zeros.index_copy_(0, self.places, rows).view(*self.shape, *rows.shape[1:])

    def remove(self, dense: Tensor) -> Tensor:
        return dense.flatten(0, 1).index_select(0, self.places)


def _causal_sdpa(*batches: Tensor) -> Tensor:
    q, k, v = (batch.transpose(1, 2) for batch in batches)
    return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)


def flash_sdpa(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, *_: Any) -> Function:
    """For equal bags, which are a dense batch as they lie."""
    shape = (len(offsets) - 1, -1, *q.shape[1:])

    def attend(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Tensor:
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return _causal_sdpa(q.view(shape), k.view(shape), v.view(shape)).flatten(0, 1)

    return attend


def padded_sdpa(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, *_: Any) -> Function:
    """The causal mask hides the padding too, so SDPA is free to choose its back end."""
    padding = _Padding(offsets)
    return lambda q, k, v, *_: padding.remove(_causal_sdpa(*map(padding.add, (q, k, v))))


def varlen_flash(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, *_: Any) -> Function:
    from torch.nn.attention.varlen import varlen_attn

    ends, most = offsets.int(), int(offsets.diff().max())
    return lambda q, k, v, *_: varlen_attn(q, k, v, ends, ends, most, most, window_size=(-1, 0))


def document_mask(offsets: Tensor) -> BlockMask:
    """What `create_block_mask` gives, which would first evaluate the mask for every pair."""
    from torch.nn.attention.flex_attention import BlockMask

    starts = offsets[:-1].repeat_interleave(offsets.diff()).int()  # of each row's bag
    rows = len(starts)
    firsts = torch.arange(0, rows, _BLOCK)
    lasts = (firsts + _BLOCK - 1).clamp(max=rows - 1)
    some = (starts[firsts, None] <= lasts) & (firsts <= firsts[:, None])
    full = (starts[lasts, None] <= firsts) & (lasts < firsts[:, None])
    full &= firsts[:, None] + _BLOCK <= rows

    def listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
        flags = blocks[None, None].int()
        return flags.sum(-1).int(), flags.argsort(dim=-1, descending=True, stable=True).int()

    def sees(_bag: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (starts[query] <= key) & (key <= query)

    lists = (*listed(some & ~full), *listed(full))
    return BlockMask.from_kv_blocks(*lists, _BLOCK, sees, seq_lengths=(rows, rows))


def flex(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, *_: Any) -> Function:
    """All bags are one sequence, with a mask that keeps them apart."""
    from torch.nn.attention.flex_attention import flex_attention

    mask, attention = document_mask(offsets), compiled(flex_attention)

    def attend(*arguments: Any) -> Any:
        by_heads = (rows.unsqueeze(0).transpose(1, 2) for rows in arguments[:3])
        return attention(*by_heads, block_mask=mask).transpose(1, 2).squeeze(0)

    return attend


def padded_baddbmm(values: Tensor, offsets: Tensor, *_: Tensor) -> Function:
    padding = _Padding(offsets)

    def multiply(values: Tensor, _: Tensor, matrices: Tensor, bias: Tensor) -> Tensor:
        return padding.remove(torch.baddbmm(bias.unsqueeze(1), padding.add(values), matrices))

    return multiply
