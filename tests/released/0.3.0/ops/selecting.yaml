# Choosing bags and rows, and moving them into and out of padding. ops.yaml includes this file.
format: 1

ops:
  jagged_index_select:
    doc: Pick bags, and lay them end to end.
    replaces: fbgemm::jagged_index_select
    reference: selecting.py:jagged_index_select
    args:
      values: &values {type: Tensor, dtype: any, shape: [N, ...]}
      lengths: &lengths {type: Tensor, dtype: index, shape: [B], holds: lengths within N}
      indices: {type: Tensor, dtype: index, shape: [P], holds: index into lengths}
      num_dense_output_rows: &exact_rows
        type: int?
        default: null
        doc: The exact number of output rows. With it, the host need not wait for the device.
    returns_list: true
    returns:
      new_values: {like: values, shape: [M, ...]}
      new_lengths: {like: lengths, shape: [P]}
    steps:
      - segment_copy:
          for: p in P
          from: start(lengths, indices[p])
          length: lengths[indices[p]]
          lengths_into: new_lengths
          total: {name: M, given: num_dense_output_rows}
          copy: {new_values: values}
    backward: derived
    examples:
      - args: {values: [[1.0], [2.0], [3.0]], lengths: [2, 1], indices: [1, 0, 1]}
        returns: {new_values: [[3.0], [1.0], [2.0], [3.0]], new_lengths: [1, 2, 1]}

  jagged_index_select_2d_forward_v2:
    doc: >-
      The rows of `jagged_index_select` alone. Only the picked bags' offsets are read, so the cost
      does not grow with the number of bags.
    replaces: fbgemm::jagged_index_select_2d_forward_v2
    reference: selecting.py:jagged_index_select_2d_forward_v2
    args:
      values: *values
      indices: {type: Tensor, dtype: index, shape: [P], holds: index into input_offsets}
      input_offsets: {type: Tensor, dtype: index, shape: [B], doc: "Where each bag ends."}
      output_offsets:
        {type: Tensor, dtype: index, shape: [P], holds: ascending, doc: Where each picked bag ends.}
      num_dense_output_rows: *exact_rows
    returns:
      new_values: {like: values, shape: [M, ...]}
    steps:
      - segment_copy:
          for: p in P
          from: input_offsets[indices[p] - 1] if indices[p] > 0 else 0
          length: output_offsets[p] - (output_offsets[p - 1] if p > 0 else 0)
          total: {name: M, given: num_dense_output_rows}
          copy: {new_values: values}
    backward: derived
    examples:
      - args:
          values: [[1.0], [2.0], [3.0]]
          indices: [1, 0]
          input_offsets: [2, 3]
          output_offsets: [1, 3]
        returns: {new_values: [[3.0], [1.0], [2.0]]}

  masked_select_jagged_1d:
    doc: Keep the elements whose mask is true. Those after the last bag are dropped.
    replaces: fbgemm::masked_select_jagged_1d
    reference: selecting.py:masked_select_jagged_1d
    args:
      values: *values
      lengths: {<<: *lengths, holds: "lengths within min(N, K)"}
      mask: {type: Tensor, dtype: bool, shape: [K]}
      check_length:
        {type: "bool?", default: false, doc: Refuse a mask that is not as long as `values`.}
    returns:
      new_values: {like: values, shape: [M, ...]}
      new_lengths: {like: lengths}
    require:
      K == N or not (given(check_length) and check_length): >-
        mask has {K} entries, but values has {N}
    let:
      kept(i): i < start(lengths, B) and mask[i]
    steps:
      - map:
          for: b in B
          write: {new_lengths: "wrap(sum(kept(i) for i in segment(lengths, b)))"} # at most a length
      - segment_copy:
          for: i in min(N, K)
          from: i
          length: 1 if kept(i) else 0
          in_order: true
          total: {name: M}
          copy: {new_values: values}
    backward: derived
    examples:
      - args: {values: [1, 2, 3, 4], lengths: [3, 1], mask: [true, false, true, false]}
        returns: {new_values: [1, 3], new_lengths: [2, 0]}

  pack_segments:
    doc: Pad with zeros, or cut, each bag to one length.
    replaces: fbgemm::pack_segments
    reference: selecting.py:pack_segments
    args:
      t_in: *values
      lengths: *lengths
      max_length: &size {type: SymInt, holds: at least 0}
    returns:
      packed: {like: t_in, shape: [B, max_length, ...]}
    steps:
      - segment_copy:
          for: b in B
          from: start(lengths, b)
          length: lengths[b]
          pad_to: max_length
          copy: {packed: t_in}
    backward: derived
    examples:
      - args: {t_in: [1, 2, 3, 4], lengths: [3, 1], max_length: 2}
        returns: {packed: [[1, 2], [4, 0]]}

  jagged_1d_to_dense:
    doc: Pad with an integer, or cut, each bag to one length.
    replaces: fbgemm::jagged_1d_to_dense
    reference: selecting.py:jagged_1d_to_dense
    args:
      values: *values
      offsets: {type: Tensor, dtype: index, shape: [B + 1], holds: ascending within N}
      max_sequence_length: *size
      padding_value: {type: int}
    returns:
      padded: {like: values, shape: [B, max_sequence_length, ...]}
    steps:
      - segment_copy:
          for: b in B
          from: offsets[b]
          length: offsets[b + 1] - offsets[b]
          pad_to: max_sequence_length
          fill: padding_value
          copy: {padded: values}
    backward: derived
    examples:
      - args: {values: [1, 2, 3, 4], offsets: [0, 3, 4], max_sequence_length: 2, padding_value: -1}
        returns: {padded: [[1, 2], [4, -1]]}

  dense_to_jagged:
    doc: >-
      Undo `jagged_to_padded_dense`. A row that has no place in `dense`, or is in no bag, is zeros.
    replaces: fbgemm::dense_to_jagged
    reference: selecting.py:dense_to_jagged
    args:
      dense: {type: Tensor, dtype: any, shape: ["K[0] - 1", "max_lengths[:D]...", ...]}
      x_offsets:
        type: Tensor[]
        each: level in D
        dtype: index
        shape: ["K[level]"]
        holds: ascending within K[level + 1] - 1 if level + 1 < D else most_rows
      total_L:
        type: SymInt?
        default: null
        holds: at least 0
        doc: The rows of the result. With it, the host need not wait for the device.
    returns:
      values: {like: dense, shape: [N, ...]}
      offsets:
        {each: level in D, like: "x_offsets[level]", hands_back: x_offsets, doc: Copies of `x_offsets`.}
    require:
      D > 0: x_offsets is empty, but needs a tensor for each level
    let:
      most_rows: total_L if given(total_L) else 9223372036854775807
      # Run j of the rows ends at entry j of the last level, so the first and last are no bags.
      last: K[D - 1] - 1
      end: total_L if given(total_L) else x_offsets[D - 1][last]
      edge(e): 0 if e < 0 else end if e > last else x_offsets[D - 1][e]
      inner(d, node): node if node < K[d] - 1 else -1
      parent(node, up): inner(D - 2 - up, search(x_offsets[D - 2 - up], node)) if node >= 0 else -1
      ancestor(d): fold(parent, inner(D - 1, j - 1), D - 1 - d)
      place(d): ancestor(d + 1) - x_offsets[d][ancestor(d)]
      widen(at, d): at * max_lengths[d] + place(d) if at >= 0 and place(d) < max_lengths[d] else -1
      slot: fold(widen, ancestor(0), D - 1)
    steps:
      - row_gather:
          for: [level in D, "k in K[level]"]
          from: x_offsets[level][k]
          into: offsets[level][k]
      - segment_copy:
          for: j in K[D - 1] + 1
          from: max(slot, 0) * max_lengths[D - 1]
          length: max_lengths[D - 1] if slot >= 0 else 0
          pad_to: edge(j) - edge(j - 1)
          merge: 2
          in_order: true
          total: {name: N, given: total_L}
          copy: {values: dense}
    backward: derived
    examples:
      - args: {dense: [[[1.0], [0.0]], [[2.0], [3.0]]], x_offsets: [[0, 1, 4]]}
        returns: {values: [[1.0], [2.0], [3.0], [0.0]], offsets: [[0, 1, 4]]}
