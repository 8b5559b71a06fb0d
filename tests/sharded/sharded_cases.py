"""A small recommender, its batches, and the ways in which TorchRec is to train it."""

from dataclasses import dataclass

import torch
from torch import nn

RANKS, ROWS, BATCH, STEPS, SAVED_AT = (0, 1), 22, 6, 5, 2
RAW_IDS, FRESH_ROW = 60, 0.125  # of a table that manages collisions
DENSE_RATE = 0.3

WIDTHS = {"shop": 8, "brand": 8, "topic": 16, "viewed": 8, "bought": 8}
POOLED, SEQUENCES = ["shop", "brand", "topic"], ["viewed", "bought"]
# Not in the tables' order, as is usual.
TABLE_OF = {key: key for key in ("viewed", "topic", "shop", "bought", "brand")} | {"seller": "shop"}

SETTINGS = {
    "sgd": {"lr": 0.5},
    "rowwise_adagrad": {"lr": 0.1, "eps": 1e-3},
    "adam": {"lr": 0.05, "eps": 1e-3, "beta1": 0.8, "beta2": 0.9, "weight_decay": 0.1},
    "ftrl": {"lr": 0.2, "l1": 0.002, "l2": 0.1, "beta": 1.0},
}


@dataclass(frozen=True)
class Case:
    sharding: str  # "table", "row", "column", "data", "mixed" or "planner"
    optimizer: str = "sgd"
    kernel: str = "fused"  # of the tables that are not data-parallel
    variable: bool = False
    mean: bool = True  # "brand" takes the mean, which gives it a module of tables to itself
    weighted: bool = False
    wire: str = "FP32"  # the precision of the collectives
    collisions: bool = False
    buckets: int | None = None  # "bought" hashes ids into so many, with FBGEMM's own op
    pipeline: str | None = None

    def __str__(self):
        usual = vars(Case(self.sharding, self.optimizer))
        others = [f"{key}={value}" for key, value in vars(self).items() if value != usual[key]]
        return "-".join([self.sharding, self.optimizer, *others])


# Stock FBGEMM can train these on the CPU.
EXCHANGED = [Case("mixed"), *(Case(by, "rowwise_adagrad") for by in ("mixed", "column"))]
RESUMED = [
    *EXCHANGED,
    Case("mixed", "adam"),
    Case("mixed", "ftrl"),
    Case("row", "adam", collisions=True),
]
WITHOUT_FBGEMM = [
    *RESUMED,
    Case("table", "adam", weighted=True, mean=False),
    Case("row", "rowwise_adagrad"),
    Case("data"),
    Case("mixed", kernel="dense"),
    Case("table", "rowwise_adagrad", variable=True),
    Case("row", variable=True),
    Case("column", "adam", variable=True),
    Case("data", variable=True),
    Case("mixed", wire="FP16"),
    Case("mixed", wire="BF16"),
    Case("planner", "rowwise_adagrad"),
    Case("mixed", "adam", pipeline="TrainPipelineBase"),
    Case("mixed", "adam", pipeline="TrainPipelineSparseDist"),
    Case("mixed", "adam", pipeline="TrainPipelineSparseDistLite"),
]
# On two ranks, eleven buckets give one rank more than the other.
HASHED = [Case("row", buckets=buckets) for buckets in (2, 11)]
VARIABLE = Case("table", variable=True, mean=False)
ON_ITS_TABLES = [Case("mixed"), VARIABLE, Case("column", variable=True, mean=False)]
IN_ITS_PLACE = [Case("mixed", "adam"), Case("table", "rowwise_adagrad", variable=True)]


@dataclass(frozen=True)
class Samples:
    """Sample `b` has the bag `bags[key][chosen[key][b]]`. In a variable batch, samples share."""

    labels: torch.Tensor
    bags: dict
    weights: dict
    chosen: dict


def samples(case, step, rank):
    torch.manual_seed(1000 * step + rank)
    ids = RAW_IDS if case.collisions else ROWS
    bags, chosen = {}, {}
    for key in TABLE_OF:
        count = int(torch.randint(2, BATCH, ()))
        chosen[key] = torch.randperm(BATCH) % count
        # A collision table sizes its history by the first batch that it sees, and no checkpoint
        # holds that size. So each batch gives each of its shards equally many ids.
        halves = torch.tensor([0, ids // 2])
        bags[key] = [
            torch.randint(ids // 2, (2,)) + halves
            if case.collisions
            else torch.randint(ids, (int(torch.randint(5, ())),))
            for _ in range(count)
        ]
    weights = {key: [torch.rand(len(bag)) for bag in bags[key]] for key in bags}
    return Samples(torch.randint(2, (BATCH,)).float(), bags, weights, chosen)


def initial_table(name):
    generator = torch.Generator().manual_seed(list(WIDTHS).index(name))
    return torch.randn(ROWS, WIDTHS[name], generator=generator) / 3


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        width = sum(WIDTHS[name] for name in TABLE_OF.values())
        self.layers = nn.Sequential(nn.Linear(width, 16), nn.Tanh(), nn.Linear(16, 1))

    def loss(self, features, labels):
        """A pooled feature is [B, D]. A sequence is [B, 3, D], and its earlier ids weigh more."""
        decay = torch.tensor([[1.0], [0.5], [0.25]])
        vectors = [features[key] for key in TABLE_OF]
        vectors = [(each * decay).sum(1) if each.dim() == 3 else each for each in vectors]
        logits = self.layers(torch.cat(vectors, 1) * 4).squeeze(1)
        return nn.functional.binary_cross_entropy_with_logits(logits, labels)
