"""The example ops in plain PyTorch."""

from itertools import pairwise

import torch
from torch import Tensor

import jagforge


def _bag_of_each(lengths: Tensor) -> Tensor:
    return torch.repeat_interleave(lengths)


def last_k(lengths: Tensor, ids: Tensor, k: int) -> tuple[Tensor, Tensor]:
    ends = lengths.cumsum(0)[_bag_of_each(lengths)]
    return lengths.clamp(max=k), ids[ends - torch.arange(len(ids), device=ids.device) <= k]


def drop_ids(lengths: Tensor, ids: Tensor, blocked: Tensor) -> tuple[Tensor, Tensor]:
    known = torch.where((ids >= 0) & (ids < len(blocked)), ids, len(blocked))
    keep = ~torch.cat([blocked, blocked.new_ones(1)])[known]
    counts = torch.zeros_like(lengths).index_add_(0, _bag_of_each(lengths), keep.to(lengths.dtype))
    return counts, ids[keep]


def weighted_mean(lengths: Tensor, values: Tensor, scales: Tensor) -> Tensor:
    bags, weights, zeros = _bag_of_each(lengths), scales * scales, values.new_zeros(len(lengths))
    mass = zeros.index_add(0, bags, weights)
    return zeros.index_add(0, bags, weights * values) / torch.where(mass > 0, mass, 1)


def sort_bags(lengths: Tensor, ids: Tensor) -> Tensor:
    ordered, order = ids.sort()
    return ordered[_bag_of_each(lengths)[order].argsort(stable=True)]


def causal_attention(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, scale: float = 1.0
) -> Tensor:
    """With two matrix products for each bag."""
    sizes, outputs = [*offsets.diff().tolist(), len(q) - int(offsets[-1])], []
    queries, keys, values = (rows.transpose(0, 1).split(sizes, 1) for rows in (q, k, v))
    for bag in range(len(sizes) - 1):
        scores = torch.nn.functional.silu(scale * queries[bag] @ keys[bag].mT)
        outputs.append(scores.tril() @ values[bag])
    return torch.cat([*outputs, torch.zeros_like(values[-1])], 1).transpose(0, 1)


def _bag_of_rows(lengths: Tensor, rows: Tensor) -> Tensor:
    """Stating the size lets torch.compile keep one graph."""
    return torch.repeat_interleave(lengths.long(), output_size=len(rows))


def _sums(rows: Tensor, bags: Tensor, count: int) -> Tensor:
    return rows.new_zeros(count, rows.size(1)).index_add(0, bags, rows)


def standardize_bags(values: Tensor, lengths: Tensor) -> Tensor:
    bags, counts = _bag_of_rows(lengths, values), lengths.clamp(min=1)[:, None]
    centred = values - (_sums(values, bags, len(lengths)) / counts).index_select(0, bags)
    variances = _sums(centred.square(), bags, len(lengths)) / counts
    return centred * (variances + 1e-5).rsqrt().index_select(0, bags)


def decayed_sum(values: Tensor, ages: Tensor, rates: Tensor, lengths: Tensor) -> Tensor:
    kept = values * (-(ages[:, None] * rates).square()).exp()
    return _sums(kept, _bag_of_rows(lengths, values), len(lengths))


def pair_products(table: Tensor, ids: Tensor, lengths: Tensor) -> Tensor:
    rows, bags = table.index_select(0, ids), _bag_of_rows(lengths, ids)
    totals, squares = (_sums(terms, bags, len(lengths)) for terms in (rows, rows.square()))
    return (totals.square() - squares) / 2


def gate_by_context(values: Tensor, context: Tensor, lengths: Tensor) -> Tensor:
    def norms(rows: Tensor) -> Tensor:
        return (rows.square().sum(1, keepdim=True) + 1e-6).sqrt()

    directions = (context / norms(context)).index_select(0, _bag_of_rows(lengths, values))
    return ((values * directions).sum(1, keepdim=True) / norms(values)).sigmoid() * values


def bag_experts(values: Tensor, up: Tensor, down: Tensor, lengths: Tensor) -> Tensor:
    own = up.index_select(0, _bag_of_rows(lengths, values))
    hidden = torch.nn.functional.gelu(torch.einsum("nd,ndh->nh", values, own))
    return values + hidden @ down.T


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-5) -> Tensor:
    return torch.nn.functional.layer_norm(x, x.shape[1:], weight, bias, eps)


def swish_layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-5) -> Tensor:
    return x * layer_norm(x, weight, bias, eps).sigmoid()


def add_timed_embeddings(
    values: Tensor, lengths: Tensor, seconds: Tensor, by_position: Tensor, by_age: Tensor
) -> Tensor:
    bags, ends = _bag_of_rows(lengths, values), lengths.cumsum(0)
    places = torch.arange(len(values), device=values.device) - (ends - lengths)[bags]
    minutes = (seconds[ends[bags] - 1] - seconds).clamp(min=0) // 60
    ages = minutes.double().sqrt().long().clamp(max=len(by_age) - 1)
    places = places.clamp(max=len(by_position) - 1)
    return values + by_position.index_select(0, places) + by_age.index_select(0, ages)


def gated_norm(
    x: Tensor, u: Tensor, weight: Tensor, bias: Tensor, p: float, key_: Tensor | None = None
) -> Tensor:
    gated = u * layer_norm(x, weight, bias)
    if p == 0:
        return gated
    assert key_ is not None
    rows, columns = (torch.arange(size, device=x.device) for size in x.shape)
    return gated * (jagforge.uniform(key_, rows[:, None], columns) >= p) / (1 - p or 1)


def gru(
    x: Tensor,
    offsets: Tensor,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor,
    bias_hh: Tensor,
) -> tuple[Tensor, Tensor]:
    width, finals = weight_hh.size(1), []
    rows = [x.new_zeros(0, width)]
    for start, stop in pairwise(offsets.tolist()):
        h = x.new_zeros(1, width)
        for row in x[start:stop] if width else x[:0]:
            h = torch.gru_cell(row[None], h, weight_ih, weight_hh, bias_ih, bias_hh)
            rows.append(h)
        finals.append(h)
    out = torch.cat(rows)
    return torch.cat([out, x.new_zeros(len(x) - len(out), width)]), torch.cat([rows[0], *finals])


def adagrad_step(table: Tensor, moment: Tensor, ids: Tensor, grads: Tensor, lr: float) -> None:
    rows, groups = ids.unique(return_inverse=True)
    sums = grads.new_zeros(len(rows), grads.size(1)).index_add_(0, groups, grads)
    moments = moment[rows] + sums.square().sum(1) / max(grads.size(1), 1)
    moment[rows] = moments.to(moment.dtype)
    table[rows] -= lr * sums / (moments.sqrt()[:, None] + 1e-8)
