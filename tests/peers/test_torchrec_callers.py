"""TorchRec's own callers of our ops, in one process: each gives what it gives on FBGEMM's kernels.

The sharded callers that need two ranks are in test_torchrec.py.
"""

from types import SimpleNamespace

import pytest
import torch

import jagforge_ops
from support import assert_same, optional_module, t

KEYS, BATCH = ["a", "b", "c"], 5
CPU = torch.device("cpu")


def rec(module=""):
    return optional_module(f"torchrec.{module}".rstrip("."))


def keyed(index, weighted=True, bags=3 * BATCH, **options):
    lengths = torch.randint(4, (bags,), dtype=index)
    ids = torch.randint(40, (int(lengths.sum()),), dtype=index)
    weights = torch.rand(len(ids)) if weighted else None
    return rec().KeyedJaggedTensor(KEYS, ids, weights, lengths, **options)


def variable(index):
    chosen = torch.stack([torch.randint(count, (BATCH,)) for count in (2, 4, 1)])
    return keyed(
        index, False, 7, stride_per_key_per_rank=[[2], [4], [1]], inverse_indices=(KEYS, chosen)
    )


def parts(batch):
    return [batch.lengths(), batch.values(), batch.weights_or_none()]


def permutes_and_padding(index):
    batches = [keyed(index), variable(index)]
    permuted = [batch.permute(order) for batch in batches for order in ([2, 0, 1], [1, 1], [0])]
    bags = batches[0].to_dict()["b"]
    padded = [bags.to_padded_dense(), bags.to_padded_dense(2, -1), bags.to_padded_dense_weights(5)]
    return [*map(parts, permuted), padded]


def regrouping(_):
    tensors = [
        rec().KeyedTensor(keys, [2, 3], torch.rand(BATCH, 5)) for keys in (["a", "b"], ["c", "d"])
    ]
    return rec("sparse.jagged_tensor")._fbgemm_permute_pooled_embs(
        tensors, [["d", "a"], ["c", "b"]]
    )


def regrouping_as_a_module(_):
    """One key is taken twice. The module works its arguments out once, and keeps them."""
    pooled = [torch.rand(BATCH, 5, requires_grad=True) for _ in range(2)]
    tensors = [
        rec().KeyedTensor(*own)
        for own in zip((["a", "b"], ["c", "d"]), [[2, 3]] * 2, pooled, strict=True)
    ]
    groups = [["d", "a"], ["c", "b", "a"]]
    module = rec("modules.regroup").KTRegroupAsDict(groups, ["left", "right"])
    direct = rec("sparse.jagged_tensor").permute_multi_embedding(tensors, groups)
    results = [*module(tensors).values(), *direct]
    return [*results, *torch.autograd.grad(results[:2], pooled, results[2:])]


def position_weights(index):
    module = rec("modules.feature_processor_").PositionWeightedModuleCollection(
        dict.fromkeys(KEYS, 4)
    )
    for weight in module.parameters():
        weight.data.uniform_()
    return parts(module(keyed(index, weighted=False)))


def pooling_a_variable_batch(index):
    tables = [rec().EmbeddingBagConfig(40, 4, key, feature_names=[key]) for key in KEYS]
    module = rec().EmbeddingBagCollection(tables)
    pooled = module(variable(index))
    gradients = torch.autograd.grad(pooled["b"].sum(), [*module.parameters()])
    return [pooled.values(), *gradients]


def a_pool_of_bags(index):
    pools = rec("modules.keyed_jagged_tensor_pool")
    pool = pools.KeyedJaggedTensorPool(20, dict.fromkeys(KEYS, 3), index, device=CPU)
    pool.update(t(3, 17, 0, 9, 4), keyed(index, weighted=False))
    return parts(pool.lookup(t(9, 9, 1, 17)))


def routing_ids_to_uneven_pools(index):
    route = rec("distributed.sharding.rw_pool_sharding").InferRwObjectPoolInputDist
    ranks, ids = SimpleNamespace(world_size=3), t(0, 9, 4, 25, 10, dtype=index)
    # The block size has no dimensions, as in the class's own example.
    return [route(ranks, CPU, torch.tensor(10), edges)(ids) for edges in (None, [t(0, 4, 9, 30)])]


