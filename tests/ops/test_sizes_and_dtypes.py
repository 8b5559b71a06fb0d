"""Valid calls that FBGEMM refuses or gets wrong, and sizes at which kernels change their ways."""

import pytest
import torch

import formulas
from jagforge import dtypes
from support import assert_same, t

pytestmark = pytest.mark.kernels

I32 = torch.int32


def bucketize_both(ops, lengths, ids, sizes, ranks, **options):
    call = dict(lengths=lengths, indices=ids, block_sizes=sizes, my_size=ranks, **options)
    call |= {"bucketize_pos": True, "sequence": True, "return_bucket_mapping": True}
    actual = ops.block_bucketize_sparse_features_inference(**call)
    assert_same(actual, formulas.block_bucketize_sparse_features_inference(**call))
    return actual


def test_bucketize_follows_strides(ops):
    ids, weights = torch.randint(50, (12,))[::2], torch.rand(6, 3)[:, 1]
    bucketize_both(ops, t(2, 9, 4)[::2], ids, t(7), 3, weights=weights)


def test_int32_ids_with_blocks_past_2_to_the_31(ops):
    ids = t(5, (1 << 30) + 1, (1 << 31) - 1, -1, dtype=I32)
    found = bucketize_both(ops, t(4, dtype=I32), ids, t(1 << 30, dtype=I32), 4)
    assert found[5].tolist() == [0, 1, 1, 3]


def test_block_sizes_whose_product_passes_2_to_the_64(ops):
    ids = t(3, -1, 1 << 62)
    bucketize_both(ops, t(3), ids, t(1 << 62), 2, total_num_blocks=t(16))
    edges = [t(0, 1 << 61, (1 << 63) - 1)]
    bucketize_both(ops, t(3), ids, t(0), 2, total_num_blocks=t(1 << 62), block_bucketize_pos=edges)


def test_the_bucket_mapping_does_not_need_sequence(ops):
    found = ops.block_bucketize_sparse_features_inference(
        t(3), t(7, 2, 9), False, False, t(5), 2, return_bucket_mapping=True
    )
    assert_same(found[4:], [None, t(1, 0, 1)])


def test_no_boundaries_means_even_blocks(ops):
    assert bucketize_both(ops, t(2), t(7, 2), t(5), 2, block_bucketize_pos=[])[5].tolist() == [1, 0]


@pytest.mark.parametrize("ranks", [1, 2, 16, 17, 32, 33, 256, 257, 1024, 20_000])
@pytest.mark.parametrize("uneven", [False, True])
def test_any_number_of_ranks(ops, ranks, uneven):
    lengths = t(0, 2500, 1, 0, 0, 300)
    edges = [torch.cat([t(0), torch.randint(9, (ranks,)).cumsum(0)]) for _ in range(2)]
    ids, edges = torch.randint(5 * ranks, (2801,)), edges if uneven else None
    bucketize_both(ops, lengths, ids, t(4, 3), ranks, block_bucketize_pos=edges)


