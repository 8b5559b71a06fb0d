"""Trains a case on this rank with unedited TorchRec. Import it after `take_over()`."""

from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torchrec
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import nn
from torch.distributed.optim.apply_optimizer_in_backward import _apply_optimizer_in_backward
from torchrec.distributed import fbgemm_qcomm_codec as codecs
from torchrec.distributed import planner, sharding_plan
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.mc_embedding import ManagedCollisionEmbeddingCollectionSharder
from torchrec.distributed.mc_embeddingbag import ManagedCollisionEmbeddingBagCollectionSharder
from torchrec.distributed.train_pipeline import train_pipelines
from torchrec.distributed.types import ShardedTensor, ShardingPlan
from torchrec.inference.modules import quantize_inference_model
from torchrec.modules import mc_embedding_modules, mc_modules
from torchrec.modules.hash_mc_modules import HashZchManagedCollisionModule
from torchrec.optim import RowWiseAdagrad
from torchrec.optim.optimizers import in_backward_optimizer_filter

import sharded_cases as cases
from devtools import ROOT
from jagforge_tables import Optimizer
from sharded_cases import POOLED, RANKS, ROWS, SEQUENCES, TABLE_OF, WIDTHS

CPU, META = torch.device("cpu"), torch.device("meta")
MIXED = {"shop": "row", "brand": "data", "topic": "column", "viewed": "table", "bought": "row"}


@dataclass
class Batch(torchrec.Pipelineable):
    pooled: torchrec.KeyedJaggedTensor
    sequences: torchrec.KeyedJaggedTensor
    labels: torch.Tensor

    def to(self, device, non_blocking=False):
        return self

    def record_stream(self, stream):
        pass


def keyed(case, samples, tables):
    keys = [key for key in TABLE_OF if TABLE_OF[key] in tables]
    taken = [
        (key, bag)
        for key in keys
        for bag in (range(len(samples.bags[key])) if case.variable else samples.chosen[key])
    ]
    options = {"lengths": torch.tensor([len(samples.bags[key][bag]) for key, bag in taken])}
    if case.weighted and tables is POOLED:
        options["weights"] = torch.cat([samples.weights[key][bag] for key, bag in taken])
    if case.variable:
        options["stride_per_key_per_rank"] = [[len(samples.bags[key])] for key in keys]
        options["inverse_indices"] = (keys, torch.stack([samples.chosen[key] for key in keys]))
    ids = torch.cat([samples.bags[key][bag] for key, bag in taken])
    return torchrec.KeyedJaggedTensor(keys, ids, **options)


def batch(case, step):
    samples = cases.samples(case, step, dist.get_rank())
    return Batch(keyed(case, samples, POOLED), keyed(case, samples, SEQUENCES), samples.labels)


def config(kind, name, **options):
    return kind(
        name=name,
        num_embeddings=ROWS,
        embedding_dim=WIDTHS[name],
        feature_names=[key for key in TABLE_OF if TABLE_OF[key] == name],
        init_fn=partial(nn.init.constant_, val=cases.FRESH_ROW),
        **options,
    )


def collisions(case, configs):
    def module(name):
        if name == "bought" and case.buckets:
            return HashZchManagedCollisionModule(ROWS, META, case.buckets, max_probe=2)
        policy = mc_modules.LRU_EvictionPolicy()
        return mc_modules.MCHManagedCollisionModule(ROWS, META, policy, 1, cases.RAW_IDS)

    return mc_modules.ManagedCollisionCollection({c.name: module(c.name) for c in configs}, configs)


class Head(cases.Head):
    def forward(self, pooled, sequences, labels):
        pooled, sequences = (e[0] if isinstance(e, tuple) else e for e in (pooled, sequences))
        features = {key: pooled[key] for key in TABLE_OF if key not in SEQUENCES}
        features |= {key: sequences[key].to_padded_dense(3) for key in SEQUENCES}
        return self.loss(features, labels)


class Model(nn.Module):
    def __init__(self, case):
        super().__init__()
        bags = [config(torchrec.EmbeddingBagConfig, name) for name in POOLED]
        if case.mean:
            bags[POOLED.index("brand")].pooling = torchrec.PoolingType.MEAN
        lists = [config(torchrec.EmbeddingConfig, name) for name in SEQUENCES]
        self.pooled = torchrec.EmbeddingBagCollection(bags, case.weighted, META)
        self.sequences = torchrec.EmbeddingCollection(lists, META)
        if case.collisions:
            managed = mc_embedding_modules.ManagedCollisionEmbeddingBagCollection
            self.pooled = managed(self.pooled, collisions(case, bags))
        if case.collisions or case.buckets:
            managed = mc_embedding_modules.ManagedCollisionEmbeddingCollection
            self.sequences = managed(self.sequences, collisions(case, lists))
        self.head = Head()

    def forward(self, batch):
        loss = self.head(self.pooled(batch.pooled), self.sequences(batch.sequences), batch.labels)
        return loss, loss.detach()


