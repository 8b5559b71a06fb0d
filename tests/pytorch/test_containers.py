"""Jagged data as users hold it: nested tensors, and TorchRec's JaggedTensor."""

import pytest
import torch

import jagforge_ops
from support import assert_same, optional_module, t


def nested(values, offsets):
    return torch.nested.nested_tensor_from_jagged(values, offsets)


def of_torchrec(values, offsets):
    return optional_module("torchrec").JaggedTensor(values=values, offsets=offsets)


@pytest.mark.parametrize("container", [nested, of_torchrec])
def test_in_and_out_with_no_copy_and_with_gradients(container):
    leaf = torch.rand(4, 2, requires_grad=True)
    bags = container(leaf, t(0, 1, 1, 4))
    assert bags.values().data_ptr() == leaf.data_ptr()
    lengths, values, _ = jagforge_ops.permute_1D_sparse_data(
        t(2, 0, 2), bags.offsets().diff(), bags.values()
    )
    picked = container(values, jagforge_ops.asynchronous_complete_cumsum(lengths))
    assert picked.values().data_ptr() == values.data_ptr()
    rows = picked.unbind() if container is nested else picked.to_dense()
    assert_same(list(rows), [leaf[1:], leaf[:1], leaf[1:]])
    picked.values().sum().backward()
    assert leaf.grad[:, 0].tolist() == [1, 2, 2, 2]


def test_a_result_with_the_same_offsets_has_the_same_nested_shape():
    rows, table = (torch.rand(size, 2, requires_grad=True) for size in (4, 3))
    bags = nested(rows, t(0, 1, 1, 4))
    placed = jagforge_ops.add_position_embeddings(bags.values(), bags.offsets(), table)
    total = bags + nested(placed, bags.offsets())
    jagforge_ops.jagged_sum(total.values(), total.offsets()).sum().backward()
    assert (rows.grad[:, 0].tolist(), table.grad[:, 0].tolist()) == ([2] * 4, [2, 1, 1])


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("name", ["typed", "jagforge", "fbgemm"])
def test_a_nested_tensor_is_told_what_to_pass(peer, name, mode):
    ops = jagforge_ops if name == "typed" else getattr(torch.ops, name)
    values, offsets = torch.rand(4, 2, requires_grad=True), t(0, 1, 4)
    gaps = torch.nested.nested_tensor_from_jagged(values, offsets, lengths=t(1, 2))
    strided = torch.nested.nested_tensor([values[:1], values[1:]])
    words = {
        "a nested tensor; pass its .values": nested(values, offsets),
        "a nested tensor with gaps; call .contiguous": gaps,
        "a strided nested tensor; make it with layout=torch.jagged": strided,
    }
    with jagforge_ops.take_over(), mode():
        for text, bags in words.items():
            with pytest.raises(RuntimeError, match=f"jagged_2d_to_dense: values is {text}"):
                ops.jagged_2d_to_dense(bags, offsets, 2)
            with pytest.raises(RuntimeError, match=rf"input_group\[1\] is {text}"):
                ops.group_index_select_dim0([values, bags], [t(0), t(0)])


def test_a_jagged_tensor_is_told_what_to_pass():
    bags = of_torchrec(torch.rand(4, 2), t(0, 1, 4))
    with pytest.raises(RuntimeError, match=r"values is a JaggedTensor; pass its \.values\(\)"):
        jagforge_ops.jagged_2d_to_dense(bags, bags.offsets(), 2)


def test_torchscript_takes_a_call_of_a_typed_function():
    def model(order):
        return jagforge_ops.invert_permute(permute=order)

    assert torch.jit.script(model)(t(1, 2, 0)).tolist() == [2, 0, 1]