@pytest.mark.parametrize("dtype", dtypes.ALL, ids=lambda dtype: dtype.name)
@pytest.mark.parametrize("width", [(), (2,), (3, 5)], ids=str)
def test_rows_of_any_dtype_move_whole_from_an_odd_offset(ops, dtype, width):
    lengths, permute = t(70, 0, 3, 129, 1), t(3, 3, 4, 1, 0)
    raw = torch.randint(2 if dtype.name == "bool" else 256, (204, *width, dtype.bits // 8)).byte()
    values = raw.view(getattr(torch, dtype.name))[1:, ..., 0]
    _, new_values, new_weights = ops.permute_1D_sparse_data(permute, lengths, values, values)
    expected = formulas.permute_1D_sparse_data(permute, lengths, raw[1:])[1].view(values.dtype)[
        ..., 0
    ]
    assert_same([new_values, new_weights], [expected] * 2)


@pytest.mark.parametrize("width", [1, 2, 3, 7, 8, 9, 31, 33, 64, 65, 127, 129, 1000, 4097])
def test_rows_of_any_width(ops, width):
    table, index = torch.randint(256, (20, width)).byte(), torch.randint(20, (45,))
    assert_same(ops.group_index_select_dim0([table], [index]), [table[index]])
    bucketize_both(ops, t(9, 11), torch.randint(30, (20,)), t(8), 3, weights=table)


@pytest.mark.parametrize(
    "lengths",
    [torch.ones(9000), t(40_000), t(3, 40_000, 0, 2), torch.arange(9000) % 3001 == 0],
    ids=["one-hot", "one giant", "giant among few", "nearly all empty"],
)
def test_any_skew(ops, threads, lengths):
    threads(3)
    lengths, permute = lengths.long(), torch.randperm(len(lengths))
    ids = torch.randint(99, (int(lengths.sum()),))
    call = (permute, lengths, ids, ids.half())
    assert_same(ops.permute_1D_sparse_data(*call), formulas.permute_1D_sparse_data(*call))
    bucketize_both(ops, lengths, ids, t(20), 4)


def test_inverse_permute_undoes_the_plain_call(ops):
    lengths, permute = torch.randint(6, (50,)), torch.randperm(50)
    values = torch.rand(int(lengths.sum()), 2)
    there = ops.permute_1D_sparse_data(permute, lengths, values)
    assert_same(ops.permute_1D_sparse_data(permute, *there, None, True), [lengths, values, None])


def test_nothing_to_do(ops):
    none = t()
    assert_same(ops.permute_1D_sparse_data(none, t(1, 2), t(4, 5, 6)), [none, none, None])
    assert_same(ops.permute_1D_sparse_data(none, none, none, none, 0), [none] * 3)
    assert_same(ops.invert_permute(none), none)
    assert ops.group_index_select_dim0([], []) == []
    assert_same(ops.batch_index_select_dim0(none, none, [], [], []), none)
    assert_same(ops.batch_index_select_dim0(t(4, 5, 6), t(1), [0, 1], [1, 2], [1, 1]), t(6))
    bucketize_both(ops, none, none, none, 3)
    bucketize_both(ops, t(0, 0), none, t(5), 3)


@pytest.mark.parametrize("width", [(), (3,), (40,)])
def test_float_sums_have_the_same_bits_for_any_number_of_threads(ops, threads, width):
    values, ends = torch.randn(70_000, *width), t(0, 3, 3, 50_000, 50_020, 69_999)

    def sums(count):
        threads(count)
        return [ops.segment_sum_csr(1, ends, values), ops.asynchronous_inclusive_cumsum(values)]

    first = sums(1)
    torch.testing.assert_close(
        first[0][2].double(), values[3:50_000].double().sum(0), atol=0.01, rtol=0
    )
    torch.testing.assert_close(
        first[1].flatten().double(), values.double().flatten().cumsum(0), atol=0.05, rtol=0
    )
    for count in (2, 3, 7):
        assert_same(sums(count), first)


def test_an_integer_sum_is_exact_or_an_error(ops):
    top = (1 << 63) - 1
    assert ops.segment_sum_csr(1, t(0, 4), t(top, top, -top, -7)).tolist() == [top - 7]
    halves = torch.randint(-top, top, (5000,))
    cancelling = torch.cat([halves, t(-top - 1, top), -halves.flip(0)])
    assert ops.segment_sum_csr(1, t(0, len(cancelling)), cancelling).tolist() == [-1]
    for values in (t(1, top, 1), t(1, 100, 28, dtype=torch.int8)):
        with pytest.raises(RuntimeError, match="too narrow for the sum of segment 1"):
            ops.segment_sum_csr(1, t(0, 1, 3), values)


@pytest.mark.parametrize(
    ("dtype", "value"), [(torch.uint8, -1), (torch.int32, 2.0**31), (torch.int64, torch.nan)]
)
def test_padding_that_the_dtype_cannot_hold_is_an_error(ops, dtype, value):
    with pytest.raises(RuntimeError, match=r"cannot pad \w+ data with"):
        ops.jagged_to_padded_dense(t(1, dtype=dtype), [t(0, 1)], [2], value)


def test_empty_tables_whose_widths_sum_past_64_bits(ops):
    sizes = ([0, 0, 0], [0, 0, 2], [1 << 62, 1 << 62, 1])
    tables = torch.ones(2, dtype=torch.complex64, requires_grad=True)
    picked = ops.batch_index_select_dim0(tables, t(), *sizes, True)
    assert torch.autograd.grad(picked, tables, picked)[0].tolist() == [0, 0]
