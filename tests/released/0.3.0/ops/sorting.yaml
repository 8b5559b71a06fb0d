# Sorting, and what builds on it. ops.yaml includes this file.
format: 1

ops:
  jagged_sort:
    doc: >-
      Sort each bag. Equal values keep their order, and NaN is the greatest. A row in no bag gets 0,
      and the place -1.
    reference: sorting.py:jagged_sort
    args:
      values: &values {type: Tensor, dtype: numeric, shape: [N]}
      offsets: &offsets {type: Tensor, dtype: index, shape: [B + 1], holds: offsets within N}
      descending: {type: bool, default: false}
    returns:
      sorted: {like: values}
      places: {dtype: int64, shape: [N], doc: Where each sorted value was within its bag.}
    steps:
      - segment_sort:
          for: &bags [b in B, "i in segment(offsets, b)"]
          key: values
          descending: descending
          positions_into: places
          copy: {sorted: values}
    backward: derived
    examples:
      - args: {values: [3.0, 1.0, 3.0, 5.0, 4.0], offsets: [0, 3, 5]}
        returns: {sorted: [1.0, 3.0, 3.0, 4.0, 5.0], places: [1, 0, 2, 1, 0]}

  jagged_topk:
    doc: >-
      The `k` greatest values of each bag, greatest first. Of equal values the earlier comes first,
      and NaN is the greatest. A short bag is padded with 0, and the place -1.
    reference: sorting.py:jagged_topk
    args:
      values: *values
      offsets: *offsets
      k: {type: SymInt, holds: at least 0}
    returns:
      top: {like: values, shape: [B, k]}
      places: {dtype: int64, shape: [B, k], doc: Where each value was within its bag.}
    steps:
      - segment_sort:
          for: *bags
          key: values
          descending: true
          limit: k
          positions_into: places
          copy: {top: values}
    backward: derived
    examples:
      - args: {values: [3.0, 1.0, 7.0, 5.0], offsets: [0, 3, 4], k: 2}
        returns: {top: [[7.0, 3.0], [5.0, 0.0]], places: [[2, 0], [0, -1]]}

  jagged_unique_indices:
    doc: >-
      Drop the repeated ids of each group of features, such as those that share a table. An id's key
      is `hash_size_cumsum[feature] + id`, and a group keeps one id for each key, in the order of
      the keys. Its `u` ids are dealt over its `n` bags: `u // n` each, and one more for the first
      `u % n`.
    replaces: fbgemm::jagged_unique_indices
    reference: sorting.py:jagged_unique_indices
    args:
      hash_size_cumsum:
        {type: Tensor, dtype: index, shape: [F + 1], doc: Where the keys of each feature start.}
      hash_size_offsets:
        type: Tensor
        dtype: index
        shape: [T + 1]
        holds: offsets within F
        doc: The first feature of each group, and then `F`.
      offsets:
        type: Tensor
        dtype: index
        shape: [S + 1]
        holds: offsets within N
        doc: Of the bags, feature after feature. The last is `N`.
      indices: {type: Tensor, dtype: index, shape: [N]}
    returns:
      new_lengths: {like: offsets, shape: [S]}
      new_offsets: {like: new_lengths, shape: [S + 1]}
      unique_indices: {like: indices, shape: [U]}
      reverse_index: {dtype: int64, shape: [N], doc: The place of each id in `unique_indices`.}
    require:
      (S % F == 0 if F > 0 else S == 0): >-
        offsets has {S} bags, which cannot be shared equally by the {F} features of hash_size_cumsum
    let:
      B: S // max(F, 1)
      first_bag(t): hash_size_offsets[t] * B
      bags: first_bag(t + 1) - first_bag(t)
      ids: offsets[first_bag(t + 1)] - offsets[first_bag(t)]
      kept_before(j): kept_through[j - 1] if j > 0 else 0
    steps:
      - map:
          for: once in 1
          require:
            hash_size_offsets[T] == F: >-
              hash_size_offsets ends at {hash_size_offsets[T]}, but there are {F} features
            offsets[S] == N: offsets ends at {offsets[S]}, but indices has {N} entries
      - segment_map:
          for: [f in F, "i in N, offsets[(f + 1) * B] - offsets[f * B] at a time"]
          write: {keys: "wrap(hash_size_cumsum[f] + indices[i])"}
      - segment_sort:
          for: [t in T, "i in N, ids at a time"]
          key: keys
          order_into: order
          copy: {sorted: keys}
      - segment_map:
          for: [t in T, "j in N, ids at a time"]
          write: {kept: "1 if position(j) == 0 or sorted[j] != sorted[j - 1] else 0"}
      - cumulative_sum: {of: kept, sums: through, into: kept_through}
      - scatter:
          for: j in N
          at: order[j]
          write: {reverse_index: "kept_through[j] - 1"}
      - map:
          for: t in T
          let:
            distinct: kept_before(offsets[first_bag(t + 1)]) - kept_before(offsets[first_bag(t)])
          write: {each: "distinct // max(bags, 1)", extra: "distinct % max(bags, 1)"}
      - segment_map:
          for: [t in T, "s in S, bags at a time"]
          write: {new_lengths: "each[t] + (1 if position(s) < extra[t] else 0)"}
      - cumulative_sum: {of: new_lengths, sums: before, into: new_offsets}
      - segment_copy:
          for: j in N
          from: order[j]
          length: kept[j]
          total: {name: U}
          copy: {unique_indices: indices}
    examples:
      - args:
          hash_size_cumsum: [0, 10, 20]
          hash_size_offsets: [0, 1, 2]
          offsets: [0, 3, 4, 5, 6]
          indices: [7, 2, 7, 4, 2, 2]
        returns:
          new_lengths: [2, 1, 1, 0]
          new_offsets: [0, 2, 3, 4, 4]
          unique_indices: [2, 4, 7, 2]
          reverse_index: [2, 0, 2, 1, 3, 3]
