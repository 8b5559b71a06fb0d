"""Trains a small DLRM with TorchRec on jagforge's kernels. The one line that matters is in main().

torchrun --standalone --nproc-per-node 2 examples/torchrec_dlrm.py
"""

from __future__ import annotations

import argparse
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torchrec
from torch import Tensor, nn
from torch.distributed.optim.apply_optimizer_in_backward import _apply_optimizer_in_backward
from torchrec.distributed import sharding_plan as plans
from torchrec.distributed.types import ShardedTensor, ShardingPlan
from torchrec.modules import mc_modules
from torchrec.modules.hash_mc_modules import HashZchManagedCollisionModule
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingCollection

import jagforge_ops

POOLED, SEQUENCES = ["shop", "brand", "topic"], ["viewed", "bought"]
KEYS = ["viewed", "topic", "shop", "bought", "brand"]  # not in the tables' order, as is usual
ROWS, DIM, DENSE, BATCH, STEPS, RATE = 50, 8, 4, 6, 4, 0.5


@dataclass(frozen=True)
class Setup:
    """With `buckets`, the sequence tables manage collisions, and the hashed one has so many."""

    sharding: str
    variable: bool = False
    buckets: int | None = None

    def __str__(self) -> str:
        batch = "variable batch" if self.variable else "fixed batch"
        collisions = f", {self.buckets} collision buckets" if self.buckets else ""
        return f"{self.sharding}-wise, {batch}{collisions}"


SETUPS = [
    *(Setup(by, variable) for by in ("table", "row", "column") for variable in (False, True)),
    Setup("row", buckets=10),
    Setup("row", buckets=5),  # on two ranks, one has more buckets than the other
]


@dataclass(frozen=True)
class Batch:
    """Sample `b` has the bag `bags[key][chosen[key][b]]`. With a variable batch, samples share."""

    dense: Tensor
    labels: Tensor
    bags: dict[str, list[Tensor]]
    chosen: dict[str, Tensor]

    def features(self, keys: list[str], variable: bool) -> torchrec.KeyedJaggedTensor:
        keys = [key for key in KEYS if key in keys]
        bags = [
            bag
            for key in keys
            for bag in (
                self.bags[key] if variable else [self.bags[key][b] for b in self.chosen[key]]
            )
        ]
        sharing: dict[str, Any] = {
            "stride_per_key_per_rank": [[len(self.bags[key])] for key in keys],
            "inverse_indices": (keys, torch.stack([self.chosen[key] for key in keys])),
        }
        lengths = torch.tensor([len(bag) for bag in bags])
        return torchrec.KeyedJaggedTensor(
            keys, torch.cat(bags), lengths=lengths, **(sharing if variable else {})
        )


def make_batch(step: int, rank: int) -> Batch:
    torch.manual_seed(1000 * step + rank)
    counts = {key: int(torch.randint(2, BATCH, ())) for key in KEYS}
    lengths = {key: torch.randint(5, (count,)).tolist() for key, count in counts.items()}
    return Batch(
        torch.randn(BATCH, DENSE),
        torch.randint(2, (BATCH,)).float(),
        {key: [torch.randint(ROWS, (length,)) for length in lengths[key]] for key in KEYS},
        {key: torch.randint(count, (BATCH,)) for key, count in counts.items()},
    )


def initial_table(key: str) -> Tensor:
    return torch.randn(ROWS, DIM, generator=torch.Generator().manual_seed(KEYS.index(key))) / 3


class Interaction(nn.Module):
    """DLRM's dense half: the dot products of all pairs of vectors feed a small network."""

    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.bottom = nn.Linear(DENSE, DIM)
        self.top = nn.Sequential(nn.Linear((len(KEYS) + 1) ** 2, 16), nn.Tanh(), nn.Linear(16, 1))

    def forward(self, dense: Tensor, embedded: list[Tensor]) -> Tensor:
        vectors = torch.stack([self.bottom(dense), *embedded], 1)
        logits: Tensor = self.top((vectors @ vectors.mT).flatten(1))
        return logits.squeeze(1)


def with_collisions(tables: Any, buckets: int) -> Any:
    """One table gives its rows to the most frequent ids. The other hashes ids into its buckets."""
    meta, policy = torch.device("meta"), mc_modules.LFU_EvictionPolicy()
    modules = {
        "viewed": mc_modules.MCHManagedCollisionModule(ROWS, meta, policy, 1, input_hash_size=ROWS),
        "bought": HashZchManagedCollisionModule(ROWS, meta, buckets, max_probe=4),
    }
    collisions = mc_modules.ManagedCollisionCollection(modules, tables.embedding_configs())
    return ManagedCollisionEmbeddingCollection(tables, collisions)


