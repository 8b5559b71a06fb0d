# yaml-language-server: $schema=ops.schema.json
format: 1
namespace: NAMESPACE

dtypes:
  index: [int32, int64]

ops:
  keep_first:
    doc: Keep at most the first `k` values of each bag.
    reference: reference.py:keep_first
    args:
      lengths: {type: Tensor, dtype: index, shape: [B], holds: lengths summing to N}
      values: {type: Tensor, dtype: index, shape: [N]}
      k: {type: SymInt, holds: at least 0}
    returns:
      new_lengths: {like: lengths}
      new_values: {like: values, shape: [M]}
    steps:
      - segment_copy:
          for: b in B
          from: start(lengths, b)
          length: min(lengths[b], k)
          lengths_into: new_lengths
          total: {name: M}
          copy: {new_values: values}
    examples:
      - args: {lengths: [3, 0, 1], values: [10, 11, 12, 30], k: 2}
        returns: {new_lengths: [2, 0, 1], new_values: [10, 11, 30]}
