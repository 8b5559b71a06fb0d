"""Run by any Python in which torch and a wheel of our ops are installed, to see that it works."""

import sys

sys.modules["jagforge"] = sys.modules["jinja2"] = sys.modules["yaml"] = None

import torch  # noqa: E402

import jagforge_ops as ops  # noqa: E402

order, lengths = torch.tensor([2, 0, 2]), torch.tensor([2, 1, 1])
values = torch.arange(4.0, requires_grad=True)
permuted = ops.permute_1D_sparse_data(order, lengths, values)[1]
assert permuted.tolist() == [3, 0, 1, 3]
assert torch.autograd.grad(permuted.sum(), values)[0].tolist() == [1, 1, 0, 2]
buckets = ops.block_bucketize_sparse_features(
    lengths, torch.tensor([7, 2, 9, 4]), False, False, torch.tensor([5]), 2
)
assert buckets[1].tolist() == [2, 4, 2, 4]
assert [x.tolist() for x in ops.group_index_select_dim0([values], [order])] == [[2, 0, 2]]
padded = ops.jagged_to_padded_dense(values, [ops.asynchronous_complete_cumsum(lengths)], [2], -1)
assert padded.tolist() == [[0, 1], [2, -1], [3, -1]]
assert ops.invert_permute(order.to("meta")).shape == (3,)
try:
    ops.invert_permute(order)
except RuntimeError as error:
    assert "permute[2] is 2 like an earlier entry" in str(error)
    print(f"works on Python {sys.version.split()[0]} with torch {torch.__version__}")
