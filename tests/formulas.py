"""The ops in plain PyTorch and Python, written from their descriptions and not from the YAML."""

import bisect
from itertools import accumulate, pairwise

import torch


def _rows(tensor, rows):
    return None if tensor is None else tensor[torch.tensor(rows, dtype=torch.int64)]


def _flat(tensor):
    return None if tensor is None else tensor.flatten()


def _offsets(lengths):
    return [0, *accumulate(lengths.flatten().tolist())]


def permute_1D_sparse_data(
    permute, lengths, values, weights=None, permuted_lengths_sum=None, inverse_permute=False
):
    permute = permute.flatten()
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
    block_sizes, batch_size_per_feature, total_num_blocks, keep_orig_idx_per_feature = map(
        _flat, (block_sizes, batch_size_per_feature, total_num_blocks, keep_orig_idx_per_feature)
    )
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


def batch_index_select_dim0_tensor(
    inputs, indices, input_num_indices, input_rows, input_columns, permute_output_dim_0_1=False
):
    lists = (sizes.tolist() for sizes in (input_num_indices, input_rows, input_columns))
    return batch_index_select_dim0(inputs, indices, *lists, permute_output_dim_0_1)


def block_bucketize_sparse_features_2d_weights(weights_dim, **arguments):
    return block_bucketize_sparse_features(**arguments)


def permute_2D_sparse_data(permute, lengths, values, weights=None, permuted_lengths_sum=None):
    permute = permute.flatten()
    return lengths[permute], *permute_1D_sparse_data(permute, lengths.sum(1), values, weights)[1:]


def permute_2D_sparse_data_input1D(permute, lengths, values, stride, weights=None, **_):
    if stride == 0:
        return lengths.flatten(), _rows(values, []), _rows(weights, [])
    new_lengths, *rest = permute_2D_sparse_data(permute, lengths.view(-1, stride), values, weights)
    return new_lengths.flatten(), *rest


def keyed_jagged_index_select_dim1(
    values, lengths, offsets, indices, batch_size, weights=None, **_
):
    bags = torch.arange(0, lengths.numel(), batch_size or 1)[:, None] + indices
    new_lengths, new_values, new_weights = permute_1D_sparse_data(
        bags.flatten(), lengths, values, weights
    )
    return [new_values, new_lengths, *([] if weights is None else [new_weights])]


def permute_pooled_embs_auto_grad(pooled_embs, offset_dim_list, permute_list, **_):
    if not pooled_embs.numel():
        return pooled_embs.clone()
    blocks = pooled_embs.tensor_split(offset_dim_list.flatten()[1:].tolist(), 1)
    return torch.cat([blocks[-1], *(blocks[block] for block in permute_list.flatten())], 1)


def expand_into_jagged_permute(permute, input_offset, output_offset, output_size):
    ends = input_offset.flatten().tolist()
    sources = [i for p in permute.flatten().tolist() for i in range(ends[p], ends[p + 1])]
    return torch.tensor(sources, dtype=input_offset.dtype)


def populate_bucketized_permute(lengths, bucketized_lengths, bucket_mapping):
    bags = torch.arange(lengths.numel()).repeat_interleave(lengths.flatten()).tolist()
    cursors, places = _offsets(bucketized_lengths), []
    for bag, rank in zip(bags, bucket_mapping.tolist(), strict=True):
        places.append(cursors[rank * lengths.numel() + bag])
        cursors[rank * lengths.numel() + bag] += 1
    return torch.tensor(places, dtype=bucket_mapping.dtype)


def _wide(tensor):
    return tensor.double() if tensor.is_floating_point() else tensor.long()


def asynchronous_complete_cumsum(t_in):
    return torch.nn.functional.pad(_wide(t_in).cumsum(-1), (1, 0)).to(t_in.dtype)


def asynchronous_inclusive_cumsum(t_in):
    return asynchronous_complete_cumsum(t_in.flatten())[1:].view(t_in.shape)


def asynchronous_exclusive_cumsum(t_in):
    return asynchronous_complete_cumsum(t_in.flatten())[:-1].view(t_in.shape)


def segment_sum_csr(batch_size, csr_seg, values):
    ends = [end * batch_size for end in csr_seg.flatten().tolist()]
    sums = [_wide(values[a:b]).sum(0, keepdim=True) for a, b in pairwise(ends)]
    return torch.cat([_wide(values[:0]), *sums]).to(values.dtype)


def lengths_range(t_in, shape=None):
    return torch.tensor([k for n in t_in.flatten().tolist() for k in range(n)], dtype=t_in.dtype)


def offsets_range(offsets, range_size):
    return lengths_range(offsets.diff(append=torch.tensor([range_size], dtype=offsets.dtype)))


def jagged_to_padded_dense(values, offsets, max_lengths, padding_value=0.0):
    rows = torch.cat([values, values.new_full((1, *values.shape[1:]), padding_value)])
    for ends, length in zip(offsets[::-1], max_lengths[::-1], strict=True):
        places = ends[:-1, None] + torch.arange(length)
        rows = rows[torch.where(places < ends[1:, None], places, len(rows) - 1)]
        rows = torch.cat([rows, rows.new_full((1, *rows.shape[1:]), padding_value)])
    return rows[:-1]


def jagged_2d_to_dense(values, offsets, max_sequence_length):
    return jagged_to_padded_dense(values, [offsets], [max_sequence_length])
