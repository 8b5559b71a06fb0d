"""Valid calls, varied one argument at a time: we give FBGEMM's result, or docs/fbgemm.md says not.

FBGEMM runs only the calls that we accept, since it reads out of bounds on many of the others.
"""

import itertools

import pytest
import torch

from jagforge.testing.calls import changed
from jagforge.testing.compare import moved, tensors_in
from jagforge.testing.trials import example_call
from support import SPEC, assert_same, t

I32 = torch.int32


def floats(*shape):
    return torch.arange(1.0, 1 + torch.Size(shape).numel()).view(shape)


def shapes(results):
    return [(x.device.type, x.dtype, x.shape) for x in tensors_in(results)]


SHARDING = {
    "lengths": t(2, 1, 0, 1),
    "indices": t(7, 2, 19, 4),
    "bucketize_pos": True,
    "sequence": True,
    "block_sizes": t(5, 3),
    "my_size": 2,
    "weights": floats(4),
    "batch_size_per_feature": t(1, 3),
    "max_B": 3,
    "block_bucketize_pos": [t(0, 3, 9), t(0, 5, 6)],
    "total_num_blocks": t(2, 3),
    "keep_orig_idx_per_feature": t(0, 1).bool(),
}
PERMUTE = {
    "permute": t(1, 0, dtype=I32),
    "lengths": t(1, 0, 1, 2),
    "values": t(10, 20, 30, 31),
    "weights": floats(4),
}
BLOCKS = {
    "pooled_embs": floats(3, 3),
    "offset_dim_list": t(0, 1, 3),
    "permute_list": t(1, 0),
    "inv_offset_dim_list": t(0, 2, 3),
    "inv_permute_list": t(1, 0),
}
TABLES = {"input_num_indices": [2, 2], "input_rows": [2, 3], "input_columns": [2, 1]}
PICKS = {"inputs": floats(7), "indices": t(1, 0, 2, 2)}
CALLS = {
    "permute_1D_sparse_data": PERMUTE | {"permute": t(3, 0, 2, dtype=I32)},
    "permute_2D_sparse_data": PERMUTE | {"lengths": t(1, 0, 1, 2).view(2, 2)},
    "permute_2D_sparse_data_input1D": PERMUTE | {"stride": 2},
    "permute_pooled_embs_auto_grad": BLOCKS,
    "expand_into_jagged_permute": {
        "permute": t(1, 0),
        "input_offset": t(0, 2, 5),
        "output_offset": t(0, 3, 5),
        "output_size": 5,
    },
    "invert_permute": {"permute": t(2, 0, 1)},
    "block_bucketize_sparse_features": SHARDING,
    "block_bucketize_sparse_features_inference": SHARDING | {"return_bucket_mapping": True},
    "block_bucketize_sparse_features_2d_weights": SHARDING
    | {"weights": floats(4, 2), "weights_dim": 2},
    "populate_bucketized_permute": {
        "lengths": t(2, 1),
        "bucketized_lengths": t(1, 0, 1, 1),
        "bucket_mapping": t(1, 0, 1),
    },
    "batch_index_select_dim0": PICKS | TABLES,
    "batch_index_select_dim0_tensor": PICKS | {name: t(*sizes) for name, sizes in TABLES.items()},
    "group_index_select_dim0": {"input_group": [floats(3, 2)], "indices_group": [t(0, 0)]},
    "asynchronous_complete_cumsum": {"t_in": t(1, 2, 3)},
    "asynchronous_inclusive_cumsum": {"t_in": t(1, 2, 3)},
    "asynchronous_exclusive_cumsum": {"t_in": t(1, 2, 3)},
    "segment_sum_csr": {"batch_size": 2, "csr_seg": t(0, 2, 3, dtype=I32), "values": floats(6)},
    "offsets_range": {"offsets": t(0, 2, 2), "range_size": 5},
    "lengths_range": {"t_in": t(2, 0, 3)},
    "jagged_to_padded_dense": {"values": floats(4, 2), "offsets": [t(0, 1, 4)], "max_lengths": [2]},
    "jagged_2d_to_dense": {"values": floats(4, 2), "offsets": t(0, 1, 4), "max_sequence_length": 2},
}
CHANGES = {
    "first": lambda x: x.unsqueeze(0),
    "last": lambda x: x.unsqueeze(-1),
    "spare": lambda x: torch.cat([x, x[-1:]]),
}

