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
        name = "block_bucketize_sparse_features" + ("_inference" if inference else "")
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


def offsets_of(lengths):
    return torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).to(lengths.dtype)


@each_index
def test_permute_2D(ops, peer, index):
    for seed in SEEDS:
        lengths = torch.randint(1 + 3 ** (seed % 4), (1 + seed, 1 + 37 * seed), dtype=index)
        permute = torch.randint(len(lengths), (2 * seed + 1,), dtype=torch.int32)
        values = torch.randint(1 << 30, (int(lengths.sum()),), dtype=index)
        weights = torch.rand(len(values)) if seed % 2 else None
        agree(ops, peer, "permute_2D_sparse_data", permute, lengths, values, weights)
        flat = (permute, lengths.flatten(), values, lengths.size(1), weights)
        agree(ops, peer, "permute_2D_sparse_data_input1D", *flat, int(lengths[permute].sum()))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.float32])
@pytest.mark.parametrize("kind", ["complete", "inclusive", "exclusive"])
def test_cumsums(ops, peer, kind, dtype):
    for shape in ([0], [1], [3, 0], [7, 5], [40_000], [3, 20_000], [3000, 3]):
        numbers = torch.randint(9 if dtype.is_floating_point else 1 << 30, shape).to(dtype)
        agree(ops, peer, f"asynchronous_{kind}_cumsum", numbers)  # int32 wraps; floats are exact


@each_index
def test_ranges_and_sums(ops, peer, index):
    for seed in SEEDS:
        lengths = torch.randint(1 + 3 ** (seed % 5), (1 + 40 * seed,), dtype=index)
        lengths[0] += 9000 * (seed == 5)
        offsets, total = offsets_of(lengths), int(lengths.sum())
        agree(ops, peer, "lengths_range", lengths, [total, 1] if seed % 2 else None)
        agree(ops, peer, "offsets_range", offsets[: -1 if seed % 2 else None], total)
        for values in (torch.randint(99, (3 * total + 5,), dtype=index), torch.rand(3 * total)):
            agree(ops, peer, "segment_sum_csr", 3, offsets[seed % 2 :].int(), values, rounds=True)
        order = torch.randperm(len(lengths), dtype=index)
        expanded = (order, offsets, offsets_of(lengths[order]), total)
        agree(ops, peer, "expand_into_jagged_permute", *expanded)


@each_index
def test_rebuilding_the_unbucketize_permute_and_rows_of_weights(ops, peer, index):
    lengths = torch.randint(9, (60,), dtype=index)
    ids = torch.randint(90, (int(lengths.sum()),), dtype=index)
    call = (lengths, ids, True, True, torch.tensor([7, 30], dtype=index), 3)
    found = peer.block_bucketize_sparse_features_inference(*call, return_bucket_mapping=True)
    agree(ops, peer, "populate_bucketized_permute", lengths, found[0], found[5])
    agree(
        ops, peer, "block_bucketize_sparse_features_2d_weights", *call, torch.rand(len(ids), 5), 5
    )


@pytest.mark.parametrize("levels", [1, 2, 3])
@pytest.mark.parametrize("trailing", [(), (1,), (40,)])
def test_padding(ops, peer, levels, trailing):
    offsets = [offsets_of(torch.randint(6, (9,)))]
    for _ in range(levels - 1):
        offsets.append(offsets_of(torch.randint(6, (int(offsets[-1][-1]),))))
    values = torch.rand(int(offsets[-1][-1]), *trailing, requires_grad=True)
    call = (values, offsets, [4, 2, 7][:levels], -1.5)
    ours = with_gradients(lambda: ops.jagged_to_padded_dense(*call), [values])
    assert_same(ours, with_gradients(lambda: peer.jagged_to_padded_dense(*call), [values]))
    agree(ops, peer, "jagged_2d_to_dense", values.detach(), offsets[-1], 3)


def test_blocks_of_columns(ops, peer):
    widths, order = torch.tensor([4, 1, 33, 8, 16]), torch.tensor([3, 0, 4, 2, 1])
    pooled = torch.rand(70, 62, requires_grad=True)
    call = (pooled, offsets_of(widths), order, offsets_of(widths[order]), order.argsort())
    ours = with_gradients(lambda: ops.permute_pooled_embs_auto_grad(*call), [pooled])
    assert_same(ours, with_gradients(lambda: peer.permute_pooled_embs_auto_grad(*call), [pooled]))


def test_batch_select_with_tensors(ops, peer):
    inputs = torch.rand(5 * 4 + 9 * 3, requires_grad=True)
    call = (inputs, torch.randint(5, (14,)), *torch.tensor([[7, 7], [5, 9], [4, 3]]), True)
    ours = with_gradients(lambda: ops.batch_index_select_dim0_tensor(*call), [inputs])
    theirs = with_gradients(lambda: peer.batch_index_select_dim0_tensor(*call), [inputs])
    assert_same(ours, theirs, rounds=True)
