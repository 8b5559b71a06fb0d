import pytest
import torch
from torch.autograd import forward_ad

from support import assert_same, t

pytestmark = pytest.mark.kernels


def test_a_segment_used_twice_gets_the_sum_and_one_left_out_gets_zero(ops):
    values = torch.rand(5, requires_grad=True)
    new_values = ops.permute_1D_sparse_data(t(2, 0, 2), t(2, 1, 1), values)[1]
    new_values.backward(torch.tensor([1.0, 2.0, 4.0, 8.0]))
    assert values.grad.tolist() == [2.0, 4.0, 0.0, 9.0, 0.0]


def test_each_group_has_its_gradient_in_its_own_dtype(ops):
    tables = [torch.ones(1, dtype=d, requires_grad=True) for d in (torch.float16, torch.float32)]
    upstream = [torch.ones(1).half(), torch.tensor([1.0001])]
    found = torch.autograd.grad(ops.group_index_select_dim0(tables, [t(0)] * 2), tables, upstream)
    assert_same(found, upstream)


def test_only_some_groups_need_a_gradient_and_an_unused_one_gets_zeros(ops):
    tables = [torch.rand(3, 2), t(4, 5), *(torch.rand(2, requires_grad=True) for _ in range(2))]
    picked = ops.group_index_select_dim0(tables, [t(1, 1)] * 4)
    assert [out.requires_grad for out in picked] == [False, False, True, True]
    picked[3].sum().backward()
    assert tables[3].grad.tolist() == [0.0, 2.0]
    assert tables[2].grad.tolist() == [0.0, 0.0]


def test_a_thousand_groups(ops):
    tables = [torch.rand(3 + g % 4, 1 + g % 5, requires_grad=True) for g in range(1000)]
    indices = [torch.randint(3, (g % 7,)) for g in range(1000)]
    ours = ops.group_index_select_dim0(tables, indices)
    plain = [table[index] for table, index in zip(tables, indices, strict=True)]
    assert_same(ours, plain)
    upstream = [torch.rand_like(out) for out in plain]
    found, expected = (torch.autograd.grad(outs, tables, upstream) for outs in (ours, plain))
    assert_same(found, expected, rounds=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_hot_row_is_summed_in_float32(ops, dtype):
    """In its own dtype, a sum of ones would stop growing at 2,048 or 256."""
    table = torch.zeros(3, 8, dtype=dtype, requires_grad=True)
    index = torch.cat([t(0), torch.ones(8192).long(), t(2, 2)])
    expected = t(1, 8192, 2, dtype=dtype)[:, None].repeat(1, 8)
    by_rows = ops.group_index_select_dim0([table], [index])[0]
    by_segments = ops.permute_1D_sparse_data(index, t(1, 1, 1), table)[1]
    for picked in (by_rows, by_segments):
        assert_same(torch.autograd.grad(picked, table, torch.ones_like(picked))[0], expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_gradients_have_the_same_bits_every_time_and_for_any_number_of_threads(ops, threads, dtype):
    table = torch.rand(40, 9).to(dtype).requires_grad_()
    index = (torch.rand(3000) ** 4 * 40).long()
    upstream, found = torch.randn(3000, 9).to(dtype), []
    for count in (1, 2, 3, 8):
        threads(count)
        by_rows = ops.group_index_select_dim0([table], [index])[0]
        by_segments = ops.permute_1D_sparse_data(index, torch.ones(40).long(), table)[1]
        found.append([torch.autograd.grad(out, table, upstream) for out in (by_rows, by_segments)])
    assert_same(found[1:], [found[0]] * 3)


def test_an_expanded_or_missing_upstream_gradient(ops):
    values, weights = (torch.rand(3, 2, requires_grad=True) for _ in range(2))
    ops.permute_1D_sparse_data(t(1, 1), t(1, 2), values, weights)[2].sum().backward()
    assert values.grad is None
    assert weights.grad.tolist() == [[0, 0], [2, 2], [2, 2]]


def test_second_derivatives(ops):
    def function(x):
        moved = ops.permute_1D_sparse_data(t(1, 0, 1), t(1, 3), x)[1]
        picked = ops.group_index_select_dim0([x], [t(3, 3, 0)])[0]
        flat = ops.batch_index_select_dim0(x, t(1, 1), [2], [2], [2])
        sent = ops.block_bucketize_sparse_features(t(4), t(3, 0, 2, 1), False, False, t(2), 2, x)[2]
        return torch.cat([moved, picked, flat, sent]) ** 3

    assert torch.autograd.gradgradcheck(function, torch.rand(4).double().requires_grad_())


def test_forward_mode_is_refused_and_never_zero(ops):
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        ops.group_index_select_dim0([forward_ad.make_dual(torch.rand(2), torch.ones(2))], [t(0)])


def test_changing_the_indices_before_the_backward_is_an_error():
    table, index = torch.rand(2, requires_grad=True), t(0)
    picked = torch.ops.jagforge.group_index_select_dim0([table], [index])[0]
    index += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        picked.sum().backward()


def test_a_half_table_that_is_summed_in_several_bands(ops):
    table = torch.zeros(40_000, 24, dtype=torch.float16, requires_grad=True)
    picks, upstream = torch.randint(len(table), (3000,)), torch.randint(9, (3000, 24)).half()
    found = torch.autograd.grad(ops.group_index_select_dim0([table], [picks]), table, [upstream])
    assert_same(found[0], torch.zeros_like(table).index_add(0, picks, upstream))