# The changes that an op refuses, by argument. docs/fbgemm.md lists those that FBGEMM takes.
ALL = "first last spare"
PERMUTE_REFUSES = {"lengths": "spare", "values": "first spare", "weights": "first spare"}
PER_FEATURE = ("block_sizes", "batch_size_per_feature", "total_num_blocks")
SHARDING_REFUSES = {
    **dict.fromkeys(("lengths", *PER_FEATURE, "keep_orig_idx_per_feature"), "spare"),
    "indices": ALL,
    "weights": "first spare",
    "block_bucketize_pos": "first last",
}
REFUSED = {
    "permute_1D_sparse_data": PERMUTE_REFUSES,
    "permute_2D_sparse_data": PERMUTE_REFUSES | {"lengths": ALL},
    "permute_2D_sparse_data_input1D": PERMUTE_REFUSES,
    "permute_pooled_embs_auto_grad": dict.fromkeys(BLOCKS, "spare") | {"pooled_embs": ""},
    "expand_into_jagged_permute": dict.fromkeys(CALLS["expand_into_jagged_permute"], "spare"),
    "invert_permute": {"permute": ALL},
    "block_bucketize_sparse_features": SHARDING_REFUSES,
    "block_bucketize_sparse_features_inference": SHARDING_REFUSES,
    "block_bucketize_sparse_features_2d_weights": SHARDING_REFUSES | {"weights": ALL},
    "populate_bucketized_permute": {
        "lengths": "spare",
        "bucketized_lengths": "spare",
        "bucket_mapping": ALL,
    },
    "batch_index_select_dim0": dict.fromkeys(PICKS, ALL),
    "batch_index_select_dim0_tensor": dict.fromkeys(PICKS | TABLES, ALL),
    "group_index_select_dim0": {"indices_group": "first last"},
    "segment_sum_csr": {"values": "first"},
    "offsets_range": {"offsets": "first last"},
    "jagged_to_padded_dense": {"values": "first", "offsets": "first last"},
    "jagged_2d_to_dense": {"values": "first", "offsets": "first last"},
}
# We move whole rows of these, where FBGEMM reads them flat. So only the elements are the same.
ROWS = {
    ("segment_sum_csr", "values", "last"),
    *itertools.product(
        (name for name in CALLS if "sparse_data" in name), ("values", "weights"), ["last"]
    ),
}
# FBGEMM refuses these, or misreads them. Our result has the elements of the plain call's.
OURS_ALONE = {
    ("permute_pooled_embs_auto_grad", "offset_dim_list", "first"),
    ("lengths_range", "t_in", "first"),
    ("lengths_range", "t_in", "last"),
    ("jagged_to_padded_dense", "values", "last"),
    ("jagged_2d_to_dense", "values", "last"),
    ("populate_bucketized_permute", "bucketized_lengths", "last"),
}


@pytest.mark.parametrize(
    "name", [op.name for op in SPEC.ops.values() if op.replaces and op.name not in CALLS]
)
def test_any_other_op_has_an_example_that_fbgemm_agrees_with(ops, peer, name):
    op = SPEC.ops[name]
    call = example_call(op, op.examples[0])
    if name in ("permute_multi_embedding", "reorder_batched_ad_indices", "pack_segments"):
        call = changed(call, lambda x: x if x.is_floating_point() else x.int())  # as FBGEMM needs
    try:
        expected = getattr(peer, op.replaces.removeprefix("fbgemm::"))(**call)
    except NotImplementedError:
        pytest.skip("FBGEMM has this op for CUDA only")
    assert_same(getattr(ops, name)(**call), expected, rounds=True)


@pytest.mark.kernels
@pytest.mark.parametrize("name", CALLS)
def test_a_further_dimension_or_a_spare_entry(ops, peer, name):
    ours, theirs = getattr(ops, name), getattr(peer, name)
    tensors = {arg: value for arg, value in CALLS[name].items() if list(tensors_in(value))}
    for (arg, value), (kind, change) in itertools.product(tensors.items(), CHANGES.items()):
        varied = [*map(change, value)] if isinstance(value, list) else change(value)
        call, case = CALLS[name] | {arg: varied}, (name, arg, kind)
        print(case)
        if kind in REFUSED.get(name, {}).get(arg, "").split():
            with pytest.raises(RuntimeError, match=f"^{name}: "):
                ours(**call)
        elif case in ROWS:
            assert_same(*([x.flatten() for x in tensors_in(op(**call))] for op in (ours, theirs)))
        elif case in OURS_ALONE:
            assert_same(ours(**call).flatten(), theirs(**CALLS[name]).flatten())
        else:
            assert_same(ours(**call), theirs(**call))


