"""The workloads of attention and of matmuls by bag, all in bfloat16."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..product_peers import addmm_by_bag, causal_softmax, silu_attention
from ..workloads import log_normal
from . import product_peers as peers
from .goal import REHEARSAL, Arguments, Goal, Mode, Peer, bytes_in

LONGEST = 2048
_NARROWER = 4 if REHEARSAL else 1
_MODES: tuple[Mode, ...] = ("forward", "train")


def _equal() -> Tensor:
    return torch.full((2,), 4) if REHEARSAL else torch.full((64,), 1024)


def _skewed(bags: int) -> Tensor:
    return torch.tensor([5, 2]) if REHEARSAL else log_normal(bags, 256).clamp(1, LONGEST)


def _random(*sizes: int) -> Tensor:
    return torch.randn(sizes, dtype=torch.bfloat16)


def _sequences(lengths: Tensor, width: int) -> Arguments:
    shape = (int(lengths.sum()), 1 if REHEARSAL else 1024 // width, width // _NARROWER)
    return *(_random(*shape) for _ in "qkv"), F.pad(lengths.cumsum(0), (1, 0))


def _softmax_arguments(lengths: Callable[[], Tensor], width: int) -> Arguments:
    return *_sequences(lengths(), width), None, True


def _hstu_arguments(lengths: Callable[[], Tensor], width: int) -> Arguments:
    return *_sequences(lengths(), width), LONGEST, (width // _NARROWER) ** -0.5


def _hstu(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, longest: int, alpha: float) -> Tensor:
    """With no targets, window or context, its mask is the causal one."""
    return silu_attention(q, k, v, offsets, alpha) / longest


def _our_softmax(*arguments: Any) -> Any:
    return torch.ops.jagforge.jagged_attention(*arguments[:4], None, True)


def _attention_flops(mode: Mode, q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, *_: Any) -> int:
    """Of the pairs that the mask lets through. A train step counts as seven products."""
    lengths = offsets.diff()
    pairs = int((lengths * (lengths + 1)).sum()) // 2
    return (7 if mode == "train" else 2) * 2 * pairs * q.size(1) * q.size(2)


def _attention(
    name: str, lengths: Callable[[], Tensor], width: int, mode: Mode, against: Sequence[Peer]
) -> Goal:
    op, arguments, plain = _KINDS[name.partition("/")[0]]
    return Goal(
        *(f"{name}, heads of {width}, {mode}", op, mode, partial(arguments, lengths, width), plain),
        flops=partial(_attention_flops, mode),
        peers=against,
    )


def _bmm_arguments() -> Arguments:
    lengths, width = _skewed(1024), 256 // _NARROWER
    values, offsets = _random(int(lengths.sum()), width), F.pad(lengths.cumsum(0), (1, 0))
    return values, offsets, _random(len(lengths), width, width), _random(len(lengths), width)


def _bmm(mode: Mode) -> Goal:
    def flops(values: Tensor, *_: Tensor) -> int:
        return (3 if mode == "train" else 1) * 2 * values.numel() * values.size(1)

    def traffic(arguments: Arguments, results: Any) -> int:
        """A backward reads the arguments again, and a gradient as large as the values."""
        again = bytes_in([arguments, arguments[0]]) if mode == "train" else 0
        return bytes_in([arguments, results]) + again

    return Goal(
        *(f"bmm/skewed, 256 wide, {mode}", "jagged_bmm", mode, _bmm_arguments, addmm_by_bag),
        traffic=traffic,
        flops=flops,
        peers=[Peer("padded baddbmm", peers.padded_baddbmm, 1.5)],
    )


_KINDS: dict[str, tuple[str, Callable[..., Arguments], Callable[..., Tensor]]] = {
    "softmax": ("jagged_attention", _softmax_arguments, causal_softmax),
    "hstu": ("hstu_attention", _hstu_arguments, _hstu),
}
_JAGGED = [
    Peer("padded SDPA", peers.padded_sdpa, 2),
    Peer("FlexAttention", peers.flex, 1.2, compiles=True),
]
# Neither can leave out the softmax. They have HSTU's products and mask, but another result.
_WITH_SOFTMAX = [replace(p, name=f"{p.name}, with softmax", instead=_our_softmax) for p in _JAGGED]
_LOG_NORMAL = partial(_skewed, 256)
_ATTENTIONS = (
    ("softmax/equal", _equal, [Peer("flash SDPA", peers.flash_sdpa, 0.8)]),
    ("softmax/log-normal", _LOG_NORMAL, [*_JAGGED, Peer("varlen_attn", peers.varlen_flash)]),
    ("hstu/log-normal", _LOG_NORMAL, _WITH_SOFTMAX),
)

GOALS = [
    *(
        _attention(name, lengths, width, mode, against)
        for name, lengths, against in _ATTENTIONS
        for width in (64, 128)
        for mode in _MODES
    ),
    *map(_bmm, _MODES),
]