def serving_uneven_shards(index):
    """The second table has a shard on two of the three ranks, and the third on one."""
    shards = [t(*edges, dtype=index) for edges in ((0, 10, 15, 40), (0, 25, 40), (0, 40))]
    sizes, buckets = t(14, 0, 14, dtype=index), t(4, 5, 3, dtype=index)
    sent, *routes = rec("distributed.embedding_sharding").bucketize_kjt_inference(
        keyed(index), 3, sizes, buckets, block_bucketize_row_pos=shards, is_sequence=True
    )
    return [*parts(sent), *routes]


def sending_rows_to_their_ranks(index):
    batch = keyed(index)
    rows = torch.rand(len(batch.values()), 4)
    batch = rec().KeyedJaggedTensor(KEYS, batch.values(), rows, batch.lengths())
    sent, places = rec("distributed.embedding_sharding").bucketize_embeddings_before_all2all_write(
        batch, 2, t(10, 0, 5), t(4, 2, 8)[None], output_permute=True
    )
    return [*parts(sent), places]


def ranks_with_unequal_batches(_):
    recat = rec("distributed.dist_data")._get_recat
    return [recat(2, 4, stagger, CPU, [3, 0, 1, 2]) for stagger in (1, 2)]


def counting_hits(index):
    batch = keyed(index)
    hits = batch.values() % 2 == 0
    halves = rec("distributed.pec_collision_handlers").split_kjt_by_values_mask(batch, hits)
    counts = rec("modules.hash_mc_modules")._compute_lengths_from_hits(batch.lengths(), hits)
    return [*map(parts, halves), counts]


CALLERS = [
    permutes_and_padding,
    regrouping,
    regrouping_as_a_module,
    position_weights,
    pooling_a_variable_batch,
    a_pool_of_bags,
    routing_ids_to_uneven_pools,
    serving_uneven_shards,
    sending_rows_to_their_ranks,
    ranks_with_unequal_batches,
    counting_hits,
]


@pytest.mark.parametrize("caller", CALLERS, ids=lambda caller: caller.__name__)
def test_the_caller_gets_the_same(caller):
    def results():
        torch.manual_seed(0)
        return [caller(index) for index in (torch.int32, torch.int64)]

    expected = results()
    with jagforge_ops.take_over(), torch.profiler.profile() as profile:
        found = results()
    assert any(event.name.startswith("jagforge::") for event in profile.events())
    assert_same(found, expected)


def test_keyed_tensors_regroup_on_our_kernel():
    tensors = [rec().KeyedTensor(["a", "b"], [2, 3], torch.rand(BATCH, 5))]
    with jagforge_ops.take_over(), torch.profiler.profile() as profile:
        found = rec("sparse.jagged_tensor").permute_multi_embedding(tensors, [["b"], ["a"]])
    assert "jagforge::permute_multi_embedding" in {event.name for event in profile.events()}
    assert_same(found, [tensors[0]["b"], tensors[0]["a"]])


@pytest.fixture
def one_rank():
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    yield rec("distributed.types").ShardingEnv.from_process_group(torch.distributed.group.WORLD)
    torch.distributed.destroy_process_group()


def test_a_sharded_collection_looks_up_each_distinct_id_once(one_rank):
    """FBGEMM has no CPU kernel for this, so the measure is the same model without it."""
    planning, lengths = rec("distributed.sharding_plan"), torch.randint(9, (3 * BATCH,))
    batch = rec().KeyedJaggedTensor(KEYS, torch.randint(12, (lengths.sum(),)), lengths=lengths)

    def trained(dedup):
        torch.manual_seed(0)
        features = {"shared": KEYS[:2], "own": KEYS[2:]}
        tables = [
            rec().EmbeddingConfig(40, 4, name, feature_names=own) for name, own in features.items()
        ]
        module = rec().EmbeddingCollection(tables, device=CPU)
        sharder = rec("distributed.embedding").EmbeddingCollectionSharder(use_index_dedup=dedup)
        plan = planning.construct_module_sharding_plan(
            module,
            dict.fromkeys(features, planning.table_wise(0, compute_kernel="fused")),
            sharder,
            1,
            1,
            "cpu",
        )
        sharded = sharder.shard(module, plan, one_rank, CPU)
        rows = [bags.values() for bags in sharded(batch).values()]
        torch.cat(rows).square().sum().backward()
        return rows, [weight.local_tensor() for weight in sharded.state_dict().values()]

    assert len(batch["a"].values().unique()) < len(batch["a"].values())
    with jagforge_ops.take_over(), torch.profiler.profile() as profile:
        torch.testing.assert_close(trained(dedup=True), trained(dedup=False))
    assert "jagforge::jagged_unique_indices" in {event.name for event in profile.events()}
