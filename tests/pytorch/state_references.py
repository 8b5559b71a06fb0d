"""Plain forms of the ops in state.yaml."""

import torch

import jagforge


def dropped(x, p=0.0, key_=None):
    numbers = jagforge.uniform(key_, torch.arange(len(x))[:, None], torch.arange(x.size(1)))
    return x * (numbers >= p) / (1 - p or 1)


def descend(table, ids, grads):
    table.index_add_(0, ids, grads, alpha=-1)
