"""Each kind of bad call, with the words that it gets. FBGEMM crashes or returns garbage on most."""

import pytest
import torch

from support import t

pytestmark = pytest.mark.kernels

BIG = (1 << 63) - 1
I32 = torch.int32

BUCKETIZE = {
    "lengths": t(2, 1),
    "indices": t(7, 2, 9),
    "bucketize_pos": False,
    "sequence": False,
    "block_sizes": t(5),
    "my_size": 2,
}
BUCKETIZE_FAULTS = [
    ({"my_size": 0}, "my_size is 0, but must be at least 1"),
    ({"my_size": -3}, "my_size is -3, but must be at least 1"),
    ({"block_sizes": t()}, "lengths has 2 bags, which cannot be shared equally by the 0 features"),
    ({"block_sizes": t(5, 5, 5)}, "2 bags, which cannot be shared equally by the 3 features"),
    ({"block_sizes": t(-5)}, "block_sizes[0] is -5, but must be at least 0"),
    ({"lengths": t(4, -1)}, "lengths[1] is -1, but must not be negative"),
    ({"lengths": t(2, 2)}, "the sum of lengths is 4, but the length of indices is 3"),
    ({"lengths": t(1, 1)}, "the sum of lengths is 2, but the length of indices is 3"),
    ({"lengths": t()}, "the sum of lengths is 0, but the length of indices is 3"),
    ({"weights": torch.rand(2)}, "weights has 2 rows, but must have 3, as indices has"),
    ({"batch_size_per_feature": t(3)}, "the sum of batch_size_per_feature is 3, but the length"),
    ({"total_num_blocks": t(3)}, "total_num_blocks[0] is 3, but must be a multiple of my_size"),
    ({"total_num_blocks": t(0)}, "total_num_blocks[0] is 0, but must be a multiple of my_size"),
    ({"block_bucketize_pos": [t(1, 4, 9)]}, "block_bucketize_pos[0][0] is 1, but must be 0"),
    ({"block_bucketize_pos": [t(0, 4, 3)]}, "block_bucketize_pos[0][2] is 3, below the 4 before"),
    ({"block_bucketize_pos": [t()]}, "block_bucketize_pos[0] is empty, but must start at 0"),
    ({"block_bucketize_pos": [t(0, 4, 9)], "total_num_blocks": t(0)}, "is 0, but must be above 0"),
    (
        {"block_bucketize_pos": [t(0, 1, 2)] * 2},
        "block_bucketize_pos has 2 tensors, but must have 1",
    ),
    ({"block_bucketize_pos": [t(0, 0, 0)], "block_sizes": t(0)}, "ends at 0, but must end above 0"),
    ({"indices": torch.rand(3)}, "indices has dtype float32, but must be int32 or int64"),
    ({"my_size": 1 << 62}, "overflows 64 bits"),
]

