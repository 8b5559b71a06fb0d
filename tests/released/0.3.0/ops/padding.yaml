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
      offsets:
        type: Tensor[]
        each: level in D
        dtype: index
        shape: ["K[level]"]
        holds: ascending within K[level + 1] - 1 if level + 1 < D else N
      max_lengths: {type: "SymInt[]", shape: [D], holds: at least 0}
      padding_value: {type: float, default: 0.0}
    returns:
      padded: {like: values, shape: ["K[0] - 1", max_lengths..., ...]}
    require:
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
          in_order: true
          copy: {padded: values}
    backward: derived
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
      max_sequence_length: {type: SymInt, holds: at least 0}
    returns:
      padded: {like: values, shape: [K - 1, max_sequence_length, ...]}
    steps:
      - segment_copy:
          for: b in K - 1
          from: offsets[b]
          length: offsets[b + 1] - offsets[b]
          pad_to: max_sequence_length
          copy: {padded: values}
    backward: derived
    examples:
      - args: {values: [[1.0], [2.0], [3.0]], offsets: [0, 1, 3], max_sequence_length: 2}
        returns: {padded: [[[1.0], [0.0]], [[2.0], [3.0]]]}