def sharding_of(case, name):
    if case.sharding == "mixed":
        return MIXED[name]
    # gloo cannot reduce and scatter the unequal shares of a variable batch that is pooled by rows.
    if case.sharding == "row" and case.variable and name in POOLED:
        return "table"
    return case.sharding


def table_plan(case, name):
    rank, buckets = int(name in ("topic", "bought")), case.buckets if name in SEQUENCES else None
    return {
        "table": sharding_plan.table_wise(rank=rank, compute_kernel=case.kernel),
        "row": sharding_plan.row_wise(compute_kernel=case.kernel, num_buckets=buckets),
        "column": sharding_plan.column_wise(ranks=list(RANKS), compute_kernel=case.kernel),
        "data": sharding_plan.data_parallel(),
    }[sharding_of(case, name)]


def fused_params(case):
    settings = dict(cases.SETTINGS[case.optimizer])
    if case.optimizer == "ftrl":
        return {"optimizer": Optimizer("ftrl", file=ROOT / "examples/ftrl.yaml", **settings)}
    names = {"sgd": "EXACT_SGD", "rowwise_adagrad": "EXACT_ROWWISE_ADAGRAD", "adam": "ADAM"}
    choice = EmbOptimType[names[case.optimizer]]
    return {"optimizer": choice, "learning_rate": settings.pop("lr"), **settings}


def make_sharders(case, model):
    options = {}
    if (case.sharding, case.optimizer) == ("row", "rowwise_adagrad"):  # the other way to choose one
        weights = [*model.pooled.parameters(), *model.sequences.parameters()]
        _apply_optimizer_in_backward(RowWiseAdagrad, weights, dict(cases.SETTINGS[case.optimizer]))
    else:
        options["fused_params"] = fused_params(case)
    if case.wire != "FP32":
        precision = codecs.CommType[case.wire]
        wire = codecs.QCommsConfig(precision, precision, backward_loss_scale=64.0)
        options["qcomm_codecs_registry"] = codecs.get_qcomm_codecs_registry(wire)
    pooled = EmbeddingBagCollectionSharder(**options)
    sequences = EmbeddingCollectionSharder(**options)
    if case.collisions:
        pooled = ManagedCollisionEmbeddingBagCollectionSharder(pooled)
    if case.collisions or case.buckets:
        sequences = ManagedCollisionEmbeddingCollectionSharder(sequences)
    return [pooled, sequences]


def make_plan(case, model, sharders):
    if case.sharding == "planner":
        limits = {"topic": planner.ParameterConstraints(["column_wise"], min_partition=4)}
        topology = planner.Topology(len(RANKS), "cpu")
        chooser = planner.EmbeddingShardingPlanner(topology, cases.BATCH, constraints=limits)
        return chooser.collective_plan(model, sharders, dist.group.WORLD)
    parts = zip(("pooled", "sequences"), (POOLED, SEQUENCES), sharders, strict=True)
    return ShardingPlan(
        {
            path: sharding_plan.construct_module_sharding_plan(
                getattr(model, path),
                {name: table_plan(case, name) for name in names},
                sharder,
                device_type="cpu",
            )
            for path, names, sharder in parts
        }
    )


def pieces(value):
    """The whole's shape, and this rank's pieces of it, each with its corner."""
    if not isinstance(value, ShardedTensor):
        return value.shape, [([0] * value.dim(), value.detach())]
    return value.size(), [(s.metadata.shard_offsets, s.tensor) for s in value.local_shards()]


