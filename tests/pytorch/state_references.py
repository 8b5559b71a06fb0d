"""Plain forms of the ops in state.yaml."""

import torch

import jagforge


def dropped(x, p=0.0, key_=None):
    numbers = jagforge.uniform(key_, torch.arange(len(x))[:, None], torch.arange(x.size(1)))
    return torch.where(numbers >= p, x / (1 - p), 0) if p < 1 else torch.zeros_like(x)


def descend(table, ids, grads):
    table.index_add_(0, ids, grads, alpha=-1)
