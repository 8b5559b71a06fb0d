# The hand-written backward ops of version 0.1.0. No shipped op calls them, as all gradients are now
# derived. They stay because a saved program that has a backward graph calls them by name, so their
# schemas and results must not change. Do not add to them. ops.yaml includes this file.
format: 1

ops:
  _permute_1D_backward:
    doc: Add each permuted segment into the segment that it came from.
    args:
      permuted: {type: Tensor, dtype: summable, shape: [M, ...]}
      permute: {type: Tensor, dtype: index, shape: [P], flat: true, holds: index into lengths}
      lengths: {type: Tensor, dtype: index, shape: [S], flat: true, holds: lengths within rows}
      rows: {type: SymInt, holds: at least 0}
      inverse_permute: {type: bool, variant: true}
    returns:
      sums: {like: permuted, shape: [rows, ...]}
    require:
      P == S or not inverse_permute: >-
        permute has {P} entries, but inverse_permute needs one for each of the {S} segments
    steps:
      - scatter: {when: inverse_permute, for: p in P, at: "permute[p]", write: {inverse: p}}
      - segment_scatter_add:
          for: p in P
          segment: inverse[p] if inverse_permute else permute[p]
          of: lengths
          add: {sums: permuted}
    backward:
      permuted: permute_1D_sparse_data(..., values=grad.sums, permuted_lengths_sum=M).new_values

  _permute_2D_backward:
    doc: Add each permuted bag into the bag that it came from.
    args:
      permuted: {type: Tensor, dtype: summable, shape: [M, ...]}
      permute: {type: Tensor, dtype: index, shape: [P], flat: true, holds: index below T}
      lengths: {type: Tensor, dtype: index, shape: [S], flat: true, holds: lengths within rows}
      stride: &size {type: SymInt, holds: at least 0}
      rows: *size
    returns:
      sums: {like: permuted, shape: [rows, ...]}
    require:
      (S % stride == 0 if stride > 0 else S == 0): >-
        lengths has {S} entries, which is not a multiple of stride ({stride})
    let: {T: S // stride if stride > 0 else 2147483647}
    steps:
      - segment_scatter_add:
          for: [p in P, b in stride]
          segment: permute[p] * stride + b
          of: lengths
          add: {sums: permuted}
    backward:
      permuted: >-
        permute_2D_sparse_data_input1D(..., values=grad.sums, permuted_lengths_sum=M).new_values

  _keyed_select_backward:
    doc: Add each picked bag into the bag that it came from.
    args:
      picked: {type: Tensor, dtype: summable, shape: [M, ...]}
      lengths: {type: Tensor, dtype: index, shape: [S], flat: true, holds: lengths within rows}
      indices: {type: Tensor, dtype: index, shape: [J], holds: index below batch_size}
      batch_size: *size
      rows: *size
    returns:
      sums: {like: picked, shape: [rows, ...]}
    require:
      (S % batch_size == 0 if batch_size > 0 else S == 0): >-
        lengths has {S} entries, which is not a multiple of batch_size ({batch_size})
    let:
      keys: S // max(batch_size, 1)
      bag: key * batch_size + indices[j]
    steps:
      - segment_scatter_add:
          {for: [key in keys, j in J], segment: bag, of: lengths, add: {sums: picked}}

  _batch_index_select_backward:
    doc: Add each picked row into the table row that it came from.
    args:
      picked:
        type: Tensor
        dtype: summable
        parts: t in T
        shape: ["input_num_indices[t]", "input_columns[t]"]
        side_by_side: permute_output_dim_0_1
      indices:
        type: Tensor
        dtype: index
        parts: t in T
        shape: ["input_num_indices[t]"]
        holds: index below input_rows[t]
      input_num_indices: &per_table {type: "SymInt[]", shape: [T], holds: at least 0}
      input_rows: *per_table
      input_columns: *per_table
      permute_output_dim_0_1: {type: bool}
    returns:
      sums: {like: picked, parts: t in T, shape: ["input_rows[t]", "input_columns[t]"]}
    steps:
      - row_scatter_add:
          for: [t in T, "k in input_num_indices[t]"]
          from: picked[t][k]
          into: sums[t][indices[t][k]]
    backward:
      picked: batch_index_select_dim0(grad.sums, ...)

  _batch_index_select_tensor_backward:
    extends: _batch_index_select_backward
    args:
      input_num_indices: &host_list {type: Tensor, on_host: true, shape: [T], holds: at least 0}
      input_rows: *host_list
      input_columns: *host_list
      size: *size
    returns:
      sums: {size: size}
    backward:
      picked: batch_index_select_dim0_tensor(grad.sums, ...)

  _group_index_select_backward:
    doc: Add each picked row into the row that it came from.
    args:
      picked: {type: "Tensor[]", each: g in G, dtype: summable, shape: ["K[g]", ...]}
      indices_group:
        type: Tensor[]
        each: g in G
        dtype: index
        shape: ["K[g]"]
        holds: index below rows[g]
      rows: {type: "SymInt[]", shape: [G], holds: at least 0}
    returns:
      sums: {each: g in G, like: "picked[g]", shape: ["rows[g]", ...]}
    steps:
      - row_scatter_add:
          for: [g in G, "k in K[g]"]
          from: picked[g][k]
          into: sums[g][indices_group[g][k]]
    backward:
      picked: group_index_select_dim0(grad.sums, indices_group)

  _unpad:
    doc: Take each row back from its padded place. Rows that were cut, or in no segment, are zeros.
    args:
      padded: {type: Tensor, dtype: summable, shape: ["K[0] - 1", max_lengths..., ...]}
      offsets:
        type: Tensor[]
        each: level in D
        dtype: index
        shape: ["K[level]"]
        holds: ascending within K[level + 1] - 1 if level + 1 < D else N
      max_lengths: {type: "SymInt[]", shape: [D], holds: at least 0}
      N: *size
    returns:
      values: {like: padded, shape: [N, ...]}
    require:
      D > 0: offsets is empty, but needs a tensor for each level
    let:
      # Run j of the rows ends at entry j of the last level, so the first and last are no segments.
      edge(e): 0 if e < 0 else N if e == K[D - 1] else offsets[D - 1][e]
      inner(d, node): node if node < K[d] - 1 else -1
      parent(node, up): inner(D - 2 - up, search(offsets[D - 2 - up], node)) if node >= 0 else -1
      ancestor(d): fold(parent, inner(D - 1, j - 1), D - 1 - d)
      place(d): ancestor(d + 1) - offsets[d][ancestor(d)]
      widen(at, d): at * max_lengths[d] + place(d) if at >= 0 and place(d) < max_lengths[d] else -1
      slot: fold(widen, ancestor(0), D - 1)
    steps:
      - segment_copy:
          for: j in K[D - 1] + 1
          from: max(slot, 0) * max_lengths[D - 1]
          length: max_lengths[D - 1] if slot >= 0 else 0
          pad_to: edge(j) - edge(j - 1)
          merge: 2
          copy: {values: padded}
    backward:
      padded: jagged_to_padded_dense(grad.values, ...)

  _complete_cumsum_backward:
    doc: Sum what follows each element but the last.
    args:
      terms: {type: Tensor, dtype: floating, shape: [rows..., N]}
    returns:
      sums: {like: terms, shape: [rows..., N - 1]}
    require:
      len(rows) <= 1: terms has {len(rows) + 1} dimensions, but must have 1 or 2
    steps:
      - cumulative_sum: {of: terms, sums: after, into: sums}
    backward:
      terms: asynchronous_complete_cumsum(grad.sums)

  _inclusive_cumsum_backward:
    extends: asynchronous_inclusive_cumsum
    doc: Sum the flat input from each element on.
    steps: [cumulative_sum: {sums: from}]
    backward: {t_in: asynchronous_inclusive_cumsum(grad.sums)}

  _exclusive_cumsum_backward:
    extends: asynchronous_inclusive_cumsum
    doc: Sum the flat input after each element.
    steps: [cumulative_sum: {sums: after}]
    backward: {t_in: asynchronous_exclusive_cumsum(grad.sums)}

  _segment_sum_backward:
    doc: Give each row the row of its segment, or zeros if it lies in none.
    args:
      sums: {type: Tensor, dtype: floating, shape: [K - 1, ...]}
      batch_size: *size
      csr_seg:
        {type: Tensor, dtype: index, shape: [K], flat: true, holds: ascending within batches_in_values}
      N: *size
    returns:
      repeated: {like: sums, shape: [N, ...]}
    let:
      batches_in_values: N // batch_size if batch_size > 0 else 9223372036854775807
      s: search(csr_seg, i // batch_size) if batch_size > 0 else -1
    steps:
      - segment_copy:
          for: i in N
          from: max(s, 0)
          length: 1 if 0 <= s < K - 1 else 0
          pad_to: 1
          copy: {repeated: sums}
    backward:
      sums: segment_sum_csr(..., values=grad.repeated)