class Run:
    def __init__(self, case):
        self.case, self.losses, self.owners = case, [], []
        model = Model(case)
        sharders = make_sharders(case, model)
        plan = make_plan(case, model, sharders)
        self.plans = {name: one for tables in plan.plan.values() for name, one in tables.items()}
        self.model = torchrec.distributed.DistributedModelParallel(
            model, device=CPU, plan=plan, sharders=sharders
        )
        for module in self.model.modules():
            if isinstance(module, HashZchManagedCollisionModule):
                module.eval()  # on the CPU, FBGEMM's hash looks ids up but cannot insert them
        for name, weight in self.of_tables("weight").items():
            for (row, column), piece in pieces(weight)[1]:
                piece.copy_(cases.initial_table(name)[row:, column:][: len(piece), : piece.size(1)])
        dense = [p for _, p in in_backward_optimizer_filter(self.model.named_parameters())]
        self.optimizer = torch.optim.SGD(dense, cases.DENSE_RATE)

    def of_tables(self, suffix):
        found = ((key.split(".")[-2:], value) for key, value in self.model.state_dict().items())
        return {name: value for (name, last), value in found if name in WIDTHS and last == suffix}

    def train(self, steps):
        batches = (batch(self.case, step) for step in steps)
        if self.case.pipeline:
            kind = getattr(train_pipelines, self.case.pipeline)
            pipeline = kind(self.model, self.optimizer, CPU)
            self.losses += [pipeline.progress(batches).item() for _ in steps]
            if kind is not train_pipelines.TrainPipelineBase:
                assert len(pipeline._pipelined_modules) == 2
            return self
        for each in batches:
            loss, _ = self.model(each)
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.losses.append(loss.item())
            self.note_owners()
        return self

    def note_owners(self):
        rows, owners = self.of_tables("_mch_remapped_ids_mapping"), {}
        for name, ids in self.of_tables("_mch_sorted_raw_ids").items():
            owners[name] = ids.local_tensor()[rows[name].local_tensor().argsort()]
        self.owners.append(owners)

    def state(self, with_step):
        """FBGEMM saves Adam without its step."""
        fused = self.model.fused_optimizer.state_dict()
        for states in () if with_step else fused["state"].values():
            for key in [key for key in states if key.endswith(".earlier_steps")]:
                del states[key]
        state = {"model": self.model.state_dict(), "fused": fused}
        if self.case.optimizer == "sgd":  # torch would not save this key, and then ask for it
            del state["fused"]
        return state

    def save(self, folder, with_step=True):
        dcp.save(self.state(with_step), checkpoint_id=folder / str(self.case))
        return self

    def load(self, folder, step=None):
        state = self.state(with_step=step is None)
        dcp.load(state, checkpoint_id=folder / str(self.case))
        if step is not None:
            self.model.fused_optimizer.set_optimizer_step(step)
        return self

    def report(self):
        trained = {f"{name}.weight": value for name, value in self.of_tables("weight").items()}
        for states in self.model.fused_optimizer.state_dict()["state"].values():
            trained |= states
        trained |= self.model.module.head.layers.state_dict()
        cuts = {
            name: sorted({shard.shard_offsets[1] for shard in one.sharding_spec.shards})
            for name, one in self.plans.items()
            if one.compute_kernel == "fused"
        }
        return {
            "losses": self.losses,
            "owners": self.owners,
            "cuts": cuts,
            "trained": {key: pieces(value) for key, value in trained.items()},
            "makers": sorted({type(m).__module__.split(".")[0] for m in self.table_modules()}),
        }

    def table_modules(self):
        sharded = [m for m in self.model.modules() if hasattr(m, "_lookups")]
        inner = (m for each in sharded for lookup in each._lookups for m in lookup.modules())
        return [m for m in inner if hasattr(m, "embedding_specs")]


def refused():
    """What TorchRec's users are told when they ask for each thing that only FBGEMM has."""

    def with_cache():
        model = Model(cases.Case("table")).pooled
        sharder = EmbeddingBagCollectionSharder({"cache_load_factor": 0.5})
        tables = dict.fromkeys(POOLED, sharding_plan.row_wise(compute_kernel="fused_uvm_caching"))
        plan = sharding_plan.construct_module_sharding_plan(
            model, tables, sharder, device_type="cpu"
        )
        ranks = torchrec.distributed.ShardingEnv.from_process_group(dist.group.WORLD)
        sharder.shard(model, plan, ranks, CPU)

    def quantized():
        model = torchrec.EmbeddingBagCollection([config(torchrec.EmbeddingBagConfig, "shop")])
        quantize_inference_model(nn.Sequential(model))

    requests = {
        "cache": with_cache,
        "ssd": lambda: Run(cases.Case("row", kernel="key_value")),
        "quantized": quantized,
        "8-bit collective": lambda: Run(cases.Case("row", wire="INT8")),
    }
    told = {}
    for name, request in requests.items():
        try:
            request()
        except (NotImplementedError, AttributeError) as error:
            told[name] = str(error)
    return told
