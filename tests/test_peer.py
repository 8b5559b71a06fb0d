"""The ops against FBGEMM's, on the calls that it gets right."""

import random

import pytest
import torch

from support import SPEC, assert_same

pytestmark = pytest.mark.kernels

SEEDS = range(12)
each_index = pytest.mark.parametrize("index", [torch.int32, torch.int64])


def agree(ops, peer, name, *args, rounds=False, **kwargs):
    assert_same(getattr(ops, name)(*args, **kwargs), getattr(peer, name)(*args, **kwargs), rounds)


@pytest.mark.parametrize(
    "op", [op for op in SPEC.ops.values() if op.replaces], ids=lambda op: op.name
)
def test_a_call_written_for_the_peer_fits(peer, op):
    theirs = getattr(peer, op.replaces.removeprefix("fbgemm::")).default._schema
    ours = getattr(torch.ops.jagforge, op.name).default._schema

    def described(arguments):
        return [(a.name, str(a.type), a.has_default_value(), a.default_value) for a in arguments]

    assert described(ours.arguments)[: len(theirs.arguments)] == described(theirs.arguments)
    assert all(extra.has_default_value() for extra in ours.arguments[len(theirs.arguments) :])
    assert [str(r.type) for r in ours.returns] == [str(r.type) for r in theirs.returns]


@each_index
def test_permute(ops, peer, index):
    for seed in SEEDS:
        lengths = torch.randint(1 + 3 ** (seed % 5), (1 + 40 * seed,), dtype=index)
        permute = torch.randint(len(lengths), (30 * seed + 1,), dtype=torch.int32)
        values = torch.randint(1 << 30, (int(lengths.sum()),), dtype=index)
        weights = torch.rand(len(values)) if seed % 2 else None
        total = int(lengths[permute].sum()) if seed % 3 else None
        agree(ops, peer, "permute_1D_sparse_data", permute, lengths, values, weights, total)


@each_index
def test_invert(ops, peer, index):
    for count in (1, 2, 63, 64, 65, 5000):
        agree(ops, peer, "invert_permute", torch.randperm(count, dtype=index))


@each_index
@pytest.mark.parametrize("inference", [False, True])
def test_bucketize(ops, peer, index, inference):
    for seed in range(60):
        draw = random.Random(seed)
        features, ranks = draw.randint(1, 4), draw.choice([1, 2, 3, 8, 40])
        batches = torch.randint(1, 9, (features,), dtype=index)
        variable = draw.random() < 0.4
        lengths = torch.randint(
            12, (int(batches.sum()) if variable else 5 * features,), dtype=index
        )
        ids = torch.randint(-20 * (seed % 2), 400, (int(lengths.sum()),), dtype=index)
        sizes = torch.tensor(draw.choices([0, 1, 7, 50], k=features), dtype=index)
        sequence = draw.random() < 0.5
        options = {"keep_orig_idx": draw.random() < 0.2}
        if variable:
            options |= {"batch_size_per_feature": batches, "max_B": int(batches.max())}
        if draw.random() < 0.5:
            options["weights"] = torch.rand(len(ids))
        if draw.random() < 0.4:
            options["total_num_blocks"] = ranks * torch.randint(1, 4, (features,), dtype=index)
        if draw.random() < 0.3:
            options["keep_orig_idx_per_feature"] = torch.rand(features) < 0.5
        if draw.random() < 0.4:
            steps = torch.randint(1, 15, (features, ranks))
            options["block_bucketize_pos"] = list(
                torch.nn.functional.pad(steps.cumsum(1), (1, 0)).to(index)
            )
            ids = ids.abs()
        if inference:
            options["return_bucket_mapping"] = sequence
        name = "block_bucketize_sparse_features" + "_inference" * inference
        agree(ops, peer, name, lengths, ids, seed % 3 == 0, sequence, sizes, ranks, **options)


def with_gradients(function, leaves):
    outputs = function()
    outputs = outputs if isinstance(outputs, list) else [outputs]
    torch.manual_seed(1)
    return [*outputs, *torch.autograd.grad(outputs, leaves, [torch.rand_like(o) for o in outputs])]


@pytest.mark.parametrize("permuted", [False, True])
def test_batch_select(ops, peer, permuted):
    rows, columns = [5, 40, 1, 17], [4, 3, 16, 33]
    counts = [25] * 4 if permuted else [9, 70, 3, 1]
    inputs = torch.rand(sum(map(int.__mul__, rows, columns)), requires_grad=True)
    indices = torch.cat([torch.randint(r, (k,)) for r, k in zip(rows, counts, strict=True)])
    call = (inputs, indices, counts, rows, columns, permuted)
    ours = with_gradients(lambda: ops.batch_index_select_dim0(*call), [inputs])
    theirs = with_gradients(lambda: peer.batch_index_select_dim0(*call), [inputs])
    assert_same(ours[0], theirs[0])
    assert_same(ours[1], theirs[1], rounds=True)


def test_group_select(ops, peer):
    tables = [
        torch.rand(rows, 3, width, requires_grad=True) for rows, width in ((4, 2), (30, 8), (9, 5))
    ]
    indices = [torch.randint(len(table), (20,)) for table in tables]
    ours = with_gradients(lambda: ops.group_index_select_dim0(tables, indices), tables)
    theirs = with_gradients(lambda: peer.group_index_select_dim0(tables, indices), tables)
    assert_same(ours[:3], theirs[:3])
    assert_same(ours[3:], theirs[3:], rounds=True)
