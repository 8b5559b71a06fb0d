"""Embedding tables and their optimizers in plain PyTorch, with dense gradients.

An optimizer takes the rows that were used, their gradients, their states and the number of the
step. It changes the states, and gives the new rows.
"""

from collections import defaultdict

import torch


def _norm(rows):
    return rows.norm(dim=1, keepdim=True)


def _by_row(values):
    return values.mean(1, keepdim=True)


def sgd(w, g, _state, _step, lr):
    return w - lr * g


def adagrad(w, g, state, _step, lr, eps):
    state["sum"] += g.square()
    return w - lr * g / (state["sum"].sqrt() + eps)


def rowwise_adagrad(w, g, state, _step, lr, eps, l2_decay=0, decoupled_decay=0, max_norm=0):
    g = g + l2_decay * w
    state["sum"] += _by_row(g.square())
    w = w * (1 - lr * decoupled_decay) - lr * g / (state["sum"].sqrt() + eps)
    return w * (max_norm / _norm(w)).clamp(max=1) if max_norm else w


def _direction(w, g, squares, state, step, beta1, beta2, eps, weight_decay):
    m = state["exp_avg"] = beta1 * state["exp_avg"] + (1 - beta1) * g
    v = state["exp_avg_sq"] = beta2 * state["exp_avg_sq"] + (1 - beta2) * squares
    return m / (1 - beta1**step) / ((v / (1 - beta2**step)).sqrt() + eps) + weight_decay * w


def _trusted(ratio, *norms):
    return torch.where(torch.stack(norms).gt(0).all(0), ratio, 1)


def adam(w, g, state, step, lr, **settings):
    return w - lr * _direction(w, g, g.square(), state, step, **settings)


def partial_rowwise_adam(w, g, state, step, lr, **settings):
    return w - lr * _direction(w, g, _by_row(g.square()), state, step, **settings)


def lamb(w, g, state, step, lr, **settings):
    u = _direction(w, g, g.square(), state, step, **settings)
    return w - lr * u * _trusted(_norm(w) / _norm(u), _norm(w), _norm(u))


def partial_rowwise_lamb(w, g, state, step, lr, **settings):
    u = _direction(w, g, _by_row(g.square()), state, step, **settings)
    return w - lr * u * _trusted(_norm(w) / _norm(u), _norm(w), _norm(u))


def lars(w, g, state, _step, lr, eta, momentum, weight_decay):
    ratio = eta * _norm(w) / (_norm(g) + weight_decay * _norm(w))
    step = lr * _trusted(ratio, _norm(w), _norm(g)) * (g + weight_decay * w)
    state["momentum_buffer"] = momentum * state["momentum_buffer"] + step
    return w - state["momentum_buffer"]


def ftrl(w, g, state, _step, lr, l1, l2, beta):
    before, state["n"] = state["n"] ** 0.5, state["n"] + g.square()
    z = state["z"] = state["z"] + g - (state["n"].sqrt() - before) / lr * w
    return torch.where(
        z.abs() > l1, (z.sign() * l1 - z) / ((beta + state["n"].sqrt()) / lr + l2), 0
    )


def step_rows(name, weight, grad, rows, states, step, **settings):
    """Updates these rows of a table in place, and of its `states`, which gain what they lack."""
    own = defaultdict(float, {key: state[rows] for key, state in states.items()})
    weight[rows] = globals()[name](weight[rows], grad[rows], own, step, **settings)
    for key, new in own.items():
        states.setdefault(key, new.new_zeros(len(weight), new.size(1)))[rows] = new


def look_up(tables, features, pooling, ids, offsets, weights=None, batch_sizes=None):
    """The result, and for each table the ids that it was asked for."""
    sizes = batch_sizes or [[(len(offsets) - 1) // len(features)]] * len(features)
    blocks, asked, bag = defaultdict(list), defaultdict(list), 0
    for table, own in zip(features, sizes, strict=True):
        for rank, count in enumerate(own):
            ends, bag = offsets[bag : bag + count + 1].long(), bag + count
            named = ids[ends[0] : ends[-1]].long()
            rows, asked[table] = tables[table][named], [*asked[table], *named.tolist()]
            if pooling is not None:
                rows = rows if weights is None else rows * weights[ends[0] : ends[-1], None]
                owners = torch.repeat_interleave(ends.diff())
                rows = rows.new_zeros(count, rows.size(1)).index_add(0, owners, rows)
                rows = rows / ends.diff().clamp(min=1)[:, None] if pooling == "mean" else rows
            blocks[rank if pooling else 0].append(rows)
    if batch_sizes and pooling:
        return torch.cat([rows.flatten() for own in blocks.values() for rows in own]), asked
    return torch.cat(blocks[0], 1 if pooling else 0), asked
