"""Softmax attention against torch's own, at lengths that the interpreter cannot reach."""

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from jagforge.timing import train_step
from support import t

pytestmark = pytest.mark.kernels


def by_bag(q, k, v, offsets, key_offsets, causal):
    sizes = [ends.diff().tolist() for ends in (offsets, key_offsets, key_offsets)]
    parts = []
    for bag in zip(*map(torch.split, (q, k, v), sizes), strict=True):
        mask = causal_lower_right(len(bag[0]), len(bag[1])) if causal else None
        heads = (rows.transpose(0, 1) for rows in bag)
        parts.append(scaled_dot_product_attention(*heads, mask, enable_gqa=True))
    return torch.cat(parts, 1).transpose(0, 1)


@pytest.mark.parametrize("causal", [False, True])
def test_grouped_heads_against_a_cache(ops, causal):
    offsets, key_offsets = t(0, 1, 4, 4, 54), t(0, 70, 73, 75, 141)
    call = (torch.randn(54, 4, 5), torch.randn(141, 2, 5), torch.randn(141, 2, 19))
    call += (offsets, key_offsets, causal)
    found, expected = (train_step(op, call)() for op in (ops.jagged_attention, by_bag))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("causal", "window"), [(False, None), (False, 3), (True, None)])
def test_a_bias_by_distance(ops, causal, window):
    def plain(q, k, v, bias):
        distance = torch.arange(len(q))[:, None] - torch.arange(len(k))
        mask = bias[:, (distance + (0 if causal else 2)).clamp(0, 4)]
        hidden = (distance < 0) & causal | (distance.abs() > (window or len(q)))
        heads = (rows.transpose(0, 1) for rows in (q, k, v))
        attended = scaled_dot_product_attention(*heads, mask.masked_fill(hidden, -torch.inf))
        return attended.transpose(0, 1)

    def ours(q, k, v, bias):
        return ops.jagged_attention(q, k, v, t(0, len(q)), None, causal, window, bias)

    call = (*torch.randn(3, 70, 2, 5), torch.randn(2, 5))
    found, expected = (train_step(op, call)() for op in (ours, plain))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


def test_a_query_that_sees_no_key_gives_zeros_and_gets_no_gradient(ops):
    """The first bag has no keys, and the second's one key is level with its last query."""
    call = (torch.randn(4, 1, 3), torch.randn(1, 1, 3), torch.randn(1, 1, 2))
    call += (t(0, 1, 4), t(0, 0, 1), True)
    out, of_q, of_k, of_v = train_step(ops.jagged_attention, call)()
    assert not out[:3].any() and not of_q[:3].any()
    torch.testing.assert_close(out[3], call[2][0])
    assert of_k.isfinite().all() and of_v.isfinite().all()


def test_heads_that_do_not_group_are_refused(ops):
    k = torch.randn(2, 2, 4)
    with pytest.raises(RuntimeError, match=r"q has 24 elements, but \[N, G, H // max"):
        ops.jagged_attention(torch.randn(2, 3, 4), k, k, t(0, 2))