class DLRM(nn.Module):
    def __init__(self, buckets: int | None) -> None:
        super().__init__()
        meta, size = torch.device("meta"), {"num_embeddings": ROWS, "embedding_dim": DIM}
        self.pooled = torchrec.EmbeddingBagCollection(
            [torchrec.EmbeddingBagConfig(name=k, feature_names=[k], **size) for k in POOLED],
            device=meta,
        )
        self.sequences = torchrec.EmbeddingCollection(
            [torchrec.EmbeddingConfig(name=k, feature_names=[k], **size) for k in SEQUENCES],
            device=meta,
        )
        self.buckets = buckets
        if buckets:
            self.sequences = with_collisions(self.sequences, buckets)
        self.interaction = Interaction()

    def forward(self, batch: Batch, variable: bool) -> Tensor:
        pooled = self.pooled(batch.features(POOLED, variable))
        sequences = self.sequences(batch.features(SEQUENCES, variable))
        if self.buckets:
            sequences, _remapped_ids = sequences
        embedded = [pooled[key] for key in POOLED]
        # Each sequence keeps its first three ids, and earlier ones weigh more.
        embedded += [
            (sequences[key].to_padded_dense(3) * torch.tensor([[1.0], [0.5], [0.25]])).sum(1)
            for key in SEQUENCES
        ]
        logits: Tensor = self.interaction(batch.dense, embedded)
        return logits


def table_plan(setup: Setup, key: str) -> Any:
    ranks = list(range(dist.get_world_size()))
    if setup.sharding == "column":
        return plans.column_wise(ranks=ranks, compute_kernel="fused")
    if setup.sharding == "row" and key in SEQUENCES:
        return plans.row_wise(compute_kernel="fused", num_buckets=setup.buckets)
    # gloo cannot reduce and scatter the unequal shares of a variable batch that is pooled by rows.
    if setup.sharding == "row" and not setup.variable:
        return plans.row_wise(compute_kernel="fused")
    return plans.table_wise(
        rank=(POOLED + SEQUENCES).index(key) % len(ranks), compute_kernel="fused"
    )


def sharded_model(setup: Setup) -> Any:
    model, plan = DLRM(setup.buckets), {}
    for name, keys in (("pooled", POOLED), ("sequences", SEQUENCES)):
        module = getattr(model, name)
        weights = [weight for weight in module.parameters() if weight.requires_grad]
        _apply_optimizer_in_backward(torch.optim.SGD, weights, {"lr": RATE})
        tables = {key: table_plan(setup, key) for key in keys}
        plan[name] = plans.construct_module_sharding_plan(module, tables, device_type="cpu")
    sharded = torchrec.distributed.DistributedModelParallel(
        model, device=torch.device("cpu"), plan=ShardingPlan(plan)
    )
    for module in sharded.modules():
        if isinstance(module, HashZchManagedCollisionModule):
            module.eval()  # on the CPU, FBGEMM's hash looks ids up but cannot insert them
    for key, (row, column), shard in local_shards(sharded):
        shard.copy_(initial_table(key)[row : row + shard.size(0), column : column + shard.size(1)])
    return sharded


def local_shards(model: Any) -> list[tuple[str, list[int], Tensor]]:
    """This rank's shards of the weights, each with its table's name, first row and first column."""
    return [
        (name.split(".")[-2], shard.metadata.shard_offsets, shard.tensor.detach())
        for name, value in model.state_dict().items()
        if isinstance(value, ShardedTensor) and name.endswith(".weight")
        for shard in value.local_shards()
    ]


def train(setup: Setup) -> dict[str, Any]:
    model, outputs, losses = sharded_model(setup), [], []
    optimizer = torch.optim.SGD(model.module.interaction.parameters(), lr=RATE)
    with torch.profiler.profile() as profile:
        for step in range(STEPS):
            batch = make_batch(step, dist.get_rank())
            logits = model(batch, setup.variable)
            loss = nn.functional.binary_cross_entropy_with_logits(logits, batch.labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            outputs.append(logits.detach())
            losses.append(round(loss.item(), 4))
    ops = sorted({event.name for event in profile.events() or ()})
    dense = model.module.interaction.state_dict()
    return {
        "outputs": outputs,
        "losses": losses,
        "shards": local_shards(model),
        "dense": dense,
        "ops": ops,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stock", action="store_true", help="leave FBGEMM's kernels in place")
    parser.add_argument("--save", type=Path, help="a directory for each rank's outputs and weights")
    options = parser.parse_args()
    if not options.stock:
        jagforge_ops.take_over()

    dist.init_process_group("gloo")
    runs = {}
    for setup in SETUPS:
        run = runs[str(setup)] = train(setup)
        if dist.get_rank() == 0:
            ours = [name.split("::")[1] for name in run["ops"] if name.startswith("jagforge::")]
            print(f"{setup}: losses {run['losses']}\n  jagforge ran {', '.join(ours) or 'nothing'}")
    if options.save:
        torch.save(runs, options.save / f"rank{dist.get_rank()}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