CASES = {
    "permute_1D_sparse_data": (
        {"permute": t(2, 0, 1), "lengths": t(2, 1, 1), "values": t(10, 11, 20, 30)},
        [
            ({"permute": t(3, 0, 1)}, "permute[0] is 3, but lengths has 3 segments"),
            ({"permute": t(0, -1, 7)}, "permute[1] is -1, but lengths has 3 segments"),
            ({"lengths": t(2, -1, 1)}, "lengths[1] is -1, but must not be negative"),
            (
                {"lengths": t(2, 2, 1)},
                "the sum of lengths is 5, but the length of values is only 4",
            ),
            ({"lengths": t(BIG, BIG, 6)}, "the sum of lengths overflows 64 bits"),
            ({"permuted_lengths_sum": 3}, "lengths is 4, but permuted_lengths_sum is 3"),
            ({"permuted_lengths_sum": 5}, "lengths is 4, but permuted_lengths_sum is 5"),
            ({"permuted_lengths_sum": 1 << 60}, "lengths is 4, but permuted_lengths_sum is 1152"),
            ({"permuted_lengths_sum": -1}, "permuted_lengths_sum is -1, but must not be negative"),
            ({"weights": torch.rand(3)}, "weights has 3 rows, but must have 4, as values has"),
            ({"permute": t(0, 0, 1), "inverse_permute": True}, "permute[1] is 0 like an earlier"),
            ({"permute": t(0, 1), "inverse_permute": True}, "permute has 2 entries, but inverse_"),
            (
                {"permute": t(2, 0, 1).short()},
                "permute has dtype int16, but must be int32 or int64",
            ),
            ({"values": torch.tensor(1)}, "values has 0 dimensions, but must have at least 1"),
        ],
    ),
    "invert_permute": (
        {"permute": t(2, 0, 1)},
        [
            ({"permute": t(0, 0, 1)}, "permute[1] is 0 like an earlier entry"),
            ({"permute": t(2, 0, 1)[None]}, "permute has 2 dimensions, but must have 1"),
            ({"permute": t(0, 3, 1)}, "permute[1] is 3, but permute has 3 entries"),
            ({"permute": t(0, 1, -1, dtype=I32)}, "permute[2] is -1, but permute has 3 entries"),
        ],
    ),
    "block_bucketize_sparse_features": (BUCKETIZE, BUCKETIZE_FAULTS),
    "block_bucketize_sparse_features_inference": (BUCKETIZE, BUCKETIZE_FAULTS),
    "batch_index_select_dim0": (
        {
            "inputs": torch.rand(7),
            "indices": t(1, 0, 2),
            "input_num_indices": [2, 1],
            "input_rows": [2, 3],
            "input_columns": [2, 1],
        },
        [
            ({"indices": t(1, 2, 2)}, "indices[1] is 2, but part 0 of inputs has 2 rows"),
            ({"indices": t(1, 0, -1)}, "indices[2] is -1, but part 1 of inputs has 3 rows"),
            ({"indices": t(1, 0)}, "indices has 2 elements, but its parts"),
            ({"inputs": torch.rand(6)}, "inputs has 6 elements, but its parts"),
            ({"input_rows": [2]}, "input_rows has 1 entries, but must have 2"),
            ({"input_columns": [2, -1]}, "input_columns[1] is -1, but must be at least 0"),
            ({"input_rows": [1 << 62, 3]}, "overflows 64 bits"),
            (
                {"permute_output_dim_0_1": True},
                "input_num_indices[1] must equal input_num_indices[0]",
            ),
        ],
    ),
    "group_index_select_dim0": (
        {"input_group": [torch.rand(2, 3), torch.rand(4)], "indices_group": [t(1), t(3, 0)]},
        [
            ({"indices_group": [t(1)]}, "indices_group has 1 tensors, but must have 2"),
            (
                {"indices_group": [t(1), t(3, 4)]},
                "indices_group[1][1] is 4, but input_group[1] has 4",
            ),
            (
                {"indices_group": [t(-1), t(9)]},
                "indices_group[0][0] is -1, but input_group[0] has 2",
            ),
            ({"indices_group": [t(1), t(0).float()]}, "indices_group[1] has dtype float32"),
            ({"input_group": [torch.rand(1, 0), torch.rand(4)]}, "indices_group[0][0] is 1, but"),
        ],
    ),
}


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [(name, *fault) for name, (_, faults) in CASES.items() for fault in faults],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_the_error_says_what_is_wrong_and_the_next_call_works(ops, name, change, words):
    op, valid = getattr(ops, name), CASES[name][0]
    with pytest.raises(RuntimeError) as caught:
        op(**valid | change)
    assert str(caught.value).startswith(f"{name}: ")
    assert words in str(caught.value)
    op(**valid)


def test_of_many_faults_the_first_is_reported_for_any_number_of_threads(ops, threads):
    permute = torch.arange(20_000)
    permute[7001::97] = -5
    for count in (1, 2, 3, 7):
        threads(count)
        with pytest.raises(RuntimeError, match=r"permute\[7001\] is -5"):
            ops.permute_1D_sparse_data(permute, torch.ones(20_000).long(), torch.rand(20_000))
