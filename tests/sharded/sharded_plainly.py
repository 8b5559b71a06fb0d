"""Trains a case in one process of plain PyTorch, with whole tables and dense gradients."""

from itertools import pairwise

import torch

from sharded_cases import (
    DENSE_RATE,
    FRESH_ROW,
    RANKS,
    RAW_IDS,
    ROWS,
    SEQUENCES,
    SETTINGS,
    STEPS,
    TABLE_OF,
    WIDTHS,
    Head,
    initial_table,
    samples,
)
from table_formulas import step_rows

FIRST = ("sum", "exp_avg", "z")  # among their optimizer's states


class Table:
    """`cuts` are the first columns of its shards, each of which has an optimizer to itself."""

    def __init__(self, name, cuts):
        self.weight = initial_table(name).requires_grad_()
        self.blocks = [slice(*pair) for pair in pairwise([*(cuts or [0]), WIDTHS[name]])]
        self.fused = cuts is not None
        self.states = [{} for _ in self.blocks]
        self.owners, self.used, self.evictions = None, [], 0

    @torch.no_grad()
    def give_rows_to(self, owners):
        """`owners` has the raw id of each row. A row that changes hands starts afresh."""
        changed = owners != (
            torch.full_like(owners, 2**63 - 1) if self.owners is None else self.owners
        )
        if self.owners is not None:
            self.evictions += int((changed & (self.owners < RAW_IDS)).sum())
        self.owners = owners
        self.weight[changed] = FRESH_ROW
        for state in (state for block in self.states for state in block.values()):
            state[changed] = 0

    def rows(self, ids):
        if self.owners is not None:  # ids without a row share the last one of their shard
            matches = ids[:, None] == self.owners
            shared = torch.where(ids < RAW_IDS // 2, ROWS // 2 - 1, ROWS - 1)
            ids = torch.where(matches.any(1), matches.int().argmax(1), shared)
        self.used.append(ids)
        return self.weight[ids]

    @torch.no_grad()
    def update(self, optimizer, step):
        rows, self.used = torch.cat(self.used).unique(), []
        name, settings = (
            (optimizer, SETTINGS[optimizer]) if self.fused else ("sgd", {"lr": DENSE_RATE})
        )
        for columns, states in zip(self.blocks, self.states, strict=True):
            block = self.weight[:, columns], self.weight.grad[:, columns]
            step_rows(name, *block, rows, states, step, **settings)
        self.weight.grad = None

    def saved(self):
        """TorchRec renames the first state, and keeps the shards' row-wise states end to end."""
        saved = {"weight": self.weight.detach()}
        for at, name in enumerate(sorted(self.states[0], key=lambda name: name not in FIRST)):
            blocks = [block[name].squeeze(1) for block in self.states]
            saved[name if at else "momentum1"] = torch.cat(blocks, -1)
        return saved


def embedded(case, table, key, ids, weights):
    rows = table.rows(ids)
    if key in SEQUENCES:
        return torch.cat([rows, rows.new_zeros(3, rows.size(1))])[:3]
    total = (rows * weights[:, None] if case.weighted else rows).sum(0)
    return total / max(len(ids), 1) if case.mean and key == "brand" else total


def train(case, cuts, owners):
    """The losses by rank and step, all that was trained, and the tables.

    `cuts` has only the fused tables. `owners` has TorchRec's choice, for each step,
    of the ids that have a row in each table that manages collisions.
    """
    tables, head = {name: Table(name, cuts.get(name)) for name in WIDTHS}, Head()
    optimizer, losses = torch.optim.SGD(head.parameters(), DENSE_RATE), [[] for _ in RANKS]
    for step in range(STEPS):
        for name, ids in owners[step].items():
            tables[name].give_rows_to(ids)
        for rank in RANKS:
            batch, features = samples(case, step, rank), {}
            for key, name in TABLE_OF.items():
                bags = zip(batch.bags[key], batch.weights[key], strict=True)
                found = [embedded(case, tables[name], key, *bag) for bag in bags]
                features[key] = torch.stack(found)[batch.chosen[key]]
            loss = head.loss(features, batch.labels)
            (loss / len(RANKS)).backward()
            losses[rank].append(loss.item())
        optimizer.step()
        optimizer.zero_grad()
        for table in tables.values():
            table.update(case.optimizer, step + 1)
    trained = {f"{n}.{key}": value for n in tables for key, value in tables[n].saved().items()}
    return losses, trained | head.layers.state_dict(), tables