@pytest.mark.parametrize("name", [name for name in CALLS if not name.endswith("_tensor")])
def test_meta_data_with_any_one_index_tensor_on_the_cpu(name):
    op, call = getattr(torch.ops.jagforge, name), CALLS[name]
    if "sparse_data" in name:
        call = call | {"permuted_lengths_sum": 4}
    if name == "lengths_range":
        call = call | {"shape": [5]}
    expected, on_meta = shapes(moved(op(**call), "meta")), moved(call, "meta")
    assert shapes(op(**on_meta)) == expected
    tensors = {arg: list(tensors_in(value)) for arg, value in call.items()}
    if sum(map(bool, tensors.values())) > 1:
        for arg in (arg for arg, xs in tensors.items() if xs and not xs[0].is_floating_point()):
            assert shapes(op(**on_meta | {arg: call[arg]})) == expected


NO_BAGS, EMPTY_BAGS = t(), t(0, 0)
NO_IDS = {"indices": t(), "weights": floats(0)}
NO_VALUES = {"values": t(), "weights": floats(0)}
EMPTY = [
    ("permute_1D_sparse_data", {"permute": t(dtype=I32)}),
    ("permute_1D_sparse_data", {"permute": t(dtype=I32), "lengths": NO_BAGS, **NO_VALUES}),
    ("permute_1D_sparse_data", {"lengths": t(0, 0, 0, 0), **NO_VALUES}),
    ("permute_2D_sparse_data", {"permute": t(dtype=I32)}),
    ("permute_2D_sparse_data", {"lengths": NO_BAGS.view(2, 0), **NO_VALUES}),
    ("permute_2D_sparse_data_input1D", {"permute": t(dtype=I32)}),
    ("permute_2D_sparse_data_input1D", {"lengths": t(0, 0, 0, 0), **NO_VALUES}),
    *(
        ("permute_pooled_embs_auto_grad", {"pooled_embs": floats(*shape)})
        for shape in ([0], [0, 0], [0, 3], [0, 7], [2, 0], [2, 3, 0], [2, 0, 4], [0, 1, 2, 3])
    ),
    ("invert_permute", {"permute": t()}),
    ("block_bucketize_sparse_features", {"lengths": t(0, 0, 0, 0), **NO_IDS}),
    (
        "block_bucketize_sparse_features",
        {"lengths": NO_BAGS, "batch_size_per_feature": t(0, 0), **NO_IDS},
    ),
    ("group_index_select_dim0", {"indices_group": [t()]}),
    ("segment_sum_csr", {"csr_seg": t(0, dtype=I32)}),
    ("segment_sum_csr", {"csr_seg": t(0, 0, 0, dtype=I32), "values": floats(0)}),
    ("offsets_range", {"offsets": EMPTY_BAGS, "range_size": 0}),
    ("lengths_range", {"t_in": EMPTY_BAGS}),
    ("jagged_to_padded_dense", {"values": floats(0, 2), "offsets": [EMPTY_BAGS]}),
    ("jagged_to_padded_dense", {"offsets": [t(0)]}),
    ("jagged_to_padded_dense", {"max_lengths": [0]}),
    ("jagged_2d_to_dense", {"values": floats(0, 2), "offsets": t(0)}),
]


@pytest.mark.kernels
@pytest.mark.parametrize(("name", "change"), EMPTY)
def test_empty_shapes(ops, peer, name, change):
    call = CALLS[name] | change
    assert_same(getattr(ops, name)(**call), getattr(peer, name)(**call))


@pytest.mark.kernels
@pytest.mark.parametrize("name", [name for name in CALLS if name.startswith("block_bucketize")])
@pytest.mark.parametrize("block_size", [0, 4])
def test_few_boundaries_and_blocks_that_the_ranks_do_not_share_evenly(ops, peer, name, block_size):
    call = CALLS[name] | {"block_sizes": t(block_size, block_size), "my_size": 3}
    for edges in ([t(0, 8, 16, 20), t(0, 4, 8)], [t(0, 5), t(0)]):
        call |= {"block_bucketize_pos": edges, "total_num_blocks": t(5, 2)[None]}
        assert_same(getattr(ops, name)(**call), getattr(peer, name)(**call))


@pytest.mark.kernels
def test_blocks_of_columns_with_further_dimensions_have_the_peers_gradient(ops, peer):
    pooled, upstream = floats(2, 3, 4, 2).requires_grad_(), torch.rand(2, 3, 4, 2)
    call = BLOCKS | {"pooled_embs": pooled}
    results = [library.permute_pooled_embs_auto_grad(**call) for library in (ops, peer)]
    assert_same(*results)
    assert_same(*(torch.autograd.grad(result, pooled, upstream) for result in results))
