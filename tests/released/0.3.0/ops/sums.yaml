# Sums and ranges. ops.yaml includes this file.
format: 1

ops:
  asynchronous_complete_cumsum:
    doc: Prefix sums with a leading 0, row by row. Integers keep their dtype, and wrap.
    replaces: fbgemm::asynchronous_complete_cumsum
    args:
      t_in: {type: Tensor, dtype: numeric, shape: [rows..., N]}
    returns:
      sums: {like: t_in, shape: [rows..., N + 1]}
    require:
      len(rows) <= 1: t_in has {len(rows) + 1} dimensions, but must have 1 or 2
    steps:
      - cumulative_sum: {of: t_in, sums: before, into: sums}
    backward: derived
    examples:
      - {args: {t_in: [2, 1, 3]}, returns: {sums: [0, 2, 3, 6]}}

  asynchronous_inclusive_cumsum:
    doc: Sum the flat input through each element. Integers keep their dtype, and wrap.
    replaces: fbgemm::asynchronous_inclusive_cumsum
    args:
      t_in: {type: Tensor, dtype: numeric, shape: [sizes...]}
    returns:
      sums: {like: t_in}
    steps:
      - cumulative_sum: {of: t_in, sums: through, into: sums}
    backward: derived
    examples:
      - {args: {t_in: [[2, 1], [3, 4]]}, returns: {sums: [[2, 3], [6, 10]]}}

  asynchronous_exclusive_cumsum:
    extends: asynchronous_inclusive_cumsum
    doc: Sum the flat input before each element. Integers keep their dtype, and wrap.
    replaces: fbgemm::asynchronous_exclusive_cumsum
    steps: [cumulative_sum: {sums: before}]
    examples:
      - {args: {t_in: [2, 1, 3]}, returns: {sums: [0, 2, 3]}}

  segment_sum_csr:
    doc: >-
      Sum `values[csr_seg[s] * batch_size : csr_seg[s + 1] * batch_size]` for each `s`. An integer
      sum that does not fit the dtype is an error.
    replaces: fbgemm::segment_sum_csr
    args:
      batch_size: &size {type: SymInt, holds: at least 0}
      csr_seg:
        {type: Tensor, dtype: index, shape: [K], flat: true, holds: ascending within batches_in_values}
      values: {type: Tensor, dtype: numeric, shape: [N, ...]}
    returns:
      sums: {like: values, shape: [K - 1, ...]}
    require:
      K > 0: csr_seg is empty, but needs one entry more than there are segments
    let:
      batches_in_values: N // batch_size if batch_size > 0 else 9223372036854775807
    steps:
      - segment_sum:
          for: s in K - 1
          from: csr_seg[s] * batch_size
          length: (csr_seg[s + 1] - csr_seg[s]) * batch_size
          add: {sums: values}
    backward: derived
    examples:
      - args: {batch_size: 2, csr_seg: [0, 2, 3], values: [1, 2, 3, 4, 5, 6]}
        returns: {sums: [10, 11]}

  offsets_range:
    doc: Count from 0 within each segment. The last segment ends at `range_size`.
    replaces: fbgemm::offsets_range
    args:
      offsets: {type: Tensor, dtype: index, shape: [S], holds: offsets within range_size}
      range_size: *size
    returns:
      positions: {like: offsets, shape: [range_size]}
    require:
      S > 0 or range_size == 0: offsets is empty, but range_size is {range_size}
      fits(offsets, range_size - 1): the dtype of offsets is too narrow for range_size {range_size}
    let:
      length: (offsets[s + 1] if s + 1 < S else range_size) - offsets[s]
    steps:
      - segment_map:
          for: [s in S, "i in range_size, length at a time"]
          write: {positions: wrap(position(i))}
    examples:
      - {args: {offsets: [0, 2, 2], range_size: 5}, returns: {positions: [0, 1, 0, 1, 2]}}

  lengths_range:
    doc: Count from 0 within each segment.
    replaces: fbgemm::lengths_range
    args:
      t_in: {type: Tensor, dtype: index, shape: [S], flat: true, doc: The lengths.}
      shape:
        type: SymInt[]?
        default: null
        holds: at least 0
        doc: Sizes whose product is the sum of the lengths. The result stays flat.
    returns:
      positions: {like: t_in, shape: [M]}
    steps:
      - segment_map:
          for: [s in S, "i in M, t_in[s] at a time"]
          total: {name: M, given: product(shape)}
          write: {positions: wrap(position(i))} # below an entry of t_in
    examples:
      - {args: {t_in: [2, 0, 3]}, returns: {positions: [0, 1, 0, 1, 2]}}
