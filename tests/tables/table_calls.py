"""Random calls of embedding tables, and their training beside plain PyTorch."""

import torch

from devtools import ROOT
from jagforge.testing.compare import moved
from jagforge_tables import EmbeddingTables, Optimizer
from support import DEVICE
from table_formulas import look_up, step_rows

# The widths of the first take a few lanes, a block and a half, and more than a warp's chunk.
MIXED = [(9, 3), (40, 100), (1, 1), (0, 8), (17, 260)]
ALIGNED = [(30, 8), (5, 72), (12, 16)]


def optimizer(name, **settings):
    return Optimizer(name, ROOT / "examples/ftrl.yaml" if name == "ftrl" else None, **settings)


def tables(shapes, features=None, pooling="sum", name="sgd", lr=0.1, settings=(), **options):
    chosen = name and optimizer(name, lr=lr, **dict(settings))
    return EmbeddingTables(shapes, features, pooling, chosen, device=DEVICE, **options)


def draw(module, batch=5, longest=4, weighted=False, variable=False, index=torch.int64):
    sizes = [torch.randint(batch, (2,)).tolist() if variable else [batch] for _ in module.features]
    rows = torch.tensor([module.shapes[t][0] for t in module.features])
    rows = rows.repeat_interleave(torch.tensor([*map(sum, sizes)]))
    lengths = torch.randint(longest + 1, rows.shape) * (rows > 0)
    ids = (torch.rand(int(lengths.sum())) ** 2 * rows.repeat_interleave(lengths)).to(index)
    offsets = torch.cat([torch.zeros(1), lengths.cumsum(0)]).to(index)
    return ids, offsets, torch.randn(len(ids)) if weighted else None, sizes if variable else None


def on_device(call):
    return (*moved(call[:3], DEVICE), call[3])


def copies(module):
    return [module.table(t).detach().cpu().double() for t in range(len(module.shapes))]


def close(found, expected, slack=2e-5):
    torch.testing.assert_close(found.cpu().double(), expected.double(), rtol=slack, atol=slack)


def train_beside_plain(module, calls, slack=2e-5):
    plain, states = copies(module), [{} for _ in module.shapes]
    own, limit = module.optimizer, module.max_gradient
    for step, (ids, offsets, weights, sizes) in enumerate(calls, 1):
        leaves = [table.clone().requires_grad_() for table in plain]
        ours, theirs = (None, None) if weights is None else (weights.clone(), weights.double())
        for factors in (ours, theirs) if weights is not None else ():
            factors.requires_grad_()
        expected, asked = look_up(
            leaves, module.features, module.pooling, ids, offsets, theirs, sizes
        )
        found = module(
            *moved((ids, offsets), DEVICE), None if ours is None else ours.to(DEVICE), sizes
        )
        close(found.detach(), expected.detach(), slack)
        grad = torch.randn(found.shape)
        found.backward(grad.to(found))
        expected.backward(grad.double().clamp(-limit, limit) if limit else grad.double())
        if weights is not None:
            close(ours.grad, theirs.grad, 10 * slack)
        for t, named in asked.items():
            rows = torch.tensor(sorted(set(named)), dtype=torch.int64)
            given = (plain[t], leaves[t].grad, rows, states[t], step)
            step_rows(own.name, *given, lr=module.lr, **own.settings)
    for t, table in enumerate(plain):
        close(module.table(t), table, slack)
        for name, state in states[t].items():
            close(module.state(t)[name].view(state.shape), state, 10 * slack)
    assert module.step.item() == len(calls)
