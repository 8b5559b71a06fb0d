# Padding. ops.yaml includes this file.
format: 1

ops:
  jagged_to_padded_dense:
    doc: >-
      Pad or cut the segments of each level to one length. `offsets[0]` groups the segments of
      `offsets[1]`, and so on; the last level groups the rows of `values`.
    replaces: fbgemm::jagged_to_padded_dense
    args:
      values: &values {type: Tensor, dtype: any, shape: [N, ...]}
      offsets: &levels
        type: Tensor[]
        each: level in D
        dtype: index
        shape: ["K[level]"]
        holds: ascending within K[level + 1] - 1 if level + 1 < D else N
      max_lengths: &per_level {type: "SymInt[]", shape: [D], holds: at least 0}
      padding_value: {type: float, default: 0.0}
    returns:
      padded: {like: values, shape: ["K[0] - 1", max_lengths..., ...]}
    require: &some_levels
      D > 0: offsets is empty, but needs a tensor for each level
    let:
      size(d, node): offsets[d][node + 1] - offsets[d][node]
      place(d): slot // product(max_lengths[d + 1:D - 1]) % max_lengths[d]
      child(node, d): offsets[d][node] + place(d) if node >= 0 and place(d) < size(d, node) else -1
      leaf: fold(child, b, D - 1)
    steps:
      - segment_copy:
          for: ["b in K[0] - 1", "slot in product(max_lengths[:D - 1])"]
          from: offsets[D - 1][leaf] if leaf >= 0 else 0
          length: size(D - 1, leaf) if leaf >= 0 else 0
          pad_to: max_lengths[D - 1]
          fill: padding_value
          copy: {padded: values}
    backward:
      values: _unpad(grad.padded, offsets, max_lengths, N)
    examples:
      - args: {values: [1, 2, 3, 4], offsets: [[0, 1, 4]], max_lengths: [2], padding_value: -1}
        returns: {padded: [[1, -1], [2, 3]]}
      - args: {values: [1, 2, 3, 4], offsets: [[0, 1, 3], [0, 2, 3, 4]], max_lengths: [2, 2]}
        returns: {padded: [[[1, 2], [0, 0]], [[3, 0], [4, 0]]]}

  jagged_2d_to_dense:
    doc: Pad with zeros, or cut, each segment to one length.
    replaces: fbgemm::jagged_2d_to_dense
    args:
      values: *values
      offsets: {type: Tensor, dtype: index, shape: [K], holds: ascending within N}
      max_sequence_length: &size {type: SymInt, holds: at least 0}
    returns:
      padded: {like: values, shape: [K - 1, max_sequence_length, ...]}
    steps:
      - segment_copy:
          for: b in K - 1
          from: offsets[b]
          length: offsets[b + 1] - offsets[b]
          pad_to: max_sequence_length
          copy: {padded: values}
    backward:
      values: _unpad(grad.padded, [offsets], [max_sequence_length], N)
    examples:
      - args: {values: [[1.0], [2.0], [3.0]], offsets: [0, 1, 3], max_sequence_length: 2}
        returns: {padded: [[[1.0], [0.0]], [[2.0], [3.0]]]}

  _unpad:
    doc: Take each row back from its padded place. Rows that were cut, or in no segment, are zeros.
    args:
      padded: {type: Tensor, dtype: summable, shape: ["K[0] - 1", max_lengths..., ...]}
      offsets: *levels
      max_lengths: *per_level
      N: *size
    returns:
      values: {like: padded, shape: [N, ...]}
    require: *some_levels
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
