"""The ops in plain PyTorch and Python, written from their descriptions and not from the YAML."""

import bisect
from itertools import accumulate

import torch


def _rows(tensor, rows):
    return None if tensor is None else tensor[torch.tensor(rows, dtype=torch.int64)]


def _offsets(lengths):
    return [0, *accumulate(lengths.flatten().tolist())]


def permute_1D_sparse_data(
    permute, lengths, values, weights=None, permuted_lengths_sum=None, inverse_permute=False
):
    order, starts = (permute.argsort() if inverse_permute else permute).tolist(), _offsets(lengths)
    rows = [row for s in order for row in range(starts[s], starts[s + 1])]
    return _rows(lengths.flatten(), order), _rows(values, rows), _rows(weights, rows)


def invert_permute(permute):
    return permute.argsort().to(permute.dtype)


def _rank_and_id(u, blk, blocks, ranks, edges):
    per_rank = blocks // ranks
    if not edges:
        return (
            divmod(u, blk * per_rank) if u < blk * blocks else (u % blocks // per_rank, u // blocks)
        )
    if blk == 0:
        return bisect.bisect_right(edges, u % blocks * edges[-1] // blocks) - 1, u // blocks
    k = bisect.bisect_right(edges, u) - 1
    return (k, u - edges[k]) if k < ranks else (u % ranks, u // ranks)


def block_bucketize_sparse_features_inference(
    lengths,
    indices,
    bucketize_pos,
    sequence,
    block_sizes,
    my_size,
    weights=None,
    batch_size_per_feature=None,
    max_B=-1,
    block_bucketize_pos=None,
    return_bucket_mapping=False,
    keep_orig_idx=False,
    total_num_blocks=None,
    keep_orig_idx_per_feature=None,
):
    bags, features, span = lengths.numel(), len(block_sizes), 1 << 8 * indices.element_size()
    if batch_size_per_feature is None:
        batch_size_per_feature = torch.full((features,), bags // max(features, 1))
    feature_of = torch.arange(features).repeat_interleave(batch_size_per_feature).tolist()
    starts, ids, sent = _offsets(lengths), indices.tolist(), []
    counts = torch.zeros(my_size, bags, dtype=lengths.dtype)
    for bag, f in enumerate(feature_of):
        blocks = my_size if total_num_blocks is None else int(total_num_blocks[f])
        edges = block_bucketize_pos[f].tolist() if block_bucketize_pos else None
        keep = keep_orig_idx if keep_orig_idx_per_feature is None else keep_orig_idx_per_feature[f]
        for i in range(starts[bag], starts[bag + 1]):
            rank, new = _rank_and_id(ids[i] % span, int(block_sizes[f]), blocks, my_size, edges)
            counts[rank, bag] += 1
            signed = ids[i] if keep else (new + span // 2) % span - span // 2
            sent.append((rank, i, signed, i - starts[bag]))
    ranks, order, new_ids, positions = (
        torch.tensor([entry[k] for entry in sorted(sent)], dtype=indices.dtype) for k in range(4)
    )
    return (
        counts.flatten(),
        new_ids,
        _rows(weights, order.tolist()),
        positions if bucketize_pos else None,
        invert_permute(order) if sequence else None,
        ranks[order.argsort()] if return_bucket_mapping else None,
    )


def block_bucketize_sparse_features(**arguments):
    return block_bucketize_sparse_features_inference(**arguments)[:5]


def batch_index_select_dim0(
    inputs, indices, input_num_indices, input_rows, input_columns, permute_output_dim_0_1=False
):
    if not input_rows:
        return inputs.clone()
    shapes = list(zip(input_rows, input_columns, strict=True))
    tables = inputs.split([rows * columns for rows, columns in shapes])
    parts = zip(tables, shapes, indices.split(input_num_indices), strict=True)
    picked = [table.reshape(shape)[index] for table, shape, index in parts]
    if permute_output_dim_0_1:
        return torch.cat(picked, 1).flatten()
    return torch.cat([rows.flatten() for rows in picked])


def group_index_select_dim0(input_group, indices_group):
    return [table[index] for table, index in zip(input_group, indices_group, strict=True)]
